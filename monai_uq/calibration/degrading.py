"""Degraded copies of a scan, on which a model shows how its doubt relates to its errors when it fails."""

import numpy as np
from scipy import ndimage

# Of each calibration scan.
NUM_COPIES = 2


def degrade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a preprocessed image (C, *spatial) with one fault, of a severity from mild to ruinous.

    Each channel keeps its mean and deviation, as it would had the preprocessing normalised it afterwards.
    """
    fault, severity = _FAULTS[rng.integers(len(_FAULTS))], rng.uniform(0.15, 1)
    degraded = np.empty_like(image)
    for copy, channel in zip(degraded, image, strict=True):
        changed = fault(_standard(channel.astype(np.float32)), severity, rng)
        copy[...] = _standard(changed) * channel.std() + channel.mean()
    return degraded


def _noise(image: np.ndarray, severity: float, rng: np.random.Generator) -> np.ndarray:
    return image + 2 * severity * rng.standard_normal(image.shape, dtype=np.float32)


def _blur(image: np.ndarray, severity: float, rng: np.random.Generator) -> np.ndarray:
    longest = max(image.shape)
    sigma = severity * max(longest / 40, 4)
    # A short axis is one of thick slices.
    return ndimage.gaussian_filter(image, [sigma if 4 * size > longest else 0 for size in image.shape])


def _other_contrast(image: np.ndarray, severity: float, rng: np.random.Generator) -> np.ndarray:
    levels = np.linspace(-3, 3, 9)
    return image + np.interp(image, levels, rng.normal(0, 1.5 * severity, len(levels))).astype(np.float32)


def _blotches(image: np.ndarray, severity: float, rng: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(image.shape, dtype=np.float32), rng.uniform(1.5, 5))
    return image + 2 * severity * _standard(field)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


_FAULTS = (_noise, _blur, _other_contrast, _blotches)
