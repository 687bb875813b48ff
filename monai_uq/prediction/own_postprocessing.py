"""Running a pipeline's own postprocessing, and seeing which label it gives the user."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import (
    Activations,
    Activationsd,
    AsDiscrete,
    AsDiscreted,
    Compose,
    Invertd,
    InvertibleTransform,
    Lambda,
    Lambdad,
    MapTransform,
    NormalizeIntensityd,
    Resize,
    SaveImage,
    SaveImaged,
    SpatialResample,
)
from monai.utils import TraceKeys, get_equivalent_dtype

from monai_uq.base.errors import InputError
from monai_uq.io.images import source_of
from monai_uq.io.pictures import is_picture
from monai_uq.io.writer import is_input, protecting
from monai_uq.prediction.final_label import is_label
from monai_uq.prediction.own_steps import takes_arrays
from monai_uq.prediction.way_back import steps_of
from monai_uq.uncertainty.activation import Activation
from monai_uq.upstream.untyped import Item

_SEEN_KEY = "monai_uq_seen"


class OwnPostprocessing:
    """The postprocessing, with its ``Invertd`` mended and its ``SaveImaged`` watched. It is not changed itself.

    Args:
        saves: False leaves its files unwritten.

    Attributes:
        savers: the ``SaveImage`` of each ``SaveImaged``.
        inverts: whether it has an ``Invertd``.
    """

    def __init__(self, postprocessing: Callable | None, image_key: Hashable, saves: bool = True) -> None:
        self.image_key = image_key
        self.steps = steps = steps_of(postprocessing)
        self.savers = [step.saver for step in steps if isinstance(step, SaveImaged)]
        self.inverts = any(isinstance(step, Invertd) for step in steps)
        self._run = postprocessing
        if steps and takes_arrays(steps[0]):
            self._run = lambda item: item | {"pred": Compose(steps)(item["pred"])}
        elif self.savers or self.inverts:
            watched = [
                partial(_save, step, image_key, saves) if isinstance(step, SaveImaged) else step for step in steps
            ]
            self._run = _with_steps(postprocessing, list(map(_watched_inversion, watched)))

    @property
    def places_by_affine(self) -> bool:
        return bool(self.savers and self.savers[0].meta_kwargs["resample"] and not self.inverts)

    @property
    def judges_channels_apart(self) -> bool:
        """Return whether it keeps or drops each channel by itself, as after a sigmoid."""
        shown = shown_activation(self.steps)
        return bool(shown and shown[0] == "sigmoid") and not any(map(takes_argmax, _steps_of_pred(self.steps)))

    def __call__(self, item: Item) -> tuple[object, torch.Tensor | np.ndarray | None]:
        """Return the postprocessing's output, and any label that it has saved last or else left under "pred"."""
        if self._run is None:
            return item, None
        seen = _Seen()
        output = self._run({**item, _SEEN_KEY: seen})
        last = output
        if isinstance(output, Mapping):
            output = {key: value for key, value in output.items() if key != _SEEN_KEY}
            last = seen.as_label("pred", output.get("pred"))
        label = seen.saved.get("pred", next(iter(seen.saved.values()), last))
        return output, label if isinstance(label, torch.Tensor | np.ndarray) and is_label(label) else None


def setting_for_pred(step: Callable, name: str) -> object:
    """Return a setting of a transform of arrays, or the one that a dictionary transform has for "pred"."""
    value = getattr(step, name)
    return value[step.keys.index("pred")] if isinstance(step, MapTransform) else value


def shown_activation(steps: Sequence[Callable]) -> tuple[Activation, str] | None:
    """Return the activation that a postprocessing's steps imply for "pred", and why. None if they show none."""
    of_pred = _steps_of_pred(steps)
    for step in of_pred:
        for activation in get_args(Activation) if isinstance(step, Activations | Activationsd) else ():
            if setting_for_pred(step, activation):
                return activation, "the postprocessing applies it"
    for step in of_pred:
        if isinstance(step, Activations | Activationsd | Lambda | Lambdad):
            break
        if takes_argmax(step):
            return "softmax", "the postprocessing takes an argmax"
        if isinstance(step, AsDiscrete | AsDiscreted) and setting_for_pred(step, "threshold") is not None:
            return "sigmoid", "the postprocessing applies a threshold"
    return None


def _steps_of_pred(steps: Sequence[Callable]) -> list[Callable]:
    return [step for step in steps if "pred" in getattr(step, "keys", ["pred"])]


