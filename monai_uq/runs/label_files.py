"""Writing masks as a label file that lies exactly where the model's does. It needs no torch."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal import igzip

from monai_uq.base.errors import InputError
from monai_uq.io.label_tables import names_extension, value_names
from monai_uq.io.nifti import read_nifti_header
from monai_uq.io.pictures import write_picture
from monai_uq.io.runs import describe_map
from monai_uq.io.writer import NewFile
from monai_uq.runs.masks import Mask, as_label, count_voxels
from monai_uq.runs.outline import OutlineFile


def write_nifti_label(masks: Sequence[Mask], like: OutlineFile, path: Path, new_file: NewFile) -> None:
    """Write a ``.nii.gz`` file with the geometry, the names and the channels of the model's label ``like``."""
    shape, header = like.grid.shape, read_nifti_header(like.path).as_byteswapped("=")
    _require_one_mask_a_value(masks, like)
    if like.has_channels:
        of_value = {mask.value: [Mask(1, mask.box, mask.inside)] for mask in masks}
        volumes = [as_label(of_value.get(value, []), shape) for value in like.run.names_of(like.case)]
    else:
        volumes = [as_label(masks, shape)]
        if len(masks) > 1 and np.count_nonzero(volumes[0]) != sum(count_voxels([mask], shape) for mask in masks):
            raise InputError(f"{like.case}: its label has one value a voxel, so its structures cannot overlap.")
        if names := value_names(like.path):
            header.extensions.append(names_extension(names))
    pixdim = header["pixdim"].copy()
    header.set_data_shape((*shape, len(volumes)) if len(volumes) > 1 else header.get_data_shape()[:3])
    header.set_data_dtype(volumes[0].dtype)
    header.set_slope_inter(1, 0)
    header["pixdim"], header["vox_offset"], header["descrip"] = pixdim, 0, describe_map("label", "corrected")
    beginning = io.BytesIO()
    header.write_to(beginning)
    # The voxels go to the compressor as they lie in memory. Through nibabel, a large CT takes three times as long.
    with new_file(path) as partial, partial.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        stream.write(beginning.getvalue().ljust(int(header["vox_offset"]), b"\0"))
        for volume in volumes:
            stream.write(volume.T.reshape(-1).view(np.uint8).data)


def write_png_label(masks: Sequence[Mask], like: OutlineFile, path: Path, new_file: NewFile) -> None:
    """Write a picture's label values as a PNG file that a viewer turns as it turns the model's ``CASE_seg.png``."""
    write_picture(as_label(masks, like.grid.shape)[..., 0], path, like.run.path_of(like.case, "seg.png"), new_file)


def _require_one_mask_a_value(masks: Sequence[Mask], like: OutlineFile) -> None:
    values = [mask.value for mask in masks]
    known = set(like.run.names_of(like.case)) if like.has_channels else {value for value in values if value > 0}
    if len(set(values)) < len(values) or not known.issuperset(values):
        raise InputError(f"{like.case}: needs at most one mask for each of its label values, but has {values}.")
