"""Whether a scan is like the calibration's, as a conformal p-value of its traits' Mahalanobis distance.

Each group of traits gets a Gaussian with Ledoit and Wolf's shrinkage, and a scan's score is its largest scaled
distance. The calibration's own scans are each scored by a fit that left their patient out. A 2D image that the model
resizes has one more group, its 143 coarsest cosines, whose distance is cubed since it varies little.

One threshold on that score serves every group, so false alarms do not add up over the structures. It is the bound at
95% with a confidence of 80%. Under 32 patients, an exponential tail extends the largest score to where that bound would
lie.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from monai_uq.prediction.traits import CONTRAST, GEOMETRY, LAYOUT, LOOK, SHADING, SHAPE, TEXTURE, Traits, parse_group
from monai_uq.uncertainty.conformal import Guarantee, patient_weights

FALSE_ALARMS = 0.05
MIN_PATIENTS = 5

# The least deviation that a trait is taken to have, so that one which never varies flags no rounding error.
_LEAST_DEVIATION = {GEOMETRY: 0.05, CONTRAST: 0.03, TEXTURE: 0.03, SHADING: 0.01, SHAPE: 0.02, LOOK: 0.03, LAYOUT: 0.01}
# A distance over the layout's 143 traits varies less among usual scans than one over the 5 to 18 of another group.
_POWERS = {LAYOUT: 3.0}
_MIN_SHRINKAGE = 0.1
_LEAST_REACH = 1.0
_MAX_FOLDS = 40
# The share of the structures beyond which the whole scan is unfamiliar.
_MANY = 0.25
_IN_WORDS = {
    GEOMETRY: "its voxel size or field of view",
    CONTRAST: "its contrast",
    TEXTURE: "its sharpness or noise",
    SHADING: "where it is bright and dark",
    LAYOUT: "what lies where in the picture",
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
        power: to which the distance is raised, so that one threshold suits all groups.
    """

    centre: list[float]
    whitening: list[list[float]]
    reach: float = 1.0
    power: float = 1.0

    @classmethod
    def fit(cls, rows: np.ndarray, least_deviation: float, power: float = 1.0) -> "UsualTraits":
        """Fit it to traits (N, D). The correlations are shrunk by the rule of Ledoit and Wolf."""
        from sklearn.covariance import ledoit_wolf_shrinkage

        centre, deviations = rows.mean(axis=0), np.hypot(rows.std(axis=0), least_deviation)
        scaled = (rows - centre) / deviations
        shrinkage = max(ledoit_wolf_shrinkage(scaled), _MIN_SHRINKAGE)
        correlation = (1 - shrinkage) * scaled.T @ scaled / len(rows)
        np.fill_diagonal(correlation, 1)
        whitening = np.linalg.inv(np.linalg.cholesky(correlation)) / deviations
        return cls(centre.round(5).tolist(), whitening.round(4).tolist(), power=power)

    def distance(self, traits: Sequence[float]) -> float:
        """Return the Mahalanobis distance, scaled so that it is about 1 for a usual scan whatever D is."""
        return math.sqrt(np.mean((np.array(self.whitening) @ np.subtract(traits, self.centre)) ** 2)) ** self.power


