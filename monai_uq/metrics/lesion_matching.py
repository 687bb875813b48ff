"""Matching predicted pieces with true lesions, by the rule of the ISLES 2022 challenge.

A true lesion is detected, and a piece is true, if the two share a voxel. So a lesion that is split into several pieces
is detected once and none of its pieces is false, and a piece that merges several lesions detects them all.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LesionMatch:
    """Which of P pieces overlap which of L true lesions.

    Attributes:
        piece_sizes, lesion_sizes: (P,) and (L,), in voxels.
        pieces, lesions, overlaps: (N,) each, for every pair that overlaps: their positions and the voxels they share.
    """

    piece_sizes: np.ndarray
    lesion_sizes: np.ndarray
    pieces: np.ndarray
    lesions: np.ndarray
    overlaps: np.ndarray

    def among(self, is_chosen: np.ndarray) -> "LesionMatch":
        """Return the match of only some of the pieces, given as a mask (P,)."""
        pairs, positions = is_chosen[self.pieces], np.cumsum(is_chosen) - 1
        return LesionMatch(
            self.piece_sizes[is_chosen],
            self.lesion_sizes,
            positions[self.pieces[pairs]],
            self.lesions[pairs],
            self.overlaps[pairs],
        )

    @property
    def lesions_per_piece(self) -> np.ndarray:
        """(P,): 0 for a false piece, and more than 1 for one that merges lesions."""
        return np.bincount(self.pieces, minlength=len(self.piece_sizes))

    @property
    def pieces_per_lesion(self) -> np.ndarray:
        """(L,): 0 for a missed lesion, and more than 1 for one that is split."""
        return np.bincount(self.lesions, minlength=len(self.lesion_sizes))

    @property
    def is_true(self) -> np.ndarray:
        return self.lesions_per_piece > 0

    @property
    def is_detected(self) -> np.ndarray:
        return self.pieces_per_lesion > 0

    @property
    def dices(self) -> np.ndarray:
        """(L,): the Dice of each true lesion with all the pieces that overlap it, each taken whole."""
        count = len(self.lesion_sizes)
        predicted = np.bincount(self.lesions, self.piece_sizes[self.pieces], count)
        return 2 * np.bincount(self.lesions, self.overlaps, count) / (self.lesion_sizes + predicted)

    def highest_over_pieces(self, scores: np.ndarray) -> np.ndarray:
        """Return for each true lesion (L,) the highest of the ``scores`` (P,) of its pieces, or -inf if it has none."""
        highest = np.full(len(self.lesion_sizes), -np.inf)
        np.fmax.at(highest, self.lesions, scores[self.pieces])
        return highest

    def counts(self, of_pieces: np.ndarray | None = None, of_lesions: np.ndarray | None = None) -> "LesionCounts":
        """Count the pieces and the true lesions: all of them, or those in the masks (P,) and (L,)."""
        is_true = self.is_true if of_pieces is None else self.is_true[of_pieces]
        dices = self.dices if of_lesions is None else self.dices[of_lesions]
        return LesionCounts(len(is_true), int(is_true.sum()), len(dices), int((dices > 0).sum()), float(dices.sum()))


@dataclass(frozen=True)
class LesionCounts:
    """The sums from which the scores of detection follow, of one scan or of many.

    Attributes:
        detected: the true ``lesions`` that a piece overlaps.
        summed_dice: over the true lesions.
    """

    pieces: float
    true_pieces: float
    lesions: float
    detected: float
    summed_dice: float

    @property
    def fractions(self) -> dict[str, tuple[float, float]]:
        """The numerator and the denominator of each score, by its name."""
        false = self.pieces - self.true_pieces
        return {
            "precision": (self.true_pieces, self.pieces),
            "recall": (self.detected, self.lesions),
            "f1": (2 * self.detected, self.detected + self.lesions + false),
            # A missed lesion and a false piece each count as a Dice of 0.
            "dice": (self.summed_dice, self.lesions + false),
        }

    @property
    def scores(self) -> dict[str, float]:
        """Precision, recall, F1 and lesion-wise Dice. With no piece and no lesion, they are NaN, NaN, 1 and 1."""
        empty = {"precision": math.nan, "recall": math.nan, "f1": 1.0, "dice": 1.0}
        return {name: part / whole if whole else empty[name] for name, (part, whole) in self.fractions.items()}


def match_lesions(pieces: Sequence[np.ndarray], lesions: Sequence[np.ndarray]) -> LesionMatch:
    """Match pieces with true lesions. Each is an array of flat indices, and shares none with another of its list."""
    sizes = [np.array([len(voxels) for voxels in side], dtype=int) for side in (pieces, lesions)]
    predicted, true = (np.concatenate([np.zeros(0, dtype=int), *side]) for side in (pieces, lesions))
    _, in_pieces, in_lesions = np.intersect1d(predicted, true, assume_unique=True, return_indices=True)
    piece = np.searchsorted(sizes[0].cumsum(), in_pieces, side="right")
    lesion = np.searchsorted(sizes[1].cumsum(), in_lesions, side="right")
    pairs, overlaps = np.unique(piece * len(lesions) + lesion, return_counts=True)
    return LesionMatch(sizes[0], sizes[1], *np.divmod(pairs, max(len(lesions), 1)), overlaps)
