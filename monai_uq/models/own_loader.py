"""What a pipeline's own loader is given."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel as nib
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_files import is_dicom_file, series_at
from monai_uq.io.images import has_dicom_name, has_image_ending, open_image, read_image
from monai_uq.io.limits import check_voxel_count


@contextmanager
def files_for_loader(paths: Sequence[str], phase: int | None) -> Iterator[list[str]]:
    """The files themselves, but a DICOM series or one phase of a scan as a NIfTI file for the length of the block.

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


def name_sources(item: Any, given: Sequence[str], paths: Sequence[str]) -> None:
    """Let each loaded image of an item name the file that it stands for."""
    sources = dict(zip(given, paths, strict=True))
    for image in item.values():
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
