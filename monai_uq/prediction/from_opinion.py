"""One hard mask, with the doubt that a second opinion casts on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.regions import Voxels, joined
from monai_uq.base.settings import CalibrationKey
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt
from monai_uq.prediction.from_masks import MaskPrediction
from monai_uq.prediction.lesions import places_of
from monai_uq.prediction.voxel_sets import number_pieces, positions_among

# The names of its maps: how far the second opinion contradicts the mask, and the label that it would give.
DISAGREEMENT, OPINION = "disagreement", "second_opinion"
# A voxel counts as disputed with its disagreement to this power: half at 0.96, and next to nothing below 0.8.
_FIRMNESS = 16


@dataclass(frozen=True)
class SparseProbability:
    """The ``values`` (N,) of a probability at some ``voxels``, as flat indices in rising order. Elsewhere it is 0."""

    voxels: np.ndarray
    values: np.ndarray

    @classmethod
    def nowhere(cls) -> Self:
        return cls(joined(()), np.zeros(0, dtype=np.float32))

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """Return it at flat indices in rising order, which hold all of its own."""
        values = np.zeros(len(voxels), dtype=np.float32)
        values[positions_among(voxels, self.voxels)] = self.values
        return values


@dataclass(frozen=True)
class Dispute:
    """Where the second opinion firmly contradicts the mask of one structure.

    Attributes:
        size: of the disputed voxels, in the unit of the structure's size.
        index: a voxel (i, j, k) in the middle of their weightiest patch, or None if the two labels are equal.
    """

    size: float
    index: Sequence[int] | None


class OpinionPrediction(MaskPrediction):
    """The label is the mask, unchanged. The mask and the second opinion count as two samples of it.

    So a structure's confidence is their Dice, and a voxel's probability is the mean of theirs.

    Args:
        opinions: the second opinion's probability of each structure, by label value.
    """

    def __init__(
        self,
        image: MetaTensor,
        masks: Voxels,
        opinions: Mapping[int, SparseProbability],
        names: Mapping[int, str],
        are_exclusive: bool,
        key: CalibrationKey,
        regions: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__(image, [masks], names, are_exclusive, key, regions)
        self.has_doubt = self.has_samples = True
        self.opinions = {value: opinions.get(value) or SparseProbability.nowhere() for value in names}
        self.parts = [
            LabelPart(part.value, part.voxels, self._doubt_of_union([part], part.voxels), part.channel)
            for part in self.parts
        ]

    @cached_property
    def disputes(self) -> dict[int, Dispute]:
        """The dispute about each structure, by its label value."""
        return {part.value: self._dispute(part) for part in self.parts}

    def _own_map(self, name: str) -> MetaTensor | None:
        if name == OPINION:
            theirs = {value: opinion.voxels[opinion.values > 0.5] for value, opinion in self.opinions.items()}
            return self._as_label(theirs)
        if name == DISAGREEMENT:
            return self._disagreement_map
        return super()._own_map(name) if name == "seg" else None

    @cached_property
    def _disagreement_map(self) -> MetaTensor:
        largest = np.zeros(math.prod(self.shape), dtype=np.float32)
        for part in self.parts:
            largest[part.doubt.voxels] = np.maximum(largest[part.doubt.voxels], self._disagreement(part))
        return self._as_map(largest[None], "disagreement")

    def _summed_variances(self) -> dict[str, float]:
        return {}

    def _doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt:
        opinions = [self.opinions[part.value] for part in parts]
        held = joined([voxels, *(opinion.voxels for opinion in opinions)])
        combine = np.maximum if self.structures_overlap else np.add
        probability = np.zeros(len(held), dtype=np.float32)
        for opinion in opinions:
            probability = combine(probability, opinion.at(held)).clip(max=1)
        mask = SparseProbability(voxels, np.ones(len(voxels), dtype=np.float32)).at(held)
        theirs = (probability > 0.5).astype(np.float32)
        return VoxelDoubt(self.shape, held, mask > 0, (mask + probability) / 2, (mask + theirs) / 2, abs(mask - theirs))

    def _disagreement(self, part: LabelPart) -> np.ndarray:
        """Return how far the second opinion's probability lies from the mask, at the voxels of a structure's doubt."""
        return np.abs(self.opinions[part.value].at(part.doubt.voxels) - part.doubt.mask)

    def _dispute(self, part: LabelPart) -> Dispute:
        disagreement = self._disagreement(part)
        # Half of the differing voxels are enough to show the place, and leave out the rims that would join all patches.
        differing = disagreement[disagreement > 0.5]
        if not len(differing):
            return Dispute(0.0, None)
        is_firm = disagreement >= np.median(differing)
        voxels = part.doubt.voxels[is_firm]
        patches = number_pieces(voxels, self.shape)
        weightiest = np.bincount(patches, disagreement[is_firm].astype(float) ** _FIRMNESS).argmax()
        size = float((differing**_FIRMNESS).sum()) * self.voxel_size
        return Dispute(size, places_of([voxels[patches == weightiest]], self)[0].index)
