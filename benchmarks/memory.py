"""Peak memory, time and disk of `monai-uq predict`, with its default options, on a CT of 105 classes."""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from measuring import print_table
from monai.networks.nets import SegResNet
from scipy import ndimage

NUM_CLASSES = 105
# Each is a network, a size, and the scan's voxel size in mm within a slice. The network is given 1.5 mm.
RUNS = {
    "small": ("atlas", (128, 128, 80), 1.5),
    "medium": ("atlas", (256, 256, 200), 1.5),
    "large": ("atlas", (512, 512, 300), 1.5),
    "resampled": ("atlas", (512, 512, 300), 0.75),
    "segresnet": ("segresnet", (96, 96, 168), 1.5),
}


class Atlas(torch.nn.Module):
    """So small that the maps take all the memory. Each intensity is a class, with doubt where classes meet."""

    def __init__(self):
        super().__init__()
        codes = torch.nn.functional.normalize(torch.randn(NUM_CLASSES, 16, generator=torch.manual_seed(0)))
        self.register_buffer("codes", codes)
        self.blur = torch.nn.Conv3d(16, 16, 3, padding=1, groups=16, bias=False)
        self.dropout, self.head = torch.nn.Dropout(0.1), torch.nn.Conv3d(16, NUM_CLASSES, 1, bias=False)
        self.blur.weight.data[:], self.head.weight.data[:] = 1 / 27, 30 * codes[..., None, None, None]

    def forward(self, image):
        features = self.codes[image[:, 0].round().long().clamp(0, NUM_CLASSES - 1)].movedim(-1, 1)
        return self.head(self.dropout(self.blur(features)))


def timed_network(name, log):
    """The SegResNet is that of the zoo's whole-body model, untrained. The seconds within it go to ``log``."""
    network = Atlas() if name == "atlas" else SegResNet(3, 32, 1, NUM_CLASSES, dropout_prob=0.2)
    times = []
    network.register_forward_pre_hook(lambda *_: times.append(-time.perf_counter()))
    network.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    atexit.register(lambda: Path(log).write_text(str(sum(times))))
    return network


def write_scan(path, shape, in_plane):
    """A body of 104 organs, each with stray specks all over the scan."""
    rng, coarse = np.random.default_rng(0), np.zeros([size // 2 for size in shape], dtype=np.uint8)
    places = rng.uniform(0.2, 0.8, (NUM_CLASSES - 1, 3)) * coarse.shape
    coarse[tuple(places.astype(int).T)] = np.arange(1, NUM_CLASSES)
    distances, nearest = ndimage.distance_transform_edt(coarse == 0, np.divide(1, shape), return_indices=True)
    coarse = coarse[tuple(nearest)] * (distances < 0.08)
    coarse[tuple(rng.integers(0, coarse.shape, (1000, 3)).T)] = rng.integers(1, NUM_CLASSES, 1000)
    nib.save(
        nib.Nifti1Image(coarse.repeat(2, 0).repeat(2, 1).repeat(2, 2), np.diag([-in_plane, in_plane, 1.5, 1])), path
    )


def write_bundle(root, network):
    """With the steps and windows of the zoo's whole-body model."""

    def step(name, keys, **options):
        return {"_target_": name, "keys": keys, **options}

    before = [
        step("LoadImaged", "image", ensure_channel_first=True),
        step("Orientationd", "image", axcodes="RAS"),
        step("Spacingd", "image", pixdim=[1.5] * 3, mode="nearest"),
    ]
    after = [
        step("Activationsd", "pred", softmax=True),
        step("AsDiscreted", "pred", argmax=True),
        step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=True),
    ]
    parts = {name: f"@{name}" for name in ("network", "inferer", "postprocessing")}
    config = {
        "network": {"_target_": "memory.timed_network", "name": network, "log": str(root / "seconds")},
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [96] * 3, "overlap": 0.25, "mode": "gaussian"},
        "postprocessing": {"_target_": "Compose", "transforms": after},
        "dataset": {"_target_": "Dataset", "data": [], "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "evaluator": {"_target_": "SupervisedEvaluator", "device": "cpu", "val_data_loader": "@dataloader", **parts},
        "run": ["$@evaluator.run()"],
    }
    for folder in ("configs", "models"):
        (root / folder).mkdir(parents=True)
    (root / "configs" / "inference.json").write_text(json.dumps(config))
    torch.save(timed_network(network, os.devnull).state_dict(), root / "models" / "model.pt")


def measure(folder, network, shape, in_plane, more):
    write_scan(folder / "ct.nii.gz", shape, in_plane)
    write_bundle(folder / "bundle", network)
    command = [sys.executable, "-m", "monai_uq", "predict", folder / "bundle", folder / "ct.nii.gz"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--output_dir", folder / "out", *more], cwd=Path(__file__).parent)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, in_network = time.perf_counter() - start, float((folder / "bundle" / "seconds").read_text())
    if status:
        raise SystemExit("The prediction has failed.")
    on_disk = sum(path.stat().st_size for path in (folder / "out").rglob("*"))
    return (
        f"{usage.ru_maxrss * 1024 / 1e9:.2f}",
        f"{on_disk / 1e6:.0f}",
        f"{seconds:.0f}",
        f"{1 - in_network / seconds:.0%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to monai-uq predict.")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    (options, more), rows = parser.parse_known_args(), []
    for network, shape, in_plane in map(RUNS.get, options.runs):
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(Path(folder), network, shape, in_plane, more)
        rows.append([network, " x ".join(map(str, shape)), f"{in_plane} mm", *figures])
        print(*rows[-1], file=sys.stderr)
    print_table(["Network", "Scan", "In plane", "Peak GB", "Disk MB", "Seconds", "Outside the network"], rows)


if __name__ == "__main__":
    main()
