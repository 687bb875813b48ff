"""Items whose samples are known, made by the real sampler."""

import numpy as np
import torch
from monai.data import MetaTensor
from scipy.ndimage import gaussian_filter

import monai_uq


def item_of(logits, activation="softmax", affine=None, **options):
    """The unpacked maps of samples (T, K, *spatial), each the output of one member of an ensemble."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    members = [lambda _, sample=sample: sample[None] for sample in logits]
    image = MetaTensor(logits[0, -1:].clone(), affine=None if affine is None else torch.as_tensor(affine))
    prediction = monai_uq.EnsembleInferer(activation=activation, from_logits=True, **options)(image[None], members)
    return monai_uq.UnpackUncertaintyd()({"image": image, "pred": prediction[0]})


def blob_logits(centres, num_samples=12, noise=1.0, shape=(28, 20, 16), radius=4, seed=0):
    """Softmax samples with one ball a class, whose edges wander."""
    rng, grid = np.random.default_rng(seed), np.moveaxis(np.indices(shape), 0, -1)
    balls = np.array([3 * (radius - np.linalg.norm(grid - centre, axis=-1)) for centre in centres])
    wander = gaussian_filter(rng.normal(size=(num_samples, *balls.shape)), (0, 0, *[2] * len(shape)))
    return np.pad(balls + 1.5 * noise * wander / wander.std(), [(0, 0), (1, 0), *[(0, 0)] * len(shape)])
