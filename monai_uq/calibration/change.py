"""How far the change of a size between two scans of one patient may be off."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from typing_extensions import Self

from monai_uq.base.headings import DATE_HEADINGS, EMPTY_CELLS, PART_HEADINGS, VISIT_HEADINGS, find_heading
from monai_uq.calibration.fit import Bounds, Cohort, Fit, LabelledCase
from monai_uq.cases.case import Case
from monai_uq.cases.names import visit_in
from monai_uq.uncertainty.changes import change_factor, on_average, pairs_within

# By the id of each region that has a truth, its predicted size and the raters' mean.
Sizes = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class ChangeFit(Fit[Sizes]):
    """The ``factors`` of :func:`change_factor` by region, if enough of the patients have several visits."""

    factors: Bounds = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> Sizes:
        comparison = labelled.comparison
        true_sizes = {region: comparison.true_sizes(region) for region in (*comparison.structures, *labelled.unions)}
        return {region.id: (region.size, float(np.mean(true))) for region, true in true_sizes.items() if true}

    @classmethod
    def fit(cls, notes: Sequence[Sizes], cohort: Cohort) -> Self:
        series = [
            (patient, _cell(case, PART_HEADINGS)) for patient, case in zip(cohort.patients, cohort.cases, strict=True)
        ]
        visits = [_cell(case, (*VISIT_HEADINGS, *DATE_HEADINGS)) or visit_in(case.name) for case in cohort.cases]
        pairs = pairs_within(series, visits)
        is_usable = np.array(visits, dtype=object).astype(bool) & np.logical_not(cohort.have_failed)
        # A change is a share of the size, which a scan without a finding lacks.
        is_usable &= [any(size for size, _ in sizes.values()) for sizes in notes]
        pairs, factors = pairs[is_usable[pairs].all(axis=1)], {}
        patients, guarantee = np.array(cohort.patients)[pairs[:, 0]], on_average(cohort.guarantee.level)
        for region in dict.fromkeys(region for sizes in notes for region in sizes):
            predicted, true = np.array([sizes.get(region, (0, np.nan)) for sizes in notes]).T[:, pairs]
            factors[region] = change_factor(predicted, np.diff(true)[:, 0], patients, guarantee)
        return cls({region: factor for region, factor in factors.items() if np.isfinite(factor)})


def _cell(case: Case, headings: Sequence[str]) -> str:
    text = case.columns.get(find_heading(case.columns, headings) or "", "").casefold()
    return "" if text in EMPTY_CELLS else text
