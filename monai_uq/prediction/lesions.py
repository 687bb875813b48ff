"""The separate pieces of a structure, each with its size, position and confidence."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.structures import FoundStructure, pairwise_dice
from monai_uq.prediction.voxel_sets import connected_pieces, find_among, number_pieces


def list_lesions(structure: FoundStructure, label: FinalLabel) -> list[dict[str, float]]:
    """The pieces that touch at no corner, largest first. Sizes and places in mm are left out where they are unknown."""
    if not len(structure.voxels):
        return []
    places = np.array(np.unravel_index(structure.voxels, label.shape))
    piece_of_voxel, doubt = number_pieces(structure.voxels, label.shape), structure.doubt
    inside, beneath = find_among(doubt.voxels, label.network_voxels(structure.voxels))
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
        lesion: dict[str, float] = {"voxels": len(members)}
        if label.grid.measured_axes:
            lesion[label.grid.size_name] = len(members) * label.voxel_size
        if label.grid.measured_axes and label.grid.is_oriented:
            lesion |= zip(("r_mm", "a_mm", "s_mm"), apply_affine(label.viewer_affine, centre).tolist(), strict=True)
        lesion |= zip(("i", "j", "k"), centre.round().astype(int).tolist(), strict=True)
        # No sample's agreement speaks for a piece that none has voted for.
        lesion["confidence"] = pairwise_dice(votes[piece], differing[piece]) if votes[piece] else 0.0
        lesions.append(lesion | {"mean_probability": float(probabilities[members].mean())})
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
