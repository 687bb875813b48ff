"""The benchmarks whose documented runs take too long for CI, at their smallest."""

import math
from pathlib import Path

import pytest
from helpers import read_table, run_module

import monai_uq

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_speed_benchmark_runs_without_data():
    sizes = ["--reference_samples", 20, "--seeds", 1, "--repeats", 1]
    finished = run_module("speed", "--workloads", "SegResNet", *sizes, cwd=BENCHMARKS)
    assert "| Fastest peer / ours: both maps |" in finished.stdout, finished.stderr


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
