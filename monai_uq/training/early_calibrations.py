"""Migrating the calibrations of version 0.1.0, which do not say how their cases were sampled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.inferers import SlidingWindowInferer

from monai_uq.base.files import checksum
from monai_uq.base.settings import is_on, settings_of
from monai_uq.io.receipts import read_versioned

# The defaults of that version's configs, where the weights' own settings do not give them.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "hippocampus_uq": {"num_samples": 20, "overlap": 0.25, "tolerance": 0},
    "stroke_lesion_uq": {"tolerance": 0.08},
}


def key_of_early_calibration(kind: str, fit: Mapping[str, Any], spec: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """From the record of the run that wrote the weights at ``path``. Without it, that run had the defaults."""
    record = read_versioned(path.with_name("run.json"), 1)
    is_theirs = path.is_file() and checksum(path) in record.get("outputs", {}).values()
    recorded = record.get("settings", {}) if is_theirs else {}
    settings = _DEFAULTS.get(spec["bundle"], {}) | spec["settings"] | recorded
    if kind == "surface":
        can_locate = settings.get("network", {}).get("backbone") == "template"
        return {"locate": is_on(settings.get("locate", can_locate))} if "pixel_size" in settings else {}
    if not {"num_samples", "roi_size", "overlap", "tolerance"} <= settings.keys():
        return {}
    if fit.get("source") == "augmentation":
        settings |= {"num_samples": recorded.get("num_samples", 8), "tolerance": 0}
    if settings.get("variance_head"):
        settings["tolerance"] = 0
    windows = SlidingWindowInferer(settings["roi_size"], overlap=settings["overlap"], mode="gaussian")
    return {"num_samples": settings["num_samples"], "tolerance": settings["tolerance"], "windows": settings_of(windows)}
