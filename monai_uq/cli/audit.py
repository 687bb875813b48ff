"""The command audit."""

from pathlib import Path

from monai_uq.cli.options import (
    Commands,
    add_command,
    add_option,
    add_output_dir,
    add_report_names,
    add_run_options,
    logging_to_the_terminal,
)
from monai_uq.cli.workflow import print_dry_run


def add_audit(commands: Commands) -> None:
    summary = "find the masks or training labels that are probably wrong, with no ground truth"
    command = add_command(commands, "audit", "DATA --output_dir OUT", summary, _run)
    meaning = "a labelled data set or a CSV list; with --masks, the scans alone"
    command.add_argument("data", type=Path, metavar="DATA", help=meaning)
    add_output_dir(command)
    add_option(command, "--masks FOLDER", "audit the masks in this folder", "the labels in DATA", type=Path)
    meaning = "audit only these label values and name them, as in 1=liver 2=tumour"
    add_option(command, "--labels [VALUE=]NAME", meaning, "all", nargs="+")
    meaning = "train the two second-opinion networks for at most M minutes of wall time in all"
    add_option(command, "--training_minutes M", meaning, "no limit", type=float)
    meaning = "reuse the networks of the audit in this folder"
    add_option(command, "--second_opinion AUDIT", meaning, "train new ones", type=Path)
    add_report_names(command)
    add_run_options(command)


def _run(**options: object) -> None:
    from monai_uq.auditing.api import audit

    with logging_to_the_terminal():
        run = audit(**options)  # type: ignore[arg-type]
    if options.get("dry_run"):
        print_dry_run(run)
