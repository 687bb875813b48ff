"""Small labelled studies, and members' predictions of them whose right answers are known."""

import numpy as np
from helpers import save
from scipy.ndimage import gaussian_filter

AFFINE = np.array([[-1.0, 0, 0, 10], [0, 1.5, 0, -20], [0, 0, 2, 5], [0, 0, 0, 1]])
SHAPE, VOXEL_ML = (18, 14, 10), 0.003


def logits_of(case, member=None):
    """(X, Y, Z, 3) of two balls. With no ``member`` they are the truth's."""
    places, rng = np.moveaxis(np.indices(SHAPE), 0, -1), np.random.default_rng(case)
    balls = [rng.uniform(2.5, 3.8) - np.linalg.norm(places - centre, axis=-1) for centre in ((5, 6, 4), (12, 8, 5))]
    logits = 3 * np.stack([np.zeros(SHAPE), *balls], axis=-1)
    if member is None:
        return logits
    return logits + 15 * gaussian_filter(np.random.default_rng([case, member]).normal(size=logits.shape), (2, 2, 2, 0))


def label_of(case, member=None):
    return logits_of(case, member).argmax(axis=3).astype(np.uint8)


def write_study(root, cases=range(3)):
    """``images/`` and ``labels/``. An image's brightness is a noisy copy of its label."""
    for case in cases:
        noise = np.random.default_rng([case, 99]).normal(0, 0.25, SHAPE)
        save(root / "images" / f"case{case:02}.nii.gz", (label_of(case) + noise).astype(np.float32), AFFINE)
        save(root / "labels" / f"case{case:02}.nii.gz", label_of(case), AFFINE)
    return root


def write_members(root, num_members, cases=range(3), content=label_of):
    for member in range(num_members):
        for case in cases:
            save(root / f"member{member}" / f"case{case:02}.nii.gz", content(case, member), AFFINE)
    return root
