"""The ranked table of a run's cases, and the page that shows it."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from monai_uq.base.files import atomic_path
from monai_uq.io.tables import write_csv
from monai_uq.report.encoding import SCALES, palette
from monai_uq.report.evidence import plot_evidence

logger = logging.getLogger(__name__)

_OUTLINE_COLOURS = ("#00e5ff", "#7cff4f", "#ff9df5", "#ffb300", "#9fa8ff", "#ffffff")


def write_review(
    entries: Mapping[str, Mapping[str, Any]], errors: Mapping[str, str], names: Mapping[int, str], output_dir: Path
) -> None:
    """Write ``cases.csv``, ``report.html`` and, if the entries have "lesions", ``lesions.csv``.

    Args:
        entries: for each case its "row", "views" and the "scale" of their maps; with labels also its "dice",
            "true_volumes" and "reliability".
        errors: why each of the other cases failed.
        names: of the label values.
    """
    failed = [{"case": case, "error": error} for case, error in errors.items()]
    rows = [{"case": case, **entry["row"]} for case, entry in entries.items()]
    write_csv([*rows, *failed], output_dir / "cases.csv", columns=("case", "confidence"))
    if any("lesions" in entry for entry in entries.values()):
        lesions = [{"case": case, **lesion} for case, entry in entries.items() for lesion in entry["lesions"]]
        write_csv(lesions, output_dir / "lesions.csv", columns=("case", "label", "voxels", "volume_ml"))
    ranked = dict(sorted(entries.items(), key=lambda pair: pair[1]["row"]["confidence"]))
    columns = dict.fromkeys(column for row in rows for column in row)
    values = [int(it.removeprefix("confidence_")) for it in columns if it.startswith("confidence_")]
    first = next(iter(ranked.values()), {})
    loader = jinja2.PackageLoader("monai_uq.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = _figure
    page = environment.get_template("review.html").render(
        entries=ranked,
        errors=errors,
        labels={value: names.get(value, f"label {value}") for value in values},
        columns=columns,
        first=first,
        uncalibrated=sum(not row["calibrated"] for row in rows),
        powers=SCALES.get(first.get("scale", "")),
        gradient=",".join(f"#{colour.tobytes().hex()}" for colour in palette()),
        colours=_OUTLINE_COLOURS,
        plots=plot_evidence(list(ranked.values())),
    )
    with atomic_path(output_dir / "report.html") as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    logger.info("Review the cases in %s.", output_dir / "report.html")


def _figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    if not math.isfinite(value):
        return ""
    return f"{value:.{max(0, min(4, 2 - math.floor(math.log10(abs(value) or 100))))}f}"
