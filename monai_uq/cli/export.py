"""The command export."""

from pathlib import Path

from monai_uq.cli.options import (
    Commands,
    add_command,
    add_moved_images,
    add_option,
    imported_on_use,
    logging_to_the_terminal,
)


def add_export(commands: Commands) -> None:
    function = logging_to_the_terminal()(imported_on_use("monai_uq:export_reviewed"))
    summary = "write the corrected and accepted cases as a training set in nnU-Net's layout"
    command = add_command(commands, "export", "RUN --output_dir DIR", summary, function)
    command.add_argument("run", type=Path, metavar="RUN", help="the output folder of a reviewed run")
    add_option(command, "--output_dir DIR", "write the data set to this new folder", type=Path, required=True)
    meaning = "also write the labels as dicom Segmentations or slicer .seg.nrrd files"
    add_option(command, "--formats FORMAT", meaning, "nifti alone", nargs="+")
    meaning = "name the image channels in dataset.json"
    add_option(command, "--channels NAME", meaning, "the model's names, or CT", nargs="+")
    add_moved_images(command)
