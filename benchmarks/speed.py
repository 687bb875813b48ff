"""The time that our sampler and its rivals need to reach the error of the usual loop's 20 samples."""

import argparse
import contextlib
import json
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import adaptive
import numpy as np
import rivals
import torch
from measuring import measure, print_table
from monai.transforms import CenterSpatialCrop
from rivals import DEFAULT, USUAL
from workloads import UNTUNED, WORKLOADS

import monai_uq
from monai_uq.inferers.dropout import drops_elements

CANDIDATES = (4, 6, 8, 10, 12, 14, 16, 18, 20)
MAPS = ("probability", "epistemic")
AS_IT_COMES, AT_OUR_PRECISION = PRECISIONS = ("as it comes", "at our precision")
IN_FLOAT32 = "float32"


def relative_errors(workload, num_reference, num_seeds):
    """For each of CANDIDATES, the root mean square errors of our two maps over those of the loop.

    They are taken on the middle of the image as one window, since the loop's blending of windows biases its variance.
    """
    image = CenterSpatialCrop(workload.error_size)(workload.image[0]).as_subclass(torch.Tensor)[None].contiguous()
    window = replace(workload, roi_size=workload.error_size)
    # A dropped channel moves the whole map at once, so one seed tells less.
    num_seeds *= 1 if drops_elements(workload.network, with_added=False) else 4
    torch.manual_seed(0)
    reference = next(rivals.loop(window, num_reference))(image)

    def errors(predict):
        squares = [
            [float((map_ - truth).square().mean()) for map_, truth in zip(predict(seed), reference, strict=True)]
            for seed in range(num_seeds)
        ]
        return np.sqrt(np.mean(squares, axis=0))

    def ours(num_samples, seed):
        result = as_users_run_it(partial(window.ours(num_samples, seed=seed).predict, network=window.network))(image)
        return result.mean, result.epistemic

    loop = next(rivals.loop(window, USUAL))
    of_loop = errors(lambda _: loop(image))
    return [(errors(partial(ours, count)) / of_loop).tolist() for count in CANDIDATES]


def samples_needed(errors):
    """For the probability, and for both maps. If no candidate is enough, it is a number beyond them all."""
    return [
        min((count for count in CANDIDATES if max(errors[count][:maps]) <= 1), default=2 * USUAL) for maps in (1, 2)
    ]


def in_mixed_precision(run):
    """That is bfloat16 on a CPU and float16 on a GPU."""
    return lambda image: torch.autocast(image.device.type)(run)(image)


def as_users_run_it(ours):
    """On a GPU the bundles run ours in half precision. On a CPU it chooses by itself."""
    return lambda image: (in_mixed_precision(ours) if image.is_cuda else ours)(image)


def fastest(method, workload, precision):
    """Of its variants. On a CPU, the best batch does not depend on the number of samples."""

    def variants(num_samples):
        runs = method(workload, num_samples)
        return list(map(in_mixed_precision, runs) if precision == AT_OUR_PRECISION else runs)

    on_gpu = workload.image.is_cuda
    trials = variants(USUAL if on_gpu else 2)
    seconds = [min(measure(trial, workload.image)[0] for _ in range(1 + on_gpu)) for trial in trials]
    return variants(USUAL)[np.argmin(seconds)] if seconds else None


def compare(workload, counts, repeats):
    """The median seconds and megabytes of each peer by its name and precision, and of ours by its number of samples.

    After the first round, only the fastest peer of each precision goes on.
    """
    peers = {
        (name, precision): run
        for precision in PRECISIONS
        for name, method in rivals.PEERS.items()
        if (run := fastest(method, workload, precision))
    }
    ours = {count: as_users_run_it(partial(workload.ours(count), network=workload.network)) for count in counts}
    ours[IN_FLOAT32] = partial(workload.ours(DEFAULT, amp=False), network=workload.network)
    ours[DEFAULT](workload.image[(..., *map(slice, workload.roi_size))])
    costs = {method: [measure(run, workload.image)] for method, run in (peers | ours).items()}
    best = [min((peer for peer in peers if peer[1] == precision), key=costs.get) for precision in PRECISIONS]
    for method in [*best, *ours] * (repeats - 1):
        costs[method].append(measure((peers | ours)[method], workload.image))
    print(costs, flush=True)
    return {method: np.median(rounds, axis=0) for method, rounds in costs.items()}


