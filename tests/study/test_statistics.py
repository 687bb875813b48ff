from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from monai_uq.calibration.change import change_factor, on_average, pairs_within
from monai_uq.studies.agreement import agreement_of
from monai_uq.studies.drift import Drift, evidence_of_drift
from monai_uq.studies.inference import estimate_mean, holm


def sample(rng, count, labelled, bias=2.0, noise=0.5):
    true = rng.gamma(9, 1, count)
    predicted = 0.9 * true + bias + noise * rng.normal(size=count)
    return predicted, np.where(np.arange(count) < labelled, true, np.nan), np.arange(count), count


def test_without_the_model_it_is_students_interval():
    predicted, true, patients, count = sample(np.random.default_rng(0), 12, 12)
    estimate = estimate_mean(predicted, true, patients, count)
    assert estimate.interval == pytest.approx(tuple(stats.ttest_1samp(true, 0).confidence_interval()))


def test_differences_are_welchs_between_patients_and_paired_within_them():
    first, second = np.random.default_rng(0).normal(size=(2, 9)) * [[1], [3]]
    own, others, same = (
        estimate_mean(values, values, start + np.arange(9), 18)
        for values, start in ((first, 0), (second, 9), (second, 0))
    )
    assert (own - others).p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)
    assert (own - same).p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_the_variance_is_a_plain_jackknifes_over_patients():
    rng = np.random.default_rng(1)
    predicted, true, *_ = sample(rng, 70, 25)
    patients = rng.integers(30, size=70)

    def plain(kept):
        x, y, weights = predicted[kept], true[kept], 1 / np.bincount(patients)[patients[kept]]
        known = ~np.isnan(y)
        line = np.polyfit(x[known], y[known], 1, w=np.sqrt(weights[known]))
        return np.polyval(line, np.average(x, weights=weights))

    estimate, without_each = (
        estimate_mean(predicted, true, patients, 30),
        [plain(patients != one) for one in set(patients)],
    )
    assert estimate.mean == pytest.approx(plain(patients >= 0))
    assert np.linalg.norm(estimate.influence) == pytest.approx(np.sqrt((len(without_each) - 1) * np.var(without_each)))


