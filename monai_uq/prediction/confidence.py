"""How far to trust a case, and each of its structures."""

import math
from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np

from monai_uq.prediction.structures import Structure, ratio

Score = Literal[
    "pairwise_dice",
    "variance_per_boundary",
    "variance_per_foreground",
    "entropy_per_boundary",
    "entropy_per_foreground",
]


def score_case(structures: Mapping[int, Structure], score: Score, ignore_empty: bool) -> dict[str, float]:
    """The "confidence" of the case and of each label by ``score``, then the case's mean of every score."""
    scores = {value: _scores(structure) for value, structure in structures.items()}
    confidences = {value: _as_confidence(score, it[score]) for value, it in scores.items()}
    found = [value for value, structure in structures.items() if structure.size]
    counted = [confidences[value] for value in (found if ignore_empty else structures)]
    return {
        "confidence": float(np.mean(counted)) if found else 0.0,
        **{f"confidence_{value}": confidence for value, confidence in confidences.items()},
        **{name: ratio(sum(scores[value][name] for value in found), len(found)) for name in get_args(Score)},
    }


def _scores(structure: Structure) -> dict[str, float]:
    amounts = {"variance": structure.variance, "entropy": structure.entropy}
    sizes = {"boundary": structure.boundary, "foreground": structure.size}
    ratios = {f"{kind}_per_{part}": ratio(amounts[kind], sizes[part]) for kind in amounts for part in sizes}
    return {"pairwise_dice": structure.pairwise_dice, **ratios}


def _as_confidence(score: Score, value: float) -> float:
    """From 0, as for an empty prediction, to 1."""
    if score == "pairwise_dice":
        return value
    return 0.0 if math.isnan(value) else 1 / (1 + value)
