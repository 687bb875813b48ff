"""A whole calibrated prediction and a whole training, each beside the bare network's time. It needs no data."""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import rivals
import torch
import workloads
from measuring import measure, print_table
from monai.bundle import run
from monai.losses import DiceCELoss

import monai_uq

BUNDLE, LOOP_SAMPLES = "hippocampus_uq", 20
TRAIN_CONFIG = monai_uq.bundle_path(BUNDLE) / "configs" / "train.json"


def in_turn(functions, device, repeats):
    """Return each function's median seconds and its peak megabytes, after a first call that warms it up."""
    on_device = torch.zeros(1, device=device)
    rounds = [
        [measure(lambda _, function=function: function(), on_device) for function in functions.values()]
        for _ in range(repeats + 1)
    ][1:]
    return {
        name: (statistics.median(seconds for seconds, _ in own), max(megabytes for _, megabytes in own))
        for name, own in zip(functions, zip(*rounds, strict=True), strict=True)
    }


def prediction_rows(phantom, tiles, scratch, device, repeats):
    """The shipped folds on a phantom that is repeated along each axis, from its file to the maps and the report."""
    voxels, scan = np.tile(nib.load(phantom).get_fdata(dtype=np.float32), (tiles,) * 3), scratch / f"{tiles}.nii.gz"
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), scan)
    model, workload = monai_uq.open_model(BUNDLE, device=device), workloads.hippocampus(None, device)
    image = torch.from_numpy(voxels)[None, None].to(device)
    functions = {
        "One fold alone, once": partial(workload.windows(1), image, workload.network),
        f"The loop, {LOOP_SAMPLES} samples, without files": partial(next(rivals.loop(workload, LOOP_SAMPLES)), image),
        "`predict`, calibrated, with maps and report": lambda: monai_uq.predict(
            model, scan, tempfile.mkdtemp(dir=scratch)
        ),
    }
    size = " x ".join(map(str, voxels.shape))
    return [[size, name, *figures] for name, figures in in_turn(functions, device, repeats).items()]


def training_rows(data, steps, scratch, device, repeats):
    """The bundle's config through MONAI's runner, beside as many steps on one batch that is on the device already."""
    config, network = json.loads(TRAIN_CONFIG.read_bytes()), workloads.hippocampus(None, device).network.train()
    image = torch.randn(config["batch_size"], 1, *config["patch_size"], device=device)
    optimiser, loss = torch.optim.Adam(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)

    @torch.enable_grad()
    def bare_steps():
        for _ in range(steps):
            optimiser.zero_grad()
            loss(network(image), (image > 0).long()).backward()
            optimiser.step()

    @torch.enable_grad()
    def whole_training():
        settings = {"max_epochs": 1, "steps_per_epoch": steps, "device": device, "dataset_dir": str(data)}
        run("training", config_file=str(TRAIN_CONFIG), output_dir=tempfile.mkdtemp(dir=scratch), **settings)

    functions = {"Bare steps in float32": bare_steps, "`monai.bundle run training`": whole_training}
    return [[f"{steps} steps", name, *figures] for name, figures in in_turn(functions, device, repeats).items()]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=monai_uq.default_device().type)
    parser.add_argument("--tiles", type=int, nargs="+", default=[1, 4], help="copies of the phantom along each axis")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        data, shared = monai_uq.write_organ_phantoms(Path(name) / "data"), (Path(name), options.device, options.repeats)
        phantom = min(data.glob("imagesTr/*"))
        rows = [row for tiles in options.tiles for row in prediction_rows(phantom, tiles, *shared)]
        rows += training_rows(data, options.steps, *shared)
    print_table(
        ["Size", "What", "Seconds", "Peak memory"],
        [[size, what, f"{seconds:.2f}", f"{megabytes:.0f} MB"] for size, what, seconds, megabytes in rows],
    )


if __name__ == "__main__":
    main()
