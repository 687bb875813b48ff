"""Peak memory and time against samples, voxels and classes, with a network so small that the maps take it all."""

import argparse
import math

import rivals
from measuring import measure, print_table
from workloads import many_classes

import monai_uq

# The last is 10 times the second, and 20 times the first.
SMALL, MEDIUM, LARGE = (128, 256, 120), (256, 256, 120), (512, 512, 300)
RUNS = [
    (SMALL, 14, "loop", 20),
    *((SMALL, 14, "diagonal", num_samples) for num_samples in (5, 20, 100)),
    (MEDIUM, 14, "summary", 20),
    (LARGE, 14, "one pass", 1),
    (LARGE, 14, "summary", 20),
    (SMALL, 105, "one pass", 1),
    (SMALL, 105, "diagonal", 5),
    (SMALL, 105, "summary", 5),
]


def method_of(workload, name, num_samples):
    if name in ("one pass", "loop"):
        return next((rivals.loop if name == "loop" else rivals.plain)(workload, num_samples))
    return lambda image: workload.ours(num_samples, reduction=name)(image, workload.network)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides each side; at 1 it needs 16 GB")
    parser.add_argument("--device", default=monai_uq.default_device().type)
    options, rows = parser.parse_args(), []
    for sides, num_classes, name, num_samples in RUNS:
        shape = [side // options.shrink for side in sides]
        workload, voxels = many_classes(shape, num_classes, options.device), math.prod(shape)
        seconds, megabytes = measure(method_of(workload, name, num_samples), workload.image)
        memory = f"{megabytes / 1000:.2f}", f"{megabytes * 1e6 / (4 * voxels * num_classes):.1f}"
        time = f"{seconds:.3g}", f"{seconds * 1e9 / voxels / num_samples:.0f}"
        rows.append([" x ".join(map(str, shape)), num_classes, name, num_samples, *memory, *time])
    print_table(
        ["Volume", "Classes", "Method", "T", "GB", "In sets of logits", "Seconds", "ns a voxel and sample"], rows
    )


if __name__ == "__main__":
    main()
