"""Each promise, in simulations whose truth is known."""

import numpy as np
import pytest
from scipy.stats import binom

from monai_uq import InputError
from monai_uq.calibration.acceptance import Acceptance, price_of_accepting
from monai_uq.calibration.familiarity import Familiarity, UsualTraits
from monai_uq.uncertainty.conformal import Guarantee


@pytest.mark.parametrize(
    ("count", "level", "confidence"), [(16, 0.9, 0.8), (35, 0.9, 0.8), (200, 0.95, 0.9), (9, 0.9, 0.5)]
)
def test_the_rank_is_that_of_the_binomial_tolerance_limit(count, level, confidence):
    ranks = [
        k for k in range(1, count + 1) if binom.cdf(k - 1, count, level) >= confidence and k >= (count + 1) * level
    ]
    guarantee = Guarantee(level, confidence)
    assert guarantee.bound(np.random.default_rng(0).permutation(count) + 1) == min(ranks)
    # Of uniform errors, a bound is also the share that it holds.
    held = np.sort(np.random.default_rng(0).uniform(size=(20_000, count)))[:, min(ranks) - 1]
    assert guarantee.likely_coverage(count) == pytest.approx(np.percentile(held, [5, 95]), abs=0.005)


@pytest.mark.parametrize(("cases_each", "shared"), [(1, 0), (2, 0), (2, 0.9), (9, 0.5), (9, 1)])
def test_most_calibrations_reach_their_level_however_alike_a_patients_cases_are(cases_each, shared):
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(26), cases_each)
    errors = np.sqrt(shared) * rng.normal(size=(500, 26))[:, patients]
    errors += np.sqrt(1 - shared) * rng.normal(size=errors.shape)
    bounds = np.array([Guarantee().bound(row, patients.tolist()) for row in errors])
    assert np.mean(bounds >= 1.2816) >= 0.8


@pytest.mark.parametrize(
    ("patients", "level", "message"),
    [
        (range(15), 0.9, "at least 16 .* Add 1, .* at most 0.89"),
        ([0] * 40, 0.9, "there are 1"),
        (range(50), 0.99, "at least 161"),
        (range(50), 90, "between 0 and 1"),
    ],
)
def test_too_few_patients_are_refused_with_the_number_needed(patients, level, message):
    with pytest.raises(InputError, match=message):
        Guarantee(level).bound(np.ones(len(patients)), patients)


@pytest.mark.parametrize("count", [19, 60])
def test_at_most_a_twentieth_of_all_cases_are_accepted_wrongly(count):
    rng, wrong, accepted = np.random.default_rng(0), [], []
    for _ in range(300):
        soft = rng.uniform(0.5, 1, count + 40)
        dices = soft + rng.normal(0, 0.1, len(soft))
        fit = Acceptance.fit(soft[:count], dices[:count], range(count))
        accepts = np.array([fit.highest_min_dice(new) >= 0.75 for new in soft[count:]])
        wrong.append(np.mean(accepts & (dices[count:] < 0.75)))
        accepted.append(accepts.mean())
    # It spends what it may: a rule that accepted nothing would be safe too.
    assert 0.035 < np.mean(wrong) < 0.05 + 2 * np.std(wrong) / np.sqrt(len(wrong))
    assert np.mean(accepted) > 0.3


def test_the_price_counts_each_patient_once():
    rows = price_of_accepting([0.8, 0.8, np.nan, 0.6], [0.9, 0.7, 0.2, 0.9], [0, 0, 1, 2])
    (row,) = [row for row in rows if row["min_dice"] == 0.75]
    assert list(row.values()) == pytest.approx([0.75, 2 / 3, 1 / 6, 1 / 2, 1 / 2])


def test_the_distance_is_mahalanobis_under_the_shrunk_covariance():
    from sklearn.covariance import LedoitWolf

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 12)) * rng.uniform(0.5, 3, 12)
    mean, std = rows.mean(axis=0), rows.std(axis=0)
    new = rng.normal(size=12)
    expected = np.sqrt(LedoitWolf().fit((rows - mean) / std).mahalanobis([(new - mean) / std])[0] / 12)
    assert UsualTraits.fit(rows, 0).distance(new) == pytest.approx(expected, rel=1e-3)


def test_few_familiar_scans_are_flagged_even_if_each_patient_has_twins():
    rng, flagged = np.random.default_rng(0), []

    def traits(numbers):
        return {"texture": numbers[:10].tolist(), "contrast": numbers[10:].tolist()}

    for _ in range(25):
        mixing = rng.normal(size=(14, 14))
        own = np.repeat(rng.normal(size=(19, 14)), 2, axis=0) + 0.1 * rng.normal(size=(38, 14))
        fit = Familiarity.fit(list(map(traits, own @ mixing)), np.repeat(range(19), 2).tolist())
        for numbers in rng.normal(size=(60, 14)) @ mixing:
            flagged.append(bool(fit.strangeness(traits(numbers)).of_scan))
    shares = np.reshape(flagged, (25, -1)).mean(axis=1)
    assert 0.005 < shares.mean() < 0.05
    assert np.mean(shares <= 0.05) >= 0.7
    strange = fit.strangeness(traits(np.r_[np.zeros(10), np.full(4, 40)]))
    assert (strange.of_scan, strange.p_value) == ("contrast", pytest.approx(1 / 20))
