"""Scans with square lesions, and a model whose pieces are true with a known chance."""

import numpy as np
import torch
from helpers import save
from monai.data import MetaTensor
from scipy.special import expit

import monai_uq
from monai_uq.assessment.judging import judge
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.from_masks import MaskPrediction

CELL, CELLS = 8, 4


def draw_scan(seed):
    """A picture, its probability, its truth, and the real chance that each pixel's piece is true.

    Bright pieces are the true ones, whatever their size. A piece of probability 0.3 is a candidate, and some lesions
    show nowhere.
    """
    rng = np.random.default_rng(seed)
    image, probability, truth, chance = np.zeros((4, CELL * CELLS, CELL * CELLS), dtype=np.float32)
    image[::CELL] = 2
    for cell in rng.choice(CELLS**2, rng.integers(0, 13), replace=False):
        box = tuple(slice(start * CELL + 3, start * CELL + 3 + rng.integers(1, 4)) for start in divmod(cell, CELLS))
        image[box] = brightness = rng.uniform(-1, 2)
        probability[box] = stated = rng.choice([0.9, 0.3, 0], p=[0.75, 0.22, 0.03])
        chance[box] = real = expit(3 * brightness - (1 if stated > 0.5 else 4))
        truth[box] = rng.random() < real
    image += rng.normal(0, 0.02, image.shape)
    return image, probability, truth.astype(np.uint8), chance


def write_cohort(folder, seeds):
    """Write images/, labels/, and the model's hard masks in masks/ and its probabilities in probabilities/."""
    for seed in seeds:
        image, probability, truth, _ = draw_scan(seed)
        arrays = {"data/images": image, "data/labels": truth, "probabilities": probability}
        for name, array in (arrays | {"masks": (probability > 0.5).astype(np.uint8)}).items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            save(folder / name / f"scan{seed:03}.nii", np.stack([array, array], axis=2), np.diag([1.0, 1, 2, 1]))
    return folder


def hard_mask_result(seed, calibration=None, **options):
    """The result of one scan's hard mask against its truth, without any file."""
    image, probability, truth, _ = draw_scan(seed)
    image = MetaTensor(torch.from_numpy(image[None]))
    prediction = MaskPrediction(image, [{1: np.flatnonzero(probability > 0.5)}], {1: "lesion"}, True, {})
    scan, truths = monai_uq.Scan(monai_uq.Case(str(seed)), image), [Truth({1: np.flatnonzero(truth)})]
    return judge(scan, prediction, calibration, monai_uq.Options(lesions=True, **options), truths)
