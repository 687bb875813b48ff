"""A prediction's regions beside one rater's truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monai_uq.base.regions import Region, joined
from monai_uq.metrics.distances import outline_scores
from monai_uq.metrics.overlap import dice_of_indices, mean_of_defined
from monai_uq.metrics.raters import iou_distances
from monai_uq.metrics.surface_errors import SurfaceErrors, TrueSurface, measure_surface
from monai_uq.prediction.map_scores import MapScores
from monai_uq.prediction.prediction import Prediction


@dataclass(frozen=True)
class Truth:
    """One rater's label, on the grid of a prediction's maps.

    Attributes:
        voxels: for each label value that was outlined, its flat indices in rising order.
        surface: the same as a surface model needs it.
        ignored: the flat indices of the voxels that the rater has left undecided. With any, only the Dice is scored.
    """

    voxels: Mapping[int, np.ndarray] = field(repr=False)
    surface: TrueSurface | None = field(default=None, repr=False)
    ignored: np.ndarray = field(default_factory=lambda: joined(()), repr=False)

    @property
    def is_whole(self) -> bool:
        """Whether every voxel is outlined, so that the true sizes and outlines are known."""
        return not len(self.ignored)


@dataclass(frozen=True)
class Comparison:
    """A prediction and the truths of all its raters. A figure is NaN, or missing, where no rater has outlined."""

    prediction: Prediction
    truths: Sequence[Truth]
    surface_tolerance: float = 1.0
    _dices: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    _distances: dict[str, dict[str, float]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def structures(self) -> list[Region]:
        """The structures that some rater has outlined. One that only the truth holds is an empty region."""
        return self.prediction.structures_of(dict.fromkeys(value for truth in self.truths for value in truth.voxels))

    @cached_property
    def whole_truths(self) -> list[Truth]:
        """The truths that leave no voxel undecided."""
        return [truth for truth in self.truths if truth.is_whole]

    def true_voxels(self, region: Region) -> list[np.ndarray]:
        """Return the true flat indices of a structure or a union, from each rater who has outlined all of it."""
        return self._voxels_in(self.whole_truths, region)

    def _pairs(self, region: Region) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return for each rater of a region its predicted and its true flat indices, among those that were outlined."""
        return [
            (region.voxels if truth.is_whole else np.setdiff1d(region.voxels, truth.ignored, assume_unique=True), true)
            for truth in self.truths
            for true in self._voxels_in([truth], region)
        ]

    def _voxels_in(self, truths: Sequence[Truth], region: Region) -> list[np.ndarray]:
        parts = set(region.values) & set(self.prediction.values) if region.kind == "union" else {region.value}
        raters = [truth.voxels for truth in truths if parts <= truth.voxels.keys()]
        if region.kind == "union":
            return [joined(voxels[value] for value in region.values if value in voxels) for voxels in raters]
        return [voxels[region.value] for voxels in raters if region.kind == "structure"]

    def true_sizes(self, region: Region) -> list[float]:
        """Return those raters' sizes, in the unit of the region's own."""
        return [len(voxels) * self.prediction.voxel_size for voxels in self.true_voxels(region)]

    def dice(self, region: Region) -> float:
        """Return the mean Dice over its raters, on the voxels that each has outlined. Two empty masks have Dice 1."""
        if region.id not in self._dices:
            dices = (dice_of_indices(predicted, true) for predicted, true in self._pairs(region))
            self._dices[region.id] = mean_of_defined(dices)
        return self._dices[region.id]

    def is_there(self, region: Region) -> bool:
        """Whether the region has a truth, and the prediction or a rater holds it."""
        return any(
            len(true) or (region.is_found and (len(predicted) or not len(region.voxels)))
            for predicted, true in self._pairs(region)
        )

    @cached_property
    def mean_dice(self) -> float:
        """The mean over each rater's structures, and then over the raters. It counts those that are rightly absent."""
        if len(self.truths) > 1:
            return mean_of_defined(Comparison(self.prediction, [truth]).mean_dice for truth in self.truths)
        return mean_of_defined(map(self.dice, self.structures))

    def distances(self, region: Region) -> dict[str, float]:
        """Return the raters' mean HD95 and surface Dice by their columns' names, in mm or else in pixels."""
        grid, shape, raters = self.prediction.grid, self.prediction.shape, self.true_voxels(region)
        if raters and region.id not in self._distances:
            # Maps that were never put back have voxels of another size.
            spacing = grid.spacing if shape == grid.shape[: len(shape)] else np.asarray(self.prediction.frame.pixdim)
            spacing = spacing if grid.measured_axes else np.ones(3)
            pairs = [outline_scores(region.voxels, true, shape, spacing, self.surface_tolerance) for true in raters]
            names = "hd95_mm" if grid.measured_axes else "hd95_pixels", "surface_dice"
            self._distances[region.id] = dict(zip(names, np.mean(pairs, axis=0).tolist(), strict=True))
        return self._distances.get(region.id, {})

    @cached_property
    def of_maps(self) -> list[MapScores]:
        """The prediction's probabilities and variances beside each rater's truth."""
        return [MapScores(self.prediction, truth.voxels) for truth in self.whole_truths]

    @cached_property
    def typical_truth(self) -> Truth | None:
        """That of the rater who agrees best with the others, to show in pictures."""
        if len(self.truths) < 2:
            return next(iter(self.truths), None)
        raters = [truth.voxels for truth in self.truths]
        return self.truths[iou_distances(raters, [region.value for region in self.structures]).sum(axis=1).argmin()]

    @cached_property
    def surface_errors(self) -> SurfaceErrors | None:
        """The errors of a surface's vertices against all raters, or None for a model that labels voxels."""
        surface = self.prediction.surface
        of_raters = [measure_surface(surface, truth.surface) for truth in self.truths if surface and truth.surface]
        return SurfaceErrors.of_raters(of_raters) if of_raters else None
