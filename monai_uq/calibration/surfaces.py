"""Calibrating a surface model's regions, sizes and ejection fraction."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from monai_uq.calibration import ejection
from monai_uq.calibration.key import fits
from monai_uq.metrics.surface_errors import SurfaceErrors
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.uncertainty.conformal import Guarantee

logger = logging.getLogger(__name__)


def fit_surfaces(
    notes: Sequence[Mapping[str, Any]], patients: Sequence[int], guarantee: Guarantee
) -> SurfaceCalibration:
    """From each uncalibrated case's "errors", as plain ``SurfaceErrors``, its "phase" and its "key"."""
    cases, sizes = [SurfaceErrors.from_plain(note["errors"]) for note in notes], _pooled_sizes(notes, patients)
    calibration = SurfaceCalibration.fit(
        np.concatenate([case.squared_radii for case in cases]),
        np.concatenate([case.squared_errors for case in cases]),
        cases[0].dims,
        {name: np.abs(rows[:, 0] - rows[:, 2]) / rows[:, 1].clip(min=1e-9) for name, rows in sizes.items()},
        guarantee.level,
        guarantee.confidence,
        {name: rows[:, 3].tolist() for name, rows in sizes.items()},
    )
    left_out = ", ".join(sorted(set(sizes) - set(calibration.interval_factors)))
    if left_out:
        message = "The intervals of %s stay uncalibrated: they need %d patients."
        logger.warning(message, left_out, guarantee.patients_needed)
    key = dict(notes[0]["key"])
    return replace(calibration, num_members=key.pop("num_members"), key=key)


def for_surface(calibration: SurfaceCalibration, key: Mapping[str, Any]) -> SurfaceCalibration:
    """``calibration``, or none if the prediction was made in another way."""
    return calibration if fits(calibration.whole_key, key) else SurfaceCalibration()


def _pooled_sizes(notes: Sequence[Mapping[str, Any]], patients: Sequence[int]) -> dict[str, np.ndarray]:
    """For each area, volume and any ejection fraction, rows of prediction, standard deviation, truth and patient."""
    sizes: dict[str, list[list[float]]] = {name: [] for name in notes[0]["errors"]["sizes"]}
    for note, patient in zip(notes, patients, strict=True):
        for name, rows in () if note["has_failed"] else note["errors"]["sizes"].items():
            sizes[name] += [[*row, patient] for row in rows]
    number_of = {note["phase"][0]: patient for note, patient in zip(notes, patients, strict=True)}
    fractions = ejection.ejection_fractions(
        (note["phase"] for note in notes), {note["phase"][0] for note in notes if note["has_failed"]}
    )
    if fractions:
        sizes[ejection.NAME] = [[*row, number_of[name]] for name, row in fractions.items()]
    return {name: np.reshape(rows, (-1, 4)) for name, rows in sizes.items()}
