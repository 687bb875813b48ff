"""Time and peak memory of our sampler and its rivals, at equal samples and windows. Runs are interleaved."""

import argparse
import contextlib
import statistics
import sys

import numpy as np
import rivals
import torch
from measuring import measure, print_table
from workloads import WORKLOADS

import monai_uq

TOLERANCE = 0.08


def timed(function, image):
    # On a GPU every method gets half precision, which is how the bundles run.
    with torch.autocast("cuda", enabled=image.is_cuda):
        seconds, megabytes = measure(function, image)
    return seconds * getattr(function, "share", 1), megabytes


def fastest(method, workload, num_samples):
    """Of its variants, tried on a corner of the image. A loop's best batch does not depend on its length."""
    corner = workload.image[(..., *(slice(3 * size) for size in workload.roi_size))]
    trials, repeats = (method(workload, 2), 2) if method is rivals.loop else (method(workload, num_samples), 1)
    repeats = 3 if method in (rivals.plain, rivals.deterministic) else repeats
    seconds = [min(timed(trial, corner)[0] for _ in range(repeats)) for trial in trials]
    return list(method(workload, num_samples))[np.argmin(seconds)] if seconds else None


def compare(name, workload, peers, num_samples, repeats):
    """The median seconds and megabytes of each method."""

    def ours(**options):
        return lambda image: workload.ours(num_samples, **options)(image, workload.network)

    methods = {"one pass": rivals.plain, "fastest pass": rivals.deterministic} | {it: rivals.PEERS[it] for it in peers}
    runs = {method: fastest(variants, workload, num_samples) for method, variants in methods.items()}
    runs |= {"exact": ours(), "adaptive": ours(tolerance=TOLERANCE) if name == "lesions" else None}
    timed(runs["exact"], workload.image[(..., *map(slice, workload.roi_size))])
    rounds = [{method: timed(run, workload.image) for method, run in runs.items() if run} for _ in range(repeats)]
    print(name, rounds, file=sys.stderr, flush=True)
    return {method: np.median([it[method] for it in rounds], axis=0) for method in rounds[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder of the data sets; without it the images are noise")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=[it for it in WORKLOADS if it != "lesions"]
    )
    parser.add_argument("--peers", nargs="+", choices=rivals.PEERS, default=list(rivals.PEERS))
    parser.add_argument("--num_samples", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default=monai_uq.default_device().type)
    options, results = parser.parse_args(), {}
    with contextlib.redirect_stdout(sys.stderr):
        for name in options.workloads:
            workload = WORKLOADS[name](options.data, options.device)
            results[name] = compare(name, workload, options.peers, options.num_samples, options.repeats)
    methods = ["one pass", "fastest pass", *options.peers, "exact", "adaptive"]
    rows = [
        [method, *("{:.3g} s, {:.0f} MB".format(*it[method]) if method in it else "" for it in results.values())]
        for method in methods
    ]
    peers = [min(it[peer][0] for peer in rivals.PEERS if peer in it) for it in results.values()]
    gains = {
        method: [
            peer / it[method][0] if method in it else None for peer, it in zip(peers, results.values(), strict=True)
        ]
        for method in ("exact", "adaptive")
    }
    rows += [[f"fastest peer / {method}", *(f"{it:.2f}" if it else "" for it in row)] for method, row in gains.items()]
    floors = (it["exact"][0] / it["fastest pass"][0] / options.num_samples for it in results.values())
    print_table([options.device, *results], [*rows, ["exact / T fastest passes", *(f"{it:.2f}" for it in floors)]])
    print(f"Exact sampling is {statistics.geometric_mean(gains['exact']):.2f} times as fast as the fastest peer.")


if __name__ == "__main__":
    main()
