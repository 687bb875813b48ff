"""Split conformal intervals: a size, plus and minus its own spread times a factor from held-out errors."""

import math

import numpy as np

from monai_uq.base.errors import InputError

INTERVAL_LEVEL = 0.9


def cases_needed(level: float) -> int:
    """The fewest cases whose largest error bounds a new one with this probability."""
    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level is {level!r}, but must lie between 0 and 1, such as 0.9.")
    return math.ceil(round(level / (1 - level), 9))


def require_cases(count: int, level: float) -> None:
    if count < (needed := cases_needed(level)):
        highest = math.floor(100 * count / (count + 1)) / 100
        raise InputError(
            f"{100 * level:g}% intervals need at least {needed} labelled cases that training never saw, but there "
            f"are {count}. Add {needed - count}, or pass a --level of at most {highest}."
        )


def conformal_factor(errors: np.ndarray, level: float) -> float:
    """What a new case's error stays within with a probability of at least ``level``, given (N,) earlier ones."""
    require_cases(len(errors), level)
    return float(np.sort(errors)[math.ceil(round((len(errors) + 1) * level, 9)) - 1])
