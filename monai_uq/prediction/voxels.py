"""A prediction that labels voxels."""

import copy
import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.regions import Mask, Region, joined
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY
from monai_uq.prediction.confidence import expected_by_default
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt, ratio
from monai_uq.prediction.maps import REDUCTION_KEY, tagged
from monai_uq.prediction.outlines import draw_masks
from monai_uq.prediction.prediction import ENTROPIES, VARIANCES, Prediction
from monai_uq.prediction.probabilities import Probabilities
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import entropy


class VoxelPrediction(Prediction):
    """Three grids meet here: the label's gives the sizes, the network's the doubt, and that of the maps the voxels.

    Attributes:
        activation: "softmax" if its classes exclude each other.
        parts: its structures in the label, in the order of their values.
        has_doubt: False for one hard mask.
        has_samples: whether several samples were compared.
        label_voxel_size: of a voxel of the parts, in the unit of the sizes.
        doubt_voxel_size: of a voxel of their doubt.
        untempered: the model's own prediction, if this one has a temperature.
        outline_length: over which its outlines' errors are alike, if that is calibrated.
    """

    activation: Activation
    parts: list[LabelPart]
    has_doubt = True
    has_samples: bool
    label_voxel_size: float
    doubt_voxel_size: float
    untempered: "VoxelPrediction | None" = None
    outline_length: float | None = None

    @cached_property
    def regions(self) -> list[Region]:  # type: ignore[override]
        return [
            self._region("structure", self.name_of(part.value), (part.value,), part.voxels, part.doubt)
            for part in self.parts
        ]

    @property
    def expected_by_default(self) -> Collection[int]:
        return expected_by_default(self.values, self.activation == "softmax")

    @property
    def can_draw(self) -> bool:
        return self.probabilities is not None

    def map(self, name: str) -> MetaTensor | None:
        if self.untempered is None:
            return self._own_map(name)
        is_tempered = name in ("prob", *VARIANCES, *ENTROPIES) and name in self._tempered_maps
        return self._tempered_maps[name] if is_tempered else self.untempered.map(name)

    def mean_variances(self) -> dict[str, float]:
        """Return each summed over the doubtful voxels, and divided by the number of those that are marked."""
        summed, marked = self._summed_variances(), sum(region.size for region in self.regions) / self.doubt_voxel_size
        return {name: ratio(summed.get(name, math.nan), marked) for name in VARIANCES}

    def union(self, name: str, values: tuple[int, ...]) -> Region:
        parts = [part for part in self.parts if part.value in values]
        voxels = joined(part.voxels for part in parts)
        return self._region("union", name, values, voxels, self._doubt_of_union(parts, voxels))

    def tempered(self, temperature: float, outline_length: float | None) -> Self:
        tempered = copy.copy(self)
        tempered.regions, tempered.outline_length = self.regions, outline_length
        if temperature != 1 and self.probabilities is not None:
            tempered.probabilities, tempered.untempered = self.probabilities.at_temperature(temperature), self
        return tempered

    def outlines(self, rng: np.random.Generator) -> Iterator[list[Mask]]:
        if not self.can_draw:
            return
        boxed, spacing = self.boxed_probabilities(), self.grid.spacing_or_pixels
        for masks in draw_masks(boxed, self.shape, spacing, self.outline_length, self.activation == "softmax", rng):
            yield [Mask(value, boxed[value].box, inside) for value, inside in masks.items()]

    @abstractmethod
    def _own_map(self, name: str) -> MetaTensor | None:
        """Return a map without any temperature."""

    @abstractmethod
    def _summed_variances(self) -> dict[str, float]:
        """Return each variance that it has, summed over the doubt's voxels in which any structure is plausible."""

    @abstractmethod
    def _doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt: ...

    def _in_frame(self, voxels: np.ndarray) -> np.ndarray:
        """Return the flat indices on the grid of the maps that lie in these voxels of the label."""
        return voxels

    def _region(
        self,
        kind: Literal["structure", "union"],
        name: str,
        values: tuple[int, ...],
        voxels: np.ndarray,
        doubt: VoxelDoubt,
    ) -> Region:
        size = len(voxels) * self.label_voxel_size
        summary = doubt.summary(size, self.doubt_voxel_size, self.has_samples) if self.has_doubt else None
        return Region(kind, name, values, self._in_frame(voxels), size, summary)

    @cached_property
    def _tempered_maps(self) -> dict[str, MetaTensor]:
        """The variances and the entropies are stretched to their new totals, and keep their two shares."""
        assert self.untempered
        maps = {
            name: map_ for name in ("prob", *VARIANCES, *ENTROPIES) if (map_ := self.untempered.map(name)) is not None
        }
        both: list[Probabilities] = [own for own in (self.untempered.probabilities, self.probabilities) if own]
        tempered = {}

        def stretch(names: Sequence[str], before: torch.Tensor, after: torch.Tensor) -> None:
            factor = (after / before).where(before > 0, 1)
            for name in names:
                tempered[name] = tagged(without_metadata(maps[name]) * factor, maps[name], "variance")

        if variances := [name for name in VARIANCES if name in maps and maps[name].meta[KIND_KEY] == "variance"]:
            reduction = maps[variances[0]].meta.get(REDUCTION_KEY, "summary")
            stretch(variances, *(own.total_variance(reduction) for own in both))
        if dense := [own.dense for own in both if own.dense is not None]:
            tempered["prob"] = tagged(dense[1], maps["prob"], self.activation)
            if entropies := [name for name in ENTROPIES if name in maps]:
                stretch(entropies, *(entropy(own[None], self.activation)[0] for own in dense))
        return tempered
