"""Every table of docs/speed.md, in one run. Leave the machine otherwise idle. Linux only.

    python benchmarks/speed_page.py DATA --work FOLDER --rival CHECKOUT_OF_0.2.0

Each question's script runs us and our rivals in turn. What is slow but not timed, such as training an nnU-Net and the
references of 200 samples, is kept in the work folder, so that a second run takes about 20 minutes.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def questions(data, work, rival):
    """Return, by its name, each question's number of cores and its command."""
    scan = min(data.glob("Task04_Hippocampus/imagesTr/h*"))
    return {
        # nnUNetv2_predict takes every core, whatever the variables say.
        "nnunet": (2, ["nnunet_time.py", data, "--work", work / "nnunet"]),
        "sampling": (1, ["speed.py", data, "--work", work / "sampling"]),
        "masks": (1, ["hard_masks.py", "--data", data, "--work", work / "masks"]),
        "classes": (1, ["memory.py", *(["--rival", rival] if rival else []), "--saved", 1, "--work", work / "classes"]),
        "jobs": (2, ["jobs.py", data, "--work", work / "jobs"]),
        "first_answer": (2, ["first_answer.py", scan, "--repeats", 3]),
        "viewer": (2, ["viewer.py", "--folder", work / "viewer"]),
        "dicom": (1, ["dicom.py", "find"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real data sets")
    parser.add_argument("--work", type=Path, required=True, help="keeps what is slow but not timed")
    parser.add_argument("--rival", type=Path, help="a checkout of an earlier version, to time on many classes")
    parser.add_argument("--only", nargs="+", metavar="QUESTION")
    options = parser.parse_args()
    asked = questions(options.data.resolve(), options.work.resolve(), options.rival and options.rival.resolve())
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{model[1] if model else platform.machine()}, torch {version('torch')}, MONAI {version('monai')}\n")
    failed = []
    for name in options.only or asked:
        (cores, (script, *arguments)), start = asked[name], time.perf_counter()
        print(f"## {name}, on {cores} core(s)\n", flush=True)
        command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
        threads = dict.fromkeys(_THREAD_VARIABLES, str(cores))
        if subprocess.run(command, env=os.environ | threads, check=False).returncode:
            failed.append(name)
        print(f"This took {time.perf_counter() - start:.0f} s.\n", flush=True)
    raise SystemExit(f"These have failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
