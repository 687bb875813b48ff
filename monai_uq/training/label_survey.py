"""What the training labels allow: whether they can be mirrored, and which structures every scan holds."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, one_per_rater
from monai_uq.cases.names import names_a_side
from monai_uq.io.labels import read_label, read_label_on
from monai_uq.io.pictures import WHITE, is_picture
from monai_uq.io.placing import blank_like
from monai_uq.io.segments import segment_names

logger = logging.getLogger(__name__)

# Of a lean that runs from -1, always wholly to the left, to 1. Structures that may lie on either side have about 0.
_MAX_LEAN = 0.6


@dataclass(frozen=True)
class LabelSurvey:
    """What a data set's labels allow a training to assume.

    Attributes:
        can_mirror: whether a left-right flip of a scan and its label is an example of the same task.
        always_present: the label values that no case lacks.
    """

    can_mirror: bool
    always_present: list[int]

    @property
    def flip_probability(self) -> float:
        return 0.5 if self.can_mirror else 0.0


def survey_labels(cases: Sequence[Case], labels: Mapping[int, str], orientation: str | None = None) -> LabelSurvey:
    """Read the cases' labels, whose values have these names. ``orientation`` is as in ``LoadCased``.

    They cannot be mirrored if a name says left or right, or a structure keeps to one side of the scan or of another.
    """
    names = {int(value): name for value, name in labels.items() if int(value)}
    leans: dict[tuple[int, ...], list[float]] = defaultdict(list)
    counts: Counter[int] = Counter()
    cases = one_per_rater(cases)
    for case in cases:
        with suppress(InputError):  # It is named when its case is loaded.
            places = _places_from_left_to_right(case, labels, orientation)
            counts.update(places.keys())
            # A compact structure reaches about two standard deviations from its centre.
            for value, (centre, width) in places.items():
                leans[(value,)].append(np.clip(centre / (2 * width), -1, 1))
            for first, second in combinations(sorted(places), 2):
                gap, width = places[first][0] - places[second][0], places[first][1] + places[second][1]
                leans[first, second].append(np.clip(gap / width, -1, 1))
    sided = [name for name in names.values() if names_a_side(name)]
    sided += [names[values[0]] for values, own in leans.items() if values[0] in names and abs(np.mean(own)) > _MAX_LEAN]
    if sided:
        logger.info("The labels tell left from right (%s does), so they are not safe to mirror.", sided[0])
    return LabelSurvey(not sided, [value for value in names if counts[value] == len(cases)])


def _places_from_left_to_right(
    case: Case, labels: Mapping[int, str], orientation: str | None
) -> dict[int, tuple[float, float]]:
    """Return each label value's mean in mm to the right of the image's middle, and its standard deviation."""
    if segment_names(case.labels[0]):
        label = read_label_on([blank_like(case.images[0])], case.labels[0], labels)
    else:
        label = read_label(case.labels[0], labels, orientation)
    values, steps = label.numpy()[0].round().astype(np.int32), label.affine[0, :3].numpy()
    structures, places = [value for value in labels if int(value)], {}
    if len(structures) == 1 and is_picture(case.labels[0]):
        values[values == WHITE] = structures[0]
    for value, indices in ndimage.value_indices(values, ignore_value=0).items():
        rightwards = steps @ (np.array(indices) - (np.array(values.shape)[:, None] - 1) / 2)
        places[int(value)] = float(rightwards.mean()), float(rightwards.std() + np.abs(steps).max() / 2)
    return places
