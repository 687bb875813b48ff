from dataclasses import astuple

import numpy as np
import pytest
import torch
from known_maps import blob_logits, item_of

from monai_uq.calibration.ejection import Cavity, ejection_fractions
from monai_uq.calibration.probabilities import fit_temperature, loss_by_temperature
from monai_uq.prediction.from_samples import SampledPrediction


@pytest.mark.parametrize(("activation", "temperature"), [("softmax", 1.7), ("sigmoid", 0.6)])
def test_the_temperature_that_made_the_labels_is_found(activation, temperature):
    torch.manual_seed(0)
    logits = 2.5 * torch.randn(3 if activation == "softmax" else 1, 200_000)
    if activation == "softmax":
        probabilities, labels = logits.softmax(dim=0), torch.multinomial((logits / temperature).softmax(dim=0).T, 1).T
    else:
        probabilities, labels = logits.sigmoid(), torch.bernoulli((logits / temperature).sigmoid())
    losses = loss_by_temperature(probabilities, labels, activation)
    assert fit_temperature([losses]) == pytest.approx(temperature, rel=0.03)


def test_a_temperature_keeps_the_labels_the_sums_and_the_shares():
    item = item_of(blob_logits([(9, 10, 8), (16, 10, 8)]), entropy=True)
    tempered = SampledPrediction(item["image"], item["sampled"]).tempered(2.0, None)
    scaled = {name: tempered.map(name) for name in ("prob", "aleatoric", "epistemic", "predictive_entropy")}
    p = (item["prob"].log() / 2).softmax(dim=0)
    torch.testing.assert_close(scaled["prob"], p)
    near = item["prob"].amax(dim=0) < 0.999
    total, before = ((it["aleatoric"] + it["epistemic"])[0, near] for it in (scaled, item))
    torch.testing.assert_close(total, (p * (1 - p)).sum(dim=0)[near], rtol=1e-3, atol=0)
    torch.testing.assert_close(scaled["epistemic"][0, near] / total, item["epistemic"][0, near] / before)
    torch.testing.assert_close(scaled["predictive_entropy"][0], -(p * p.log()).sum(dim=0))


def test_the_ejection_fraction_and_its_spread_match_a_simulation():
    stacks = [("a", 60, 3, 50), ("a", 150, 5, 160), ("one", 90, 1, 90), ("lost", 0, 0, 9), ("lost", 80, 2, 80)]
    stacks += [("void", 60, 3, 50), ("void", 150, 5, 160)]
    found = ejection_fractions([None, *(Cavity(*stack) for stack in stacks)], failed={"void"})
    fractions = {patient: astuple(fraction) for patient, fraction in found.items()}
    systole, diastole = np.random.default_rng(0).normal([60, 150], [3, 5], (100_000, 2)).T
    assert fractions == {"a": pytest.approx([60, np.std(100 * systole / diastole), 68.75], rel=0.01)}
