"""Make the runs on real data that benchmarks/study.py measures.

python benchmarks/study_runs.py DATA RUNS HIPPOCAMPUS.pt HEART.pt

Both weights are single networks, since the shipped folds have no patients left to hold out.
The runs take about a quarter of an hour on one core. Each is resumed if it is there.
"""

import csv
from pathlib import Path

import degrade
import fire
import nibabel as nib
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import monai_uq
from monai_uq.cases.patients import patient_of

# Volumes hardly depend on the number of samples.
NUM_SAMPLES = 3
SHRUNK = 0.9


def write_list(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def hearts(data, runs, checkpoint):
    """All of ACDC, with its two phases as visits and its diagnoses as groups."""
    model = monai_uq.open_model("cardiac_contour_ppca", checkpoint=checkpoint, unions=["left ventricle=2+3"])
    model.figures = False
    cases, rows = monai_uq.read_short_axis_cases(data / "ACDC"), []
    seen = [case for part in ("training", "validation") for case in monai_uq.select_cases(cases, model.split, part)]
    for case in cases:
        info = dict(line.split(": ") for line in Path(case["image"]).with_name("Info.cfg").read_text().splitlines())
        visit = "ED" if int(case["case"][-2:]) == int(info["ED"]) else "ES"
        rows.append(dict(case) | {"visit": visit, "group": info["Group"], "held_out": case not in seen})
    monai_uq.predict(model, write_list(runs / "acdc.csv", rows), runs / "acdc")


def nodules(data, runs):
    """LIDC's test cases. Nodules that only some radiologists saw are a group in which the model errs more."""
    model = monai_uq.open_model("lung_nodule_uq", num_samples=NUM_SAMPLES, min_dice=0.5)
    calibration = monai_uq.calibrate(model, data / "LIDC", runs / "lidc_fit", num_copies=1).calibration
    rows = []
    for case in model.find_labelled(data / "LIDC", "test"):
        seen_by = sum(np.array(Image.open(label)).any() for label in case["label"])
        raters = {f"rater_{number}": label for number, label in enumerate(case["label"], start=1)}
        rows.append({"image": case["image"], "group": "seen by 3 or 4" if seen_by > 2 else "seen by 1 or 2", **raters})
    monai_uq.predict(model, write_list(runs / "lidc.csv", rows), runs / "lidc", calibration)


def other_rescan(image, share, rng):
    """Unlike simulate_rescans: a wider pose, another interpolation, Rician noise, a curved field and a gamma."""
    centre = (np.array(image.shape) - 1) / 2
    matrix = Rotation.from_euler("xyz", rng.normal(0, 2, 3), degrees=True).as_matrix() / share ** (1 / 3)
    offset = centre - matrix @ centre + rng.normal(0, 0.7, 3)
    moved = ndimage.affine_transform(image, matrix, offset, order=5, mode="reflect").clip(min=0)
    return degrade.noise(degrade.bias_field(moved, 0.05, rng), 0.05, rng) ** rng.uniform(0.95, 1.05)


def hippocampi(data, runs, checkpoint):
    """Our rescans of the calibration's scans, and other rescans of the test scans, of which half are 10% smaller."""
    source = data / "Task04_Hippocampus"
    model = monai_uq.open_model(
        "hippocampus_uq", checkpoint=checkpoint, num_samples=NUM_SAMPLES, unions=["hippocampus=1+2"]
    )
    calibration = monai_uq.calibrate(model, source, runs / "hippocampus_fit", num_copies=0).calibration
    scans = [case["image"] for case in model.find_labelled(source, "calibration")]
    monai_uq.predict(model, monai_uq.simulate_rescans(scans, runs / "simulated"), runs / "rescans", calibration)
    rng, rows = np.random.default_rng(0), []
    (runs / "visits").mkdir(exist_ok=True)
    for case in model.find_labelled(source, "test"):
        scan = nib.load(case["image"])
        for visit, share in enumerate([None, 1, 1, SHRUNK, SHRUNK]):
            path = runs / "visits" / f"{case['case']}_{visit}.nii.gz"
            voxels = other_rescan(scan.get_fdata(), share, rng) if share else scan.get_fdata()
            nib.save(nib.Nifti1Image(voxels.astype(np.float32), scan.affine), path)
            rows.append({"image": path, "patient": patient_of(case), "side": case["case"], "visit": visit})
    monai_uq.predict(model, write_list(runs / "hippocampus.csv", rows), runs / "hippocampus", calibration)


def main(data, runs, hippocampus, heart, only=None):
    for make, *weights in ((hippocampi, hippocampus), (nodules,), (hearts, heart)):
        if only in (None, make.__name__):
            make(Path(data).absolute(), Path(runs).absolute(), *weights)


if __name__ == "__main__":
    fire.Fire(main)
