"""The saved softmax of a large scan with many classes. Its members are read side by side, one class after another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.orientations import apply_orientation, io_orientation

from monai_uq.base.errors import InputError
from monai_uq.io.class_files import ClassFile
from monai_uq.io.images import as_matrix, blank_image, same_grid, source_of, turn_like
from monai_uq.io.limits import check_memory_for_members
from monai_uq.io.pictures import is_picture
from monai_uq.io.placing import is_measured, place_on
from monai_uq.models.saved_forms import (
    ROUNDING,
    ArchivePlace,
    Structures,
    is_one_where_filled,
    is_whole,
    refuse_channels_first,
    require_channels_of,
    require_probabilities,
)
from monai_uq.prediction.sampled import ONE_SAMPLE
from monai_uq.uncertainty.class_by_class import BLOCK_VOXELS, ClassByClass
from monai_uq.uncertainty.top_classes import TopClassResult, keeps_top_classes

# In nibabel's form: for each axis of an array, the axis that it becomes, and -1 if it is flipped.
_UNTURNED = np.array([[0, 1], [1, 1], [2, 1]])


def classes_of_large_softmax(path: Path, num_names: int) -> int:
    """Return the number of classes of a file that holds a softmax too large for every class, and 0 for any other.

    Most such files show it by their first class, and are not read further. Their case checks the rest.

    Args:
        num_names: of the structures that the user or a ``dataset.json`` has named, if any.
    """
    if is_picture(path):
        return 0
    with closing(ClassFile(path)) as file:
        if len(file.shape) != 3 or not keeps_top_classes(math.prod(file.shape), file.num_classes):
            return 0
        total = file.read_volume()[0]
        if num_names == file.num_classes or (path.suffix != ".npz" and is_whole(torch.from_numpy(total))):
            return 0
        corners = total[np.ix_(*[[0, -1]] * 3)]
        if num_names + 1 == file.num_classes or np.mean(corners > 0.5) > 0.5:
            return file.num_classes
        for _ in range(1, file.num_classes):
            total += file.read_volume()[0]
        return file.num_classes if is_one_where_filled(torch.from_numpy(total)) else 0


def is_read_by_class(paths: Sequence[Path], image: MetaTensor, structures: Structures) -> bool:
    """Return whether a case's probabilities keep only their likeliest classes."""
    is_large = structures.are_exclusive and keeps_top_classes(image[0].numel(), len(structures.names) + 1)
    return is_large and all(len(ClassFile(path).shape) == 3 for path in paths)


def pool_top_classes(paths: Sequence[Path], image: MetaTensor, structures: Structures) -> TopClassResult:
    """Return the likeliest classes of the members' mean on the image's grid. Each file is read once."""
    shape, num_classes = image.shape[1:], len(structures.names) + 1
    check_memory_for_members(source_of(image), shape.numel(), len(paths))
    with ExitStack() as stack:
        members = [_Member(stack.enter_context(closing(ClassFile(path))), image, structures) for path in paths]
        # The statistics lie in the first member's order, so that members which share it need no turning.
        turn = _UNTURNED if members[0].turn is None else members[0].turn
        tally = ClassByClass(len(members), shape.numel(), num_classes)
        for index in range(1, num_classes):
            start = 0
            for blocks in zip(*(member.next_class(turn) for member in members), strict=True):
                probabilities = np.stack(blocks)
                tally.add(index, start, probabilities.clip(0, 1, out=probabilities))
                start += len(blocks[0])
        for member, largest_sum in zip(members, tally.sums.max(axis=1), strict=True):
            member.check_whole(largest_sum)
    turned_shape = [shape[int(axis)] for axis in turn[:, 0]]
    return tally.result(
        lambda values: apply_orientation(values.reshape(turned_shape, order="F"), turn),
        "saved" if paths[1:] else ONE_SAMPLE,
    )


class _Member:
    """One member's file, from which the background has been read.

    Attributes:
        turn: takes its axes to the image's, if it has the image's very voxels. Otherwise it is None.
    """

    def __init__(self, file: ClassFile, image: MetaTensor, structures: Structures) -> None:
        self.file, self.image = file, image
        refuse_channels_first(file.path, (file.num_classes, *file.shape), image)
        require_channels_of(file.path, file.num_classes, structures)
        background = self._checked(file.read_volume())
        if file.path.suffix == ".npz":
            place = ArchivePlace.of(file.path, image, 1 - torch.from_numpy(background))
            self._located, meta = place.locate, place.meta | {"affine": place.affine}
        else:
            meta = blank_image(file.path).meta
            self._located = partial(MetaTensor, meta=meta)
        blank = MetaTensor(torch.zeros((), dtype=torch.uint8).expand(background.shape), meta=meta)
        has_its_voxels = is_measured(image) and is_measured(blank) and same_grid(turn_like(blank, image.affine), image)
        to_image = np.linalg.solve(as_matrix(image.affine), as_matrix(blank.affine))
        self.turn = io_orientation(to_image) if has_its_voxels else None
        # Of a member on another grid: the largest probability of any structure so far.
        self._marked = np.zeros_like(background) if self.turn is None else None

    def next_class(self, turn: np.ndarray) -> Iterator[np.ndarray]:
        """Yield its next class in flat blocks, in the order of a file whose axes ``turn`` takes to the image's."""
        size = self.image.shape[1:].numel()
        if self.turn is not None and np.array_equal(self.turn, turn):
            for start in range(0, size, BLOCK_VOXELS):
                yield self._checked(self.file.read(min(BLOCK_VOXELS, size - start)))
            return
        volume = self._checked(self.file.read_volume())
        if self._marked is None:
            placed = apply_orientation(volume[0], self.turn)
        else:
            np.maximum(self._marked, volume, out=self._marked)
            placed = place_on(self._located(torch.from_numpy(volume)), self.image, order=1, is_in_part=True)[0]
        flat = apply_orientation(placed, _inverse(turn))
        yield from np.split(flat.ravel(order="F"), range(BLOCK_VOXELS, size, BLOCK_VOXELS))

    def check_whole(self, largest_sum: float) -> None:
        """Make the checks that need every class, given the largest sum of the structures at any voxel."""
        self.file.verify()
        # A hundred classes in 8 bits can each be rounded upwards.
        if largest_sum > 1 + 2 * ROUNDING:
            raise InputError(
                f"{self.file.path}: its channels after the first add up to {largest_sum:.3g} at a voxel, so they are "
                "no softmax. If each is a structure of its own, and none the background, name them all with --labels."
            )
        if self._marked is not None:
            place_on(self._located(torch.from_numpy(self._marked)), self.image, order=1)

    def _checked(self, values: np.ndarray) -> np.ndarray:
        require_probabilities(self.file.path, float(values.min()), float(values.max()))
        return values


def _inverse(turn: np.ndarray) -> np.ndarray:
    """Return the turn that undoes this one."""
    axes = turn[:, 0].argsort()
    return np.column_stack([axes, turn[axes, 1]])
