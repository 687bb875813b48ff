"""What is done with one case, in whichever process: it is kept, or predicted and written, or it fails."""

import errno
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import SamplingError, WriteError, find_input_error, root_cause
from monai_uq.cases.case import Case
from monai_uq.io.writer import noting_writes, writing_case
from monai_uq.workflow.case_store import CaseStore
from monai_uq.workflow.kills import KILLED, MAX_KILLS, KillMarks
from monai_uq.workflow.plan import origin_of
from monai_uq.workflow.tables import Table, note_case

# What is worked on: a Scan, or the batch of a loader of the user's own.
Loaded = TypeVar("Loaded")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


@dataclass(frozen=True)
class Failure:
    """An error as text, which holds on to no tensor and can pass between processes.

    Attributes:
        traceback: of an error that no check of ours has explained.
        of_network: whether it blames the network rather than the case.
        of_writing: whether the case was predicted, and a file could not be written.
        of_disk: whether nothing more can be written.
    """

    message: str
    traceback: str = ""
    of_network: bool = False
    of_writing: bool = False
    of_disk: bool = False

    @classmethod
    def from_error(cls, error: Exception) -> "Failure":
        cause, known = root_cause(error), find_input_error(error)
        if known:
            of_writing = isinstance(known, WriteError)
            of_disk = of_writing and isinstance(cause, OSError) and cause.errno in _DISK_ERRORS
            return cls(str(known), "", isinstance(known, SamplingError), of_writing, of_disk)
        return cls(f"{type(cause).__name__}: {cause}", "".join(traceback.format_exception(error)))

    @classmethod
    def of_killer(cls, case: Case) -> "Failure":
        """Return the failure of a case on which processes have been killed too often."""
        return cls(f"{case.name}: {KILLED}")


@dataclass(frozen=True)
class Attempt:
    """How one case has ended: with each table's note of it, or with a ``failure``.

    Attributes:
        is_kept: whether the notes are those of an earlier run.
    """

    notes: dict[str, object] | None = None
    failure: Failure | None = None
    is_kept: bool = False


@dataclass(frozen=True)
class LoadedCase(Generic[Loaded]):
    """A case's key with its ``scan``, or else the attempt that has ``ended`` before there was anything to predict."""

    key: str | None = None
    scan: Loaded | None = None
    ended: Attempt | None = None


@dataclass(frozen=True)
class CaseWork(Generic[Loaded]):
    """The steps that every case of a run goes through. A worker process gets a copy of this.

    Args:
        load: reads and preprocesses a case.
        predict: predicts what was loaded, and writes its files.
        resume: keep the cases that an equal run has finished.
        before_replacing: may refuse, just before a case's new files take the place of its earlier ones.
    """

    load: Callable[[Case], Loaded]
    predict: Callable[[Loaded], CaseResult | None]
    tables: Sequence[Table]
    output_dir: Path
    store: CaseStore
    marks: KillMarks
    resume: bool
    before_replacing: Callable[[], None] | None = None

    def attempt(self, case: Case, loader: Callable[[Case], LoadedCase[Loaded]] | None = None) -> Attempt:
        """Keep, predict or fail a case. ``loader`` stands in for :meth:`loaded`, if the cases are loaded ahead."""
        if self.is_given_up(case):
            return self.kept(case) or Attempt(failure=Failure.of_killer(case))
        with self.marks.working_on(case.name, self.store.quick_key(case)):
            loaded = (loader or self.loaded)(case)
            try:
                return loaded.ended or Attempt(self._predict_and_store(case, loaded))
            except Exception as error:
                return Attempt(failure=Failure.from_error(error))

    def loaded(self, case: Case) -> LoadedCase[Loaded]:
        """Load a case, unless it is kept."""
        # The key comes first: a file that changes while it is read is then read again by the next run.
        key = self.store.case_key(case)
        if kept := self._kept_under(key, case):
            return LoadedCase(ended=kept)
        try:
            return LoadedCase(key, self.load(case))
        except Exception as error:
            return LoadedCase(ended=Attempt(failure=Failure.from_error(error)))

    def kept(self, case: Case) -> Attempt | None:
        """Return what an equal run has made of a case, if anything."""
        return self._kept_under(self.store.case_key(case), case)

    def is_given_up(self, case: Case) -> bool:
        """Return whether processes have been killed too often on this case, with these settings."""
        return self.marks.is_marked(case.name) and self.marks.count(case.name, self.store.quick_key(case)) >= MAX_KILLS

    def _kept_under(self, key: str | None, case: Case) -> Attempt | None:
        notes = self.store.finished(case.name, key) if self.resume else None
        return None if notes is None else Attempt(notes, is_kept=True)

    def _predict_and_store(self, case: Case, loaded: LoadedCase[Loaded]) -> dict[str, object]:
        assert loaded.scan is not None
        origin = None if self.store.stores_every_case else origin_of(case)
        signs = origin.signs(self.output_dir) if origin else []
        with noting_writes() as written, writing_case(self.store.output_dir, case.name, signs):
            result = self.predict(loaded.scan)
            notes = {} if result is None else note_case(self.tables, result).notes
            if self.before_replacing:
                self.before_replacing()
        self.store.finish(case.name, loaded.key, written, notes)
        return notes
