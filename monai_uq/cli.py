"""The monai-uq command."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

from monai.utils import ensure_tuple, str2bool

from monai_uq._version import __version__
from monai_uq.base.errors import InputError
from monai_uq.base.processes import leave_processes
from monai_uq.cases.raters import label_paths
from monai_uq.demo import run_demo
from monai_uq.label.writing import describe_start, write_app
from monai_uq.models.catalogue import copy_bundle, list_bundles
from monai_uq.models.samplers import SOURCES
from monai_uq.overlay.writing import write_overlay
from monai_uq.prediction.confidence import Score
from monai_uq.report.analysis import write_analysis
from monai_uq.workflow.api import Run, calibrate, evaluate, predict

_MODEL = (
    f"one of {', '.join(list_bundles())}; or the folder of any bundle, of an nnU-Net, or of saved predictions. "
    "A bundle's config is code, and is run."
)
_SWITCH: dict[str, Any] = {"nargs": "?", "const": True, "type": str2bool, "metavar": "true|false"}


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


def _run_workflow(step: Callable[..., Run], model: str, cases: list[Path], **options: Any) -> None:
    with _logging_to_the_terminal():
        run = step(model, cases[0] if len(cases) == 1 else cases, **options)
    leave_processes()
    if options.get("dry_run"):
        _print_dry_run(run)


def _print_dry_run(run: Run) -> None:
    for case in run.cases:
        files = [*ensure_tuple(case["image"]), *label_paths(case), *case.get("predictions", ())]
        print(f"{case['case']}: {', '.join(map(str, files))}")
        if case["case"] in run.problems:
            print(f"    problem: {run.problems[case['case']]}")
    if "" in run.problems:
        print(f"problem: {run.problems['']}")
    print(f"{len(run.cases)} case(s), {len(run.problems)} problem(s). Nothing was predicted or written.")
    if run.problems:
        raise SystemExit(1)


@contextmanager
def _logging_to_the_terminal() -> Iterator[None]:
    logger, handler = logging.getLogger("monai_uq"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _write_label_app(studies: Path | None, port: int, **options: Any) -> None:
    served = write_app(**options)
    if studies is None:
        studies = served.folder / "studies"
        studies.mkdir()
    print(describe_start(served, studies, port))


def _parser() -> argparse.ArgumentParser:
    description = "Uncertainty for medical segmentation. Research software, not a medical device."
    parser = argparse.ArgumentParser(prog="monai-uq", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (
        _add_predict,
        _add_calibrate,
        _add_evaluate,
        _add_demo,
        _add_copy,
        _add_overlay,
        _add_label_app,
        _add_analyse,
    ):
        add(commands)
    return parser


def _option(parser: Any, name: str, *aliases: str, **settings: Any) -> None:
    """With underscores, as in a bundle's overrides, or with hyphens."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), **settings)


def _add_predict(commands: Any) -> None:
    command = _workflow_command(commands, predict, "write labels, uncertainty maps, a table and a page to review")
    command.add_argument("cases", nargs="+", type=Path, metavar="IMAGES", help="a folder, a CSV list, or image files")
    _add_results(command)


def _add_calibrate(commands: Any) -> None:
    command = _workflow_command(
        commands, calibrate, "fit intervals and verdicts on labelled cases, in OUT/calibration.json"
    )
    _add_data(command, "calibration")
    _option(command, "level", type=float, help="the share of true volumes that the intervals hold; default: 0.9")
    _option(command, "confidence", type=float, help="with which this one calibration reaches the level; default: 0.8")
    _option(command, "margin_share", type=float, help="of a structure's voxels that its margins hold; default: 0.95")
    _option(command, "num_copies", type=int, metavar="N", help="degraded copies of each scan; default: 2")


def _add_evaluate(commands: Any) -> None:
    command = _workflow_command(commands, evaluate, "predict labelled cases, and score the results")
    _add_data(command, "test")
    _add_results(command)
    _option(command, "surface_tolerance", type=float, metavar="MM", help="of the surface Dice; default: 1")


def _add_data(command: Any, section: str) -> None:
    command.add_argument("cases", nargs=1, type=Path, metavar="DATA", help="a labelled data set, or a CSV list")
    _option(command, "section", help=f"of the split that our bundles' weights remember, or all; default: {section}")


def _add_results(command: Any) -> None:
    _option(command, "calibration", type=Path, metavar="FILE", help="default: the one that the weights carry, if any")
    _option(
        command,
        "min_dice",
        type=float,
        metavar="D",
        help="accept cases, so that at most 5%% of all are accepted below Dice D",
    )
    _option(command, "num_outlines", type=int, metavar="N", help="also write N plausible outlines of each case")
    _option(command, "margins", **_SWITCH, help="also write an inner and an outer mask of each structure")
    _option(command, "diameter", **_SWITCH, help="add the longest diameter, with its interval, to structures.csv")
    _option(command, "report_names", **_SWITCH, help="show the cases' names in report.html")


