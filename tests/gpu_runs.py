"""Checks that a finished run really used the GPU and its calibration."""

import json

import numpy as np
import torch
from helpers import load, read_table

HALF_ON_THE_GPU = ("cuda", torch.float16)
EVERY_OUTPUT = ["--num_outlines", "2", "--margins", "true", "--diameter", "true", "--formats", "nifti", "slicer"]
OF_VOXELS = ["--entropy", "true", "--lesions", "true"]


def maps_of(folder, case):
    return {path.name[len(case) + 1 : -len(".nii.gz")] for path in (folder / case).glob("*.nii.gz")}


def assert_ran_on_the_gpu(folder, record="run.json"):
    content = json.loads((folder / record).read_bytes())
    assert (content["device"], content["status"]) == (torch.cuda.get_device_name(), "finished")
    assert not content.get("errors")


def assert_tempered(folder):
    """Of an evaluation, which scores the probabilities with and without a temperature only if it applied one."""
    rows = read_table(folder / "scores.csv")
    plain = [column for column in rows[0] if column.startswith("untempered_")]
    assert any(row[column] != row[column.removeprefix("untempered_")] for row in rows for column in plain)


def assert_variances_add_up(folder, case):
    """The temperature changes the probabilities and both variances, which must still agree."""
    prob, aleatoric, epistemic = (
        load(folder / case / f"{case}_{name}.nii.gz") for name in ("prob", "aleatoric", "epistemic")
    )
    variances = (prob * (1 - prob)).reshape(*epistemic.shape, -1)
    total = variances[..., 1] if variances.shape[-1] == 2 else variances.sum(axis=-1)
    assert epistemic.max() > 0
    np.testing.assert_allclose(aleatoric + epistemic, total, atol=1e-4)
