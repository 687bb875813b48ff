"""Which of a calibration's cases decide its bounds. A few wrong labels can make every bound useless."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# The largest of a hundred Gaussian errors is about four times their median.
_OUTLYING_BEYOND = 6


@dataclass(frozen=True)
class Influence:
    """One case's part in the bounds.

    Attributes:
        sets: the bounds that its error reaches or exceeds. Without the case, they would be tighter.
        outlying_in: the bounds under which its error is many times the median.
    """

    sets: list[str]
    outlying_in: list[str]


def find_influences(errors: Sequence[Mapping[str, float]], bounds: Mapping[str, float]) -> list[Influence]:
    """Return each case's influence, given its errors and the bounds on them, both by name."""
    medians = {name: np.median([own[name] for own in errors if name in own]) for name in bounds}
    influences = []
    for own in errors:
        names = [name for name in bounds if own.get(name, 0) > 0]
        influences.append(
            Influence(
                sets=[name for name in names if own[name] >= bounds[name] * (1 - 1e-6)],
                outlying_in=[name for name in names if own[name] > _OUTLYING_BEYOND * medians[name] > 0],
            )
        )
    return influences
