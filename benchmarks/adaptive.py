"""Adaptive sampling on a lesion case: its time beside the peers', and its errors beside those of exact sampling."""

import argparse
import contextlib
import math
import sys
from dataclasses import replace

import numpy as np
import rivals
import torch
from measuring import print_table
from monai.transforms import ResampleToMatch
from scipy import ndimage
from speed import DEFAULT, USUAL, fastest, timed
from workloads import lesion_block, lesion_bundle, lesions

from monai_uq import MCDropoutInferer
from monai_uq.metrics.overlap import dice
from monai_uq.uncertainty.moments import decompose

TOLERANCE = 0.08
# Below this predictive variance, 20 samples of a window add nothing of weight to the reference's noise.
SURE = 0.02


def count_windows(workload):
    sides = zip(workload.image.shape[2:], workload.roi_size, strict=True)
    return math.prod(math.ceil((size - window) / int(window * (1 - workload.overlap))) + 1 for size, window in sides)


def times(whole, block):
    """A peer's time does not depend on what a window holds, so it is timed on a block and scaled to the case."""
    share = count_windows(block) / count_windows(whole)
    peers = {name: run for name, method in rivals.PEERS.items() if (run := fastest(method, block))}
    seconds = {name: [] for name in [*peers, DEFAULT, USUAL]}
    for count in (DEFAULT, USUAL):
        for name, run in peers.items():
            seconds[name].append(timed(run, block.image)[0] / share)
        inferer = whole.ours(count, tolerance=TOLERANCE)
        seconds[count].append(timed(lambda image, inferer=inferer: inferer(image, whole.network), whole.image)[0])
    return {name: np.mean(values) for name, values in seconds.items()}


def reference_maps(workload, num_samples):
    def moments(window):
        def sample(count):
            inferer = MCDropoutInferer(count, None, "sigmoid", int(seeds.integers(1 << 31)), from_logits=True)
            return inferer.predict(window, workload.network)

        result = sample(USUAL)
        result = result if result.total.max() < SURE else sample(num_samples)
        return torch.cat([result.mean, result.epistemic], dim=1)

    seeds = np.random.default_rng(0)
    return decompose(workload.activation, *workload.windows(1)(workload.image, moments).chunk(2, dim=1)).maps()


def true_mask(data, patient):
    """On the network's grid."""
    part = lesion_bundle(data, patient, device="cpu")
    item = part("preprocessing")(dict(part("cases")[0]) | {"label": f"{data}/ms_lesions/{patient}/lesions.nii.gz"})
    return np.asarray(ResampleToMatch(mode="nearest")(item["label"], item["image"])[0]) > 0


def judge(result, reference, truth):
    """Dice, the reference's lesions that are lost, the three maps' errors, and the epistemic variance that is found."""
    mask, expected = (np.asarray(mean[0, 0] > 0.5) for mean in (result.mean, reference["mean"]))
    pieces, count = ndimage.label(expected, np.ones((3, 3, 3)))
    lost = np.bincount(pieces.ravel())[np.setdiff1d(np.arange(1, count + 1), pieces[mask])]
    errors = [(result.maps()[name] - map_).square().mean().sqrt().item() for name, map_ in reference.items()]
    sizes = f", of up to {lost.max()} voxel(s)" if len(lost) else ""
    found = f"{result.epistemic.sum() / reference['epistemic'].sum():.0%}"
    if result.samples_spent is not None:
        unsampled = result.samples_spent == 0
        share, estimate = (
            float(map_[unsampled].sum() / reference["epistemic"].sum())
            for map_ in (reference["epistemic"], result.epistemic)
        )
        found += f"; unsampled {estimate:.2%} for {share:.2%}"
    return [f"{dice(mask, truth):.4f}", f"{len(lost)} of {count}{sizes}", *(f"{error:.3g}" for error in errors), found]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the data sets")
    parser.add_argument("--patient", default="patient26")
    parser.add_argument("--reference_samples", type=int, default=200)
    parser.add_argument("--slices", type=int, default=28, help="of the middle, on which the errors are taken")
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        whole, truth = lesions(options.data, "cpu", options.patient), true_mask(options.data, options.patient)
        seconds = times(whole, lesion_block(options.data, "cpu"))
    peer = min(value for name, value in seconds.items() if name in rivals.PEERS)
    rows = [[name, f"{value:.1f}", f"{peer / value:.1f}"] for name, value in seconds.items()]
    print_table([f"{count_windows(whole)} windows", "Seconds", "Fastest peer / this"], rows)

    middle = slice((truth.shape[2] - options.slices) // 2, (truth.shape[2] + options.slices) // 2)
    slab, truth = replace(whole, image=whole.image[..., middle]), truth[..., middle]
    reference = reference_maps(slab, options.reference_samples)
    rows = [["Reference", f"{dice(np.asarray(reference['mean'][0, 0] > 0.5), truth):.4f}", *[""] * 5]]
    samplers = {
        f"Independent, {USUAL}": slab.ours(USUAL, stratified=False),
        f"Stratified, {DEFAULT}": slab.ours(DEFAULT),
        **{f"Adaptive, {count}": slab.ours(count, tolerance=TOLERANCE) for count in (DEFAULT, USUAL)},
    }
    for name, inferer in samplers.items():
        rows.append([name, *judge(inferer.predict(slab.image, slab.network), reference, truth)])
    print_table(["Sampling", "Dice", "Lesions lost", *(f"RMSE, {name}" for name in reference), "Epistemic found"], rows)


if __name__ == "__main__":
    main()
