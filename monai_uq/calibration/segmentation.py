"""What held-out cases say about a segmentation model's probabilities and volumes."""

from dataclasses import dataclass, field

from monai_uq.uncertainty.conformal import INTERVAL_LEVEL


@dataclass(frozen=True)
class SegmentationCalibration:
    """The defaults change nothing, and mean uncalibrated.

    Attributes:
        temperature: divides the logits of the mean probability.
        interval_level: the share of true volumes that the intervals hold.
        interval_factors: for each "volume_K", how many times its spread the interval spans each way.
        num_cases: behind these figures.
        source: of the samples. The figures hold for no other.
        spread_grid: where the undecided voxels were counted: "network", or "input" in weights of format 1.
    """

    temperature: float = 1.0
    interval_level: float = INTERVAL_LEVEL
    interval_factors: dict[str, float] = field(default_factory=dict)
    num_cases: int = 0
    source: str = ""
    spread_grid: str = "network"

    def for_source(self, source: str) -> "SegmentationCalibration":
        return self if source == self.source else SegmentationCalibration()

    def interval(self, name: str, size: float, spread: float) -> tuple[float, float]:
        reach = spread * self.interval_factors.get(name, 1)
        return max(size - reach, 0.0), size + reach
