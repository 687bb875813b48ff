"""Each figure of a calibration on real test scans, beside its simplest rival.

python benchmarks/yardstick.py DATA OUT
python benchmarks/yardstick.py DATA OUT --sets heart sunnybrook --degraded
python benchmarks/yardstick.py DATA OUT --weights nodules=MODEL.pt --nnunet FOLDER --retina MODEL DRIVE CHASE

By default it takes every set for which it has a model. The runs stay in OUT, and are resumed.

The rivals are fitted on the same calibration. The plain rule of an interval is the size plus or minus a conformal
multiple of its spread. Those of the expected Dice are a constant, and the soft Dice plus a shift. The best raw score is
picked in hindsight, and for nodules and stroke the ranks are of the cases in which something is found.

The nnU-Net is three small, briefly trained folds from nnunet_yardstick.py. The retinal network is wnet_drive of
github.com/agaldran/lwnet as a MONAI bundle, with each picture cropped to its field of view and resized to 512 x 512.
With --degraded, each test scan gets two copies with faults that no calibration sees.
"""

import argparse
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import nnunet_yardstick
import numpy as np
from degrade import UNSEEN_FAULTS
from foreign_scans import foreign_scans
from yardstick_tables import Scored, print_biased, print_degraded, print_foreign, print_real

import monai_uq
from monai_uq.cases.patients import patient_of


@dataclass(frozen=True)
class RealSet:
    """The Dice under which a case is bad and, for a model of ours, its bundle and its folder in DATA."""

    min_dice: float
    bundle: str = ""
    folder: str = ""


SETS = {
    "hippocampus": RealSet(0.8, "hippocampus_uq", "Task04_Hippocampus"),
    "mesh": RealSet(0.8, "hippocampus_surface_ppca", "Task04_Hippocampus"),
    "heart": RealSet(0.8, "cardiac_contour_ppca", "ACDC"),
    "sunnybrook": RealSet(0.8, "cardiac_contour_ppca", "sunnybrook"),
    "nodules": RealSet(0.5, "lung_nodule_uq", "LIDC"),
    "stroke": RealSet(0.5, "stroke_lesion_uq", "SOOP"),
    "nnunet": RealSet(0.75),
    "retina": RealSet(0.75),
}
BIASED = "biased"
# The faults are those of MR volumes.
DEGRADABLE = ("hippocampus", "mesh", "heart", "nnunet")
COPIES_A_CASE, MAX_SEVERITY, NUM_FOREIGN = 2, 2, 8
TOO_LARGE, SHARE_TO_CALIBRATE = 1.2, 0.6


def open_set(name, options):
    """Return a set's model, its calibration and its test cases. Someone else's model is calibrated first."""
    real_set, fit = SETS[name], options.output / name / "fit"
    if name == "nnunet":
        model = monai_uq.open_model(options.nnunet / nnunet_yardstick.MODEL)
        data = options.nnunet / nnunet_yardstick.TEST_SET
        calibration = monai_uq.calibrate(model, options.nnunet / nnunet_yardstick.TRAINING_SET, fit).calibration
    elif name == "retina":
        folder, first_site, data = options.retina
        model = monai_uq.open_model(folder, flip_axes=[0, 1], num_samples=4)
        calibration = monai_uq.calibrate(model, first_site, fit).calibration
    else:
        weights = options.weights.get("heart" if name == "sunnybrook" else name)
        model, data = monai_uq.open_model(real_set.bundle, checkpoint=weights), options.data / real_set.folder
        if model.calibration is None:
            raise SystemExit(f"{weights}: carries no calibration. Give the model.pt of monai-uq cross-validate.")
        calibration = None
    cases = model.cases_to_score(data, "test").cases
    return model, calibration and monai_uq.Calibration.read(calibration), cases[: options.max_cases]


def evaluate(title, model, calibration, cases, folder, min_dice):
    run = monai_uq.evaluate(model, cases, folder, calibration, min_dice=min_dice)
    return Scored(title, run, calibration or model.calibration, min_dice)


def read_scan(case):
    """Return a case's image, label and affine."""
    file = nib.load(case.images[0])
    # ACDC has its voxel size in pixdim alone.
    affine = file.affine.copy()
    affine[:3, :3] *= file.header.get_zooms()[:3] / nib.affines.voxel_sizes(affine)
    return file.get_fdata(), nib.load(case.labels[0]).get_fdata().round(), affine