def _workflow_command(commands: Any, step: Callable[..., Run], summary: str) -> Any:
    """Options that are not given are left out, so that the defaults are those of the Python function."""
    command = commands.add_parser(
        step.__name__, help=summary, description=summary.capitalize(), argument_default=argparse.SUPPRESS
    )
    command.set_defaults(command=partial(_run_workflow, step))
    command.add_argument("model", metavar="MODEL", help=_MODEL)
    _option(command, "output_dir", type=Path, required=True, metavar="OUT", help="folder of the results")
    run = command.add_argument_group("the run")
    _option(run, "dry_run", **_SWITCH, help="list the cases and their problems, and predict nothing")
    _option(run, "shard", metavar="I/N", help="take every N-th case, so that N jobs can share OUT")
    _option(run, "resume", **_SWITCH, help="keep the cases that an equal run has finished; default: true")
    _option(run, "num_workers", type=int, metavar="N", help="processes that load the next cases meanwhile")
    _option(run, "device", help="default: the GPU if there is one")
    model = command.add_argument_group("the model")
    _option(
        model,
        "checkpoint",
        "--checkpoints",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="other weights; several are an ensemble",
    )
    _option(model, "labels", nargs="+", metavar="[VALUE=]NAME", help="for anyone's bundle, and for saved predictions")
    _option(model, "folds", nargs="+", metavar="FOLD", help="of an nnU-Net; default: all that have finished")
    _option(model, "mirror", **_SWITCH, help="false turns off an nnU-Net's mirroring")
    _option(model, "orientation", metavar="LAS", help="for our bundles, where files do not say")
    _option(model, "amp", **_SWITCH, help="mixed precision on a GPU, for our bundles; default: true")
    _add_network_options(model)
    _option(model, "num_samples", type=int, metavar="N", help="passes through each network")
    _option(model, "seed", type=int, help="default: 0")
    _option(model, "tolerance", type=float, help="0.08 gives windows that are certain no dropout samples")
    measures = command.add_argument_group("the measures")
    _option(measures, "entropy", **_SWITCH, help="also write the three entropy maps")
    _option(measures, "score", choices=get_args(Score), metavar="NAME", help="what the confidence is made of")
    _option(measures, "lesions", **_SWITCH, help="also list each separate piece, in lesions.csv")
    _option(measures, "always_present", nargs="*", type=int, metavar="VALUE", help="the labels that every scan holds")
    return command


def _add_network_options(command: Any) -> None:
    _option(command, "source", nargs="+", choices=SOURCES, help="default: an ensemble, else dropout, else augmentation")
    _option(command, "add_dropout", type=float, metavar="RATE", help="to a network that was trained without")
    _option(command, "flip_axes", nargs="*", type=int, metavar="AXIS", help="default: those of the training")
    _option(command, "activation", choices=["softmax", "sigmoid"], help="default: as the postprocessing shows")
    key_help = "which of the network's several outputs is the prediction"
    _option(command, "output_key", type=lambda key: int(key) if key.isdigit() else key, metavar="KEY", help=key_help)


def _add_demo(commands: Any) -> None:
    command = commands.add_parser("demo", help="train on phantoms, predict, and draw the maps")
    _option(command, "output_dir", type=Path, default=Path("demo"), help="default: %(default)s")
    _option(command, "max_epochs", type=int, default=8, help="default: %(default)s")
    command.set_defaults(command=run_demo)


def _add_copy(commands: Any) -> None:
    command = commands.add_parser("copy-bundle", help="copy a bundle, with its weights, out of the package")
    command.add_argument("name", choices=list_bundles())
    command.add_argument("parent", nargs="?", type=Path, default=Path(), help="the copy is PARENT/NAME; default: here")
    command.set_defaults(command=lambda name, parent: print(copy_bundle(name, parent)))


def _add_overlay(commands: Any) -> None:
    command = commands.add_parser(
        "overlay",
        help="inspect your own bundle, and write an overlay that adds the maps",
        description="Builds the bundle's network, so it runs the config's code, as monai.bundle does.",
    )
    command.add_argument("bundle", type=Path, help="its folder, or its inference config")
    _option(command, "output", type=Path, help="default: BUNDLE_uq.json, here")
    _option(command, "checkpoints", nargs="+", type=Path, metavar="PATH", help="an ensemble: a folder, or files")
    _add_network_options(command)
    command.set_defaults(command=write_overlay)


def _add_label_app(commands: Any) -> None:
    command = commands.add_parser(
        "label-app",
        help="write a MONAI Label app that shows the uncertainty, ranks the cases and retrains",
        description="Copies the bundle into DIR. It runs the config's code, as monai.bundle does.",
    )
    command.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    bundle_help = f"a folder, or one of {', '.join(list_bundles())}; default: %(default)s"
    _option(command, "bundle", default="hippocampus_uq", help=bundle_help)
    weights = command.add_mutually_exclusive_group()
    _option(weights, "checkpoint", type=Path, help="weights to serve; default: the bundle's models/model.pt")
    _option(weights, "untrained", action="store_true", help="start with no weights")
    _option(command, "labels", nargs="+", metavar="[VALUE=]NAME", help="default: of the weights, or the metadata")
    _option(command, "channels", nargs="+", metavar="NAME", help="of the images, for our bundles without weights")
    _option(command, "overlay", type=Path, help="for the inference config; default for your own bundle: written")
    _option(command, "studies", type=Path, help="the folder of images in the printed command; default: DIR/studies")
    _option(command, "port", type=int, default=8000, help="in the printed command; default: %(default)s")
    command.set_defaults(command=_write_label_app)


def _add_analyse(commands: Any) -> None:
    command = commands.add_parser("analyse", help="make the tables and figures of Kwon et al. for one or more runs")
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="an output_dir, or a folder of folds")
    _option(command, "output_dir", type=Path, default=Path("analysis"), help="default: %(default)s")
    _option(command, "cases", nargs="+", metavar="CASE", help="cases to draw; default: three")
    _option(command, "top_fraction", type=float, default=0.01, help="of the joint density; default: %(default)s")
    command.set_defaults(command=lambda **options: print(f"The analysis is in {write_analysis(**options)}."))
