"""The benchmarks whose documented runs take too long for CI, at their smallest."""

import math
from itertools import product
from pathlib import Path

import pytest
from helpers import read_table, run_module
from stroke_trees import write_stroke_slices

import monai_uq

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_speed_benchmark_runs_without_data():
    sizes = ["--reference_samples", 20, "--seeds", 1, "--repeats", 1]
    finished = run_module("speed", "--workloads", "SegResNet", *sizes, cwd=BENCHMARKS)
    assert "| Fastest peer / ours: both maps |" in finished.stdout, finished.stderr


@pytest.mark.slow
def test_a_whole_prediction_and_a_training_are_timed_without_data():
    finished = run_module("whole_runs", "--tiles", 1, "--steps", 2, "--repeats", 1, cwd=BENCHMARKS)
    rows = [line.split(" | ") for line in finished.stdout.splitlines() if line.endswith(" MB |")]
    assert [float(row[2]) > 0 for row in rows] == [True] * 5, finished.stderr


@pytest.mark.slow
def test_the_yardstick_gives_the_figures_of_its_runs(real_data, tmp_path):
    finished = run_module("yardstick", real_data, tmp_path, "--sets", "heart", "--max_cases", 2, cwd=BENCHMARKS)
    rows = [line.strip("|").split("|")[1:] for line in finished.stdout.splitlines() if line.startswith("| heart")]
    assert len(rows) == 5, finished.stderr
    _, cavity, fraction, dice, decision = ([cell.strip() for cell in row] for row in rows)
    run = monai_uq.Run(tmp_path / "heart" / "real")
    for row, name in ((cavity, "volume_3"), (fraction, "ejection_fraction")):
        assert row[3] == f"{run.summary[f'{name}_interval_coverage']:.1%}"
        assert math.isclose(float(row[4]), run.summary[f"{name}_interval_width"], rel_tol=0.01)
    first, second = (float(row["volume_3_signed_error"]) for row in read_table(run.table_path("scores")))
    assert math.isclose(float(cavity[5]), 0.9 * abs(first - second), rel_tol=0.01)
    assert dice[2] == f"{run.summary['expected_dice_error']:.3f}"
    assert decision[2] == f"{1 - run.summary['accepted']:.1%}"


@pytest.mark.slow
def test_the_stroke_papers_experiment_scores_each_patient_once_and_every_size(tmp_path):
    sizes = ["--epochs", 1, "--steps", 2, "--num_folds", 2, "--sizes", 4, "--num_seeds", 2]
    finished = run_module("stroke_paper", write_stroke_slices(tmp_path / "data", 10), tmp_path, *sizes, cwd=BENCHMARKS)
    assert finished.returncode == 0, finished.stderr
    means = read_table(tmp_path / "folds" / "analysis" / "means.csv")
    assert [(row["variance_of"], row["cases"]) for row in means] == [("probability", "8"), *[("logit", "8")] * 2]
    epistemic = [row for row in read_table(tmp_path / "sizes" / "variances.csv") if row["figure"] == "epistemic"]
    assert {(row["source"], row["patients"]) for row in epistemic} == set(product(["dropout", "ensemble"], "47"))
    assert all(0 < float(row["low"]) <= float(row["value"]) <= float(row["high"]) for row in epistemic)


@pytest.mark.slow
def test_the_benchmark_of_hard_masks_times_each_form_and_finds_monais_distances(tmp_path):
    finished = run_module("hard_masks", "--work", tmp_path, "--shape", 64, 64, 40, "--repeats", 1, cwd=BENCHMARKS)
    rows = {line.split(" | ")[0]: line for line in finished.stdout.splitlines()}
    assert {"| 104 files of one structure", "| `calibrate`"} <= rows.keys(), finished.stderr
    assert rows["| Ours"].endswith("| 0.00 |")
