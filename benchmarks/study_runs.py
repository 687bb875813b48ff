"""Make the runs on real data that benchmarks/study.py measures.

python benchmarks/study_runs.py DATA RUNS

All use the shipped weights and calibrations, and each is resumed if it is there.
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

NUM_RESCANNED = 25
SHRUNK = 0.9


def write_list(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def hearts(data, runs):
    """ACDC's test patients, with their two phases as visits and their diagnoses as groups."""
    model = monai_uq.open_model("cardiac_contour_ppca", unions=["left ventricle=2+3"])
    model.figures = False
    rows = []
    for case in model.find_labelled(data / "ACDC", "test"):
        info = dict(line.split(": ") for line in Path(case["image"]).with_name("Info.cfg").read_text().splitlines())
        visit = "ED" if int(case["case"][-2:]) == int(info["ED"]) else "ES"
        rows.append(dict(case) | {"visit": visit, "group": info["Group"]})
    monai_uq.predict(model, write_list(runs / "acdc.csv", rows), runs / "acdc")


def nodules(data, runs):
    """LIDC's test cases. Nodules that only some radiologists saw are a group in which the model errs more."""
    model = monai_uq.open_model("lung_nodule_uq", min_dice=0.5)
    rows = []
    for case in model.find_labelled(data / "LIDC", "test"):
        seen_by = sum(np.array(Image.open(label)).any() for label in case["label"])
        raters = {f"rater_{number}": label for number, label in enumerate(case["label"], start=1)}
        rows.append({"image": case["image"], "group": "seen by 3 or 4" if seen_by > 2 else "seen by 1 or 2", **raters})
    monai_uq.predict(model, write_list(runs / "lidc.csv", rows), runs / "lidc")


def other_rescan(image, share, rng):
    """Unlike simulate_rescans: a wider pose, another interpolation, Rician noise, a curved field and a gamma."""
    centre = (np.array(image.shape) - 1) / 2
    matrix = Rotation.from_euler("xyz", rng.normal(0, 2, 3), degrees=True).as_matrix() / share ** (1 / 3)
    offset = centre - matrix @ centre + rng.normal(0, 0.7, 3)
    moved = ndimage.affine_transform(image, matrix, offset, order=5, mode="reflect").clip(min=0)
    return degrade.noise(degrade.bias_field(moved, 0.05, rng), 0.05, rng) ** rng.uniform(0.95, 1.05)


def hippocampi(data, runs):
    """Our rescans of some training patients, and other rescans of the test scans, of which half are 10% smaller."""
    source = data / "Task04_Hippocampus"
    model = monai_uq.open_model("hippocampus_uq", unions=["hippocampus=1+2"])
    of_patient = {patient_of(case): case["image"] for case in model.find_labelled(source, "training")}
    scans = list(of_patient.values())[:NUM_RESCANNED]
    monai_uq.predict(model, monai_uq.simulate_rescans(scans, runs / "simulated"), runs / "rescans")
    rng, rows = np.random.default_rng(0), []
    (runs / "visits").mkdir(exist_ok=True)
    for case in model.find_labelled(source, "test"):
        scan = nib.load(case["image"])
        for visit, share in enumerate([None, 1, 1, SHRUNK, SHRUNK]):
            path = runs / "visits" / f"{case['case']}_{visit}.nii.gz"
            voxels = other_rescan(scan.get_fdata(), share, rng) if share else scan.get_fdata()
            nib.save(nib.Nifti1Image(voxels.astype(np.float32), scan.affine), path)
            rows.append({"image": path, "patient": patient_of(case), "side": case["case"], "visit": visit})
    monai_uq.predict(model, write_list(runs / "hippocampus.csv", rows), runs / "hippocampus")


def main(data, runs, only=None):
    for make in (hippocampi, nodules, hearts):
        if only in (None, make.__name__):
            make(Path(data).absolute(), Path(runs).absolute())


if __name__ == "__main__":
    fire.Fire(main)
