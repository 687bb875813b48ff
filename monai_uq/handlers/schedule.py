"""The learning rate over a training run."""

import math

from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer


class LearningRateSchedule:
    """Set the learning rate from the trainer's position alone, so that a resumed run needs no scheduler state.

    Args:
        learning_rate: the highest rate.
        decay: None for a warm-up over the first 3% of the steps and a cosine to zero; or a factor for each epoch.
    """

    def __init__(self, learning_rate: float, decay: float | None = None) -> None:
        self.learning_rate = learning_rate
        self.decay = decay

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_STARTED, self._set_rate)

    def _set_rate(self, trainer: SupervisedTrainer) -> None:
        state = trainer.state
        if self.decay is None:
            steps = state.max_epochs * state.epoch_length
            warm_up = min(1, state.iteration / (0.03 * steps))
            factor = warm_up * (1 + math.cos(math.pi * (state.iteration - 1) / steps)) / 2
        else:
            factor = self.decay ** (state.epoch - 1)
        for group in trainer.optimizer.param_groups:
            group["lr"] = self.learning_rate * factor
