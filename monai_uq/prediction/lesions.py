"""The separate pieces of a structure, and the candidates below the threshold, each with its place and confidence."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage
from scipy.spatial import KDTree

from monai_uq.base.regions import Doubt, Place, Region, joined
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.pictures import ROWS_FIRST_KEY
from monai_uq.prediction.doubt import VoxelDoubt, pairwise_dice
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.voxel_sets import find_among, neighbours_by_piece, number_pieces, split_into_pieces
from monai_uq.prediction.voxels import VoxelPrediction

# A candidate is a patch that is likelier than this, and touches no piece of its structure.
CANDIDATES_ABOVE = 0.1
_VOXELS_AT_ONCE = 1 << 21

# Gives, for flat indices into the grid of the maps, those of the nearest voxels on the grid of the doubt, or -1.
ToDoubt = Callable[[np.ndarray], np.ndarray]


def find_lesions(prediction: VoxelPrediction, to_doubt: ToDoubt = np.asarray) -> list[Region]:
    """Return each structure's pieces, the largest first, and then each structure's candidates, numbered from 1.

    Voxels that touch at a corner belong to one piece. All pieces lie on the grid of the maps.
    """
    shape, structures = prediction.shape, prediction.regions
    found = [split_into_pieces(structure.voxels, shape) for structure in structures]
    candidates = [split_into_pieces(voxels, shape) for voxels in _candidate_voxels(prediction, to_doubt)]
    doubts = [
        _doubts(part.doubt, [*own, *others], to_doubt, prediction) if prediction.has_doubt and (own or others) else []
        for part, own, others in zip(prediction.parts, found, candidates, strict=True)
    ]
    lesions: list[Region] = []
    kinds: dict[Literal["lesion", "candidate"], list[list[np.ndarray]]] = {"lesion": found, "candidate": candidates}
    for kind, of_structures in kinds.items():
        for structure, pieces, own, marked in zip(structures, of_structures, doubts, found, strict=True):
            first = len(marked) if kind == "candidate" else 0
            # So that the pieces add up to their structure, whose size was measured on the label's own grid.
            voxel_size = structure.size / len(structure.voxels) if marked else prediction.voxel_size
            places = places_of(pieces, prediction, first_number=len(lesions) + 1)
            for position, (voxels, place) in enumerate(zip(pieces, places, strict=True), start=first):
                size, doubt = len(voxels) * voxel_size, own[position] if own else None
                lesions.append(Region(kind, structure.name, structure.values, voxels, size, doubt, place))
    return lesions


def places_of(pieces: Sequence[np.ndarray], prediction: Prediction, first_number: int = 1) -> list[Place]:
    """Return the place of each piece of flat indices. That is its own voxel which lies nearest to its centre."""
    grid, frame, places = prediction.grid, prediction.frame, []
    to_world = grid.viewer_affine @ np.linalg.solve(loaded_affine(frame), affine_of(frame))
    spacing = grid.spacing_or_pixels[: len(prediction.shape), None]
    for number, voxels in enumerate(pieces, start=first_number):
        indices = np.array(np.unravel_index(voxels, prediction.shape))
        distances = np.square(spacing * (indices - indices.mean(axis=1, keepdims=True))).sum(axis=0)
        i, j, k = [*map(int, indices[:, distances.argmin()]), 0][:3]
        ras_mm = apply_affine(to_world, (i, j, k)).tolist() if grid.measured_axes and grid.is_oriented else None
        # A picture's maps are written columns first, however it was loaded.
        places.append(Place(number, [j, i, k] if frame.meta.get(ROWS_FIRST_KEY) else [i, j, k], ras_mm))
    return places


def _candidate_voxels(prediction: VoxelPrediction, to_doubt: ToDoubt) -> list[np.ndarray]:
    """Return the flat indices of each structure's candidates on the grid of the maps."""
    in_doubt = [
        _apart_from(to_doubt(structure.voxels), part.doubt) if prediction.has_doubt else joined(())
        for part, structure in zip(prediction.parts, prediction.regions, strict=True)
    ]
    if not any(map(len, in_doubt)):
        return in_doubt
    # Only the way from the maps to the doubt is known, so every voxel of the maps is tried. The last entry is for -1.
    is_wanted = np.zeros(math.prod(prediction.parts[0].doubt.shape) + 1, dtype=bool)
    is_wanted[joined(in_doubt)] = True
    total = math.prod(prediction.shape)
    of_maps = joined(
        start + np.flatnonzero(is_wanted[to_doubt(np.arange(start, min(start + _VOXELS_AT_ONCE, total)))])
        for start in range(0, total, _VOXELS_AT_ONCE)
    )
    beneath = to_doubt(of_maps)
    return [of_maps[find_among(voxels, beneath)[0]] for voxels in in_doubt]


