"""The page that shows a run's cases, the worst first."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import jinja2

from monai_uq.base.colours import CANDIDATE, distinct_colours, rater_colour
from monai_uq.base.findings import OPENINGS, has_fault, is_cut_off, kinds_in
from monai_uq.base.grid import UNITS
from monai_uq.calibration.lesion_order import lesion_order
from monai_uq.calibration.order import ACCEPT, SUSPECT_FROM, review_order
from monai_uq.io.tables import Row
from monai_uq.io.writer import new_file
from monai_uq.report.encoding import SCALES, figure, palette
from monai_uq.report.entry import Pictures, ReviewEntry
from monai_uq.report.evidence import plot_evidence
from monai_uq.report.legend import LEGEND
from monai_uq.report.pictures import MAX_IN_OVERVIEW, NUM_LISTED, worst_first
from monai_uq.runs.unfamiliar import UnfamiliarBatch

logger = logging.getLogger(__name__)

# A case may have thousands, and the page thousands of cases.
_MAX_LESIONS = 50
# A browser takes seconds to open a page with more. The tables and the viewer have all cases.
_MAX_CASES = 1000


def write_review(
    entries: Mapping[str, ReviewEntry],
    pictures_of: Callable[[str], Pictures],
    errors: Mapping[str, str],
    path: Path,
    report_names: bool,
    num_pending: int,
    batch: UnfamiliarBatch | None,
    advice: str,
    caveats: Sequence[str],
) -> None:
    """Write the page of these cases, by name. Of very many it shows the worst, and its counts and plots are of all.

    Args:
        pictures_of: gives the pictures of a case, in place of its entry's.
        errors: why each of the other cases failed.
        report_names: show the cases' names and errors on the page. Otherwise it names nobody, and can be passed on.
        num_pending: the cases that other shards have yet to finish.
        batch, advice: if most scans are unfamiliar, how so, and what to do about it.
        caveats: on the labels that its figures rest on.
    """
    rows = [entry.row for entry in entries.values()]
    labels = dict(sorted({(row["label"], row["structure"]) for entry in entries.values() for row in entry.structures}))
    unions = {row["label"]: row["structure"] for entry in entries.values() for row in entry.unions}
    titles = {case: case if report_names else str(entry.report_id) for case, entry in entries.items()}
    ranked = sorted(entries, key=lambda case: (review_order(entries[case].row, bool(batch)), titles[case]))
    shown = [(titles[case], replace(entries[case], pictures=pictures_of(case))) for case in ranked[:_MAX_CASES]]
    columns = dict.fromkeys(column for row in rows for column in row)
    first = shown[0][1] if shown else None
    pictures = [entry.pictures for _, entry in shown]
    scale = next((own.scale for own in pictures if own.scale), "")
    # The page scores all cases or none.
    is_labelled = bool(entries) and all(entry.dice is not None for entry in entries.values())

    def figures_in(column: str) -> list[float]:
        return [value for row in rows if math.isfinite(value := float(row[column]))]

    page = _template().render(
        entries=shown,
        num_entries=len(entries),
        errors=dict(islice(errors.items(), _MAX_CASES if report_names else 0)),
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
        caveats=caveats,
        num_accepted=sum(row["decision"] == ACCEPT for row in rows),
        has_expected_dice=bool(figures_in("expected_dice")),
        has_familiarity=bool(figures_in("familiarity")),
        is_audit=any(entry.is_audited for entry in entries.values()),
        has_agreement=any(_has_figure(entry.structures, "agreement") for entry in entries.values()),
        has_p_true=any(_has_figure(entry.lesions or (), "p_true") for entry in entries.values()),
        has_raters=any(entry.raters for entry in entries.values()),
        suspect_from=SUSPECT_FROM,
        num_suspect=sum(float(row.get("suspicion", 0)) >= SUSPECT_FROM for row in rows),
        num_faulty=sum(map(has_fault, rows)),
        num_accepted_faulty=sum(row["decision"] == ACCEPT and has_fault(row) for row in rows),
        num_cut_off=sum(map(is_cut_off, rows)),
        scale=scale,
        powers=SCALES.get(scale),
        maps=dict.fromkeys(
            name for own in pictures for view in (*own.overviews, *own.of_structures.values()) for name in view.maps
        ),
        candidate_colour=CANDIDATE,
        gradient=",".join(f"#{colour.tobytes().hex()}" for colour in palette()),
        legend=LEGEND,
        max_columns=MAX_IN_OVERVIEW,
        max_listed=NUM_LISTED,
        max_lesions=_MAX_LESIONS,
        plots=plot_evidence([entries[case] for case in ranked]) if is_labelled else {},
    )
    with new_file(path) as unfinished:
        unfinished.write_text(page, encoding="utf-8", errors="backslashreplace")
    logger.info("Review the cases in %s.", path)


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("monai_uq.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "figure": figure,
        "colours": distinct_colours,
        "rater_colour": rater_colour,
        "worst_first": worst_first,
        "most_doubtful_first": partial(sorted, key=lesion_order),
        "is_cut_off": is_cut_off,
        "kinds": _kinds_in_words,
    }
    return environment.get_template("review.html")


def _kinds_in_words(findings: str) -> str:
    return ", ".join(OPENINGS[kind].lower() for kind in kinds_in(findings))


def _has_figure(rows: Iterable[Row], column: str) -> bool:
    return any(math.isfinite(float(row.get(column, math.nan))) for row in rows)


def _is_empty(row: Row) -> bool:
    return not any(size for column, size in row.items() if column.rpartition("_")[0] in UNITS)
