"""Each patient's change between visits, and the pairs of scans that say how far it may be off."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.studies.cohort import SIMULATED_FROM, Cohort
from monai_uq.studies.exclusions import UNFAMILIAR
from monai_uq.studies.visits import Visits
from monai_uq.uncertainty.changes import PREFIX, change_factor, on_average, scale_of_change
from monai_uq.uncertainty.conformal import Guarantee

LABELLED, RESCANS, FLOOR = "labelled pairs", "rescans", "simulated floor"
Since = Literal["first", "previous"]

_UNFAMILIAR = "A visit is unfamiliar, or its prediction has failed."
_EDITED = "An outline was corrected after the run, and the limits are those of the model alone."
_NOT_FOUND = "It was not found at one of the visits."
SAME_SCAN = "Both visits have the same scan."
NO_PAIRS = "There are too few labelled pairs or rescans to tell how far a change may be off."
_ONLY_A_FLOOR = "Simulated rescans give a floor and no guarantee: real rescans differ more."


@dataclass(frozen=True)
class Pairs:
    """P pairs of a run's cases. Arrays are (P, S) for S labels.

    Attributes:
        objection: why no claim is made, or empty.
        counts: False where a study leaves out either scan.
        is_cut_off: whether the field of view cuts the structure in either scan.
    """

    first: list[str]
    second: list[str]
    patients: np.ndarray
    before: np.ndarray
    after: np.ndarray
    true_change: np.ndarray
    objection: np.ndarray
    counts: np.ndarray
    is_cut_off: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort, pairs: Sequence[tuple[str, str]], labels: Sequence[str]) -> "Pairs":
        first, second = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        def at_both(frame: pd.DataFrame, missing: float | str = np.nan) -> np.ndarray:
            """Return the cells (2, P, S) of both scans. Another run than the study's may lack a label."""
            frame = frame.reindex(columns=labels, fill_value=missing)
            return np.array([frame.loc[cases].to_numpy() for cases in (first, second)])

        sizes, true_sizes = at_both(cohort.sizes), at_both(cohort.true_sizes)
        scans = cohort.numbers("report_id")
        # Trial data may be a scan or two under many names.
        is_copy = (scans[first].to_numpy() == scans[second].to_numpy()) & (scans.nunique() > 2)
        causes = at_both(cohort.exclusions, "").astype(object)
        cause = np.where(causes[0] == "", causes[1], causes[0])
        objections = [
            (is_copy[:, None], SAME_SCAN),
            (cause == UNFAMILIAR, _UNFAMILIAR),
            (cause != "", "A visit is left out, since " + cause + "."),
            (at_both(cohort.is_edited, False).any(axis=0), _EDITED),
            (at_both(cohort.is_void, False).any(axis=0), _UNFAMILIAR),
            (~(sizes > 0).all(axis=0), _NOT_FOUND),
        ]
        objection = np.full(cause.shape, "", dtype=object)
        for applies, text in reversed(objections):
            objection = np.where(applies, text, objection)
        patients, true_change = cohort.patients[first].to_numpy(), true_sizes[1] - true_sizes[0]
        is_cut_off = np.logical_or(*at_both(cohort.is_cut_off, False))
        return cls(first, second, patients, sizes[0], sizes[1], true_change, objection, cause == "", is_cut_off)

    @classmethod
    def all_within(cls, cohort: Cohort, series: Sequence[Sequence[str]], labels: Sequence[str]) -> "Pairs":
        """Return every pair of cases that lie in one series."""
        return cls.of(cohort, [pair for cases in series for pair in combinations(cases, 2)], labels)

    def factors(self, guarantee: Guarantee, are_rescans: bool = False) -> np.ndarray:
        """Return each label's limit (S,) from the pairs that allow a claim, or NaN where those are too few."""
        truths = np.where(self.objection == "", 0 if are_rescans else self.true_change, np.nan)
        sizes = np.stack([self.before, self.after], axis=-1).swapaxes(0, 1)
        of_labels = zip(sizes, truths.T, strict=True)
        return np.array([change_factor(*of_label, self.patients, guarantee) for of_label in of_labels])


@dataclass(frozen=True)
class Limits:
    """For each of S labels, the share of the mean size by which a change may be off. NaN where it is not known.

    Attributes:
        labelled: against the true change.
        rescans: between two scans with no true change.
        floor: the same of simulated rescans.
    """

    level: float
    labelled: np.ndarray
    rescans: np.ndarray
    floor: np.ndarray

    @classmethod
    def fit(
        cls, study: Visits, labels: Sequence[str], level: float, labelled_pairs: Visits | None, rescans: Visits | None
    ) -> "Limits":
        """Return the limits. Without ``labelled_pairs``, the calibration's pairs count, or else the study's own."""
        unknown = np.full(len(labels), np.nan)
        if labelled_pairs:
            labelled = _of_other_run(labelled_pairs, study.cohort, labels, on_average(level), are_rescans=False)
        else:
            of_study = Pairs.all_within(study.cohort, study.courses, labels).factors(on_average(level))
            calibrated = _of_calibration(study.cohort, labels, level)
            labelled = np.where(np.isnan(calibrated), of_study, calibrated)
        if not rescans:
            return cls(level, labelled, unknown, unknown)
        factors = _of_other_run(rescans, study.cohort, labels, Guarantee(level), are_rescans=True)
        if SIMULATED_FROM in rescans.cohort.cases:
            return cls(level, labelled, unknown, factors)
        return cls(level, labelled, factors, unknown)

    @property
    def of_interval(self) -> np.ndarray:
        """The limits that a change's interval rests on. A simulated floor gives none."""
        return np.where(np.isnan(self.labelled), self.rescans, self.labelled)

    @property
    def detectable(self) -> tuple[np.ndarray, np.ndarray]:
        """The smallest detectable change, and what it rests on."""
        factors = [self.rescans, self.labelled, self.floor]
        known = [np.isfinite(factor) for factor in factors]
        return np.select(known, factors, np.nan), np.select(known, [RESCANS, LABELLED, FLOOR], "").astype(object)


