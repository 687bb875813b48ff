"""Cases whose samples are known, made by the real sampler."""

import numpy as np
import torch
from helpers import save
from monai.data import MetaTensor
from scipy.ndimage import gaussian_filter

import monai_uq
from monai_uq.assessment.judging import judge
from monai_uq.cases.case import Case
from monai_uq.prediction.from_samples import SampledPrediction


def ensemble_of(logits, activation, **options):
    """An image, and an ensemble whose members give the samples (T, K, *spatial), with its inferer."""
    logits = torch.as_tensor(logits, dtype=torch.float32)
    members = [lambda _, sample=sample: sample[None] for sample in logits]
    return logits[0, -1:].clone(), members, monai_uq.EnsembleInferer(activation=activation, from_logits=True, **options)


def sampled_item(logits, activation="softmax", affine=None, **options):
    """The decollated "image" and "pred" of those samples."""
    values, members, inferer = ensemble_of(logits, activation, **options)
    image = MetaTensor(values, affine=None if affine is None else torch.as_tensor(affine))
    return {"case": "a", "image": image, "pred": inferer(image[None], members)[0]}


def item_of(logits, activation="softmax", affine=None, **options):
    """The same with its maps unpacked."""
    return monai_uq.UnpackUncertaintyd()(sampled_item(logits, activation, affine, **options))


def predict_samples(logits, folder, activation="softmax", affine=None, **options):
    """The run of ``predict`` on the one case "a"."""
    values, members, inferer = ensemble_of(logits, activation)
    image = save(folder / "a.nii", values[0].numpy(), affine)
    return monai_uq.predict(members, image, folder / "out", inferer=inferer, **options)


def result_of_samples(logits, names, affine=None, **options):
    """The result that a table notes."""
    item = item_of(logits, affine=affine)
    prediction = SampledPrediction(item["image"], item["sampled"], labels={0: "background", **names})
    return judge(monai_uq.Scan(Case("case"), item["image"]), prediction, None, monai_uq.Options(**options))


def blob_logits(centres, num_samples=12, noise=1.0, shape=(28, 20, 16), radius=4, seed=0):
    """Softmax samples with one ball a class, whose edges wander."""
    rng, grid = np.random.default_rng(seed), np.moveaxis(np.indices(shape), 0, -1)
    balls = np.array([3 * (radius - np.linalg.norm(grid - centre, axis=-1)) for centre in centres])
    wander = gaussian_filter(rng.normal(size=(num_samples, *balls.shape)), (0, 0, *[2] * len(shape)))
    return np.pad(balls + 1.5 * noise * wander / wander.std(), [(0, 0), (1, 0), *[(0, 0)] * len(shape)])
