"""The time that our sampler and its rivals need to reach the error of the usual loop's 20 samples."""

import argparse
import contextlib
import statistics
import sys
from dataclasses import replace

import numpy as np
import rivals
import torch
from measuring import measure, print_table
from monai.transforms import CenterSpatialCrop
from workloads import WORKLOADS

import monai_uq

USUAL, DEFAULT, CANDIDATES = 20, 10, (4, 6, 8, 10, 12, 14, 16, 18, 20)
MAPS = ("probability", "epistemic")


def relative_errors(workload, num_reference, num_seeds):
    """For each number of our samples, the root mean square errors of the two maps over those of the loop.

    They are taken on the middle of the image as one window, since the loop's blending of windows biases its variance.
    """
    image = CenterSpatialCrop(workload.error_size)(workload.image[0]).as_subclass(torch.Tensor)[None].contiguous()
    window = replace(workload, roi_size=workload.error_size)
    torch.manual_seed(0)
    reference = next(rivals.loop(window, num_reference))(image)

    def errors(predict):
        squares = [
            [float((map_ - truth).square().mean()) for map_, truth in zip(predict(seed), reference, strict=True)]
            for seed in range(num_seeds)
        ]
        return np.sqrt(np.mean(squares, axis=0))

    def ours(num_samples, seed):
        result = window.ours(num_samples, seed=seed).predict(image, window.network)
        return result.mean, result.epistemic

    loop = next(rivals.loop(window, USUAL))
    of_loop = errors(lambda _: loop(image))
    return {count: errors(lambda seed, count=count: ours(count, seed)) / of_loop for count in CANDIDATES}


def samples_needed(errors):
    """For the probability, and for both maps."""
    return [min((count for count in CANDIDATES if errors[count][:maps].max() <= 1), default=USUAL) for maps in (1, 2)]


def timed(function, image):
    # On a GPU every method gets half precision, which is how the bundles run.
    with torch.autocast("cuda", enabled=image.is_cuda):
        return measure(function, image)


def fastest(method, workload):
    """Of its variants. On a CPU, the best batch does not depend on the number of samples."""
    trials = list(method(workload, USUAL if workload.image.is_cuda else 2))
    seconds = [min(timed(trial, workload.image)[0] for _ in range(1 + workload.image.is_cuda)) for trial in trials]
    return list(method(workload, USUAL))[np.argmin(seconds)] if seconds else None


def compare(workload, counts, repeats):
    """The median seconds and megabytes of each peer by its name, and of ours by its number of samples."""
    runs = {name: run for name, method in rivals.PEERS.items() if (run := fastest(method, workload))}
    runs |= {count: lambda image, count=count: workload.ours(count)(image, workload.network) for count in counts}
    timed(runs[DEFAULT], workload.image[(..., *map(slice, workload.roi_size))])
    rounds = [{method: timed(run, workload.image) for method, run in runs.items()} for _ in range(repeats)]
    print(rounds, file=sys.stderr, flush=True)
    return {method: np.median([one[method] for one in rounds], axis=0) for method in runs}


def column(errors, needed, costs):
    cells = {name: "{:.3g} s, {:.0f} MB".format(*costs[name]) if name in costs else "" for name in rivals.PEERS}
    cells[f"Ours, {DEFAULT} samples"] = "{:.3g} s, {:.0f} MB".format(*costs[DEFAULT])
    for name, error in zip(MAPS, errors[DEFAULT], strict=True):
        cells[f"Its error over the loop's: {name}"] = f"{error:.2f}"
    peer = min(costs[name][0] for name in rivals.PEERS if name in costs)
    for name, count in zip(("probability", "both maps"), needed, strict=True):
        cells[f"Samples for equal error: {name}"] = count
        cells[f"Fastest peer / ours: {name}"] = round(peer / costs[count][0], 2)
        cells[f"The loop / ours: {name}"] = round(costs["loop"][0] / costs[count][0], 2)
    return cells


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder of the data sets; without it the images are noise")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--reference_samples", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default=monai_uq.default_device().type)
    options, columns = parser.parse_args(arguments), {}
    with contextlib.redirect_stdout(sys.stderr):
        for name in options.workloads:
            workload = WORKLOADS[name](options.data, options.device)
            errors = relative_errors(workload, options.reference_samples, options.seeds)
            print(name, errors, flush=True)
            needed = samples_needed(errors)
            columns[name] = column(errors, needed, compare(workload, {DEFAULT, *needed}, options.repeats))
    rows = [[row, *(cells[row] for cells in columns.values())] for row in next(iter(columns.values()))]
    means = [f"{statistics.geometric_mean(row[1:]):.2f}" if "/ ours" in row[0] else "" for row in rows]
    print_table(
        [options.device, *columns, "Geometric mean"], [[*row, mean] for row, mean in zip(rows, means, strict=True)]
    )


if __name__ == "__main__":
    main()
