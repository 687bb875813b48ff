"""The chance that a piece is a true lesion, the chance that a lesion is missed, and the interval of their number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Region
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.fit import Cohort, Estimate, Fit, LabelledCase
from monai_uq.calibration.intervals import OF_SIZES, IntervalRule, Observation, fit_rule
from monai_uq.calibration.lesion_keeping import Keeping
from monai_uq.calibration.lesion_notes import StructureNote, piece_rows, scan_rows
from monai_uq.calibration.logistic import Logistic, cross_validated
from monai_uq.metrics.lesion_ranking import auroc_beside_size
from monai_uq.prediction.lesion_features import LEADING_FEATURES, piece_features, scan_features
from monai_uq.prediction.lesion_truth import by_structure, lesions_of_raters
from monai_uq.prediction.prediction import Prediction
from monai_uq.uncertainty.conformal import Guarantee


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
        aurocs: how well "p_true" and "size" alone tell true from false found pieces, in patients that were left out.
    """

    found: Logistic | None = None
    candidates: Logistic | None = None
    missed: Logistic | None = None
    count: IntervalRule | None = None
    keeping: Keeping | None = None
    aurocs: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, notes: Sequence[StructureNote], patients: Sequence[int], guarantee: Guarantee) -> Self:
        """Fit them to the cases of at least ``MIN_PATIENTS`` patients.

        The interval and the thresholds are set by chances from a regression that has not seen their own patient.
        """
        pieces, is_found = piece_rows(notes, patients), np.concatenate([note.is_found for note in notes])
        held_out = np.empty(len(is_found))
        found, held_out[is_found] = cross_validated(pieces[is_found], LEADING_FEATURES)
        candidates, held_out[~is_found] = cross_validated(pieces[~is_found], LEADING_FEATURES)
        missed, _ = cross_validated(scan_rows(notes, patients), LEADING_FEATURES)
        of_scans = np.split(held_out, np.cumsum([len(note.is_found) for note in notes[:-1]]))
        count = _count_rule(notes, patients, of_scans, guarantee)
        if not found:
            return cls(None, candidates, missed, count)
        kept = [
            rater.kept_counts(p_true[note.is_found])
            for note, p_true in zip(notes, of_scans, strict=True)
            for rater in note.raters
        ]
        keeping, own = Keeping.fit(kept, _patients_of_raters(notes, patients)), pieces[is_found]
        aurocs = auroc_beside_size(held_out[is_found], own.features["voxels"], own.shares, own.weights)
        return cls(found, candidates, missed, count, keeping, aurocs)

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
                notes[structure.id] = StructureNote.of(structure, pieces, raters, prediction)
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


def _count_rule(
    notes: Sequence[StructureNote], patients: Sequence[int], p_trues: Sequence[np.ndarray], guarantee: Guarantee
) -> IntervalRule | None:
    """Fit the interval of the number of lesions plus one, given the ``p_true`` of each scan's pieces."""
    if len(set(patients)) < guarantee.patients_needed:
        return None
    rows = []
    for note, p_true in zip(notes, p_trues, strict=True):
        truths = [len(rater.pieces_of_lesions) + 1.0 for rater in note.raters]
        rows.append(Observation(*_expected_count(p_true, note.num_found), truths).rows)
    return fit_rule(np.hstack(rows), _patients_of_raters(notes, patients), guarantee, OF_SIZES)


def _patients_of_raters(notes: Sequence[StructureNote], patients: Sequence[int]) -> list[int]:
    """Return each scan's patient once for each of its raters."""
    return [patient for note, patient in zip(notes, patients, strict=True) for _ in note.raters]


def _expected_count(p_true: np.ndarray, num_found: int) -> tuple[float, float]:
    """Return one more than the expected number of true pieces, and its spread.

    The one keeps the logarithm of an empty scan finite. Without a chance, a found piece counts and a candidate not.
    """
    chances = np.where(np.isnan(p_true), np.arange(len(p_true)) < num_found, p_true)
    return 1 + float(chances.sum()), math.sqrt(1 + chances @ (1 - chances))
