import math

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import label

from monai_uq.metrics.lesion_matching import match_lesions
from monai_uq.prediction.voxel_sets import split_into_pieces


def match_of(predicted, true):
    return match_lesions(*(split_into_pieces(np.flatnonzero(mask), mask.shape) for mask in (predicted, true)))


def components(mask):
    numbers = label(mask, connectivity=mask.ndim)
    return [numbers == number for number in range(1, numbers.max() + 1)]


def plain_scores(predicted, true):
    """ISLES 2022: a true component that the prediction overlaps is a TP, and a predicted one without overlap an FP."""
    pieces, lesions = components(predicted), components(true)
    tp = sum((lesion & predicted).any() for lesion in lesions)
    fp, fn = sum(not (piece & true).any() for piece in pieces), len(lesions) - tp
    summed_dice = 0
    for lesion in lesions:
        its_pieces = sum((piece for piece in pieces if (piece & lesion).any()), np.zeros_like(lesion))
        summed_dice += 2 * (its_pieces & lesion).sum() / (its_pieces.sum() + lesion.sum())
    return {
        "precision": 1 - fp / len(pieces) if pieces else math.nan,
        "recall": tp / len(lesions) if lesions else math.nan,
        "f1": tp / (tp + (fp + fn) / 2) if tp + fp + fn else 1,
        "dice": summed_dice / (len(lesions) + fp) if tp + fp + fn else 1,
    }


@pytest.mark.parametrize("shape", [(30, 26), (12, 11, 10)])
def test_the_scores_are_those_of_the_isles_definition(shape):
    rng, splits, merges = np.random.default_rng(0), 0, 0
    for _ in range(40):
        fields = ndimage.gaussian_filter(rng.normal(size=(2, *shape)), (0, *[0.8] * len(shape)))
        predicted, true = (field > np.quantile(field, rng.choice([0.8, 0.9, 0.97, 1])) for field in fields)
        match = match_of(predicted, true)
        assert match.counts().scores == pytest.approx(plain_scores(predicted, true), nan_ok=True)
        splits, merges = splits + sum(match.pieces_per_lesion > 1), merges + sum(match.lesions_per_piece > 1)
    assert splits
    assert merges


def test_a_split_lesion_counts_once_and_a_merging_piece_detects_each_lesion():
    whole, halves = (np.array([[letter == "#" for letter in row]]) for row in ("#####...", "##.##..#"))
    split, merged = match_of(halves, whole), match_of(whole, halves)
    assert split.counts().scores == pytest.approx({"precision": 2 / 3, "recall": 1, "f1": 2 / 3, "dice": 8 / 9 / 2})
    assert merged.counts().scores == pytest.approx({"precision": 1, "recall": 2 / 3, "f1": 0.8, "dice": 8 / 7 / 3})
    assert list(split.among(np.array([False, True, True])).dices) == [4 / 7]
