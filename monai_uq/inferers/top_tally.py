"""The running statistics of one window of a softmax with many classes."""

import weakref

import numpy as np
import torch

from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.windows import Statistics
from monai_uq.uncertainty.activation import to_probabilities
from monai_uq.uncertainty.moments import num_pairs

# More classes are blended than are kept, since windows may rank a voxel's classes differently.
NUM_BLENDED = 8
# On a CPU, so many voxels for each thread are converted at once, which bounds the copy.
_CPU_BLOCK = 1 << 13


class TopClassStatistics(SampleStatistics):
    """Statistics that hold only one sum of probabilities for every class. Voxels are rows, and classes columns.

    Args:
        spare: a list that the windows of one image share. A finished window leaves its memory there for the next,
            since fresh memory can take the system longer than the samples take us.
    """

    def __init__(self, from_logits: bool, spare: list[list[torch.Tensor]] | None = None) -> None:
        super().__init__("softmax", from_logits, entropy=False, reduction="summary", num_voxels=0)
        self.count, self._spare = 0, [] if spare is None else spare

    def update(self, output: torch.Tensor) -> None:
        rows = output.movedim(1, -1).flatten(0, -2)
        if not self.count:
            self._shape = (len(output), *output.shape[2:])
            self._sums, self._votes, self._squares = self._zeros_for(rows)
        assert rows.shape == self._sums.shape, "A compiled loop does not check its indices."
        self.count += 1
        if self.count == 256:
            self._votes = self._votes.int()
        if rows.is_cpu:
            self._add_on_cpu(rows)
            return
        probabilities = to_probabilities(rows, "softmax", self.from_logits).float()
        self._sums += probabilities
        self._squares += probabilities.square().sum(dim=1)
        self._votes.scatter_add_(1, probabilities.argmax(dim=1, keepdim=True), self._votes.new_ones(len(rows), 1))

    def statistics(self, vote_variance: float = 1) -> Statistics:
        """Return the maps, in which "mean" and "votes" are those of the likeliest "classes", each (B, 8, *spatial)."""
        classes, sums, votes, squared_lengths = self._likeliest()
        # A vote for any other class is taken as the only one for it.
        pairs = self.count * (self.count - 1) - (votes - 1).mul_(votes).sum(dim=1)
        columns = {
            "classes": classes,
            "mean": sums.div_(self.count),
            "votes": votes.div_(self.count),
            "epistemic": (self._squares / self.count - squared_lengths / self.count**2).clamp_(min=0),
            "disagreement": pairs / num_pairs(self.count, vote_variance),
        }
        return {name: values.view(*self._shape, -1).movedim(-1, 1) for name, values in columns.items()}

    def _zeros_for(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Return empty sums (n, K), votes (n, K) and squares (n,)."""
        memory = self._spare.pop() if self._spare else []
        if not memory or (memory[0].shape, memory[0].device) != (rows.shape, rows.device):
            forms = (rows.shape, torch.float32), (rows.shape, torch.uint8), (rows.shape[:1], torch.float32)
            memory = [rows.new_empty(shape, dtype=dtype) for shape, dtype in forms]
        weakref.finalize(self, self._spare.append, memory)
        return [part.zero_() for part in memory]

    def _add_on_cpu(self, rows: torch.Tensor) -> None:
        from monai_uq.inferers.top_tally_loops import add_softmax
        from monai_uq.uncertainty.compiled import on_all_threads

        totals = [total.numpy() for total in (self._sums, self._squares, self._votes)]
        step = _CPU_BLOCK * torch.get_num_threads()
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            if block.stride(1) > 1:
                # Classes that lie far apart evict each other from the cache, so they are brought together first.
                block = block.T.contiguous().T
            logits = block.contiguous().float()
            if not self.from_logits:
                logits = logits.log()
            elif rows.dtype == torch.float16:
                # A logit that overflowed counts as huge.
                logits.nan_to_num_(nan=torch.nan)
            on_all_threads(add_softmax, [logits.numpy(), *(total[start : start + step] for total in totals)])

    def _likeliest(self) -> list[torch.Tensor]:
        """Return the likeliest classes (n, 8), their sums and their votes, and the squared length (n,) of all sums."""
        if not self._sums.is_cpu:
            sums, classes = self._sums.topk(NUM_BLENDED)
            return [classes.short(), sums, self._votes.gather(1, classes).float(), self._sums.square().sum(dim=1)]
        from monai_uq.inferers.top_tally_loops import take_likeliest
        from monai_uq.uncertainty.compiled import on_all_threads

        found: list[np.ndarray] = [
            np.empty((len(self._sums), NUM_BLENDED), dtype) for dtype in (np.int16, np.float32, np.float32)
        ]
        found.append(np.empty(len(self._sums), np.float32))
        on_all_threads(take_likeliest, [self._sums.numpy(), self._votes.numpy(), *found])
        return list(map(torch.from_numpy, found))
