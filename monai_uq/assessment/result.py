"""One case once it is predicted, calibrated and judged."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Literal

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.findings import Finding
from monai_uq.base.regions import Mask, Region
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.fit import Estimate
from monai_uq.calibration.verdict import Verdict
from monai_uq.cases.case import Case
from monai_uq.io.images import source_of
from monai_uq.io.tables import Row
from monai_uq.models.model import Scan
from monai_uq.prediction.comparison import Comparison
from monai_uq.prediction.from_opinion import DISAGREEMENT, OPINION
from monai_uq.prediction.lesion_maps import LESION_MAPS, label_without, lesion_maps_for, numbered_pieces
from monai_uq.prediction.lesion_truth import RaterLesions, by_structure, lesions_of_raters
from monai_uq.prediction.margins import Margins
from monai_uq.prediction.measures import CaseMeasures
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import MAPS, Prediction

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MAX_PRINTED = 12


@dataclass(frozen=True, repr=False)
class RegionResult:
    """The estimates and the verdict of one structure, union or lesion.

    Attributes:
        region: its kind, name, label values and voxels.
        size: its volume or area, with the interval.
        confidence: how well the model agrees with itself about it, from 0 to 1. It is NaN for one hard mask.
        verdict: with its own expected Dice and decision. A lesion has the decision of its structure.
        measures: its diameter and the user's own measures by name, if they were asked for.
        margins: its inner and outer mask, if they were asked for and the calibration has them.
        lesion_count: a structure's found pieces, with the interval of its true number, if lesions were asked for.
        p_missed: the chance that a structure has a true lesion which no found piece overlaps.
        p_true: the chance that a lesion or a candidate overlaps a true lesion. Both chances need a calibration.
        is_kept: whether a lesion or a candidate is kept under ``max_false_share``, if that was asked for.
        findings: what is plainly amiss with a structure, such as that it is cut off. A union is cut off with a part.
    """

    region: Region
    size: Estimate
    confidence: float
    verdict: Verdict
    measures: Mapping[str, Estimate] = field(default_factory=dict)
    margins: Margins | None = None
    lesion_count: Estimate | None = None
    p_missed: float = math.nan
    p_true: float = math.nan
    is_kept: bool | None = None
    findings: Sequence[Finding] = ()

    def __repr__(self) -> str:
        if self.region.place:
            parts = [f"{self.region.name}, {self.region.kind} {self.region.place.number}: {self.size}"]
            parts += [] if math.isnan(self.p_true) else [f"p_true {self.p_true:.2f}"]
            return ", ".join([*parts, *_figures(self.verdict, self.confidence)])
        parts = [f"{self.region.name}: {self.size if self.region.is_found else 'not found'}"]
        parts += [f"at most {self.size.high:.4g} {self.size.unit}"] * (
            self.size.has_interval and not self.region.is_found
        )
        parts += [f"{name.removesuffix(f'_{own.unit}')} {own}" for name, own in self.measures.items()]
        if count := self.lesion_count:
            parts.append(f"{count.value} lesion(s)" + f" ({count.low} to {count.high} true ones)" * count.has_interval)
        parts += [] if math.isnan(self.p_missed) else [f"p_missed {self.p_missed:.2f}"]
        return ", ".join([*parts, *_figures(self.verdict, self.confidence)])


@dataclass(frozen=True, repr=False)
class CaseResult:
    """Result of one case, which prints a summary and draws itself in a notebook.

    ``result["liver"]`` or ``result[1]`` is the result of a structure or a union, with its ``size``, ``confidence``,
    ``verdict``, ``measures`` and ``margins``.

    Attributes:
        scan: the case as the model has loaded it.
        prediction: the calibrated prediction.
        verdict: the ``decision``, ``reason``, ``expected_dice``, ``expected_dice_low`` and ``familiarity``.
        confidence: the mean of its structures' confidences.
        regions: the results of the structures, then the unions, then the lesions.
        raw_scores: the uncertainty scores from which a confidence can be made.
        calibration: the calibration that was applied, or None.
        options: the options that were applied.
        uncalibrated: the prediction as the model gave it.
        comparison: the comparison with any ground truth.
        measured: the inputs of any measures.
        seed: the seed of the plausible outlines.

    Example:
        >>> head = result["head"]
        >>> print(head.size.value, head.size.low, head.size.high, head.size.unit, result.verdict.decision)
        >>> assert result.map("epistemic").shape == result.map("seg").shape
    """

    scan: Scan
    prediction: Prediction
    verdict: Verdict
    confidence: float
    regions: Sequence[RegionResult]
    raw_scores: Mapping[str, float]
    calibration: Calibration | None
    options: Options
    uncalibrated: Prediction
    comparison: Comparison
    measured: CaseMeasures | None = None
    seed: int = 0

    def __repr__(self) -> str:
        listed = [own for own in self.regions if not own.region.place]
        shown = listed if len(listed) <= _MAX_PRINTED else [own for own in listed if own.region.is_found][:_MAX_PRINTED]
        lines = [self._headline, *filter(None, [self.verdict.reason])]
        # The case's reason often stands for its parts' too.
        lines += [
            f"{own}. {own.verdict.reason}" if own.verdict.reason not in self.verdict.reason else repr(own)
            for own in shown
        ]
        lines += filter(None, [str(self.row["findings"])])
        lines += [f"and {len(listed) - len(shown)} more"] * (len(shown) < len(listed))
        if self.calibration and any(own.size.has_interval for own in shown):
            lines.append(f"The intervals and bounds are at the level {self.calibration.guarantee.level:g}.")
        return "\n  ".join(lines)

    def __getitem__(self, name: str | int) -> RegionResult:
        named = [own for own in self.regions if not own.region.place]
        for own in self.regions:
            if str(name) == own.region.id or (
                not own.region.place and str(name).casefold() == own.region.name.casefold()
            ):
                return own
        raise KeyError(f"{name!r} is none of: {', '.join(f'{own.region.id}={own.region.name}' for own in named)}.")

    @property
    def case(self) -> Case:
        """Its name and files."""
        return self.scan.case

    def of_kind(self, kind: Literal["structure", "union", "lesion", "candidate"]) -> list[RegionResult]:
        """Return the results of its structures, its unions, its lesions or its candidates below the threshold."""
        return [own for own in self.regions if own.region.kind == kind]

    @property
    def has_lesions(self) -> bool:
        """Whether its lesions were asked for, and its model can have any."""
        return self.options.lesions and not self.prediction.surface

    @property
    def pieces(self) -> list[RegionResult]:
        """The results of its lesions and then of its candidates, in the order of their numbers."""
        return [own for own in self.regions if own.region.place]

    @cached_property
    def true_lesions(self) -> dict[int, list[RaterLesions]]:
        """Each rater's lesions with the pieces that they match, by label value, if lesions were asked for."""
        labelled = by_structure([own.region for own in self.pieces], self.comparison.structures)
        return {
            structure.value: lesions_of_raters(structure, pieces, self.comparison)
            for structure, pieces in (labelled if self.has_lesions else ())
        }

    def map(self, name: str) -> MetaTensor | None:
        """Return a calibrated map (C, *spatial) such as "seg", "prob" or "epistemic", or None if the model has none.

        With ``lesions``, the map "lesions" numbers the pieces. With ``max_false_share``, "kept" is the label without
        those that are dropped.
        """
        if name not in (known := ("seg", *MAPS, *LESION_MAPS, DISAGREEMENT, OPINION)):
            raise InputError(f"There is no map {name!r}. Choose among {', '.join(known)}.")
        if name in LESION_MAPS and not (self.has_lesions and name in lesion_maps_for(self.options)):
            return None
        if name == "lesions":
            return numbered_pieces([own.region for own in self.pieces], self.prediction)
        if name == "kept":
            return label_without([own.region for own in self.of_kind("lesion") if not own.is_kept], self.prediction)
        return self.prediction.map(name)

    def outlines(self, count: int) -> Iterator[MetaTensor]:
        """Yield plausible outlines as label maps, which are the same at every call."""
        if not self.prediction.can_draw:
            raise InputError(
                f"{source_of(self.prediction.image)}: has no probability for each structure of its label, so no "
                "outlines can be drawn. Give probabilities or several members, and keep the classes apart."
            )
        return map(self.prediction.as_label, self.drawn_masks(count))

    def drawn_masks(self, count: int) -> Iterator[list[Mask]]:
        """Yield the same outlines as the masks of their structures, or none if it cannot draw."""
        # With the scan's own number, so that the first outlines of all cases are not large or small together.
        return islice(
            self.prediction.outlines(np.random.default_rng([self.seed % 2**64, self.prediction.report_id])), count
        )

    @property
    def row(self) -> Row:
        """Its columns of ``cases.csv``."""
        from monai_uq.assessment.columns import case_row

        return case_row(self)

    def table(self, name: Literal["cases", "structures", "lesions", "scores"]) -> "pd.DataFrame":
        """Return the case's rows of "cases", "structures", "lesions" or "scores" as a DataFrame."""
        import pandas as pd

        from monai_uq.assessment.columns import rows_of

        table = pd.DataFrame([{"case": self.case.name, **row} for row in rows_of(self, name)])
        # As in a run's tables, where a union's is such as "1+2".
        return table.astype({"label": str}) if "label" in table else table

    def plot(self) -> "Figure":
        """Return a Matplotlib figure of the most uncertain slice, with its outlines and variance maps."""
        from monai_uq.report.doubt_figure import plot_doubtful_slice

        return plot_doubtful_slice(self.prediction, self.comparison.typical_truth, self._headline)

    def _repr_html_(self) -> str:
        from html import escape

        from monai_uq.report.encoding import data_uri

        picture = data_uri(self.plot(), "png")
        return f'<pre>{escape(repr(self))}</pre><img src="{picture}" alt="its most doubtful slice">'

    @property
    def _headline(self) -> str:
        true = [f"true Dice {self.comparison.mean_dice:.2f}"] if self.comparison.truths else []
        return ", ".join(
            [f"{self.case.name}: {self.verdict.decision}", *_figures(self.verdict, self.confidence), *true]
        )


def _figures(verdict: Verdict, confidence: float) -> list[str]:
    """Return the expected Dice with its bound, or else the confidence, in words."""
    if verdict.dice_in_words:
        return [verdict.dice_in_words]
    return [] if math.isnan(confidence) else [f"confidence {confidence:.2f}"]
