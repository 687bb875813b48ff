"""What is written once all cases are done, from a note of each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, TypeVar, get_type_hints

from monai_uq.assessment.result import CaseResult
from monai_uq.base.plain import from_plain, to_plain
from monai_uq.cases.case import Case
from monai_uq.cases.patients import study_columns
from monai_uq.io.tables import Row, with_own_columns, write_csv
from monai_uq.workflow.ledger import Outcome, errors_in

Note = TypeVar("Note")


@dataclass(frozen=True)
class Notes(Generic[Note]):
    """What a table is written from. Either of the first two may be empty.

    Attributes:
        of_cases: its own note of each case that succeeded, in the order of their names, as ``Table.brief`` gives it.
        errors: the message of each that failed.
        cases: each by its name, with its files where they are known.
        in_full: reads the whole note of a case.
        num_pending: the cases that other shards have yet to finish.
    """

    of_cases: dict[str, Note]
    errors: dict[str, str]
    cases: Mapping[str, Case]
    in_full: Callable[[str], Note]
    num_pending: int = 0

    @cached_property
    def study_columns(self) -> dict[str, dict[str, str]]:
        return study_columns(list(self.cases.values()))

    @property
    def failed_rows(self) -> list[Row]:
        return [{"case": case, "error": error} for case, error in self.errors.items()]

    @property
    def failed_patients(self) -> set[str | None]:
        return {self.cases[case].patient for case in self.errors}

    def write_csv(self, rows: Sequence[Row], path: Path, columns: Sequence[str] = ()) -> None:
        """Write rows that each have a "case", with that case's patient and its list's own columns."""
        write_csv(with_own_columns(rows, self.study_columns), path, columns)


class Table(ABC, Generic[Note]):
    """Notes each case as it is finished, in a dataclass of plain values that can be stored and passed on.

    Attributes:
        name: of its notes in the ledger.
        lists_failures: whether it has a row for a case that failed.
    """

    name: str
    lists_failures = False

    @abstractmethod
    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        """Return the files that it writes at the end of a run of these cases."""

    def check(self, cases: Sequence[Case]) -> None:
        """Refuse now what would otherwise be refused after every prediction."""

    @abstractmethod
    def note(self, result: CaseResult) -> Note: ...

    def brief(self, note: Note) -> Note:
        """Return a note without what is too large to hold for all cases at once."""
        return note

    @abstractmethod
    def write(self, notes: Notes[Note]) -> dict[str, float]:
        """Write its files, and return its figures over all cases, if it has any."""


def note_case(tables: Sequence[Table], result: CaseResult) -> Outcome:
    return Outcome({table.name: to_plain(table.note(result)) for table in tables})


def write_tables(
    tables: Sequence[Table], ledger: Mapping[str, Outcome], cases: Sequence[Case] = (), num_pending: int = 0
) -> dict[str, float]:
    """Write each table of the cases in the ledger, and return the figures of all of them."""
    names, given, errors = sorted(ledger), {case.name: case for case in cases}, errors_in(ledger)
    known, figures = {name: given.get(name, Case(name)) for name in names}, dict[str, float]()

    def read_note(table: str, kind: type[Note], case: str) -> Note:
        return from_plain(ledger[case].notes[table], kind)

    for table in tables:
        in_full = partial(read_note, table.name, get_type_hints(table.note)["return"])
        of_cases = {name: table.brief(in_full(name)) for name in names if name not in errors}
        figures |= table.write(Notes(of_cases, errors, known, in_full, num_pending))
    return figures
