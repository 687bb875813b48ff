"""The plain loop over many cases: failures, resuming, sharing among processes, and the tables at the end."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Generic

from torch.utils.data import DataLoader

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.base.files import claiming, remove_partial_files
from monai_uq.base.processes import can_fork, gather, num_processes, rank
from monai_uq.base.settings import digest
from monai_uq.cases.case import Case, check_unique_names
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.io.writer import adopt, noting_writes, protecting, writing_case
from monai_uq.runs.corrections import secure_corrections, set_aside_foreign_corrections
from monai_uq.runs.record import RUN_RECORD, read_record
from monai_uq.workflow.case_store import CaseStore, files_of
from monai_uq.workflow.kills import KILLED, MAX_KILLS, KillMarks
from monai_uq.workflow.loading import CaseLoader, Failure, Loaded, LoadedCase
from monai_uq.workflow.outcome import end_record, failure_of, progress_bar
from monai_uq.workflow.plan import Planner, origin_of, require_free_outputs, require_own_names
from monai_uq.workflow.record import RunRecord
from monai_uq.workflow.shares import Shard, SharedLedger
from monai_uq.workflow.tables import Ledger, Outcome, Table, errors_in, note_case, write_tables

logger = logging.getLogger(__name__)

# If the network is blamed in the same words for this many cases, and none has succeeded, the rest are not tried.
_NETWORK_FAILURES = 3


class Batch(Generic[Loaded]):
    """One run over ``cases``. :meth:`run` is the whole loop; an engine that owns its loop calls the same steps.

    Args:
        load: gives what is worked on, for an index into ``cases``. It may run in a loading process.
        savers: the objects that write files of a case.
        resume: keep the cases that an equal run has finished.
        inputs: files that are read beside those of the cases.
        keeps_apart: the cases' records go to a folder of their own, and leave any results in ``output_dir`` alone.

    Attributes:
        figures: those of the tables, once they are written.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        load: Callable[[int], Loaded],
        output_dir: Path,
        tables: Sequence[Table],
        savers: Sequence[Planner],
        resume: bool = True,
        num_workers: int = 0,
        shard: Shard | None = None,
        inputs: Iterable[Path] = (),
        keeps_apart: bool = False,
    ) -> None:
        self.cases = check_unique_names(list(cases))
        self.output_dir, self.tables, self.savers = output_dir, tables, savers
        self.resume, self.num_workers, self.inputs = resume, num_workers, list(inputs)
        self.store = CaseStore(output_dir / RECEIPTS_FOLDER / ".apart" if keeps_apart else output_dir, keeps_apart)
        self.shared, self.marks = SharedLedger(output_dir, shard) if shard else None, KillMarks(output_dir)
        indices = range(len(cases))[slice(shard.index, None, shard.count) if shard else slice(None)]
        names = [case.name for case in self.cases]
        own = indices[rank() :: num_processes()]
        if any(theirs != names for theirs in gather(names)):
            # The caller has dealt the cases out already.
            others = {case.name: case for part in gather(self.cases) for case in part if case.name not in names}
            own, self.cases = indices, [*self.cases, *others.values()]
        # A case on which a run was killed goes last, so that it cannot keep the others from being done.
        self.own_cases = sorted(own, key=lambda index: self.marks.is_marked(self.cases[index].name))
        self.loader = CaseLoader(self.cases, load, self.store, resume)
        self._origins = {case.name: None if keeps_apart else origin_of(case) for case in self.cases}
        self.ledger: Ledger = {}
        self.figures: dict[str, float] = {}
        self.record: RunRecord | None = None
        self.num_done, self._num_kept, self._num_taken = 0, 0, 0
        self._failures: dict[str, Failure] = {}
        self._shared_failure: Failure | None = None

    def run(self, work: Callable[[Loaded], CaseResult], record: RunRecord, key: str | None) -> None:
        """Do every case. ``key`` is a checksum of all else that decides the results; with None, nothing is reused."""
        with self.running():
            self.start(record, key)
            for case in self.loaded_cases():
                self.take(case, work)
            self.finish()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claim the folder, and refuse if anything is in the way. It ends with an error if any case has failed."""
        inputs = [*self.inputs, *(path for case in self.cases for path in files_of(case))]
        with ExitStack() as stack:
            stack.enter_context(protecting(inputs))
            with self._turn():
                if rank() == 0:
                    stack.enter_context(claiming(self.output_dir, self.shared.shard.index if self.shared else None))
                self._check_outputs()
            for table in self.tables:
                table.check(self.cases)
            self._errors: dict[str, str] = {}
            try:
                yield
            except Exception as error:
                if self.record:
                    with self._turn():
                        self.record.fail(error)
                raise
        if self._errors:
            raise failure_of(self._errors, self._num_cases, self.output_dir)

    def start(self, record: RunRecord, key: str | None) -> None:
        if self.shared and key is None:
            raise InputError(
                "The model's weights cannot be seen, so its shards cannot tell each other from another model's. Give "
                "each the same --identity."
            )
        self.record, self.store.key = record, key
        with self._turn():
            earlier = read_record(record.path)
            record.left_over = sorted({*earlier.get("outputs", ()), *earlier.get("left_over", ())})
            record.update(left_over=record.left_over)
            if self.shared and rank() == 0:
                self.shared.key = digest([key, self.cases])
                self.shared.withdraw()
        # No process may write while another still checks the folder.
        gather(None)

    def loaded_cases(self) -> Iterator[LoadedCase[Loaded]]:
        """Yield this process's cases. None is loaded before its turn, or after a failure that all would share."""
        suspects = [index for index in self.own_cases if self.marks.is_marked(self.cases[index].name)]
        usual = self.own_cases[: len(self.own_cases) - len(suspects)]
        loaded = self._loaded_ahead(usual)
        with progress_bar(len(self.own_cases)) as bar:
            for index in usual:
                with self._marked(index):
                    yield self.loader.look_up(index) if self._shared_failure else next(loaded)
                bar.update()
            for place, index in enumerate(suspects):
                yield from self._after_a_kill(index, suspects[place:])
                bar.update()

    def take(self, case: LoadedCase[Loaded], work: Callable[[Loaded], CaseResult | None]) -> None:
        """Keep, predict or fail one of :meth:`loaded_cases`."""
        self._num_taken += 1
        if case.notes is not None:
            self.ledger[case.name] = Outcome(case.notes)
            self._num_kept += 1
            logger.info("%s  %s is kept from an earlier run.", self._position, case.name)
        elif self._shared_failure:
            message = f"Not tried, because: {self._shared_failure.message}"
            self._fail(case.name, replace(self._shared_failure, message=message))
        else:
            failure = case.failure or self._attempt(case, work)
            if failure:
                self._fail(case.name, failure)
                self._weigh(case.name, failure)
        case.scan = None

    def finish(self, write_more: Callable[[], None] = lambda: None) -> None:
        """Write the tables of all processes and the record, from the first. Each process calls ``write_more``."""
        ledger = {name: notes for part in gather(self.ledger) for name, notes in part.items()}
        num_kept, own_errors = sum(gather(self._num_kept)), errors_in(ledger)
        self._num_cases = len(ledger)
        with self._turn(), noting_writes() as written:
            if rank() == 0:
                ledger = self.shared.merge(ledger) if self.shared else ledger
                self.figures |= write_tables(self.tables, ledger, self.cases, len(self.cases) - len(ledger))
            write_more()
            if rank() == 0:
                assert self.record is not None
                end_record(self.record, self.cases, ledger, num_kept, written)
                set_aside_foreign_corrections(self.output_dir, ledger)
                # torchrun ends every process as soon as one fails, so only the one that writes may.
                self._errors = own_errors
                logger.info("The outputs are in %s.", self.output_dir)

    @property
    def _position(self) -> str:
        process = f" in process {rank()}" if num_processes() > 1 else ""
        return f"{self._num_taken}/{len(self.own_cases)}{process}"

    def _turn(self) -> AbstractContextManager[None]:
        return self.shared.turn() if self.shared and rank() == 0 else nullcontext()

    def _check_outputs(self) -> None:
        if rank() == 0:
            if not self.shared:
                remove_partial_files(self.output_dir / RECEIPTS_FOLDER)
            earlier = read_record(self.output_dir / RUN_RECORD).get("outputs", {})
            adopt({self.output_dir / name: sha256 for name, sha256 in earlier.items() if ".." not in Path(name).parts})
        # No process may look before the first has claimed the folder.
        gather(None)
        own = {self.cases[index].name for index in self.own_cases} if self.shared else None
        require_free_outputs(self.output_dir, [case.name for case in self.cases], self.tables, self.savers, own)
        if not self.store.stores_every_case:
            require_own_names(self.output_dir, [case for case in self.cases if own is None or case.name in own])
            secure_corrections(self.output_dir, [self.cases[index].name for index in self.own_cases])

    def _loaded_ahead(self, indices: list[int]) -> Iterator[LoadedCase[Loaded]]:
        remaining, num_workers = list(indices), self.num_workers
        if num_workers and not can_fork():
            # A worker that starts afresh would need the model and the user's transforms as pickles.
            logger.info("Processes are not forked here, so this one loads the cases itself.")
            num_workers = 0
        try:
            for case in DataLoader(self.loader, None, sampler=indices, num_workers=num_workers, collate_fn=_as_it_is):
                remaining.pop(0)
                yield case
        except RuntimeError as error:
            # Only here can it be told on which case a process is killed.
            logger.warning("A loading process has died (%s), so this one loads the remaining cases.", error)
            yield from (self.loader[index] for index in remaining)

    def _marked(self, index: int) -> AbstractContextManager[None]:
        case = self.cases[index]
        return self.marks.working_on(case.name, self.store.quick_key(case))

    def _after_a_kill(self, index: int, waiting: Sequence[int]) -> Iterator[LoadedCase[Loaded]]:
        case = self.loader.look_up(index)
        if not self.resume:
            self.marks.forget(case.name)
        if case.notes is None and self.marks.count(case.name, self.store.quick_key(self.cases[index])) >= MAX_KILLS:
            yield replace(case, failure=Failure(f"{case.name}: {KILLED}"))
            return
        if case.notes is None and not self._shared_failure:
            self._write_tables_without(waiting)
        with self._marked(index):
            yield case if case.notes is not None or self._shared_failure else self.loader[index]

    def _write_tables_without(self, suspects: Sequence[int]) -> None:
        """Write the tables now, so that the other cases have them if the next one kills this run too."""
        if num_processes() > 1 or self.shared:
            return
        names = [self.cases[index].name for index in suspects]
        failed = {name: Outcome(error=f"{name}: {KILLED}") for name in names}
        write_tables([table for table in self.tables if table.lists_failures], self.ledger | failed, self.cases)

    def _attempt(self, case: LoadedCase[Loaded], work: Callable[[Loaded], CaseResult | None]) -> Failure | None:
        origin = self._origins[case.name]
        try:
            scan = origin.signs(self.output_dir) if origin else []
            with noting_writes() as written, writing_case(self.store.output_dir, case.name, scan):
                assert case.scan is not None
                result = work(case.scan)
                outcome = Outcome() if result is None else note_case(self.tables, result)
            self.store.finish(case.name, case.key, written, outcome.notes)
        except Exception as error:
            return Failure.from_error(error)
        self.ledger[case.name] = outcome
        self.num_done += 1
        logger.info("%s  %s", self._position, case.name)
        return None

    def _fail(self, name: str, failure: Failure) -> None:
        self.ledger[name] = Outcome(error=failure.message)
        # Where only the writing has failed, the earlier results are as good as they were.
        if not failure.of_writing:
            self.store.set_aside(name)

    def _weigh(self, name: str, failure: Failure) -> None:
        """Tell of a failure, in full only once, and decide whether the remaining cases would share it."""
        alike = [other for other, earlier in self._failures.items() if earlier.message == failure.message]
        self._failures[name] = failure
        told = f"as {alike[0]} did." if alike else f"with: {failure.message}\n{failure.traceback}".rstrip()
        logger.error("%s  %s failed %s", self._position, name, told)
        never_worked = failure.of_network and not self.num_done and not self._num_kept
        if failure.of_disk or (never_worked and len(alike) + 1 == _NETWORK_FAILURES):
            self._shared_failure = failure


def _as_it_is(case: object) -> object:
    return case
