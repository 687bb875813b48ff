from dataclasses import replace

import numpy as np
import pytest
from lesion_cohorts import draw_scan, hard_mask_result
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.fit import Cohort, LabelledCase
from monai_uq.calibration.lesion_keeping import Keeping, KeptCounts
from monai_uq.calibration.lesions import LesionFit, LesionRules
from monai_uq.calibration.logistic import Logistic, Rows
from monai_uq.metrics.lesion_ranking import auroc_beside_size
from monai_uq.uncertainty.conformal import Guarantee
from monai_uq.workflow.lesion_tables import log_lesion_price


@pytest.fixture(scope="module")
def results():
    return list(map(hard_mask_result, range(120)))


@pytest.fixture(scope="module")
def notes(results):
    return [LesionFit.note(LabelledCase(result.case, result.comparison, result.options)) for result in results]


def fitted(notes, patients=None):
    patients = patients or list(range(len(notes)))
    return LesionFit.fit(notes, Cohort([], patients, Guarantee(), [], [False] * len(notes)))


def test_the_regression_is_the_likeliest_under_its_prior():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal([5, -1], [3, 0.1], (60, 2)), rng.uniform(0.2, 1, 60)
    shares, scaled = rng.binomial(4, expit(rows[:, 0] - 5)) / 4, (rows - rows.mean(axis=0)) / rows.std(axis=0)

    def loss(values):
        odds = values[0] + scaled @ values[1:]
        of_rows = weights @ (shares * log_expit(odds) + (1 - shares) * log_expit(-odds))
        of_middle = (log_expit(values[0]) + log_expit(-values[0])) / 2
        return np.square(values[1:] / [0.7, 0.2]).sum() / 2 - of_rows - of_middle

    best, features = minimize(loss, np.zeros(3)).x, {"a": rows[:, 0], "b": rows[:, 1], "flat": np.ones(60)}
    regression = Logistic.fit(Rows(features, shares, weights, *np.ones((2, 60))), {"a": 0.7, "b": 0.2})
    assert regression.chances(features) == pytest.approx(expit(best[0] + scaled @ best[1:]), abs=1e-3)
    far, farthest_seen = regression.chances({"a": np.array([1e6, rows[:, 0].max()]), "b": -np.ones(2)})
    assert far == farthest_seen
    assert np.isnan(regression.chances({"a": np.ones(1)})).all()


def test_pieces_that_were_all_true_give_a_chance_short_of_one():
    for values in (np.arange(9.0), np.ones(9)):
        regression = Logistic.fit(Rows({"a": values}, *np.ones((4, 9))), {"a": 1})
        assert regression.chances({"a": values}) == pytest.approx(0.95)


def test_one_hard_mask_gets_chances_near_the_real_ones(notes):
    calibration, stated, real, missed = Calibration(lesions=fitted(notes)), [], [], []
    for seed in range(1000, 1150):
        result = hard_mask_result(seed, calibration)
        stated += [own.p_true for own in result.pieces]
        real += [draw_scan(seed)[3][tuple(own.region.place.index[:2])] for own in result.pieces]
        (rater,) = result.true_lesions[1]
        missed.append((result[1].p_missed, not rater.found.is_detected.all()))
    assert np.abs(np.subtract(stated, real)).mean() < 0.06
    assert sum(stated) == pytest.approx(sum(real), rel=0.05)
    assert np.mean(missed, axis=0)[0] == pytest.approx(np.mean(missed, axis=0)[1], abs=0.1)


def test_the_interval_holds_the_true_number_over_many_calibrations(results, notes):
    rng, held, widths = np.random.default_rng(0), [], []
    for _ in range(10):
        order = rng.permutation(len(notes))
        rules = fitted([notes[index] for index in order[:40]]).rules["1"]
        for result in (results[index] for index in order[40:]):
            count = rules.chances(result[1].region, [own.region for own in result.pieces], result.prediction).count
            held.append(count.holds(len(result.true_lesions[1][0].lesions)))
            widths.append(count.high - count.low)
    assert np.mean(held) >= 0.9
    assert np.mean(widths) < 4


