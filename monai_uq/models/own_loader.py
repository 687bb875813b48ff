"""What a pipeline's own loader is given."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.config import PathLike
from monai.data import ImageReader, MetaTensor, PILReader
from monai.transforms import Compose, LoadImage, LoadImaged
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_files import is_dicom_file, series_at
from monai_uq.io.images import has_dicom_name, has_image_ending, open_image, read_image, source_of
from monai_uq.io.limits import check_voxel_count
from monai_uq.prediction.way_back import steps_of
from monai_uq.upstream.loaders import readers_of

# The options by which a reader would give other voxels than the file holds, with the values that do not.
_READER_OPTIONS: dict[str, tuple[object, ...]] = {
    "as_closest_canonical": (False,),
    "converter": (None,),
    "reverse_indexing": (True,),
}


@contextmanager
def files_for_loader(paths: Sequence[str], phase: int | None) -> Iterator[list[str]]:
    """Yield the files themselves, but a DICOM series or one phase as a NIfTI file that lasts as long as the block.

    MONAI's readers stack slices by their numbers, drop a gantry's tilt, and cannot pick a series or a phase.
    """
    with tempfile.TemporaryDirectory(prefix="monai_uq_") as folder:
        files = [_loadable(path, phase, Path(folder) / f"{index}.nii") for index, path in enumerate(paths)]
        try:
            yield files
        except RuntimeError:
            # MONAI says only which transform has failed. If the file is damaged, our reader says how.
            for path in filter(has_image_ending, paths):
                read_image(path, phase)
            raise


class _TensorReader(ImageReader):
    """Gives MONAI's loader an image (C, *spatial) as its own readers give a file's. A name lists channels."""

    def __init__(self, image: MetaTensor, channel_dim: int) -> None:
        self.image, self.channel_dim = image, channel_dim

    def verify_suffix(self, filename: Sequence[PathLike] | PathLike) -> bool:
        return True

    def read(self, data: Sequence[PathLike] | PathLike, **kwargs: object) -> np.ndarray:
        (name,) = ensure_tuple(data)
        return self.image.numpy()[list(map(int, name.split()))]

    def get_data(self, img: np.ndarray) -> tuple[np.ndarray, dict]:
        meta = self.image.meta | {"original_channel_dim": self.channel_dim if len(img) > 1 else math.nan}
        meta |= {"affine": self.image.affine.numpy(), "spatial_shape": np.array(img.shape[1:]), "space": "RAS"}
        return np.moveaxis(img, 0, self.channel_dim) if len(img) > 1 else img[0], meta


def loading_from_memory(preprocessing: Callable, image: MetaTensor) -> Callable:
    """Return a copy of a preprocessing whose loaders read ``image``. In place of a path they take "0 1", or "2"."""
    # The channels of several files come first, and those of one file or a picture last.
    stated = [getattr(getattr(step, "adjuster", step), "input_channel_dim", None) for step in steps_of(preprocessing)]
    reader = _TensorReader(image, -1 if image.dim() == 3 or {-1, 3} & {*stated} else 0)

    def rewired(step: Callable) -> Callable:
        if isinstance(step, Compose):
            step = copy.copy(step)
            step.transforms = tuple(map(rewired, step.transforms))
        elif isinstance(step, LoadImage | LoadImaged):
            for own, (option, usual) in product(readers_of(step), _READER_OPTIONS.items()):
                # Reversed axes are the default for pictures alone.
                is_usual = option == "reverse_indexing" and not isinstance(own, PILReader)
                if not is_usual and getattr(own, option, usual[0]) not in usual:
                    raise InputError(
                        f"{source_of(image)}: the pipeline's {type(own).__name__} changes what it reads with {option}, "
                        "which cannot be done to an image in memory. Give the file, or make that a step of its own."
                    )
            return partial(step, reader=reader)
        return step

    return rewired(preprocessing)


def name_sources(item: object, given: Sequence[str], paths: Sequence[str]) -> None:
    """Let each loaded image of an item name the file that it stands for."""
    sources = dict(zip(given, paths, strict=True))
    for image in item.values() if isinstance(item, Mapping) else ():
        if isinstance(image, MetaTensor) and image.meta.get("filename_or_obj") in sources:
            image.meta["filename_or_obj"] = sources[image.meta["filename_or_obj"]]


def _loadable(path: str, phase: int | None, copy: Path) -> str:
    try:
        shape = open_image(path).grid.shape
    except InputError:
        # Given one file of a series with a gap, the loader would read that slice alone.
        if Path(path).is_dir() or phase is not None or (is_dicom_file(Path(path)) and _is_stack(Path(path))):
            raise
        # The loader may read what we do not.
        return path
    check_voxel_count(path, shape)
    if phase is None and not has_dicom_name(path):
        return path
    image = read_image(path, phase)
    nib.save(nib.Nifti2Image(image.as_tensor().movedim(0, -1).squeeze(-1).numpy(), image.affine.numpy()), copy)
    return str(copy)


def _is_stack(path: Path) -> bool:
    with suppress(InputError):
        return len({plane.position for plane in series_at(path)}) > 1
    return False
