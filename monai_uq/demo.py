"""The whole path on phantoms: train through the bundle runner, predict, and draw the maps."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.models.catalogue import bundle_path
from monai_uq.report.variance_figures import plot_uncertainty_panel
from monai_uq.runs.maps import read_run
from monai_uq.training.phantoms import write_organ_phantoms

_SMALL_NETWORK = {"features": [8, 16, 32], "batch_size": 2, "learning_rate": 0.01, "steps_per_epoch": 20}


def run_demo(output_dir: Path, max_epochs: int) -> None:
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        raise InputError(f"{output_dir}: is not an empty folder. Remove it, or choose another with --output_dir.")
    data = write_organ_phantoms(output_dir / "phantoms")
    training, maps = output_dir / "training", output_dir / "maps"
    _run_bundle(["train"], dataset_dir=data, output_dir=training, max_epochs=max_epochs, **_SMALL_NETWORK)
    _run_bundle(["inference", "evaluate"], dataset_dir=data, output_dir=maps, checkpoint=training / "model.pt")
    plot_uncertainty_panel({case.name: case for case in read_run(maps)[:3]}, output_dir / "demo.png")
    summary = json.loads((maps / "summary.json").read_bytes())
    print(f"\nDice on {summary['cases']} unseen phantoms: {summary['mean_dice']:.2f}")
    print(f"Maps:    {maps}\nPicture: {output_dir / 'demo.png'}")


def _run_bundle(configs: list[str], **overrides: object) -> None:
    files = [str(bundle_path("hippocampus_uq") / "configs" / f"{name}.json") for name in configs]
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", repr(files)]
    for name, value in overrides.items():
        # Absolute, so that neither the command line parser nor the config reads a path as code.
        command += [f"--{name}", repr(str(value.resolve()) if isinstance(value, Path) else value)]
    print(f"\n$ {shlex.join(command)}", flush=True)
    status = subprocess.run(command, check=False).returncode
    if status:
        raise SystemExit(status)
