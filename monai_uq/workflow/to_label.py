"""The random patients whose labels would calibrate a model for a new site."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.cases.case import Case
from monai_uq.cases.lots import draw_patients
from monai_uq.cases.names import patient_in
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import require_free
from monai_uq.runs.draw import NUM_DRAWN
from monai_uq.uncertainty.conformal import Guarantee


def write_to_label(
    cases: Sequence[Case], columns: Mapping[str, Mapping[str, str]], channels: Sequence[str], path: Path
) -> str:
    """Write a list of cases that lacks only its labels, and return the advice that goes with it.

    The draw knows only the patients' names. One that went by how the scans look would void the guarantee.

    Args:
        columns: the ``study_columns`` of each case, which name its patient.
        channels: the names of the model's input channels, if it has any.
    """
    guarantee = Guarantee()
    gains = (
        f"{MIN_PATIENTS} patients give an expected Dice and a familiarity, {guarantee.patients_needed} give "
        f"{guarantee.level:.0%} intervals, {PATIENTS_NEEDED} give decisions, and more make the intervals narrower."
    )
    if all(case.is_labelled for case in cases):
        return f"These cases have labels, so run monai-uq calibrate on them. {gains}"
    if not all(case.images and case.images[0].exists() for case in cases):
        return f"Label random patients of this site, and run monai-uq calibrate on them. {gains}"
    patients = {case.name: columns[case.name].get("patient") or patient_in(case.name) for case in cases}
    drawn = draw_patients(patients.values(), NUM_DRAWN)
    rows = [_row(case, patient, channels) for patient in drawn for case in cases if patients[case.name] == patient]
    try:
        require_free([path])
    except InputError:
        return f"{path.name} has been worked on, and is kept. Run monai-uq calibrate on it. {gains}"
    write_csv(list({row["case"]: row for row in rows}.values()), path)
    return (
        f"To calibrate for this site, correct or accept the {len(drawn)} random patients of {path.name} in monai-uq "
        "review, from the top, and run monai-uq calibrate on this run's folder. Labels that are drawn from scratch "
        f"are better: enter their files in that list, and calibrate on it. {gains}"
    )


def _row(case: Case, patient: str, channels: Sequence[str]) -> dict[str, str]:
    """Return a case's row of a list. All phases of one file make the same row, which is split again as it is read."""
    count = len(case.images)
    numbered = [f"sequence_{number}" for number in range(1, count + 1)]
    headings = ["image"] if count == 1 else channels if len(channels) == count else numbered
    return {
        "case": case.name if case.phase is None else re.sub(r"_phase\d+$", "", case.name),
        "patient": patient,
        **{heading: str(path.absolute()) for heading, path in zip(headings, case.images, strict=True)},
        "label": str(case.labels[0].absolute()) if len(case.labels) == 1 else "",
    }
