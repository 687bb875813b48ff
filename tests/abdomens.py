"""Drawn abdomens with four organs that vary a little, and their surveys."""

import numpy as np
import torch
from helpers import save
from monai.data import MetaTensor

from monai_uq.prediction.from_masks import MaskPrediction
from monai_uq.prediction.survey import survey_of
from monai_uq.prediction.voxel_sets import group_by_value

NAMES = {1: "liver", 2: "kidney_right", 3: "kidney_left", 4: "spleen"}
SHAPE, AFFINE = (48, 32, 40), np.diag([5.0, 5, 5, 1])
# The centre, the half-axes and the brightness of each.
_ORGANS = [((34, 18, 28), (9, 9, 7), 200), ((33, 12, 11), (4, 4, 6), 400), ((14, 12, 12), (4, 4, 6), 400)]
_ORGANS += [((10, 14, 28), (4, 6, 6), 300)]


def abdomen(seed):
    """An image and its label, in RAS."""
    rng, places = np.random.default_rng(seed), np.moveaxis(np.indices(SHAPE), 0, -1)
    image, label = rng.normal(100, 10, SHAPE), np.zeros(SHAPE, np.uint8)
    for value, (centre, half_axes, brightness) in enumerate(_ORGANS, start=1):
        inside = np.linalg.norm((places - centre - rng.uniform(-1, 1, 3)) / half_axes, axis=-1) < rng.uniform(
            0.95, 1.05
        )
        label[inside] = value
        image[inside] += brightness * rng.uniform(0.95, 1.05)
    return (image * rng.uniform(0.5, 2)).astype(np.float32), label


def write_cohort(root, scans):
    """Return the folders of the masks and of the images."""
    for name, (image, label) in scans.items():
        save(root / "images" / f"{name}.nii", image, AFFINE)
        save(root / "masks" / f"{name}.nii", label, AFFINE)
    return root / "masks", root / "images"


def survey(image, label, names=NAMES, affine=AFFINE):
    image = MetaTensor(torch.from_numpy(np.array(image[None], dtype=np.float32)), affine=torch.from_numpy(affine))
    return survey_of(MaskPrediction(image, [group_by_value(np.ascontiguousarray(label))], names, True, {}))


def kinds(findings):
    """The kinds of the structures that have any, by label value."""
    return {value: [own.kind for own in found] for value, found in findings.items() if found}
