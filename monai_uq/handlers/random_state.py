"""The generators that order, augment and drop out in a training run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from monai.transforms import Randomizable, Transform

from monai_uq.base.processes import rank


def get_random_state(trainer: SupervisedTrainer) -> dict[str, Any]:
    """In tensors and plain values, for a checkpoint."""
    device = trainer.state.device
    states: list[Any] = [generator.get_state() for generator in _generators(trainer)]
    return {
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "transforms": [(name, torch.from_numpy(keys.astype(np.int64)), *rest) for name, keys, *rest in states],
    }


def set_random_state(trainer: SupervisedTrainer, state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    if trainer.state.device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], trainer.state.device)
    for generator, (name, keys, *rest) in zip(_generators(trainer), state["transforms"], strict=False):
        generator.set_state((name, keys.numpy().astype(np.uint32), *rest))


def reseed(trainer: SupervisedTrainer) -> None:
    """Give this process, from this epoch on, draws that no other process or epoch has had."""
    seeds = np.random.default_rng([torch.initial_seed(), trainer.state.epoch, rank()])
    torch.manual_seed(int(seeds.integers(2**32)))
    for generator in _generators(trainer):
        generator.seed(int(seeds.integers(2**32)))


def _generators(trainer: SupervisedTrainer) -> Iterator[np.random.RandomState]:
    def within(part: Any) -> Iterator[np.random.RandomState]:
        if isinstance(part, Randomizable):
            yield part.R
        if isinstance(part, Transform | Randomizable):
            part = list(vars(part).values())
        for child in part if isinstance(part, list | tuple) else ():
            yield from within(child)

    return within(getattr(getattr(trainer.data_loader, "dataset", None), "transform", None))
