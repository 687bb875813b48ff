"""Epistemic variance through sliding windows, relative to sampling each whole hippocampus volume at once."""

import argparse
from collections import Counter, defaultdict

import torch
from monai.bundle import ConfigWorkflow
from monai.inferers import SlidingWindowInferer

import monai_uq


class Replay(torch.nn.Module):
    """Draw the n-th sample of each window once, so that all methods and overlaps compare the same samples."""

    def __init__(self, network):
        super().__init__()
        self.network, self.samples, self.calls = network, {}, Counter()

    def forward(self, window):
        content = hash(window.numpy().tobytes())
        self.calls[content] += 1
        if (key := (content, self.calls[content])) not in self.samples:
            self.samples[key] = self.network(window)
        return self.samples[key]


def summed_epistemic(image, network, roi_size, num_samples, seed):
    sums, replay = {}, Replay(network)
    whole = monai_uq.MCDropoutInferer(num_samples, seed=4 * seed).predict(image, network)
    for index, overlap in enumerate((0, 0.25, 0.5), start=1):
        windows = SlidingWindowInferer(roi_size, overlap=overlap, mode="gaussian")
        replay.calls.clear()
        inside = monai_uq.MCDropoutInferer(num_samples, windows, seed=4 * seed + index).predict(image, replay)
        replay.calls.clear()
        loop = torch.stack([windows(image, replay).softmax(dim=1) for _ in range(num_samples)])
        sums[overlap] = torch.stack([inside.epistemic.sum(), loop.var(dim=0, correction=0).sum()])
    return whole.epistemic.sum(), sums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir")
    parser.add_argument("--roi_size", type=int, nargs=3, default=[32, 48, 32])
    parser.add_argument("--num_samples", type=int, default=10)
    parser.add_argument("--section", default="test")
    options = parser.parse_args()
    configs = [str(monai_uq.bundle_path("hippocampus_uq") / "configs" / f"{n}.json") for n in ("inference", "evaluate")]
    overrides = {"dataset_dir": options.dataset_dir, "section": options.section, "device": "cpu"}
    workflow = ConfigWorkflow(configs, workflow_type="infer", **overrides)
    workflow.initialize()
    network, reference, totals = workflow.evaluator.network, 0, defaultdict(int)
    for seed, case in enumerate(workflow.dataset):
        whole, sums = summed_epistemic(
            case["image"].as_tensor()[None], network, options.roi_size, options.num_samples, seed
        )
        reference += whole
        for overlap, pair in sums.items():
            totals[overlap] += pair
    print("| Overlap | MCDropoutInferer | The usual loop |\n|---|---|---|")
    for overlap, (inside, loop) in totals.items():
        print(f"| {overlap} | {inside / reference:.2f} | {loop / reference:.2f} |")


if __name__ == "__main__":
    main()
