"""The generators that order, augment and drop out in a training run."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
import torch
from monai.engines import SupervisedTrainer
from monai.transforms import Randomizable, Transform

from monai_uq.base.processes import rank


class RandomState(TypedDict):
    """The generators' states as tensors and plain values, which a checkpoint can hold.

    Attributes:
        transforms: for each random transform, NumPy's own tuple, with its keys as a tensor.
    """

    cpu: torch.Tensor
    cuda: torch.Tensor | None
    transforms: list[tuple[str, torch.Tensor, int, int, float]]


def get_random_state(trainer: SupervisedTrainer) -> RandomState:
    """Return the state of torch's generators and of the training transforms."""
    device, transforms = trainer.state.device, []
    for generator in _generators(trainer):
        state = generator.get_state(legacy=False)
        keys = torch.from_numpy(state["state"]["key"].astype(np.int64))
        transforms.append((state["bit_generator"], keys, state["state"]["pos"], state["has_gauss"], state["gauss"]))
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"cpu": torch.get_rng_state(), "cuda": cuda, "transforms": transforms}


def set_random_state(trainer: SupervisedTrainer, state: RandomState) -> None:
    torch.set_rng_state(state["cpu"])
    if trainer.state.device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], trainer.state.device)
    for generator, stored in zip(_generators(trainer), state["transforms"], strict=False):
        generator.set_state((stored[0], stored[1].numpy().astype(np.uint32), *stored[2:]))


def reseed(trainer: SupervisedTrainer) -> None:
    """Give this process, from this epoch on, draws that no other process or epoch has had."""
    seeds = np.random.default_rng([torch.initial_seed(), trainer.state.epoch, rank()])
    torch.manual_seed(int(seeds.integers(2**32)))
    for generator in _generators(trainer):
        generator.seed(int(seeds.integers(2**32)))


def _generators(trainer: SupervisedTrainer) -> Iterator[np.random.RandomState]:
    def within(part: object) -> Iterator[np.random.RandomState]:
        if isinstance(part, Randomizable):
            yield part.R
        if isinstance(part, Transform | Randomizable):
            part = list(vars(part).values())
        for child in part if isinstance(part, list | tuple) else ():
            yield from within(child)

    return within(getattr(getattr(trainer.data_loader, "dataset", None), "transform", None))
