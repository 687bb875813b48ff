"""The CUDA tests, sampling, a whole prediction and a training, on this machine's GPU. It needs no data and no ITK."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import speed
import torch
import whole_runs
from measuring import print_table

CHECKOUT = Path(__file__).resolve().parents[1]


def run_tests():
    """A row for each test, and whether all have passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "tests.xml"
        command = [sys.executable, "-m", "pytest", "tests/gpu", "-m", "", "-q", "--tb=short", f"--junitxml={report}"]
        finished = subprocess.run(command, cwd=CHECKOUT, stdout=sys.stderr, check=False)
        tests = ElementTree.parse(report).iter("testcase")
    rows = [[test.get("name"), test[0].tag if len(test) else "passed", test.get("time")] for test in tests]
    return rows, finished.returncode == 0


def main():
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no CUDA device. Install a CUDA build of torch on a machine with a GPU.")
    start = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    rows, have_passed = run_tests()
    print_table(["Test", "Outcome", "Seconds"], rows)
    speed.main(["--device", "cuda"])
    whole_runs.main(["--device", "cuda"])
    print(f"This took {(time.perf_counter() - start) / 60:.1f} minutes.")
    raise SystemExit(not have_passed)


if __name__ == "__main__":
    main()
