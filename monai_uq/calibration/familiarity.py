"""Whether a scan is like the calibration's, as a conformal p-value of its traits' Mahalanobis distance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from monai_uq.prediction.traits import CONTRAST, GEOMETRY, LOOK, SHADING, SHAPE, TEXTURE, Traits, parse_group
from monai_uq.uncertainty.conformal import patient_weights

FALSE_ALARMS = 0.05
MIN_PATIENTS = 5

# The least deviation that a trait is taken to have, so that one which never varies flags no rounding error.
_LEAST_DEVIATION = {GEOMETRY: 0.05, CONTRAST: 0.03, TEXTURE: 0.03, SHADING: 0.01, SHAPE: 0.02, LOOK: 0.03}
_MIN_SHRINKAGE = 0.1
_LEAST_REACH = 1.0
_MAX_FOLDS = 40
_IN_WORDS = {
    GEOMETRY: "its voxel size or field of view",
    CONTRAST: "its contrast",
    TEXTURE: "its sharpness or noise",
    SHADING: "where it is bright and dark",
    SHAPE: "the size, shape or place of {}",
    LOOK: "the brightness in and around {}",
}


@dataclass(frozen=True)
class UsualTraits:
    """The Gaussian of one group of D traits.

    Attributes:
        centre: (D,).
        whitening: (D, D), which turns a difference from the centre into independent standard normal numbers.
        reach: the distance within which 9 in 10 usual scans lie.
    """

    centre: list[float]
    whitening: list[list[float]]
    reach: float = 1.0

    @classmethod
    def fit(cls, rows: np.ndarray, least_deviation: float) -> "UsualTraits":
        """Fit it to traits (N, D). The correlations are shrunk by the rule of Ledoit and Wolf."""
        from sklearn.covariance import ledoit_wolf_shrinkage

        centre, deviations = rows.mean(axis=0), np.hypot(rows.std(axis=0), least_deviation)
        scaled = (rows - centre) / deviations
        shrinkage = max(ledoit_wolf_shrinkage(scaled), _MIN_SHRINKAGE)
        correlation = (1 - shrinkage) * scaled.T @ scaled / len(rows)
        np.fill_diagonal(correlation, 1)
        whitening = np.linalg.inv(np.linalg.cholesky(correlation)) / deviations
        return cls(centre.round(5).tolist(), whitening.round(4).tolist())

    def distance(self, traits: Sequence[float]) -> float:
        """Return the Mahalanobis distance, scaled so that it is about 1 for a usual scan whatever D is."""
        return math.sqrt(np.mean((np.array(self.whitening) @ np.subtract(traits, self.centre)) ** 2))


@dataclass(frozen=True)
class Familiarity:
    """What is usual among the calibration's scans. It keeps no scan's own traits.

    Attributes:
        groups: by the name of each group of traits.
        distances: of each calibration case in its strangest group, from a fit that left its patient out.
        weights: of those cases. Each patient's add up to 1.
    """

    groups: dict[str, UsualTraits]
    distances: list[float]
    weights: list[float]

    @classmethod
    def fit(cls, traits: Sequence[Traits], patients: Sequence[int]) -> "Familiarity":
        """Fit it to each case's traits and the number of its patient, from 0. It needs ``MIN_PATIENTS``."""
        owners = np.array(patients)
        groups, distances = {}, np.zeros(len(traits))
        for name, cases in _common_groups(traits, patients).items():
            rows, least = np.array([traits[case][name] for case in cases]), _LEAST_DEVIATION[parse_group(name)[0]]
            folds, left_out = owners[cases] % _MAX_FOLDS, np.zeros(len(cases))
            for fold in np.unique(folds):
                of_others = UsualTraits.fit(rows[folds != fold], least)
                left_out[folds == fold] = [of_others.distance(row) for row in rows[folds == fold]]
            # Otherwise one group with a long tail would set the threshold for all.
            reach = max(float(np.quantile(left_out, 0.9)), _LEAST_REACH)
            groups[name] = replace(UsualTraits.fit(rows, least), reach=reach)
            distances[cases] = np.maximum(distances[cases], left_out / reach)
        return cls(groups, distances.round(5).tolist(), patient_weights(patients).tolist())

    def strangest(self, traits: Traits) -> tuple[str, float]:
        """Return the group in which a scan lies farthest from the usual, and how many times its reach that is."""
        distances = {
            name: usual.distance(traits[name]) / usual.reach for name, usual in self.groups.items() if name in traits
        }
        return max(distances.items(), key=lambda pair: pair[1], default=(GEOMETRY, 0.0))

    def p_value(self, distance: float) -> float:
        """Return the share of patients, with this one, whose scans are at least as strange."""
        stranger = np.sum(self.weights, where=np.greater_equal(self.distances, distance))
        return float((1 + stranger) / (1 + sum(self.weights)))

    def flagged_cases(self, patients: Sequence[int]) -> list[bool]:
        """Return, for each calibration case, whether it is unfamiliar beside the other patients."""
        flagged = []
        for distance, patient in zip(self.distances, patients, strict=True):
            others = replace(self, weights=(np.not_equal(patients, patient) * self.weights).tolist())
            flagged.append(others.is_unfamiliar(others.p_value(distance)))
        return flagged

    def flags(self, traits: Traits) -> bool:
        """Whether a new scan with these traits is unfamiliar."""
        return self.is_unfamiliar(self.p_value(self.strangest(traits)[1]))

    def is_unfamiliar(self, p_value: float) -> bool:
        """With under 19 patients no p-value is as low as 5%. A scan is then unfamiliar if it is stranger than all."""
        return p_value <= max(FALSE_ALARMS, self.p_value(math.inf)) + 1e-9


def describe_group(name: str, structure_names: Mapping[int, str]) -> str:
    kind, value, channel = parse_group(name)
    words = _IN_WORDS[kind].format(structure_names.get(value or 0, f"label {value}"))
    return f"{words}, in channel {channel}" if channel else words


def _common_groups(traits: Sequence[Traits], patients: Sequence[int]) -> dict[str, np.ndarray]:
    """Return the indices of the cases that have each group. Of a rare structure, nothing is known to be usual."""
    common = {}
    for name in dict.fromkeys(name for of_case in traits for name in of_case):
        cases = [case for case, of_case in enumerate(traits) if name in of_case]
        if len({patients[case] for case in cases}) >= max(MIN_PATIENTS, len(set(patients)) / 2):
            common[name] = np.array(cases)
    return common
