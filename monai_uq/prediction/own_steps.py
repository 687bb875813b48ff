"""What a preprocessing's own code does to the places of the voxels. Unlike MONAI's transforms, it keeps no record.

Each such step is given an image that is blank but for a box, and the box is looked for in what it returns.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from enum import Enum, auto

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor, get_track_meta
from monai.transforms import Compose, MapTransform

from monai_uq.base.errors import InputError
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.upstream.untyped import Item

_LAMBDAS = (transforms.Lambda, transforms.Lambdad)
_RUN_FOREIGN_CODE = (*_LAMBDAS, transforms.TorchVision, transforms.TorchVisiond)
# Outside and inside the box. A step that clips or casts the values may flatten some of these, but hardly all.
_CONTRASTS = ((-3000.0, 3000.0), (10.0, 200.0), (0.0, 1.0))
# Along each axis, as shares of its length. No flip or exchange of axes leaves the box in place.
_BOX = ((0.08, 0.36), (0.5, 0.92), (0.2, 0.56))


class Movement(Enum):
    """The way in which a step that moves the voxels lets them be put back."""

    UNDONE_BY_ITS_INVERSE = auto()
    RECORDED_IN_THE_AFFINE = auto()


def find_moving_steps(steps: Sequence[Callable], item: Item, key: Hashable) -> dict[int, Movement]:
    """Return the custom steps that move the voxels of ``item[key]``, by position. One with no way back is refused."""
    image = item[key]
    _require_geometry(steps, item, key)
    keys = keys_along(steps, key)
    custom = [position for position, step in enumerate(steps) if _is_custom(step) and _acts_on(step, keys[position])]
    moving = {}
    for position, given in enumerate(_inputs_of(steps[: max(custom, default=-1) + 1], image, keys)):
        # A pipeline without a loader is given the image itself, though that names its file.
        given = given if isinstance(given, MetaTensor) or any(map(is_loader, steps)) else image
        if position in custom and (movement := _movement(steps[position], given, item, keys[position], position)):
            moving[position] = movement
    return moving


def keys_along(steps: Sequence[Callable], key: Hashable) -> list[Hashable]:
    """Return the key under which each step sees the image. A joined image has the history of its first sequence."""
    keys = []
    for step in reversed(steps):
        keys.append(key)
        if isinstance(step, transforms.ConcatItemsd) and step.name == key:
            key = step.keys[0]
    return keys[::-1]


def name_step(step: Callable, position: int) -> str:
    return f"step {position + 1} of the preprocessing ({getattr(step, '__name__', type(step).__name__)})"


def run_step(step: Callable, image: object, key: Hashable, item: Item | None = None) -> object:
    """Return what a step, or the inverse of one, makes of the image alone."""
    owner = getattr(step, "__self__", step)
    if takes_arrays(owner):
        return step(image)
    with transforms.allow_missing_keys_mode(owner) if isinstance(owner, MapTransform | Compose) else nullcontext():
        return step({**(item or {}), key: image})[key]


def inverse_of(step: Callable, key: Hashable) -> Callable[[MetaTensor], object] | None:
    """Return the function that undoes a step on the image under ``key``, or None if the step has none."""
    if not isinstance(step, _LAMBDAS):
        return (lambda image: run_step(step.inverse, image, key)) if hasattr(step, "inverse") else None
    # Lambdad takes an inv_func, but never calls it.
    function = step.inv_func[step.keys.index(key)] if isinstance(step, transforms.Lambdad) else step.inv_func

    def undo(image: MetaTensor) -> MetaTensor:
        values = torch.as_tensor(np.ascontiguousarray(function(image.cpu()))).to(image.device)
        return MetaTensor(values, meta=dict(image.meta), applied_operations=image.applied_operations[:-1])

    return undo


def is_loader(step: Callable) -> bool:
    return isinstance(step, transforms.LoadImage | transforms.LoadImaged) or type(step).__name__ == "LoadCased"


def takes_arrays(step: Callable) -> bool:
    return type(step).__module__.startswith("monai.") and type(step).__module__.endswith(".array")


def explain_lost_metadata(steps: Sequence[Callable], case: str) -> InputError:
    """Return the error for an image that was loaded from a file, and has since lost its geometry."""
    fix = (
        "If it comes from a PersistentDataset, give that track_meta=True, weights_only=False and a new cache_dir, "
        "or use a Dataset. Else a step drops its metadata."
    )
    for position, step in enumerate(steps):
        if getattr(getattr(step, "converter", step), "track_meta", None) is False:
            fix = f"The cause is track_meta=False in {name_step(step, position)}. Leave that out for inference."
    if not get_track_meta():
        fix = "The cause is set_track_meta(False). Call monai.data.set_track_meta(True) before inference."
    return InputError(f"{case}: has lost its place and voxel size, so its maps cannot be put back. {fix}")


def _is_custom(step: Callable) -> bool:
    return isinstance(step, _RUN_FOREIGN_CODE) or type(step).__module__.partition(".")[0] not in ("monai", "monai_uq")


def _acts_on(step: Callable, key: Hashable) -> bool:
    return not isinstance(step, MapTransform) or key in step.keys


def _require_geometry(steps: Sequence[Callable], item: Item, key: Hashable) -> None:
    """Refuse an image that was loaded from a file, and no longer knows of it."""
    image = item[key]
    loaders = [position for position, step in enumerate(steps) if is_loader(step)]
    if not loaders or "spatial_shape" in image.meta:
        return
    case = item.get("case", source_of(image))
    marked = MetaTensor(image.as_tensor().cpu(), meta={"spatial_shape": image.shape[1:]})
    for position in range(loaders[0] + 1, len(steps)):
        output = _attempt(run_step, steps[position], marked.clone(), key, item)
        if output is not None and "spatial_shape" not in getattr(output, "meta", {}):
            raise InputError(
                f"{case}: {name_step(steps[position], position)} drops the image's place and voxel size, so its maps "
                "cannot be put back. Let it return a MetaTensor with the same metadata, as in "
                "MetaTensor(values).copy_meta_from(image)."
            )
    raise explain_lost_metadata(steps, case)


def _inputs_of(steps: Sequence[Callable], image: MetaTensor, keys: Sequence[Hashable]) -> Iterator[object]:
    """Yield what each step was given, by running them again. From where that fails, the final ``image`` stands in."""
    given = image.meta.get("filename_or_obj")
    for position, (step, key) in enumerate(zip(steps, keys, strict=False)):
        yield image if given is None else given
        is_saver = isinstance(step, transforms.SaveImage | transforms.SaveImaged)
        if given is not None and position + 1 < len(steps) and _acts_on(step, key) and not is_saver:
            given = _attempt(run_step, step, given, key)


def _movement(step: Callable, given: object, item: Item, key: Hashable, position: int) -> Movement | None:
    if not isinstance(given, MetaTensor):  # A loader.
        return None
    moved = None
    for contrast in _CONTRASTS:
        probe = _with_box(given, *contrast)
        if probe is None:
            return None
        output = _attempt(run_step, step, probe.clone(), key, item)
        if _find_box(output, probe) is not None:
            if _is_in_place(output, probe):
                return None
            moved = probe, output
    if moved is None:
        return None
    probe, output = moved
    inverse = inverse_of(step, key)
    if inverse and _is_in_place(_attempt(inverse, output.clone() if torch.is_tensor(output) else output), probe):
        return Movement.UNDONE_BY_ITS_INVERSE
    if isinstance(output, MetaTensor) and not np.allclose(affine_of(output), affine_of(probe)):
        return Movement.RECORDED_IN_THE_AFFINE
    raise InputError(
        f"{source_of(given)}: {name_step(step, position)} moves the voxels and keeps no record of it, so the maps "
        "cannot be put back. Use MONAI's transform for that, such as Flipd, Transposed or SpatialCropd, or a Lambdad "
        "with an inv_func."
    )


def _attempt(function: Callable, *arguments: object) -> object:
    """Return the function's result, or None if it fails.

    That a step refuses a made-up image says nothing of real ones.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*arguments)
    except Exception:
        return None


