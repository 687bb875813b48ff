"""Faults that are planted in a scan's label, each in one structure."""

import nibabel as nib
import numpy as np
from scipy import ndimage

UNFINISHED = "its outline stops half way"
# By name, the kind of finding that names each.
KINDS = {
    "cut off at a side": "cut_off",
    "cut off at the first slices": "cut_off",
    "cut off at the last slices": "cut_off",
    "split in two": "fragments",
    "a stray piece": "fragments",
    "a slice missing": "missing_slice",
    UNFINISHED: "missing_slice",
    "exchanged": "wrong_side",
    "absent": "absent",
    "a third of its size": "size",
    "three times its size": "size",
    "half as bright": "brightness",
    "twice as bright": "brightness",
}


def plant(fault, image, label, affine, value, rng):
    """Return the image, label and affine with a fault in one structure, and the values of the structures at fault."""
    image, label, mask, spacing = image.copy(), label.copy(), label == value, nib.affines.voxel_sizes(affine)
    places, faulty = np.argwhere(mask), {value}
    if fault.startswith("cut off"):
        # A fifth to a half of the structure is lost.
        axis, is_upper = (rng.integers(2), rng.random() < 0.5) if "side" in fault else (2, "last" in fault)
        lost = rng.uniform(0.2, 0.5)
        at = int(np.quantile(places[:, axis], 1 - lost if is_upper else lost))
        at = np.clip(at, places[:, axis].min() + (not is_upper), places[:, axis].max() - is_upper)
        box = (*[slice(None)] * axis, slice(0, at + 1) if is_upper else slice(at, None))
        affine = affine @ nib.affines.from_matvec(np.eye(3), np.eye(3)[axis] * (0 if is_upper else at))
        image, label = image[box], label[box]
    elif fault == "split in two":
        # By a slanting slab, so that no slice is empty.
        direction = np.append(rng.choice([-1, 1], 2) * rng.uniform(0.5, 1, 2), 0)
        heights = places * spacing @ direction / np.linalg.norm(direction)
        label[tuple(places[np.abs(heights - np.quantile(heights, rng.uniform(0.3, 0.7))) < 1.5 * spacing[0]].T)] = 0
    elif fault == "a stray piece":
        label[_island(mask, label, spacing, rng.uniform(0.03, 0.1), rng)] = value
    elif fault == "a slice missing":
        at = rng.integers(places[:, 2].min() + 1, places[:, 2].max())
        label[..., at][mask[..., at]] = 0
    elif fault == UNFINISHED:
        lost, heights = rng.uniform(0.3, 0.5), places[:, 2] * rng.choice([-1, 1])
        label[tuple(places[heights > min(np.quantile(heights, 1 - lost), heights.max() - 1)].T)] = 0
    elif fault == "exchanged":
        other = rng.choice(np.setdiff1d(np.unique(label), [0, value]))
        label[label == other], label[mask], faulty = value, other, {value, int(other)}
    elif fault == "absent":
        label[mask] = 0
    elif fault.endswith("size"):
        label[mask] = 0
        label[_resized(mask, spacing, 3 if "times" in fault else 1 / 3)] = value
    else:
        image[mask] *= 2 if "twice" in fault else 0.5
    return image, label, affine, faulty


def _island(mask, label, spacing, share, rng):
    """Return the indices of a ball of background, clear of the structure, that has this share of its voxels."""
    free = np.argwhere((label == 0) & ~ndimage.maximum_filter(mask, 5))
    distances = np.linalg.norm((free - free[rng.integers(len(free))]) * spacing, axis=1)
    count = int(share * mask.sum()) + 1
    return tuple(free[np.argpartition(distances, count)[:count]].T)


def _resized(mask, spacing, factor):
    """Return the mask grown or shrunk evenly, within its slices if those are thick, to this multiple of its voxels."""
    box = tuple(slice(max(axis.min() - 25, 0), axis.max() + 26) for axis in np.nonzero(mask))
    steps = spacing * [1, 1, 1000 if spacing[2] > 2 * spacing[0] else 1]
    depth = ndimage.distance_transform_edt(mask[box], steps) - ndimage.distance_transform_edt(~mask[box], steps)
    # Equal depths go by the smoothed mask, so that a thin wall is thinned and not riddled.
    depth += 1e-3 * ndimage.gaussian_filter(mask[box].astype(float), (2, 2, 0))
    resized = np.zeros_like(mask)
    resized[box] = depth >= np.sort(depth, axis=None)[-int(factor * mask.sum())]
    return resized