def fastest_peer(costs, precision):
    """Its seconds."""
    return min(costs[name, precision][0] for name in rivals.PEERS if (name, precision) in costs)


def column(errors, needed, costs):
    def cost(method):
        return "{:.3g} s, {:.0f} MB".format(*costs[method]) if method in costs else "cannot"

    cells = {f"{name}, {USUAL} samples": cost((name, AS_IT_COMES)) for name in rivals.PEERS}
    cells |= {f"{name} {AT_OUR_PRECISION}": cost((name, AT_OUR_PRECISION)) for name in rivals.PEERS}
    cells[f"Ours by default, {DEFAULT} samples"], cells["Ours in float32"] = cost(DEFAULT), cost(IN_FLOAT32)
    for name, error in zip(MAPS, errors[DEFAULT], strict=True):
        cells[f"Default's error / loop's: {name}"] = error
    cells["Fastest peer / ours: by default"] = fastest_peer(costs, AS_IT_COMES) / costs[DEFAULT][0]
    for name, count in zip(("probability", "both maps"), needed, strict=True):
        cells[f"Samples for equal error: {name}"] = count if count in CANDIDATES else f"over {USUAL}; timed at {count}"
        cells[f"Fastest peer / ours: {name}"] = fastest_peer(costs, AS_IT_COMES) / costs[count][0]
        cells[f"The same {AT_OUR_PRECISION}: {name}"] = fastest_peer(costs, AT_OUR_PRECISION) / costs[count][0]
    return cells


def print_columns(device, columns):
    """The geometric mean leaves out the network that nothing was tuned to, which stands after it."""
    tuned = [name for name in columns if name != UNTUNED]
    means = {
        row: statistics.geometric_mean(columns[name][row] for name in tuned) if isinstance(cell, float) else ""
        for row, cell in (columns[tuned[0]].items() if tuned else ())
    }
    columns = {name: columns[name] for name in tuned} | {"Geometric mean": means} | columns
    rows = [[row, *(cells.get(row, "") for cells in columns.values())] for row in max(columns.values(), key=len)]
    print_table(
        [device, *columns], [[f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    )


def remembered(work, name, compute):
    """What ``compute`` gives, from a JSON file in the work folder if there is one."""
    if work is None:
        return compute()
    path = work / f"{name}.json"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder of the data sets; without it the images are noise")
    parser.add_argument(
        "--work", type=Path, help="keeps the errors, which take longest, for a run with the same options"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--reference_samples", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=8, help="four times as many for channel-wise dropout")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default=monai_uq.default_device().type)
    options, columns, whole_case = parser.parse_args(arguments), {}, None
    with contextlib.redirect_stdout(sys.stderr):
        for name in options.workloads:
            workload = WORKLOADS[name](options.data, options.device)
            compute = partial(relative_errors, workload, options.reference_samples, options.seeds)
            errors = dict(zip(CANDIDATES, remembered(options.work, name, compute), strict=True))
            needed = samples_needed(errors)
            costs = compare(workload, {DEFAULT, *needed}, options.repeats)
            columns[name] = column(errors, needed, costs)
            if name == "lesion_block" and options.data and options.device == "cpu":
                compute = partial(adaptive.accuracy, options.data)
                peers = {precision: fastest_peer(costs, precision) for precision in PRECISIONS}
                whole_case = adaptive.table(options.data, workload, peers, remembered(options.work, "case", compute))
    print_columns(options.device, columns)
    if whole_case:
        print_table(*whole_case)


if __name__ == "__main__":
    main()
