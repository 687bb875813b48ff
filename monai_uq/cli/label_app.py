"""The command label-app."""

from pathlib import Path
from pkgutil import resolve_name

from monai_uq.cli.options import Commands, add_identity_option, add_nnunet_options, add_option
from monai_uq.models.catalogue import list_bundles


def add_label_app(commands: Commands) -> None:
    command = commands.add_parser(
        "label-app",
        help="write a MONAI Label app that shows the uncertainty, orders the cases for review and retrains",
        description="A bundle is copied into DIR, and its config is run as code. Other models stay where they are.",
    )
    command.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    model_help = (
        f"one of {', '.join(list_bundles())}; or the folder of any bundle, of an nnU-Net, or of saved predictions; "
        "default: %(default)s"
    )
    add_option(command, "model", "--bundle", default="hippocampus_uq", help=model_help)
    weights = command.add_mutually_exclusive_group()
    add_option(weights, "checkpoint", type=Path, action="append", help="other weights; repeat it for an ensemble")
    add_option(weights, "untrained", action="store_true", help="start with no weights")
    add_option(command, "labels", nargs="+", metavar="[VALUE=]NAME", help="names the structures; default: the model's")
    add_option(command, "channels", nargs="+", metavar="NAME", help="names the sequences, for our untrained bundles")
    add_option(command, "overlay", type=Path, help="adds uncertainty to your own bundle; default: one is written")
    add_option(command, "calibration", type=Path, metavar="FILE", help="default: the one that the weights carry")
    add_option(command, "min_dice", type=float, metavar="D", help="the Dice below which a case must be reviewed")
    add_identity_option(command)
    add_nnunet_options(command)
    studies_help = "in the printed command, a folder of images or a DICOMweb store's address; default: DIR/studies"
    add_option(command, "studies", help=studies_help)
    add_option(command, "port", type=int, default=8000, help="the port in the printed command; default: %(default)s")
    command.set_defaults(command=_write_label_app)


def _write_label_app(studies: str | None, port: int, **options: object) -> None:
    from monai_uq.label.writing import describe_start

    served = resolve_name("monai_uq.label.writing:write_app")(**options)
    if studies is None:
        studies = str(served.folder / "studies")
        Path(studies).mkdir()
    print(describe_start(served, studies, port))