def test_it_agrees_with_ppi_python_on_many_labels():
    """The figures are those of ppi_mean_pointestimate and ppi_mean_ci of ppi-python 0.2.3, with alpha=0.05."""
    predicted, true, patients, count = sample(np.random.default_rng(2), 10000, 2000, noise=2)
    # Its lam multiplies the mean of the unlabelled cases, and our power that of all.
    assert estimate_mean(predicted, true, patients, count, 0.6 / 0.8).mean == pytest.approx(8.9723136, abs=1e-6)
    assert estimate_mean(predicted, true, patients, count).interval == pytest.approx((8.87713, 9.06066), abs=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("labelled", [4, 10])
def test_a_difference_holds_with_few_labels_when_the_model_errs_more_in_one_group(labelled):
    rng, holds, plain_holds = np.random.default_rng(3), [], []
    for _ in range(400):
        estimates = []
        for start, bias, noise in ((0, 0, 0.3), (50, 3, 1.5)):
            predicted, true, patients, _ = sample(rng, 50, labelled, bias, noise)
            estimates.append([estimate_mean(predicted, known, patients + start, 100) for known in (true, predicted)])
        for found, (own, other) in zip((holds, plain_holds), zip(*estimates, strict=True), strict=True):
            found.append((own - other).p_value > 0.05)
    assert np.mean(holds) >= 0.93
    assert np.mean(plain_holds) < 0.1


def test_the_width_that_more_labels_should_give_is_the_one_that_they_give():
    rng, ratios = np.random.default_rng(4), []
    for _ in range(60):
        predicted, true, patients, count = sample(rng, 300, 60, noise=1.5)
        expected = estimate_mean(predicted, np.where(patients < 20, true, np.nan), patients, count)
        ratios.append(
            expected.widths_with_more_labels()[40] / np.diff(estimate_mean(predicted, true, patients, count).interval)
        )
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


def test_the_icc_is_that_of_a_two_way_analysis_of_variance():
    table = np.random.default_rng(5).normal(size=(15, 2)) + np.arange(15)[:, None] / 3 + [0, 0.8]
    of_rows, of_columns = 2 * table.mean(axis=1).var(ddof=1), 15 * table.mean(axis=0).var(ddof=1)
    of_error = np.sum((table - table.mean(axis=1)[:, None] - table.mean(axis=0) + table.mean()) ** 2) / 14
    found = agreement_of(*table.T, np.arange(15))
    assert found["icc"] == pytest.approx((of_rows - of_error) / (of_rows + of_error + 2 * (of_columns - of_error) / 15))
    differences = table[:, 0] - table[:, 1]
    assert found["upper_limit"] == pytest.approx(differences.mean() + 1.96 * differences.std(ddof=1))
    student = stats.ttest_1samp(differences, 0).confidence_interval()
    assert (found["bias_low"], found["bias_high"]) == pytest.approx(tuple(student))
    assert found["icc_low"] < found["icc"] < found["icc_high"]
    copies = agreement_of(*np.tile(table, (5, 1)).T, np.tile(np.arange(15), 5))
    assert copies == pytest.approx(found)


def test_holm_leaves_out_what_was_not_tested():
    np.testing.assert_allclose(holm([0.04, np.nan, 0.01, 0.03]), [0.06, np.nan, 0.03, 0.06])
    assert np.isnan(holm([np.nan])).all()


def test_holm_agrees_with_statsmodels_on_ties_and_large_values():
    p_values = (np.random.default_rng(0).random(40) ** 4).round(3)
    np.testing.assert_allclose(holm(p_values), multipletests(p_values, method="holm")[1])


def test_a_change_is_held_at_its_level_although_each_patient_has_a_large_bias():
    rng, holds = np.random.default_rng(6), []
    for _ in range(300):
        true = rng.uniform(50, 150, (40, 1)) * [1, 0.8]
        sizes = true * rng.normal(1, 0.15, (40, 1)) * rng.normal(1, 0.01, (40, 2))
        factor = change_factor(sizes[:19], np.diff(true)[:19, 0], np.arange(19), on_average(0.9))
        holds.append(np.abs(np.diff(sizes - true)[19:, 0]) <= factor * sizes[19:].mean(axis=1))
    assert np.mean(holds) == pytest.approx(0.9, abs=0.015)
    assert factor < 0.1
    assert np.isnan(change_factor(sizes, np.zeros(40), np.arange(40) % 8, on_average(0.9)))


def test_scans_of_one_visit_are_no_pair():
    assert pairs_within("aaabbc", [1, 2, 3, 1, 1, 1]).tolist() == [[0, 1], [0, 2], [1, 2]]


def p_values(rng, shifts, calibrated=19):
    stranger = rng.normal(size=calibrated) >= (rng.normal(size=len(shifts)) + shifts)[:, None]
    return (1 + stranger.sum(axis=1)) / (calibrated + 1)


@pytest.mark.slow
def test_clean_streams_seldom_raise_the_alarm_although_their_calibration_is_small():
    rng = np.random.default_rng(7)
    streams = [p_values(rng, np.zeros(500)) for _ in range(400)]
    assert np.mean([Drift.of(stream, stream).alarm for stream in streams]) <= 0.05
    assert np.mean([stats.kstest(stream, "uniform").pvalue < 0.05 for stream in streams]) > 0.5


def test_a_drift_is_found_soon_and_later_patients_change_nothing_of_that():
    stream = p_values(np.random.default_rng(8), 2.0 * (np.arange(300) >= 200))
    assert 200 <= Drift.of(stream, stream).first_alarm < 230
    np.testing.assert_allclose(evidence_of_drift(stream[:250]), evidence_of_drift(stream)[:250])


def test_a_stream_that_is_strange_from_the_start_raises_the_alarm():
    stream = p_values(np.random.default_rng(9), np.full(100, 2.0))
    assert Drift.of(stream[:0], stream).alarm


def test_an_interval_holds_although_the_reader_has_mended_the_failures_outside_the_draw():
    """A third of the outlines fail. The draw's correction alone would take their error out a second time."""
    rng, patients, held = np.random.default_rng(0), np.arange(200), []
    for _ in range(200):
        true = rng.normal(100, 5, 200)
        model = true + rng.normal(0, 1, 200) + 20 * (rng.random(200) < 1 / 3)
        labels = np.where(patients < 30, true, np.nan)
        reviewed = np.where((patients >= 30) & (model - true > 10), true, model)
        alone, rival = (estimate_mean(sizes, labels, patients, 200) for sizes in (reviewed, model))
        held.append([low < 100 < high for low, high in (alone.interval, replace(alone, rival=rival).interval)])
    of_alone, of_both = np.mean(held, axis=0)
    assert of_alone < 0.8 < 0.95 <= of_both
