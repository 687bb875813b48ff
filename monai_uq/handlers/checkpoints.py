"""Keeping the best weights of a training run, and resuming it."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from ignite.engine import Engine, Events
from monai.config import PathLike
from monai.engines import SupervisedTrainer

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum, claiming
from monai_uq.base.processes import gather, num_processes, rank, require_joined
from monai_uq.handlers.random_state import get_random_state, reseed, set_random_state
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import new_file, require_free
from monai_uq.runs.record import read_record
from monai_uq.training.members import lists_exactly
from monai_uq.training.weights import (
    ModelSpec,
    describe_weights,
    load_weights,
    read_checkpoint,
    read_spec,
    save_weights,
    write_checkpoint,
)
from monai_uq.upstream.launch import find_launch
from monai_uq.workflow.record import RunRecord

logger = logging.getLogger(__name__)


class TrainingCheckpoints:
    """Write ``model.pt``, the weights of the best validation, and ``last.pt``, the state after the latest epoch.

    The run is recorded in ``training_run.json``, and its cases in ``split.csv``. Of several processes, the first
    writes. Attach it to the trainer after the ``ValidationHandler``. Weights in ``output_dir`` are never lost.

    Args:
        output_dir: folder of the files.
        spec: stored with the weights.
        evaluator: the validator, whose key metric picks the best epoch.
        resume: continue from ``last.pt``.
        patience: stop after this many epochs without a better validation. None trains to the end.
    """

    def __init__(
        self,
        output_dir: PathLike,
        spec: ModelSpec,
        evaluator: Engine,
        resume: bool = False,
        patience: int | None = None,
    ) -> None:
        self.best_path = Path(str(output_dir)) / "model.pt"
        self.last_path = self.best_path.with_name("last.pt")
        self.spec = spec
        self.evaluator = evaluator
        self.resume = resume
        self.patience = patience
        self._launch, self._claim = find_launch(), ExitStack()
        self._record: RunRecord | None = None

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, self._start)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)
        trainer.add_event_handler(Events.COMPLETED, self._conclude)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._fail)

    def _start(self, trainer: SupervisedTrainer) -> None:
        require_joined("multi_gpu_train.json")
        path, earlier = self.best_path.with_name("training_run.json"), list[object]()
        if rank() == 0:
            self._claim.enter_context(claiming(path.parent))
        if self.resume:
            self._resume(trainer)
            record = read_record(path)
            if record:
                earlier = [*record.pop("earlier", ()), record]
        else:
            self._protect_existing()
        split_path = path.with_name("split.csv")
        rows = [{"case": case.name, "section": name} for name, cases in self.spec.given_cases.items() for case in cases]
        lists_split = bool(rows) and not (self.resume and split_path.exists())
        if rank() == 0:
            require_free([path, self.best_path, self.last_path, *([split_path] if lists_split else [])])
            if lists_split:
                write_csv(rows, split_path)
        self._record = RunRecord(path, self._launch, trainer.state.device, epoch=trainer.state.epoch, earlier=earlier)
        self._record.update()

    def _protect_existing(self) -> None:
        resuming = ", or continue that run with --resume true" if self.last_path.exists() else ""
        for path in (self.best_path, self.last_path):
            if path.exists():
                raise InputError(
                    f"{path}: exists, and training never overwrites weights. Choose another --output_dir{resuming}."
                )

    def _resume(self, trainer: SupervisedTrainer) -> None:
        if not self.last_path.exists():
            fix = "Start afresh in another --output_dir" if self.best_path.exists() else "Leave out --resume"
            raise InputError(f"{self.last_path}: no such file, so there is no run to resume. {fix}.")
        changed = _differences(read_spec(self.last_path), self.spec)
        if changed:
            raise InputError(
                f"{self.last_path}: that run had other {' and '.join(changed)}. Repeat its data and settings, "
                "or start afresh in another --output_dir."
            )
        state = read_checkpoint(self.last_path)
        load_weights(trainer.network, self.last_path)
        if rank() == 0:
            # That run may have ended between its two files.
            self._save_if_best(trainer, state["epoch"], state["validation"])
        if state["epoch"] >= trainer.state.max_epochs:
            raise InputError(f"{self.last_path}: has trained {state['epoch']} epochs already. Raise --max_epochs.")
        trainer.optimizer.load_state_dict(state["optimizer"])
        trainer.state.epoch = state["epoch"]
        trainer.state.iteration = state["epoch"] * trainer.state.epoch_length
        vars(self.evaluator.state).update(state["validation"])
        if len(state.get("random", ())) == num_processes():
            set_random_state(trainer, state["random"][rank()])
        else:
            reseed(trainer)
        if rank():
            return
        backup = self.best_path.with_name(f"model_until_epoch_{state['epoch']}.pt")
        if self.best_path.exists() and not backup.exists():
            with new_file(backup) as partial:
                shutil.copyfile(self.best_path, partial)
        logger.info("Resuming after epoch %d.", state["epoch"])

    def _save(self, trainer: SupervisedTrainer) -> None:
        epoch = trainer.state.epoch
        validation = {key: vars(self.evaluator.state)[key] for key in ("best_metric", "best_metric_epoch")}
        # All processes must stop in the same epoch, even if their validations differ by a rounding.
        validation, random = gather(validation)[0], gather(get_random_state(trainer))
        never_validated = validation["best_metric_epoch"] == -1
        if rank() == 0:
            state = {
                "model": describe_weights(trainer.network, self.spec),
                "optimizer": trainer.optimizer.state_dict(),
                "epoch": epoch,
                "validation": validation,
                "random": random,
            }
            # First, so that a run which has left any weights can be resumed.
            write_checkpoint(state, self.last_path)
            self._save_if_best(trainer, epoch, validation)
            outputs = {path.name: checksum(path) for path in (self.best_path, self.last_path) if path.exists()}
            if self._record:
                self._record.update(epoch=epoch, outputs=outputs, **validation)
        if self.patience and not never_validated and epoch - validation["best_metric_epoch"] >= self.patience:
            logger.info("Stopping early: no better validation in %d epochs.", self.patience)
            trainer.terminate()

    def _save_if_best(self, trainer: SupervisedTrainer, epoch: int, validation: Mapping[str, float]) -> None:
        """Save the weights if this epoch had the best validation, or if there has been none yet."""
        if validation["best_metric_epoch"] in (-1, epoch):
            save_weights(trainer.network, self.spec, self.best_path)

    def _conclude(self) -> None:
        with self._claim:
            if self._record:
                self._record.end("finished")
        self._record = None
        # No process may go on to load the weights before the first has written them.
        gather(None)
        if rank() == 0:
            logger.info("The weights are in %s. Pass that as --checkpoint to inference.", self.best_path)

    def _fail(self, trainer: Engine, error: BaseException) -> None:
        with self._claim:
            if self._record and isinstance(error, Exception):
                self._record.fail(error)
        self._record = None
        # Ignite takes an error for handled unless it is raised again.
        raise error


def _differences(before: ModelSpec, now: ModelSpec) -> list[str]:
    """Return the fields in which a resumed run departs from the stored one. A setting that was not stored does not."""
    changed = [name for name in ("bundle", "channels", "labels") if getattr(before, name) != getattr(now, name)]
    if any(now.settings.get(name) != value for name, value in before.settings.items()):
        changed.append("settings")
    return changed if lists_exactly(before.split, now.given_cases) else [*changed, "split"]
