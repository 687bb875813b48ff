"""The progress of a training."""

import logging
import math
import time

import torch
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from monai.config import PathLike
from monai.engines import SupervisedTrainer

from monai_uq.base.errors import InputError
from monai_uq.base.processes import gather, rank

logger = logging.getLogger(__name__)


class TrainingProgress:
    """Show a bar on a terminal, log one line an epoch, and write TensorBoard curves.

    Attach it to the trainer after the ``ValidationHandler``. A loss that is not finite ends the run.

    Args:
        evaluator: the validator, whose metrics are reported.
        log_dir: folder of the TensorBoard events.
    """

    def __init__(self, evaluator: Engine, log_dir: PathLike) -> None:
        self.evaluator = evaluator
        self.log_dir = str(log_dir)
        self._losses: list[float] = []
        self._start = time.monotonic()

    def attach(self, trainer: Engine) -> None:
        ProgressBar(disable=True if rank() else None).attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._record_loss)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._report)

    def _record_loss(self, trainer: SupervisedTrainer) -> None:
        output = trainer.state.output
        loss = torch.as_tensor((output[0] if isinstance(output, list) else output)["loss"]).item()
        if not math.isfinite(loss):
            raise InputError(f"The loss became {loss} in epoch {trainer.state.epoch}. Lower --learning_rate.")
        self._losses.append(loss)

    def _report(self, trainer: SupervisedTrainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        epoch = trainer.state.epoch
        losses = [loss for part in gather(self._losses) for loss in part]
        self._losses.clear()
        if rank():
            return
        scalars = {"train_loss": sum(losses) / len(losses)}
        if self.evaluator.state.epoch == epoch:
            scalars |= self.evaluator.state.metrics
        with SummaryWriter(self.log_dir) as writer:
            for name, value in {**scalars, "learning_rate": trainer.optimizer.param_groups[0]["lr"]}.items():
                writer.add_scalar(name, value, epoch)
        figures = "  ".join(f"{name} {value:.4f}" for name, value in scalars.items())
        minutes = (time.monotonic() - self._start) / 60
        logger.info("Epoch %d/%d  %s  %.1f min", epoch, trainer.state.max_epochs, figures, minutes)
