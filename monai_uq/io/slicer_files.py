"""3D Slicer's ``.seg.nrrd``: label maps in layers, with the name and colour of each segment in the header."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import nrrd
import numpy as np
import torch
from isal import igzip
from monai.data import MetaTensor
from scipy import ndimage

from monai_uq.base.colours import rgb_of
from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Region
from monai_uq.io.formats import RAS_TO_LPS, naming_damage
from monai_uq.io.images import open_image, source_of
from monai_uq.io.itk_formats import read_nrrd_texts
from monai_uq.io.limits import check_voxel_count
from monai_uq.io.marks import LABEL_MARK
from monai_uq.io.pictures import ROWS_FIRST_KEY, is_picture
from monai_uq.io.placing import blank_on, resample_onto
from monai_uq.io.writer import new_file


def picture_affine(picture: MetaTensor) -> np.ndarray:
    """Return the matrix that Slicer gives a picture: pixels of 1 mm, rows to the left and columns to the back."""
    return RAS_TO_LPS[:, [1, 0, 2, 3]] if picture.meta.get(ROWS_FIRST_KEY) else RAS_TO_LPS


def slicer_segment_names(path: Path) -> dict[tuple[int, int], str]:
    """Return the names of a file's segments by layer and value. A file that is not Slicer's has none."""
    with naming_damage(path):
        header, names = read_nrrd_texts(path), {}
        for number in itertools.takewhile(lambda number: f"Segment{number}_Name" in header, itertools.count()):
            # Slicer's first versions gave each segment a layer of its own.
            layer, value = header.get(f"Segment{number}_Layer", number), header.get(f"Segment{number}_LabelValue", 1)
            names[int(layer), int(value)] = header[f"Segment{number}_Name"]
    return names


def read_slicer_segments(path: Path, image: MetaTensor) -> dict[tuple[int, int], np.ndarray]:
    """Return the flat indices on the grid of ``image`` of each segment that is not empty, by layer and value."""
    header, names = open_image(path), slicer_segment_names(path)
    # The limit counts voxels of four bytes, and a layer has one.
    check_voxel_count(path, [*header.grid.shape, math.ceil(header.volumes / 4)])
    with naming_damage(path):
        array, fields = nrrd.read(str(path))
        if array.ndim == 4:
            is_spatial = [step is not None and np.isfinite(step).all() for step in fields["space directions"]]
            array = np.moveaxis(array, is_spatial.index(False), 0)
        layers = array.reshape(-1, *header.grid.shape)
    if is_picture(source_of(image)):
        image = blank_on(Grid(image.shape[1:], picture_affine(image), picture_affine(image)), source_of(image))
    segments = {}
    for number, layer in enumerate(layers):
        if not layer.any():
            continue
        # Torch has no arithmetic of unsigned types beyond a byte.
        values = layer if layer.dtype == np.uint8 else layer.round().astype(np.int32)
        stored = MetaTensor(torch.from_numpy(values)[None], meta=blank_on(header.grid, path).meta)
        for value, (voxels,) in ndimage.value_indices(resample_onto(stored, image, 0).ravel(), ignore_value=0).items():
            if (number, int(value)) not in names:
                raise InputError(f"{path}: holds the value {value}, which no segment has. Save it again from Slicer.")
            segments[number, int(value)] = voxels
    return segments


def write_slicer_segments(path: Path, structures: Sequence[Region], shape: Sequence[int], affine: np.ndarray) -> None:
    """Write structures, in further layers where they overlap. ``affine`` is to RAS, as Slicer places the image."""
    layers, layer_of = _layers(structures, shape)
    *directions, origin = ("({},{},{})".format(*column) for column in (RAS_TO_LPS @ affine)[:3].T)
    sizes, kinds = list(shape), ["domain"] * 3
    if len(layers) > 1:
        sizes, kinds, directions = [len(layers), *sizes], ["list", *kinds], ["none", *directions]
    extent = " ".join(f"0 {size - 1}" for size in shape)
    geometry = "".join(f"{number};" for number in [*affine.ravel().tolist(), *extent.split()])
    # pynrrd writes ASCII alone, and Slicer's names are UTF-8.
    lines = [
        *("NRRD0004", f"# {LABEL_MARK}", f"type: {layers[0].dtype.name}", f"dimension: {len(sizes)}"),
        *("space: left-posterior-superior", f"sizes: {' '.join(map(str, sizes))}"),
        *(f"space directions: {' '.join(directions)}", f"kinds: {' '.join(kinds)}"),
        *("endian: little", "encoding: gzip", f"space origin: {origin}"),
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        f"Segmentation_ConversionParameters:=Reference image geometry|{geometry}|The grid of the scan.&",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ]
    for number, (structure, layer) in enumerate(zip(structures, layer_of, strict=True)):
        fields = {
            "ID": f"Segment_{structure.value}",
            "Name": structure.printable_name,
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{part / 255:.6g}" for part in rgb_of(structure.value)),
            "ColorAutoGenerated": 0,
            "LabelValue": structure.value,
            "Layer": layer,
            "Extent": extent,
        }
        lines += [f"Segment{number}_{name}:={value}" for name, value in fields.items()]
    with new_file(path) as partial, partial.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode(errors="replace"))
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
            for slices in zip(*layers, strict=True):
                stream.write(np.stack(slices, axis=-1).tobytes())


def _layers(structures: Sequence[Region], shape: Sequence[int]) -> tuple[list[np.ndarray], list[int]]:
    """Return label maps (Z, Y, X), and for each structure the first in which it overlaps no other."""
    dtype = np.min_scalar_type(max((structure.value for structure in structures), default=1))
    layers, layer_of = [np.zeros(shape[::-1], dtype=dtype)], []
    for structure in structures:
        places = np.unravel_index(structure.voxels, shape)[::-1]
        free = next((number for number, layer in enumerate(layers) if not layer[places].any()), len(layers))
        if free == len(layers):
            layers.append(np.zeros_like(layers[0]))
        layers[free][places] = structure.value
        layer_of.append(free)
    return layers, layer_of