def test_patients_count_and_neither_their_scans_nor_the_order(notes):
    with_pieces = [note for note in notes if note["1"].num_found]
    assert fitted(with_pieces[:40], [number % 4 for number in range(40)]).rules == {}
    few = fitted(with_pieces[:40], [number % 15 for number in range(40)]).rules["1"]
    assert few.found
    assert few.missed
    assert not few.count
    once, twice = fitted(notes[:20]).rules["1"], fitted(notes[19::-1] * 2, [*range(20)] * 2).rules["1"]
    assert twice.found.intercept == pytest.approx(once.found.intercept)
    assert twice.keeping.false_shares == pytest.approx(once.keeping.false_shares)
    assert fitted(notes[19::-1]).rules["1"] == once


def test_a_structure_that_is_never_found_still_gets_a_count_and_a_chance_of_a_miss(notes):
    empty = next(note["1"] for note in notes if not note["1"].num_found)
    missing = replace(empty, raters=[replace(empty.raters[0], pieces_of_lesions=[[], []])])
    rules = fitted([{"1": empty}] * 15 + [{"1": missing}] * 5).rules["1"]
    assert not rules.found
    assert not rules.keeping
    result = hard_mask_result(next(seed for seed in range(120) if notes[seed]["1"] is empty))
    chances = rules.chances(result[1].region, [], result.prediction)
    assert (chances.count.low, chances.count.high, chances.p_missed) == (0, 2, pytest.approx(5.5 / 21))


@pytest.mark.parametrize("share_empty", [0, 0.7])
def test_kept_pieces_hold_the_false_share_within_scans_and_over_all_even_if_p_true_is_wrong(share_empty):
    rng = np.random.default_rng(1)

    def scan():
        p_true = rng.random(0 if rng.random() < share_empty else rng.integers(1, 12))
        is_true = rng.random(len(p_true)) < p_true ** rng.choice([0.3, 2])
        return p_true, is_true

    scans = [scan() for _ in range(1500)]
    counts = [KeptCounts.of(p_true, is_true, p_true[is_true]) for p_true, is_true in scans]
    within, false, kept = [], 0, 0
    for _ in range(60):
        rule = Keeping.fit([counts[index] for index in rng.choice(len(counts), 60)], range(60))
        threshold = rule.threshold_for(0.3)
        for p_true, is_true in (scans[index] for index in rng.choice(len(scans), 100)):
            chosen = is_true[p_true >= threshold]
            within.append(np.mean(~chosen) if len(chosen) else 0)
            false, kept = false + sum(~chosen), kept + len(chosen)
    assert np.mean(within) <= 0.3
    assert 0.12 < false / kept <= 0.3
    assert rule.threshold_for(0.01) == np.inf
    assert rule.missed_share_at(0.01) == 1 > rule.missed_share_at(0.5)


def test_the_auroc_is_the_share_of_pairs_in_the_right_order():
    rng = np.random.default_rng(0)
    p_true, sizes, shares, weights = rng.random(30), rng.integers(1, 5, 30), rng.integers(0, 3, 30) / 2, rng.random(30)
    pairs, aurocs = (
        np.outer(weights * shares, weights * (1 - shares)),
        auroc_beside_size(p_true, sizes, shares, weights),
    )
    for name, scores in (("p_true", p_true), ("size", sizes)):
        in_order = (np.sign(scores[:, None] - scores) + 1) / 2
        assert aurocs[name] == pytest.approx(np.average(in_order, weights=pairs))
    assert auroc_beside_size(p_true, sizes, np.ones(30), weights) == {}


def test_a_structure_of_which_nothing_can_be_kept_is_named(caplog):
    rules = {label: LesionRules(keeping=Keeping([0], [share], [0.1])) for label, share in (("1", 0.1), ("2", 0.4))}
    log_lesion_price(LesionFit(rules), 0.2)
    assert "No piece of label 2 is kept" in caplog.text
