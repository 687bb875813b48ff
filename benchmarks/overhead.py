"""Where the time of a lesion case goes, and how long the review page of many cases takes to open."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measuring import print_table
from workloads import lesion_bundle

from monai_uq.report.review import write_review

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from browser import chromium


def seconds_by_step(part):
    """Of one run of the evaluator. What no step takes is loading and preprocessing, the tables and the page."""
    evaluator, seconds = part("evaluator"), Counter()

    def timed(name, step):
        def run(*args, **kwargs):
            start, output = time.perf_counter(), step(*args, **kwargs)
            seconds[name] += time.perf_counter() - start
            return output

        return run

    model, runner = evaluator.task.model, evaluator.task.runner
    model.inferer = timed("sampling", model.inferer)
    model.prediction_of = timed("inverting", model.prediction_of)
    runner.finish = timed("measuring and saving", runner.finish)
    timed("all", evaluator.run)()
    total = seconds.pop("all")
    return {**seconds, "loading and the report": total - seconds.total()}


def seconds_to_open(entry, num_cases, folder):
    """Until the browser has drawn the first frame after loading."""
    write_review({f"case_{index}": entry for index in range(num_cases)}, {}, folder)
    with chromium() as browser:
        start = time.perf_counter()
        browser.get((folder / "report.html").as_uri())
        browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
        return time.perf_counter() - start, (folder / "report.html").stat().st_size / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the data sets")
    parser.add_argument("--num_samples", type=int, default=10)
    parser.add_argument("--num_cases", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(sys.stderr):
            part = lesion_bundle(options.data, output_dir=folder, num_samples=options.num_samples)
            steps = seconds_by_step(part)
        rows = [[name, f"{it:.1f}", f"{it / sum(steps.values()):.0%}"] for name, it in steps.items()]
        print_table(["Step", "Seconds", "Share"], rows)
        (record,) = part("evaluator").batch.ledger.values()
        seconds, megabytes = seconds_to_open(record["review"], options.num_cases, Path(folder))
    print(f"The page of {options.num_cases} such cases has {megabytes:.0f} MB, and opens in {seconds:.1f} s.")


if __name__ == "__main__":
    main()
