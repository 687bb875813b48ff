"""The second table of speed.py: adaptive sampling on a whole lesion case, beside the peers and exact sampling."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from measuring import measure
from monai.transforms import ResampleToMatch
from rivals import DEFAULT, USUAL
from scipy import ndimage
from workloads import lesion_bundle, lesions

from monai_uq import MCDropoutInferer
from monai_uq.metrics.overlap import dice
from monai_uq.uncertainty.moments import decompose

PATIENT, TOLERANCE = "patient26", 0.08
# The errors are taken on so many middle slices, against equation 4 of so many stratified samples in float32.
NUM_SLICES, NUM_REFERENCE = 16, 100
# Below this predictive variance, 10 samples of a window add nothing of weight to the reference's noise.
SURE = 0.02


def count_windows(workload):
    sides = zip(workload.image.shape[2:], workload.roi_size, strict=True)
    return math.prod(math.ceil((size - window) / int(window * (1 - workload.overlap))) + 1 for size, window in sides)


def reference_maps(workload, num_samples):
    def moments(window):
        def sample(count):
            seed = int(seeds.integers(1 << 31))
            inferer = MCDropoutInferer(
                count, None, "sigmoid", seed, from_logits=True, amp=False, smooth_epistemic=False
            )
            return inferer.predict(window, workload.network)

        result = sample(DEFAULT)
        result = result if result.total.max() < SURE else sample(num_samples)
        return torch.cat([result.mean, result.epistemic], dim=1)

    seeds = np.random.default_rng(0)
    return decompose(workload.activation, *workload.windows(1)(workload.image, moments).chunk(2, dim=1)).maps()


def true_mask(data, patient):
    """On the network's grid."""
    part = lesion_bundle(data, patient, device="cpu")
    item = part("preprocessing")(dict(part("cases")[0]) | {"label": f"{data}/ms_lesions/{patient}/lesions.nii.gz"})
    return np.asarray(ResampleToMatch(mode="nearest")(item["label"], item["image"])[0]) > 0


def judge(maps, reference, truth):
    """Dice, the reference's lesions that are lost, the errors of two maps, and the epistemic variance that is found."""
    mask, expected = (np.asarray(mean[0, 0] > 0.5) for mean in (maps["mean"], reference["mean"]))
    pieces, count = ndimage.label(expected, np.ones((3, 3, 3)))
    lost = np.bincount(pieces.ravel())[np.setdiff1d(np.arange(1, count + 1), pieces[mask])]
    errors = [f"{(maps[name] - reference[name]).square().mean().sqrt():.5f}" for name in ("mean", "epistemic")]
    sizes = f", of up to {lost.max()} voxel(s)" if len(lost) else ""
    found = f"{maps['epistemic'].sum() / reference['epistemic'].sum():.0%}"
    return [f"{dice(mask, truth):.3f}", f"{len(lost)} of {count}{sizes}", *errors, found]


def accuracy(data):
    """The cells of :func:`judge` for each way to sample, on the middle slices. A peer's masks are independent."""
    whole, truth = lesions(data, "cpu", PATIENT), true_mask(data, PATIENT)
    middle = slice((truth.shape[2] - NUM_SLICES) // 2, (truth.shape[2] + NUM_SLICES) // 2)
    slab, truth = replace(whole, image=whole.image[..., middle]), truth[..., middle]
    reference = reference_maps(slab, NUM_REFERENCE)
    samplers = {
        "peer": slab.ours(USUAL, stratified=False),
        "exact": slab.ours(DEFAULT),
        "adaptive": slab.ours(DEFAULT, tolerance=TOLERANCE),
    }
    maps = {name: inferer.predict(slab.image, slab.network).maps() for name, inferer in samplers.items()}
    return {name: judge(its, reference, truth) for name, its in (maps | {"reference": reference}).items()}


def table(data, block, peers, cells):
    """Its head and rows. A peer's time does not depend on what a window holds, so it is scaled up from the block's.

    Args:
        peers: the fastest peer's seconds on the block, by its precision.
        cells: from :func:`accuracy`.
    """
    whole = lesions(data, "cpu", PATIENT)
    scale = count_windows(whole) / count_windows(block)
    rows = [[f"Fastest peer {name}, {USUAL} samples", seconds * scale, "peer"] for name, seconds in peers.items()]
    for name, tolerance in (("exact", None), ("adaptive", TOLERANCE)):
        run = partial(whole.ours(DEFAULT, tolerance=tolerance), network=whole.network)
        seconds = measure(run, whole.image)[0] if tolerance else measure(run, block.image)[0] * scale
        rows.append([f"Ours, {name}, {DEFAULT} samples", seconds, name])
    rows = [[name, f"{seconds:.1f}", f"{rows[0][1] / seconds:.1f}", *cells[key]] for name, seconds, key in rows]
    head = [f"{count_windows(whole):,} windows", "Seconds", "Fastest peer / this", "Dice", "Lesions lost"]
    head += ["Error of the probability", "Error of the epistemic map", "Epistemic variance found"]
    return head, [*rows, ["Reference", "", "", cells["reference"][0], *[""] * 4]]
