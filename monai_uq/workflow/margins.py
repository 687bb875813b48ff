"""A case's margins: what a calibration notes of them, and their masks, widths and scores."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.calibration.margins import MarginFit
from monai_uq.io.map_files import write_map
from monai_uq.metrics.raters import pool_raters
from monai_uq.prediction.margins import Depths, box_around, mask_in_box
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.voxels import VoxelPrediction


def margin_names(fit: MarginFit) -> list[str]:
    return [f"{side}_{value}" for value in fit.depths for side in ("inner", "outer")]


class CaseMargins:
    """Only a structure that was found, and for which ``fit`` has a depth, has margins."""

    def __init__(self, prediction: Prediction, fit: MarginFit) -> None:
        self.prediction, self.fit = prediction, fit
        self.outlined, self.spacing = prediction.outlined(), prediction.grid.spacing_or_pixels
        self.found = [value for value, voxels in self.outlined.voxels.items() if len(voxels)]

    @classmethod
    def calibration_note(cls, prediction: Prediction, raters: Sequence[TrueVoxels], share: float) -> dict[str, Any]:
        margins = cls(prediction, MarginFit(share=share, uses_probabilities=prediction.has_probabilities))
        depths = {
            str(value): [margins.needed_depth(value, voxels) for voxels in of_raters]
            for value, of_raters in pool_raters(raters).items()
            if value in margins.found
        }
        return {"depths": depths, "uses_probabilities": prediction.has_probabilities}

    def needed_depth(self, value: int, true_voxels: np.ndarray) -> float:
        shape = self.outlined.shape
        box = box_around(np.concatenate([self.outlined.voxels[value], true_voxels]), shape, 1)
        return self._depths(value, box).needed_for(mask_in_box(true_voxels, shape, box), self.fit.share)

    def write(self, output_dir: Path, case: str) -> None:
        seg: Any = self.prediction.map("seg")
        for value, depth in self._calibrated.items():
            depths = self._depths_within_reach(value)
            for side, margin in depths.margins(depth).items():
                mask = np.zeros(self.outlined.shape, dtype=np.uint8)
                mask[depths.box] = margin
                write_map(MetaTensor(torch.from_numpy(mask[None]), meta=seg.meta), output_dir, case, f"{side}_{value}")

    def structure_columns(self, value: int) -> dict[str, float]:
        """Those of ``structures.csv``."""
        if value not in self._calibrated:
            return {}
        unit = "mm" if self.prediction.grid.measured_axes else "pixels"
        widths = self._depths_within_reach(value).mean_widths(self._calibrated[value])
        return {f"{side}_margin_{unit}": width for side, width in widths.items()} | {"margin_share": self.fit.share}

    def scores(self, truth: TrueVoxels) -> dict[str, float]:
        return {
            f"margin_{value}_coverage": float(self.needed_depth(value, truth[value]) <= depth)
            for value, depth in self._calibrated.items()
            if value in truth
        }

    @cached_property
    def _calibrated(self) -> dict[int, float]:
        if self.fit.uses_probabilities and not self.prediction.has_probabilities:
            return {}
        return {value: self.fit.depths[str(value)] for value in self.found if str(value) in self.fit.depths}

    def _depths_within_reach(self, value: int) -> Depths:
        """No voxel's depth is less than its distance, so this box holds the outer mask."""
        shape = self.outlined.shape
        padding = np.ceil(self._calibrated[value] / self.spacing[: len(shape)]).astype(int) + 1
        return self._depths(value, box_around(self.outlined.voxels[value], shape, padding))

    def _depths(self, value: int, box: tuple[slice, ...]) -> Depths:
        probability = None
        if self.fit.uses_probabilities and isinstance(self.prediction, VoxelPrediction):
            # Before any temperature, which is not yet known when the depths are fitted.
            probability = self.prediction.probability_in(value, box)
        return Depths.of(self.outlined.voxels[value], self.outlined.shape, self.spacing, probability, box)
