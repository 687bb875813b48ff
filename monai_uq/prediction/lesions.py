"""The separate pieces of a structure, each with its size, position and confidence."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.base.regions import Doubt, Place, Region
from monai_uq.prediction.doubt import LabelPart, pairwise_dice
from monai_uq.prediction.voxel_sets import connected_pieces, find_among, group_by_value, number_pieces
from monai_uq.prediction.voxels import VoxelPrediction


@dataclass(frozen=True)
class LabelGrid:
    """Where the voxels of a label lie.

    Attributes:
        viewer_affine: 4 x 4, from the label's indices to the millimetres that a viewer shows.
        to_doubt: gives, for flat indices into the label, those of the nearest voxels on the grid of the doubt.
        from_frame: does so from the grid of the maps to the label.
    """

    shape: tuple[int, ...]
    viewer_affine: np.ndarray
    to_doubt: Callable[[np.ndarray], np.ndarray] = np.asarray
    from_frame: Callable[[np.ndarray], np.ndarray] = np.asarray


def find_lesions(prediction: VoxelPrediction, label: LabelGrid) -> list[Region]:
    """Return each structure's pieces that touch at no corner, the largest first."""
    lesions, is_placed = [], prediction.grid.measured_axes and prediction.grid.is_oriented
    for part, structure in zip(prediction.parts, prediction.regions, strict=True):
        if not structure.is_found:
            continue
        piece_of_voxel = number_pieces(part.voxels, label.shape)
        pieces, doubts = group_by_value(piece_of_voxel), _doubts(prediction, part, piece_of_voxel, label)
        in_frame = group_by_value(piece_of_voxel[np.searchsorted(part.voxels, label.from_frame(structure.voxels))])
        places = np.array(np.unravel_index(part.voxels, label.shape))
        for number, piece in enumerate(sorted(pieces, key=lambda piece: -len(pieces[piece])), start=1):
            count, centre = len(pieces[piece]), np.pad(places[:, pieces[piece]].mean(axis=1), (0, 3 - len(places)))
            ras_mm = apply_affine(label.viewer_affine, centre).tolist() if is_placed else None
            place = Place(number, count, centre.round().astype(int).tolist(), ras_mm)
            voxels, size = structure.voxels[in_frame.get(piece, [])], count * prediction.label_voxel_size
            lesions.append(Region("lesion", structure.name, structure.values, voxels, size, doubts.get(piece), place))
    return lesions


def _doubts(
    prediction: VoxelPrediction, part: LabelPart, piece_of_voxel: np.ndarray, label: LabelGrid
) -> dict[int, Doubt]:
    """Return the doubt about each piece by its number, or nothing for one hard mask."""
    if not prediction.has_doubt:
        return {}
    doubt, count = part.doubt, piece_of_voxel.max() + 1
    inside, beneath = find_among(doubt.voxels, label.to_doubt(part.voxels))
    pieces, probabilities = np.zeros(len(doubt.voxels), dtype=np.int32), np.zeros(len(piece_of_voxel))
    pieces[beneath[inside]], probabilities[inside] = piece_of_voxel[inside], doubt.probability[beneath[inside]]
    owners = _owners(doubt.in_box(pieces), doubt.in_box(doubt.votes > 0)).ravel()
    votes, differing = (np.bincount(owners, doubt.in_box(own).ravel(), count) for own in (doubt.votes, doubt.differing))
    means = np.bincount(piece_of_voxel, probabilities) / np.bincount(piece_of_voxel).clip(min=1)
    doubts = {}
    for piece in range(1, count):
        # No sample's agreement speaks for a piece that none has voted for.
        agreement = pairwise_dice(votes[piece], differing[piece]) if votes[piece] else 0.0
        doubts[piece] = Doubt(
            agreement=agreement if prediction.has_samples else math.nan, mean_probability=float(means[piece])
        )
    return doubts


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
