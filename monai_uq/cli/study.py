"""The commands study, compare and rescan."""

import argparse
from pathlib import Path

from monai_uq.cli.options import (
    SWITCH,
    Commands,
    Options,
    add_command,
    add_option,
    imported_on_use,
    logging_to_the_terminal,
)


def add_study(commands: Commands) -> None:
    _add_study(_command(commands, "study", "changes, corrected group means and drift, from a finished run", "study"))
    compare = _command(commands, "compare", "paired differences between finished runs", "compare")
    compare.add_argument("runs", nargs="+", type=Path, metavar="OUT", help="the output_dir of two or more runs")
    add_option(compare, "names", nargs="+", metavar="NAME", help="the runs' names; default: those of their folders")
    rescan = _command(commands, "rescan", "simulate rescans, for a floor under a study's changes", "simulate_rescans")
    rescan.add_argument("images", type=Path, metavar="IMAGES", help="a folder or a CSV list")
    add_option(rescan, "num_rescans", type=int, metavar="N", help="rescans of each scan; default: 2")
    add_option(rescan, "channels", nargs="+", metavar="NAME", help="the model's sequences in order, if it has several")
    add_option(rescan, "seed", type=int, help="seeds the poses and the noise; default: 0")


def add_study_options(workflow_command: Options) -> None:
    help_ = "also measure structures as one, such as hippocampus=1+2; calibrate with the same"
    add_option(workflow_command, "unions", "--union", nargs="+", action="extend", metavar="NAME=A+B", help=help_)


def _add_study(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", type=Path, metavar="OUT", help="the output_dir of predict or evaluate")
    add_option(command, "structures", nargs="+", metavar="NAME", help="the structures to report; default: all")
    add_option(command, "monitor", nargs="+", metavar="COLUMN", help="groups the quality; default: site, scanner")
    add_option(command, "report_names", **SWITCH, help="show the patients' names in study.html")
    groups = command.add_argument_group("groups")
    add_option(groups, "by", nargs="+", metavar="COLUMN", help="makes the groups; default: group, arm or cohort")
    add_option(groups, "width", metavar="W", help="label enough for intervals this wide, as 0.5 or 10%%")
    add_option(groups, "seed", type=int, help="seeds the draw of the cases to label; default: 0")
    change = command.add_argument_group("change")
    add_option(change, "rescans", type=Path, metavar="RUN", help="a run on real or simulated rescans")
    add_option(change, "labelled_pairs", type=Path, metavar="RUN", help="a run on patients with two labelled visits")
    add_option(
        change, "level", type=float, help="the share of true changes that the intervals hold; default: the run's"
    )
    add_option(change, "since", choices=["first", "previous"], help="the visit that a change is from; default: first")
    add_option(change, "visit", metavar="COLUMN", help="names the visits; default: visit, timepoint or session")
    add_option(change, "visits", nargs="+", metavar="NAME", help="their order, if neither names nor dates show it")
    add_option(change, "date", metavar="COLUMN", help="holds the dates; default: date, scan date and the like")
    add_option(change, "date_order", choices=["dmy", "mdy"], help="where dates such as 01/02/2024 leave it open")
    add_option(change, "track", metavar="COLUMN", help="tells one patient's sides or nodules apart; default: side")


def _command(commands: Commands, name: str, summary: str, function: str) -> argparse.ArgumentParser:
    """Add the command that runs one of our public functions."""
    command = add_command(commands, name, summary, logging_to_the_terminal()(imported_on_use(f"monai_uq:{function}")))
    add_option(command, "output_dir", type=Path, required=True, metavar="DIR", help="folder of the results")
    return command
