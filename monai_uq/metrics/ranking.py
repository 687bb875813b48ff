"""How well confidence ranks cases. Arguments are (N,); the risk of a case is usually 1 minus its Dice."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr


def compute_risk_coverage(confidence: ArrayLike, risk: ArrayLike) -> np.ndarray:
    """Return the risk-coverage curve.

    That is the mean risk of the 1, 2, ... N most confident cases. Ties share their risks, and NaN risks are left out.
    """
    confidence, risk = _defined(confidence, risk)
    _, group, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, risk) / counts, counts)
    return ordered.cumsum() / np.arange(1, len(ordered) + 1)


def summarize_ranking(confidence: ArrayLike, risk: ArrayLike) -> dict[str, float]:
    """Return how well ``confidence`` orders the cases.

    "aurc" is the area under the risk-coverage curve from one case to all, by the trapezoid rule. "aurc_gap_closed" is
    the share that it closes of the gap between a random and a perfect order. "mean_selective_risk" is the curve's mean,
    and "spearman" is against -risk.
    """
    confidence, risk = _defined(confidence, risk)
    if not len(risk):
        return dict.fromkeys(("aurc", "aurc_gap_closed", "mean_selective_risk", "spearman"), math.nan)
    curve = compute_risk_coverage(confidence, risk)
    aurc, perfect, random = map(
        area_under, (curve, compute_risk_coverage(-risk, risk), np.full_like(risk, risk.mean()))
    )
    varies = np.ptp(risk) > 0
    return {
        "aurc": aurc,
        "aurc_gap_closed": (random - aurc) / (random - perfect) if varies else math.nan,
        "mean_selective_risk": float(curve.mean()),
        "spearman": float(spearmanr(confidence, -risk).statistic) if varies and np.ptp(confidence) else math.nan,
    }


def area_under(curve: np.ndarray) -> float:
    """Return the area under a curve of :func:`compute_risk_coverage`, by the trapezoid rule."""
    return float((curve[1:] + curve[:-1]).sum() / 2 / len(curve))


def _defined(confidence: ArrayLike, risk: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    first, second = np.asarray(confidence, dtype=float), np.asarray(risk, dtype=float)
    return np.nan_to_num(first, nan=-np.inf)[~np.isnan(second)], second[~np.isnan(second)]
