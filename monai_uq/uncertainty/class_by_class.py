"""The likeliest classes of several members' softmax, which arrives one class after another as files hold it."""

from collections.abc import Callable

import numpy as np
import torch

from monai_uq.uncertainty.moments import num_pairs
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses, TopClassResult

# So many voxels of every array stay in the processor's cache.
BLOCK_VOXELS = 1 << 15
_PLANES_AT_ONCE = 16


class ClassByClass:
    """The running statistics of M members at N voxels, which take 24 bytes a voxel and 7 more for each member.

    The background is not added: it is what each member's structures leave of 1.

    Attributes:
        sums: (M, N), of each member's classes so far.
    """

    def __init__(self, num_members: int, num_voxels: int, num_classes: int) -> None:
        self.num_classes, class_type = num_classes, TopClasses.empty(0, num_classes).classes.numpy().dtype
        self.sums, self._largest, self._labels = (
            np.full((num_members, num_voxels), 0, dtype) for dtype in (np.float32, np.uint16, class_type)
        )
        self._classes = np.full((NUM_KEPT, num_voxels), 0, class_type)
        self._means = np.full((NUM_KEPT, num_voxels), -1, np.float32)
        self._epistemic = np.full(num_voxels, 0, np.float32)

    def add(self, index: int, start: int, probabilities: np.ndarray) -> None:
        """Add the members' probabilities (M, n) of the class ``index``, at the n voxels from ``start``."""
        from monai_uq.uncertainty.class_by_class_loops import add_class

        members = self.sums, self._largest, self._labels
        add_class(index, probabilities, members, self._classes, self._means, self._epistemic, start)

    def result(self, as_volume: Callable[[np.ndarray], np.ndarray], source: str) -> TopClassResult:
        """Return the result, once every structure has been added. It can be taken only once.

        Args:
            as_volume: gives a view (X, Y, Z) of a value for each voxel (N,), with the axes of the result.
        """
        self._add_background()
        shape, num_members = as_volume(self._epistemic).shape, len(self._labels)
        top = TopClasses.empty(len(self._epistemic), self.num_classes)
        votes, maps = torch.empty(top.classes.shape, dtype=torch.float16), torch.empty(2, len(top.classes))
        for first in range(0, shape[0], _PLANES_AT_ONCE):
            planes = slice(first, first + _PLANES_AT_ONCE)
            voxels = slice(planes.start * shape[1] * shape[2], planes.stop * shape[1] * shape[2])
            classes, means, labels, epistemic = (
                # The first copy reads the memory in its own order, and is small enough to be turned in the cache.
                torch.from_numpy(np.stack([as_volume(row)[planes].copy(order="K").ravel() for row in rows]))
                for rows in (self._classes, self._means, self._labels, self._epistemic[None])
            )
            top.store(voxels, classes.T, means.T)
            votes[voxels] = sum((classes == label for label in labels), torch.zeros(())).T / num_members
            differing = sum((labels != label).sum(dim=0, dtype=torch.int32) for label in labels)
            maps[0, voxels], maps[1, voxels] = epistemic[0], differing / num_pairs(num_members, 1)
        by_name = {"epistemic": maps[0].view(1, *shape), "disagreement": maps[1].view(1, *shape)}
        return TopClassResult(top, votes, by_name, source)

    def _add_background(self) -> None:
        for start in range(0, len(self._epistemic), BLOCK_VOXELS):
            block = slice(start, start + BLOCK_VOXELS)
            sums = self.sums[:, block]
            # Probabilities that were stored in few bits may add up to a little more than 1.
            self._means[:, block] /= sums.clip(min=1).mean(axis=0)
            self.add(0, start, (1 - sums).clip(min=0))
        del self.sums, self._largest
