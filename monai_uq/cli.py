"""The monai-uq command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from monai_uq._version import __version__
from monai_uq.bundle import copy_bundle, list_bundles
from monai_uq.demo import run_demo
from monai_uq.errors import InputError


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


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
    return parser
