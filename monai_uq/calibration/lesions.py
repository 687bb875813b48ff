"""The chance that a piece is a true lesion, the chance that a lesion is missed, and the interval of their number."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from monai_uq.base.regions import Region
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.fit import Cohort, Estimate, Fit, LabelledCase
from monai_uq.calibration.intervals import OF_SIZES, IntervalRule, Observation, fit_rule
from monai_uq.calibration.lesion_keeping import Keeping, KeptCounts
from monai_uq.calibration.logistic import Logistic, Rows, cross_validated
from monai_uq.prediction.lesion_features import LEADING_FEATURES, Features, piece_features, scan_features
from monai_uq.prediction.lesion_truth import RaterLesions, by_structure, lesions_of_raters
from monai_uq.prediction.prediction import Prediction
from monai_uq.uncertainty.conformal import Guarantee, patient_weights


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
    """

    scan: int
    num_found: int
    of_pieces: dict[str, list[float]]
    of_scan: dict[str, list[float]]
    raters: list[RaterNote]

    @property
    def true_shares(self) -> np.ndarray:
        """For each piece, the share of the raters for whom it is true."""
        return np.mean([rater.is_true for rater in self.raters], axis=0)


@dataclass(frozen=True)
class LesionChances:
    """What a calibration says of one structure in one scan. A chance that it cannot give is NaN.

    Attributes:
        p_true: (N,), of its found pieces and then of its candidates.
        count: the number of found pieces, with the interval of the true number.
        p_missed: the chance that some true lesion is overlapped by no found piece.
    """

    p_true: np.ndarray
    count: Estimate
    p_missed: float = math.nan


@dataclass(frozen=True)
class LesionRules:
    """What is fitted for one structure. Each part is None unless enough patients had what it needs.

    Attributes:
        found, candidates: give the ``p_true`` of those pieces.
        missed: gives ``p_missed``.
        count: the interval of the number of lesions plus one, around the number that ``p_true`` expects.
        keeping: the thresholds of ``max_false_share``.
    """

    found: Logistic | None = None
    candidates: Logistic | None = None
    missed: Logistic | None = None
    count: IntervalRule | None = None
    keeping: Keeping | None = None

    @classmethod
    def fit(cls, notes: Sequence[StructureNote], patients: Sequence[int], guarantee: Guarantee) -> Self:
        """Fit them to the cases of at least ``MIN_PATIENTS`` patients.

        The interval and the thresholds are set by chances from a regression that has not seen their own patient.
        """
        scans = Rows(
            _stacked([note.of_scan for note in notes]),
            np.array([np.mean([rater.has_missed for rater in note.raters]) for note in notes]),
            patient_weights(patients),
            np.array(patients),
            np.array([note.scan for note in notes]),
        )
        sizes = [len(note.true_shares) for note in notes]
        pieces = replace(
            scans[np.repeat(np.arange(len(notes)), sizes)],
            features=_stacked([note.of_pieces for note in notes if note.of_pieces]),
            shares=np.concatenate([note.true_shares for note in notes]),
        )
        is_found = np.concatenate([np.arange(size) < note.num_found for size, note in zip(sizes, notes, strict=True)])
        found, candidates, held_out = None, None, np.full(len(is_found), np.nan)
        if len(set(pieces.patients[is_found])) >= MIN_PATIENTS:
            found, held_out[is_found] = cross_validated(pieces[is_found], LEADING_FEATURES)
        if len(set(pieces.patients[~is_found])) >= MIN_PATIENTS:
            candidates, held_out[~is_found] = cross_validated(pieces[~is_found], LEADING_FEATURES)
        rules = cls(found, candidates, cross_validated(scans, LEADING_FEATURES)[0])
        rows, counts, owners = [], [], []
        for note, patient, p_true in zip(notes, patients, np.split(held_out, np.cumsum(sizes)[:-1]), strict=True):
            truths = [len(rater.pieces_of_lesions) + 1.0 for rater in note.raters]
            rows.append(Observation(*_expected_count(p_true, note.num_found), truths).rows)
            counts += [rater.kept_counts(p_true[: note.num_found]) for rater in note.raters]
            owners += [patient] * len(note.raters)
        if len(set(patients)) >= guarantee.patients_needed:
            rules = replace(rules, count=fit_rule(np.hstack(rows), owners, guarantee, OF_SIZES))
        return replace(rules, keeping=Keeping.fit(counts, owners)) if rules.found else rules

    def chances(self, structure: Region, pieces: Sequence[Region], prediction: Prediction) -> LesionChances:
        """Judge a structure of an uncalibrated prediction, with its found pieces and then its candidates."""
        is_found, p_true = np.array([piece.is_found for piece in pieces], dtype=bool), np.full(len(pieces), np.nan)
        features = piece_features(pieces, prediction) if self.found or self.candidates else {}
        can_expect = True
        for regression, rows in ((self.found, is_found), (self.candidates, ~is_found)):
            if regression and rows.any():
                p_true[rows] = regression.chances(features)[rows]
                can_expect &= bool(np.isfinite(p_true[rows]).all())
        count = Estimate(int(is_found.sum()))
        if self.count and can_expect:
            expected, spread = _expected_count(p_true, int(is_found.sum()))
            plus_one = self.count.around(Estimate(expected, spread=spread), 1, math.prod(prediction.shape))
            # Counts are whole. An interval that holds none is widened to the two around it.
            low, high = sorted([math.ceil(plus_one.low) - 1, math.floor(plus_one.high) - 1])
            count = replace(count, low=low, high=high)
        p_missed = self.missed.chances(scan_features(structure, pieces))[0] if self.missed else math.nan
        return LesionChances(p_true, count, float(p_missed))


