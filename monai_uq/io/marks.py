"""Knowing a file of ours by its content, where no receipt lists it."""

import re
from enum import Enum, auto
from pathlib import Path

from isal import igzip

SOFTWARE = "monai_uq"
# In a comment of a NRRD file, and in the preamble of a DICOM file. The number is the version of their layout.
LABEL_MARK, MAP_MARK = f"{SOFTWARE} 1 label", f"{SOFTWARE} 1 variance"
# Weights list their tensors before they say what they are.
_BYTES_READ = 1 << 20
_NIFTI_DESCRIPTION = rb"(?s).{148}monai_uq \d+ "
_CASES_COLUMN = (
    rb"(?:(?:volume_ml|area_mm2|pixels|confidence)_\d[\w+]*|calibrated|interval_level|pairwise_dice|\w+_per_\w+"
    rb"|aleatoric|epistemic|ejection_fraction\w+|report_id|error|expected_dice\w*|familiarity|accepted_up_to|decision"
    rb"|reason|patient|void|unfamiliar_in|soft_dice)"
)


class Mark(Enum):
    """The kind of a file of ours. A ``RESULT`` is only computed, and an ``EDITABLE`` one may have been corrected."""

    RESULT = auto()
    EDITABLE = auto()


# The first whose ending and beginning fit counts.
_MARKS = (
    (".nii.gz", _NIFTI_DESCRIPTION + rb"(?!label|map)", Mark.RESULT),
    (".nii.gz", _NIFTI_DESCRIPTION, Mark.EDITABLE),
    (".seg.nrrd", rb"NRRD0004\n# monai_uq \d+ label", Mark.EDITABLE),
    (".dcm", rb"monai_uq \d+ variance", Mark.RESULT),
    (".dcm", rb"monai_uq \d+ label", Mark.EDITABLE),
    (".html", rb"(?s)\s*<!doctype html>.{,600}<title>Cases to review</title>", Mark.RESULT),
    (".png", rb"(?s).{,200}Software\x00monai_uq label", Mark.EDITABLE),
    (".png", rb"(?s).{,200}Software\x00monai_uq", Mark.RESULT),
    ("", rb"(?s)PK\x03\x04.*monai_uq\.spec", Mark.RESULT),
    ("run.json", rb'\{\s*"format_version": \d+,\s*"status": "\w+",\s*"started"', Mark.RESULT),
    ("_contours.json", rb'\{"format_version": \d+, "space": "RAS", "calibrated"', Mark.EDITABLE),
    ("_contours.mrk.json", rb'\{\r?\n "@schema"', Mark.EDITABLE),
    (".vtk", rb"# vtk DataFile Version 3.0\nmonai_uq ", Mark.EDITABLE),
    ("cases.csv", rb"case,confidence(?:," + _CASES_COLUMN + rb")*\r\n", Mark.EDITABLE),
    (".csv", rb"run,variance_of,", Mark.EDITABLE),
)


def mark_of(path: Path) -> Mark | None:
    """Return the kind of a file of ours, or None for anybody else's and for one that cannot be read."""
    try:
        if path.name.endswith(".gz"):
            with igzip.open(path) as file:
                beginning = file.read(256)
        else:
            with path.open("rb") as file:
                beginning = file.read(_BYTES_READ)
    except Exception:  # Each kind of damage to an archive has an error of its own.
        return None
    for ending, pattern, mark in _MARKS:
        if path.name.endswith(ending) and re.match(pattern, beginning):
            return mark
    return None