def _space_last(values: object, like: MetaTensor) -> torch.Tensor | None:
    """Return a view (C, *spatial) of an image whose channels may still come last, or be missing."""
    if not isinstance(values, torch.Tensor | np.ndarray):
        return None
    tensor = values.as_subclass(torch.Tensor) if torch.is_tensor(values) else torch.from_numpy(values.copy())
    loaded = tuple(int(size) for size in like.meta.get("spatial_shape", like.shape[1:]))
    if tensor.dim() == len(loaded):
        return tensor[None]
    if tensor.dim() != len(loaded) + 1:
        return None
    return tensor.movedim(-1, 0) if tensor.shape[:-1] == loaded != tensor.shape[1:] else tensor


def _with_box(image: MetaTensor, outside: float, inside: float) -> MetaTensor | None:
    probe = MetaTensor(torch.full(image.shape, outside, device=image.device)).copy_meta_from(image)
    values = _space_last(probe, image)
    if values is None:
        return None
    box = (
        slice(int(low * n), max(int(high * n), int(low * n) + 1))
        for n, (low, high) in zip(values.shape[1:], _BOX, strict=False)
    )
    values[(slice(None), *box)] = inside
    return probe


def _find_box(image: object, probe: MetaTensor) -> tuple[torch.Size, np.ndarray] | None:
    """Return the image's size, and the middle of what stands out in it. None if nothing does."""
    values, given = _space_last(image, probe), _space_last(probe, probe)
    if values is None or given is None or not values.numel():
        return None
    values = values.float().nan_to_num(0, 1e30, -1e30)
    usual = values.flatten(1).median(dim=1).values.view(-1, *[1] * (values.dim() - 1))
    response = (values - usual).abs().amax(dim=0)
    if values.shape[1:] != given.shape[1:]:
        return values.shape[1:], np.zeros(response.dim())
    if not response.max() > 0:
        return None
    standing_out = (response > response.max() / 2).nonzero()
    return values.shape[1:], (standing_out.amin(dim=0) + standing_out.amax(dim=0)).cpu().numpy() / 2


def _is_in_place(image: object, probe: MetaTensor) -> bool:
    found, expected = _find_box(image, probe), _find_box(probe, probe)
    if found is None or expected is None:
        return expected is None
    return found[0] == expected[0] and bool(np.abs(found[1] - expected[1]).max() < 0.75)
