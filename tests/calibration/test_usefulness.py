"""Intervals and the expected Dice beside their simplest rivals, in simulations whose truth is known."""

import numpy as np
import pytest

from monai_uq.calibration.dice import choose_estimator
from monai_uq.calibration.fit import CASE, Estimate, Example
from monai_uq.calibration.intervals import OF_SIZES, fit_rule
from monai_uq.prediction.evidence import Evidence
from monai_uq.uncertainty.conformal import Guarantee


def sizes(kind, count, rng):
    """The rows of values, spreads and truths."""
    truths, spreads, noise = rng.lognormal(3, 0.4, count), rng.lognormal(0, 0.7, count), rng.normal(size=count)
    values = {
        "plain": truths + 0.5 * spreads * noise,
        "useless spread": truths * (1 + 0.05 * noise),
        "too large": 1.2 * truths * (1 + 0.05 * noise),
        "skewed": truths - rng.exponential(1, count),
    }[kind]
    return np.array([values.clip(min=0.1), spreads, truths])


def tried(kind, count, repeats, powers=OF_SIZES):
    """Each calibration's coverage and mean width."""
    rng, figures = np.random.default_rng(0), []
    new = sizes(kind, 4000, rng)
    for _ in range(repeats):
        low, high = fit_rule(sizes(kind, count, rng), range(count), Guarantee(), powers).ends(new)
        figures.append((np.mean((low <= new[2]) & (new[2] <= high)), np.mean(high - low)))
    return np.transpose(figures)


@pytest.mark.parametrize(("kind", "count"), [("plain", 16), ("too large", 16), ("skewed", 30)])
def test_to_choose_the_form_does_not_spend_the_guarantee(kind, count):
    coverages, _ = tried(kind, count, 40)
    assert coverages.mean() >= 0.92
    # Four calibrations in five are promised, and 27 of 40 are within chance of that.
    assert np.sum(coverages >= 0.9) >= 27


def test_a_bias_costs_little_width_and_a_useless_spread_is_dropped():
    widths = {kind: tried(kind, 60, 10)[1].mean() for kind in ("too large", "useless spread", "plain")}
    assert widths["too large"] < 1.3 * widths["useless spread"]
    assert widths["useless spread"] < 0.75 * tried("useless spread", 60, 10, None)[1].mean()
    assert widths["plain"] < 1.15 * tried("plain", 60, 10, None)[1].mean()


def test_the_two_ends_follow_skewed_errors():
    rule = fit_rule(sizes("skewed", 300, np.random.default_rng(0)), range(300), Guarantee(), OF_SIZES)
    assert rule.above > 1.5 * rule.below
    assert rule.around(Estimate(20, spread=1)).low > 19.7


def test_a_spread_beyond_the_calibrations_widens_the_interval_even_if_spreads_were_useless():
    rows = sizes("useless spread", 100, np.random.default_rng(0))
    rule = fit_rule(rows, range(100), Guarantee(), OF_SIZES)
    small, usual, wild = (rule.around(Estimate(20, spread=spread)) for spread in (0.3, 1, 5 * rows[1].max()))
    assert small.high == usual.high
    assert wild.high - wild.low > 2 * (usual.high - usual.low)


def test_the_order_of_the_cases_changes_no_rule():
    rng = np.random.default_rng(0)
    rows = sizes("skewed", 40, rng)
    first, second = (fit_rule(own, range(40), Guarantee(), OF_SIZES) for own in (rows, rng.permutation(rows, axis=1)))
    assert vars(first) == pytest.approx(vars(second))


def cases(count, rng, dice_of, low=0.85):
    soft_dices, agreements = rng.uniform(low, 0.95, (2, count))
    dices = (dice_of(soft_dices, agreements) + rng.normal(0, 0.01, count)).clip(0, 1)
    return [
        Example(Evidence({1: soft}, (1,), confidences={"pairwise_dice": {1: agreement}}), {}, {1: dice})
        for soft, agreement, dice in zip(soft_dices, agreements, dices, strict=True)
    ]


def error_of(estimator, examples):
    return np.mean([abs(estimator.expected(case.evidence)[CASE] - case.dice) for case in examples])


@pytest.mark.parametrize(
    "dice_of",
    [lambda soft, _: 0.8 + 0 * soft, lambda soft, _: soft - 0.1, lambda _, agreement: 3 * agreement - 2],
    ids=["constant", "shifted", "another score"],
)
def test_the_expected_dice_finds_the_simplest_truth_and_says_how_well(dice_of):
    rng = np.random.default_rng(0)
    estimator, _, rivals = choose_estimator(cases(60, rng, dice_of), range(60), [])
    # The noise alone errs by 0.008.
    assert error_of(estimator, cases(500, rng, dice_of)) < 0.011
    assert rivals.errors["expected"] == pytest.approx(0.009, abs=0.003)
    assert rivals.errors["expected"] < min(rivals.errors["constant"], rivals.errors["shifted"]) + 0.001


def test_copies_teach_the_fall_and_leave_usual_scans_alone():
    def dice_of(soft, _):
        return 0.88 - 2 * np.maximum(0.85 - soft, 0)

    rng = np.random.default_rng(0)
    real, copies = cases(40, rng, dice_of), cases(80, rng, dice_of, low=0.5)
    taught, untaught = (choose_estimator(real, range(40), given)[0] for given in (copies, []))
    degraded = cases(200, rng, dice_of, low=0.5)
    assert error_of(taught, degraded) < 0.02 < 0.05 < error_of(untaught, degraded)
    assert taught.expected(Evidence({1: 0.9}, (1,))) == untaught.expected(Evidence({1: 0.9}, (1,)))
    assert taught.expected(Evidence({2: 0.9}, (2,))) == {}
