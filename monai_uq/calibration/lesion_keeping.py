"""Which pieces to keep so that few are false, by conformal risk control (Angelopoulos et al., arXiv:2208.02814)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from typing_extensions import Self

from monai_uq.uncertainty.conformal import patient_weights

# The least p_true of a kept piece is one of these. They are closer near 1, where the pieces of a good model lie.
THRESHOLDS = np.array([0, *expit(np.arange(-4, 7.01, 0.125)).round(5)])
# Those for which the price is always shown. At 1 every piece is kept.
_FALSE_SHARES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 1.0)


def shown_false_shares(asked: float | None = None) -> list[float]:
    """Return the levels of ``max_false_share`` whose price is shown, with the one that was asked for."""
    return sorted({*_FALSE_SHARES, asked or 1.0})


@dataclass(frozen=True)
class KeptCounts:
    """What each of T thresholds on ``p_true`` leaves of one scan, against one rater.

    Attributes:
        kept, false: (T,), the pieces that are kept, and those of them that are false.
        missed: (T,), the true lesions that no kept piece overlaps.
        lesions: the number of true ones.
    """

    kept: list[int]
    false: list[int]
    missed: list[int]
    lesions: int

    @classmethod
    def of(
        cls, p_true: np.ndarray, is_true: np.ndarray, of_lesions: np.ndarray, thresholds: np.ndarray = THRESHOLDS
    ) -> Self:
        """Count P pieces. ``of_lesions`` (L,) is the highest ``p_true`` among each true lesion's pieces, or -inf."""
        is_kept = p_true >= thresholds[:, None]
        masks = is_kept, is_kept & ~is_true, of_lesions < thresholds[:, None]
        kept, false, missed = (mask.sum(axis=1).tolist() for mask in masks)
        return cls(kept, false, missed, len(of_lesions))

    @property
    def false_shares(self) -> np.ndarray:
        """(T,): the share of the kept pieces that are false, which is 0 if none is kept."""
        return np.divide(self.false, np.maximum(self.kept, 1))


@dataclass(frozen=True)
class Keeping:
    """The rule for one structure. Its three lists have an entry for each step, from keeping all pieces onwards.

    Attributes:
        thresholds: the least ``p_true`` of a kept piece, rising.
        false_shares: the expected share of false ones that the threshold holds, falling.
        missed_shares: of the calibration's true lesions, those that are then missed.
    """

    thresholds: list[float]
    false_shares: list[float]
    missed_shares: list[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.thresholds) == len(self.false_shares) == len(self.missed_shares):
            raise ValueError("each threshold on p_true needs its shares of false and of missed lesions")

    @classmethod
    def fit(cls, counts: Sequence[KeptCounts], patients: Sequence[int]) -> Self:
        """Fit it to each scan's counts at the ``THRESHOLDS``, one for each rater.

        A threshold must hold two shares. The first is that within a new patient's scan, on average. Risk control needs
        a loss that never rises, so each scan counts with its worst share from that threshold up. Scans that keep
        nothing make the first share small, so the second is that among all patients' kept pieces together.
        """
        weights = patient_weights(patients)
        worst = np.maximum.accumulate([own.false_shares[::-1] for own in counts], axis=1)[:, ::-1]
        # As in count_patients, it must hold for a random patient and for a random scan.
        summed = np.maximum(weights @ worst, worst.sum(axis=0) * weights.mean())
        within_scans = (summed + 1) / (weights.sum() + 1)
        kept, false = weights @ [own.kept for own in counts], weights @ [own.false for own in counts]
        # The new patient is taken to bring only false pieces, and as many as a patient with any has on average.
        of_new = np.maximum(kept / np.maximum(weights @ [np.sign(own.kept) for own in counts], 1), 1)
        shares = np.maximum(within_scans, (false + of_new) / (kept + of_new)).clip(max=1)
        missed = weights @ [own.missed for own in counts] / max(weights @ [own.lesions for own in counts], 1e-9)
        is_step = shares < np.minimum.accumulate([np.inf, *shares[:-1]]) - 1e-9
        return cls(*(values[is_step].tolist() for values in (THRESHOLDS, shares, missed)))

    def threshold_for(self, max_false_share: float) -> float:
        """Return the lowest threshold that holds this share, or infinity if only keeping nothing does."""
        steps = zip(self.thresholds, self.false_shares, strict=True)
        return next((threshold for threshold, share in steps if share <= max_false_share), math.inf)

    def missed_share_at(self, max_false_share: float) -> float:
        """Return the share of the calibration's true lesions that the pieces kept at this level miss."""
        return dict(zip(self.thresholds, self.missed_shares, strict=True)).get(self.threshold_for(max_false_share), 1)
