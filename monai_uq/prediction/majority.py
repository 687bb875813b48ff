"""The label that most of several hard masks give each voxel, with no bias from ties.

Two members tie wherever they differ. Giving all those voxels to one side would make their intersection or their union.
So each stretch of tied voxels is shared equally among its tied labels, and each takes the part that is nearest to it.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial import KDTree

from monai_uq.prediction.voxel_sets import find_among, neighbours_of, number_pieces

# For each label value, the flat indices of the voxels that any member has marked, and how many members have.
Votes = Mapping[int, tuple[np.ndarray, np.ndarray]]

# In a stretch that is one voxel thick, the very nearest neighbour on each side is equally near to all.
_NUM_NEAREST = 4


def background_votes(votes: Votes, num_members: int, shape: Sequence[int]) -> np.ndarray:
    """Return, for each voxel in flat order, the number of members that give it none of these exclusive labels."""
    remaining = np.full(math.prod(shape), num_members, dtype=np.int16)
    for voxels, counts in votes.values():
        remaining[voxels] -= counts.astype(np.int16)
    return remaining


def exclusive_majority(
    votes: Votes, num_members: int, shape: Sequence[int], spacing: np.ndarray
) -> dict[int, np.ndarray]:
    """Return the flat indices of the voxels that each label wins, where each member gives a voxel one label."""
    of_background = background_votes(votes, num_members, shape)
    most = of_background.copy()
    for voxels, counts in votes.values():
        most[voxels] = np.maximum(most[voxels], counts)
    leading = {value: voxels[counts == most[voxels]] for value, (voxels, counts) in votes.items()}
    num_leaders = (of_background == most).view(np.uint8)
    for voxels in leading.values():
        num_leaders[voxels] += 1
    tied = np.flatnonzero(num_leaders > 1)
    places = {value: np.searchsorted(tied, voxels[num_leaders[voxels] > 1]) for value, voxels in leading.items()}
    # Voxels are of one contest if the same labels tie in them.
    contests = num_leaders[tied].astype(np.int64)
    for claimed in places.values():
        contests[claimed] = contests.max(initial=0) + 1 + np.unique(contests[claimed], return_inverse=True)[1]
    # The labels take their shares in turn, and the background gets what is left.
    num_waiting, won = num_leaders[tied], {}
    for value, voxels in leading.items():
        claimed, outright = places[value][num_waiting[places[value]] > 0], voxels[num_leaders[voxels] == 1]
        is_taken = _share_of_ties(tied[claimed], outright, contests[claimed], num_waiting[claimed], shape, spacing)
        num_waiting[claimed] = np.where(is_taken, 0, num_waiting[claimed] - 1)
        won[value] = _joined(outright, tied[claimed[is_taken]])
    return won


def mask_majority(
    voxels: np.ndarray, counts: np.ndarray, num_members: int, shape: Sequence[int], spacing: np.ndarray
) -> np.ndarray:
    """Return those of the ``voxels`` that a structure wins against its own absence, given the members' ``counts``."""
    outright, tied = voxels[2 * counts > num_members], voxels[2 * counts == num_members]
    is_taken = _share_of_ties(tied, outright, np.zeros_like(tied), np.full(len(tied), 2), shape, spacing)
    return _joined(outright, tied[is_taken])


def _share_of_ties(
    tied: np.ndarray,
    outright: np.ndarray,
    contests: np.ndarray,
    num_claims: np.ndarray,
    shape: Sequence[int],
    spacing: np.ndarray,
) -> np.ndarray:
    """Return which of its ``tied`` voxels (N,) a label takes: one in ``num_claims`` of each stretch of each contest."""
    if not len(tied):
        return np.zeros(0, dtype=bool)
    rim = neighbours_of(tied, shape)
    is_won = find_among(outright, rim)[0]
    to_won, to_others = (_distances(tied, side, shape, spacing) for side in (rim[is_won], rim[~is_won]))
    stretches = np.unique(number_pieces(tied, shape) * (contests.max() + 1) + contests, return_inverse=True)[1]
    # The rounding is carried from one stretch to the next, since many are a single voxel.
    quotas = np.diff(np.bincount(stretches, 1 / num_claims).cumsum().round(6).round(), prepend=0)
    # By the ratio, a piece that the label has won no part of keeps its middle.
    order = np.lexsort((to_won / to_others, stretches))
    ranks = np.empty(len(tied), dtype=np.int64)
    ranks[order] = np.arange(len(tied)) - np.searchsorted(stretches[order], stretches[order])
    return (ranks < quotas[stretches]) | (num_claims == 1)


def _distances(voxels: np.ndarray, targets: np.ndarray, shape: Sequence[int], spacing: np.ndarray) -> np.ndarray:
    """Return each voxel's mean distance to its few nearest ``targets``, or 1 if there are none."""
    if not len(targets):
        return np.ones(len(voxels))
    points, target_points = (np.stack(np.unravel_index(flat, shape), axis=1) * spacing for flat in (voxels, targets))
    nearest = range(1, min(_NUM_NEAREST, len(targets)) + 1)
    return KDTree(target_points, balanced_tree=False).query(points, nearest)[0].mean(axis=1)


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return two sorted sets of voxels that share none as one."""
    return np.insert(first, np.searchsorted(first, second), second)
