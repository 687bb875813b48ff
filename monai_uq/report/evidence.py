"""The two plots that say whether a run's confidence and probabilities can be trusted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_uq.base.colours import colour_of
from monai_uq.metrics.probabilities import expected_calibration_error
from monai_uq.metrics.ranking import compute_risk_coverage, summarize_ranking
from monai_uq.report.encoding import data_uri
from monai_uq.report.figures import new_figure

_MAX_IN_LEGEND = 8


def plot_evidence(entries: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """By title, the pictures that the cases' "dice", and their "reliability" or "coverage", allow."""
    plots = {}
    scored = [entry for entry in entries if np.isfinite(entry.get("dice", np.nan) + entry["row"]["confidence"])]
    if scored:
        confidence, dice = np.array([[entry["row"]["confidence"], entry["dice"]] for entry in scored]).T
        plots["Risk and coverage"] = _plot_risk(confidence, 1 - dice)
    bins = [entry["reliability"] for entry in entries if "reliability" in entry]
    if bins:
        names = {row["label"]: row["structure"] for row in entries[0]["structures"]}
        plots["Reliability"] = _plot_reliability(np.sum(bins, axis=0), names, of_regions=not entries[0]["scale"])
    return {title: data_uri(figure, "png", dpi=150) for title, figure in plots.items()}


def _plot_risk(confidence: np.ndarray, risk: np.ndarray) -> Any:
    ax, figures = new_figure(4.4, 3.3).subplots(), summarize_ranking(confidence, risk)
    kept = 100 * np.arange(1, len(risk) + 1) / len(risk)
    ax.plot(kept, compute_risk_coverage(confidence, risk), ".-", markersize=3, label="by confidence")
    ax.plot(kept, compute_risk_coverage(-risk, risk), ":", color="black", label="perfect order")
    ax.axhline(risk.mean(), linestyle="--", color="grey", label="random order")
    ax.set(xlabel="Most confident cases kept, %", ylabel="Their mean 1 - Dice", xlim=(0, 101))
    ranks = f", Spearman {figures['spearman']:.2f}" if np.isfinite(figures["spearman"]) else ""
    ax.set_title(f"Risk and coverage: AURC {figures['aurc']:.3f}{ranks}", fontsize=10)
    ax.legend(fontsize=8)
    return ax.figure


def _plot_reliability(bins: np.ndarray, names: Mapping[int, str], of_regions: bool) -> Any:
    """``bins`` is (S, 3, number of bins), with one curve a structure."""
    ax = new_figure(4.4, 3.3).subplots()
    ax.plot([0, 1], [0, 1], "--", color="grey")
    for stated, observed, count in bins:
        ax.plot(stated[count > 0] / count[count > 0], observed[count > 0] / count[count > 0], "o-", markersize=4)
    if not of_regions and 1 < len(bins) == len(names) <= _MAX_IN_LEGEND:
        for curve, value in zip(ax.lines[1:], names, strict=True):
            curve.set(color=colour_of(value), markeredgecolor="black", markeredgewidth=0.5)
        for text in ax.legend(ax.lines[1:], list(names.values()), fontsize=8).get_texts():
            text.set_parse_math(False)
    if of_regions:
        ax.set(xlabel="Level of the regions", ylabel="Share of true vertices inside")
        ax.set_title("Reliability", fontsize=10)
    else:
        ax.set(xlabel="Probability of a structure (one curve each)", ylabel="Share of voxels in it")
        ax.set_title(f"Reliability near the foreground: pooled ECE {expected_calibration_error(bins):.3f}", fontsize=10)
    return ax.figure
