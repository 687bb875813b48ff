"""The command export."""

from pathlib import Path

from monai_uq.cli.options import Commands, add_command, add_option, imported_on_use, logging_to_the_terminal


def add_export(commands: Commands) -> None:
    function = logging_to_the_terminal()(imported_on_use("monai_uq:export_reviewed"))
    command = add_command(commands, "export", "write the reviewed cases as a data set for training", function)
    command.add_argument("run", type=Path, metavar="OUT", help="the output_dir of a run that was reviewed")
    add_option(command, "output_dir", type=Path, required=True, metavar="DIR", help="a new folder for the data set")
    add_option(command, "formats", nargs="+", metavar="FORMAT", help="also write the labels for slicer or as dicom")
    add_option(command, "channels", nargs="+", metavar="NAME", help="names the sequences; default: the model's, or CT")
    add_option(command, "images", type=Path, metavar="DIR", help="a folder to which the scans have moved")
