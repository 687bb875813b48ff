"""Every promise, as users meet it: through calibrate and evaluate, on cohorts whose truth is known."""

import json
import logging
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import dropout_net, load, read_table, refusal, save

import monai_uq
from monai_uq.uncertainty.conformal import Guarantee

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "guarantees.py"))
Cohort, try_cohort, write_patients = (BENCHMARK[name] for name in ("Cohort", "try_cohort", "write_patients"))
SOMETIMES_MISSED = Cohort(0, absent=0.1, missed=0.3)
OTHERS = [
    Cohort(1, structures=1, absent=0.3, missed=0.1, invented=0.5, has_probabilities=True),
    Cohort(2, structures=3, missed=0.3, bias=0.2),
    Cohort(3, tails=1.5, most_scans=4, bias=-0.2, has_probabilities=True),
    Cohort(4, structures=30, absent=0.4, invented=0.5, calibration_patients=30, test_patients=40),
    Cohort.drawn(5),
]


def assert_kept(promises, prices):
    assert promises[promises["is_broken"]].to_dict("records") == []
    assert prices[prices["is_broken"]].to_dict("records") == []


def test_a_tumour_that_is_sometimes_missed_is_not_accepted(tmp_path):
    promises, prices = try_cohort(SOMETIMES_MISSED, tmp_path)
    assert_kept(promises, prices)
    assert len(set(promises["promise"])) == 8
    assert promises.query("promise == 'decision'")["of_scans"].max() <= 0.05


@pytest.mark.slow
def test_every_promise_is_kept_in_each_cohort_and_on_average(tmp_path):
    tables = zip(*(try_cohort(own, tmp_path / str(own.seed)) for own in OTHERS), strict=True)
    promises, prices = (pd.concat(of_cohorts, keys=[own.seed for own in OTHERS]) for of_cohorts in tables)
    assert_kept(promises, prices)
    means = promises.groupby("promise")[["allowed", "of_patients", "of_scans"]].mean()
    assert len(means) == 8
    assert (means[["of_patients", "of_scans"]].max(axis=1) <= means["allowed"]).all()
    # To send every case to review would keep the promise too. That is right only where a structure is often invented.
    reviewed = prices.query("share == 'share_to_review' and min_dice == 0.5")["found"]
    assert all(reviewed[own.seed].item() < 0.5 for own in OTHERS if not own.absent)
    sound = pd.read_csv(tmp_path / "4" / "test" / "structures.csv").query("label not in ('30', '1+30')")
    assert (sound["decision"] == "accept").mean() > 0.9


