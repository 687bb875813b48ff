"""The evaluator of every bundle."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.config import PathLike
from monai.engines import SupervisedEvaluator
from monai.transforms import SaveImaged
from torch.utils.data import DataLoader

from monai_uq.base.errors import InputError
from monai_uq.base.files import claiming, remove_partial_files
from monai_uq.base.processes import gather, rank, require_joined
from monai_uq.handlers.ledger import ERROR, CaseHandler, ledger_of
from monai_uq.handlers.progress import InferenceProgress, position
from monai_uq.io.receipts import RECEIPTS_FOLDER, cases_with_files
from monai_uq.io.writer import adopt, noting_writes, protecting, writing_case
from monai_uq.models.precision import MixedPrecisionInferer
from monai_uq.prediction.way_back import steps_of
from monai_uq.upstream.launch import find_launch
from monai_uq.workflow.case_store import CaseStore, files_of, named_paths, run_key
from monai_uq.workflow.loading import CaseShare, Failure, LoadedCase
from monai_uq.workflow.plan import RUN_RECORD, require_free_outputs
from monai_uq.workflow.record import RunRecord, network_checksum, read_record, resolved_settings

logger = logging.getLogger(__name__)

# If the network is blamed in the same words for this many cases, and none has succeeded, the rest are not tried.
_NETWORK_FAILURES = 3
_SHOWN = 5


class BatchEvaluator(SupervisedEvaluator):
    """A ``SupervisedEvaluator`` that outlasts bad cases, resumes, shares its cases among processes and records its run.

    Cases are taken one at a time. If any has failed, ``run`` ends with an :class:`InputError`, after the handlers
    have written their tables. The record is ``output_dir/run.json``.

    Args:
        val_data_loader: of a MONAI ``Dataset`` whose items have a name under "case".
        output_dir: that of the postprocessing and the handlers.
        resume: keep the cases that an equal run has finished. That needs ``monai.bundle run``, where every setting
            can be seen, and no metric, handler or saver but ours, since others would miss the cases that are kept.
        amp: mixed precision for the network, on a GPU.
        options: those of ``SupervisedEvaluator``.
    """

    def __init__(
        self,
        device: torch.device | str,
        val_data_loader: DataLoader,
        network: torch.nn.Module,
        output_dir: PathLike,
        resume: bool = True,
        amp: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(torch.device(device), val_data_loader, network, **options)
        self.output_dir = Path(str(output_dir))
        self._steps = steps_of(options.get("postprocessing"))
        # We cannot tell whether the files of MONAI's saver are still there.
        self.resume = resume and not any(isinstance(it, SaveImaged) for it in self._steps)
        self.mixed_precision = amp and self.state.device.type == "cuda"
        if self.mixed_precision:
            self.inferer = MixedPrecisionInferer(self.inferer, **self.amp_kwargs)
        self._launch, self._has_run = find_launch(), False
        # Last of the handlers, so that a run which one of them refuses leaves the folder's record alone.
        self.add_event_handler(Events.STARTED, self._start)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        require_joined("multi_gpu_inference.json")
        self._store = CaseStore(self.output_dir, None)
        self._share = CaseShare(self.data_loader, self._store, self.resume and self._handlers_can_skip_cases())
        self._failures: dict[str, Failure] = {}
        self._kept: list[str] = []
        self._outputs: dict[str, str] = {}
        self._shared_failure: Failure | None = None
        self._num_done = 0
        self.state.epoch, self.state.max_epochs, self.state.iteration = global_epoch - 1, max(global_epoch, 1), 0
        # A process without cases takes one idle step, since it must still meet the others at the end.
        self.state.epoch_length = max(len(self._share), 1)
        self._record: RunRecord | None = None
        inputs = [path for case in self._share.dataset.data for path in files_of(case)]
        inputs += named_paths(resolved_settings(self._launch)) if self._launch else ()
        with claiming(self.output_dir) if rank() == 0 else nullcontext(), protecting(inputs):
            self._check_outputs()
            try:
                Engine.run(self, self._cases(), self.state.max_epochs)
            except Exception as error:
                if self._record:
                    self._record.fail(error)
                raise
            self._conclude()

    def _check_outputs(self) -> None:
        if rank() == 0:
            remove_partial_files(self.output_dir / RECEIPTS_FOLDER)
            earlier = read_record(self.output_dir / RUN_RECORD).get("outputs", {})
            adopt({self.output_dir / name: sha256 for name, sha256 in earlier.items() if ".." not in Path(name).parts})
        # No process may look before the first has claimed the folder.
        gather(None)
        cases = [case["case"] for case in self._share.dataset.data]
        require_free_outputs(self.output_dir, cases, [*self._steps, *self._handlers()])

    def _start(self) -> None:
        ledger_of(self).clear()
        path = self.output_dir / RUN_RECORD
        earlier = read_record(path)
        facts = {
            "network_sha256": network_checksum(self.network),
            "mixed_precision": self.mixed_precision,
            "left_over": sorted({*earlier.get("outputs", ()), *earlier.get("left_over", ())}),
        }
        self._record = RunRecord(path, self._launch, self.state.device, **facts)
        # No process may write while another still checks the folder.
        gather(None)
        # Outside the runner, or after a first run, code may have changed what the config made.
        if self._launch and self._launch.config_files and not self._has_run:
            made = self._launch.workflow.parser.ref_resolver.resolved_content
            self._store.key = run_key(self._record, [id_ for id_ in made if made[id_] is self])
        self._has_run = True

    def _cases(self) -> Iterator[LoadedCase | None]:
        """A generator, so that nothing is loaded before the start, or after a failure that all would share."""
        loaded = iter(DataLoader(self._share, batch_size=None, num_workers=self._share.num_workers))
        for index in range(len(self._share)):
            yield self._share.look_up(index) if self._shared_failure else next(loaded)
        yield None

    def _iteration(self, engine: Any, case: Any) -> Any:
        if case is None:
            return None
        if case.entries is not None:
            ledger_of(self)[case.name] = case.entries
            self._kept.append(case.name)
            logger.info("%s  %s is kept from an earlier run.", position(self), case.name)
        elif self._shared_failure:
            self._fail(
                case, replace(self._shared_failure, message=f"Not tried, because: {self._shared_failure.message}")
            )
        elif failure := case.failure or self._predict(case):
            self._fail(case, failure)
            self._weigh(case.name, failure)
        case.batch = None
        return self.state.output

    def _fire_event(self, event_name: Any, *args: Any, **kwargs: Any) -> None:
        if event_name == Events.COMPLETED:
            with noting_writes() as written:
                super()._fire_event(event_name, *args, **kwargs)
            self._outputs = {os.path.relpath(path, self.output_dir): sha256 for path, sha256 in written.items()}
        elif event_name == Events.EPOCH_COMPLETED and self.state.key_metric_name and not all(gather(self._num_done)):
            # A MONAI metric that has seen no case raises, or leaves the other processes waiting for its values.
            logger.warning("The evaluator's metrics are not computed, since a process has finished no case.")
        # _predict fires this one, so that handlers see only real predictions, and their errors are the case's.
        elif event_name != Events.ITERATION_COMPLETED:
            super()._fire_event(event_name, *args, **kwargs)

    def _predict(self, case: LoadedCase) -> Failure | None:
        self.state.batch = case.batch
        try:
            with noting_writes() as written, writing_case(self.output_dir, case.name):
                super()._iteration(self, case.batch)
                super()._fire_event(Events.ITERATION_COMPLETED)
            self._store.finish(case.name, case.key, written, ledger_of(self).setdefault(case.name, {}))
        except Exception as error:
            self.state.batch = self.state.output = None
            return Failure.from_error(error)
        self._num_done += 1
        return None

    def _fail(self, case: LoadedCase, failure: Failure) -> None:
        ledger_of(self)[case.name] = {ERROR: failure.message}
        # Where only the writing has failed, the earlier results are as good as they were.
        if not failure.of_writing:
            self._store.set_aside(case.name)

    def _weigh(self, name: str, failure: Failure) -> None:
        """Tell of a failure, in full only once, and decide whether the remaining cases would share it."""
        alike = [other for other, earlier in self._failures.items() if earlier.message == failure.message]
        self._failures[name] = failure
        told = f"as {alike[0]} did." if alike else f"with: {failure.message}\n{failure.traceback}".rstrip()
        logger.error("%s  %s failed %s", position(self), name, told)
        never_worked = failure.of_network and not self._num_done and not self._kept
        if failure.of_disk or (never_worked and len(alike) + 1 == _NETWORK_FAILURES):
            self._shared_failure = failure

    def _conclude(self) -> None:
        errors = {name: record[ERROR] for name, record in ledger_of(self).items() if ERROR in record}
        # Gathering also holds the others until the first has written the tables.
        errors = dict(sorted(error for part in gather(errors) for error in part.items()))
        names, kept = {name for part in gather(list(ledger_of(self))) for name in part}, sum(gather(len(self._kept)))
        # torchrun ends every process as soon as one fails, so only the one that writes may.
        if rank() or not self._record:
            return
        earlier = (
            {*self._record.content["left_over"], *cases_with_files(self.output_dir)} - names - self._outputs.keys()
        )
        if left_over := sorted(name for name in earlier if (self.output_dir / name).exists()):
            shown = ", ".join(left_over[:_SHOWN] + ["..."] * (len(left_over) > _SHOWN))
            logger.warning("%s: also holds outputs of earlier runs, not of this one: %s", self.output_dir, shown)
        counts = {"all": len(names), "kept": kept, "failed": len(errors)}
        outcome = {"cases": counts, "errors": errors, "outputs": self._outputs, "left_over": left_over}
        self._record.end("failed" if errors else "finished", **outcome)
        if errors:
            summary = _summary(errors)
            raise InputError(f"{len(errors)} of {len(names)} case(s) failed:\n{summary}\nSee {self._record.path}.")

    def _handlers_can_skip_cases(self) -> bool:
        """Any other handler or metric would miss the cases that are kept."""
        return all(isinstance(handler, CaseHandler | InferenceProgress) for handler in self._handlers())

    def _handlers(self) -> list[Any]:
        """The objects that see each finished case; None for a plain function."""
        return [getattr(method, "__self__", None) for method, *_ in self._event_handlers[Events.ITERATION_COMPLETED]]


def _summary(errors: Mapping[str, str]) -> str:
    cases_of: dict[str, list[str]] = {}
    for name, message in errors.items():
        cases_of.setdefault(message, []).append(name)
    lines = [
        f"  {first}{f' and {len(others)} more' if others else ''}: {message}"
        for message, (first, *others) in cases_of.items()
    ]
    return "\n".join(lines[:_SHOWN] + ["  ..."] * (len(lines) > _SHOWN))
