"""Training in several processes."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from torch.utils.data import BatchSampler, DataLoader, Sampler

from monai_uq.base.processes import gather, num_processes, rank
from monai_uq.handlers.random_state import reseed
from monai_uq.upstream.untyped import Made


class ParallelTraining:
    """Deal each epoch's batches out among the processes, and average their gradients at every step.

    It keeps the trainer's own sampler, and takes networks that ``DistributedDataParallel`` does not: those called
    by another method than ``forward``. Attach it after :func:`join_processes`. With one process it does nothing.
    """

    def attach(self, trainer: SupervisedTrainer) -> None:
        if num_processes() == 1:
            return
        loader: Made = trainer.data_loader
        self._batches = _DealtBatches(loader.batch_sampler)
        options = {
            name: getattr(loader, name) for name in ("num_workers", "collate_fn", "pin_memory", "worker_init_fn")
        }
        trainer.data_loader = DataLoader(loader.dataset, batch_sampler=self._batches, **options)
        trainer.state.epoch_length = len(self._batches)
        trainer.add_event_handler(Events.STARTED, self._start)
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._average_gradients)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=len(self._batches)), self._share_buffers)

    def _start(self, trainer: SupervisedTrainer) -> None:
        _copy_from_first([*trainer.network.parameters(), *trainer.network.buffers()])
        if trainer.state.epoch == 0:
            reseed(trainer)

    def _average_gradients(self, trainer: SupervisedTrainer) -> None:
        num_dealt = self._batches.num_dealt((trainer.state.iteration - 1) % len(self._batches))
        weights = [weight for weight in trainer.network.parameters() if weight.requires_grad]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        # A weight that no process has used keeps no gradient, so that it does not decay either.
        used = gradients[0].new_tensor([weight.grad is not None for weight in weights])
        total = torch.cat([used, *(gradient.flatten() for gradient in gradients)]) / num_dealt
        if rank() >= num_dealt:
            total.zero_()
        dist.all_reduce(total)
        used, *means = total.split([len(weights), *(weight.numel() for weight in weights)])
        for weight, gradient, mean, is_used in zip(weights, gradients, means, used.tolist(), strict=True):
            weight.grad = gradient.copy_(mean.view(weight.shape)) if is_used else None

    def _share_buffers(self, trainer: SupervisedTrainer) -> None:
        """Copy batch norm's statistics from the first process, before a validation."""
        _copy_from_first(list(trainer.network.buffers()))


class _DealtBatches(Sampler[list[int]]):
    """This process's share of the batches that the first one draws."""

    def __init__(self, batch_sampler: BatchSampler) -> None:
        self.batch_sampler = batch_sampler

    def __len__(self) -> int:
        return math.ceil(len(self.batch_sampler) / num_processes())

    def __iter__(self) -> Iterator[list[int]]:
        batches = gather(list(self.batch_sampler))[0]
        # A process left without a batch in the last step repeats one, whose gradient is not counted.
        for step in range(len(self)):
            yield batches[(step * num_processes() + rank()) % len(batches)]

    def num_dealt(self, step: int) -> int:
        return min(num_processes(), len(self.batch_sampler) - step * num_processes())


@torch.no_grad()
def _copy_from_first(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        received = tensor.contiguous()
        dist.broadcast(received, 0)
        tensor.copy_(received)
