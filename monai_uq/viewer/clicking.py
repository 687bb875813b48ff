"""What a click does to a label: the model's probabilities around it, conditioned on all of the reader's clicks."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from monai_uq.base.grid import Grid
from monai_uq.base.regions import Box, box_around
from monai_uq.uncertainty.clicks import correct_outline, reach_of_click
from monai_uq.viewer.boxes import corner_of, holds, inside_of, overlap_of
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.history import Click, Step
from monai_uq.viewer.label import Flips, Label

# Where the model is undecided, its outline still has the voxel on one side.
_BARELY_INSIDE = 0.501


def flips_of_click(case: OpenCase, click: Click, earlier: Sequence[Click], steps: Sequence[Step]) -> Flips:
    """Return the change to a case's label that obeys a new click and the ``earlier`` ones.

    Clicks that follow each other on one structure are weighed together, from the label that the first of them met.
    So their result is that of :func:`correct_outline`, and a click can take back what the one before has overdone.

    Args:
        steps: all that have led to the present label.
    """
    structure, spacing = click.structure, case.grid.spacing
    own, box = _within_reach(click, [one for one in earlier if one.structure == structure], case.grid)
    present = start = case.label.cut_to(box)
    for step in takewhile(lambda step: step.clicked == structure, reversed(steps)):
        start = start.flipped(step.flips)
    start = start.cut_to(box)

    claimed = [one.voxel for one in own if one.is_inside]
    neighbours = start.neighbours_of(structure)
    blocked = inside_of((mask for mask in neighbours if not any(holds([mask], voxel) for voxel in claimed)), box)
    # What the reader has given to a neighbour is outside, even if that neighbour gives way elsewhere.
    given = [one.voxel for one in earlier if one.is_inside and holds(present.neighbours_of(structure), one.voxel)]
    said = dict.fromkeys(given, False) | {one.voxel: one.is_inside for one in own}
    clicks = [(tuple((voxel - corner_of(box)).tolist()), is_inside) for voxel, is_inside in said.items()]
    wanted = correct_outline(_probability(case, start, structure, box), clicks, spacing, blocked=blocked)
    return start.flipped(start.flips_to(structure, box, wanted)).flips_from(present)


def _within_reach(click: Click, earlier: Sequence[Click], grid: Grid) -> tuple[list[Click], Box]:
    """Return the clicks that bear on a new one, which comes last, and the box that they can change.

    Leaving out those at the other end of a long structure keeps a click quick.
    """
    reach, near = reach_of_click(grid.spacing), [click]
    while True:
        box = box_around([one.voxel for one in near], reach, grid.shape)
        reached = [one for one in (*earlier, click) if overlap_of(box, box_around([one.voxel], reach, grid.shape))]
        if len(reached) == len(near):
            return near, box
        near = reached


def _probability(case: OpenCase, label: Label, structure: int, box: Box) -> np.ndarray:
    """Return a structure's probability in a box, above a half just where the label has it. Without one, its mask."""
    inside = inside_of(label.masks_of(structure), box)
    if case.probabilities is not None and structure in case.probabilities:
        probability = case.probabilities.within(structure, box)
    elif "disagreement" in case.maps:
        probability = _by_second_opinion(case, structure, box)
    else:
        return inside
    # The label may differ from the threshold: by postprocessing, since the other classes are split, or in a dispute.
    is_undecided = inside != (probability > 0.5)
    np.copyto(probability, _BARELY_INSIDE, where=is_undecided & inside)
    np.copyto(probability, 1 - _BARELY_INSIDE, where=is_undecided & ~inside)
    # What the reader has changed is sure.
    np.copyto(probability, inside, where=inside != inside_of(case.model_label.masks_of(structure), box))
    return probability


def _by_second_opinion(case: OpenCase, structure: int, box: Box) -> np.ndarray:
    """Return a structure's probability in a box of an audited mask, which is doubtful wherever it is disputed."""
    inside, disagreement = inside_of(case.model_label.masks_of(structure), box), case.maps["disagreement"][box]
    is_anothers = inside_of((mask for mask in case.overlays.second_opinion if mask.value != structure), box)
    return np.where(inside, 1 - disagreement, disagreement * ~is_anothers).astype(np.float32).clip(0, 1)
