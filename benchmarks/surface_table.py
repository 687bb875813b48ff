"""Table 1 of Tóthová et al. (2018) on ACDC: train and test each method at one budget. Finished runs are kept.

The task is the epicardium in the three middle slices of the 40 test stacks, with 50 vertices at 1.8 mm a pixel. The
overlays paper.json, direct.json, deterministic.json, small_field.json and full_field.json are stacked on train.json.
short_schedule.json trains with Adam for 2,000 steps, in place of the paper's slow RMSprop.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import monai_uq

CONFIGS = monai_uq.bundle_path("cardiac_contour_ppca") / "configs"
PIXEL_MM = 1.8
# Overlays and overrides beside paper.json.
METHODS = {
    "direct": (["direct"], {}),
    "deterministic_12": (["deterministic"], {"num_modes": 12}),
    "deterministic_8": (["deterministic"], {"num_modes": 8}),
    "probabilistic_12": ([], {"num_modes": 12}),
    "probabilistic_8": ([], {"num_modes": 8}),
}


def run(configs, **overrides):
    files = [str(CONFIGS / f"{name}.json") for name in configs]
    options = [part for name, value in overrides.items() for part in (f"--{name}", repr(value))]
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", repr(files), *options]
    subprocess.run(command, stdout=sys.stderr, check=True)


def measure(method, field, data, output_dir, section, steps_per_epoch):
    overlays, overrides = METHODS[method]
    folder = output_dir.resolve() / f"{method}_{field}"
    if not (folder / "trained").exists():
        overrides = overrides | {"output_dir": str(folder), "resume": (folder / "last.pt").exists()}
        run(
            ["train", "paper", *overlays, field, "short_schedule"],
            dataset_dir=data,
            steps_per_epoch=steps_per_epoch,
            **overrides,
        )
        (folder / "trained").touch()
    if not (folder / section / "summary.json").exists():
        options = {"checkpoint": str(folder / "model.pt"), "output_dir": str(folder / section), "section": section}
        run(["inference", "evaluate", field], dataset_dir=data, figures=False, **options)
    return json.loads((folder / section / "summary.json").read_bytes())


def cells(summary):
    dice, rmse = ([summary[f"epicardium_{name}{end}"] for end in ("", "_std")] for name in ("filled_dice", "rmse_mm"))
    return [f"{dice[0]:.3f} ± {dice[1]:.3f}", f"{rmse[0] / PIXEL_MM:.2f} ± {rmse[1] / PIXEL_MM:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--fields", nargs="+", default=["small_field", "full_field"])
    parser.add_argument("--section", default="test")
    parser.add_argument("--steps_per_epoch", type=int, default=200)
    options = parser.parse_args()
    data = str(options.dataset_dir.resolve())
    rows = [["Method", *(f"{field} {score}" for field in options.fields for score in ("Dice", "RMSE, px"))]]
    rows.append(["---"] * len(rows[0]))
    for method in options.methods:
        settings = data, options.output_dir, options.section, options.steps_per_epoch
        summaries = [measure(method, field, *settings) for field in options.fields]
        rows.append([method, *(cell for summary in summaries for cell in cells(summary))])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
