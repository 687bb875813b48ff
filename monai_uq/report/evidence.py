"""The two plots that say whether a run's confidence and probabilities can be trusted."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from monai_uq.base.colours import colour_of
from monai_uq.metrics.probabilities import expected_calibration_error
from monai_uq.metrics.ranking import compute_risk_coverage, summarize_ranking
from monai_uq.report.encoding import data_uri
from monai_uq.report.entry import ReviewEntry
from monai_uq.report.figures import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_IN_LEGEND = 8


def plot_evidence(entries: Sequence[ReviewEntry]) -> dict[str, str]:
    """Return the pictures that labelled cases allow, by title."""
    plots, scored = {}, np.array([[entry.row["confidence"], entry.dice] for entry in entries], dtype=float)
    confidence, dice = scored[np.isfinite(scored).all(axis=1)].T
    if len(dice) > 1:
        plots["Risk and coverage"] = _plot_risk(confidence, 1 - dice)
    bins = [entry.reliability for entry in entries if entry.reliability]
    if bins:
        names = {int(row["label"]): str(row["structure"]) for row in entries[0].structures}
        plots["Reliability"] = _plot_reliability(np.sum(bins, axis=0), names, of_regions=entries[0].is_surface)
    return {title: data_uri(figure, "png", dpi=150) for title, figure in plots.items()}


def _plot_risk(confidence: np.ndarray, risk: np.ndarray) -> "Figure":
    figure = new_figure(4.4, 3.3)
    ax, figures = figure.subplots(), summarize_ranking(confidence, risk)
    kept = 100 * np.arange(1, len(risk) + 1) / len(risk)
    ax.plot(kept, compute_risk_coverage(confidence, risk), ".-", markersize=3, label="by confidence")
    ax.plot(kept, compute_risk_coverage(-risk, risk), ":", color="black", label="perfect order")
    ax.axhline(risk.mean(), linestyle="--", color="grey", label="random order")
    ax.set(xlabel="Most confident cases kept, %", ylabel="Their mean 1 - Dice", xlim=(0, 101))
    ranks = f", Spearman {figures['spearman']:.2f}" if np.isfinite(figures["spearman"]) else ""
    ax.set_title(f"Risk and coverage: AURC {figures['aurc']:.3f}{ranks}", fontsize=10)
    ax.legend(fontsize=8)
    return figure


def _plot_reliability(bins: np.ndarray, names: Mapping[int, str], of_regions: bool) -> "Figure":
    """Draw a curve for each structure of the ``bins`` (S, 3, number of bins)."""
    figure = new_figure(4.4, 3.3)
    ax = figure.subplots()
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
    return figure
