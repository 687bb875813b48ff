"""Comparing finished runs on the cases that they share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from monai_uq.base.errors import InputError
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import new_file, require_free
from monai_uq.metrics.ranking import compute_risk_coverage
from monai_uq.report.figures import save_figure
from monai_uq.runs.frames import numbers_in
from monai_uq.studies import figures
from monai_uq.studies.exclusions import read_reviewed
from monai_uq.studies.like_with_like import ComparableRuns
from monai_uq.studies.outline_changes import outline_changes
from monai_uq.studies.paired import paired_differences, risks_and_confidences
from monai_uq.studies.paper_tables import as_latex, as_markdown

logger = logging.getLogger(__name__)

# What each needs of the models.
_FIGURES = {"reliability.png": "with probabilities", "risk_coverage.png": "that all have a confidence"}
_NUM_TOLD = 5


@dataclass(frozen=True)
class RunComparison:
    """Tables that :func:`compare` returns.

    Attributes:
        differences: the rows of ``comparison.csv``.
        outlines: those of ``outlines.csv``, with the most changed case first.
        notes: what is left out, and why.
    """

    differences: pd.DataFrame
    outlines: pd.DataFrame
    notes: list[str]


def compare(runs: Sequence[str | Path], output_dir: str | Path, names: Sequence[str] | None = None) -> RunComparison:
    """Compare the scores and volumes of several runs on the same cases.

    It writes paired differences as CSV, Markdown and LaTeX, the runs' curves, and the most changed outlines.

    The sizes are those after any review. The scores and the changed outlines are the models' own.

    Args:
        runs: the ``output_dir`` of two or more runs. Scores need evaluations, and sizes and outlines do not.
        names: of the runs. By default those of their folders.

    Example:
        >>> other = open_model(network, None, SlidingWindowInferer(32), labels=["head", "tail"], source="augmentation")
        >>> run = evaluate(other, "data", "augmented")
        >>> compared = compare(["scored", "augmented"], "compared")
        >>> print(compared.differences.query("score == 'mean_dice'"))
    """
    folder = Path(output_dir).expanduser()
    compared = ComparableRuns({name: read_reviewed(run)[0] for name, run in _named(runs, names).items()})
    tables = [folder / name for name in ("comparison.csv", "comparison.md", "comparison.tex", "outlines.csv")]
    require_free([*tables, *(folder / name for name in _FIGURES)])
    differences, outlines = paired_differences(compared), outline_changes(compared)
    _write_figures(compared, folder)
    for table, path in ((differences, tables[0]), (outlines, tables[3])):
        write_csv(table.to_dict("records"), path, list(table.columns))
    for render, path in ((as_markdown, tables[1]), (as_latex, tables[2])):
        with new_file(path) as partial:
            partial.write_text(render(differences, compared.notes), encoding="utf-8", errors="backslashreplace")
    _tell(compared, outlines, folder)
    return RunComparison(differences, outlines, compared.notes)


def _named(runs: Sequence[str | Path], names: Sequence[str] | None) -> dict[str, Path]:
    """Return the runs' folders by name. By default that is as much of the end of a path as tells them apart."""
    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise InputError("A comparison needs two or more runs, each given once.")
    if names is None:
        parts, depth = [folder.resolve().parts for folder in folders], 1
        while len({path[-depth:] for path in parts}) < len(parts):
            depth += 1
        names = ["/".join(path[-depth:]) for path in parts]
    if len(set(names)) != len(names) or len(names) != len(folders):
        raise InputError(f"names must give each of the {len(folders)} runs a name of its own.")
    return dict(zip(names, folders, strict=True))


def _write_figures(compared: ComparableRuns, folder: Path) -> None:
    with figures.style():
        for name, plot in zip(_FIGURES, (_reliability(compared), _risk_coverage(compared)), strict=True):
            if plot is not None:
                save_figure(plot, folder / name)
            else:
                # That of an earlier comparison must not pass for this one's.
                (folder / name).unlink(missing_ok=True)
                compared.notes.append(f"There is no {name}. It needs evaluations of models {_FIGURES[name]}.")


def _reliability(compared: ComparableRuns) -> Figure | None:
    curves, kinds = {}, set()
    for name, cohort in compared.runs.items():
        if not (cohort.run.has_table("reliability") and cohort.run.cells("reliability")):
            continue
        table, path = cohort.run.table("reliability"), cohort.run.table_path("reliability")
        is_untempered = compared.are_untempered and name in compared.tempered
        table = table[table["case"].isin(compared.cases) & ((table["kind"] == "untempered") == is_untempered)]
        numbers = {column: numbers_in(table, column, path) for column in ("bin", "stated", "observed", "count")}
        sums = pd.DataFrame(numbers).groupby("bin").sum()
        if len(sums):
            curves[name] = (sums["stated"] / sums["count"], sums["observed"] / sums["count"])
            kinds.add(bool((table["kind"] == "regions").any()))
    if len(kinds) != 1:
        return None
    if True in kinds:
        return figures.plot_curves(curves, "Reliability", "Level of the regions", "Share of true vertices inside", True)
    title = f"Reliability near the foreground{', without a temperature' if compared.are_untempered else ''}"
    return figures.plot_curves(curves, title, "Probability of a structure", "Share of voxels in it", True)


def _risk_coverage(compared: ComparableRuns) -> Figure | None:
    ranked = risks_and_confidences(compared)
    if ranked is None:
        return None
    risks, confidences = ranked
    kept = 100 * np.arange(1, len(risks) + 1) / len(risks)
    curves = {name: (kept, compute_risk_coverage(confidences[name], risks[name])) for name in compared.runs}
    return figures.plot_curves(
        curves, "Risk and coverage", "Most confident cases kept, %", "Their mean 1 - Dice", False
    )


def _tell(compared: ComparableRuns, outlines: pd.DataFrame, folder: Path) -> None:
    for note in compared.notes:
        logger.warning("%s", note)
    unread, changed = outlines[outlines["reason"] != ""], outlines[outlines["changed_voxels"] > 0]
    if len(unread):
        logger.warning("%d pair(s) of outlines are not compared. %s", len(unread), unread["reason"].iloc[0])
    logger.info("%d of %d pair(s) of outlines differ.", len(changed), len(outlines) - len(unread))
    for row in changed.head(_NUM_TOLD).itertuples():
        logger.info("  %s: Dice %.3f in %s, between %s and %s", row.case, row.dice, row.structure, row.minus, row.run)
    logger.info("The comparison of %d case(s) is in %s.", len(compared.cases), folder / "comparison.md")
