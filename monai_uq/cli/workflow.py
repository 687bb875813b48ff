"""The commands predict, calibrate and evaluate."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from monai_uq.base.choices import Score
from monai_uq.cli.options import (
    MODEL_HELP,
    Commands,
    Options,
    add_calibration,
    add_command,
    add_identity_option,
    add_labels,
    add_network_options,
    add_nnunet_options,
    add_num_samples,
    add_option,
    add_output_dir,
    add_report_names,
    add_run_options,
    add_switch,
    add_tolerance,
    logging_to_the_terminal,
)

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run


def add_predict(commands: Commands) -> None:
    summary = "segment scans, and write uncertainty maps, tables of volumes and a quality control report"
    command = _workflow_command(commands, "predict", "IMAGES...", summary)
    meaning = "a folder of scans, a CSV list, or image files"
    command.add_argument("cases", nargs="+", type=Path, metavar="IMAGES", help=meaning)
    _add_decision(command)
    _add_further_results(command)
    _add_shared_groups(command)


def add_calibrate(commands: Commands) -> None:
    summary = "fit volume intervals, the expected Dice and out-of-distribution detection on labelled cases"
    command = _workflow_command(commands, "calibrate", "DATA", summary)
    _add_data(command)
    add_level(command)
    _add_section(add_calibration_options(command), "calibration")
    _add_shared_groups(command)


def add_evaluate(commands: Commands) -> None:
    summary = "predict labelled cases, and score the segmentations and their uncertainty against the ground truth"
    command = _workflow_command(commands, "evaluate", "DATA", summary)
    _add_data(command)
    _add_decision(command)
    _add_further_results(command)
    scoring = command.add_argument_group("the scores")
    add_option(scoring, "--surface_tolerance MM", "compute the surface Dice at this tolerance", "1", type=float)
    _add_section(scoring, "test")
    _add_shared_groups(command)


def add_level(command: Options) -> None:
    add_option(command, "--level LEVEL", "make the intervals cover this share of true volumes", "0.9", type=float)


def add_calibration_options(command: argparse.ArgumentParser) -> Options:
    """Add the group of a calibration's rarer options, and return it."""
    group = command.add_argument_group("the calibration")
    meaning = "make this one calibration reach its level with probability P"
    add_option(group, "--confidence P", meaning, "0.8", type=float)
    meaning = "make the inner and outer margins right for this share of a structure's voxels"
    add_option(group, "--margin_share SHARE", meaning, "0.95", type=float)
    meaning = "also predict N degraded copies of each scan, to learn how the model fails"
    add_option(group, "--num_copies N", meaning, "2", type=int)
    return group


def add_measuring_options(measures: Options) -> None:
    add_switch(measures, "--lesions", "list and judge each connected component in lesions.csv")
    meaning = "also measure several structures as one, as in hippocampus=1+2; give calibrate the same"
    add_option(measures, "--unions --union NAME=A+B", meaning, "none", nargs="+", action="extend")
    meaning = "count it as a failure if one of these label values is not found"
    default = "as learnt in training or calibration, else all classes of a softmax with 2 to 16 structures"
    add_option(measures, "--always_present VALUE", meaning, default, nargs="*", type=int)
    meaning = f"base the confidence on one of {', '.join(get_args(Score))}"
    add_option(measures, "--score NAME", meaning, "pairwise_dice", choices=get_args(Score))


def _workflow_command(commands: Commands, step: str, cases: str, summary: str) -> argparse.ArgumentParser:
    command = add_command(commands, step, f"MODEL {cases} --output_dir OUT", summary, partial(_run_workflow, step))
    command.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}. A bundle's config is run as code")
    add_output_dir(command)
    add_labels(command)
    meaning = "load these weights; several files or a folder make an ensemble"
    add_option(command, "--checkpoint --checkpoints PATH", meaning, "the model's own", nargs="+", type=Path)
    add_num_samples(command)
    return command


def _add_data(command: argparse.ArgumentParser) -> None:
    meaning = "a labelled data set, a CSV list, or the output folder of a reviewed run"
    command.add_argument("cases", nargs=1, type=Path, metavar="DATA", help=meaning)


def _add_section(group: Options, default: str) -> None:
    meaning = "with a bundle of ours, take this part of its data split, or all"
    add_option(group, "--section NAME", meaning, f"{default} and new patients")


def _add_decision(command: argparse.ArgumentParser) -> None:
    add_calibration(command)
    meaning = "send a case to review if its Dice may be below D, as in 0.8 or 0.8 liver=0.9"
    add_option(command, "--min_dice D [NAME=D ...]", meaning, "review all", action="append")


def _add_further_results(command: argparse.ArgumentParser) -> None:
    results = command.add_argument_group("further results")
    meaning = "also write dicom (Segmentations and Parametric Maps) or slicer (.seg.nrrd) files"
    add_option(results, "--formats FORMAT", meaning, "nifti alone", nargs="+")
    add_option(results, "--num_outlines N", "write N plausible segmentations of each case", "0", type=int)
    add_switch(results, "--margins", "write a calibrated inner and outer mask of each structure")
    add_switch(results, "--diameter", "measure each structure's longest diameter")
    meaning = "write a mask of the likeliest lesions, of which at most this share is expected to be false"
    add_option(results, "--max_false_share SHARE", meaning, "none", type=float)
    add_report_names(results)


def _add_shared_groups(command: argparse.ArgumentParser) -> None:
    measures = command.add_argument_group("what is measured")
    add_measuring_options(measures)
    add_switch(measures, "--entropy", "write maps of predictive entropy, expected entropy and mutual information")

    run = add_run_options(command)
    add_option(run, "--shard I/N", "take every N-th case from the I-th on, so that N jobs can share OUT", "all cases")

    sampling = command.add_argument_group("sampling")
    add_tolerance(sampling)
    add_network_options(sampling)
    meaning = "reduce the sampling noise of the epistemic map by blending neighbouring voxels"
    add_switch(sampling, "--smooth_epistemic", meaning, "true for one network with element-wise dropout")
    meaning = "use mixed precision: bfloat16 on a CPU where it is accurate enough, float16 on a GPU if the model does"
    add_switch(sampling, "--amp", meaning, "true")

    nnunet = command.add_argument_group("for an nnU-Net")
    add_nnunet_options(nnunet)
    meaning = "apply this postprocessing.json of an nnU-Net to its segmentation"
    add_option(nnunet, "--postprocessing FILE", meaning, "none", type=Path)

    saved = command.add_argument_group("for saved predictions")
    add_identity_option(saved)
    meaning = "judge single masks with the networks of the audit in this folder"
    add_option(saved, "--second_opinion AUDIT", meaning, "none", type=Path)

    ours = command.add_argument_group("for our bundles")
    meaning = "assume this orientation, such as LAS, for files that state none"
    add_option(ours, "--orientation CODE", meaning, "refuse such files")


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
