"""The separate pieces of a structure, each with its size, position and confidence."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.structures import FoundStructure, Structure, connected_pieces, pairwise_dice


def list_lesions(structure: FoundStructure, label: FinalLabel) -> list[dict[str, float]]:
    """The pieces that touch at no corner, largest first. Sizes and places in mm are left out where they are unknown."""
    if not len(structure.voxels):
        return []
    places = np.array(np.unravel_index(structure.voxels, label.shape))
    in_box = tuple(places - places.min(axis=1, keepdims=True))
    mask = np.zeros(np.ptp(places, axis=1) + 1, dtype=bool)
    mask[in_box] = True
    piece_of_voxel, doubt = connected_pieces(mask)[0][in_box], structure.doubt
    inside, beneath = doubt.within_box(label.network_voxels(structure.voxels), label.sampled.probabilities.shape[1:])
    pieces = np.zeros(doubt.mask.shape, dtype=np.int32)
    pieces[beneath] = piece_of_voxel[inside]
    owners, probabilities = _owners(pieces, doubt), np.zeros(len(piece_of_voxel))
    probabilities[inside] = doubt.probability[beneath]
    votes, differing = (
        np.bincount(owners.ravel(), part.ravel(), piece_of_voxel.max() + 1) for part in (doubt.votes, doubt.differing)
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


def _owners(pieces: np.ndarray, doubt: Structure) -> np.ndarray:
    """A piece answers for the voted voxels that are joined to it, and nearer to it than to any other."""
    regions, count = connected_pieces((pieces > 0) | (doubt.votes > 0))
    owners = np.zeros_like(pieces)
    for region, box in enumerate(ndimage.find_objects(regions) if count else (), start=1):
        inside = regions[box] == region
        own = pieces[box] * inside
        if own.any():
            nearest = ndimage.distance_transform_edt(own == 0, return_distances=False, return_indices=True)
            owners[box][inside] = own[*nearest][inside]
    return owners
