"""Time outside the network and peak memory of `monai-uq predict`, with its default options, on a CT of 105 classes."""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from measuring import print_table
from monai.networks.nets import SegResNet
from scipy import ndimage

NUM_CLASSES = 105
CHECKOUT, WHOLE_BODY = Path(__file__).resolve().parents[1], (512, 512, 300)
NETWORKS = {"sure": "Tiny, sure of most voxels", "unsure": "Tiny, unsure", "segresnet": "SegResNet, untrained"}


@dataclass(frozen=True)
class Run:
    """One of the ``NETWORKS``, which is given voxels of 1.5 mm, on a scan with voxels of ``in_plane`` mm in a slice."""

    network: str
    shape: tuple[int, int, int]
    in_plane: float
    num_samples: int


RUNS = {
    "sure": Run("sure", (168, 168, 96), 1.5, 10),
    "resampled": Run("unsure", (336, 336, 96), 0.75, 10),
    "segresnet": Run("segresnet", (120, 110, 96), 1.2, 2),
    "medium": Run("sure", (256, 256, 200), 1.5, 10),
    "large": Run("unsure", WHOLE_BODY, 1.5, 2),
    "large_resampled": Run("unsure", WHOLE_BODY, 0.75, 2),
}


class Atlas(torch.nn.Module):
    """So small that the maps take all the memory. Each intensity is a class, with doubt where classes meet."""

    def __init__(self, sharpness):
        super().__init__()
        codes = torch.nn.functional.normalize(torch.randn(NUM_CLASSES, 16, generator=torch.manual_seed(0)))
        self.register_buffer("codes", codes)
        self.blur = torch.nn.Conv3d(16, 16, 3, padding=1, groups=16, bias=False)
        self.dropout, self.head = torch.nn.Dropout(0.1), torch.nn.Conv3d(16, NUM_CLASSES, 1, bias=False)
        self.blur.weight.data[:], self.head.weight.data[:] = 1 / 27, sharpness * codes[..., None, None, None]

    def forward(self, image):
        features = self.codes[image[:, 0].round().long().clamp(0, NUM_CLASSES - 1)].movedim(-1, 1)
        return self.head(self.dropout(self.blur(features)))


def make_network(name):
    """The SegResNet is that of the zoo's whole-body model."""
    torch.manual_seed(0)
    if name == "segresnet":
        return SegResNet(3, 32, 1, NUM_CLASSES, dropout_prob=0.2)
    return Atlas(60 if name == "sure" else 30)


def timed_network(name, log, clock):
    """The seconds within the network go to ``log``, with those from its making to the end of the process."""
    network, now = make_network(name), getattr(time, clock)
    start, times = now(), []
    network.register_forward_pre_hook(lambda *_: times.append(-now()))
    network.register_forward_hook(lambda *_: times.append(now()))
    atexit.register(lambda: Path(log).write_text(json.dumps([sum(times), now() - start])))
    return network


