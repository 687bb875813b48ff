"""One case's maps as they were sampled, on the network's grid.

Doubt is measured here, where it does not depend on the scan's voxel size: interpolating a sharp edge onto a finer
grid makes voxels that only look undecided.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.settings import CalibrationKey
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.runs import KIND_KEY, SOURCE_KEY
from monai_uq.prediction.doubt import VoxelDoubt, is_in_doubt
from monai_uq.prediction.maps import CPU, on_device
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import votes_for

SAMPLED_KEY = "sampled"
# The source of maps that have no epistemic part.
ONE_SAMPLE = "one sample"


@dataclass(frozen=True, repr=False)
class SampledMaps:
    """The maps of one case, which lie on the CPU wherever they were sampled.

    This is the boundary between a model's device and everything that measures, calibrates and writes. The S
    structures are the classes but the background.

    Attributes:
        maps: "prob", the variances, "disagreement" and any others, each (C, *spatial) as in ``UncertaintyResult``.
            One sample has no "epistemic".
        votes: likewise.
        sampling: the part of the calibration's key that the inferer decides.
        way_back: to the input's grid, once it is known.
        device: resamples the maps. It is the CUDA device that they came from, if any, and else the CPU.
    """

    maps: dict[str, MetaTensor]
    votes: torch.Tensor
    sampling: CalibrationKey
    way_back: WayBack | None = None
    device: torch.device = CPU

    def __post_init__(self) -> None:
        if self.votes.is_cuda:
            object.__setattr__(self, "device", self.votes.device)
        object.__setattr__(self, "maps", {name: on_device(map_, CPU) for name, map_ in self.maps.items()})
        object.__setattr__(self, "votes", on_device(self.votes, CPU))

    @property
    def probabilities(self) -> MetaTensor:
        return self.maps["prob"]

    @property
    def frame(self) -> MetaTensor:
        """Any map (C, *spatial), for its grid and its metadata."""
        return self.probabilities

    @property
    def activation(self) -> Activation:
        return self.probabilities.meta[KIND_KEY]

    @property
    def source(self) -> str:
        return self.frame.meta.get(SOURCE_KEY, "")

    @property
    def num_classes(self) -> int:
        return len(self.probabilities)

    @property
    def num_structures(self) -> int:
        return self.num_classes - (self.activation == "softmax")

    @cached_property
    def outcomes(self) -> np.ndarray:
        """(*spatial): the likeliest class or, with bit ``s`` for each sigmoid channel ``s``, those above a half."""
        if self.activation == "softmax":
            return self._probabilities.max(dim=0).indices.numpy()
        outcomes = np.zeros(self._probabilities.shape[1:], dtype=np.int64)
        for bit, channel in enumerate(self._probabilities.numpy()):
            outcomes |= (channel > 0.5).astype(np.int64) << bit
        return outcomes

    def structure(self, index: int) -> VoxelDoubt:
        """Return the doubt about one of the network's structures, counted from 0."""
        return self._within_scan(self._structure(index))

    def _structure(self, index: int) -> VoxelDoubt:
        of_structures = self._probabilities[len(self.probabilities) - self.num_structures :]
        probability, votes = of_structures[index].numpy(), votes_for(index, self._votes, of_structures).numpy()
        if self.activation == "sigmoid":
            return self._of_maps(probability > 0.5, probability, votes, self._disagreement[index])
        return self._of_maps(self.outcomes == index + 1, probability, votes)

    def union(self, outcomes: Sequence[int]) -> VoxelDoubt:
        """Return the doubt about several classes, or combinations of sigmoid channels, that share a label value."""
        return self._within_scan(self._union(outcomes))

    def union_of_structures(self, indices: Sequence[int]) -> VoxelDoubt:
        """Where any of several of the S is."""
        if self.activation == "softmax":
            return self.union([index + 1 for index in indices])
        # Which samples agree across channels is not kept. Structures that overlap mostly lie within one another.
        probability, votes = (part[list(indices)].amax(dim=0).numpy() for part in (self._probabilities, self._votes))
        differing = self._disagreement[list(indices)].max(axis=0) * (votes < 1)
        return self._within_scan(self._of_maps(probability > 0.5, probability, votes, differing))

    def _union(self, outcomes: Sequence[int]) -> VoxelDoubt:
        mask = np.isin(self.outcomes, outcomes)
        if self.activation == "softmax":
            of_structures = self._probabilities[1:]
            votes = sum((self._votes_for_class(k, of_structures) for k in outcomes), torch.zeros(mask.shape)).clamp(
                0, 1
            )
            return self._of_maps(mask, self._probabilities[list(outcomes)].sum(dim=0).numpy(), votes.numpy())
        # Which samples agree across channels is not kept, so the channels count as independent.
        probability, shares = (_chance_of(outcomes, part.numpy()) for part in (self._probabilities, self._votes))
        return self._of_maps(mask, probability, shares, 2 * shares * (1 - shares))

    def _of_maps(
        self, mask: np.ndarray, probability: np.ndarray, votes: np.ndarray, differing: np.ndarray | None = None
    ) -> VoxelDoubt:
        """Return the doubt in maps that are each (*spatial). For a softmax, ``differing`` follows from the votes."""
        voxels = np.flatnonzero(is_in_doubt(mask, probability, votes))
        mask, probability, votes = (map_.ravel()[voxels] for map_ in (mask, probability, votes))
        differing = self._differing(voxels, votes) if differing is None else differing.ravel()[voxels]
        return VoxelDoubt(tuple(self.frame.shape[1:]), voxels, mask, probability, votes, differing)

    def _differing(self, voxels: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Shares a softmax's disagreement out among its classes, by the variance f (1 - f) of each one's votes.

        In one window of T independent samples the factor is 2 T / (T - 1). It is less where windows differ, which is
        no sampling's doing.
        """
        differing, split = np.zeros_like(votes), (votes > 0) & (votes < 1)
        shares = self._votes_at(voxels[split])
        variance = (shares * (1 - shares)).sum(axis=0).clip(min=1e-12)
        differing[split] = votes[split] * (1 - votes[split]) * 2 * self._disagreement.ravel()[voxels[split]] / variance
        return differing

    def _votes_at(self, voxels: np.ndarray) -> np.ndarray:
        """Return the votes (classes, N), the background among them, in any order."""
        shares = self._votes.flatten(1)[:, voxels].numpy()
        return np.vstack([shares, (1 - shares.sum(axis=0)).clip(min=0)])

    def _within_scan(self, structure: VoxelDoubt) -> VoxelDoubt:
        """Without its voxels in the padding, which lie wholly outside the scan."""
        if self.way_back is None or self.way_back.moving_steps or "spatial_shape" not in self.frame.meta:
            return structure
        corners = np.array(list(np.ndindex(*[2] * len(structure.shape)))) * (np.array(structure.shape) - 1)
        if not self._lie_outside_scan(corners.T).any():
            return structure
        outside = self._lie_outside_scan(np.unravel_index(structure.voxels, structure.shape))
        return structure.without(outside) if outside.any() else structure

    def _lie_outside_scan(self, indices: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
        """Return whether each voxel lies wholly outside the scan, given their indices (n,) along each axis."""
        to_scan = np.linalg.solve(loaded_affine(self.frame), affine_of(self.frame))
        outside = np.zeros(len(indices[0]), dtype=bool)
        for row, size in zip(to_scan, self.frame.meta["spatial_shape"], strict=False):
            position = sum(step * index for step, index in zip(row, indices, strict=False)) + row[3]
            reach = (int(size) + np.abs(row[: len(indices)]).sum()) / 2
            outside |= np.abs(position - (int(size) - 1) / 2) > reach - 1e-3
        return outside

    def _votes_for_class(self, class_index: int, of_structures: torch.Tensor) -> torch.Tensor:
        return votes_for(class_index - 1, self._votes, of_structures) if class_index else 1 - self._votes.sum(dim=0)

    @cached_property
    def _probabilities(self) -> torch.Tensor:
        return without_metadata(self.probabilities)

    @cached_property
    def _votes(self) -> torch.Tensor:
        return without_metadata(self.votes).clamp(0, 1)

    @cached_property
    def _disagreement(self) -> np.ndarray:
        return without_metadata(self.maps["disagreement"]).numpy()


def _chance_of(outcomes: Sequence[int], channels: np.ndarray) -> np.ndarray:
    total = np.zeros_like(channels[0])
    for outcome in outcomes:
        total += np.prod([chance if outcome >> bit & 1 else 1 - chance for bit, chance in enumerate(channels)], axis=0)
    return total
