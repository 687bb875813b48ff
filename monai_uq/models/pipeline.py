"""A network or several, with their preprocessing, inferer and postprocessing."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.transforms import (
    Compose,
    LoadImage,
    LoadImaged,
    MapTransform,
    SaveImaged,
    allow_missing_keys_mode,
    apply_transform,
)
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.base.functions import source_checksums
from monai_uq.base.settings import MODEL, CalibrationKey, digest, is_on, settings_of
from monai_uq.cases.case import LABEL_NAMES, Case
from monai_uq.inferers.carrier import carried_to_cpu
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.network_state import Networks, as_members, evaluating, modules_of
from monai_uq.inferers.passes import select_output
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.inferers.windows import Windows
from monai_uq.io.images import source_of
from monai_uq.io.limits import check_memory_for_classes
from monai_uq.models.identity import identity_key, network_checksum
from monai_uq.models.keywords import ModelOptions, labels_in, postprocessing_in
from monai_uq.models.model import Model, Scan, as_plane, check_label, require_channels
from monai_uq.models.own_loader import files_for_loader, loading_from_memory, name_sources
from monai_uq.models.precision import MixedPrecisionInferer, with_amp
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.from_top_classes import TopClassPrediction
from monai_uq.prediction.label_steps import LabelSteps
from monai_uq.prediction.maps import is_out_of_memory
from monai_uq.prediction.own_postprocessing import OwnPostprocessing
from monai_uq.prediction.own_steps import is_loader, takes_arrays
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES, Prediction
from monai_uq.prediction.top_class_maps import TopClassMaps
from monai_uq.prediction.unpacking import find_way_back, follow_pipeline
from monai_uq.prediction.way_back import steps_of
from monai_uq.uncertainty.top_classes import MAX_DENSE_CLASSES, TopClassResult, keeps_top_classes
from monai_uq.upstream.torch_internals import uncompiled
from monai_uq.upstream.untyped import Item, Made

logger = logging.getLogger(__name__)

# That a model is expected to have, where its classes are not known.
_MOST_CLASSES = 256


class NetworkModel(Model):
    """A model that runs a sampling inferer on a preprocessed image.

    Args:
        network: a module or function, or a list of them.
        preprocessing: of a dictionary with the image's path under ``image_key``.
        device: to which the networks are moved. By default they stay where they are.
        amp: mixed precision. None leaves it off on a GPU, and to the inferer on a CPU.

    Attributes:
        num_classes: the channels of its output, or 0 if that is not known.
    """

    num_classes = 0

    def __init__(
        self,
        network: Networks,
        preprocessing: Callable | None,
        inferer: Callable,
        device: torch.device | str | None = None,
        amp: bool | None = None,
        image_key: Hashable = "image",
    ) -> None:
        self.network, self.preprocessing, self.image_key = network, preprocessing, image_key
        self.inferer = with_amp(inferer, amp)
        members = as_members(network)
        weights = (weight for module in modules_of(members) for weight in module.parameters(recurse=False))
        self.device = torch.device(device or next(weights, torch.zeros(0)).device)
        for member in members:
            if isinstance(member, torch.nn.Module):
                member.to(self.device)
        self.mixed_precision = is_on(amp or False) and self.device.type == "cuda"

    def load(self, case: Case) -> Scan:
        item: Made = apply_transform(self.preprocessing, dict(case))  # type: ignore[arg-type]
        return Scan(case, item[self.image_key], item)

    def changed(self, scan: Scan, change: Callable[[MetaTensor], MetaTensor]) -> Scan:
        image = change(scan.image)
        return replace(scan, image=image, item={**scan.item, self.image_key: image})

    @torch.no_grad()
    def predict(self, scan: Scan) -> Prediction:
        image = scan.image
        if isinstance(self.inferer, SamplingInferer) and self._keeps_top_classes(self.inferer, image):
            result = self._infer(partial(self.inferer.predict_top_classes, num_classes=self.num_classes), image)
            return self._prediction_of_top_classes(scan, result)
        output = decollate_batch(self._infer(self.inferer, image), detach=True)[0]
        # A postprocessing runs where the network did, unless that is one of Apple's GPUs, which lack double precision.
        if self.device.type in ("cpu", "cuda"):
            try:
                return self.prediction_of({**scan.item, "pred": output})
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                logger.warning("The GPU's memory ran out, so the label is made on the CPU.")
        return self.prediction_of({**scan.item, "pred": carried_to_cpu(output)})

    def _infer(self, inferer: Callable, image: MetaTensor) -> Made:
        inferer = MixedPrecisionInferer(inferer) if self.mixed_precision else inferer
        try:
            return inferer(list_data_collate([image]).to(self.device), self.network)
        except RuntimeError as error:
            if "must match" not in str(error):
                raise
            raise InputError(
                f"{source_of(image)}: has the size {tuple(image.shape[1:])}, which the network cannot take ({error}). "
                "Pad it with DivisiblePadd, or predict through a SlidingWindowInferer."
            ) from error

    def _keeps_top_classes(self, inferer: SamplingInferer, image: MetaTensor) -> bool:
        """Return whether the scan is too large for every class. Refuse it if it needs them all, and lacks memory."""
        num_voxels = image[0].numel()
        most_voxels = max(num_voxels, math.prod(map(int, image.meta.get("spatial_shape", ()))))
        if not self.num_classes and keeps_top_classes(most_voxels, _MOST_CLASSES):
            self.num_classes = 0 if self._obstacle_to_top_classes() else self._count_classes(inferer, image)
        is_large = keeps_top_classes(most_voxels, self.num_classes)
        obstacle = self._obstacle_to_top_classes() if is_large else f"there are at most {MAX_DENSE_CLASSES}"
        if obstacle:
            check_memory_for_classes(source_of(image), num_voxels, self.num_classes, obstacle)
        return not obstacle

    def _count_classes(self, inferer: SamplingInferer, image: MetaTensor) -> int:
        size, network = Windows(inferer.inferer).window_size(image[None]), as_members(self.network)[0]
        with evaluating([network]):
            output = network(torch.zeros(1, len(image), *size, dtype=image.dtype, device=self.device))
        return select_output(output, inferer.output_key).shape[1]

    def _obstacle_to_top_classes(self) -> str:
        """Return why every class must be held, or nothing."""
        return "the model has no other way"

    def _prediction_of_top_classes(self, scan: Scan, result: TopClassResult) -> Prediction:
        raise NotImplementedError

    @abstractmethod
    def prediction_of(self, item: Item) -> Prediction:
        """Return the prediction of an item with the inferer's decollated output under "pred"."""

    def calibration_key(self) -> CalibrationKey:
        return self._key

    def look_again(self) -> None:
        vars(self).pop("_key", None)

    def settings(self) -> dict[str, object]:
        parts = [*modules_of(as_members(self.network)), *as_members(self.network), *steps_of(self.preprocessing)]
        sampler = {"inferer": settings_of(self.inferer), "preprocessing": settings_of(steps_of(self.preprocessing))}
        return super().settings() | sampler | {"layers": layers_key(self.network), "scripts": source_checksums(parts)}

    @cached_property
    def _key(self) -> CalibrationKey:
        return network_key(self.network) | {"preprocessing": steps_key(self.preprocessing, self.image_key)}


