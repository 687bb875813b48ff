from itertools import permutations

import monai
import numpy as np
import pytest
import torch
from sklearn.metrics import auc, brier_score_loss, log_loss, roc_auc_score

import monai_uq
from monai_uq import InputError
from monai_uq.metrics import probabilities
from monai_uq.metrics.ranking import summarize_ranking


def cases(classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(3, classes, 7, 8, generator=generator, dtype=torch.float64)
    truth = torch.randint(max(classes, 2), (3, 1, 7, 8), generator=generator)
    return logits.softmax(dim=1) if classes > 1 else logits.sigmoid(), truth


@pytest.mark.parametrize(("classes", "activation"), [(3, "softmax"), (1, "sigmoid")])
@pytest.mark.parametrize(
    ("kind", "reference"),
    [(monai_uq.BrierScoreMetric, brier_score_loss), (monai_uq.NegativeLogLikelihoodMetric, log_loss)],
)
def test_proper_scores_match_scikit_learn(kind, reference, classes, activation):
    if reference is brier_score_loss and classes > 1:
        pytest.importorskip("sklearn", "1.7")
    (p, y), metric = cases(classes), kind(activation)
    metric(p[:2], y[:2])
    metric([p[2]], [(y[2] == torch.arange(3).view(3, 1, 1)).float() if classes > 1 else y[2]])
    assert metric.aggregate().item() == pytest.approx(reference(y.flatten(), p.movedim(1, -1).flatten(0, 2).squeeze(1)))


def test_far_background_does_not_flatter_a_score_with_a_margin():
    p, y = (torch.nn.functional.pad(it, [3] * 4) for it in cases(1))
    larger = [torch.nn.functional.pad(it, [9] * 4) for it in (p, y)]
    metric = monai_uq.BrierScoreMetric("sigmoid", margin=2)
    assert torch.equal(metric(p, y), metric(*larger))


def calibration_error(p, y):
    bins = probabilities.reliability_bins(*probabilities.counted_voxels(p, y, "softmax", None), "softmax")
    return probabilities.expected_calibration_error(bins)


@pytest.mark.parametrize("num_classes", [2, 3, 6])
def test_the_calibration_error_is_monais(num_classes):
    if not hasattr(monai.metrics, "CalibrationErrorMetric"):
        pytest.skip("MONAI has calibration metrics from 1.6")
    p, y = (it[0] for it in cases(num_classes))
    one_hot = (y == torch.arange(num_classes).view(-1, 1, 1)).float()
    theirs = monai.metrics.CalibrationErrorMetric(num_bins=20, include_background=False)(p[None], one_hot[None])
    assert calibration_error(p, y) == pytest.approx(theirs.mean().item(), rel=1e-5)


def test_opposite_errors_of_two_structures_do_not_cancel():
    p = torch.tensor([0.0, 0.5, 0.5]).view(3, 1).expand(3, 100)
    assert calibration_error(p, torch.tensor([[1] * 90 + [2] * 10])) == pytest.approx(0.4)


def test_error_detection_matches_scikit_learn():
    p, y = cases(3)
    labels, doubt = p.argmax(dim=1), 1 - p.amax(dim=1)
    scores = monai_uq.ErrorDetectionMetric(margin=99)(torch.stack([labels, doubt], dim=1), y)
    expected = [roc_auc_score((a != b).flatten(), c.flatten()) for a, b, c in zip(labels, y[:, 0], doubt, strict=True)]
    assert scores[:, 0].tolist() == pytest.approx(expected)


def test_filtered_dice_matches_a_loop_over_thresholds():
    p, y = (it[:1] for it in cases(1))
    y[..., 0] = -1
    doubt = 4 * p * (1 - p)
    predicted, true, brain, values = (it.numpy() for it in (p > 0.5, y > 0, y >= 0, doubt))
    curves, thresholds = [], np.linspace(0, 1, 41)
    for threshold in thresholds:
        kept = values <= threshold
        a, b = predicted & kept, true & kept
        dice = 2 * (a & b).sum() / (a.sum() + b.sum()) if a.any() or b.any() else 1
        right = [predicted & true & brain, ~predicted & ~true & brain]
        curves.append([dice, *(1 - (voxels & kept).sum() / voxels.sum() for voxels in right)])
    areas = [sum((curve[1:] + curve[:-1]) / 2 * np.diff(thresholds)) for curve in np.array(curves).T]
    result = monai_uq.FilteredDiceMetric()(torch.cat([p > 0.5, doubt], dim=1), y)
    assert result[0].tolist() == pytest.approx([(areas[0] + 1 - areas[1] + 1 - areas[2]) / 3, *areas])


def test_a_false_alarm_outside_the_brain_lowers_the_filtered_dice():
    predicted, truth = torch.tensor([1.0, 1, 0, 0]), torch.tensor([1.0, -1, 0, 0])
    result = monai_uq.FilteredDiceMetric()(torch.stack([predicted, torch.zeros(4)])[None], truth[None, None])
    assert result[0, 1].item() == pytest.approx(2 / 3)


def test_aurc_is_the_trapezoid_area_that_the_failure_benchmark_reports():
    rng = np.random.default_rng(0)
    confidence, risk = rng.random((2, 30))
    curve = [risk[confidence >= lowest].mean() for lowest in sorted(confidence, reverse=True)]
    metric = monai_uq.RiskCoverageMetric("aurc")
    metric(torch.tensor(confidence)[:, None], torch.tensor(risk)[:, None])
    assert metric.aggregate().item() == pytest.approx(auc(np.arange(1, 31) / 30, curve))


def test_the_selective_risk_is_the_mean_over_every_way_to_break_ties():
    confidence, risk = np.array([0.9, 0.5, 0.5, 0.5, 0.7, 0]), np.array([0.1, 0.4, 0, 0.3, 0.2, 1])
    orders = [list(it) for it in permutations(range(6)) if (np.diff(confidence[list(it)]) <= 0).all()]
    expected = np.mean([[risk[order][:n].mean() for n in range(1, 7)] for order in orders])
    metric = monai_uq.RiskCoverageMetric()
    metric(torch.tensor([*confidence, 1])[:, None], torch.tensor([*risk, np.nan])[:, None])
    assert metric.aggregate().item() == pytest.approx(expected)
    perfect = summarize_ranking(-risk, risk)
    assert (perfect["aurc_gap_closed"], perfect["spearman"]) == pytest.approx((1, 1))
    assert summarize_ranking(np.ones(6), risk)["aurc_gap_closed"] == pytest.approx(0)


def test_interval_coverage_and_width():
    intervals, truth = torch.tensor([[[1.0, 3], [0, 1]], [[2, 4], [5, 8]]]), torch.tensor([[3, 1.5], [2, 6]])
    metrics = monai_uq.IntervalCoverageMetric(), monai_uq.IntervalWidthMetric()
    assert [metric(intervals, truth).mean().item() for metric in metrics] == [0.75, 2]


def test_logits_label_values_and_unscaled_maps_are_refused():
    p, y = cases(3)
    for metric, inputs, message in [
        (monai_uq.BrierScoreMetric(), (p.log(), y), "not logits"),
        (monai_uq.BrierScoreMetric(), (p, 5 * y), "no indices"),
        (monai_uq.FilteredDiceMetric(), (torch.cat([y, 100 * p[:, :1]], dim=1), y), "from 0 to 1"),
        (monai_uq.ErrorDetectionMetric(), (p, y), "two channels"),
    ]:
        with pytest.raises(InputError, match=message):
            metric(*inputs)
