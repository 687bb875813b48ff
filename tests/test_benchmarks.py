"""The benchmarks whose documented runs take too long for CI, at their smallest."""

from pathlib import Path

import pytest
from helpers import run_module

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
def test_the_speed_benchmark_runs_without_data():
    sizes = ["--reference_samples", 20, "--seeds", 1, "--repeats", 1]
    finished = run_module("speed", "--workloads", "SegResNet", *sizes, cwd=BENCHMARKS)
    assert "| Fastest peer / ours: both maps |" in finished.stdout, finished.stderr
