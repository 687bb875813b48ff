from itertools import combinations
from typing import get_args

import numpy as np
import pytest
from helpers import oblique_affine, same_row
from known_maps import blob_logits, item_of
from nibabel.affines import apply_affine
from scipy.ndimage import binary_erosion

from monai_uq import InputError, MeasureCased
from monai_uq.metrics.overlap import dice
from monai_uq.prediction.confidence import Score
from monai_uq.uncertainty import moments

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
    assert [1 - row["confidence_1"], 1 - row["confidence_2"]] == pytest.approx(1 - np.array(expected), rel=1e-4)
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
def test_padding_changes_no_score_and_to_agree_on_nothing_is_to_agree(score):
    logits = blob_logits(TOUCHING)
    padded = np.pad(logits, [(0, 0), (0, 0), (20, 3), (0, 9), (5, 5)], constant_values=-6)
    padded[:, 0] = 0
    measure = MeasureCased(score=score)
    assert measure(item_of(padded))["row"] == same_row(measure(item_of(logits))["row"], rel=1e-5)
    logits[:, 2] -= 50
    half, rest = (
        MeasureCased(score=score, ignore_empty=it, always_present=())(item_of(logits))["row"] for it in (False, True)
    )
    assert (half["confidence_2"], half["confidence"]) == (1, (1 + rest["confidence"]) / 2)
    for missed in MeasureCased(score=score, always_present=[2]), MeasureCased(score=score):
        assert missed(item_of(logits))["row"]["confidence"] == rest["confidence"] / 2
    logits[:, 1] -= 50
    assert MeasureCased(score=score, always_present=())(item_of(logits))["row"]["confidence"] == 1
    assert MeasureCased(score=score)(item_of(logits[:, :2]))["row"]["confidence"] == 1


@pytest.mark.parametrize("marking", [1, 3, 5])
def test_an_empty_label_has_the_mean_dice_of_its_pairs_of_samples(marking):
    logits = np.full((12, 1, 8, 8, 8), -9.0)
    logits[:marking, 0, 2:5, 2:5, 2:5] = 9
    pairs = [dice(a, b) for a, b in combinations(logits > 0, 2)]
    assert MeasureCased()(item_of(logits, "sigmoid"))["row"]["confidence"] == pytest.approx(np.mean(pairs), abs=1e-5)


@pytest.mark.parametrize(
    ("num_classes", "num_samples", "seed"), [(2, 20, 0), (3, 20, 1), (3, 2, 2), (5, 7, 3), (14, 9, 4)]
)
def test_pairwise_dice_is_exact_for_any_samples_and_permuting_the_classes_permutes_it(num_classes, num_samples, seed):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(num_samples, num_classes, 12, 10, 8))
    row = MeasureCased()(item_of(logits))["row"]
    order = [0, *(1 + rng.permutation(num_classes - 1))]
    permuted = MeasureCased()(item_of(logits[:, order]))["row"]
    for place, k in enumerate(order[1:], start=1):
        assert row[f"confidence_{k}"] == pytest.approx(dice_of_pairs(logits.argmax(axis=1) == k), abs=1e-5)
        for column in ("confidence_{}", "volume_ml_{}", "volume_ml_{}_high"):
            assert permuted[column.format(place)] == pytest.approx(row[column.format(k)], abs=1e-5)


def test_classes_that_share_their_tallies_keep_their_pairwise_dice(monkeypatch):
    logits = blob_logits([(4 + 6 * (k % 4), 4 + 6 * (k // 4), 8) for k in range(12)], radius=3)
    exact = MeasureCased()(item_of(logits))["row"]
    monkeypatch.setattr(moments, "_MAX_EXACT_VOTES", 0)
    item = item_of(logits)
    assert len(item["sampled"].votes) == 7
    assert MeasureCased()(item)["row"] == same_row(exact, abs=1e-3)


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
    assert [first["confidence"], second["confidence"]] == pytest.approx(expected, abs=1e-4)


def test_missing_samples_and_wrong_label_values_are_refused():
    item = item_of(blob_logits(TOUCHING))
    with pytest.raises(InputError, match="names 1 structure"):
        MeasureCased([0, 1])(item)
    with pytest.raises(InputError, match="UnpackUncertaintyd first"):
        MeasureCased()({"prob": item["prob"]})
