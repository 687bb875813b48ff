"""One transform that adds the maps to a pipeline that has a postprocessing of its own."""

import copy
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd, NormalizeIntensityd, SaveImaged, Transform
from monai.utils import TraceKeys, ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.io.images import image_stem
from monai_uq.report.review import write_review
from monai_uq.transforms.inverse import InvertByAffined, InvertGeometryd, steps_of
from monai_uq.transforms.maps import LabelFromProbabilityd, UnpackUncertaintyd
from monai_uq.transforms.measures import MeasureCased, review_entry
from monai_uq.transforms.saving import SaveMapsd
from monai_uq.uncertainty.result import Reduction

_MAPS = (
    "prob",
    "aleatoric",
    "epistemic",
    "predictive_entropy",
    "expected_entropy",
    "mutual_information",
    "samples_spent",
)


class SaveUncertaintyd(Transform):
    """Save the maps of a decollated "pred" on the input's grid, then run the pipeline's own postprocessing.

    It adds "row" as :class:`MeasureCased` does, measured on the network's grid. Call :meth:`write_report` at the end.

    Args:
        preprocessing: the very object that preprocessed the image.
        output_dir: the maps go to ``output_dir/CASE``. By default that of the postprocessing's ``SaveImaged``,
            whose ``data_root_dir`` is followed too.
        postprocessing: runs as it would without maps, except that its ``Invertd`` leaves ``NormalizeIntensityd``
            alone: undoing that rescales the prediction. It is not changed itself.
        maps: which to save. By default all that the inferer made, and "seg" if there is no postprocessing.
        reduction: as in :class:`UnpackUncertaintyd`.
        orig_key: key of the preprocessed image.
    """

    def __init__(
        self,
        preprocessing: Callable | None,
        output_dir: PathLike | None = None,
        postprocessing: Callable | None = None,
        maps: Sequence[str] | None = None,
        reduction: Reduction = "summary",
        orig_key: Hashable = "image",
    ) -> None:
        steps = steps_of(postprocessing)
        self.maps = ensure_tuple(maps) if maps is not None else (*_MAPS, *["seg"] * (not steps))
        if unknown := set(self.maps) - {"seg", *_MAPS}:
            raise InputError(f"maps names {sorted(unknown)}, but must be among seg, {', '.join(_MAPS)}.")
        savers: list[Any] = [step.saver for step in steps if isinstance(step, SaveImaged)]
        self.their_saver, layouts = savers[0] if savers else None, [saver.folder_layout for saver in savers]
        if taken := {getattr(layout, "postfix", None) for layout in layouts}.intersection(self.maps):
            raise InputError(f"The postprocessing saves files that end in {taken} too. Leave that out of maps.")
        if output_dir is None and not layouts:
            raise InputError("The postprocessing has no SaveImaged to put the maps beside. Pass output_dir.")
        self.output_dir = Path(str(layouts[0].output_dir if output_dir is None else output_dir))
        self.data_root_dir = getattr(layouts[0], "data_root_dir", "") if layouts else ""
        self.unpack = UnpackUncertaintyd(reduction=reduction)
        inverted = [name for name in _MAPS if name in self.maps or (name == "prob" and "seg" in self.maps)]
        self.invert = InvertGeometryd(inverted, Compose(preprocessing), orig_key, allow_missing_keys=True)
        inverts = any(isinstance(step, Invertd) for step in steps)
        # Only a pipeline that places its own labels by the affine vouches for that affine.
        by_affine = savers and savers[0].meta_kwargs["resample"] and not inverts
        self.fallback = InvertByAffined(inverted, Compose(), orig_key, allow_missing_keys=True) if by_affine else None
        self.savers: dict[Path, SaveMapsd] = {}
        self.measure = MeasureCased(ignore_empty=True)
        self.entries: dict[str, dict[str, Any]] = {}
        self.postprocessing = postprocessing
        if inverts:
            self.postprocessing = _with_steps(postprocessing, [_mended(step) for step in steps])

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        unpacked = self.unpack(data)
        image = data[self.invert.orig_key]
        try:
            maps = self.invert(unpacked)
        except InputError:
            if self.fallback is None or not _has_moved(image):
                raise
            maps = self.fallback(unpacked)
        case = self._save(LabelFromProbabilityd()(maps) if "seg" in self.maps else maps, image)
        # The probabilities of many classes are too large to invert for this alone.
        measured = self.measure(unpacked)
        self.entries[case] = review_entry(measured, image)
        item = {"row": measured["row"], **data, "pred": unpacked["pred"]}
        return item if self.postprocessing is None else self.postprocessing(item)

    def write_report(self) -> None:
        """Write ``cases.csv`` and ``report.html`` of the cases so far to ``output_dir``."""
        write_review(dict(sorted(self.entries.items())), {}, {}, self.output_dir)

    def _save(self, maps: dict[Hashable, Any], image: MetaTensor) -> str:
        """Returns the case's folder within ``output_dir``."""
        folder = self.output_dir
        if self.their_saver and "filename_or_obj" in image.meta:
            subject = self.their_saver.fname_formatter(image.meta, self.their_saver)["subject"]
            maps = maps | {"case": image_stem(str(subject))}
            if self.data_root_dir:
                folder /= os.path.relpath(Path(subject).parent, self.data_root_dir)
        self.savers.setdefault(folder, SaveMapsd(self.maps, folder, allow_missing_keys=True))(maps)
        case = maps.get("case") or image_stem(str(image.meta.get("filename_or_obj", "")))
        return (folder / str(case)).relative_to(self.output_dir).as_posix()


def _has_moved(image: Any) -> bool:
    """Whether the affine records the preprocessing at all."""
    original = getattr(image, "meta", {}).get("original_affine")
    return original is not None and not torch.allclose(image.affine, torch.as_tensor(original).to(image.affine))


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
