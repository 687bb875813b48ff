"""The running statistics of one window of a softmax with many classes."""

import torch

from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.windows import Statistics
from monai_uq.uncertainty.activation import to_probabilities
from monai_uq.uncertainty.moments import num_pairs
from monai_uq.uncertainty.top_classes import find_largest

# More classes are blended than are kept, since windows may rank a voxel's classes differently.
NUM_BLENDED = 8
# On a CPU, so many values stay in the cache from the softmax to the sums.
_CPU_BLOCK = 1 << 17


class TopClassStatistics(SampleStatistics):
    """Statistics that hold only one sum of probabilities for every class. Voxels are rows, and classes columns."""

    def __init__(self, from_logits: bool) -> None:
        super().__init__("softmax", from_logits, entropy=False, reduction="summary", num_voxels=0)
        self.count = 0

    def update(self, output: torch.Tensor) -> None:
        rows = output.movedim(1, -1).flatten(0, -2)
        if not self.count:
            self._shape = (len(output), *output.shape[2:])
            self._sums = torch.zeros(rows.shape, device=rows.device)
            self._squares = torch.zeros(len(rows), device=rows.device)
            self._votes = torch.zeros(rows.shape, dtype=torch.uint8, device=rows.device)
        self.count += 1
        if self.count == 256:
            self._votes = self._votes.int()
        winners = torch.empty(len(rows), 1, dtype=torch.long, device=rows.device)
        for block in self._blocks():
            probabilities = self._probabilities(rows[block])
            self._sums[block] += probabilities
            self._squares[block] += probabilities.square().sum(dim=1)
            winners[block, 0] = _likeliest(probabilities)
        self._votes.scatter_add_(1, winners, self._votes.new_ones(winners.shape))

    def statistics(self, vote_variance: float = 1) -> Statistics:
        """Return the maps, in which "mean" and "votes" are those of the likeliest "classes", each (B, 8, *spatial)."""
        classes = torch.cat([find_largest(self._sums[block], NUM_BLENDED) for block in self._blocks()])
        squared_mean = torch.cat([self._sums[block].square().sum(dim=1) for block in self._blocks()]) / self.count**2
        votes = self._votes.gather(1, classes).float()
        # A vote for any other class is taken as the only one for it.
        pairs = (votes * (self.count - votes)).sum(dim=1) + (self.count - votes.sum(dim=1)) * (self.count - 1)
        columns = {
            "classes": classes.short(),
            "mean": self._sums.gather(1, classes) / self.count,
            "votes": votes / self.count,
            "epistemic": (self._squares / self.count - squared_mean).clamp(min=0),
            "disagreement": pairs / num_pairs(self.count, vote_variance),
        }
        return {name: values.view(*self._shape, -1).movedim(-1, 1) for name, values in columns.items()}

    def _blocks(self) -> list[slice]:
        count, num_classes = self._sums.shape
        step = max(_CPU_BLOCK // num_classes, 1) if self._sums.is_cpu else count
        return [slice(start, start + step) for start in range(0, count, step)]

    def _probabilities(self, rows: torch.Tensor) -> torch.Tensor:
        if self.from_logits and rows.dtype == torch.float32:
            # Only half precision overflows, and guarding against that would take as long as the softmax.
            return rows.softmax(dim=1)
        return to_probabilities(rows, "softmax", self.from_logits).float()


def _likeliest(probabilities: torch.Tensor) -> torch.Tensor:
    # On a CPU, NumPy is several times as fast.
    return torch.from_numpy(probabilities.numpy().argmax(axis=1)) if probabilities.is_cpu else probabilities.argmax(1)