def saved(array, affine, path):
    """Write an image unless an earlier call has, whose runs would otherwise not be resumed."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(array, affine), path)
    return path


def degraded_cases(cases, folder):
    rng, faults = np.random.default_rng(0), list(UNSEEN_FAULTS.items())
    for number, case in enumerate(cases):
        image, label, affine = read_scan(case)
        label_path = saved(label.astype(np.uint8), affine, folder / f"{case.name}_label.nii.gz")
        for copy in range(COPIES_A_CASE):
            kind, fault = faults[(COPIES_A_CASE * number + copy) % len(faults)]
            name, changed = f"{case.name}_{kind}", fault(image, rng.uniform(0, MAX_SEVERITY), rng)
            path = saved(changed.astype(np.float32), affine, folder / f"{name}.nii.gz")
            yield replace(case, name=name, images=path, labels=label_path, patient=patient_of(case))


def foreign_cases(cases, others, folder):
    rng = np.random.default_rng(0)
    for case in cases[:: math.ceil(len(cases) / NUM_FOREIGN)]:
        for number, (kind, image, affine) in enumerate(foreign_scans(*read_scan(case), others, rng)):
            name = f"{case.name}_foreign{number}"
            path = saved(image.astype(np.float32), affine, folder / f"{name}.nii.gz")
            yield monai_uq.Case(name, path, patient=name, columns={"kind": kind})


def predict_foreign(model, calibration, cases, folder, min_dice):
    try:
        return monai_uq.predict(model, cases, folder, calibration, min_dice=min_dice)
    except monai_uq.FailedCasesError as error:
        return error.run


def enlarged(probabilities, factor):
    """Return probabilities (X, Y, Z, K) with the background's odds lowered until the rest is so many times as large."""
    probabilities = probabilities.astype(np.float64).clip(min=1e-30)
    odds = probabilities[..., 1:].max(axis=-1) / probabilities[..., 0]
    probabilities[..., 0] *= np.quantile(odds, 1 - factor * np.mean(odds > 1))
    return (probabilities / probabilities.sum(axis=-1, keepdims=True)).astype(np.float32)


def evaluate_biased(options):
    """Calibrate and test the nnU-Net's out-of-fold probabilities as they are, and made too large."""
    cases = monai_uq.read_decathlon(options.nnunet / nnunet_yardstick.TRAINING_SET).cases
    count = round(SHARE_TO_CALIBRATE * len(cases))
    to_calibrate, to_test = cases[:count], cases[count:][: options.max_cases]
    files = {file.stem: file for file in (options.nnunet / nnunet_yardstick.MODEL).glob("fold_*/validation/*.npz")}
    for title, factor in (("As it is", 1), (f"{TOO_LARGE - 1:.0%} too large", TOO_LARGE)):
        folder = options.output / BIASED / f"times_{factor}"
        for case in (*to_calibrate, *to_test):
            probabilities = enlarged(np.load(files[case.name])["probabilities"].T, factor)
            saved(probabilities, nib.load(case.images[0]).affine, folder / "saved" / f"{case.name}.nii.gz")
        model = monai_uq.open_model(
            folder / "saved", labels=["Anterior", "Posterior"], identity=f"nnunet times {factor}"
        )
        calibration = monai_uq.Calibration.read(monai_uq.calibrate(model, to_calibrate, folder / "fit").calibration)
        yield evaluate(title, model, calibration, to_test, folder / "real", SETS["nnunet"].min_dice)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("output", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*SETS, BIASED])
    parser.add_argument(
        "--weights", nargs="+", default=[], metavar="SET=FILE", help="other weights, with a calibration"
    )
    parser.add_argument("--nnunet", type=Path, help="the OUT of nnunet_yardstick.py, for nnunet and biased")
    parser.add_argument("--retina", nargs=3, metavar=("MODEL", "FIRST_SITE", "SECOND_SITE"))
    parser.add_argument("--degraded", action="store_true", help="also predict degraded copies and foreign scans")
    parser.add_argument("--max_cases", type=int, help="test only the first cases of each set")
    options = parser.parse_args()
    options.weights = dict(pair.partition("=")[::2] for pair in options.weights)
    if unknown := options.weights.keys() - {name for name, own in SETS.items() if own.bundle and name != "sunnybrook"}:
        parser.error(f"--weights names {', '.join(unknown)}, which is no set with weights of its own.")
    lacking = {} if options.nnunet else dict.fromkeys(("nnunet", BIASED), "--nnunet")
    lacking |= {} if options.retina else {"retina": "--retina"}
    for name in lacking.keys() & (options.sets or ()):
        parser.error(f"The set {name} needs {lacking[name]}.")
    options.sets = options.sets or [name for name in (*SETS, BIASED) if name not in lacking]
    return options


def main():
    options = parse_options()
    logging.getLogger("monai_uq").setLevel(logging.WARNING)
    real, degraded, foreign = [], [], {}
    for name in (name for name in options.sets if name != BIASED):
        (model, calibration, cases), folder, min_dice = (
            open_set(name, options),
            options.output / name,
            SETS[name].min_dice,
        )
        real.append(evaluate(name, model, calibration, cases, folder / "real", min_dice))
        if options.degraded and name in DEGRADABLE:
            copies = list(degraded_cases(cases, folder / "scans"))
            degraded.append(evaluate(name, model, calibration, copies, folder / "degraded", min_dice))
            others = list(foreign_cases(cases, options.data, folder / "scans"))
            foreign[name] = predict_foreign(model, calibration, others, folder / "foreign", min_dice)
    if real:
        print_real(real)
    if BIASED in options.sets:
        print_biased(*evaluate_biased(options))
    if degraded:
        print_degraded(degraded)
        print_foreign(foreign)


if __name__ == "__main__":
    main()