@dataclass(frozen=True)
class Strangeness:
    """What is unlike the calibration in one case. Each cause is the name of its strangest group of traits.

    Attributes:
        p_value: the share of patients whose scans are at least as strange in any group.
        of_scan: the cause that concerns the whole scan, or nothing.
        of_structures: by label value, the causes that concern one structure.
    """

    p_value: float = math.nan
    of_scan: str = ""
    of_structures: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Familiarity:
    """What is usual among the calibration's scans. It keeps no scan's own traits.

    Attributes:
        groups: by the name of each group of traits.
        distances: of each calibration case in its strangest group, from a fit that left its patient out.
        weights: of those cases. Each patient's add up to 1.
        limit: the distance that an unfamiliar scan must exceed too, so that few calibrations raise too many alarms.
    """

    groups: dict[str, UsualTraits]
    distances: list[float]
    weights: list[float]
    limit: float = 0.0

    @classmethod
    def fit(cls, traits: Sequence[Traits], patients: Sequence[int]) -> "Familiarity":
        """Fit it to each case's traits and the number of its patient, from 0. It needs ``MIN_PATIENTS``."""
        owners = np.array(patients)
        groups, distances = {}, np.zeros(len(traits))
        for name, cases in _common_groups(traits, patients).items():
            rows, kind = np.array([traits[case][name] for case in cases]), parse_group(name)[0]
            least, power = _LEAST_DEVIATION[kind], _POWERS.get(kind, 1.0)
            folds, left_out = owners[cases] % _MAX_FOLDS, np.zeros(len(cases))
            for fold in np.unique(folds):
                of_others = UsualTraits.fit(rows[folds != fold], least, power)
                left_out[folds == fold] = [of_others.distance(row) for row in rows[folds == fold]]
            # Otherwise one group with a long tail would set the threshold for all.
            reach = max(float(np.quantile(left_out, 0.9)), _LEAST_REACH)
            groups[name] = replace(UsualTraits.fit(rows, least, power), reach=reach)
            distances[cases] = np.maximum(distances[cases], left_out / reach)
        weights = patient_weights(patients).tolist()
        return cls(groups, distances.round(5).tolist(), weights, _usual_limit(distances.round(5), patients))

    def strangeness(self, traits: Traits) -> Strangeness:
        """Compare a scan with the calibration's. All groups share one threshold, so false alarms do not add up."""
        distances = {
            name: usual.distance(traits[name]) / usual.reach for name, usual in self.groups.items() if name in traits
        }
        unusual = [name for name, distance in distances.items() if self.is_unfamiliar(distance)]
        unusual.sort(key=distances.__getitem__, reverse=True)
        of_structures = {value: name for name in reversed(unusual) if (value := parse_group(name)[1]) is not None}
        num_structures = len({parse_group(name)[1] for name in distances} - {None})
        # Where many structures look unusual, the cause lies in the scan.
        are_many = len(of_structures) >= num_structures or len(of_structures) > max(1, _MANY * num_structures)
        of_scan = [name for name in unusual if are_many or parse_group(name)[1] is None]
        return Strangeness(self.p_value(max(distances.values(), default=0.0)), next(iter(of_scan), ""), of_structures)

    def p_value(self, distance: float) -> float:
        """Return the share of patients, with this one, whose scans are at least as strange."""
        stranger = np.sum(self.weights, where=np.greater_equal(self.distances, distance))
        return float((1 + stranger) / (1 + sum(self.weights)))

    def flagged_cases(self, patients: Sequence[int]) -> list[bool]:
        """Return, for each calibration case, whether something in it is unfamiliar beside the other patients."""
        flagged = []
        for distance, patient in zip(self.distances, patients, strict=True):
            others = replace(self, weights=(np.not_equal(patients, patient) * self.weights).tolist())
            flagged.append(others.is_unfamiliar(distance))
        return flagged

    def is_unfamiliar(self, distance: float) -> bool:
        """With under 19 patients no p-value is as low as 5%. A scan must then be stranger than all of them."""
        return distance > self.limit and self.p_value(distance) <= max(FALSE_ALARMS, self.p_value(math.inf)) + 1e-9


def _usual_limit(distances: np.ndarray, patients: Sequence[int]) -> float:
    """Return the distance that at most ``FALSE_ALARMS`` of usual scans exceed, for most calibrations."""
    guarantee, count = Guarantee(1 - FALSE_ALARMS), len(set(patients))
    if count >= guarantee.patients_needed:
        return guarantee.bound(distances, patients)
    # Too few patients do not show that distance. An exponential tail says how far the missing ones would have reached.
    tail = np.sort(distances)[-max(len(distances) // 3, 2) :]
    return float(tail[-1] + np.mean(tail[1:] - tail[0]) * math.log(guarantee.patients_needed / count))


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
