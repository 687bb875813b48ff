"""Every promise of a calibration, on synthetic cohorts that go through the public calibrate and evaluate.

python benchmarks/guarantees.py --cohorts 100

Each cohort has 30 to 59 calibration patients and 60 others. Its 1 to 30 structures may be absent, missed, invented or
biased, its errors may have heavy tails, and its patients may have several scans. This tests the promises, and says
nothing of their use.
"""

import argparse
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import betabinom, norm

import monai_uq

LEVEL, RISK, CELL = 0.9, 0.05, 6
# A promise counts as broken if a sound calibration would fare so badly less often than this.
CHANCE = 0.001


@dataclass(frozen=True)
class Cohort:
    """How a model errs on some patients. The chances concern the last structure, and are for each patient.

    Attributes:
        absent, missed, invented: the chance that the truth lacks it, that the model misses it if it is there, and
            that the model marks it if it is not.
        bias: the mean of the logarithm of the predicted over the true size.
        tails: the degrees of freedom of that error, which follows Student's law.
        most_scans: of one patient. Those with more scans are the harder ones.
        has_probabilities: whether the model saves one map of probabilities, or three hard masks.
    """

    seed: int
    structures: int = 2
    absent: float = 0
    missed: float = 0
    invented: float = 0
    bias: float = 0
    tails: float = 30
    most_scans: int = 1
    has_probabilities: bool = False
    calibration_patients: int = 40
    test_patients: int = 60

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng(seed)
        return cls(
            seed,
            structures=int(rng.choice([1, 2, 2, 3, 5, 17, 30])),
            absent=rng.choice([0, 0.1, 0.4]),
            missed=rng.choice([0, 0.05, 0.3]),
            invented=rng.choice([0, 0.5]),
            bias=rng.choice([0, -0.2, 0.2]),
            tails=rng.choice([1.5, 30]),
            most_scans=int(rng.choice([1, 1, 4])),
            has_probabilities=bool(rng.integers(2)),
            calibration_patients=int(rng.integers(30, 60)),
        )


def write_patients(cohort, folder, prefix, count, rng):
    """Write their scans, labels and predictions. Returns the list, and each case's true Dice by structure."""
    rows, dices = [], {}
    for patient in range(count):
        num_scans = int(rng.choice([1, 1, 1, cohort.most_scans]))
        true, kept = rng.normal(70, 8, cohort.structures).round(), np.ones(cohort.structures)
        found = true.copy()
        if rng.random() < cohort.absent:
            true[-1], kept[-1] = 0, rng.random() < cohort.invented
        else:
            kept[-1] = rng.random() >= cohort.missed
        hardness = rng.lognormal(0, 0.4) * (1 + (num_scans > 1))
        shared = rng.standard_t(cohort.tails, cohort.structures)
        for scan in range(num_scans):
            errors = 0.06 * hardness * (0.9 * shared + 0.4 * rng.normal(size=cohort.structures))
            predicted = kept * (found * np.exp((cohort.bias + errors).clip(-2, 0.8))).round()
            name = f"{prefix}{patient:03}_{scan}"
            dices[name] = write_case(cohort, folder, name, true, predicted, 0.05 * hardness, rng)
            files = {"image": f"images/{name}.nii", "label": f"labels/{name}.nii"}
            rows.append({"case": name, "patient": f"{prefix}{patient}", **files})
    pd.DataFrame(rows).to_csv(folder / f"{prefix}.csv", index=False)
    return folder / f"{prefix}.csv", dices


def write_case(cohort, folder, name, true, predicted, doubt, rng):
    """Each structure is a ball of so many voxels in a cell of its own. Returns the Dice of those that are there."""
    across = int(np.ceil(np.sqrt(cohort.structures)))
    shape = (across * CELL, across * CELL, CELL)
    # For each structure, the order in which it takes the voxels of its cell.
    ranks = np.full((cohort.structures, *shape), np.inf)
    for index, own in enumerate(ranks):
        offsets = np.indices([CELL] * 3).T - (CELL - 1) / 2 - rng.uniform(-0.5, 0.5, 3)
        row, column = (CELL * place for place in divmod(index, across))
        order = np.linalg.norm(offsets, axis=-1).argsort(axis=None).argsort()
        own[row : row + CELL, column : column + CELL] = order.reshape([CELL] * 3) + 0.5

    def label_of(sizes):
        return np.tensordot(np.arange(1, len(sizes) + 1), ranks < sizes[:, None, None, None], 1).astype(np.uint8)

    label = label_of(true)
    files = {"images": (100 + 60 * (label > 0) + rng.normal(0, 10, shape)).astype(np.float32), "labels": label}
    if cohort.has_probabilities:
        sizes = predicted[:, None, None, None]
        chances = expit((sizes - ranks) / (1 + doubt * sizes)) * (sizes > 0)
        files["saved"] = np.moveaxis([1 - chances.sum(axis=0), *chances], 0, -1).astype(np.float32)
    else:
        files |= {f"saved/member{n}": label_of(predicted * (1 + (n - 1) * min(doubt, 0.5))) for n in range(3)}
    for kind, values in files.items():
        (folder / kind).mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(values, np.diag([2.0, 2, 2, 1])), folder / kind / f"{name}.nii")
    pairs = enumerate(zip(true, predicted, strict=True), start=1)
    return {str(value): 2 * min(sizes) / sum(sizes) for value, sizes in pairs if sum(sizes)}


