"""The command label-app."""

from pathlib import Path
from typing import Any

from monai_uq.cli.options import add_option
from monai_uq.models.catalogue import list_bundles


def add_label_app(commands: Any) -> None:
    command = commands.add_parser(
        "label-app",
        help="write a MONAI Label app that shows the uncertainty, ranks the cases and retrains",
        description="Copies the bundle into DIR. It runs the config's code, as monai.bundle does.",
    )
    command.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    bundle_help = f"a folder, or one of {', '.join(list_bundles())}; default: %(default)s"
    add_option(command, "bundle", default="hippocampus_uq", help=bundle_help)
    weights = command.add_mutually_exclusive_group()
    add_option(weights, "checkpoint", type=Path, help="weights to serve; default: the bundle's models/model.pt")
    add_option(weights, "untrained", action="store_true", help="start with no weights")
    add_option(command, "labels", nargs="+", metavar="[VALUE=]NAME", help="default: of the weights, or the metadata")
    add_option(command, "channels", nargs="+", metavar="NAME", help="of the images, for our bundles without weights")
    add_option(command, "overlay", type=Path, help="for the inference config; default for your own bundle: written")
    add_option(command, "studies", type=Path, help="the folder of images in the printed command; default: DIR/studies")
    add_option(command, "port", type=int, default=8000, help="in the printed command; default: %(default)s")
    command.set_defaults(command=_write_label_app)


def _write_label_app(studies: Path | None, port: int, **options: Any) -> None:
    from monai_uq.label.writing import describe_start, write_app

    served = write_app(**options)
    if studies is None:
        studies = served.folder / "studies"
        studies.mkdir()
    print(describe_start(served, studies, port))
