"""The separate pieces of a structure, each with its size, position and confidence."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.prediction.structures import Structure, pairwise_dice


def list_lesions(structure: Structure, affine: np.ndarray) -> list[dict[str, float]]:
    """The pieces that touch at no corner, largest first. ``affine`` is the 4 x 4 voxel-to-RAS matrix in mm."""
    if not structure.size:
        return []
    touching = np.ones((3,) * structure.mask.ndim)
    pieces, _ = ndimage.label(structure.mask, touching)
    # A piece answers for the contested voxels that are joined to it and nearer to it than to any other.
    regions, _ = ndimage.label(structure.mask | (structure.differing > 0), touching)
    lesions = []
    for region, box in enumerate(ndimage.find_objects(regions), start=1):
        inside = regions[box] == region
        if not (own := pieces[box] * inside).any():
            continue
        nearest = ndimage.distance_transform_edt(own == 0, return_distances=False, return_indices=True)
        corner = [outer.start + inner.start for outer, inner in zip(structure.box, box, strict=True)]
        for indices in ndimage.value_indices(own[*nearest] * inside, ignore_value=0).values():
            mask = own[indices] > 0
            centre = np.pad(np.array(indices)[:, mask].mean(axis=1) + corner, (0, 3 - len(corner)))
            lesions.append(
                {
                    "voxels": int(mask.sum()),
                    "volume_ml": float(mask.sum() * voxel_ml(affine)),
                    **dict(zip(("r_mm", "a_mm", "s_mm"), apply_affine(affine, centre).tolist(), strict=True)),
                    **dict(zip(("i", "j", "k"), centre.round().astype(int).tolist(), strict=True)),
                    "confidence": pairwise_dice(mask, structure.differing[box][indices]),
                    "mean_probability": float(structure.probability[box][indices][mask].mean()),
                }
            )
    return sorted(lesions, key=lambda lesion: -lesion["voxels"])


def voxel_ml(affine: np.ndarray) -> float:
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000