def try_cohort(cohort, folder):
    """Calibrate and evaluate. Returns a table with a row for each promise, and one for each foretold share."""
    rng = np.random.default_rng(cohort.seed)
    fit_list, _ = write_patients(cohort, folder, "fit", cohort.calibration_patients, rng)
    test_list, dices = write_patients(cohort, folder, "test", cohort.test_patients, rng)
    options = {"labels": [f"part {value}" for value in range(1, cohort.structures + 1)]}
    if cohort.structures > 1:
        options["unions"] = {"pair": [1, cohort.structures]}
    calibration = monai_uq.calibrate(folder / "saved", fit_list, folder / "fit", **options).calibration
    # Each margin is a file, and each diameter takes sixteen outlines.
    options |= dict.fromkeys(("margins", "diameter"), cohort.structures <= 3)
    monai_uq.evaluate(folder / "saved", test_list, folder / "test", calibration, min_dice=0.8, **options)
    promises = [
        {"promise": promise, "allowed": allowed} | judge_misses(missed, allowed, cohort)
        for promise, allowed, missed in misses_of(folder / "test", dices)
        if len(missed)
    ]
    return pd.DataFrame(promises), compare_prices(cohort, folder)


def misses_of(run, dices):
    """Yield each promise, the share that it may miss, and whether it missed for each case to which it was made."""
    cases, scores = (pd.read_csv(run / f"{name}.csv", index_col="case") for name in ("cases", "scores"))
    true_dice = pd.Series({name: np.mean(list(own.values()) or 1) for name, own in dices.items()})[cases.index]
    # The tables hold six digits.
    yield "Dice bound", 1 - LEVEL, (cases["expected_dice_low"] > true_dice + 1e-5)[cases["expected_dice_low"].notna()]
    yield "decision", RISK, (cases["decision"] == "accept") & (true_dice < 0.8 - 1e-5)
    for min_dice in (0.6, 0.9):
        yield "decision", RISK, (cases["accepted_up_to"] >= min_dice) & (true_dice < min_dice - 1e-5)
    for label, rows in pd.read_csv(run / "structures.csv", index_col="case", dtype={"label": str}).groupby("label"):
        given = rows[rows["volume_ml_low"].notna()]
        is_held = given["true_volume_ml"].between(given["volume_ml_low"], given["volume_ml_high"])
        yield "interval of a union" if "+" in label else "interval", 1 - LEVEL, ~is_held
        # To be rightly absent is a Dice of 1.
        true_dices = rows["dice"] if "+" in label else [dices[name].get(label, 1) for name in rows.index]
        bounds = rows["expected_dice_low"]
        yield "Dice bound of a structure", 1 - LEVEL, (bounds - 1e-5 > true_dices)[bounds.notna()]
        yield "decision of a structure", RISK, (rows["decision"] == "accept") & np.less(true_dices, 0.8 - 1e-5)
    for promise, pattern in {"margins": r"margin_\d+_coverage", "diameter": r"diameter_mm_\d+_interval_cov"}.items():
        for _, is_held in scores.filter(regex=pattern).items():
            yield promise, 1 - LEVEL, is_held.dropna() == 0


def judge_misses(missed, allowed, cohort):
    """The share of misses, and whether chance explains it. One calibration's own share follows a beta law."""
    by_patient = missed.groupby(missed.index.str.partition("_").get_level_values(0)).mean()
    # A promise that is made to only some of the patients was also learnt from only those.
    behind = max(cohort.calibration_patients * len(by_patient) / cohort.test_patients, 16) + 1
    most = betabinom.isf(CHANCE, len(by_patient), allowed * behind, (1 - allowed) * behind)
    return {"of_patients": by_patient.mean(), "of_scans": missed.mean(), "is_broken": by_patient.sum() > most}


def compare_prices(cohort, folder):
    """For each min_dice, the shares that calibrate foretold beside those that evaluate found."""
    foretold, found = (
        pd.read_csv(folder / name, index_col="min_dice").drop(columns="share_wrong_among_accepted").stack()
        for name in ("fit/calibration_decisions.csv", "test/decisions.csv")
    )
    prices = pd.DataFrame({"foretold": foretold, "found": found}).rename_axis(["min_dice", "share"]).reset_index()
    # The arcsine gives a share the same variance at every size.
    gap = 2 * np.abs(np.arcsin(np.sqrt(prices["foretold"])) - np.arcsin(np.sqrt(prices["found"])))
    deviation = np.sqrt(1 / cohort.calibration_patients + 1 / cohort.test_patients)
    return prices.assign(is_broken=gap > norm.isf(CHANCE / 2 / len(prices)) * deviation)


def main():
    from measuring import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=100)
    logging.getLogger("monai_uq").setLevel(logging.ERROR)
    promises, prices = [], []
    for seed in range(parser.parse_args().cohorts):
        with tempfile.TemporaryDirectory() as folder:
            kept, foretold = try_cohort(Cohort.drawn(seed), Path(folder))
        promises.append(kept)
        prices.append(foretold)
    rows = [
        [
            name,
            len(own),
            *(f"{own[part].mean():.1%}" for part in ("allowed", "of_patients", "of_scans")),
            own["is_broken"].sum(),
        ]
        for name, own in pd.concat(promises).groupby("promise")
    ]
    print_table(["Promise", "Checks", "May miss", "Missed: patients", "Scans", "Beyond chance"], rows)
    rows = [
        [name, f"{own['foretold'].mean():.1%}", f"{own['found'].mean():.1%}", own["is_broken"].sum()]
        for name, own in pd.concat(prices).groupby("share")
    ]
    print_table(["Share", "Foretold", "Found", "Beyond chance"], rows)


if __name__ == "__main__":
    main()