def test_a_bound_holds_for_scans_where_the_hard_patients_have_most():
    patients = [*range(38), *[38] * 20, *[39] * 20]
    errors = np.r_[np.linspace(0, 1, 38), np.linspace(2, 3, 40)]
    assert np.mean(errors <= Guarantee().bound(errors, patients)) >= 0.9


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Twenty patients with two scans each, of whom few have the second structure. The first scans calibrate."""
    folder, kind = tmp_path_factory.mktemp("cohort"), Cohort(0, absent=0.6)
    rng, rows = np.random.default_rng(0), []
    for patient in range(23):
        for visit in (1, 2):
            name, true = f"P{patient:02}_visit{visit}", np.array([rng.integers(60, 80), 50 * (patient % 3 == 0)])
            BENCHMARK["write_case"](kind, folder, name, true, (true * rng.normal(1, 0.05)).round(), 0.05, rng)
            rows.append({"image": f"images/{name}.nii", "label": f"labels/{name}.nii", "patient": f"id{patient}"})
    cases = pd.DataFrame(rows)
    for name, part in {"fit": cases[:40:2], "later": cases[1::2]}.items():
        part.to_csv(folder / f"{name}.csv", index=False)
        part.drop(columns="patient").to_csv(folder / f"{name}_by_name.csv", index=False)
    monai_uq.calibrate(folder / "saved", folder / "fit.csv", folder / "fit")
    return folder


def test_an_interval_stands_only_where_it_is_calibrated(cohort, tmp_path):
    image = cohort / "images" / "P00_visit1.nii"
    for calibration, given in ((cohort / "fit", ["1"]), (None, [])):
        out = tmp_path / str(len(given))
        (row,) = monai_uq.predict(cohort / "saved", image, out, calibration, unions=["both=1+2"]).rows
        structures = read_table(out / "structures.csv")
        assert all(float(own["volume_ml_spread"]) > 0 for own in structures)
        for column in ("volume_ml_low", "volume_ml_high", "interval_level"):
            assert [own["label"] for own in structures if own[column]] == given + ["1+2"] * len(given)
        assert (np.isnan(row["volume_ml_2_low"]), row["volume_ml_2_spread"] > 0, row["calibrated"]) == (
            True,
            True,
            False,
        )


def test_a_named_calibration_with_other_settings_is_refused(tmp_path):
    data = monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=3)
    model = dropout_net()
    fit = monai_uq.calibrate(model, data, tmp_path / "fit", 0.5, num_samples=2, always_present=[]).calibration
    message = refusal(monai_uq.predict, model, data, tmp_path / "out", fit, num_samples=3)
    assert f"{fit}: was made with num_samples 2, not 3" in message
    assert not (tmp_path / "out").exists()
    # The one that the weights carry was not asked for, so it is only left out.
    rows = monai_uq.predict("hippocampus_uq", data, tmp_path / "out", num_samples=3).rows
    assert np.isnan([[row["volume_ml_1_low"], row["interval_level"]] for row in rows]).all()


def test_the_calibrations_own_cases_give_no_figure_for_a_guarantee(cohort, tmp_path):
    summary = monai_uq.evaluate(cohort / "saved", cohort / "fit.csv", tmp_path, cohort / "fit", min_dice=0.8).summary
    assert summary["mean_dice"] > 0.9
    for name in ("volume_1_interval_coverage", "dice_bound_coverage", "wrongly_accepted", "expected_dice_error"):
        assert np.isnan(summary[name])
    assert read_table(tmp_path / "decisions.csv") == []


@pytest.mark.parametrize("ending", ["", "_by_name"])
def test_a_calibration_patients_other_visit_is_not_held_out(cohort, ending, tmp_path):
    fit = monai_uq.calibrate(cohort / "saved", cohort / f"fit{ending}.csv", tmp_path / "fit").calibration
    alone = shutil.copy(fit, tmp_path)
    run = monai_uq.evaluate(cohort / "saved", cohort / f"later{ending}.csv", tmp_path / "out", alone)
    assert [row["case"] for row in run.rows] == ["P20_visit2", "P21_visit2", "P22_visit2"]
    assert "id1" not in fit.read_text()
    assert {len(tag) for tag in json.loads(fit.read_text())["patients"]["stated"]} == {6}


def test_the_cases_that_set_a_bound_are_named(cohort, tmp_path, caplog):
    data = shutil.copytree(cohort, tmp_path / "data")
    wrong = ["P04_visit1", "P07_visit1"]
    for name in wrong:
        label = load(data / "labels" / f"{name}.nii").copy()
        label[:, :, :4] = 0
        save(data / "labels" / f"{name}.nii", label, np.diag([2, 2, 2, 1]))
    with caplog.at_level(logging.WARNING, "monai_uq"):
        monai_uq.calibrate(data / "saved", data / "fit.csv", tmp_path / "fit")
    rows = read_table(tmp_path / "fit" / "calibration_cases.csv")
    assert len(rows) == 20
    assert sorted(row["case"] for row in rows if "volume_1" in row["outlying_in"].split()) == wrong
    assert sorted(row["case"] for row in rows[:2]) == wrong
    assert any("volume_1" in row["sets_bounds"].split() for row in rows[:2])
    assert all(name in caplog.text for name in wrong)
