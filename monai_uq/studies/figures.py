"""The plots of a study and of a comparison."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from monai_uq.report.figures import new_plot
from monai_uq.studies.agreement import Measurements
from monai_uq.studies.drift import THRESHOLD
from monai_uq.studies.groups import CORRECTED

_SIZE = (4.2, 3.1)
_MAX_NAME = 24
_QUALITY = {"expected_dice": "Expected Dice", "familiarity": "Median familiarity", "share_to_review": "Share to review"}


def style() -> AbstractContextManager[None]:
    """Return the context in which to draw and save. In it users' names are text, whatever dollar signs they hold."""
    return rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False})


def plot_agreement(measured: Measurements, unit: str) -> Figure:
    """Return Bland and Altman's plot of the scans that count."""
    figure, ax = new_plot(*_SIZE)
    row = measured.agreement
    ax.axhspan(row["bias_low"], row["bias_high"], color="C3", alpha=0.15, linewidth=0)
    first, second = measured.first[measured.counts], measured.second[measured.counts]
    ax.plot((first + second) / 2, first - second, ".", alpha=0.6, markersize=4)
    ax.axhline(0, color="grey", linewidth=0.6)
    for name, style in (("bias", "-"), ("lower_limit", "--"), ("upper_limit", "--")):
        ax.axhline(row[name], color="C3", linestyle=style, linewidth=1)
    ax.set(xlabel=f"Mean of the two, {unit}", ylabel=f"{measured.of.capitalize()}, {unit}")
    title = f"{_short(measured.structure)}: bias {row['bias']:.3g}, ICC {row['icc']:.3f}"
    ax.set_title(title + _left_out(int(row["n_left_out"])), fontsize=10)
    return figure


def plot_groups(rows: pd.DataFrame) -> Figure:
    """Return the means and intervals in one structure's rows of ``groups.csv``."""
    figure, ax = new_plot(_SIZE[0], 1.1 + 0.3 * len(rows))
    for place, row in enumerate(rows.itertuples()):
        ax.plot([row.low, row.high], [place, place], color="C0" if row.method == CORRECTED else "grey")
        ax.plot(row.uncorrected_mean, place, "x", color="grey")
        if row.method == CORRECTED:
            ax.plot(row.mean, place, "o", color="C0")
    ax.set_yticks(range(len(rows)), list(map(_short, rows["group"])))
    ax.set(xlabel=f"Mean, {rows['unit'].iloc[0]}", ylim=(len(rows) - 0.5, -0.5))
    ax.set_title(_short(rows["structure"].iloc[0]) + _left_out(rows["n_left_out"].sum()), fontsize=10)
    return figure


def plot_courses(scans: pd.DataFrame, title: str, num_left_out: int, xlabel: str, unit: str) -> Figure:
    """Return a line for each course. ``scans`` has each one's "course", "group", "time", "size" and "exceeds"."""
    figure, ax = new_plot(*_SIZE)
    faint = float(np.clip(8 / scans["course"].nunique() ** 0.7, 0.12, 0.8))
    for number, (group, of_group) in enumerate(scans.groupby("group")):
        lines = np.split(of_group[["time", "size"]].to_numpy(), np.flatnonzero(np.diff(of_group["course"])) + 1)
        ax.add_collection(LineCollection(lines, color=f"C{number}", alpha=faint, linewidth=1))
        ax.plot([], [], color=f"C{number}", label=_short(str(group)))
    exceeding = scans[scans["exceeds"]]
    ax.plot(exceeding["time"], exceeding["size"], ".", color="black", markersize=4)
    ax.autoscale_view()
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.set(xlabel=xlabel, ylabel=f"Size, {unit}")
    ax.set_title(_short(title) + _left_out(num_left_out), fontsize=10)
    if 1 < scans["group"].nunique() <= 10:
        ax.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
    return figure


def plot_periods(rows: pd.DataFrame) -> Figure:
    """Return the quality over time, from the rows of ``monitoring.csv`` by date."""
    figure, ax = new_plot(1.5 * _SIZE[0], _SIZE[1])
    for column, name in _QUALITY.items():
        ax.plot(rows["value"], rows[column], ".-", label=name)
    ax.set_ylim(-0.03, 1.03)
    ax.tick_params(axis="x", rotation=90)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return figure


def plot_evidence(log_evidence: np.ndarray) -> Figure:
    figure, ax = new_plot(*_SIZE)
    ax.plot(np.arange(1, len(log_evidence) + 1), log_evidence / np.log(10))
    ax.axhline(np.log10(THRESHOLD), color="C3", linestyle="--", label="alarm")
    ax.set(xlabel="Patients, by date", ylabel="Evidence of a drift, log₁₀")
    ax.legend(frameon=False)
    return figure


def plot_curves(
    curves: Mapping[str, Sequence[np.ndarray]], title: str, xlabel: str, ylabel: str, diagonal: bool
) -> Figure:
    """Return a curve (x, y) for each run, by its name."""
    figure, ax = new_plot(5.6, 4.4)
    if diagonal:
        ax.plot([0, 1], [0, 1], "--", color="grey")
    lines = [ax.plot(x, y, "o-" if diagonal else "-", markersize=3)[0] for x, y in curves.values()]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.set_title(title, fontsize=10)
    ax.legend(lines, list(curves), frameon=False)
    return figure


def _left_out(count: int) -> str:
    return f"\n{count} left out" if count else ""


def _short(name: str) -> str:
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 1]}…"
