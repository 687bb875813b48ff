"""The evaluator of every bundle."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.config import PathLike
from monai.engines import SupervisedEvaluator
from monai.transforms import SaveImaged
from torch.utils.data import DataLoader

from monai_uq.engines.case_loading import CaseShare, Failure, LoadedCase
from monai_uq.engines.case_store import CaseStore, run_key
from monai_uq.engines.precision import MixedPrecisionInferer
from monai_uq.errors import InputError
from monai_uq.files import remove_partial_files, watching_writes
from monai_uq.handlers.ledger import ERROR, CaseHandler, ledger_of
from monai_uq.handlers.progress import InferenceProgress, position
from monai_uq.launch import find_launch
from monai_uq.processes import gather, rank, require_joined
from monai_uq.run_record import RunRecord, network_checksum
from monai_uq.transforms.inverse import steps_of

logger = logging.getLogger(__name__)

# If the network is blamed in the same words for this many cases, and none has succeeded, the rest are not tried.
_NETWORK_FAILURES = 3
_MESSAGES_SHOWN = 5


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
        self.resume = resume and _can_skip_cases(options)
        self.mixed_precision = amp and self.state.device.type == "cuda"
        if self.mixed_precision:
            self.inferer = MixedPrecisionInferer(self.inferer, **self.amp_kwargs)
        self._launch, self._has_run = find_launch(), False
        # Last of the handlers, so that a run which one of them refuses leaves the folder's record alone.
        self.add_event_handler(Events.STARTED, self._start)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        require_joined("multi_gpu_inference.json")
        self._store = CaseStore(self.output_dir, None)
        self._share = CaseShare(self.data_loader, self._store, self.resume)
        self._failures: dict[str, Failure] = {}
        self._kept: list[str] = []
        self._outputs: dict[str, str] = {}
        self._num_done, self._shared_failure = 0, ""
        self.state.epoch, self.state.max_epochs, self.state.iteration = global_epoch - 1, max(global_epoch, 1), 0
        # A process without cases takes one idle step, since it must still meet the others at the end.
        self.state.epoch_length = max(len(self._share), 1)
        Engine.run(self, self._cases(), self.state.max_epochs)
        self._conclude()

    def _start(self) -> None:
        ledger_of(self).clear()
        if rank() == 0:
            remove_partial_files(self.output_dir)
        facts = {"network_sha256": network_checksum(self.network), "mixed_precision": self.mixed_precision}
        self._record = RunRecord(self.output_dir / "run.json", self._launch, self.state.device, **facts)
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
            self._fail(case.name, f"Not tried, because: {self._shared_failure}")
        elif failure := case.failure or self._predict(case):
            self._fail(case.name, failure.message)
            self._weigh(case.name, failure)
        case.batch = None
        return self.state.output

    def _fire_event(self, event_name: Any, *args: Any, **kwargs: Any) -> None:
        if event_name == Events.COMPLETED:
            with watching_writes(self._note_output):
                super()._fire_event(event_name, *args, **kwargs)
        # _predict fires this one, so that handlers see only real predictions, and their errors are the case's.
        elif event_name != Events.ITERATION_COMPLETED:
            super()._fire_event(event_name, *args, **kwargs)

    def _note_output(self, path: Path, sha256: str) -> None:
        self._outputs[os.path.relpath(path, self.output_dir)] = sha256

    def _predict(self, case: LoadedCase) -> Failure | None:
        self.state.batch = case.batch
        try:
            with self._store.writing(case.name) as written:
                super()._iteration(self, case.batch)
                super()._fire_event(Events.ITERATION_COMPLETED)
            self._store.finish(case.name, case.key, written, ledger_of(self).setdefault(case.name, {}))
        except Exception as error:
            self.state.batch = self.state.output = None
            return Failure.from_error(error)
        self._num_done += 1
        return None

    def _fail(self, name: str, message: str) -> None:
        ledger_of(self)[name] = {ERROR: message}
        self._store.discard(name)

    def _weigh(self, name: str, failure: Failure) -> None:
        """Tell of a failure, in full only once, and decide whether the remaining cases would share it."""
        alike = [other for other, earlier in self._failures.items() if earlier.message == failure.message]
        self._failures[name] = failure
        told = f"as {alike[0]} did." if alike else f"with: {failure.message}\n{failure.traceback}".rstrip()
        logger.error("%s  %s failed %s", position(self), name, told)
        never_worked = failure.of_network and not self._num_done and not self._kept
        if failure.of_disk or (never_worked and len(alike) + 1 == _NETWORK_FAILURES):
            self._shared_failure = failure.message

    def _conclude(self) -> None:
        errors = {name: record[ERROR] for name, record in ledger_of(self).items() if ERROR in record}
        # Gathering also holds the others until the first has written the tables.
        errors = dict(sorted(error for part in gather(errors) for error in part.items()))
        total, kept = sum(gather(len(self._share))), sum(gather(len(self._kept)))
        counts = {"all": total, "kept": kept, "failed": len(errors)}
        self._record.end("failed" if errors else "finished", cases=counts, errors=errors, outputs=self._outputs)
        # torchrun ends every process as soon as one fails, so only the one that writes may.
        if errors and rank() == 0:
            raise InputError(f"{len(errors)} of {total} case(s) failed:\n{_summary(errors)}\nSee {self._record.path}.")


def _can_skip_cases(options: Mapping[str, Any]) -> bool:
    handlers: Sequence[Any] = options.get("val_handlers") or ()
    return (
        all(isinstance(handler, CaseHandler | InferenceProgress) for handler in handlers)
        and not options.get("key_val_metric")
        and not any(isinstance(step, SaveImaged) for step in steps_of(options.get("postprocessing")))
    )


def _summary(errors: Mapping[str, str]) -> str:
    cases_of: dict[str, list[str]] = {}
    for name, message in errors.items():
        cases_of.setdefault(message, []).append(name)
    lines = [
        f"  {first}{f' and {len(others)} more' if others else ''}: {message}"
        for message, (first, *others) in cases_of.items()
    ]
    return "\n".join(lines[:_MESSAGES_SHOWN] + ["  ..."] * (len(lines) > _MESSAGES_SHOWN))
