"""Drawn cohorts whose wrong masks are known, and audits whose training is short and the same on any machine."""

from contextlib import contextmanager

import numpy as np
import pytest
from helpers import save

from monai_uq.auditing import planning

SHAPE, AFFINE = (24, 16, 16), np.diag([2.0, 2, 2, 1])
NAMES = {1: "bright", 2: "dark"}


@contextmanager
def short_training(steps=120):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "STEPS", {2: steps, 3: steps})
        yield


def balls(seed):
    """An image with a bright and a dark ball, and its label."""
    rng, places = np.random.default_rng(seed), np.moveaxis(np.indices(SHAPE), 0, -1)
    label = np.zeros(SHAPE, np.uint8)
    for value, centre in enumerate([(6, 8, 8), (17, 8, 8)], start=1):
        label[np.linalg.norm(places - centre - rng.uniform(-1, 1, 3), axis=-1) < rng.uniform(3.6, 4.6)] = value
    return rng.normal(np.array([100, 200, 20])[label], 10).astype(np.float32), label


def shifted(label, voxels):
    return np.roll(label, voxels, axis=1)


def write_cohort(root, seeds, errs=lambda seed, label: label):
    """Write ``data`` with true labels, and ``masks`` as a tool that ``errs`` would."""
    for seed in seeds:
        image, label = balls(seed)
        save(root / f"data/images/case{seed:02}.nii", image, AFFINE)
        save(root / f"data/labels/case{seed:02}.nii", label, AFFINE)
        save(root / f"masks/case{seed:02}.nii", errs(seed, label), AFFINE)
    return root
