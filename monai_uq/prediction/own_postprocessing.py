"""Running a pipeline's own postprocessing, and seeing which label it gives the user."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd, NormalizeIntensityd, SaveImaged, SpatialResample
from monai.utils import TraceKeys, get_equivalent_dtype

from monai_uq.prediction.final_label import is_label
from monai_uq.prediction.way_back import steps_of

_SAVED_KEY = "monai_uq_saved_label"


class OwnPostprocessing:
    """The postprocessing, with its ``Invertd`` mended and its ``SaveImaged`` watched. It is not changed itself.

    Attributes:
        savers: the ``SaveImage`` of each ``SaveImaged``.
        inverts: whether it has an ``Invertd``.
    """

    def __init__(self, postprocessing: Callable | None, image_key: Hashable) -> None:
        steps = steps_of(postprocessing)
        self.savers: list[Any] = [step.saver for step in steps if isinstance(step, SaveImaged)]
        self.inverts = any(isinstance(step, Invertd) for step in steps)
        self._run = postprocessing
        if self.savers or self.inverts:
            watched = [partial(_save, step, image_key) if isinstance(step, SaveImaged) else step for step in steps]
            self._run = _with_steps(postprocessing, list(map(_mended, watched)))

    @property
    def places_by_affine(self) -> bool:
        return bool(self.savers and self.savers[0].meta_kwargs["resample"] and not self.inverts)

    def __call__(self, item: dict[Hashable, Any]) -> tuple[Any, Any]:
        """What it returns, and the label that it has saved last or else left under "pred". None if it makes none."""
        if self._run is None:
            return item, None
        saved: dict[Hashable, Any] = {}
        output = self._run(item | {_SAVED_KEY: saved})
        last = output
        if isinstance(output, Mapping):
            output = {key: value for key, value in output.items() if key != _SAVED_KEY}
            last = output.get("pred")
        label = saved.get("pred", next(iter(saved.values()), last))
        return output, label if is_label(label) else None


def _save(step: SaveImaged, image_key: Hashable, item: Mapping[Hashable, Any]) -> Any:
    for key in step.keys:
        if key in item and key not in (image_key, "label"):
            values = _as_saved(item[key], step.saver)
            if is_label(values):
                item.get(_SAVED_KEY, {})[key] = values
    return step(item)


def _as_saved(values: Any, saver: Any) -> Any:
    """The values that the file will hold, which the saver may resample and round."""
    if not isinstance(values, MetaTensor):
        return values
    options, meta = saver.meta_kwargs, values.meta
    if options["resample"] and "original_affine" in meta and values.dim() == len(meta["spatial_shape"]) + 1:
        resample = SpatialResample(mode=options["mode"], padding_mode=options["padding_mode"], dtype=options["dtype"])
        values = resample(
            values, dst_affine=meta["original_affine"], spatial_size=[int(n) for n in meta["spatial_shape"]]
        )
    # Probabilities that are saved as whole numbers are a picture of them, and no label.
    stored = np.dtype(get_equivalent_dtype(saver.init_kwargs.get("output_dtype") or np.float32, np.ndarray))
    if stored.kind in "iu" and len(values) == 1 and values.min() >= 0 and saver.init_kwargs.get("scale") is None:
        return values.to(torch.int32)
    return values.clone()


def _with_steps(transform: Any, steps: Sequence[Callable]) -> Compose:
    changed = copy.copy(transform) if type(transform) is Compose else Compose()
    changed.transforms = tuple(steps)
    return changed


def _mended(step: Any) -> Callable:
    """An ``Invertd`` that sees neither the normalisation among the transforms nor its record on the image."""
    if not isinstance(step, Invertd):
        return step
    invert, forward = copy.copy(step), steps_of(step.transform)
    skipped = [it for it in forward if isinstance(it, NormalizeIntensityd)]
    invert.transform = _with_steps(step.transform, [it for it in forward if it not in skipped])

    def invert_geometry(data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        images = {key: data[key] for key in invert.orig_keys if isinstance(data.get(key), MetaTensor)}
        inverted = invert({**data, **{key: _without_normalization(image) for key, image in images.items()}})
        return inverted | {key: image for key, image in images.items() if key not in invert.keys}

    return invert_geometry if skipped else step


def _without_normalization(image: MetaTensor) -> MetaTensor:
    kept = [it for it in image.applied_operations if it[TraceKeys.CLASS_NAME] != "NormalizeIntensity"]
    return MetaTensor(image.as_tensor(), meta=dict(image.meta), applied_operations=kept)
