"""One run over many cases: its folder, its share of the cases, their failures, and the tables at the end."""

import logging
from collections import ChainMap, Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.base.files import claiming, remove_partial_files
from monai_uq.base.processes import gather, num_processes, rank
from monai_uq.base.settings import digest
from monai_uq.cases.case import Case, check_unique_names
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.io.writer import adopt, noting_writes, protecting
from monai_uq.models.model import Model
from monai_uq.runs.corrections import secure_corrections, set_aside_foreign_corrections
from monai_uq.runs.record import RUN_RECORD, read_record
from monai_uq.workflow.case_store import CaseStore, files_of
from monai_uq.workflow.case_work import Attempt, CaseWork, Failure, Loaded
from monai_uq.workflow.dispatch import Dispatcher
from monai_uq.workflow.kills import KillMarks
from monai_uq.workflow.ledger import Ledger, Outcome, errors_in
from monai_uq.workflow.outcome import end_record, failure_of, progress_bar
from monai_uq.workflow.plan import Planner, require_free_outputs, require_own_names
from monai_uq.workflow.record import RunRecord
from monai_uq.workflow.shares import Shard, SharedLedger
from monai_uq.workflow.tables import Table, write_tables
from monai_uq.workflow.workers.choice import WorkerOptions
from monai_uq.workflow.workers.shipment import Shipment, withdraw_earlier_shipments
from monai_uq.workflow.workers.workers import ThisProcess, Workers

logger = logging.getLogger(__name__)

# If the network is blamed in the same words for this many cases, and none has succeeded, the rest are not tried.
_NETWORK_FAILURES = 3


