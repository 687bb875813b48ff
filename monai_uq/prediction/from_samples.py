"""The prediction of a model that gives probabilities: its sampled maps, and the label that the user gets."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.input_maps import move_maps
from monai_uq.prediction.lesions import LabelFrame, Lesion, list_lesions
from monai_uq.prediction.maps import CPU, label_of, on_device
from monai_uq.prediction.prediction import CalibrationKey
from monai_uq.prediction.sampled import SampledMaps
from monai_uq.prediction.structures import FoundStructure, Structure
from monai_uq.prediction.voxels import ENTROPIES, VARIANCES, VoxelPrediction


class SampledPrediction(VoxelPrediction):
    """Its maps are put back on the input's grid when they are asked for.

    Args:
        image: as the network saw it.
        label: the one that the user gets. By default the likeliest class on the input's grid.
        labels: name of each label value. Class ``k`` of that default label has the ``k``-th smallest.
        channel_names: of the network's structures, for label values that ``labels`` does not name.
        maps: those that lie where they should already.
        key: what is known beyond the way of sampling.
    """

    def __init__(
        self,
        image: MetaTensor,
        sampled: SampledMaps,
        label: FinalLabel | None = None,
        labels: Mapping[int, str] | None = None,
        channel_names: Sequence[str] = (),
        maps: Mapping[str, MetaTensor] | None = None,
        key: CalibrationKey | None = None,
    ) -> None:
        self.sampled, self.activation = sampled, sampled.activation
        self._maps = {name: on_device(map_, CPU) for name, map_ in (maps or {}).items()}
        self.key = sampled.sampling | (key or {})
        self.image = self._shown(on_device(torch.as_tensor(image), CPU))
        if label is None:
            values = sorted({0, *labels}) if labels else None
            label = FinalLabel(self._default_label(values), sampled, structure_values=values and values[1:])
        self.label, self.structures, self.regions = label, label.structures, dict(label.regions)
        self.names = {
            found.value: channel_names[found.channel]
            for found in self.structures
            if found.channel is not None and found.channel < len(channel_names)
        } | {value: name for value, name in (labels or {}).items() if value}
        self.structures_overlap = len(label.values) > 1 and self.activation == "sigmoid"
        self.structures_overlap |= bool(self.regions)
        self.has_samples = "epistemic" in sampled.maps
        self.has_probabilities = [found.channel for found in self.structures] == list(range(sampled.num_structures))
        self.has_fixed_structures = self.has_probabilities
        self.voxel_size, self.doubt_voxel_size = label.voxel_size, label.voxel_size_of(sampled.frame)

    @cached_property
    def frame(self) -> MetaTensor:  # type: ignore[override]
        known = [self._maps[name] for name in ("prob", *VARIANCES) if name in self._maps]
        if known:
            return known[0]
        return self.sampled.way_back.coverage if self.sampled.way_back else self.sampled.frame

    @property
    def frame_voxel_size(self) -> float:  # type: ignore[override]
        return self.label.voxel_size_of(self.frame)

    def map(self, name: str) -> MetaTensor | None:
        if name == "seg" and name not in self._maps:
            self._maps[name] = self.label.on_grid_of(self.frame)
            self._maps[name].meta[SOURCE_KEY] = self.sampled.source
        if name not in self._maps and name in self.sampled.maps:
            # The parts of one total are moved together, so that they still add up to it.
            parts = next((group for group in (VARIANCES, ENTROPIES) if name in group), (name,))
            wanted = [part for part in parts if part in self.sampled.maps and part not in self._maps]
            known = self.sampled.maps | self._maps
            maps: dict[Hashable, MetaTensor] = {part: known[part] for part in ("prob", *parts) if part in known}
            if self.sampled.way_back:
                maps = move_maps(maps, dict.fromkeys(wanted), self.sampled.way_back, self.sampled.device)
            self._maps |= {part: maps[part] for part in wanted}
        return self._maps.get(name)

    def voxels_in_frame(self, structure: FoundStructure) -> np.ndarray:
        if self.label.lies_on(self.frame):
            return structure.voxels
        return np.flatnonzero(np.isin(self._label_voxels_of_frame, structure.voxels))

    def summed_variances(self) -> dict[str, float]:
        plausible = np.zeros(self.sampled.frame.shape[1:], dtype=bool)
        for found in self.structures:
            plausible.ravel()[found.doubt.voxels[found.doubt.probability > 0]] = True
        maps = {name: without_metadata(self.sampled.maps[name]) for name in VARIANCES if name in self.sampled.maps}
        return {name: float(map_.sum(dim=0).numpy()[plausible].sum(dtype=float)) for name, map_ in maps.items()}

    def lesions(self, structure: FoundStructure) -> list[Lesion]:
        label = self.label
        frame = LabelFrame(label.shape, label.grid, label.voxel_size, label.viewer_affine)
        return list_lesions(structure, frame, label.network_voxels(structure.voxels), self.has_samples, True)

    def _doubt_of_union(self, parts: Sequence[FoundStructure], chosen: np.ndarray) -> Structure:
        return self.label.doubt_of_union(parts, chosen)

    @cached_property
    def _label_voxels_of_frame(self) -> np.ndarray:
        return self.label.nearest_to(self.frame)

    def _default_label(self, values: Sequence[int] | None) -> MetaTensor:
        probabilities: Any = self.map("prob")
        are_masks = self.activation == "sigmoid" and len(probabilities) > 1
        return label_of(probabilities, None if are_masks else values)

    def _shown(self, image: torch.Tensor) -> MetaTensor:
        """A step of the user's own leaves the affine as it was, so its image is put back like a map."""
        way_back = self.sampled.way_back
        if way_back and way_back.moving_steps:
            return way_back.resample(without_metadata(image)[:1])
        return image if isinstance(image, MetaTensor) else MetaTensor(image)
