"""Which scans follow one thing in one patient, and in which order."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.base.headings import DATE_HEADINGS, PART_HEADINGS, VISIT_HEADINGS
from monai_uq.cases.names import patient_in, visit_in
from monai_uq.studies.cohort import SIMULATED_FROM, Cohort
from monai_uq.studies.dates import DateOrder, parse_dates

logger = logging.getLogger(__name__)

_FIRST = {"screening": -2, **dict.fromkeys(("baseline", "bl", "pre", "before", "ed", "scan", "test"), -1)}
_LAST = dict.fromkeys(("post", "after", "followup", "fu", "es", "rescan", "retest"), 1) | {"end": 2, "final": 2}
_DAYS = {"d": 1, "day": 1, "w": 7, "wk": 7, "week": 7, "m": 30.4375, "mo": 30.4375, "month": 30.4375}
_DAYS |= {"y": 365.25, "yr": 365.25, "year": 365.25}
_PLAIN_COUNTS = ("v", "visit", "ses", "session", "t", "tp", "timepoint")
_NUMBERED = re.compile(r"([^\W\d]*)(\d+(?:\.\d+)?)([^\W\d]*)")
_LOOKS_LIKE_A_DATE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{2,4}.*|(19|20)\d{6}")


@dataclass(frozen=True)
class VisitColumns:
    """What the user has said of a list. None is the column with the usual heading, if there is one.

    Attributes:
        track: tells apart the things that are followed in one patient, such as the two sides or several nodules.
        visits: their names in order.
    """

    visit: str | None = None
    date: str | None = None
    track: str | None = None
    date_order: DateOrder | None = None
    visits: Sequence[str] = ()


class Visits:
    """The visits in one run. Without a column of visits, they are the dates, or else what the cases' names say.

    Attributes:
        dates: of each case, or NaT.
        names: of each case's visit, or empty.
        tracks: of each case, or empty.
        num_unclear: the patients whose scans cannot be told apart or ordered, which matters only without such a column.
    """

    def __init__(self, cohort: Cohort, columns: VisitColumns) -> None:
        self.cohort, self.order = cohort, [_bare(visit) for visit in columns.visits]
        self.visit_column = cohort.column(columns.visit, VISIT_HEADINGS)
        self.date_column = cohort.column(columns.date, DATE_HEADINGS)
        self.track_column = cohort.column(columns.track, (SIMULATED_FROM, *PART_HEADINGS))
        blank = pd.Series("", cohort.cases.index)
        self.tracks = cohort.categories(self.track_column) if self.track_column else blank
        told_by = self.visit_column or self.date_column
        self.names = cohort.categories(told_by) if told_by else cohort.cases.index.to_series().map(visit_in)
        if not self.date_column and self.names.str.fullmatch(_LOOKS_LIKE_A_DATE).any():
            self.date_column = told_by
        texts = cohort.categories(self.date_column) if self.date_column else blank
        self.dates = parse_dates(
            texts, f"{cohort.run.output_dir / 'cases.csv'}, column {self.date_column}", columns.date_order
        )
        self.num_unclear = 0

    @cached_property
    def series(self) -> list[list[str]]:
        """The cases of each patient and track that has several, in no order."""
        groups = self.cohort.cases.groupby([self.cohort.patients, self.tracks]).groups
        series = [list(cases) for cases in groups.values() if len(cases) > 1]
        is_guessed = self.cohort.patients.eq(self.cohort.cases.index.to_series().map(patient_in)).all()
        if self.visit_column and self.names.nunique() > 1 and is_guessed and self.cohort.patients.is_unique:
            raise InputError(
                f"{self.cohort.run.output_dir / 'cases.csv'}: has several visits, but nothing says which scans are one "
                'patient\'s, so each would count as a patient. Head that column of the list "patient", and run again.'
            )
        return series

    @cached_property
    def courses(self) -> list[list[str]]:
        """The series whose order is known, each from the first visit to the last."""
        ordered = list(map(self._in_order, self.series))
        unclear = [cases for cases, course in zip(self.series, ordered, strict=True) if not course]
        if unclear and self.names.any():
            self.num_unclear = len({self.cohort.patients[cases[0]] for cases in unclear})
            logger.warning(
                "%s: are one patient's, but not of different, known visits, so they get no change. That holds for %d "
                "patient(s). Give the list a column visit, and name any that tells their parts apart with --track.",
                " and ".join(unclear[0][:2]),
                self.num_unclear,
            )
        return [course for course in ordered if course]

    def _in_order(self, cases: list[str]) -> list[str]:
        """Return a series from its first visit to its last, or nothing if that order is not known."""
        names, dates = [self.names[case] for case in cases], [self.dates[case] for case in cases]
        has_dates = not any(map(pd.isna, dates))
        are_dates = self.date_column is not None and self.visit_column in (None, self.date_column)
        keys = dates if are_dates else list(map(_place, names))
        twice = [case for case, key in zip(cases, keys, strict=True) if keys.count(key) > 1]
        if not self.visit_column and (twice or not all(names)):
            return []
        table, patient = self.cohort.run.output_dir / "cases.csv", self.cohort.patients[cases[0]]
        if not all(names):
            raise InputError(f"{table}: {cases[names.index('')]} has no visit. Give it one in the list, and run again.")
        if twice:
            raise InputError(
                f"{table}: patient {patient} has the visit {self.names[twice[0]]} twice, in {twice[0]} and {twice[1]}. "
                "Remove one from the list or, if they show different things, name the column that says so with --track."
            )
        ranks = dates if has_dates and len(set(dates)) == len(dates) else self._ranks(names)
        if ranks is None and self.visit_column:
            raise InputError(
                f"{table}: the order of patient {patient}'s visits ({', '.join(names)}) is not known. Give the list a "
                "column date, or pass all visits in their order with --visits."
            )
        stated = self._ranks(names) if has_dates and not are_dates else None
        if stated and [date for _, date in sorted(zip(stated, dates, strict=True))] != sorted(dates):
            raise InputError(
                f"{table}: the dates of patient {patient}'s visits ({', '.join(names)}) contradict their order. Mend "
                f"the list and run again or, if the dates are right, pass --visit {self.date_column!r}."
            )
        if ranks is not None and has_dates:
            ranks = list(zip(dates, ranks, strict=True))
        return [case for _, case in sorted(zip(ranks, cases, strict=True))] if ranks else []

    def _ranks(self, names: list[str]) -> list[tuple[int, float]] | None:
        """Return keys that sort these visits' names, or None if the names leave their order open."""
        if self.order:
            are_listed = {*map(_bare, names)} <= {*self.order}
            return [(0, self.order.index(_bare(name))) for name in names] if are_listed else None
        places = list(map(_place, names))
        scales = {scale for _, scale, _ in places if scale is not None}
        # Whether a plain "follow-up" comes before or after "month 6" is anybody's guess.
        is_open = scales and any(stage == 1 for stage, _, _ in places)
        if len(scales) > 1 or is_open or any(math.isnan(number) for _, _, number in places):
            return None
        return [(stage, number) for stage, _, number in places]


def _place(visit: str) -> tuple[int, str | None, float]:
    """Return a visit's stage, the scale on which it counts, and its number on that. "V1" and "visit 01" are one."""
    bare = _bare(visit)
    if bare in _FIRST | _LAST:
        return (_FIRST | _LAST)[bare], None, 0
    if re.fullmatch("[a-z]", bare):
        return 0, "letters", ord(bare)
    numbered = _NUMBERED.fullmatch(bare)
    if not numbered:
        return 0, bare, math.nan
    word, number = numbered[1] + numbered[3], float(numbered[2])
    number = -number if re.search(r"(^|\s)-\d", visit) else number
    if word.removesuffix("s") in _DAYS:
        return 0, "days", number * _DAYS[word.removesuffix("s")]
    return 0, "" if word in _PLAIN_COUNTS else word, number


def _bare(visit: str) -> str:
    return re.sub(r"[-_\s]+", "", visit.casefold().replace(",", "."))
