"""Training one network of a second opinion, in a time that is foretold and can be bounded."""

import logging
import math
import time
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from monai.utils import CommonKeys

from monai_uq.auditing.patches import Batch, Example, PatchBatches
from monai_uq.auditing.planning import Schedule
from monai_uq.handlers.schedule import LearningRateSchedule
from monai_uq.models.opinion.network import HalfSizeUNet
from monai_uq.models.opinion.plan import OpinionPlan

logger = logging.getLogger(__name__)

_LEARNING_RATE, _WEIGHT_DECAY = 0.008, 0.05
# The first steps are slower than the rest, and say nothing of the pace.
_UNTIMED_STEPS, _TIMED_STEPS = 3, 20
# From this share of the training on, a mask is drawn by this power of its Dice. Even the worst keeps some chance,
# since it may be a right mask of a rare kind of scan.
_TRUSTING_FROM, _TRUST_POWER, _LEAST_TRUST = 0.3, 8, 0.1
# What a mask's earlier patches still count with each new one.
_MEMORY = 0.95


class Pace:
    """Foretells when a training will end, and shortens its schedule so that it ends by the ``deadline``.

    Args:
        deadline: on the clock of ``time.monotonic``.
        num_networks: this one and those that are still to be trained after it.

    Attributes:
        share_taken: of the ``steps``, so far.
    """

    def __init__(self, steps: int, deadline: float, num_networks: int) -> None:
        self.steps, self.deadline, self.num_networks = steps, deadline, num_networks
        self._start, self.share_taken = time.monotonic(), 0.0

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._keep)

    def _keep(self, trainer: Engine) -> None:
        step, now = trainer.state.iteration, time.monotonic()
        self.share_taken = step / self.steps
        if step <= _UNTIMED_STEPS:
            self._start = now
            return
        seconds_a_step = max(now - self._start, 1e-6) / (step - _UNTIMED_STEPS)
        last = int(max(step, min(self.steps, step + (self.deadline - now) / seconds_a_step)))
        trainer.state.epoch_length = last
        if step == _UNTIMED_STEPS + _TIMED_STEPS:
            minutes = (last * self.num_networks - step) * seconds_a_step / 60
            logger.info("Training will end in about %d minute(s).", math.ceil(minutes))


class Trust:
    """Draws the masks more often that the network can explain, so that it does not learn the others' mistakes."""

    def __init__(self, num_examples: int) -> None:
        self._shared, self._marked = np.zeros((2, num_examples))
        self._progress = 0.0

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._note)

    def chances(self) -> np.ndarray:
        """Return the chance of each example, from its recent Dice with the network."""
        weights = np.ones(len(self._marked))
        if self._progress > _TRUSTING_FROM and self._shared.any():
            is_known = self._marked > 0
            dice = 2 * self._shared[is_known] / self._marked[is_known]
            weights[is_known] = (dice / (np.quantile(dice, 0.8) or 1)).clip(max=1) ** _TRUST_POWER
            weights = weights.clip(min=_LEAST_TRUST)
        return weights / weights.sum()

    def _note(self, trainer: Engine) -> None:
        state = trainer.state
        batch, output = cast(Batch, state.batch), cast(dict[str, torch.Tensor], state.output)
        self._progress = state.iteration / (state.epoch_length or 1)
        if self._progress < _TRUSTING_FROM / 2:
            return
        given = batch.classes.view(len(batch.blocks), -1).numpy()
        found = output[CommonKeys.PRED][0].detach().T.cpu().numpy().argmax(axis=1).reshape(given.shape)
        shared, marked = ((found == given) & (given > 0)).sum(axis=1), (found > 0).sum(axis=1) + (given > 0).sum(axis=1)
        for sums, counts in ((self._shared, shared), (self._marked, marked)):
            sums[np.unique(batch.owners)] *= _MEMORY
            sums += np.bincount(batch.owners, counts, len(sums))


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
        network = plan.network(num_structures)
    for index in range(1, num_structures + 1) if schedule.fits_atlas else ():
        if len(places := torch.cat([example.places_of(index) for example in examples])):
            network.atlas.fit(index, places)
    rng, trust = np.random.default_rng(seed), Trust(len(examples))
    sizes = (num_structures + 1, schedule.patch_size, schedule.batch_size)
    batches = PatchBatches(examples, plan, *sizes, trust.chances, rng)
    trainer = SupervisedTrainer(
        device,
        max_epochs=1,
        epoch_length=schedule.steps,
        train_data_loader=batches,
        prepare_batch=lambda batch, *_, **__: (
            batch.inputs.to(device),
            batch.classes.to(device),
            (batch.blocks.to(device),),
            {},
        ),
        network=network.to(device),
        optimizer=torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True),
        loss_function=DiceCELoss(include_background=False, to_onehot_y=True, softmax=True),
        train_handlers=[LearningRateSchedule(_LEARNING_RATE), pace, trust],
        decollate=False,
    )
    trainer.run()
    return network.eval()
