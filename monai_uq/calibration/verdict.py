"""Whether a case or a part of it must be reviewed, and how good it probably is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from monai_uq.base.regions import Region
from monai_uq.calibration.order import ACCEPT, REVIEW
from monai_uq.prediction.evidence import Evidence

NO_CALIBRATION = "There is no calibration for this model and these settings."


@dataclass(frozen=True)
class Verdict:
    """Decision on a case or structure, with its reason and expected Dice.

    A figure that cannot honestly be given is NaN.

    Attributes:
        reason: why it must be reviewed. It is empty if it is accepted.
        is_void: whether it is unfamiliar or its prediction has failed, so that no promise holds for it.
        expected_dice, expected_dice_low: the estimate of its Dice, and a lower bound at the calibration's level.
        familiarity: the share of the calibration's patients whose scans are at least as strange.
        unfamiliar_in: what in it is unlike the calibration, in words. It is empty if it is familiar.
        accepted_up_to: the highest ``min_dice`` at which it is accepted.
        structures: the verdict on each of a case's structures, by label value.
    """

    reason: str
    is_void: bool = False
    expected_dice: float = math.nan
    expected_dice_low: float = math.nan
    familiarity: float = math.nan
    unfamiliar_in: str = ""
    accepted_up_to: float = math.nan
    structures: "Mapping[int, Verdict]" = field(default_factory=dict, repr=False)

    @property
    def decision(self) -> str:
        """Either "accept" or "review"."""
        return REVIEW if self.reason else ACCEPT

    @property
    def dice_in_words(self) -> str:
        """Its expected Dice with any lower bound, or nothing if it has none."""
        bound = "" if math.isnan(self.expected_dice_low) else f" (lower bound {self.expected_dice_low:.2f})"
        return "" if math.isnan(self.expected_dice) else f"expected Dice {self.expected_dice:.2f}{bound}"

    @property
    def has_void_part(self) -> bool:
        """Whether it is void, or one of its structures is."""
        return self.is_void or any(own.is_void for own in self.structures.values())

    def of_part(self, region: Region) -> "Verdict":
        """Return the verdict on a structure. Any other region gets no Dice, and the decision of its worst structure."""
        parts = [self.structures.get(value, self) for value in region.values]
        if region.kind == "structure" and region.value in self.structures:
            return parts[0]
        worst = max(parts, key=lambda part: (part.is_void, bool(part.reason)))
        return replace(worst, expected_dice=math.nan, expected_dice_low=math.nan, structures={})


def verdict_without_calibration(evidence: Evidence, names: Mapping[int, str]) -> Verdict:
    return Verdict(f"{evidence.failure(names)} {NO_CALIBRATION}".strip(), evidence.has_failed)
