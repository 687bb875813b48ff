"""A labelled case, as the fits of a verdict need it."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.traits import Traits


@dataclass(frozen=True)
class Example:
    """A real case, or a degraded copy of one.

    Attributes:
        dices: the true Dice of each structure that the prediction or the truth holds, by label value.
        unions: by their labels, such as "1+2", each as a case of its own.
    """

    evidence: Evidence
    traits: Traits
    dices: dict[int, float]
    unions: dict[str, "Example"] = field(default_factory=dict)

    @property
    def dice(self) -> float:
        """The mean over its structures. One that is rightly absent does not flatter it."""
        return mean_of_defined(self.dices.values()) if self.dices else 1.0

    def expecting(self, always_present: Collection[int]) -> "Example":
        """Return it as a new case will be judged. The unions of a failed case fail with it."""
        evidence, unions = self.evidence.expecting(always_present), self.unions
        if evidence.has_failed:
            unions = {label: replace(union, evidence=Evidence()) for label, union in unions.items()}
        return replace(self, evidence=evidence, unions=unions)

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Example":
        """JSON has made texts of the label values."""
        seen = plain["evidence"]
        soft_dices = {int(value): dice for value, dice in seen["soft_dices"].items()}
        dices = {int(value): dice for value, dice in plain["dices"].items()}
        unions = {label: cls.from_plain(union) for label, union in plain["unions"].items()}
        return cls(Evidence(**seen | {"soft_dices": soft_dices}), plain["traits"], dices, unions)
