"""A hundred or so numbers that describe a scan and its outlines, by which an unfamiliar one is told.

The image goes through a fixed bank of filters, which every kind of model can have. All numbers are means over the
whole scan or over a whole structure, so no scan can be rebuilt from them.
"""

import math
from collections.abc import Sequence

import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from scipy import fft, ndimage

from monai_uq.base.grid import Grid
from monai_uq.base.regions import Box, box_around
from monai_uq.base.voxel_runs import VoxelRuns, outermost
from monai_uq.io.arrays import BLOCK_VOXELS
from monai_uq.io.input_grid import affine_of
from monai_uq.prediction.maps import volumes_of
from monai_uq.prediction.prediction import Prediction

# Groups of numbers by name: GEOMETRY, CONTRAST, TEXTURE, SHADING, and for each structure K "shape_K" and "look_K".
# Those of the intensities are there for each channel, from the second on with an ending such as "@2".
# A 2D image that the model resizes also has LAYOUT.
Traits = dict[str, list[float]]
GEOMETRY, CONTRAST, TEXTURE, SHADING, SHAPE, LOOK = "geometry", "contrast", "texture", "shading", "shape", "look"
LAYOUT = "layout"

# Means over a lattice of this many voxels are exact enough, and cost a whole-body CT no more than a crop.
_MAX_VOXELS = 200_000
_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_NUM_SCALES = 3
# Along each axis. Fewer do not tell a slice of the brain from the same slice upside down.
_NUM_COSINES = 12
# In standard deviations of the image. It keeps the logarithm of a flat image finite.
_FAINTEST = 0.01


class _Standardized:
    """A channel (X, Y, Z) in standard deviations from its mean. Only the parts that are asked for become floats."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.shape = values, values.shape
        self._mean, self._deviation = mean_and_deviation(values)

    def __getitem__(self, part: tuple[slice | int | np.ndarray, ...]) -> np.ndarray:
        return (self._values[part].astype(np.float32, order="C") - self._mean) / self._deviation

    def interpolated(self, places: np.ndarray) -> np.ndarray:
        """Return its values at indices (3, N), which need be neither whole nor within the image."""
        places = places.clip(0, np.subtract(self.shape, 1)[:, None])
        if np.abs(places - places.round()).max() < 1e-9:
            return self[tuple(places.round().astype(int))]
        box = box_around(places.astype(int).T, 1, self.shape)
        return ndimage.map_coordinates(self[box], places - [[side.start] for side in box], order=1, mode="nearest")


def traits_of(prediction: Prediction) -> Traits:
    """Describe a scan and its outlines. The numbers depend neither on the intensities' unit nor on the format."""
    volumes, image_affine = volumes_of(prediction.image), affine_of(prediction.image)
    if prediction.image_is_as_stored and min(volumes.shape[1:]) > 1:
        turn = io_orientation(image_affine)
        image_affine = image_affine @ inv_ornt_aff(turn, volumes.shape[1:])
        channels = [_Standardized(apply_orientation(volume, turn)) for volume in volumes]
    else:
        channels = list(map(_Standardized, volumes))
    spacing = voxel_sizes(image_affine)
    traits = {GEOMETRY: _geometry(prediction.grid, spacing, channels[0].shape)}
    endings = ["", *(f"@{number}" for number in range(2, len(channels) + 1))]
    for ending, channel in zip(endings, channels, strict=True):
        sample = channel[_lattice(channel.shape)]
        traits[CONTRAST + ending] = np.percentile(sample, _PERCENTILES).tolist()
        traits[TEXTURE + ending], traits[SHADING + ending] = _texture(channel), _shading(sample)
    if prediction.image.dim() == 3 and volumes.shape[1:3] != prediction.shape[:2]:
        # Resizing makes any picture fit the network, even one that lies on its side.
        traits[LAYOUT] = _layout(channels[0][:, :, 0])
    affine = affine_of(prediction.frame)
    to_image = np.linalg.solve(image_affine, affine)
    for region in prediction.regions:
        value, voxels = region.value, region.voxels
        if len(voxels):
            layers = _layers(voxels, prediction.shape)
            inside, rim, around = (to_image[:3, :3] @ places + to_image[:3, 3:] for places in layers)
            size = len(voxels) * abs(np.linalg.det(affine[:3, :3]))
            traits[f"{SHAPE}_{value}"] = _shape(inside, size, channels[0].shape, spacing)
            for ending, channel in zip(endings, channels, strict=True):
                traits[f"{LOOK}_{value}{ending}"] = _look(channel, inside, rim, around)
    return {group: [round(float(number), 5) for number in numbers] for group, numbers in traits.items()}


def parse_group(name: str) -> tuple[str, int | None, int | None]:
    """Return a group's kind, its structure's label value, and its channel's number if that is not the first."""
    rest, _, channel = name.partition("@")
    kind, _, value = rest.partition("_")
    return kind, int(value) if value else None, int(channel) if channel else None


def _geometry(grid: Grid, seen_spacing: np.ndarray, seen_shape: tuple[int, ...]) -> list[float]:
    """Return the sorted logarithms of the input voxel's sides, and of those of the field that the model sees."""
    sides = np.sort(np.where(np.arange(3) < grid.measured_axes, grid.spacing, 1))
    if np.all(sides < 0.99 * np.sort(seen_spacing)):
        # Resampling takes away what is finer, so the model gets what a scan of its own voxel size would give it.
        sides = np.sort(seen_spacing)
    return [*np.log(sides), *np.log(np.sort(seen_spacing * seen_shape))]


