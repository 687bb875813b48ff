"""The monai-uq command."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_uq._version import __version__
from monai_uq.base.errors import InputError
from monai_uq.demo import run_demo
from monai_uq.label.writing import describe_start, write_app
from monai_uq.models.catalogue import copy_bundle, list_bundles
from monai_uq.overlay.writing import SOURCES, write_overlay
from monai_uq.report.analysis import write_analysis


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


def _write_label_app(studies: Path | None, port: int, **options: Any) -> None:
    served = write_app(**options)
    if studies is None:
        (studies := served.folder / "studies").mkdir()
    print(describe_start(served, studies, port))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="monai-uq", description="Uncertainty for MONAI. Research software, not a medical device."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train on phantoms, predict, and draw the maps")
    demo.add_argument("--output_dir", "--output-dir", type=Path, default=Path("demo"), help="default: %(default)s")
    demo.add_argument("--max_epochs", "--max-epochs", type=int, default=8, help="default: %(default)s")
    demo.set_defaults(command=run_demo)

    copy = commands.add_parser("copy-bundle", help="copy a bundle, with its weights, out of the package")
    copy.add_argument("name", choices=list_bundles())
    copy.add_argument("parent", nargs="?", type=Path, default=Path(), help="the copy is PARENT/NAME; default: here")
    copy.set_defaults(command=lambda name, parent: print(copy_bundle(name, parent)))

    overlay = commands.add_parser(
        "overlay",
        help="inspect your own bundle, and write an overlay that adds the maps",
        description="Builds the bundle's network, so it runs the config's code, as monai.bundle does.",
    )
    overlay.add_argument("bundle", type=Path, help="its folder, or its inference config")
    overlay.add_argument("--output", type=Path, help="default: BUNDLE_uq.json, here")
    overlay.add_argument("--source", nargs="+", choices=SOURCES, help="default: dropout if it works, else augmentation")
    overlay.add_argument("--checkpoints", nargs="+", type=Path, metavar="PATH", help="an ensemble: a folder, or files")
    overlay.add_argument(
        "--add_dropout", "--add-dropout", type=float, metavar="RATE", help="to a network that was trained without"
    )
    overlay.add_argument(
        "--flip_axes", "--flip-axes", nargs="*", type=int, metavar="AXIS", help="default: those of the training"
    )
    overlay.add_argument("--activation", choices=["softmax", "sigmoid"], help="default: as the postprocessing shows")
    overlay.add_argument(
        "--output_key",
        "--output-key",
        type=lambda key: int(key) if key.isdigit() else key,
        help="which of the network's several outputs is the prediction",
    )
    overlay.set_defaults(command=write_overlay)

    label = commands.add_parser(
        "label-app",
        help="write a MONAI Label app that shows the uncertainty, ranks the cases and retrains",
        description="Copies the bundle into DIR. It runs the config's code, as monai.bundle does.",
    )
    label.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    label.add_argument(
        "--bundle",
        default="hippocampus_uq",
        help=f"a folder, or one of {', '.join(list_bundles())}; default: %(default)s",
    )
    weights = label.add_mutually_exclusive_group()
    weights.add_argument("--checkpoint", type=Path, help="weights to serve; default: the bundle's models/model.pt")
    weights.add_argument("--untrained", action="store_true", help="start with no weights")
    label.add_argument("--labels", nargs="+", metavar="[VALUE=]NAME", help="default: of the weights, or the metadata")
    label.add_argument("--channels", nargs="+", metavar="NAME", help="of the images, for our bundles without weights")
    label.add_argument("--overlay", type=Path, help="for the inference config; default for your own bundle: written")
    label.add_argument("--studies", type=Path, help="the folder of images in the printed command; default: DIR/studies")
    label.add_argument("--port", type=int, default=8000, help="in the printed command; default: %(default)s")
    label.set_defaults(command=_write_label_app)

    analyse = commands.add_parser("analyse", help="make the tables and figures of Kwon et al. for one or more runs")
    analyse.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output_dir, or a folder of folds")
    analyse.add_argument(
        "--output_dir", "--output-dir", type=Path, default=Path("analysis"), help="default: %(default)s"
    )
    analyse.add_argument("--cases", nargs="+", metavar="CASE", help="cases to draw; default: three")
    analyse.add_argument(
        "--top_fraction", "--top-fraction", type=float, default=0.01, help="of the joint density; default: %(default)s"
    )
    analyse.set_defaults(command=lambda **options: print(f"The analysis is in {write_analysis(**options)}."))
    return parser
