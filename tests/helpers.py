"""Small networks, images and bundle runs that many tests share."""

import csv
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import run
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation
from torch import nn

import monai_uq
from monai_uq.base.errors import find_input_error

TINY_HIPPOCAMPUS = {"features": [4, 8], "batch_size": 2, "steps_per_epoch": 2, "patch_size": [16, 16, 16]}
TINY_PICTURES = {"features": [4, 8], "batch_size": 4, "steps_per_epoch": 2, "patch_size": [32, 32]}
TINY_SURFACE = {"features": [4, 8], "batch_size": 2, "steps_per_epoch": 2, "max_epochs": 2, "num_modes": 4}
TINY_STROKE = {"batch_size": 4, "patches_per_case": 4, "validation_patches_per_case": 4, "patch_size": [8, 8, 8]}


def made_lenient(weights):
    """A copy of a barely trained network, whose cases are not void if it finds only one of its structures."""
    spec, path = monai_uq.read_spec(weights), weights.with_name("lenient.pt")
    spec.settings["always_present"] = []
    monai_uq.save_weights(monai_uq.load_weights(monai_uq.build_network(spec), weights), spec, path)
    return path


def dropout_net(spatial_dims=3, in_channels=1, out_channels=3, rate=0.3, kernel_size=3, seed=0):
    """A seeded network with batch norm and dropout, in eval mode."""
    torch.manual_seed(seed)
    conv, norm = getattr(nn, f"Conv{spatial_dims}d"), getattr(nn, f"BatchNorm{spatial_dims}d")
    first = conv(in_channels, 8, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(first, norm(8), nn.ReLU(), nn.Dropout(rate), conv(8, out_channels, 1)).eval()


def oblique_affine(spacing=(0.9, 1.4, 2.2)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([0.2, -0.15, 0.3]).as_matrix() @ np.diag(spacing) @ np.diag([-1, 1, 1])
    affine[:3, 3] = (12, -30, 7)
    return affine


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.asarray(array), np.eye(4) if affine is None else affine), path)
    return path


def load(path):
    return np.asarray(nib.load(path).dataobj)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(100, 20, shape).astype(np.float32)


def volume(array):
    return MetaTensor(torch.as_tensor(np.asarray(array, dtype=np.float32))[None])


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def same_row(row, **tolerance):
    """Compares equal to a row with the same texts, and with numbers within the tolerance."""
    return {
        name: value if isinstance(value, str) else pytest.approx(value, nan_ok=True, **tolerance)
        for name, value in row.items()
    }


def section_of(weights, section):
    """The names of a section's cases, from the table that training leaves beside the weights."""
    return [row["case"] for row in read_table(weights.with_name("split.csv")) if row["section"] == section]


def config_files(bundle, *names):
    return [str(monai_uq.bundle_path(bundle) / "configs" / f"{name}.json") for name in names]


def run_bundle(bundle, *names, **overrides):
    """Run configs through MONAI's runner in this process, which saves the seconds of importing it."""
    plain = {key: str(value) if hasattr(value, "parent") else value for key, value in overrides.items()}
    run(config_file=config_files(bundle, *names), **plain)


def run_module(*arguments, cwd):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def refusal(function, *args, kind=Exception, **kwargs):
    """The message of the InputError that a call ends with, however MONAI has wrapped it."""
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    error = find_input_error(caught.value)
    assert error is not None, repr(caught.value)
    return str(error)
