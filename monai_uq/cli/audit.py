"""The command audit."""

from pathlib import Path

from monai_uq.cli.options import SWITCH, Commands, add_command, add_option, logging_to_the_terminal
from monai_uq.cli.workflow import print_dry_run


def add_audit(commands: Commands) -> None:
    summary = "find the masks or training labels that are probably wrong, with no ground truth"
    command = add_command(commands, "audit", summary, _run)
    text = "a labelled data set or a CSV list, whose labels are judged; with --masks, any images"
    command.add_argument("data", type=Path, metavar="DATA", help=text)
    add_option(command, "output_dir", type=Path, required=True, metavar="OUT", help="folder of the results")
    add_option(command, "masks", type=Path, metavar="FOLDER", help="judge the masks that some tool has saved there")
    add_option(command, "labels", nargs="+", metavar="[VALUE=]NAME", help="the label values to audit, with their names")
    text = "end the training of the second opinion after so many minutes; default: no bound"
    add_option(command, "training_minutes", type=float, metavar="M", help=text)
    text = "use the networks of the audit in this folder, and train none"
    add_option(command, "second_opinion", type=Path, metavar="AUDIT", help=text)
    add_option(command, "report_names", **SWITCH, help="show the cases' names in report.html")
    add_option(command, "dry_run", **SWITCH, help="list the cases and their problems, and train and write nothing")
    text = "of a DICOM study, take the series with this in their description"
    add_option(command, "series", metavar="TEXT", help=text)
    text = "keep the networks and cases that an equal audit has finished; default: true"
    add_option(command, "resume", **SWITCH, help=text)
    add_option(command, "num_workers", type=int, metavar="N", help="processes that load the next cases meanwhile")
    add_option(command, "device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add_option(command, "seed", type=int, help="of the training; default: 0")


def _run(**options: object) -> None:
    from monai_uq.auditing.api import audit

    with logging_to_the_terminal():
        run = audit(**options)  # type: ignore[arg-type]
    if options.get("dry_run"):
        print_dry_run(run)
