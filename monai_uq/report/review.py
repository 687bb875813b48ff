"""The page that shows a run's cases, the worst first."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from monai.data import MetaTensor

from monai_uq.base.colours import colour_of
from monai_uq.calibration.order import ACCEPT, review_order, structure_order
from monai_uq.cases.case import Case
from monai_uq.cases.patients import fingerprint_of
from monai_uq.io.fingerprints import FINGERPRINT_KEY, fingerprint
from monai_uq.io.images import source_of
from monai_uq.io.writer import new_file
from monai_uq.report.encoding import SCALES, figure, palette
from monai_uq.report.evidence import plot_evidence
from monai_uq.report.legend import LEGEND
from monai_uq.runs.columns import UNITS
from monai_uq.runs.inputs import write_inputs

logger = logging.getLogger(__name__)

# Up to this many structures have a column each. Of more, a case shows the worst few.
_MAX_COLUMNS, _NUM_WORST = 3, 5


def report_id(image: MetaTensor) -> int:
    """Nine digits that follow from the scan's voxels, so that a page which was passed on stays valid after a rerun."""
    scan = image.meta.get(FINGERPRINT_KEY) or fingerprint_of(Case("", (Path(source_of(image)),))) or fingerprint(image)
    return int(scan, 16) % (9 * 10**8) + 10**8


def review_paths(output_dir: Path) -> list[Path]:
    return [output_dir / "cases.csv", output_dir / "structures.csv", output_dir / "report.html"]


def write_review(
    entries: Mapping[str, Mapping[str, Any]],
    errors: Mapping[str, str],
    output_dir: Path,
    report_names: bool = False,
    num_pending: int = 0,
    cases: Mapping[str, Case] | None = None,
) -> None:
    """Write ``report.html``, and record the cases' files for the viewer.

    Args:
        entries: for each case its "row", its "structures" rows, "report_id", "views", the "scale" of their maps,
            "has_calibration", "min_dice" and "is_void", and any "unions" and "lesions";
            with labels also its "dice", "true_sizes" by label value and any "reliability".
        errors: why each of the other cases failed.
        report_names: show the cases' names and errors on the page. Otherwise it names nobody, and can be passed on.
        num_pending: the cases that other shards have yet to finish.
        cases: by name, with their files.
    """
    write_inputs(entries, cases or {}, output_dir)
    page_path = review_paths(output_dir)[-1]
    rows = [entry["row"] for entry in entries.values()]
    labels = dict(
        sorted({(row["label"], row["structure"]) for entry in entries.values() for row in entry["structures"]})
    )
    unions = {row["label"]: row["structure"] for entry in entries.values() for row in entry.get("unions", ())}
    titled = [(case if report_names else entry["report_id"], entry) for case, entry in entries.items()]
    ranked = sorted(titled, key=lambda pair: (review_order(pair[1]["row"]), pair[0]))
    columns = dict.fromkeys(column for row in rows for column in row)
    first = ranked[0][1] if ranked else {}
    loader = jinja2.PackageLoader("monai_uq.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "colour": colour_of, "worst": _worst}
    environment.tests["empty"] = _is_empty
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
        level=next((row["interval_level"] for row in rows if figure(row["interval_level"])), None),
        has_confidence=any(math.isfinite(row["confidence"]) for row in rows),
        uncalibrated=sum(not entry["has_calibration"] for entry in entries.values()),
        num_void=sum(entry["is_void"] for entry in entries.values()),
        num_accepted=sum(row["decision"] == ACCEPT for row in rows),
        has_expected_dice=any(math.isfinite(row["expected_dice"]) for row in rows),
        has_familiarity=any(math.isfinite(row["familiarity"]) for row in rows),
        powers=SCALES.get(first.get("scale", "")),
        gradient=",".join(f"#{colour.tobytes().hex()}" for colour in palette()),
        legend=LEGEND,
        max_columns=_MAX_COLUMNS,
        plots=plot_evidence([entry for _, entry in ranked]),
    )
    with new_file(page_path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    logger.info("Review the cases in %s.", page_path)


def _worst(structures: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return sorted(structures, key=structure_order)[:_NUM_WORST]


def _is_empty(row: Mapping[str, Any]) -> bool:
    return not any(size for column, size in row.items() if column.rpartition("_")[0] in UNITS)