class PipelineModel(NetworkModel):
    """Someone's own pipeline. Its postprocessing makes the label, and its savers write nothing.

    Args:
        inferer: a sampling inferer of ours.
        options: its ``preprocessing``, ``postprocessing``, ``labels``, ``device`` and ``amp``. The preprocessing has
            dictionary transforms or array transforms. Unless one of them loads it, they get the image as a
            channel-first MetaTensor. Without a postprocessing, class ``k`` has the ``k``-th smallest label value.
        spatial_dims: of the images that the inferer takes, or 0 if that is not known.

    Attributes:
        channel_names: of the network's structures.
    """

    inferer: SamplingInferer
    must_write_probabilities = False

    def __init__(
        self,
        network: Networks,
        inferer: SamplingInferer,
        options: ModelOptions,
        image_key: Hashable = "image",
        num_channels: int = 0,
        num_classes: int = 0,
        spatial_dims: int = 0,
    ) -> None:
        preprocessing, postprocessing = options.get("preprocessing"), postprocessing_in(options)
        super().__init__(network, preprocessing, inferer, options.get("device"), options.get("amp"), image_key)
        self.postprocessing = OwnPostprocessing(postprocessing, image_key, saves=False)
        self.labels, self.channel_names = labels_in(options), list[str]()
        self.num_channels, self.spatial_dims = num_channels, spatial_dims
        self.seed, self.config_checksum, self.num_classes = inferer.seed, "", num_classes
        loaded = [key for step in filter(is_loader, steps_of(preprocessing)) for key in getattr(step, "keys", ())]
        # Some pipelines load each sequence under a key of its own, and join them later.
        self.channels = self._sequence_keys = [key for key in loaded if key not in LABEL_NAMES] if loaded[1:] else []
        self.maps = [name for name in self.maps if name != "prob" or num_classes <= MAX_SAVED_CLASSES]
        sampling = inferer.sampling(len(as_members(network)))
        self.description = f"{sampling['num_samples']} samples from {str(sampling['source']).replace('+', ' and ')}"

    def load(self, case: Case) -> Scan:
        loaders, paths = list(filter(is_loader, steps_of(self.preprocessing))), list(map(str, case.sources))
        if loaders and case.tensor is None:
            with files_for_loader(paths, case.phase) as files:
                item = self._preprocessed(files if len(files) > 1 else files[0], self.preprocessing)
            name_sources(item, files, paths)
        elif (
            case.tensor is not None
            and self.preprocessing
            and any(isinstance(step, LoadImage | LoadImaged) for step in loaders)
        ):
            image = case.read_image()
            preprocessing = loading_from_memory(
                self.preprocessing, as_plane(image) if case.tensor.dim() == 3 else image
            )
            names = list(map(str, range(len(image))))
            names = names if self._sequence_keys[1:] else [" ".join(names)]
            item = self._preprocessed(names if names[1:] else names[0], preprocessing)
            name_sources(item, names, paths * len(names))
        else:
            # LoadCased takes a tensor as it takes a file.
            item = self._preprocessed(case.tensor if loaders else self._read(case), self.preprocessing)
        if not isinstance(item, Mapping) or not isinstance(item.get(self.image_key), MetaTensor):
            raise InputError(
                f"{paths[0]}: the preprocessing gives no MetaTensor under {self.image_key!r}. Leave out random crops "
                "and ToTensord, and let each step of your own keep the image's metadata."
            )
        require_channels(paths, len(item[self.image_key]), self.num_channels)
        if self.spatial_dims == 2 and item[self.image_key].dim() > 3:
            raise InputError(
                f"{paths[0]}: is a volume, but the network is 2D. Give it inferer=SliceInferer(...), or give pictures."
            )
        if not item[self.image_key].isfinite().all():
            raise InputError(
                f"{source_of(item[self.image_key])}: has voxels that are NaN or infinite after the preprocessing. "
                "Replace such voxels with the background value, and check that the image is not blank."
            )
        return Scan(case, item[self.image_key], dict([*case.items(), *item.items()]))

    def prediction_of(self, item: Item) -> Prediction:
        # The postprocessing must not take the path of the true label for one of its maps.
        given = {key: value for key, value in item.items() if key != "label"}
        way_back = find_way_back(given, self.preprocessing, self.postprocessing)
        sampled, label, _ = follow_pipeline(given, way_back, self.postprocessing, "summary")
        image, key = item[self.image_key], self.calibration_key()
        return SampledPrediction(image, sampled, label, self.labels, self.channel_names, key=key)

    def _obstacle_to_top_classes(self) -> str:
        if self.must_write_probabilities:
            return '"prob" is among the maps to write'
        return self.inferer.obstacle_to_top_classes() or LabelSteps.of(self.postprocessing.steps).obstacle

    def _prediction_of_top_classes(self, scan: Scan, result: TopClassResult) -> Prediction:
        given = {key: value for key, value in scan.item.items() if key != "label"}
        sampled = TopClassMaps.of(result, find_way_back(given, self.preprocessing, self.postprocessing), {})
        label = LabelSteps.of(self.postprocessing.steps).label(given, sampled, self.image_key)
        image, key = scan.image, self.calibration_key()
        return TopClassPrediction(image, sampled, label, self.labels, self.channel_names, key=key)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"channel_names": self.channel_names, "config": self.config_checksum}

    def check(self, case: Case) -> None:
        # A loader of its own may read other formats, and its steps may change the channels.
        self.load(case)
        check_label(case)

    @cached_property
    def _key(self) -> CalibrationKey:
        key = pipeline_key(self.network, self.preprocessing, self.postprocessing, self.labels, self.identity)
        return key | self.inferer.sampling(len(as_members(self.network)))

    def _read(self, case: Case) -> MetaTensor:
        image = case.read_image()
        return as_plane(image) if self.spatial_dims != 3 else image

    def _by_key(self, image: object) -> dict[Hashable, object]:
        if len(self._sequence_keys) < 2:
            return {self.image_key: image}
        paths = ensure_tuple(image)
        require_channels(paths, len(paths), len(self._sequence_keys))
        return dict(zip(self._sequence_keys, paths, strict=True))

    def _preprocessed(self, image: object, preprocessing: Callable | None) -> Made:
        steps = steps_of(self.preprocessing)
        if steps and takes_arrays(steps[0]):
            return {self.image_key: apply_transform(preprocessing, image, map_items=False)}  # type: ignore[arg-type]
        item = self._by_key(image)
        if preprocessing is None:
            return item
        has_keys = any(isinstance(step, MapTransform) for step in steps)
        # Its steps may also name the label, which is read apart.
        is_lenient = has_keys and isinstance(self.preprocessing, Compose | MapTransform)
        with allow_missing_keys_mode(self.preprocessing) if is_lenient else nullcontext():  # type: ignore[arg-type]
            return apply_transform(preprocessing, item)


