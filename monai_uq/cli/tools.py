"""The commands around the workflow: a demonstration, phantoms, bundles' copies and overlays, and the analysis."""

from pathlib import Path

from monai_uq.cli.options import Commands, add_network_options, add_option, imported_on_use
from monai_uq.models.catalogue import copy_bundle, list_bundles


def add_demo(commands: Commands) -> None:
    command = commands.add_parser("demo", help="train on phantoms, predict, and draw the maps")
    add_option(
        command, "output_dir", type=Path, default=Path("demo"), help="a new or empty folder; default: %(default)s"
    )
    add_option(command, "max_epochs", type=int, default=8, help="epochs to train; default: %(default)s")
    command.set_defaults(command=imported_on_use("monai_uq.demo:run_demo"))


def add_phantoms(commands: Commands) -> None:
    command = commands.add_parser(
        "phantoms", help="write the tutorial's data: labelled phantoms, and a trial of others"
    )
    command.add_argument("folder", type=Path, metavar="DIR", help="gets labelled/, trial/ and trial.csv")
    command.set_defaults(command=_write_phantoms)


def add_copy(commands: Commands) -> None:
    command = commands.add_parser("copy-bundle", help="copy a bundle, with its weights, out of the package")
    command.add_argument("name", choices=list_bundles(), metavar="NAME", help="one of %(choices)s")
    command.add_argument("parent", nargs="?", type=Path, default=Path(), help="the copy is PARENT/NAME; default: here")
    command.set_defaults(command=lambda name, parent: print(copy_bundle(name, parent)))


def add_overlay(commands: Commands) -> None:
    command = commands.add_parser(
        "overlay",
        help="inspect your own bundle, and write an overlay that adds the maps",
        description="Builds the bundle's network, so it runs the config's code, as monai.bundle does.",
    )
    command.add_argument("bundle", type=Path, help="its folder, or its inference config")
    add_option(
        command, "output", type=Path, help="the overlay, which is never overwritten; default: BUNDLE_uq.json, here"
    )
    add_option(command, "checkpoints", nargs="+", type=Path, metavar="PATH", help="an ensemble: a folder, or files")
    add_network_options(command)
    command.set_defaults(command=imported_on_use("monai_uq.overlay.writing:write_overlay"))


def add_analyse(commands: Commands) -> None:
    command = commands.add_parser("analyse", help="make the tables and figures of Kwon et al. for one or more runs")
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output_dir, or a folder of folds")
    add_option(
        command, "output_dir", type=Path, default=Path("analysis"), help="folder of the results; default: %(default)s"
    )
    add_option(command, "cases", nargs="+", metavar="CASE", help="cases to draw; default: three")
    add_option(command, "top_fraction", type=float, default=0.01, help="of the joint density; default: %(default)s")
    command.set_defaults(command=_write_analysis)


def _write_phantoms(folder: Path) -> None:
    from monai_uq.training.phantoms import write_tutorial_data

    print(write_tutorial_data(folder.expanduser()))


def _write_analysis(runs: list[Path], output_dir: Path, cases: list[str] | None, top_fraction: float) -> None:
    from monai_uq.report.analysis import write_analysis

    print(f"The analysis is in {write_analysis(runs, output_dir, cases=cases, top_fraction=top_fraction)}.")
