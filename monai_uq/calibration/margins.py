"""How deep the margins must reach to hold the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from monai_uq.uncertainty.conformal import Guarantee

MARGIN_SHARE = 0.95


@dataclass(frozen=True)
class MarginFit:
    """At the calibration's level, at most 1 - ``share`` of a structure's true size is on the wrong side of its margins.

    Attributes:
        depths: by label value, in mm or pixels.
        uses_probabilities: False if the depths are plain distances, as for masks and surfaces.
    """

    depths: dict[str, float] = field(default_factory=dict)
    share: float = MARGIN_SHARE
    uses_probabilities: bool = False

    @classmethod
    def fit(
        cls, notes: Sequence[Mapping[str, Any]], patients: Sequence[int], guarantee: Guarantee, share: float
    ) -> "MarginFit":
        """From each case's needed "depths", and whether it "uses_probabilities"."""
        kinds = {note["uses_probabilities"] for note in notes}
        if len(kinds) > 1:
            return cls(share=share)
        return cls(guarantee.bounds([note["depths"] for note in notes], patients), share, kinds.pop())
