"""The commands study, compare and rescan."""

import argparse
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from monai_uq.cli.options import SWITCH, add_option, logging_to_the_terminal


def add_study(commands: Any) -> None:
    _add_study(_command(commands, "study", "changes, corrected group means and drift, from a finished run", "study"))
    compare = _command(commands, "compare", "paired differences between finished runs", "compare")
    compare.add_argument("runs", nargs="+", type=Path, metavar="OUT", help="the output_dir of two or more runs")
    add_option(compare, "names", nargs="+", metavar="NAME", help="of the runs; default: those of their folders")
    rescan = _command(commands, "rescan", "simulate rescans, for a floor under a study's changes", "simulate_rescans")
    rescan.add_argument("images", type=Path, metavar="IMAGES", help="a folder or a CSV list")
    add_option(rescan, "num_rescans", type=int, metavar="N", help="of each scan; default: 2")
    add_option(rescan, "channels", nargs="+", metavar="NAME", help="the model's sequences in order, if it has several")
    add_option(rescan, "seed", type=int, help="of the poses and the noise; default: 0")


def add_study_options(workflow_command: Any) -> None:
    help_ = "also measure structures as one, such as hippocampus=1+2; calibrate with the same"
    add_option(workflow_command, "unions", "--union", nargs="+", action="extend", metavar="NAME=A+B", help=help_)


def _add_study(command: Any) -> None:
    command.add_argument("run", type=Path, metavar="OUT", help="the output_dir of predict or evaluate")
    add_option(command, "structures", nargs="+", metavar="NAME", help="those to report; default: all")
    add_option(command, "monitor", nargs="+", metavar="COLUMN", help="show the quality by it; default: site, scanner")
    add_option(command, "report_names", **SWITCH, help="show the patients' names in study.html")
    groups = command.add_argument_group("groups")
    add_option(groups, "by", nargs="+", metavar="COLUMN", help="makes the groups; default: group, arm or cohort")
    add_option(groups, "width", metavar="W", help="of a mean's whole interval, as 0.5 or 10%%; sets how many to label")
    add_option(groups, "seed", type=int, help="of the cases that are drawn to label; default: 0")
    change = command.add_argument_group("change")
    add_option(change, "rescans", type=Path, metavar="RUN", help="of patients scanned again, or of monai-uq rescan")
    add_option(change, "labelled_pairs", type=Path, metavar="RUN", help="of patients with two labelled visits")
    add_option(
        change, "level", type=float, help="the share of true changes that the intervals hold; default: the run's"
    )
    add_option(change, "since", choices=["first", "previous"], help="the visit that a change is from; default: first")
    add_option(change, "visit", metavar="COLUMN", help="of the visits; default: visit, timepoint or session")
    add_option(change, "visits", nargs="+", metavar="NAME", help="in order, if neither they nor the dates show it")
    add_option(change, "date", metavar="COLUMN", help="of the dates; default: date, scan date and the like")
    add_option(change, "date_order", choices=["dmy", "mdy"], help="where dates such as 01/02/2024 leave it open")
    add_option(change, "track", metavar="COLUMN", help="tells one patient's sides or nodules apart; default: side")


def _command(commands: Any, name: str, summary: str, function: str) -> Any:
    """Options that are not given are left out, so that the defaults are those of the Python function."""
    command = commands.add_parser(
        name, help=summary, description=summary.capitalize(), argument_default=argparse.SUPPRESS
    )
    command.set_defaults(command=partial(_run, function))
    add_option(command, "output_dir", type=Path, required=True, metavar="DIR", help="folder of the results")
    return command


def _run(function: str, **options: Any) -> None:
    with logging_to_the_terminal():
        getattr(import_module("monai_uq"), function)(**options)
