"""Epistemic variance through sliding windows, relative to sampling each whole hippocampus volume at once."""

import argparse
import random
from collections import defaultdict
from itertools import cycle

import torch
from monai.bundle import ConfigWorkflow
from monai.inferers import SlidingWindowInferer

import monai_uq


class Replay(torch.nn.Module):
    """Give every window, and the whole volume, the same set of channel masks, each in an order of its own.

    Within one pass the windows' masks are then independent, as usual, but the noise of drawing few samples
    cancels in the comparison.
    """

    def __init__(self, network, seeds):
        super().__init__()
        self.network, self.seeds, self.samples = network, seeds, {}
        self.shuffle = random.Random(seeds[0]).sample
        # The inferer refuses a network in which no dropout runs, as in a replay.
        self.mark = torch.nn.Dropout()

    def forward(self, window):
        self.mark(torch.ones(1))
        if (content := window.numpy().tobytes()) not in self.samples:
            self.samples[content] = cycle([self.draw(window, it) for it in self.shuffle(self.seeds, len(self.seeds))])
        # A copy, since sliding windows weight their outputs in place.
        return next(self.samples[content]).clone()

    def draw(self, window, seed):
        torch.manual_seed(seed)
        return self.network(window)


def summed_epistemic(image, network, roi_size, num_samples, case):
    sums, replay = {}, Replay(network, range(case * num_samples, (case + 1) * num_samples))
    whole = monai_uq.MCDropoutInferer(num_samples, sample_batch_size=1, stratified=False).predict(image, replay)
    for overlap in (0, 0.25, 0.5):
        windows = SlidingWindowInferer(roi_size, overlap=overlap, mode="gaussian")
        inside = monai_uq.MCDropoutInferer(num_samples, windows, sample_batch_size=1, stratified=False).predict(
            image, replay
        )
        loop = torch.stack([windows(image, replay).softmax(dim=1) for _ in range(num_samples)])
        sums[overlap] = torch.stack([inside.epistemic.sum(), loop.var(dim=0, correction=0).sum()])
    return whole.epistemic.sum(), sums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir")
    parser.add_argument("--roi_size", type=int, nargs=3, default=[-1, 40, -1], help="-1 is the whole side")
    parser.add_argument("--num_samples", type=int, default=10)
    parser.add_argument("--section", default="test")
    options = parser.parse_args()
    configs = [str(monai_uq.bundle_path("hippocampus_uq") / "configs" / f"{n}.json") for n in ("inference", "evaluate")]
    overrides = {"dataset_dir": options.dataset_dir, "section": options.section, "device": "cpu"}
    workflow = ConfigWorkflow(configs, workflow_type="infer", **overrides)
    workflow.initialize()
    network, reference, totals = workflow.evaluator.task.model.first_fold().network, 0, defaultdict(int)
    for index, case in enumerate(workflow.dataset):
        whole, sums = summed_epistemic(
            case["image"].as_tensor()[None], network, options.roi_size, options.num_samples, index
        )
        reference += whole
        for overlap, pair in sums.items():
            totals[overlap] += pair
    print("| Overlap | MCDropoutInferer | The usual loop |\n|---|---|---|")
    for overlap, (inside, loop) in totals.items():
        print(f"| {overlap} | {inside / reference:.2f} | {loop / reference:.2f} |")


if __name__ == "__main__":
    main()
