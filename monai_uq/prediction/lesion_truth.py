"""A structure's pieces beside the true lesions of each rater."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_uq.base.regions import Region
from monai_uq.metrics.lesion_matching import LesionMatch, match_lesions
from monai_uq.prediction.comparison import Comparison
from monai_uq.prediction.voxel_sets import split_into_pieces


@dataclass(frozen=True)
class RaterLesions:
    """One rater's true lesions of one structure.

    Attributes:
        lesions: the flat indices of each, the largest first.
        found: their match with the found pieces. A candidate detects nothing.
        is_true: (N,), whether each found piece and then each candidate overlaps one of them.
    """

    lesions: list[np.ndarray]
    found: LesionMatch
    is_true: np.ndarray


def by_structure(pieces: Sequence[Region], structures: Sequence[Region]) -> list[tuple[Region, list[Region]]]:
    """Return each structure with its own among a case's pieces, which keep their order."""
    of_value: dict[int, list[Region]] = {structure.value: [] for structure in structures}
    for piece in pieces:
        of_value.get(piece.value, []).append(piece)
    return [(structure, of_value[structure.value]) for structure in structures]


def lesions_of_raters(structure: Region, pieces: Sequence[Region], comparison: Comparison) -> list[RaterLesions]:
    """Match a structure's found pieces and candidates with the lesions of each rater who has outlined it."""
    raters, is_found = [], np.array([piece.is_found for piece in pieces], dtype=bool)
    for voxels in comparison.true_voxels(structure):
        lesions = split_into_pieces(voxels, comparison.prediction.shape)
        match = match_lesions([piece.voxels for piece in pieces], lesions)
        raters.append(RaterLesions(lesions, match.among(is_found), match.is_true))
    return raters