class Batch(Generic[Loaded]):
    """One run over ``cases``. :meth:`run` does all of it; an engine that fires events calls the same steps.

    Args:
        load, predict: as in :class:`CaseWork`.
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
        load: Callable[[Case], Loaded],
        predict: Callable[[Loaded], CaseResult | None],
        output_dir: Path,
        tables: Sequence[Table],
        savers: Sequence[Planner],
        resume: bool = True,
        shard: Shard | None = None,
        inputs: Iterable[Path] = (),
        keeps_apart: bool = False,
    ) -> None:
        self.cases = check_unique_names(list(cases))
        self.output_dir, self.tables, self.savers = output_dir, tables, savers
        self.inputs, self._shard_index = list(inputs), shard.index if shard else None
        self.store = CaseStore(output_dir / RECEIPTS_FOLDER / ".apart" if keeps_apart else output_dir, keeps_apart)
        self.work = CaseWork(load, predict, tables, output_dir, self.store, KillMarks(output_dir), resume)
        self.shared = SharedLedger(output_dir, shard) if shard else None
        of_shard = self.cases[shard.index :: shard.count] if shard else self.cases
        self.own_cases, names = of_shard[rank() :: num_processes()], [case.name for case in self.cases]
        if any(theirs != names for theirs in gather(names)):
            # The caller has dealt the cases out already.
            others = {case.name: case for part in gather(self.cases) for case in part if case.name not in names}
            self.own_cases, self.cases = of_shard, [*self.cases, *others.values()]
        self.ledger = Ledger()
        self.figures: dict[str, float] = {}
        self.record: RunRecord | None = None
        self.num_done, self._num_kept = 0, 0
        self._first_to_fail: dict[str, str] = {}
        self._num_failures = Counter[str]()

    def run(self, model: Model, options: WorkerOptions, record: RunRecord, key: str | None) -> None:
        """Do every case. ``key`` is a checksum of all else that decides the results; with None, nothing is reused."""
        with options.connected() as start_workers, self.running():
            self.start(record, key)
            shipment = Shipment(self.work, model, self.inputs, self._shard_index)
            for _ in self._steps(partial(start_workers, shipment), may_take_over=options.scheduler is None):
                pass
            self.finish()

    def steps_in_this_process(self, num_workers: int) -> Generator[None, None, None]:
        """Do one more of this process's cases at each step. ``num_workers`` further processes load them ahead."""
        return self._steps(partial(ThisProcess, self.work, num_workers=num_workers), may_take_over=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Claim the folder, and refuse if anything is in the way. It ends with an error if any case has failed."""
        self.inputs += (path for case in self.cases for path in files_of(case))
        with ExitStack() as stack:
            stack.enter_context(protecting(self.inputs))
            with self._turn():
                if rank() == 0:
                    stack.enter_context(claiming(self.output_dir, self._shard_index))
                    withdraw_earlier_shipments(self.output_dir, self._shard_index)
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

    def finish(self, write_more: Callable[[], None] = lambda: None) -> None:
        """Write the tables of all processes and the record, from the first. Each process calls ``write_more``."""
        ledger = self.ledger
        ledger.take_in_other_processes()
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
                if not self.shared:
                    remove_partial_files(self.output_dir / RECEIPTS_FOLDER)
                # torchrun ends every process as soon as one fails, so only the one that writes may.
                self._errors = own_errors
                logger.info("The outputs are in %s.", self.output_dir)

    @property
    def _position(self) -> str:
        process = f" in process {rank()}" if num_processes() > 1 else ""
        return f"{len(self.ledger)}/{len(self.own_cases)}{process}"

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
        own = {case.name for case in self.own_cases} if self.shared else None
        require_free_outputs(self.output_dir, [case.name for case in self.cases], self.tables, self.savers, own)
        if not self.store.stores_every_case:
            require_own_names(self.output_dir, [case for case in self.cases if own is None or case.name in own])
            secure_corrections(self.output_dir, [case.name for case in self.own_cases])

    def _steps(self, start: Callable[[Sequence[Case]], Workers], may_take_over: bool) -> Generator[None, None, None]:
        assert self.record is not None
        for case in () if self.work.resume else self.own_cases:
            self.work.marks.forget(case.name)
        dispatcher = Dispatcher(self.work, self.own_cases, may_take_over, self._write_tables_without)
        shared_failure = None
        with progress_bar(len(self.own_cases)) as bar:
            with closing(dispatcher.attempts(start)) as attempts:
                for case, attempt in attempts:
                    self._enter(case, attempt)
                    bar.update()
                    yield
                    if attempt.failure and self._would_all_share(attempt.failure):
                        shared_failure = attempt.failure
                        break
            self.record.content |= dispatcher.workers.facts()
            for case in [case for case in self.own_cases if case.name not in self.ledger]:
                assert shared_failure is not None
                not_tried = replace(shared_failure, message=f"Not tried, because: {shared_failure.message}")
                self._enter(case, self.work.kept(case) or Attempt(failure=not_tried), is_told=False)
                bar.update()
                yield

    def _write_tables_without(self, suspects: Sequence[Case]) -> None:
        """Write the tables now, so that the other cases have them if the next one kills this run too."""
        if num_processes() > 1 or self.shared:
            return
        failed = {case.name: Outcome(error=Failure.of_killer(case).message) for case in suspects}
        ledger = ChainMap(failed, self.ledger)  # type: ignore[arg-type]
        write_tables([table for table in self.tables if table.lists_failures], ledger, self.cases)

    def _enter(self, case: Case, attempt: Attempt, is_told: bool = True) -> None:
        """Enter how a case has ended in the ledger and, if it ``is_told``, in the log."""
        failure = attempt.failure
        self.ledger[case.name] = Outcome(attempt.notes or {}, failure.message if failure else "")
        self._num_kept += attempt.is_kept
        self.num_done += not (failure or attempt.is_kept)
        # Where only the writing has failed, the earlier results are as good as they were.
        if failure and not failure.of_writing:
            self.store.set_aside(case.name)
        if is_told and failure:
            self._tell_failure(case.name, failure)
        elif is_told:
            logger.info("%s  %s%s", self._position, case.name, " is kept from an earlier run." * attempt.is_kept)

    def _tell_failure(self, name: str, failure: Failure) -> None:
        """Log a failure, in full only the first time."""
        first = self._first_to_fail.setdefault(failure.message, name)
        self._num_failures[failure.message] += 1
        told = f"with: {failure.message}\n{failure.traceback}".rstrip() if first == name else f"as {first} did."
        logger.error("%s  %s failed %s", self._position, name, told)

    def _would_all_share(self, failure: Failure) -> bool:
        """Return whether the remaining cases would fail in the same way."""
        never_worked = failure.of_network and not self.num_done and not self._num_kept
        return failure.of_disk or (never_worked and self._num_failures[failure.message] == _NETWORK_FAILURES)
