"""What held-out cases say about a segmentation model's probabilities and volumes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.calibration.key import fits
from monai_uq.calibration.outlines import fit_length
from monai_uq.calibration.temperature import fit_temperature
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, Guarantee


@dataclass(frozen=True)
class SegmentationCalibration:
    """The defaults change nothing, and mean uncalibrated.

    Attributes:
        temperature: divides the logits of the mean probability.
        interval_level: the share of true volumes that the intervals hold.
        interval_factors: for each "volume_K", how many times its spread the interval spans each way.
        num_cases: behind these figures.
        source: of the samples.
        spread_grid: where the undecided voxels were counted: "network", or "input" in weights of format 1.
        constant_unit: the name of a size, such as "volume_ml", if every spread is taken as 1 in that unit.
        always_present: the label values whose absence makes a case void.
        outline_length: over which the outlines' errors are alike, in mm or pixels. None is each structure's radius.
        key: what else the predictions were made with. The figures hold for no other.
        verdicts: a ``VerdictFit`` as plain values.
        margins: a ``MarginFit`` as plain values.
        measure_factors: as the ``interval_factors``, for diameters and the user's own measures.
    """

    temperature: float = 1.0
    interval_level: float = INTERVAL_LEVEL
    interval_factors: dict[str, float] = field(default_factory=dict)
    num_cases: int = 0
    source: str = ""
    spread_grid: str = "network"
    constant_unit: str = ""
    always_present: list[int] | None = None
    outline_length: float | None = None
    key: dict[str, Any] = field(default_factory=dict)
    verdicts: dict[str, Any] = field(default_factory=dict, repr=False)
    margins: dict[str, Any] = field(default_factory=dict)
    measure_factors: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, notes: Sequence[Mapping[str, Any]], patients: Sequence[int], guarantee: Guarantee
    ) -> "SegmentationCalibration":
        """From each case's "size_errors" in spreads, and any "losses" and "losses_by_length"."""
        units = sorted({note["constant_unit"] for note in notes})
        if len(units) > 1:
            raise InputError(f"The cases' sizes are {' and '.join(units)}. Calibrate on cases of one kind.")
        losses = [note["losses"] for note in notes if "losses" in note]
        temperature = fit_temperature(losses) if losses else 1.0
        by_length = [note["losses_by_length"] for note in notes if "losses_by_length" in note]
        return cls(
            temperature=temperature,
            outline_length=fit_length(by_length, temperature) if by_length else None,
            interval_level=guarantee.level,
            interval_factors=guarantee.bounds([note["size_errors"] for note in notes], patients),
            num_cases=len(notes),
            source=notes[0]["key"].get("source", ""),
            constant_unit=units[0],
            key=notes[0]["key"] | ({"unit": notes[0]["unit"]} if len({note["unit"] for note in notes}) == 1 else {}),
        )

    @property
    def whole_key(self) -> dict[str, Any]:
        own = {"unit": self.constant_unit, "source": self.source}
        return {name: value for name, value in own.items() if value} | self.key

    def for_prediction(self, key: Mapping[str, Any], size_name: str) -> "SegmentationCalibration":
        """Itself, or none if the prediction was made in another way or has sizes in another unit."""
        return self if fits(self.whole_key, {**key, "unit": size_name}) else SegmentationCalibration()

    def interval(self, name: str, size: float, spread: float) -> tuple[float, float]:
        """Both ends are NaN if the spread is, or if this size is not calibrated."""
        reach = spread * self.interval_factors.get(name, np.nan)
        return float(np.maximum(size - reach, 0.0)), float(size + reach)
