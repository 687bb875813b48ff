"""The page that shows a run's cases, the worst first."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from monai_uq.base.colours import colour_of
from monai_uq.base.grid import UNITS
from monai_uq.calibration.order import ACCEPT, review_order, structure_order
from monai_uq.io.tables import Row
from monai_uq.io.writer import new_file
from monai_uq.report.encoding import SCALES, figure, palette
from monai_uq.report.entry import ReviewEntry
from monai_uq.report.evidence import plot_evidence
from monai_uq.report.legend import LEGEND
from monai_uq.runs.unfamiliar import UnfamiliarBatch

logger = logging.getLogger(__name__)

# Up to this many structures have a column each. Of more, a case shows the worst few.
_MAX_COLUMNS, _NUM_WORST = 3, 5


def write_review(
    entries: Mapping[str, ReviewEntry],
    errors: Mapping[str, str],
    path: Path,
    report_names: bool,
    num_pending: int,
    batch: UnfamiliarBatch | None,
    advice: str,
) -> None:
    """Write the page of these cases, by name.

    Args:
        errors: why each of the other cases failed.
        report_names: show the cases' names and errors on the page. Otherwise it names nobody, and can be passed on.
        num_pending: the cases that other shards have yet to finish.
        batch, advice: if most scans are unfamiliar, how so, and what to do about it.
    """
    rows = [entry.row for entry in entries.values()]
    labels = dict(sorted({(row["label"], row["structure"]) for entry in entries.values() for row in entry.structures}))
    unions = {row["label"]: row["structure"] for entry in entries.values() for row in entry.unions}
    titled = [(case if report_names else str(entry.report_id), entry) for case, entry in entries.items()]
    ranked = sorted(titled, key=lambda pair: (review_order(pair[1].row, bool(batch)), pair[0]))
    columns = dict.fromkeys(column for row in rows for column in row)
    first = ranked[0][1] if ranked else None
    # The page scores all cases or none.
    is_labelled = bool(entries) and all(entry.dice is not None for entry in entries.values())

    def figures_in(column: str) -> list[float]:
        return [value for row in rows if math.isfinite(value := float(row[column]))]

    loader = jinja2.PackageLoader("monai_uq.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "colour": colour_of, "worst": _worst}
    page = environment.get_template("review.html").render(
        entries=ranked,
        errors=errors if report_names else {},
        num_pending=num_pending,
        num_failed=len(errors),
        report_names=report_names,
        units={name: unit for name, unit in UNITS.items() if any(column.startswith(name) for column in columns)},
        labels=labels,
        unions=unions,
        columns=columns,
        first=first,
        labelled=is_labelled,
        level=next(iter(figures_in("interval_level")), None),
        has_confidence=bool(figures_in("confidence")),
        uncalibrated=sum(not entry.has_calibration for entry in entries.values()),
        num_void=sum(entry.has_void_part for entry in entries.values()),
        num_empty=sum(_is_empty(row) and not row["calibrated"] for row in rows),
        batch=batch,
        advice=advice,
        num_accepted=sum(row["decision"] == ACCEPT for row in rows),
        has_expected_dice=bool(figures_in("expected_dice")),
        has_familiarity=bool(figures_in("familiarity")),
        powers=SCALES.get(first.scale) if first else None,
        gradient=",".join(f"#{colour.tobytes().hex()}" for colour in palette()),
        legend=LEGEND,
        max_columns=_MAX_COLUMNS,
        plots=plot_evidence([entry for _, entry in ranked]) if is_labelled else {},
    )
    with new_file(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    logger.info("Review the cases in %s.", path)


def _worst(structures: Sequence[Row]) -> list[Row]:
    return sorted(structures, key=structure_order)[:_NUM_WORST]


def _is_empty(row: Row) -> bool:
    return not any(size for column, size in row.items() if column.rpartition("_")[0] in UNITS)
