"""A hundred or so numbers that describe a scan and its outlines, by which an unfamiliar one is told.

The image goes through a fixed bank of filters, which every kind of model can have. All numbers are means over the
whole scan or over a whole structure, so no scan can be rebuilt from them.
"""

import math

import numpy as np
import torch
from nibabel.affines import apply_affine, voxel_sizes
from scipy import fft, ndimage
from torch.nn import functional

from monai_uq.base.grid import Grid
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import turn_like
from monai_uq.io.input_grid import affine_of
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


def traits_of(prediction: Prediction) -> Traits:
    """Describe a scan and its outlines. The numbers depend neither on the intensities' unit nor on the format."""
    image = prediction.image
    if prediction.image_is_as_stored and image.dim() == 4 and min(image.shape[1:]) > 1:
        image = turn_like(image, np.eye(4))
    values = without_metadata(image).float()
    channels = [_standardized(channel) for channel in values.reshape(len(values), *(*values.shape[1:], 1)[:3]).numpy()]
    spacing = voxel_sizes(affine_of(image))
    traits = {GEOMETRY: _geometry(prediction.grid, spacing, channels[0].shape)}
    endings = ["", *(f"@{number}" for number in range(2, len(channels) + 1))]
    for ending, channel in zip(endings, channels, strict=True):
        traits[CONTRAST + ending] = np.percentile(_lattice(channel), _PERCENTILES).tolist()
        traits[TEXTURE + ending], traits[SHADING + ending] = _texture(channel), _shading(channel)
    if values.dim() == 3 and values.shape[1:] != prediction.shape[:2]:
        # Resizing makes any picture fit the network, even one that lies on its side.
        traits[LAYOUT] = _layout(channels[0][..., 0])
    affine = affine_of(prediction.frame)
    to_image = np.linalg.solve(affine_of(image), affine)
    for region in prediction.regions:
        value, voxels = region.value, region.voxels
        if len(voxels):
            inside, rim, around = (apply_affine(to_image, places) for places in _layers(voxels, prediction.shape))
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


def _lattice(values: np.ndarray) -> np.ndarray:
    long_axes = max(sum(size > 32 for size in values.shape), 1)
    step = math.ceil((values.size / _MAX_VOXELS) ** (1 / long_axes))
    return values[tuple(slice(None, None, step if size > 32 else 1) for size in values.shape)]


def mean_and_deviation(channel: np.ndarray) -> tuple[np.float32, np.float32]:
    """Return those of an image's channel (X, Y, Z), without its extremes. A flat one has the deviation 1."""
    sample = _lattice(channel).astype(np.float64)
    sample = sample.clip(*np.percentile(sample, [0.1, 99.9]))
    return np.float32(sample.mean()), np.float32(sample.std() or 1)


def _standardized(channel: np.ndarray) -> np.ndarray:
    mean, deviation = mean_and_deviation(channel)
    return (channel - mean) / deviation


def _texture(channel: np.ndarray) -> list[float]:
    """Return by scale and axis the logarithms of the mean slope, and of the mean curvature's ratio to it."""
    energies = []
    for _ in range(_NUM_SCALES):
        for axis in range(3):
            rows = np.moveaxis(channel, axis, 0)
            if len(rows) < 3:
                energies += [0.0, 0.0]
                continue
            before, middle, after = (_lattice(rows[start : len(rows) - 2 + start]) for start in range(3))
            slope = np.abs(after - before).mean() + _FAINTEST
            curvature = np.abs(after + before - 2 * middle).mean() + _FAINTEST
            energies += [math.log(slope), math.log(curvature / slope)]
        halved = [min(size, 2) for size in channel.shape]
        channel = functional.avg_pool3d(torch.from_numpy(channel)[None], halved)[0].numpy()
    return energies


def _shading(channel: np.ndarray) -> list[float]:
    """Return how the intensity rises along each axis, towards its two ends, and along each diagonal."""
    sample = _lattice(channel)
    x, y, z = np.meshgrid(*((2 * np.arange(size) + 1) / size - 1 for size in sample.shape), indexing="ij", sparse=True)
    return [float((sample * trend).mean()) for trend in (x, y, z, x * x, y * y, z * z, x * y, x * z, y * z)]


def _layout(picture: np.ndarray) -> list[float]:
    """Return the coarsest coefficients of a picture's cosine transform, but for its mean."""
    coefficients = fft.dctn(picture, norm="ortho")[:_NUM_COSINES, :_NUM_COSINES] / math.sqrt(picture.size)
    return np.pad(coefficients, [(0, _NUM_COSINES - count) for count in coefficients.shape]).ravel()[1:].tolist()


def _layers(voxels: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return the indices (N, 3) of a structure's voxels, of its outermost ones, and of those just outside it."""
    places = np.array(np.unravel_index(voxels, (*shape, 1)[:3])).T
    corner = places.min(axis=0) - 1
    mask = np.zeros(places.max(axis=0) - corner + 2, dtype=bool)
    mask[tuple((places - corner).T)] = True
    neighbours = ndimage.generate_binary_structure(3, 1)
    if (*shape, 1)[2] == 1:
        neighbours[:, :, [0, 2]] = False
    rim, around = mask & ~ndimage.binary_erosion(mask, neighbours), ndimage.binary_dilation(mask, neighbours) & ~mask
    layers = [places, np.argwhere(rim) + corner, np.argwhere(around) + corner]
    return [layer[:: math.ceil(len(layer) / _MAX_VOXELS)] for layer in layers]


def _shape(places: np.ndarray, size: float, image_shape: tuple[int, ...], spacing: np.ndarray) -> list[float]:
    """Return the logarithm of its size; and along the image's axes its place, extent, tilt and lopsidedness."""
    centre = places.mean(axis=0)
    # A voxel has an extent of its own.
    deviations = np.sqrt(places.var(axis=0) + 1 / 12)
    scaled = (places - centre) / deviations
    tilts = (scaled.T @ scaled / len(scaled))[np.triu_indices(3, 1)]
    lopsidedness = np.arcsinh((scaled**3).mean(axis=0))
    return [math.log(size), *((centre + 0.5) / image_shape), *np.log(deviations * spacing), *tilts, *lopsidedness]


def _look(channel: np.ndarray, inside: np.ndarray, rim: np.ndarray, around: np.ndarray) -> list[float]:
    """Return the mean and deviation of the intensity in a structure and around it, and the step at its outline."""
    within, at_rim, beyond = (
        ndimage.map_coordinates(channel, places.T, order=1, mode="nearest") for places in (inside, rim, around)
    )
    return [within.mean(), within.std(), beyond.mean(), beyond.std(), at_rim.mean() - beyond.mean()]
