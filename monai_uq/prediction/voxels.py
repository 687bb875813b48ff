"""A prediction that labels voxels."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.input_grid import affine_of
from monai_uq.prediction.lesions import Lesion
from monai_uq.prediction.outlines import Box, BoxedMasks, BoxedProbability, draw_masks
from monai_uq.prediction.prediction import Outlined, Prediction
from monai_uq.prediction.structures import FoundStructure, Structure
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.top_classes import TopClasses

VARIANCES = ("aleatoric", "epistemic")
ENTROPIES = ("predictive_entropy", "expected_entropy", "mutual_information")
MAPS = ("prob", *VARIANCES, *ENTROPIES, "samples_spent")
# With more classes, a scan's probabilities take gigabytes.
MAX_SAVED_CLASSES = 16
# In place of a prediction's own, such as calibrated ones.
Probabilities = MetaTensor | TopClasses | None


class VoxelPrediction(Prediction):
    """Structures, the doubt about each, and maps.

    Attributes:
        activation: "softmax" if its classes exclude each other.
        frame: any tensor (C, *spatial) on the grid of the maps, which is the input's once they are put back.
        structures: in the order of their label values.
        structures_overlap: whether a voxel can be in two of them.
        regions: for a structure that is more than its own label value, the values in it.
        has_fixed_structures: False if they are whichever label values this case's label holds.
        has_samples: whether several samples were compared.
        voxel_size: of a voxel of the structures, in the unit of the grid's ``size_name``.
        doubt_voxel_size: of a voxel of their doubt.
        frame_voxel_size: of a voxel of the maps.
        top_classes: its probabilities on the grid of the maps, where they are too many for a "prob" map.
    """

    activation: Activation
    frame: MetaTensor
    structures: list[FoundStructure]
    structures_overlap: bool
    regions: dict[int, tuple[int, ...]]
    has_fixed_structures: bool
    has_samples: bool
    voxel_size: float
    doubt_voxel_size: float
    frame_voxel_size: float
    top_classes: TopClasses | None = None

    @property
    def has_doubt(self) -> bool:
        """False for one hard mask."""
        return True

    @abstractmethod
    def voxels_in_frame(self, structure: FoundStructure) -> np.ndarray:
        """Its flat indices on the grid of the maps, in rising order."""

    @abstractmethod
    def summed_variances(self) -> dict[str, float]:
        """Each variance that it has, summed over the doubt's voxels in which any structure is plausible."""

    @abstractmethod
    def lesions(self, structure: FoundStructure) -> list[Lesion]:
        """Return a row of ``lesions.csv`` for each separate piece of the structure."""

    def union_of(self, values: Sequence[int]) -> FoundStructure:
        """Its structures of these label values as one. Doubt about the borders between them does not count."""
        parts = [found for found in self.structures if found.value in values]
        voxels = np.unique(np.concatenate([np.zeros(0, dtype=np.int64), *(part.voxels for part in parts)]))
        return FoundStructure(0, voxels, self._doubt_of_union(parts, voxels), None)

    @abstractmethod
    def _doubt_of_union(self, parts: Sequence[FoundStructure], chosen: np.ndarray) -> Structure: ...

    def probability_in(self, value: int, box: Box) -> np.ndarray:
        """Of one structure, within bounds on the grid of the maps. It needs ``has_probabilities``."""
        channels: Any = self.map("prob")
        values = [found.value for found in self.structures]
        return channels.as_tensor()[values.index(value) - len(values)][box].numpy()

    def boxed_probabilities(self, probabilities: Probabilities = None) -> dict[int, BoxedProbability]:
        """Of each structure, on the grid of the maps. By default from its own "prob"."""
        map_: Any = self.map("prob") if probabilities is None else probabilities
        channels = without_metadata(map_)[-len(self.structures) :].numpy()
        return {
            found.value: BoxedProbability.of(channel) for found, channel in zip(self.structures, channels, strict=True)
        }

    @property
    def can_draw(self) -> bool:
        """Whether each structure has a probability to draw outlines from."""
        return self.has_probabilities

    def plausible_masks(
        self, rng: np.random.Generator, probabilities: Probabilities = None, length: float | None = None
    ) -> Iterator[BoxedMasks]:
        """A calibration gives its own ``probabilities``, and the ``length`` over which errors are alike."""
        if not self.can_draw:
            return
        structures, shape = self.boxed_probabilities(probabilities), tuple(self.frame.shape[1:])
        for masks in draw_masks(
            structures, shape, self.grid.spacing_or_pixels, length, self.activation == "softmax", rng
        ):
            yield {value: (structures[value].box, mask) for value, mask in masks.items()}

    def as_label(self, masks: BoxedMasks) -> MetaTensor:
        """In the form of "seg"."""
        seg = self.map("seg")
        assert seg is not None
        label = np.zeros(seg.shape, dtype=np.int32)
        values = [found.value for found in self.structures]
        # Where structures overlap in one channel, the smaller stays visible.
        for value, (box, mask) in sorted(masks.items(), key=lambda pair: -int(pair[1][1].sum())):
            if len(label) > 1:
                label[len(label) - len(values) + values.index(value)][box] = mask
            else:
                label[0][box][mask] = value
        if len(label) > max(len(values), 1):
            label[0] = ~label.any(axis=0)
        return MetaTensor(torch.from_numpy(label), meta=seg.meta)

    def outlined(self) -> Outlined:
        voxels = {structure.value: self.voxels_in_frame(structure) for structure in self.structures}
        return Outlined(voxels, tuple(self.frame.shape[1:]), affine_of(self.frame))

    def outlines(self) -> MetaTensor:
        """On the grid of the maps, each structure's place among them, from 1; or, if they overlap, a mask each."""
        return self.drawn([self.voxels_in_frame(structure) for structure in self.structures])

    def drawn(self, voxels: list[np.ndarray]) -> MetaTensor:
        """As :meth:`outlines`, of any flat indices for each structure."""
        as_masks = self.structures_overlap and len(voxels) <= MAX_SAVED_CLASSES
        drawn = np.zeros((max(len(voxels), 1) if as_masks else 1, *self.frame.shape[1:]), dtype=np.int16)
        for place, indices in enumerate(voxels):
            if as_masks:
                drawn[place].flat[indices] = 1
            else:
                drawn[0].flat[indices] = place + 1
        return MetaTensor(torch.from_numpy(drawn), affine=self.frame.affine)
