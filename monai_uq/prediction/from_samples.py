"""The prediction of a model that gives probabilities: its sampled maps, and the label that the user gets."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Region
from monai_uq.base.settings import CalibrationKey
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import source_of
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.input_maps import move_maps
from monai_uq.prediction.lesions import find_lesions
from monai_uq.prediction.maps import CPU, label_of, on_device
from monai_uq.prediction.prediction import ENTROPIES, VARIANCES
from monai_uq.prediction.probabilities import DenseProbabilities, Probabilities
from monai_uq.prediction.sampled import ONE_SAMPLE, SampledMaps
from monai_uq.prediction.unpacking import sampled_maps
from monai_uq.prediction.voxels import VoxelPrediction
from monai_uq.prediction.way_back import WayBackByBox
from monai_uq.uncertainty.activation import Activation, looks_like_probabilities
from monai_uq.uncertainty.moments import decompose


class SampledPrediction(VoxelPrediction):
    """The prediction of a network's samples. Its maps are put back on the input's grid when they are asked for.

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
        self.label, self.parts, self.nested_values = label, label.parts, label.nested_values
        self.names = {
            part.value: channel_names[part.channel]
            for part in self.parts
            if part.channel is not None and part.channel < len(channel_names)
        } | {value: name for value, name in (labels or {}).items() if value}
        self.structures_overlap = bool(self.nested_values) or (len(label.values) > 1 and self.activation == "sigmoid")
        self.has_fixed_structures = [part.channel for part in self.parts] == list(range(sampled.num_structures))
        self.has_samples = "epistemic" in sampled.maps
        if not self.has_samples:
            self.default_score = "variance_per_foreground"
        self.label_voxel_size, self.doubt_voxel_size = label.voxel_size, label.voxel_size_of(sampled.frame)
        self.voxel_size = label.voxel_size_of(self.frame)

    @cached_property
    def frame(self) -> MetaTensor:  # type: ignore[override]
        known = [self._maps[name] for name in ("prob", *VARIANCES) if name in self._maps]
        if known:
            return known[0]
        return self.sampled.way_back.coverage if self.sampled.way_back else self.sampled.frame

    @cached_property
    def probabilities(self) -> Probabilities | None:  # type: ignore[override]
        """They are None if a postprocessing has merged the network's classes."""
        return self._network_probabilities() if self.has_fixed_structures else None

    def lesions(self) -> list[Region]:
        return find_lesions(self, self.label.network_voxels if self.label.lies_on(self.frame) else self._to_network)

    def _to_network(self, of_frame: np.ndarray) -> np.ndarray:
        """Return the network's nearest voxels, or -1, by way of a label that does not lie on the grid of the maps."""
        of_label = self._label_voxels_of_frame[of_frame]
        return np.where(of_label >= 0, self.label.network_voxels(of_label.clip(min=0)), -1)

    def _network_probabilities(self) -> Probabilities:
        return DenseProbabilities(without_metadata(self._dense_map()), self.activation)

    def _dense_map(self) -> MetaTensor:
        return cast(MetaTensor, self._own_map("prob"))

    def _own_map(self, name: str) -> MetaTensor | None:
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

    def _in_frame(self, voxels: np.ndarray) -> np.ndarray:
        return (
            voxels if self.label.lies_on(self.frame) else np.flatnonzero(np.isin(self._label_voxels_of_frame, voxels))
        )

    def _summed_variances(self) -> dict[str, float]:
        plausible = np.zeros(self.sampled.frame.shape[1:], dtype=bool)
        for part in self.parts:
            plausible.ravel()[part.doubt.voxels[part.doubt.probability > 0]] = True
        maps = {name: without_metadata(self.sampled.maps[name]) for name in VARIANCES if name in self.sampled.maps}
        return {name: float(map_.sum(dim=0).numpy()[plausible].sum(dtype=float)) for name, map_ in maps.items()}

    def _doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt:
        return self.label.doubt_of_union(parts, voxels)

    @cached_property
    def _label_voxels_of_frame(self) -> np.ndarray:
        return self.label.nearest_to(self.frame)

    def _default_label(self, values: Sequence[int] | None) -> MetaTensor:
        probabilities = self._dense_map()
        are_masks = self.activation == "sigmoid" and len(probabilities) > 1
        return label_of(probabilities, None if are_masks else values)

    def _shown(self, image: torch.Tensor) -> MetaTensor:
        """A step of the user's own leaves the affine as it was, so its image is put back like a map."""
        way_back = self.sampled.way_back
        if way_back and way_back.moving_steps:
            return way_back.resample(without_metadata(image)[:1])
        return image if isinstance(image, MetaTensor) else MetaTensor(image)


def pool_samples(
    image: MetaTensor, samples: Iterable[torch.Tensor], activation: Activation, source: str
) -> SampledMaps:
    """Return the maps of samples of probabilities (K, *spatial) that lie on the grid of ``image`` already."""
    tally, count = SampleStatistics(activation, False, False, "summary", image.shape[1:].numel()), 0
    for sample in samples:
        tally.update(sample[None])
        count += 1
    if not count:
        raise InputError(f"{source_of(image)}: the model has given no sample of it. Give one or more.")
    moments = tally.statistics()
    result = decompose(activation, moments.pop("mean"), moments.pop("epistemic"), reduction="summary")
    source = source if count > 1 else ONE_SAMPLE
    result = replace(result, source=source, votes=moments["votes"], disagreement=moments["disagreement"])
    sampled = sampled_maps(result.apply(lambda map_: map_[0]), image, "summary", {})
    return replace(sampled, way_back=WayBackByBox(image))


def predict_from_probabilities(
    image: MetaTensor,
    samples: Iterable[np.ndarray | torch.Tensor],
    activation: Activation,
    labels: Mapping[int, str] | None,
) -> SampledPrediction:
    """Check a user's samples, and make their prediction as ``Prediction.from_probabilities`` describes."""
    if activation not in ("softmax", "sigmoid"):
        raise InputError(f'activation is {activation!r}, but must be "softmax" or "sigmoid".')

    def checked(sample: np.ndarray | torch.Tensor) -> torch.Tensor:
        values = (
            without_metadata(sample if torch.is_tensor(sample) else torch.from_numpy(np.array(sample))).detach().float()
        )
        # A picture is read as a volume of one slice.
        values = values[..., None] if (*values.shape[1:], 1) == image.shape[1:] else values
        if values.shape[1:] != image.shape[1:]:
            raise InputError(
                f"{source_of(image)}: a sample has the shape {tuple(values.shape)}, but the image's size is "
                f"{tuple(image.shape[1:])}. Give a list of samples, each with its classes first, on the image's grid."
            )
        if not looks_like_probabilities(values[None], activation):
            raise InputError(
                f"{source_of(image)}: a sample holds no probabilities of a {activation}. Apply that to the logits, "
                "or name the other activation."
            )
        num_structures = len(values) - (activation == "softmax")
        if labels and len(set(labels) - {0}) != num_structures:
            raise InputError(
                f"labels is {dict(labels)}, but the samples have {num_structures} structure(s). Name each."
            )
        return values

    sampled = pool_samples(image, map(checked, samples), activation, "samples")
    prediction = SampledPrediction(image, sampled, labels=labels)
    prediction.image_is_as_stored = True
    return prediction
