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
from monai.transforms import MapTransform
from nibabel.affines import voxel_sizes

from monai_uq.base.errors import InputError
from monai_uq.cases.case import folded
from monai_uq.io.images import image_stem, is_nifti, source_of
from monai_uq.io.input_grid import affine_of, input_grid, loaded_affine
from monai_uq.io.nifti import read_nifti_header
from monai_uq.io.runs import describe_map, map_path
from monai_uq.io.writer import new_file, protecting, writing_case
from monai_uq.prediction.maps import KIND_KEY, SOURCE_KEY

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


class SaveMapsd(MapTransform):
    """Write each key to ``output_dir/CASE/CASE_KEY.nii.gz``: labels as integers, every other map as float32.

    CASE is the item's "case" if it has one, otherwise the image's file name without its extension.
    Several channels go along the fourth axis. A case's maps appear together, and replace only earlier outputs of ours.

    Args:
        keys: MetaTensors (K, *spatial), usually after :class:`InvertGeometryd`.
        output_dir: created if need be.
    """

    def __init__(self, keys: KeysCollection, output_dir: PathLike, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.output_dir = output_dir
        self._source_of: dict[str, str] = {}

    def planned_files(self, case: str) -> list[Path]:
        return [map_path(self.output_dir, case, key) for key in self.keys]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        cases = {key: self._case_of(data, key) for key in self.key_iterator(data)}
        inputs = [source_of(value) for value in data.values() if isinstance(value, MetaTensor)]
        for case in set(cases.values()):
            with protecting(inputs), writing_case(Path(str(self.output_dir)), case):
                for key in (key for key in cases if cases[key] == case):
                    # ISA-L compresses as well as nibabel's zlib, in a tenth of the time.
                    content = igzip.compress(to_nifti(data[key]).to_bytes(), compresslevel=1, mtime=0)
                    with new_file(map_path(self.output_dir, case, key)) as partial:
                        partial.write_bytes(content)
        return dict(data)

    def _case_of(self, data: Mapping[Hashable, Any], key: Hashable) -> str:
        source = str(getattr(data[key], "meta", {}).get("filename_or_obj", ""))
        case = str(data.get("case") or image_stem(source))
        if not isinstance(data[key], MetaTensor) or case in ("", ".", "..") or Path(case).name != case:
            raise InputError(
                f"{key!r} cannot be saved as case {case!r}: it must be a MetaTensor from a loaded image, "
                'or the item needs a plain name under "case".'
            )
        if (other := self._source_of.setdefault(folded(case), source)) != source:
            raise InputError(
                f"{source}: its maps would overwrite those of {other}. Rename one file, or give each item "
                'a name of its own under "case".'
            )
        return case


def to_nifti(map_: MetaTensor) -> nib.Nifti1Image:
    """A map (K, *spatial) that overlays its image in any viewer, and claims no unit that the image lacks."""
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
    grid, source = input_grid(map_), source_of(map_)
    is_on_input = "original_affine" in map_.meta and np.allclose(affine_of(map_), loaded_affine(map_))
    affine = grid.viewer_affine if is_on_input else grid.affine @ np.linalg.solve(loaded_affine(map_), affine_of(map_))
    image = nib.Nifti1Image(array, affine)
    directions = affine[:3, :3] / voxel_sizes(affine)
    # A qform cannot hold the shear of a tilted gantry, and would put the map elsewhere.
    if np.allclose(directions.T @ directions, np.eye(3), atol=1e-3):
        image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm" if grid.measured_axes else "unknown")
    image.header["descrip"] = describe_map(map_.meta.get(KIND_KEY, "map"), map_.meta.get(SOURCE_KEY, ""))
    if is_on_input and is_nifti(source) and Path(source).is_file():
        # Programs disagree about a header whose sform, qform and pixdim conflict. A copy is read as the image is.
        header = read_nifti_header(source)
        for field in _GEOMETRY_FIELDS:
            image.header[field] = header[field]
        image.header["pixdim"][:4] = header["pixdim"][:4]
        return nib.Nifti1Image(array, None, image.header)
    return image
