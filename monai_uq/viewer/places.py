"""Where a reader should look first."""

import numpy as np
from scipy.ndimage import gaussian_filter

from monai_uq.report.planes import NOTABLE

# The doubt is summed in cubes, of which this many span it. Two places are more than _APART cubes from each other.
_NUM_CUBES, _APART = 20, 2
_MIN_CUBE_VOXELS = 3
_MAX_PLACES = 12


def notable_voxels(doubt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (N, 3) of a volume's highest values, and those values."""
    # Transposed, for the order in memory.
    flat = np.flatnonzero(NOTABLE * doubt.max() < doubt.T)
    voxels = np.column_stack(np.unravel_index(flat, doubt.T.shape)[::-1])
    return voxels, doubt[tuple(voxels.T)]


def doubtful_places(
    voxels: np.ndarray, doubts: np.ndarray, spacing: np.ndarray, count: int = _MAX_PLACES
) -> list[list[int]]:
    """Return those ``voxels`` (N, 3) around which most doubt gathers, the worst first, and apart from each other.

    Every edge is a little doubtful, so the highest single value would say little.
    """
    if not len(voxels):
        return []
    positions = (voxels - voxels.min(axis=0)) * spacing.astype(np.float32)
    side = max(_MIN_CUBE_VOXELS * spacing.min(), positions.max() / _NUM_CUBES)
    shape = (_NUM_CUBES + 1,) * 3
    cubes = np.ravel_multi_index(tuple((positions / side).astype(int).T), shape)
    sums = np.bincount(cubes, doubts, np.prod(shape)).reshape(shape)
    gathered = gaussian_filter(sums, 0.6, mode="constant") * (sums > 0)
    places: list[list[int]] = []
    while len(places) < count and gathered.max() > 0:
        cube = gathered.argmax()
        in_cube = np.flatnonzero(cubes == cube)
        highest = in_cube[doubts[in_cube] >= 0.9 * doubts[in_cube].max()]
        from_middle = np.linalg.norm(positions[highest] - positions[highest].mean(axis=0), axis=1)
        places.append(voxels[highest[from_middle.argmin()]].tolist())
        gathered[tuple(slice(max(at - _APART, 0), at + _APART + 1) for at in np.unravel_index(cube, shape))] = 0
    return places