def _apart_from(marked: np.ndarray, doubt: VoxelDoubt) -> np.ndarray:
    """Return the voxels of the plausible patches that touch none of the ``marked``, all on the grid of the doubt."""
    marked = marked[marked >= 0]
    voxels = joined([marked, doubt.voxels[doubt.probability > CANDIDATES_ABOVE]])
    patches = number_pieces(voxels, doubt.shape)
    return voxels[~np.isin(patches, patches[np.searchsorted(voxels, marked)])]


def _doubts(
    doubt: VoxelDoubt, pieces: Sequence[np.ndarray], to_doubt: ToDoubt, prediction: VoxelPrediction
) -> list[Doubt]:
    """Return the doubt about each of one structure's pieces."""
    voxels, sizes = np.concatenate(pieces), np.array(list(map(len, pieces)))
    piece_of_voxel, count = np.repeat(np.arange(len(pieces)), sizes), len(pieces)

    def probability_at(of_maps: np.ndarray) -> np.ndarray:
        is_known, positions = find_among(doubt.voxels, to_doubt(of_maps))
        probability = np.zeros(len(of_maps))
        probability[is_known] = doubt.probability[positions[is_known]]
        return probability

    inside = probability_at(voxels)
    means = np.bincount(piece_of_voxel, inside) / sizes
    peaks = ndimage.maximum(inside, piece_of_voxel, np.arange(count))
    neighbours, whose = neighbours_by_piece(voxels, piece_of_voxel, prediction.shape)
    around = np.bincount(whose, probability_at(neighbours), count) / np.bincount(whose, minlength=count).clip(min=1)
    agreements = np.full(count, math.nan)
    if prediction.has_samples:
        owners = _owners(doubt, to_doubt(voxels), piece_of_voxel)
        votes, differing = (
            np.bincount(owners[owners >= 0], own[owners >= 0], count) for own in (doubt.votes, doubt.differing)
        )
        # No sample's agreement speaks for a piece that none has voted for.
        agreements[:] = [pairwise_dice(*sums) if sums[0] else 0 for sums in zip(votes, differing, strict=True)]
    return [
        Doubt(agreement=agreement, mean_probability=mean, peak_probability=peak, probability_around=outside)
        for agreement, mean, peak, outside in np.column_stack([agreements, means, peaks, around]).tolist()
    ]


def _owners(doubt: VoxelDoubt, beneath: np.ndarray, piece_of_voxel: np.ndarray) -> np.ndarray:
    """Return the piece that answers for each voxel of the doubt, or -1.

    A piece answers for the voxels ``beneath`` it, and for the voted ones that are joined to it and nearest to it.
    """
    is_known, positions = find_among(doubt.voxels, beneath)
    owners = np.full(len(doubt.voxels), -1)
    owners[positions[is_known]] = piece_of_voxel[is_known]
    counted = np.flatnonzero((owners >= 0) | (doubt.votes > 0))
    patches, is_owned = number_pieces(doubt.voxels[counted], doubt.shape), owners[counted] >= 0
    is_open = ~is_owned & np.isin(patches, patches[is_owned])
    if is_open.any():
        # A further coordinate puts each patch farther from the others than any two voxels lie apart.
        points = np.column_stack([*np.unravel_index(doubt.voxels[counted], doubt.shape), patches * sum(doubt.shape)])
        nearest = KDTree(points[is_owned], balanced_tree=False).query(points[is_open])[1]
        owners[counted[is_open]] = owners[counted[is_owned]][nearest]
    return owners
