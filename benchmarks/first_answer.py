"""Seconds from typing a command to its end, beside those of importing MONAI. Runs are interleaved."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from measuring import print_table


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, check="predict" in arguments)
    return time.perf_counter() - start


def one_round(scan):
    with tempfile.TemporaryDirectory() as folder:
        return {
            "`monai-uq --help`": seconds("-m", "monai_uq", "--help"),
            "A usage error": seconds("-m", "monai_uq", "calibrate"),
            "`import monai`": seconds("-c", "import monai"),
            "One scan": seconds("-m", "monai_uq", "predict", "hippocampus_uq", scan, "--output_dir", folder),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="of a hippocampus")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rounds = [one_round(options.scan) for _ in range(options.repeats)]
    print_table(list(rounds[0]), [[f"{statistics.median(one[name] for one in rounds):.2f} s" for name in rounds[0]]])


if __name__ == "__main__":
    main()