def visit_pairs(courses: Sequence[Sequence[str]], since: Since) -> list[tuple[str, str]]:
    if since not in ("first", "previous"):
        raise InputError(f"since is {since!r}, but must be first or previous.")
    if since == "previous":
        return [pair for course in courses for pair in pairwise(course)]
    return [(course[0], later) for course in courses for later in course[1:]]


def change_table(
    visits: Visits, labels: Sequence[str], limits: Limits, since: Since, groups: pd.Series
) -> pd.DataFrame:
    """Return the rows of ``changes.csv``."""
    cohort = visits.cohort
    pairs = Pairs.of(cohort, visit_pairs(visits.courses, since), labels)
    change, (detectable, basis) = pairs.after - pairs.before, limits.detectable
    scale = np.where(pairs.objection == "", scale_of_change(pairs.before, pairs.after), np.nan)
    reach, smallest = limits.of_interval * scale, detectable * scale
    caveat = np.select([basis == "", basis == FLOOR], [NO_PAIRS, _ONLY_A_FLOOR], "").astype(object)
    report_ids = pd.Series({case: row.get("report_id", "") for case, row in cohort.run.case_rows.items()})

    def of_cases(texts: pd.Series, cases: list[str]) -> np.ndarray:
        return texts[cases].to_numpy(object)[:, None]

    columns = {
        "patient": pairs.patients[:, None],
        "track": of_cases(visits.tracks, pairs.first),
        "group": of_cases(groups, pairs.second),
        "structure": np.array([cohort.names[label] for label in labels], dtype=object),
        "from_visit": of_cases(visits.names, pairs.first),
        "to_visit": of_cases(visits.names, pairs.second),
        "before": pairs.before,
        "after": pairs.after,
        "change": change,
        "low": change - reach,
        "high": change + reach,
        "unit": np.array(cohort.unit, dtype=object),
        "change_percent": 100 * change / np.where(pairs.before > 0, pairs.before, np.nan),
        "smallest_detectable_change": smallest,
        "exceeds": np.where(np.isnan(smallest), np.array(None), np.abs(change) > smallest),
        "basis": np.where(np.isnan(smallest), "", basis),
        "interval_level": np.where(np.isnan(reach), np.nan, limits.level),
        "left_out": ~pairs.counts,
        "reason": np.where(pairs.objection == "", caveat, pairs.objection),
        "true_change": pairs.true_change,
        "from_case": np.array(pairs.first, dtype=object)[:, None],
        "to_case": np.array(pairs.second, dtype=object)[:, None],
        "report_id": of_cases(report_ids, pairs.second),
    }
    return pd.DataFrame({name: np.broadcast_to(cells, change.shape).ravel() for name, cells in columns.items()})


def _of_calibration(cohort: Cohort, labels: Sequence[str], level: float) -> np.ndarray:
    calibration = cohort.run.record.get("settings", {}).get("calibration")
    if not isinstance(calibration, dict) or calibration.get("interval_level") != level:
        return np.full(len(labels), np.nan)
    # A calibration that was made with other settings is recorded, but not used.
    is_used = cohort.is_calibrated.any()
    factors = calibration.get("interval_factors", {})
    return pd.to_numeric([factors.get(PREFIX + label) if is_used[label] else None for label in labels], "coerce")


def _of_other_run(
    visits: Visits, study: Cohort, labels: Sequence[str], guarantee: Guarantee, are_rescans: bool
) -> np.ndarray:
    cohort = visits.cohort
    for key in ("network_sha256", "model"):
        theirs, ours = cohort.run.record.get(key), study.run.record.get(key)
        if theirs and ours and theirs != ours:
            which = f"{theirs}, not {ours}" if key == "model" else "other weights"
            raise InputError(
                f"{cohort.run.output_dir}: was made with {which}. Predict its pairs as you did {study.run.output_dir}."
            )
    # Rescans need no order, so they need no visits.
    series = visits.series if are_rescans and not visits.visit_column else visits.courses
    pairs = Pairs.all_within(cohort, series, labels)
    factors = pairs.factors(guarantee, are_rescans)
    if np.isnan(factors).all():
        usable = ((pairs.objection == "") & (are_rescans | np.isfinite(pairs.true_change))).any(axis=1)
        raise InputError(
            f"{cohort.run.output_dir}: {100 * guarantee.level:g}% limits of a change need "
            f"{guarantee.patients_needed} patients with two different, "
            f"familiar{'' if are_rescans else ', labelled'} scans of the structure, but it has "
            f"{len(set(pairs.patients[usable]))}. Add patients, check its list's patient and visit, or lower --level."
        )
    return factors
