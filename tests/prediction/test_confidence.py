from itertools import combinations
from typing import get_args

import numpy as np
import pytest
import torch
from helpers import oblique_affine
from known_maps import blob_logits, item_of
from nibabel.affines import apply_affine
from scipy.ndimage import binary_erosion

from monai_uq import InputError, MeasureCased
from monai_uq.prediction.confidence import Score

TOUCHING = [(9, 10, 8), (16, 10, 8)]


def dice_of_pairs(masks):
    pairs = list(combinations(masks, 2))
    return sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)


@pytest.mark.parametrize("noise", [0.3, 1, 2])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_the_confidence_is_the_dice_between_whole_samples(activation, noise):
    logits = blob_logits(TOUCHING, noise=noise)
    masks = [logits.argmax(axis=1) == k if activation == "softmax" else logits[:, k] > 0 for k in (1, 2)]
    row = MeasureCased()(item_of(logits if activation == "softmax" else logits[:, 1:], activation))["row"]
    expected = [dice_of_pairs(it) for it in masks]
    assert [1 - row["confidence_1"], 1 - row["confidence_2"]] == pytest.approx(1 - np.array(expected), rel=0.06)
    assert row["confidence"] == pytest.approx((row["confidence_1"] + row["confidence_2"]) / 2)


def test_the_normalised_scores_and_the_volume_match_plain_sums():
    item = item_of(blob_logits(TOUCHING[:1]), affine=oblique_affine())
    row, p = MeasureCased([0, 7], score="entropy_per_boundary")(item)["row"], item["prob"][1].double().numpy()
    doubtful, mask = p[(p > 0.01) & (p < 0.99)], p > 0.5
    entropy = -(doubtful * np.log(doubtful) + (1 - doubtful) * np.log(1 - doubtful)).sum()
    assert row["variance_per_foreground"] == pytest.approx((doubtful * (1 - doubtful)).sum() / mask.sum(), rel=1e-4)
    assert row["confidence"] == pytest.approx(1 / (1 + entropy / (mask & ~binary_erosion(mask)).sum()), rel=1e-4)
    assert row["volume_ml_7"] == pytest.approx(mask.sum() * 0.9 * 1.4 * 2.2 / 1000)
    assert row["volume_ml_7_low"] < row["volume_ml_7"] < row["volume_ml_7_high"]
    assert row["calibrated"] is False


@pytest.mark.parametrize("score", get_args(Score))
def test_padding_changes_no_score_and_an_empty_prediction_has_none(score):
    logits = blob_logits(TOUCHING)
    padded = np.pad(logits, [(0, 0), (0, 0), (20, 3), (0, 9), (5, 5)], constant_values=-6)
    padded[:, 0] = 0
    measure = MeasureCased(score=score)
    assert measure(item_of(padded))["row"] == pytest.approx(measure(item_of(logits))["row"], rel=1e-5)
    logits[:, 2] -= 50
    half, rest = (MeasureCased(score=score, ignore_empty=it)(item_of(logits))["row"] for it in (False, True))
    assert (half["confidence_2"], half["confidence"]) == (0, rest["confidence"] / 2)
    logits[:, 1] -= 50
    assert MeasureCased(score=score, ignore_empty=True)(item_of(logits))["row"]["confidence"] == 0


def test_each_lesion_has_its_size_place_and_own_confidence():
    sure = blob_logits([(7, 8, 8)], noise=0.2)[:, 1:]
    unsure = blob_logits([(21, 12, 6)], noise=1.5, radius=3)[:, 1:]
    item = item_of(np.maximum(sure, unsure), "sigmoid", oblique_affine())
    first, second = MeasureCased(lesions=True)(item)["lesions"]
    for lesion, part, centre in ((first, np.s_[:14], (7, 8, 8)), (second, np.s_[14:], (21, 12, 6))):
        assert lesion["voxels"] == (item["prob"][0][part] > 0.5).sum()
        assert (lesion["i"], lesion["j"], lesion["k"]) == centre
        place = [lesion["r_mm"], lesion["a_mm"], lesion["s_mm"]]
        np.testing.assert_allclose(place, apply_affine(oblique_affine(), centre), atol=0.7)
    expected = [dice_of_pairs(it > 0) for it in (sure, unsure)]
    assert [first["confidence"], second["confidence"]] == pytest.approx(expected, abs=0.02)


def test_maps_on_two_grids_and_wrong_label_values_are_refused():
    item = item_of(blob_logits(TOUCHING))
    with pytest.raises(InputError, match="names 1 structure"):
        MeasureCased([0, 1])(item)
    with pytest.raises(InputError, match="on one grid"):
        MeasureCased()(item | {"disagreement": torch.zeros(1, 3, 3, 3)})
