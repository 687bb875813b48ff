"""The commands study, compare and rescan."""

from collections.abc import Callable
from pathlib import Path

from monai_uq.cli.options import (
    Commands,
    add_command,
    add_option,
    add_output_dir,
    add_report_names,
    add_seed,
    imported_on_use,
    logging_to_the_terminal,
)


def add_study(commands: Commands) -> None:
    summary = "analyse a run's volumes for change within patients, differences between groups, and drift"
    command = add_command(commands, "study", "RUN --output_dir OUT", summary, _public_function("study"))
    command.add_argument("run", type=Path, metavar="RUN", help="the output folder of predict or evaluate")
    add_output_dir(command)
    add_option(command, "--structures NAME", "report only these structures", "all", nargs="+")
    add_option(command, "--by COLUMN", "group the patients by these columns", "group, arm or cohort", nargs="+")
    add_option(command, "--monitor COLUMN", "break down quality by these columns", "site, scanner", nargs="+")
    add_report_names(command)
    groups = command.add_argument_group("the patients to label")
    meaning = "draw enough patients to label for a group's confidence interval to be this wide, as in 0.5 or 10%"
    add_option(groups, "--width W", meaning, "10 patients a group")
    add_seed(groups)
    change = command.add_argument_group("change within a patient")
    meaning = "learn the smallest detectable change from this run on rescans"
    add_option(change, "--rescans RUN", meaning, "none", type=Path)
    meaning = "learn the error of a change from this run on labelled pairs of visits"
    add_option(change, "--labelled_pairs RUN", meaning, "the calibration's pairs, else the study's", type=Path)
    add_option(change, "--level LEVEL", "make the intervals of a change cover this share", "the run's", type=float)
    add_option(change, "--since", "measure each change from this visit", "first", choices=["first", "previous"])
    add_option(change, "--visit COLUMN", "read the visits from this column", "visit, timepoint or session")
    add_option(change, "--visits NAME", "put the visits in this order", "by date, else by name", nargs="+")
    add_option(change, "--date COLUMN", "read the dates from this column", "date, scan date or study date")
    meaning = "read dates such as 01/02/2024 in this order"
    add_option(change, "--date_order", meaning, "refuse ambiguous dates", choices=["dmy", "mdy"])
    add_option(change, "--track COLUMN", "tell one patient's sides or nodules apart by this column", "side")


def add_compare(commands: Commands) -> None:
    summary = "compare the scores and volumes of several runs on the same cases"
    command = add_command(commands, "compare", "RUN RUN... --output_dir OUT", summary, _public_function("compare"))
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the output folders of two or more runs")
    add_output_dir(command)
    add_option(command, "--names NAME", "name the runs in the tables", "their folders' names", nargs="+")


def add_rescan(commands: Commands) -> None:
    summary = "simulate rescans, from which study learns the smallest detectable change"
    command = add_command(commands, "rescan", "IMAGES --output_dir OUT", summary, _public_function("simulate_rescans"))
    command.add_argument("images", type=Path, metavar="IMAGES", help="a folder of scans or a CSV list")
    add_output_dir(command)
    add_option(command, "--num_rescans N", "simulate N rescans of each scan", "2", type=int)
    meaning = "name the sequences of a scan in the model's order"
    add_option(command, "--channels NAME", meaning, "one sequence", nargs="+")
    add_seed(command)


def _public_function(name: str) -> Callable[..., object]:
    return logging_to_the_terminal()(imported_on_use(f"monai_uq:{name}"))
