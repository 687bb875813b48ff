"""The price of adaptive sampling on a lesion case, against many samples and beside exact sampling's own noise."""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
from measuring import print_table
from monai.transforms import ResampleToMatch
from scipy import ndimage
from workloads import lesion_bundle, lesions

from monai_uq import MCDropoutInferer
from monai_uq.metrics.overlap import dice
from monai_uq.uncertainty.moments import decompose


def reference_maps(workload, num_samples, cache):
    """Windows that are equal, as in the air around the brain, are sampled once."""
    if cache and cache.exists():
        return torch.load(cache, weights_only=True)
    known = {}

    def moments(window):
        if (key := window.numpy().tobytes()) not in known:
            seed = 1000 + len(known)
            inferer = MCDropoutInferer(num_samples, None, "sigmoid", seed, from_logits=True, sample_batch_size=20)
            result = inferer.predict(window, workload.network)
            known[key] = torch.cat([result.mean, result.epistemic], dim=1)
        return known[key].clone()

    maps = decompose(workload.activation, *workload.windows(1)(workload.image, moments).chunk(2, dim=1)).maps()
    if cache:
        cache.parent.mkdir(parents=True, exist_ok=True)
        torch.save(maps, cache)
    return maps


def true_mask(data, patient):
    """On the network's grid."""
    part = lesion_bundle(data, patient, device="cpu")
    item = part("preprocessing")(part("cases")[0] | {"label": f"{data}/ms_lesions/{patient}/lesions.nii.gz"})
    return np.asarray(ResampleToMatch(mode="nearest")(item["label"], item["image"])[0]) > 0


def judge(result, reference, truth):
    """Dice, the reference's lesions that are lost, the errors of the three maps, and the samples spent."""
    mask, expected = (np.asarray(it[0, 0] > 0.5) for it in (result.mean, reference["mean"]))
    pieces, count = ndimage.label(expected, np.ones((3, 3, 3)))
    lost = np.bincount(pieces.ravel())[np.setdiff1d(np.arange(1, count + 1), pieces[mask])]
    errors = [(result.maps()[name] - map_).square().mean().sqrt().item() for name, map_ in reference.items()]
    spent = "all" if result.samples_spent is None else f"{result.samples_spent.mean():.1f}"
    sizes = f", of up to {lost.max()} voxel(s)" if len(lost) else ""
    return [f"{dice(mask, truth):.4f}", f"{len(lost)} of {count}{sizes}", *(f"{it:.3g}" for it in errors), spent]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the data sets")
    parser.add_argument("--patient", default="patient26")
    parser.add_argument("--num_samples", type=int, default=20)
    parser.add_argument("--reference_samples", type=int, default=200)
    parser.add_argument("--tolerance", type=float, default=0.08)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a file that keeps the reference")
    parser.add_argument("--half", action="store_true", help="only one hemisphere, in half the time")
    options = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        workload, truth = lesions(options.data, "cpu", options.patient), true_mask(options.data, options.patient)
    if options.half:
        middle = len(truth) // 2
        workload.image, truth = workload.image[:, :, :middle], truth[:middle]
    reference = reference_maps(workload, options.reference_samples, options.cache)
    rows = [
        [f"T = {options.reference_samples}", f"{dice(np.asarray(reference['mean'][0, 0] > 0.5), truth):.4f}", *[""] * 5]
    ]
    for name, tolerance in (("exact", None), ("adaptive", options.tolerance)):
        for seed in range(options.seeds):
            inferer = workload.ours(options.num_samples, seed=seed, tolerance=tolerance)
            rows.append(
                [f"{name}, seed {seed}", *judge(inferer.predict(workload.image, workload.network), reference, truth)]
            )
    print_table(["Sampling", "Dice", "Lesions lost", *(f"RMSE, {name}" for name in reference), "Samples a voxel"], rows)


if __name__ == "__main__":
    main()
