"""Each group's mean, and the differences between groups.

If the labels are a reviewed draw, and the reader has also corrected or rejected cases of their own choice, the mean has
the sizes after that review. Its interval spans both its own and that with the model's sizes for the chosen cases, which
holds however they were chosen. The p-value is the larger of the two, or 1 if their signs differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from monai_uq.base.errors import InputError
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.inference import MIN_LABELLED, Estimate, estimate_mean, holm

CORRECTED, UNCORRECTED = "corrected", "uncorrected"
NOT_RANDOM = "The labelled cases are no random sample: they were chosen, or their confidence differs from the others'."
FROM_OUTLINES = "Labels that began as the model's outline correct only the errors that the reader has mended."
NO_LABEL = "No random label applies, so this is the mean of the outlines as they are, with any bias of the model's."
ALL = "all"
_NONE_LEFT = "All scans of a group are left out."
_MAX_GROUPS = 30
_NOT_RANDOM_BELOW = 0.001
_ESTIMATE = ("structure", "n", "n_labelled", "mean", "low", "high", "unit", "method")
_OF_ALL = ("n_left_out", "mean_of_all", "mean_of_all_low", "mean_of_all_high")


@dataclass(frozen=True)
class GroupMean:
    """The mean size, or change, of one structure in one group.

    Attributes:
        members: a mask of the study's patients.
        labelled: a mask of those who have a label.
        corrected: None if the labels do not allow it, and then ``reason`` says why. Otherwise that is any caveat.
        num_left_out: the scans, or pairs of scans, that do not count.
        of_all: the mean with those, if there are any.
    """

    group: str
    structure: str
    members: np.ndarray
    labelled: np.ndarray
    uncorrected: Estimate
    corrected: Estimate | None
    reason: str
    num_left_out: int = 0
    of_all: "GroupMean | None" = None

    def allowing_for(self, rival: "GroupMean") -> "GroupMean":
        """Return the mean with a corrected interval that also holds that of the ``rival``."""
        return replace(self, corrected=replace(self.corrected, rival=rival.corrected)) if self.corrected else self


def groups_of(cohort: Cohort, columns: Sequence[str]) -> pd.Series:
    """Return each case's group, or "" if it lacks one of the ``columns``. Several are crossed."""
    if not columns:
        return pd.Series(ALL, cohort.cases.index)
    cells = pd.concat([cohort.categories(column) for column in columns], axis=1)
    groups = cells.agg(", ".join, axis=1).where((cells != "").all(axis=1), "")
    if not groups.any() or groups.nunique() > _MAX_GROUPS:
        raise InputError(
            f"{cohort.run.output_dir / 'cases.csv'}: {' and '.join(columns)} would make "
            f"{groups[groups != ''].nunique()} groups, but 1 to {_MAX_GROUPS} can be compared. Name another column "
            "with --by."
        )
    return groups


def labels_look_random(cohort: Cohort, groups: pd.Series) -> bool:
    """Return False if, within their groups, the labelled cases rank plainly lower or higher in confidence."""
    scans = cohort.one_scan_each()
    scans = scans[cohort.counts.any(axis=1)[scans]]
    confidence = cohort.numbers("confidence")[scans].dropna().groupby(groups)
    ranks = ((confidence.rank() - 0.5) / confidence.transform("size")).to_numpy()
    is_labelled = cohort.true_sizes.loc[confidence.obj.index].notna().any(axis=1).to_numpy()
    if is_labelled.all() or not is_labelled.any():
        return True
    return not stats.mannwhitneyu(ranks[is_labelled], ranks[~is_labelled]).pvalue < _NOT_RANDOM_BELOW


