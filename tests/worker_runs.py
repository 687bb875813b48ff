"""A network that tells in which process it runs and can die there, and a study for it. Workers import this."""

import logging
import os
import signal
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import torch
from helpers import read_table, save
from studies import AFFINE, label_of, write_members, write_study

# A scan with so many slices makes the network do that.
ALWAYS_KILLS, KILLS_ONCE, TALKS, HANGS = 7, 8, 9, 6


class Witness(torch.nn.Module):
    """Leaves a file in ``folder`` for each process in which it has predicted."""

    def __init__(self, folder):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 1), torch.nn.Dropout(0.3), torch.nn.Conv3d(4, 3, 1))
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def __setstate__(self, state):
        super().__setstate__(state)
        (self.folder / f"opened_{os.getpid()}_{time.time_ns()}").touch()

    def forward(self, image):
        (self.folder / f"predicted_{os.getpid()}").touch()
        slices, was_killed = image.shape[-1], (self.folder / "killed").exists()
        if slices == ALWAYS_KILLS or (slices == KILLS_ONCE and not was_killed):
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if slices == TALKS:
            logging.getLogger("monai_uq.tests").warning("A line of 100%s from a worker.", "%")
            warnings.warn("A warning from a worker.", stacklevel=1)
        if slices == HANGS:
            time.sleep(600)
        return self.layers(image)


def processes_in(folder, that="predicted"):
    return [int(path.name.split("_")[1]) for path in Path(folder).glob(f"{that}_*")]


def is_alive(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def study_in(root, num_cases=6, **slices_of):
    """Images, labels, and the predictions of two members in ``saved``. The named cases get so many slices."""
    write_members(write_study(root, range(num_cases)) / "saved", 2, range(num_cases))
    for name, slices in slices_of.items():
        save(root / "images" / f"{name}.nii.gz", label_of(1)[..., :slices].astype(np.float32), AFFINE)
    return root


def errors_in(out):
    return {row["case"]: row["error"] for row in read_table(out / "cases.csv") if row.get("error")}


def results_in(out):
    """The bytes of every file that a user sees, but for the record with its times."""
    paths = (path.relative_to(out) for path in out.rglob("*") if path.is_file() and path.name != "run.json")
    return {path: (out / path).read_bytes() for path in paths if not any(part[0] == "." for part in path.parts)}