@dataclass(frozen=True)
class LesionFit(Fit[dict[str, StructureNote]]):
    """The ``rules`` for the lesions of each structure, by its id. A surface has none."""

    rules: dict[str, LesionRules] = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> dict[str, StructureNote]:
        prediction, notes = labelled.prediction, {}
        for structure, pieces in () if prediction.surface else by_structure(prediction.lesions(), prediction.regions):
            if raters := lesions_of_raters(structure, pieces, labelled.comparison):
                notes[structure.id] = StructureNote(
                    prediction.report_id,
                    sum(piece.is_found for piece in pieces),
                    _as_lists(piece_features(pieces, prediction)),
                    _as_lists(scan_features(structure, pieces)),
                    list(map(RaterNote.of, raters)),
                )
        return notes

    @classmethod
    def fit(cls, notes: Sequence[dict[str, StructureNote]], cohort: Cohort) -> Self:
        # A failed case gets no promise, so it does not count.
        counted = [
            (note, patient)
            for note, patient, has_failed in zip(notes, cohort.patients, cohort.have_failed, strict=True)
            if not has_failed
        ]
        rules = {}
        for structure in dict.fromkeys(structure for note, _ in counted for structure in note):
            labelled = [(note[structure], patient) for note, patient in counted if structure in note]
            own, patients = zip(*sorted(labelled, key=lambda pair: pair[0].scan), strict=True)
            if len(set(patients)) >= MIN_PATIENTS:
                rules[structure] = LesionRules.fit(own, patients, cohort.guarantee)
        return cls(rules)

    def of(self, structure: Region) -> LesionRules:
        """Return a structure's rules, which promise nothing if it has none."""
        return self.rules.get(structure.id, LesionRules())


def _expected_count(p_true: np.ndarray, num_found: int) -> tuple[float, float]:
    """Return one more than the expected number of true pieces, and its spread.

    The one keeps the logarithm of an empty scan finite. Without a chance, a found piece counts and a candidate not.
    """
    chances = np.where(np.isnan(p_true), np.arange(len(p_true)) < num_found, p_true)
    return 1 + float(chances.sum()), math.sqrt(1 + chances @ (1 - chances))


def _stacked(parts: Sequence[Mapping[str, list[float]]]) -> Features:
    """Return the rows of all parts, of the features that every part has."""
    names = [name for name in (parts[0] if parts else ()) if all(name in part for part in parts)]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _as_lists(features: Features) -> dict[str, list[float]]:
    return {name: values.tolist() for name, values in features.items()}
