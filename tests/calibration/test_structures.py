"""Each structure by itself, and scans without a finding, through the public commands."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import refusal

import monai_uq
from monai_uq.cli import main

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "guarantees.py"))
Cohort, write_case, write_patients = (BENCHMARK[name] for name in ("Cohort", "write_case", "write_patients"))
NAMES = ["liver", "left kidney", "spleen", "aorta", "pancreas"]
ORGANS = Cohort(0, structures=len(NAMES), has_probabilities=True)


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("organs"), np.random.default_rng(0)
    listed, _ = write_patients(ORGANS, folder, "fit", 24, rng)
    true = np.full(len(NAMES), 70)
    for name, last in {"good": 70, "missed": 0, "unsure": 70}.items():
        doubt = np.array([0.05] * 4 + [0.6 if name == "unsure" else 0.05])[:, None, None, None]
        write_case(ORGANS, folder, name, true, np.r_[true[:-1], last], doubt, rng)
    monai_uq.calibrate(folder / "saved", listed, folder / "fit", labels=NAMES)
    return folder


def assessed(organs, case, **options):
    image = organs / "images" / f"{case}.nii"
    return monai_uq.assess(organs / "saved", image, organs / "fit", labels=NAMES, **options)


@pytest.mark.parametrize(("case", "words"), [("missed", "Every scan should hold pancreas"), ("unsure", "below 0.8")])
def test_one_bad_structure_is_named_and_the_others_keep_their_promises(organs, case, words):
    assert assessed(organs, "good", min_dice=0.8).verdict.decision == "accept"
    result = assessed(organs, case, min_dice=0.8)
    assert "Review pancreas." in result.verdict.reason
    assert not result.verdict.is_void
    assert not result.verdict.accepted_up_to >= 0.8
    table = result.table("structures").set_index("structure")
    assert table["decision"].tolist() == ["accept"] * 4 + ["review"]
    assert words in table["reason"]["pancreas"]
    assert table["volume_ml_low"].notna().tolist() == [True] * 4 + [case == "unsure"]


def test_a_structure_has_a_threshold_of_its_own(organs, tmp_path):
    given = [str(organs / "saved"), str(organs / "images" / "good.nii"), "--calibration", str(organs / "fit")]
    # Before the model, which it must not swallow.
    thresholds = ["--min_dice", "0.8", "left_kidney=0.999", "5=0.5"]
    main(["predict", *thresholds, *given, "--output_dir", str(tmp_path), "--labels", *NAMES])
    (case,), structures = (
        pd.read_csv(tmp_path / "cases.csv").to_dict("records"),
        pd.read_csv(tmp_path / "structures.csv"),
    )
    assert (case["decision"], case["reason"]) == ("review", "Review left kidney. Its Dice may be below 0.999.")
    assert structures["reason"].fillna("").tolist() == ["", "Its Dice may be below 0.999.", "", "", ""]
    # A lower one can accept what the general one would not, as far as the case's own Dice allows.
    assert (
        assessed(organs, "unsure", min_dice=0.8, min_dices={"pancreas": 0.1})["pancreas"].verdict.decision == "accept"
    )


@pytest.mark.parametrize(
    ("min_dice", "words"),
    [
        ([0.8, "livr=0.9"], "names 'livr'"),
        (["liver=0.9"], "no threshold for the case"),
        ([0.8, "liver=0,9"], "is 0,9"),
        ([0.8, "1=0.9", "liver=0.5"], "two thresholds"),
    ],
)
def test_a_threshold_that_cannot_be_meant_is_refused(organs, min_dice, words):
    assert words in refusal(assessed, organs, "good", min_dice=min_dice)


def row_of_an_empty_scan(lesions, num_patients, folder):
    """Calibrate, and predict a scan without a lesion. Also returns how many empty predictions were right and wrong."""
    rng = np.random.default_rng(1)
    listed, dices = write_patients(lesions, folder, "fit", num_patients, rng)
    fit = monai_uq.calibrate(folder / "saved", listed, folder / "fit").calibration
    # Without the second, the files would pass for masks.
    for name, size in {"empty": 0, "other": 70}.items():
        write_case(lesions, folder, name, np.array([size]), np.array([size]), 0.05, rng)
    images = [folder / "images" / f"{name}.nii" for name in ("empty", "other")]
    row, _ = monai_uq.predict(folder / "saved", images, folder / "out", fit, min_dice=0.8).rows
    return row, *(sum(own == kind for own in dices.values()) for kind in ({}, {"1": 0}))


@pytest.mark.parametrize(("missed", "decision"), [(0, "accept"), (0.5, "review")])
def test_nothing_found_gets_an_interval_a_dice_and_a_decision(missed, decision, tmp_path):
    lesions = Cohort(0, structures=1, absent=0.5, missed=missed, has_probabilities=True)
    row, num_right, num_wrong = row_of_an_empty_scan(lesions, 40, tmp_path)
    assert (row["decision"], row["void"], row["calibrated"]) == (decision, False, True)
    assert row["expected_dice"] == pytest.approx((num_right + 0.5) / (num_right + num_wrong + 1))
    cases = pd.read_csv(tmp_path / "fit" / "calibration_cases.csv").fillna({"sets_bounds": ""})
    assert set(cases["dice"][cases["sets_bounds"].str.contains("volume_1_missed")]) == ({0} if missed else set())
    # A lesion has 60 to 90 voxels of 0.008 ml.
    assert (row["volume_ml_1_low"], row["volume_ml_1_high"]) == (0, pytest.approx(0.6 * bool(missed), abs=0.12))


def test_too_few_empty_predictions_give_empty_cells_and_a_reason(tmp_path):
    row, num_right, _ = row_of_an_empty_scan(Cohort(0, structures=1, absent=0.2, has_probabilities=True), 20, tmp_path)
    assert 0 < num_right < 5
    assert np.isnan([row["volume_ml_1_high"], row["expected_dice"]]).all()
    assert (row["decision"], row["calibrated"], "Too few" in row["reason"]) == ("review", False, True)
