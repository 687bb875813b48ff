"""The separate pieces of a structure, each with its size, position and confidence."""

import math
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.base.grid import Grid
from monai_uq.prediction.structures import FoundStructure, pairwise_dice
from monai_uq.prediction.voxel_sets import connected_pieces, find_among, number_pieces

# A row of lesions.csv.
Lesion = dict[str, float]


@dataclass(frozen=True)
class LabelFrame:
    """Where the voxels of a label lie.

    Attributes:
        shape: of the label.
        grid: of the input, which says what is known of sizes and directions.
        voxel_size: of a voxel of the label, in the unit of the grid's ``size_name``.
        viewer_affine: 4 x 4, from the label's indices to the millimetres that a viewer shows.
    """

    shape: tuple[int, ...]
    grid: Grid
    voxel_size: float
    viewer_affine: np.ndarray


def list_lesions(
    structure: FoundStructure, label: LabelFrame, doubt_voxels: np.ndarray, has_samples: bool, has_probability: bool
) -> list[Lesion]:
    """Return the pieces that touch at no corner, largest first. Sizes and places in mm are left out if unknown.

    Args:
        doubt_voxels: for each voxel of the structure, the flat index of the nearest on the grid of its doubt.
        has_samples: whether there are samples that could disagree. Without, the confidence is NaN.
        has_probability: False for one hard mask, whose mean probability is NaN.
    """
    if not len(structure.voxels):
        return []
    places = np.array(np.unravel_index(structure.voxels, label.shape))
    piece_of_voxel, doubt = number_pieces(structure.voxels, label.shape), structure.doubt
    inside, beneath = find_among(doubt.voxels, doubt_voxels)
    pieces, probabilities = np.zeros(len(doubt.voxels), dtype=np.int32), np.zeros(len(piece_of_voxel))
    pieces[beneath[inside]], probabilities[inside] = piece_of_voxel[inside], doubt.probability[beneath[inside]]
    owners = _owners(doubt.in_box(pieces), doubt.in_box(doubt.votes > 0)).ravel()
    votes, differing = (
        np.bincount(owners, doubt.in_box(part).ravel(), piece_of_voxel.max() + 1)
        for part in (doubt.votes, doubt.differing)
    )
    lesions = []
    for piece, (members,) in ndimage.value_indices(piece_of_voxel).items():
        centre = np.pad(places[:, members].mean(axis=1), (0, 3 - len(places)))
        lesion: Lesion = {"voxels": len(members)}
        if label.grid.measured_axes:
            lesion[label.grid.size_name] = len(members) * label.voxel_size
        if label.grid.measured_axes and label.grid.is_oriented:
            lesion |= zip(("r_mm", "a_mm", "s_mm"), apply_affine(label.viewer_affine, centre).tolist(), strict=True)
        lesion |= zip(("i", "j", "k"), centre.round().astype(int).tolist(), strict=True)
        # No sample's agreement speaks for a piece that none has voted for.
        agreement = pairwise_dice(votes[piece], differing[piece]) if votes[piece] else 0.0
        lesion["confidence"] = agreement if has_samples else math.nan
        lesion["mean_probability"] = float(probabilities[members].mean()) if has_probability else math.nan
        lesions.append(lesion)
    return sorted(lesions, key=lambda lesion: -lesion["voxels"])


def _owners(pieces: np.ndarray, voted: np.ndarray) -> np.ndarray:
    """A piece answers for the voted voxels that are joined to it, and nearer to it than to any other."""
    regions, count = connected_pieces((pieces > 0) | voted)
    owners = np.zeros_like(pieces)
    for region, box in enumerate(ndimage.find_objects(regions) if count else (), start=1):
        inside = regions[box] == region
        own = pieces[box] * inside
        if own.any():
            nearest = ndimage.distance_transform_edt(own == 0, return_distances=False, return_indices=True)
            owners[box][inside] = own[*nearest][inside]
    return owners