def group_means(
    predicted: pd.DataFrame,
    true: pd.DataFrame,
    patients: pd.Series,
    groups: pd.Series,
    names: Mapping[str, str],
    are_random: bool = True,
    counts: pd.DataFrame | None = None,
    is_cut_off: pd.DataFrame | None = None,
) -> list[GroupMean]:
    """Return the means of sizes or of changes, with a column for each label. All have the same rows in one order.

    Args:
        are_random: whether the labelled rows may be taken as a random sample.
        counts: False where the model's figure is left out. If every row has a label, all labels count nevertheless.
        is_cut_off: True where a label too gives only a lower bound, and so never counts.
    """
    numbers, known = pd.factorize(patients)
    rows_of = {group: np.flatnonzero(groups == group) for group in sorted(set(groups) - {""})}

    def mean_of(group: str, label: str, rows: np.ndarray) -> GroupMean:
        x, y, owners = predicted[label].to_numpy()[rows], true[label].to_numpy()[rows], numbers[rows]
        has_label = ~np.isnan(y)
        # Labelled patients without the structure show nothing of the model's error in it.
        num_telling = len(set(owners[has_label & ((x != 0) | (y != 0))]))
        reason = _why_uncorrected(has_label, num_telling, are_random)
        corrected = None if reason else estimate_mean(x, y, owners, len(known))
        members, labelled = (np.bincount(chosen, minlength=len(known)) > 0 for chosen in (owners, owners[has_label]))
        uncorrected = estimate_mean(x, x, owners, len(known))
        return GroupMean(group, names[label], members, labelled, uncorrected, corrected, reason)

    means = []
    for label in predicted:
        for group, rows in rows_of.items():
            kept = rows if counts is None else rows[counts[label].to_numpy()[rows]]
            mean = of_all = mean_of(group, label, rows)
            if len(kept) < len(rows):
                mean = replace(mean_of(group, label, kept), num_left_out=len(rows) - len(kept), of_all=of_all)
                whole = rows if is_cut_off is None else rows[~is_cut_off[label].to_numpy()[rows]]
                if true[label].notna().all() and len(whole) == len(rows):
                    mean = replace(of_all, uncorrected=mean.uncorrected)
                elif true[label].notna().all():
                    of_whole = replace(mean_of(group, label, whole), uncorrected=mean.uncorrected)
                    mean = replace(of_whole, num_left_out=len(rows) - len(whole), of_all=of_all)
            means.append(mean)
    return means


def mean_table(means: Sequence[GroupMean], unit: str) -> pd.DataFrame:
    """Return the rows of ``groups.csv``."""
    rows = []
    for mean in means:
        of_all, counts = mean.of_all or mean, {"n": mean.members.sum(), "n_labelled": mean.labelled.sum()}
        rows.append(
            {"group": mean.group, "structure": mean.structure, **counts}
            | _figures(mean.corrected or mean.uncorrected, unit, bool(mean.corrected))
            | _figures_of_all(of_all.corrected or of_all.uncorrected, mean.num_left_out)
            | {"uncorrected_mean": mean.uncorrected.mean, "reason": mean.reason}
        )
    return pd.DataFrame(rows, columns=["group", *_ESTIMATE, "uncorrected_mean", *_OF_ALL, "reason"])


def difference_table(means: Sequence[GroupMean], unit: str) -> pd.DataFrame:
    """Return the rows of ``differences.csv``: each group minus each before it."""
    of_structure: dict[str, list[GroupMean]] = {}
    for mean in means:
        of_structure.setdefault(mean.structure, []).append(mean)
    rows = []
    for structure, of_groups in of_structure.items():
        for other, mean in combinations(of_groups, 2):
            difference = of_all = _difference(mean, other)
            if mean.of_all or other.of_all:
                of_all = _difference(mean.of_all or mean, other.of_all or other)
            counts = {"n": np.sum(mean.members | other.members), "n_labelled": np.sum(mean.labelled | other.labelled)}
            reasons = [one.reason for one in (mean, other) if not one.corrected] or [mean.reason or other.reason]
            reason = _NONE_LEFT if np.isnan(difference.mean) else reasons[0]
            rows.append(
                {"group": mean.group, "minus": other.group, "structure": structure, **counts}
                | _figures(difference, unit, bool(mean.corrected and other.corrected))
                | _figures_of_all(of_all, mean.num_left_out + other.num_left_out)
                | {"p": difference.p_value, "p_of_all": of_all.p_value, "reason": reason}
            )
    table = pd.DataFrame(rows, columns=["group", "minus", *_ESTIMATE, "p", "p_holm", *_OF_ALL, "p_of_all", "reason"])
    return table.assign(p_holm=holm(table["p"]))


def _difference(mean: GroupMean, other: GroupMean) -> Estimate:
    """Return the difference of the corrected means if both are corrected, and else that of the uncorrected."""
    if mean.corrected and other.corrected:
        return mean.corrected - other.corrected
    return mean.uncorrected - other.uncorrected


def _figures(estimate: Estimate, unit: str, is_corrected: bool) -> dict[str, float | str]:
    low, high = estimate.interval
    method = CORRECTED if is_corrected else UNCORRECTED
    return {"mean": estimate.mean, "low": low, "high": high, "unit": unit, "method": method}


def _figures_of_all(estimate: Estimate, num_left_out: int) -> dict[str, float]:
    return dict(zip(_OF_ALL, (num_left_out, estimate.mean, *estimate.interval), strict=True))


def _why_uncorrected(has_label: np.ndarray, num_telling: int, are_random: bool) -> str:
    if not len(has_label):
        return _NONE_LEFT
    if has_label.all():
        return ""
    if not has_label.any():
        return NO_LABEL
    if num_telling < MIN_LABELLED:
        return (
            f"A correction needs {MIN_LABELLED} labelled patients with this structure, and a group has {num_telling}."
        )
    return "" if are_random else NOT_RANDOM
