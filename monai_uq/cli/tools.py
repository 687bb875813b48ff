"""The commands around the workflow: a demonstration, phantoms, bundles' copies and overlays, and the analysis."""

from pathlib import Path

from monai_uq.cli.options import Commands, add_command, add_network_options, add_option, imported_on_use
from monai_uq.models.catalogue import copy_bundle, list_bundles


def add_demo(commands: Commands) -> None:
    summary = "train a small network on synthetic scans, and draw its uncertainty maps"
    command = add_command(commands, "demo", "", summary, imported_on_use("monai_uq.demo:run_demo"))
    add_option(command, "--output_dir OUT", "write the results to this new folder", "demo", type=Path)
    add_option(command, "--max_epochs N", "train for N epochs", "8", type=int)
    command.set_defaults(output_dir=Path("demo"), max_epochs=8)


def add_phantoms(commands: Commands) -> None:
    command = add_command(commands, "phantoms", "DIR", "write the tutorial's synthetic scans", _write_phantoms)
    command.add_argument("folder", type=Path, metavar="DIR", help="the folder for labelled/, trial/ and trial.csv")


def add_copy(commands: Commands) -> None:
    summary = "copy one of our bundles, with its weights, out of the package"
    command = add_command(commands, "copy-bundle", "NAME [PARENT]", summary, _copy_bundle)
    command.add_argument("name", choices=list_bundles(), metavar="NAME", help="one of %(choices)s")
    meaning = "the folder to copy it into; default: the current one"
    command.add_argument("parent", nargs="?", type=Path, default=Path(), metavar="PARENT", help=meaning)


def add_overlay(commands: Commands) -> None:
    summary = "write an overlay config that adds uncertainty maps to your bundle under monai.bundle run"
    function = imported_on_use("monai_uq.overlay.writing:write_overlay")
    command = add_command(commands, "overlay", "BUNDLE", summary, function, "The bundle's config is run as code.")
    command.add_argument("bundle", type=Path, metavar="BUNDLE", help="the bundle's folder or its inference config")
    add_option(command, "--output FILE", "write the overlay to this new file", "./BUNDLE_uq.json", type=Path)
    meaning = "make an ensemble of these weights, or of a folder of them"
    add_option(command, "--checkpoints PATH", meaning, "the bundle's own", nargs="+", type=Path)
    add_network_options(command)


def add_analyse(commands: Commands) -> None:
    summary = "make the tables and figures of the stroke paper (Kwon et al. 2018) from segmentation runs"
    command = add_command(commands, "analyse", "RUN...", summary, _write_analysis)
    meaning = "the output folder of a run, or a folder of its folds"
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=meaning)
    add_option(command, "--output_dir OUT", "write the results to this folder", "analysis", type=Path)
    add_option(command, "--cases CASE", "draw the maps of these cases", "three cases", nargs="+")
    meaning = "plot the joint density of this share of voxels, those with the most aleatoric variance"
    add_option(command, "--top_fraction SHARE", meaning, "0.01", type=float)
    command.set_defaults(output_dir=Path("analysis"), cases=None, top_fraction=0.01)


def _copy_bundle(name: str, parent: Path) -> None:
    print(copy_bundle(name, parent))


def _write_phantoms(folder: Path) -> None:
    from monai_uq.training.phantoms import write_tutorial_data

    print(write_tutorial_data(folder.expanduser()))


def _write_analysis(runs: list[Path], output_dir: Path, cases: list[str] | None, top_fraction: float) -> None:
    from monai_uq.report.analysis import write_analysis

    print(f"The analysis is in {write_analysis(runs, output_dir, cases=cases, top_fraction=top_fraction)}.")
