"""Saving maps so that they overlay their image exactly."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from monai.config import KeysCollection, PathLike
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import MapTransform
from nibabel.affines import voxel_sizes

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path
from monai_uq.io.formats import read_nifti_header
from monai_uq.io.images import image_stem, is_nifti
from monai_uq.io.runs import describe_map, map_path
from monai_uq.transforms.maps import KIND_KEY, SOURCE_KEY

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


class SaveMapsd(MapTransform):
    """Write each key to ``output_dir/CASE/CASE_KEY.nii.gz``: labels as integers, every other map as float32.

    CASE is the item's "case" if it has one, otherwise the image's file name without its extension.
    Several channels go along the fourth axis.

    Args:
        keys: MetaTensors (K, *spatial), usually after :class:`InvertGeometryd`.
        output_dir: created if need be.
    """

    def __init__(self, keys: KeysCollection, output_dir: PathLike, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.output_dir = output_dir
        self._source_of: dict[str, str] = {}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        for key in self.key_iterator(data):
            source = str(getattr(data[key], "meta", {}).get("filename_or_obj", ""))
            case = str(data.get("case") or image_stem(source))
            if not isinstance(data[key], MetaTensor) or case in ("", ".", "..") or Path(case).name != case:
                raise InputError(
                    f"{key!r} cannot be saved as case {case!r}: it must be a MetaTensor from a loaded image, "
                    'or the item needs a plain name under "case".'
                )
            if (other := self._source_of.setdefault(case.casefold(), source)) != source:
                raise InputError(
                    f"{source}: its maps would overwrite those of {other}. Rename one file, or give each item "
                    'a name of its own under "case".'
                )
            # ISA-L compresses as well as nibabel's zlib, in a tenth of the time.
            content = igzip.compress(_to_nifti(data[key], source).to_bytes(), compresslevel=1, mtime=0)
            with atomic_path(map_path(self.output_dir, case, key)) as partial:
                partial.write_bytes(content)
        return dict(data)


def _to_nifti(map_: MetaTensor, source: str) -> nib.Nifti1Image:
    values = map_.as_tensor().detach().cpu()
    if map_.meta.get(KIND_KEY) == "label" or not values.is_floating_point():
        lowest, highest = values.aminmax()
        values = values.to(torch.uint8 if lowest >= 0 and highest <= 255 else torch.int32)
    else:
        values = values.float()
    if len(values) > 1:
        values = values.reshape(*(*values.shape, 1, 1)[:4])
    # In the file's order of axes, into which torch turns it faster than NumPy.
    array = values.permute(0, *range(values.dim() - 1, 0, -1)).contiguous().squeeze(0).numpy().T
    affine = to_affine_nd(3, map_.affine.cpu().numpy())
    image = nib.Nifti1Image(array, affine)
    directions = affine[:3, :3] / voxel_sizes(affine)
    # A qform cannot hold the shear of a tilted gantry, and would put the map elsewhere.
    if np.allclose(directions.T @ directions, np.eye(3), atol=1e-3):
        image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = describe_map(map_.meta.get(KIND_KEY, "map"), map_.meta.get(SOURCE_KEY, ""))
    original_affine = torch.as_tensor(map_.meta.get("original_affine", torch.nan)).double()
    if is_nifti(source) and Path(source).is_file() and torch.allclose(map_.affine.double(), original_affine):
        # Programs disagree about a header whose sform, qform and pixdim conflict. A copy is read as the image is.
        header = read_nifti_header(source)
        for field in _GEOMETRY_FIELDS:
            image.header[field] = header[field]
        image.header["pixdim"][:4] = header["pixdim"][:4]
        return nib.Nifti1Image(array, None, image.header)
    return image