def pipeline_key(
    network: Networks,
    preprocessing: Callable | None,
    postprocessing: OwnPostprocessing,
    labels: Mapping[int, str],
    identity: str | None = None,
) -> CalibrationKey:
    """Return the parts of a calibration's key that the inferer does not know."""
    steps = [step for step in postprocessing.steps if not isinstance(step, SaveImaged)]
    values = sorted(set(labels) - {0})
    weights = network_key(network) | identity_key(network, identity)
    return weights | {
        "network settings": layers_key(network),
        "preprocessing": steps_key(preprocessing, postprocessing.image_key),
        "postprocessing": digest(settings_of(steps)),
        "label values": "as they come" if values == list(range(1, len(values) + 1)) else values,
    }


def network_key(network: Networks) -> CalibrationKey:
    modules = [member for member in as_members(network) if isinstance(member, torch.nn.Module)]
    rates = sorted({rate for module in modules for rate in find_dropout(module).values()})
    return {MODEL: network_checksum(network), "dropout rates": rates}


def layers_key(network: Networks) -> str:
    """Return a digest of what weights do not hold: each layer's class, its arguments and its other real numbers."""
    modules = modules_of([uncompiled(member) for member in as_members(network)])
    numbers = [{name: value for name, value in vars(module).items() if isinstance(value, float)} for module in modules]
    return digest([settings_of(modules), numbers])


def steps_key(preprocessing: Callable | None, image_key: Hashable) -> str:
    """Return a digest of the steps that change the image. Loaders only have to read rightly, and are left out."""
    steps = [step for step in steps_of(preprocessing) if image_key in getattr(step, "keys", [image_key])]
    return digest(settings_of([step for step in steps if not is_loader(step)]))
