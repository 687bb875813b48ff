"""Writing a map so that it overlays its image exactly."""

from collections.abc import Mapping
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from monai.data import MetaTensor

from monai_uq.io.arrays import in_file_order
from monai_uq.io.formats import is_nifti
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of, input_grid, loaded_affine
from monai_uq.io.label_tables import names_extension
from monai_uq.io.nifti import has_right_angles, read_nifti_header
from monai_uq.io.pictures import ROWS_FIRST_KEY, is_picture, write_picture
from monai_uq.io.runs import KIND_KEY, SOURCE_KEY, describe_map, map_path
from monai_uq.io.structure_names import plain_name
from monai_uq.io.writer import new_file

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def outline_names(count: int) -> list[str]:
    return [f"outline_{number}" for number in range(1, count + 1)]


def _is_label(name: str) -> bool:
    return name in ("seg", "kept") or name.startswith(("outline_", "inner_", "outer_"))


def map_paths(output_dir: Path, case: str, name: str) -> list[Path]:
    """Return the files that a map of this name may become."""
    path = map_path(output_dir, case, name)
    return [path, path.with_name(f"{case}_{name}.png")] if _is_label(name) else [path]


def write_map(map_: MetaTensor, output_dir: Path, case: str, name: str, names: Mapping[int, str] | None = None) -> None:
    """Write (K, *spatial) as NIfTI. A picture's label is also a PNG file, or one a channel if they may overlap.

    Args:
        names: of the label values. They go into the header of a label with one value a voxel.
    """
    if map_.meta.get(ROWS_FIRST_KEY):
        map_ = MetaTensor(map_.as_tensor().swapaxes(1, 2), meta=map_.meta)
    path, source = map_path(output_dir, case, name), source_of(map_)
    image = to_nifti(map_)
    named = {value: text for value, text in (names or {}).items() if value and plain_name(text)}
    if named and _is_label(name) and len(map_) == 1:
        image.header.extensions.append(names_extension(named))
    # ISA-L compresses as well as nibabel's zlib, in a tenth of the time.
    with new_file(path) as partial, partial.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
        image.to_stream(stream)
    if _is_label(name) and is_picture(source) and Path(source).is_file():
        for number, channel in enumerate(map_.as_tensor().cpu().numpy(), start=1):
            ending = f"_{number}.png" if len(map_) > 1 else ".png"
            write_picture(channel.reshape(channel.shape[:2]), path.with_name(f"{case}_{name}{ending}"), like=source)


def to_nifti(map_: MetaTensor) -> nib.Nifti1Image:
    """Return a map (K, *spatial) as NIfTI that overlays its image in any viewer, and claims no unit that it lacks."""
    tensor = map_.as_tensor().detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if map_.meta.get(KIND_KEY) == "label" or not tensor.is_floating_point():
        dtype = np.dtype(np.uint8 if values.min() >= 0 and values.max() <= 255 else np.int32)
    else:
        dtype = np.dtype(np.float32)
    volumes = in_file_order(values.reshape((*values.shape, 1, 1)[:4]), dtype)
    array = np.moveaxis(volumes, 0, 3) if len(values) > 1 else volumes.reshape(values.shape)[0]
    grid, source = input_grid(map_), source_of(map_)
    is_on_input = "original_affine" in map_.meta and np.allclose(affine_of(map_), loaded_affine(map_))
    affine = grid.viewer_affine if is_on_input else grid.affine @ np.linalg.solve(loaded_affine(map_), affine_of(map_))
    image = nib.Nifti1Image(array, affine)
    # A qform cannot hold the shear of a tilted gantry, and would put the map elsewhere.
    if has_right_angles(affine, 1e-3):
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