def _lattice(shape: Sequence[int]) -> Box:
    long_axes = max(sum(size > 32 for size in shape), 1)
    step = math.ceil((math.prod(shape) / _MAX_VOXELS) ** (1 / long_axes))
    return tuple(slice(0, size, step if size > 32 else 1) for size in shape)


def mean_and_deviation(channel: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return those of an image's channel (X, Y, Z), without its extremes. A flat one has the deviation 1."""
    sample = channel[_lattice(channel.shape)].astype(np.float64, order="C")
    sample = sample.clip(*np.percentile(sample, [0.1, 99.9]))
    return np.float32(sample.mean()), np.float32(sample.std() or 1)


def _texture(channel: _Standardized | np.ndarray) -> list[float]:
    """Return by scale and axis the logarithms of the mean slope, and of the mean curvature's ratio to it."""
    energies = []
    for scale in range(_NUM_SCALES):
        channel = _halved(channel) if scale else channel
        for axis, size in enumerate(channel.shape):
            if size < 3:
                energies += [0.0, 0.0]
                continue
            box = _lattice([side - 2 * (own == axis) for own, side in enumerate(channel.shape)])
            before, middle, after = (
                channel[(*box[:axis], slice(start, size - 2 + start, box[axis].step), *box[axis + 1 :])]
                for start in range(3)
            )
            slope = np.abs(after - before).mean() + _FAINTEST
            curvature = np.abs(after + before - 2 * middle).mean() + _FAINTEST
            energies += [math.log(slope), math.log(curvature / slope)]
    return energies


def _halved(channel: _Standardized | np.ndarray) -> np.ndarray:
    """Return the means over blocks of two voxels along each axis that has as many."""
    sides = [min(size, 2) for size in channel.shape]
    means = np.empty([size // side for size, side in zip(channel.shape, sides, strict=True)], np.float32)
    (num_x, num_y, num_z), (side_x, side_y, side_z) = means.shape, sides
    # Slabs across the middle axis have long rows, whichever of the other two is contiguous.
    step = max(BLOCK_VOXELS // (4 * num_x * num_z), 1)
    for start in range(0, num_y, step):
        slab = channel[: num_x * side_x, start * side_y : min(start + step, num_y) * side_y, : num_z * side_z]
        total = sum(slab[x::side_x, y::side_y, z::side_z] for x, y, z in np.ndindex(*sides))
        means[:, start : start + step] = total / math.prod(sides)
    return means


def _shading(sample: np.ndarray) -> list[float]:
    """Return how the intensity rises along each axis, towards its two ends, and along each diagonal."""
    x, y, z = np.meshgrid(*((2 * np.arange(size) + 1) / size - 1 for size in sample.shape), indexing="ij", sparse=True)
    return [float((sample * trend).mean()) for trend in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]


def _layout(picture: np.ndarray) -> list[float]:
    """Return the coarsest coefficients of a picture's cosine transform, but for its mean."""
    coefficients = fft.dctn(picture, norm="ortho")[:_NUM_COSINES, :_NUM_COSINES] / math.sqrt(picture.size)
    return np.pad(coefficients, [(0, _NUM_COSINES - count) for count in coefficients.shape]).ravel()[1:].tolist()


def _layers(voxels: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the indices (3, N) of a structure's voxels, of its outermost ones, and of those just outside it."""
    shape = (*shape, 1)[:3]
    runs = VoxelRuns.of(voxels, shape)
    corner, size = runs.bounds(margin=np.array([1, 1, shape[2] > 1]))
    mask = runs.in_box(corner, size)
    # A 2D image has no neighbours across its slice.
    mask = mask if shape[2] > 1 else mask[..., 0]
    layers = [np.flatnonzero(layer) for layer in (mask, outermost(mask), outermost(~mask))]
    return [np.unravel_index(layer[:: math.ceil(len(layer) / _MAX_VOXELS)], size) + corner[:, None] for layer in layers]


def _shape(places: np.ndarray, size: float, image_shape: tuple[int, ...], spacing: np.ndarray) -> list[float]:
    """Return the logarithm of its size; and along the image's axes its place, extent, tilt and lopsidedness."""
    centre = places.mean(axis=1)
    # A voxel has an extent of its own.
    deviations = np.sqrt(places.var(axis=1) + 1 / 12)
    scaled = (places - centre[:, None]) / deviations[:, None]
    tilts = (scaled @ scaled.T / places.shape[1])[np.triu_indices(3, 1)]
    lopsidedness = np.arcsinh((np.square(scaled) * scaled).mean(axis=1))
    return [math.log(size), *((centre + 0.5) / image_shape), *np.log(deviations * spacing), *tilts, *lopsidedness]


def _look(channel: _Standardized, inside: np.ndarray, rim: np.ndarray, around: np.ndarray) -> list[float]:
    """Return the mean and deviation of the intensity in a structure and around it, and the step at its outline."""
    within, at_rim, beyond = map(channel.interpolated, (inside, rim, around))
    return [within.mean(), within.std(), beyond.mean(), beyond.std(), at_rim.mean() - beyond.mean()]
