"""The quality of a run's cases, by date and by any column."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from monai_uq.calibration.order import REVIEW
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.drift import Drift
from monai_uq.studies.inference import Estimate, estimate_mean, holm

USUAL_COLUMNS = ("site", "centre", "center", "scanner", "manufacturer", "vendor")
DATE, NOT_GIVEN = "date", "not given"
_MAX_PERIODS = 24
# With labels, for a difference to have an interval.
_MIN_PATIENTS = 2


def monitoring_table(cohort: Cohort, dates: pd.Series, columns: Sequence[str]) -> pd.DataFrame:
    """Return the rows of ``monitoring.csv``: for all cases, each value of the ``columns`` and each period.

    It is there to show bad scans, so all count but in the expected Dice, for which a void scan's is too rough.
    """
    familiarity = cohort.numbers("familiarity")
    cases = pd.DataFrame(
        {
            "patient": cohort.patients,
            "expected_dice": cohort.numbers("expected_dice").where(
                cohort.counts.any(axis=1) & ~cohort.is_void.all(axis=1)
            ),
            "left_out": ~cohort.counts.all(axis=1),
            "familiarity": familiarity,
            "unfamiliar": cohort.is_unfamiliar.astype(float).where(familiarity.notna()),
            "to_review": cohort.cases.get("decision", REVIEW) == REVIEW,
        }
    )
    values = {"": pd.Series("all", cases.index)} | {column: cohort.categories(column) for column in columns}
    if dates.notna().any():
        values[DATE] = periods_of(dates)
    parts = {
        column: cases.groupby(texts.replace("", NOT_GIVEN)).agg(
            n=("patient", "size"),
            n_patients=("patient", "nunique"),
            expected_dice=("expected_dice", "mean"),
            familiarity=("familiarity", "median"),
            share_unfamiliar=("unfamiliar", "mean"),
            share_to_review=("to_review", "mean"),
            n_left_out=("left_out", "sum"),
        )
        for column, texts in values.items()
    }
    table = pd.concat(parts, names=["column", "value"])
    measured = {
        (column, value): (count, dice.mean, *dice.interval)
        for column, texts in values.items()
        for value, (dice, count) in _mean_dices(cohort, texts.replace("", NOT_GIVEN)).items()
    }
    rows = [measured.get(key, (0, np.nan, np.nan, np.nan)) for key in table.index]
    return table.join(pd.DataFrame(rows, table.index, ["n_labelled", "dice", "dice_low", "dice_high"])).reset_index()


def dice_differences(cohort: Cohort, columns: Sequence[str]) -> pd.DataFrame:
    """Return the rows of ``dice_differences.csv``: the measured Dice of each value of a column minus each before it."""
    rows = []
    for column in columns:
        dices = _mean_dices(cohort, cohort.categories(column))
        values = [value for value, (_, count) in dices.items() if value and count >= _MIN_PATIENTS]
        for other, value in combinations(values, 2):
            difference = dices[value][0] - dices[other][0]
            rows.append((column, value, other, difference.mean, *difference.interval, difference.p_value))
    table = pd.DataFrame(rows, columns=["column", "value", "minus", "difference", "low", "high", "p"])
    return table.assign(p_holm=holm(table["p"]))


def _mean_dices(cohort: Cohort, values: pd.Series) -> dict[str, tuple[Estimate, int]]:
    """Return for each value that has labelled cases the mean Dice over their patients, and the number of those."""
    numbers, known = pd.factorize(cohort.patients)
    labelled, means = pd.DataFrame({"dice": cohort.dices, "patient": numbers}).dropna(), {}
    for value, own in labelled.groupby(values):
        dices, patients = own["dice"].to_numpy(), own["patient"].to_numpy()
        means[str(value)] = estimate_mean(dices, dices, patients, len(known)), len(set(patients))
    return means


def periods_of(dates: pd.Series) -> pd.Series:
    """Return each date's month, or its quarter or year if those would be many. A day could tell who a patient is."""
    months = (dates.max() - dates.min()).days / 30.5
    length = "M" if months < _MAX_PERIODS else "Q" if months < 3 * _MAX_PERIODS else "Y"
    return dates.dt.to_period(length).astype(str).where(dates.notna(), "")


def drift_of(cohort: Cohort, dates: pd.Series) -> tuple[Drift, pd.Index]:
    """Return the drift in one scan of each patient, and those of these scans that have a date, in its order."""
    p_values = cohort.numbers("familiarity")[cohort.one_scan_each()].dropna()
    in_order = dates[p_values.index].dropna().sort_values(kind="stable").index
    return Drift.of(p_values[in_order].to_numpy(), p_values.to_numpy()), in_order
