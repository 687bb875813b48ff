"""Training one network of a second opinion, in a time that is foretold and can be bounded."""

import logging
import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss

from monai_uq.auditing.patches import Example, PatchBatches
from monai_uq.auditing.planning import Schedule
from monai_uq.handlers.schedule import LearningRateSchedule
from monai_uq.models.opinion.network import HalfSizeUNet
from monai_uq.models.opinion.plan import OpinionPlan

logger = logging.getLogger(__name__)

_LEARNING_RATE, _WEIGHT_DECAY = 0.008, 0.05
# The first steps are slower than the rest, and say nothing of the pace.
_UNTIMED_STEPS, _TIMED_STEPS = 3, 20


class Pace:
    """Foretells when a training will end, and shortens its schedule so that it ends by the ``deadline``.

    Args:
        deadline: on the clock of ``time.monotonic``.
        num_networks: this one and those that are still to be trained after it.
    """

    def __init__(self, steps: int, deadline: float, num_networks: int) -> None:
        self.steps, self.deadline, self.num_networks = steps, deadline, num_networks
        self._start = time.monotonic()

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep)

    def _keep(self, trainer: Engine) -> None:
        step, now = trainer.state.iteration, time.monotonic()
        if step <= _UNTIMED_STEPS:
            self._start = now
            return
        seconds_a_step = max(now - self._start, 1e-6) / (step - _UNTIMED_STEPS)
        last = int(max(step, min(self.steps, step + (self.deadline - now) / seconds_a_step)))
        trainer.state.epoch_length = last
        if step == _UNTIMED_STEPS + _TIMED_STEPS:
            minutes = (last * self.num_networks - step) * seconds_a_step / 60
            logger.info("Training will end in about %d minute(s).", math.ceil(minutes))


def train_network(
    examples: Sequence[Example],
    plan: OpinionPlan,
    schedule: Schedule,
    num_structures: int,
    pace: Pace,
    device: torch.device,
    seed: int,
) -> HalfSizeUNet:
    """Return a network that has learnt the examples' classes. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = plan.network(num_structures).to(device)
    rng = np.random.default_rng(seed)
    batches = PatchBatches(examples, plan, num_structures + 1, schedule.patch_size, schedule.batch_size, rng)
    trainer = SupervisedTrainer(
        device,
        max_epochs=1,
        epoch_length=schedule.steps,
        train_data_loader=batches,
        prepare_batch=lambda batch, *_, **__: (batch[0].to(device), batch[2].to(device), (batch[1].to(device),), {}),
        network=network,
        optimizer=torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True),
        loss_function=DiceCELoss(include_background=False, to_onehot_y=True, softmax=True),
        train_handlers=[LearningRateSchedule(_LEARNING_RATE), pace],
        decollate=False,
    )
    trainer.run()
    return network.eval()
