"""The tutorial's data: phantoms to train on, and a made-up trial whose true answer is known."""

from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter

from monai_uq.io.tables import write_csv
from monai_uq.io.writer import new_file, writing_case
from monai_uq.training.phantoms import draw_organ, write_organ_phantoms

# With the default split, that leaves enough calibration patients for every guarantee.
_NUM_LABELLED = 90
_NUM_PATIENTS = 40
# The patients are drawn independently, so the first ones are a random sample.
_NUM_PATIENTS_WITH_LABELS = 12
_VOLUME_LOST = {"placebo": 0.12, "treated": 0.04}
_SPOILED_PATIENTS = (17, 26, 35)


def write_tutorial_data(folder: Path) -> str:
    """Write ``labelled/``, ``trial/`` and ``trial.csv``, and return what they hold, in words."""
    write_organ_phantoms(folder / "labelled", _NUM_LABELLED)
    with writing_case(folder, ".phantoms"):
        rows = [_write_visit(folder, patient, year) for patient in range(1, _NUM_PATIENTS + 1) for year in (0, 1)]
        write_csv(rows, folder / "trial.csv")
    losses = " and ".join(f"{share:.0%} in the {group} group" for group, share in _VOLUME_LOST.items())
    return (
        f"{folder / 'labelled'} has {_NUM_LABELLED} labelled scans.\n"
        f"{folder / 'trial.csv'} lists {_NUM_PATIENTS} other patients with two visits each, "
        f"of whom {_NUM_PATIENTS_WITH_LABELS} have labels.\nIn that year their organ shrinks by {losses}."
    )


def _write_visit(folder: Path, patient: int, year: int) -> dict[str, str]:
    """Its row of the list."""
    group, case = list(_VOLUME_LOST)[patient % 2], f"P{patient:02}_visit{year + 1}"
    anatomy_rng, noise_rng = np.random.default_rng([1, patient]), np.random.default_rng([2, patient, year])
    image, label = draw_organ(anatomy_rng, 1 - year * _VOLUME_LOST[group], noise_rng)
    if year and patient in _SPOILED_PATIENTS:
        image = _moved(image, noise_rng)
    files = {"image": f"trial/images/{case}.nii.gz", "label": ""}
    _save(image, folder / files["image"])
    if patient <= _NUM_PATIENTS_WITH_LABELS:
        files["label"] = f"trial/labels/{case}.nii.gz"
        _save(label, folder / files["label"])
    date = f"{2024 + year}-{patient % 12 + 1:02}-15"
    return {"case": case, **files, "patient": f"P{patient:02}", "visit": str(year + 1), "date": date, "group": group}


def _moved(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As if the patient had moved: a double image, blurred and noisy."""
    double = gaussian_filter(image + np.roll(image, 7, axis=0), 1) / 2
    return (double + 25 * rng.standard_normal(image.shape)).astype(np.float32)


def _save(array: np.ndarray, path: Path) -> None:
    with new_file(path) as partial:
        nib.save(nib.Nifti1Image(array, np.eye(4)), partial)