def takes_argmax(step: Callable) -> bool:
    return isinstance(step, AsDiscrete | AsDiscreted) and bool(setting_for_pred(step, "argmax"))


@dataclass
class _Seen:
    """The labels that were saved, and the keys that were labels when they were inverted."""

    saved: dict[Hashable, object] = field(default_factory=dict)
    inverted_labels: set[Hashable] = field(default_factory=set)

    def as_label(self, key: Hashable, values: object) -> object:
        """Return the values, rounded if they are an inverted label: interpolation leaves its edges fractional."""
        return values.round() if key in self.inverted_labels and hasattr(values, "round") else values


def _save(step: SaveImaged, image_key: Hashable, saves: bool, item: Item) -> Item:
    seen = item.get(_SEEN_KEY, _Seen())
    for key in step.keys:
        if key in item and key not in (image_key, "label"):
            values = seen.as_label(key, _as_saved(item[key], step.saver))
            if is_label(values):
                seen.saved[key] = values
            if saves:
                _refuse_replacing_input(step.saver, item[key], item)
    return step(item) if saves else item


def _refuse_replacing_input(saver: SaveImage, values: object, item: Item) -> None:
    path = Path(saver.folder_layout.filename(**saver.fname_formatter(getattr(values, "meta", None), saver)))
    with protecting(source_of(value) for value in item.values() if isinstance(value, MetaTensor)):
        if is_input(path):
            raise InputError(
                f"{path}: is an input of this run, and the postprocessing's SaveImaged would replace it. "
                "Give that another output_dir or output_postfix."
            )


def _watched_inversion(step: Callable) -> Callable:
    if not isinstance(step, Invertd):
        return step
    invert = _mended(step)

    def watched(item: Item) -> Item:
        item.get(_SEEN_KEY, _Seen()).inverted_labels.update(key for key in step.keys if is_label(item.get(key)))
        return invert(item)

    return watched


def _as_saved(values: object, saver: SaveImage) -> object:
    """Return the values that the file will hold, which the saver may resample and round."""
    if not isinstance(values, MetaTensor):
        return values
    options: Item = saver.meta_kwargs
    meta = values.meta
    if options["resample"] and is_picture(saver.output_ext) and "spatial_shape" in meta:
        values = Resize([int(size) for size in meta["spatial_shape"]], mode=options["mode"])(values)
    elif options["resample"] and "original_affine" in meta and values.dim() == len(meta["spatial_shape"]) + 1:
        resample = SpatialResample(mode=options["mode"], padding_mode=options["padding_mode"], dtype=options["dtype"])
        values = resample(
            values, dst_affine=meta["original_affine"], spatial_size=[int(n) for n in meta["spatial_shape"]]
        )
    # Probabilities that are saved as whole numbers are a picture of them, and no label.
    stored = np.dtype(get_equivalent_dtype(saver.init_kwargs.get("output_dtype") or np.float32, np.ndarray))
    if stored.kind in "iu" and len(values) == 1 and values.min() >= 0 and saver.init_kwargs.get("scale") is None:
        return values.to(torch.int32)
    return values.clone()


def _with_steps(transform: Callable | None, steps: Sequence[Callable]) -> Compose:
    changed = copy.copy(transform) if type(transform) is Compose else Compose()
    changed.transforms = tuple(steps)
    return changed


class _Unchanged(InvertibleTransform):
    def __call__(self, data: object) -> object:
        return data

    inverse = __call__


def _mended(step: Invertd) -> Callable:
    """Return an ``Invertd`` that sees neither the normalisation among the transforms nor its record on the image."""
    invert, forward = copy.copy(step), steps_of(step.transform)
    skipped = [operation for operation in forward if isinstance(operation, NormalizeIntensityd)]
    # With nothing left to invert, MONAI would warn at every case.
    kept = [operation for operation in forward if operation not in skipped]
    invert.transform = _with_steps(step.transform, [*kept, _Unchanged()])

    def invert_geometry(data: Item) -> Item:
        images = {key: data[key] for key in invert.orig_keys if isinstance(data.get(key), MetaTensor)}
        inverted = invert({**data, **{key: _without_normalization(image) for key, image in images.items()}})
        return inverted | {key: image for key, image in images.items() if key not in invert.keys}

    return invert_geometry if skipped else step


def _without_normalization(image: MetaTensor) -> MetaTensor:
    kept = [
        operation for operation in image.applied_operations if operation[TraceKeys.CLASS_NAME] != "NormalizeIntensity"
    ]
    return MetaTensor(image.as_tensor(), meta=dict(image.meta), applied_operations=kept)