def draw_body(shape):
    """A body of 104 organs, each with stray specks all over the scan."""
    rng, coarse = np.random.default_rng(0), np.zeros([size // 2 for size in shape], dtype=np.uint8)
    places = rng.uniform(0.2, 0.8, (NUM_CLASSES - 1, 3)) * coarse.shape
    coarse[tuple(places.astype(int).T)] = np.arange(1, NUM_CLASSES)
    distances, nearest = ndimage.distance_transform_edt(coarse == 0, np.divide(1, shape), return_indices=True)
    coarse = coarse[tuple(nearest)] * (distances < 0.08)
    coarse[tuple(rng.integers(0, coarse.shape, (1000, 3)).T)] = rng.integers(1, NUM_CLASSES, 1000)
    return coarse.repeat(2, 0).repeat(2, 1).repeat(2, 2)


def write_scan(path, body, in_plane):
    nib.save(nib.Nifti1Image(body, np.diag([-in_plane, in_plane, 1.5, 1])), path)


def write_archive(path, body):
    """A softmax as nnU-Net saves it, in which each voxel shares its probability with the class of a neighbour."""
    labels = np.ascontiguousarray(body.T)
    shares = {0.7: labels, 0.2: np.roll(labels, 1, 2), 0.0895: np.roll(labels, -2, 1)}
    places = [(share, ndimage.value_indices(part.ravel())) for share, part in shares.items()]
    header = {"descr": "<f4", "fortran_order": False, "shape": (NUM_CLASSES, *labels.shape)}
    volume = np.empty(labels.size, np.float32)
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as stream,
    ):
        np.lib.format.write_array_header_1_0(stream, header)
        for index in range(NUM_CLASSES):
            volume[:] = 1e-4
            for share, by_class in places:
                volume[by_class.get(index, [])] += share
            stream.write(volume.data.cast("B"))


def write_bundle(root, network, clock):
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
        "network": {"_target_": "memory.timed_network", "name": network, "log": str(root / "seconds"), "clock": clock},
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
    torch.save(make_network(network).state_dict(), root / "models" / "model.pt")


def predict(checkout, model, scan, clock, *options):
    """Return the seconds and the peak gigabytes of the command, as the package in ``checkout`` runs it."""
    paths = os.pathsep.join(map(str, [checkout, CHECKOUT / "benchmarks"]))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "monai_uq", "predict", model, scan, "--output_dir", "out", *options]
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": paths}, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start if clock == "perf_counter" else usage.ru_utime + usage.ru_stime
    if status:
        raise SystemExit(f"The prediction with {checkout} has failed.")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def time_network(run, checkouts, clock):
    """Return one row, in which each figure is that of every checkout in turn."""
    with tempfile.TemporaryDirectory() as folder:
        bundle, scan, figures = Path(folder, "bundle"), Path(folder, "ct.nii.gz"), []
        write_scan(scan, draw_body(run.shape), run.in_plane)
        write_bundle(bundle, run.network, clock)
        for checkout in checkouts:
            seconds, gigabytes = predict(checkout, bundle, scan, clock, "--num_samples", str(run.num_samples))
            in_network, after_start = json.loads((bundle / "seconds").read_text())
            figures.append((seconds, after_start - in_network, gigabytes))
    seconds, outside, gigabytes = zip(*figures, strict=True)
    scan = " x ".join(map(str, run.shape)) + (", resampled" if run.in_plane != 1.5 else "")
    cells = [" → ".join(f"{value:.1f}" for value in values) for values in (seconds, outside, gigabytes)]
    ratio = [f"**{outside[1] / outside[0]:.2f}**"] if outside[1:] else []
    return [NETWORKS[run.network], scan, run.num_samples, *cells, *ratio]


def time_saved(num_members, work, clock):
    """Return one row for so many members of a whole-body CT. All link to one archive, which is kept in ``work``."""
    scan, archive = work / "ct.nii.gz", work / "ct.npz"
    if not archive.exists():
        body = draw_body(WHOLE_BODY)
        write_scan(scan, body, 0.75)
        write_archive(work / "unfinished.npz", body)
        (work / "unfinished.npz").rename(archive)
    with tempfile.TemporaryDirectory() as folder:
        for member in range(num_members):
            Path(folder, f"member_{member}").mkdir()
            Path(folder, f"member_{member}", "ct.npz").symlink_to(archive)
        seconds, gigabytes = predict(CHECKOUT, folder, scan, clock)
    held = 4 * num_members * NUM_CLASSES * np.prod(WHOLE_BODY) / 1e9
    return [num_members, f"{held:.0f}", f"{seconds:.0f}", f"{gigabytes:.1f}"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=["sure", "resampled", "segresnet"])
    parser.add_argument("--rival", type=Path, help="another checkout, which runs before this one on each scan")
    parser.add_argument("--saved", nargs="*", type=int, default=[], help="numbers of members with saved probabilities")
    parser.add_argument("--work", type=Path, help="the folder that keeps their archive")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    options = parser.parse_args(arguments)
    if options.saved and not options.work:
        parser.error("--saved needs --work.")
    checkouts = [options.rival.resolve(), CHECKOUT] if options.rival else [CHECKOUT]
    if options.runs:
        head = ["Network", "Scan", "Samples", "Seconds", "Outside the network, after the imports", "Peak GB"]
        rows = [time_network(RUNS[name], checkouts, options.clock) for name in options.runs]
        print_table([*head, "Outside the network, ours / rival"] if options.rival else head, rows)
    if options.saved:
        options.work.mkdir(parents=True, exist_ok=True)
        rows = [time_saved(count, options.work.resolve(), options.clock) for count in options.saved]
        print_table(["Saved members", "GB of probabilities", "Seconds", "Peak GB"], rows)


if __name__ == "__main__":
    main()
