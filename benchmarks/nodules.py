"""Five ways to draw sixteen outlines of a lung nodule, against its four radiologists.

python benchmarks/nodules.py DATA/LIDC [--section calibration]

The stochastic head (Monteiro et al., arXiv:2006.06015) is trained from the first fold for 1,200 further steps, and that
fold also gives the dropout samples.
"""

import argparse
import copy
import math
from collections import defaultdict

import numpy as np
import torch
from measuring import print_table
from monai.bundle import ConfigParser
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import monai_uq
from monai_uq.metrics.raters import outlines_against_raters

BUNDLE, NUM_OUTLINES = "lung_nodule_uq", 16
RANK, NUM_DRAWS = 10, 20


class StochasticHead(nn.Module):
    """Logits from a Gaussian of low rank plus a diagonal (Monteiro et al., arXiv:2006.06015), on a copy of a U-Net."""

    def __init__(self, unet):
        super().__init__()
        self.unet, last = copy.deepcopy(unet), unet.out
        self.unet.out = nn.Conv2d(last.in_channels, 2 + RANK, 1)
        with torch.no_grad():
            self.unet.out.weight[0], self.unet.out.bias[0] = last.weight.diff(dim=0)[0], last.bias.diff()[0]
            self.unet.out.bias[1] = -3

    def forward(self, images, count):
        """(count, B, X, Y)."""
        output = self.unet(images)
        mean, log_deviation, factors = output[:, 0], output[:, 1], output[:, 2:]
        shared = torch.einsum("nbr,brxy->nbxy", torch.randn(count, len(images), RANK), factors)
        return mean + shared + log_deviation.exp() * torch.randn(count, *mean.shape)


def train_head(model, data, steps):
    """From the bundle's weights onwards, on its training cases and with its augmentation."""
    config = ConfigParser(ConfigParser.load_config_file(monai_uq.bundle_path(BUNDLE) / "configs" / "train.json"))
    config.update({"dataset_dir": data, "steps_per_epoch": steps, "cache_rate": 0.0})
    head = StochasticHead(model.network).train()
    optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in config.get_parsed_content("train#dataloader"):
        logits, truth = head(batch["image"].as_tensor(), NUM_DRAWS), batch["label"].as_tensor()[:, 1]
        losses = binary_cross_entropy_with_logits(logits, truth.expand_as(logits), reduction="none").sum(dim=(2, 3))
        optimizer.zero_grad()
        (math.log(NUM_DRAWS) - (-losses).logsumexp(dim=0)).mean().backward()
        optimizer.step()
        schedule.step()
    return head.eval()


@torch.no_grad()
def outlines_of(result, network, head, rng):
    """By method, each outline's flat indices."""
    image, probability = result.prediction.image.as_tensor()[None], result.map("prob").numpy()[1]
    masks = {
        "The one mask": [result.map("seg").numpy()] * NUM_OUTLINES,
        "Dropout samples": network(image.expand(NUM_OUTLINES, -1, -1, -1)).argmax(dim=1),
        "Independent pixels": rng.random((NUM_OUTLINES, *probability.shape)) < probability,
        "A stochastic head": head(image, NUM_OUTLINES) > 0,
    }
    outlines = {name: [{1: np.flatnonzero(mask)} for mask in own] for name, own in masks.items()}
    ours = [
        {mask.value: mask.voxels(probability.shape) for mask in drawn} for drawn in result.drawn_masks(NUM_OUTLINES)
    ]
    return outlines | {"`--num_outlines`": ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--section", default="test")
    parser.add_argument("--steps", type=int, default=1200, help="for which the stochastic head is trained")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, rng, scores = monai_uq.open_model(BUNDLE, device="cpu"), np.random.default_rng(0), defaultdict(list)
    one = model.first_fold()
    head, with_dropout = train_head(one, options.data, options.steps), copy.deepcopy(one.network).eval()
    for layer in with_dropout.modules():
        if isinstance(layer, nn.Dropout2d):
            layer.train()
    for case in model.cases_to_score(options.data, options.section).cases:
        result = monai_uq.assess(model, case)
        raters = [truth.voxels for truth in result.comparison.truths]
        for name, outlines in outlines_of(result, with_dropout, head, rng).items():
            scores[name].append(list(outlines_against_raters(outlines, raters).values()))
    means = {name: np.mean(own, axis=0) for name, own in scores.items()}
    rows = [[name, f"{energy:.3f}", f"{iou:.3f}", f"{held:.1%}"] for name, (energy, iou, held) in means.items()]
    print_table(["Outlines from", "Energy distance²", "Matched IoU", "Range holds a rater's area"], rows)


if __name__ == "__main__":
    main()
