from itertools import combinations
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
from helpers import load, oblique_affine, read_table, refusal, same_row
from known_maps import blob_logits, item_of, predict_samples, sampled_item
from nibabel.affines import apply_affine
from scipy.ndimage import binary_erosion
from scipy.special import expit

import monai_uq
from monai_uq.metrics.overlap import dice
from monai_uq.prediction.confidence import Score
from monai_uq.uncertainty import moments

TOUCHING = [(9, 10, 8), (16, 10, 8)]


@pytest.fixture
def row_of(tmp_path):
    """The row that a loop of one's own gets, which costs no tables."""

    def row_of(logits, activation="softmax", **options):
        return monai_uq.SaveUncertaintyd(None, tmp_path, maps=[], **options)(sampled_item(logits, activation))["row"]

    return row_of


def dice_of_pairs(masks):
    pairs = list(combinations(masks, 2))
    return sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)


@pytest.mark.parametrize("noise", [0.3, 1, 2])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_the_confidence_is_the_dice_between_whole_samples(activation, noise, row_of):
    logits = blob_logits(TOUCHING, noise=noise)
    masks = [logits.argmax(axis=1) == k if activation == "softmax" else logits[:, k] > 0 for k in (1, 2)]
    row = row_of(logits if activation == "softmax" else logits[:, 1:], activation)
    expected = [dice_of_pairs(it) for it in masks]
    assert [1 - row["confidence_1"], 1 - row["confidence_2"]] == pytest.approx(1 - np.array(expected), rel=1e-4)
    assert row["confidence"] == pytest.approx((row["confidence_1"] + row["confidence_2"]) / 2)


def test_the_normalised_scores_and_the_volume_match_plain_sums(tmp_path):
    logits, options = blob_logits(TOUCHING[:1]), {"labels": ["7=organ"], "score": "entropy_per_boundary"}
    (row,) = predict_samples(logits, tmp_path, affine=oblique_affine(), **options).rows
    p = expit(logits[:, 1]).mean(axis=0)
    doubtful, mask = p[(p > 0.01) & (p < 0.99)], p > 0.5
    entropy = -(doubtful * np.log(doubtful) + (1 - doubtful) * np.log(1 - doubtful)).sum()
    assert row["variance_per_foreground"] == pytest.approx((doubtful * (1 - doubtful)).sum() / mask.sum(), rel=1e-4)
    assert row["confidence"] == pytest.approx(1 / (1 + entropy / (mask & ~binary_erosion(mask)).sum()), rel=1e-4)
    assert row["volume_ml_7"] == pytest.approx(mask.sum() * 0.9 * 1.4 * 2.2 / 1000)
    assert row["calibrated"] is False


def test_padding_changes_no_score(row_of):
    logits = blob_logits(TOUCHING)
    padded = np.pad(logits, [(0, 0), (0, 0), (20, 3), (0, 9), (5, 5)], constant_values=-6)
    padded[:, 0] = 0
    row = row_of(logits)
    assert set(get_args(Score)) <= set(row)
    assert row_of(padded) == same_row(row, rel=1e-5)


def test_to_agree_on_nothing_is_to_agree_unless_the_structure_is_always_present(row_of):
    logits = blob_logits(TOUCHING)
    logits[:, 2] -= 50
    rest = row_of(logits, always_present=())
    assert (rest["confidence_2"], rest["confidence"]) == (1, rest["confidence_1"])
    for missed in row_of(logits, always_present=[2]), row_of(logits):
        assert missed["confidence"] == rest["confidence"] / 2
    logits[:, 1] -= 50
    assert row_of(logits, always_present=())["confidence"] == row_of(logits[:, :2])["confidence"] == 1


