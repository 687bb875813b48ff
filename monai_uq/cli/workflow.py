"""The commands predict, calibrate and evaluate."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from monai_uq.base.choices import Score
from monai_uq.cli.options import (
    SWITCH,
    Commands,
    Options,
    add_command,
    add_identity_option,
    add_network_options,
    add_nnunet_options,
    add_option,
    logging_to_the_terminal,
)
from monai_uq.cli.study import add_study_options
from monai_uq.models.catalogue import list_bundles

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run

_MODEL = (
    f"one of {', '.join(list_bundles())}; or the folder of any bundle, of an nnU-Net, or of saved predictions. "
    "A bundle's config is code, and is run."
)


def add_predict(commands: Commands) -> None:
    command = _workflow_command(commands, "predict", "write labels, uncertainty maps, a table and a page to review")
    command.add_argument("cases", nargs="+", type=Path, metavar="IMAGES", help="a folder, a CSV list, or image files")
    _add_results(command)


def add_calibrate(commands: Commands) -> None:
    command = _workflow_command(
        commands, "calibrate", "fit intervals and verdicts on labelled cases, in OUT/calibration.json"
    )
    _add_data(command, "calibration")
    add_calibration_options(command)


def add_calibration_options(command: Options) -> None:
    add_option(command, "level", type=float, help="the share of true volumes that the intervals hold; default: 0.9")
    add_option(
        command, "confidence", type=float, help="with which this one calibration reaches the level; default: 0.8"
    )
    add_option(command, "margin_share", type=float, help="of a structure's voxels that its margins hold; default: 0.95")
    add_option(command, "num_copies", type=int, metavar="N", help="degraded copies of each scan; default: 2")


def add_evaluate(commands: Commands) -> None:
    command = _workflow_command(commands, "evaluate", "predict labelled cases, and score the results")
    _add_data(command, "test")
    _add_results(command)
    add_option(command, "surface_tolerance", type=float, metavar="MM", help="of the surface Dice; default: 1")


def _add_data(command: argparse.ArgumentParser, section: str) -> None:
    command.add_argument(
        "cases", nargs=1, type=Path, metavar="DATA", help="a labelled data set, a CSV list, or a reviewed run"
    )
    add_option(command, "section", help=f"of the split that our bundles' weights remember, or all; default: {section}")


def _add_results(command: argparse.ArgumentParser) -> None:
    add_option(
        command,
        "calibration",
        type=Path,
        metavar="FILE",
        help="from calibrate; default: the one that the weights carry, if any",
    )
    add_option(
        command,
        "min_dice",
        action="append",
        metavar="D [NAME=D ...]",
        help="accept cases and structures, so that at most 5%% of all are accepted below Dice D, as in 0.8 liver=0.9",
    )
    add_option(command, "formats", nargs="+", metavar="FORMAT", help="nifti, which is always written, dicom and slicer")
    add_option(command, "num_outlines", type=int, metavar="N", help="also write N plausible outlines of each case")
    add_option(command, "margins", **SWITCH, help="also write an inner and an outer mask of each structure")
    add_option(command, "diameter", **SWITCH, help="add the longest diameter, with its interval, to structures.csv")
    text = "also keep only the likeliest lesions, so that the expected share of false ones is at most this"
    add_option(command, "max_false_share", type=float, metavar="SHARE", help=text)
    add_option(command, "report_names", **SWITCH, help="show the cases' names in report.html")


def _workflow_command(commands: Commands, step: str, summary: str) -> argparse.ArgumentParser:
    command = add_command(commands, step, summary, partial(_run_workflow, step))
    command.add_argument("model", metavar="MODEL", help=_MODEL)
    add_option(command, "output_dir", type=Path, required=True, metavar="OUT", help="folder of the results")
    run = command.add_argument_group("the run")
    add_option(run, "dry_run", **SWITCH, help="list the cases and their headers' problems, and predict nothing")
    add_option(run, "series", metavar="TEXT", help="of a DICOM study, take the series with this in their description")
    add_option(run, "shard", metavar="I/N", help="take every N-th case, so that N jobs can share OUT")
    add_option(run, "resume", **SWITCH, help="keep the cases that an equal run has finished; default: true")
    add_option(run, "num_workers", type=int, metavar="N", help="processes that load the next cases meanwhile")
    add_option(run, "device", help="such as cpu or cuda:1; default: the GPU if there is one")
    model = command.add_argument_group("the model")
    add_option(
        model,
        "checkpoint",
        "--checkpoints",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="other weights; several are an ensemble",
    )
    add_option(
        model, "labels", nargs="+", metavar="[VALUE=]NAME", help="for anyone's bundle, and for saved predictions"
    )
    add_identity_option(model)
    text = "judge saved hard masks with the networks of the audit in this folder"
    add_option(model, "second_opinion", type=Path, metavar="AUDIT", help=text)
    add_nnunet_options(model)
    text = "apply this postprocessing.json of an nnU-Net to its label; default: none, as in nnUNetv2_predict"
    add_option(model, "postprocessing", type=Path, metavar="FILE", help=text)
    add_option(model, "orientation", metavar="LAS", help="for our bundles, where files do not say")
    add_option(model, "amp", **SWITCH, help="mixed precision on a GPU, for our bundles; default: true")
    add_network_options(model)
    add_option(
        model,
        "num_samples",
        type=int,
        metavar="N",
        help="passes through each network; the folds of one model.pt share them",
    )
    add_option(model, "seed", type=int, help="of the samples and outlines; default: 0")
    add_option(model, "tolerance", type=float, help="0.08 gives windows that are certain no dropout samples")
    measures = command.add_argument_group("the measures")
    add_option(measures, "entropy", **SWITCH, help="also write the three entropy maps")
    add_measuring_options(measures)
    return command


def add_measuring_options(measures: Options) -> None:
    add_option(
        measures, "score", choices=get_args(Score), metavar="NAME", help="what the confidence is made of: %(choices)s"
    )
    add_option(measures, "lesions", **SWITCH, help="also list and judge each separate piece, in lesions.csv")
    add_option(
        measures, "always_present", nargs="*", type=int, metavar="VALUE", help="the labels that every scan holds"
    )
    add_study_options(measures)


def _run_workflow(step: str, model: str, cases: list[Path], **options: object) -> None:
    from monai_uq.base.processes import leave_processes
    from monai_uq.workflow import api

    with logging_to_the_terminal():
        run = getattr(api, step)(model, cases[0] if len(cases) == 1 else cases, **options)
    leave_processes()
    if options.get("dry_run"):
        print_dry_run(run)


def print_dry_run(run: "Run") -> None:
    for case in run.cases:
        files = [*case.images, *case.labels, *case.predictions]
        print(f"{case.name}: {', '.join(map(str, files))}")
        if case.name in run.problems:
            print(f"    problem: {run.problems[case.name]}")
    if "" in run.problems:
        print(f"problem: {run.problems['']}")
    print(f"{len(run.cases)} case(s), {len(run.problems)} problem(s). Nothing was predicted or written.")
    if run.problems:
        raise SystemExit(1)
