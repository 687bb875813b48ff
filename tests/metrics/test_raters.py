"""Outlines against raters, beside plain loops over masks."""

import itertools

import numpy as np
import pytest

from monai_uq.metrics.raters import outlines_against_raters


def distance(first, second):
    masks = [(first == value, second == value) for value in (1, 2)]
    ious = [(a & b).sum() / (a | b).sum() for a, b in masks if (a | b).any()]
    return 1 - np.mean(ious) if ious else 0


def mean_distance(some, others):
    return np.mean([distance(*pair) for pair in itertools.product(some, others)])


def scores_of(*sets):
    as_indices = ([{value: np.flatnonzero(label == value) for value in (1, 2)} for label in labels] for labels in sets)
    return outlines_against_raters(*as_indices)


@pytest.mark.parametrize("seed", range(8))
def test_energy_distance_and_matched_iou(seed):
    rng = np.random.default_rng(seed)
    # Some are empty, and some lack a structure.
    outlines, raters = ([rng.integers(0, rng.integers(1, 4), (4, 5)) for _ in range(count)] for count in (3, 2))
    scores = scores_of(outlines, raters)
    within = mean_distance(outlines, outlines) + mean_distance(raters, raters)
    assert scores["energy_distance"] == pytest.approx(2 * mean_distance(outlines, raters) - within)
    table = np.array([[distance(outline, rater) for rater in raters * 3] for outline in outlines * 2])
    best = min(table[range(6), order].mean() for order in itertools.permutations(range(6)))
    assert scores["matched_iou"] == pytest.approx(1 - best)


def test_the_raters_themselves_are_perfect_and_so_is_nothing_for_nothing():
    raters = [np.array([1, 1, 2]), np.array([0, 1, 0]), np.zeros(3)]
    perfect = {"energy_distance": 0, "matched_iou": 1, "outline_range_coverage": 1}
    assert scores_of(raters * 2, raters) == pytest.approx(perfect)
    assert scores_of(raters[2:], raters[2:] * 2) == pytest.approx(perfect)


def test_the_range_counts_each_rater():
    sized = [np.arange(9) < size for size in range(9)]
    assert scores_of(sized[2:6], [sized[1], sized[2], sized[5], sized[8]])["outline_range_coverage"] == 0.5