@pytest.mark.parametrize("score", get_args(Score))
def test_that_holds_for_every_score(score, tmp_path):
    logits = blob_logits([*TOUCHING, TOUCHING[0]], num_samples=3)
    logits[:, 2:] -= 50
    (row,) = predict_samples(logits, tmp_path, score=score, always_present=[2]).rows
    assert 0 < row["confidence_1"] < 1
    assert (row["confidence_2"], row["confidence_3"], row["confidence"]) == (0, 1, row["confidence_1"] / 2)


@pytest.mark.parametrize("marking", [1, 3, 5])
def test_an_empty_label_has_the_mean_dice_of_its_pairs_of_samples(marking, row_of):
    logits = np.full((12, 1, 8, 8, 8), -9.0)
    logits[:marking, 0, 2:5, 2:5, 2:5] = 9
    pairs = [dice(a, b) for a, b in combinations(logits > 0, 2)]
    assert row_of(logits, "sigmoid")["confidence"] == pytest.approx(np.mean(pairs), abs=1e-5)


@pytest.mark.parametrize(
    ("num_classes", "num_samples", "seed"), [(2, 20, 0), (3, 20, 1), (3, 2, 2), (5, 7, 3), (14, 9, 4)]
)
def test_pairwise_dice_is_exact_for_any_samples_and_permuting_the_classes_permutes_it(
    num_classes, num_samples, seed, row_of
):
    rng = np.random.default_rng(seed)
    logits = 4 * rng.normal(size=(num_samples, num_classes, 12, 10, 8))
    row = row_of(logits)
    order = [0, *(1 + rng.permutation(num_classes - 1))]
    permuted = row_of(logits[:, order])
    for place, k in enumerate(order[1:], start=1):
        assert row[f"confidence_{k}"] == pytest.approx(dice_of_pairs(logits.argmax(axis=1) == k), abs=1e-5)
        for column in ("confidence_{}", "volume_ml_{}"):
            assert permuted[column.format(place)] == pytest.approx(row[column.format(k)], abs=1e-5)


def test_classes_that_share_their_tallies_keep_their_pairwise_dice(monkeypatch, row_of):
    logits = blob_logits([(4 + 6 * (k % 4), 4 + 6 * (k // 4), 8) for k in range(12)], radius=3)
    exact = row_of(logits)
    monkeypatch.setattr(moments, "_MAX_EXACT_VOTES", 0)
    assert len(item_of(logits)["sampled"].votes) == 7
    assert row_of(logits) == same_row(exact, abs=1e-3)


def test_each_lesion_has_its_size_place_and_own_confidence(tmp_path):
    sure = blob_logits([(7, 8, 8)], noise=0.2)[:, 1:]
    unsure = blob_logits([(21, 12, 6)], noise=1.5, radius=3)[:, 1:]
    predict_samples(np.maximum(sure, unsure), tmp_path, "sigmoid", oblique_affine(), lesions=True)
    lesions, label = read_table(tmp_path / "out" / "lesions.csv"), load(tmp_path / "out" / "a" / "a_seg.nii.gz")
    for lesion, part, centre in zip(lesions, (np.s_[:14], np.s_[14:]), ((7, 8, 8), (21, 12, 6)), strict=True):
        assert int(lesion["voxels"]) == label[part].sum()
        assert tuple(int(lesion[axis]) for axis in "ijk") == centre
        place = [float(lesion[f"{axis}_mm"]) for axis in "ras"]
        np.testing.assert_allclose(place, apply_affine(oblique_affine(), centre), atol=0.7)
    expected = [dice_of_pairs(it > 0) for it in (sure, unsure)]
    assert [float(lesion["confidence"]) for lesion in lesions] == pytest.approx(expected, abs=1e-4)


def test_a_metric_of_items_without_their_samples_is_refused():
    metric, item = monai_uq.UncertaintyMetric(monai_uq.BrierScoreMetric()), item_of(blob_logits(TOUCHING))
    engine = SimpleNamespace(state=SimpleNamespace(output=[{"prob": item["prob"]}]))
    assert "UnpackUncertaintyd first" in refusal(metric.iteration_completed, engine)
