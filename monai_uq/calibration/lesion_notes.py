"""What a calibration keeps of each case's lesions, and the rows that its regressions are fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Region
from monai_uq.calibration.lesion_keeping import KeptCounts
from monai_uq.calibration.logistic import Rows
from monai_uq.prediction.lesion_features import Features, piece_features, scan_features
from monai_uq.prediction.lesion_truth import RaterLesions
from monai_uq.prediction.prediction import Prediction
from monai_uq.uncertainty.conformal import patient_weights


@dataclass(frozen=True)
class RaterNote:
    """One rater's view of a structure's pieces.

    Attributes:
        is_true: of each found piece and then of each candidate.
        pieces_of_lesions: for each true lesion, the positions of the found pieces that overlap it.
    """

    is_true: list[bool]
    pieces_of_lesions: list[list[int]]

    @classmethod
    def of(cls, rater: RaterLesions) -> Self:
        pieces_of_lesions: list[list[int]] = [[] for _ in rater.lesions]
        for piece, lesion in zip(rater.found.pieces.tolist(), rater.found.lesions.tolist(), strict=True):
            pieces_of_lesions[lesion].append(piece)
        return cls(rater.is_true.tolist(), pieces_of_lesions)

    @property
    def has_missed(self) -> bool:
        return not all(self.pieces_of_lesions)

    def kept_counts(self, p_true: np.ndarray) -> KeptCounts:
        """Return what each threshold leaves, given the chance of each found piece."""
        of_lesions = np.array([p_true[pieces].max(initial=-np.inf) for pieces in self.pieces_of_lesions])
        return KeptCounts.of(p_true, np.array(self.is_true[: len(p_true)], dtype=bool), of_lesions)


@dataclass(frozen=True)
class StructureNote:
    """One labelled structure of one case. Of its pieces, the first ``num_found`` are found and the rest candidates.

    Attributes:
        scan: a number that follows from the scan's voxels. It deals the folds, whatever the order of the cases.
        of_pieces, of_scan: the features of each piece and of the whole structure, by name.
    """

    scan: int
    num_found: int
    of_pieces: dict[str, list[float]]
    of_scan: dict[str, list[float]]
    raters: list[RaterNote]

    @classmethod
    def of(
        cls, structure: Region, pieces: Sequence[Region], raters: Sequence[RaterLesions], prediction: Prediction
    ) -> Self:
        return cls(
            prediction.report_id,
            sum(piece.is_found for piece in pieces),
            _as_lists(piece_features(pieces, prediction)),
            _as_lists(scan_features(structure, pieces)),
            list(map(RaterNote.of, raters)),
        )

    @property
    def is_found(self) -> np.ndarray:
        """For each piece, whether it is found and not a candidate."""
        return np.arange(len(self.raters[0].is_true)) < self.num_found

    @property
    def true_shares(self) -> np.ndarray:
        """For each piece, the share of the raters for whom it is true."""
        return np.mean([rater.is_true for rater in self.raters], axis=0)


def scan_rows(notes: Sequence[StructureNote], patients: Sequence[int]) -> Rows:
    """Return a row for each scan, which is true as far as a lesion was missed in it."""
    return Rows(
        _stacked([note.of_scan for note in notes]),
        np.array([np.mean([rater.has_missed for rater in note.raters]) for note in notes]),
        patient_weights(patients),
        np.array(patients),
        np.array([note.scan for note in notes]),
    )


def piece_rows(notes: Sequence[StructureNote], patients: Sequence[int]) -> Rows:
    """Return a row for each found piece and candidate, scan after scan."""
    counts = [len(note.is_found) for note in notes]
    return Rows(
        _stacked([note.of_pieces for note in notes if note.of_pieces]),
        np.concatenate([note.true_shares for note in notes]),
        np.repeat(patient_weights(patients), counts),
        np.repeat(patients, counts),
        np.repeat([note.scan for note in notes], counts),
    )


def _stacked(parts: Sequence[Mapping[str, list[float]]]) -> Features:
    """Return the rows of all parts, of the features that every part has."""
    names = [name for name in (parts[0] if parts else ()) if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _as_lists(features: Features) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in features.items()}
