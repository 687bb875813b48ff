"""Each group's mean, and the differences between groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from monai_uq.base.errors import InputError
from monai_uq.studies.finished_run import FinishedRun
from monai_uq.studies.inference import MIN_LABELLED, Estimate, estimate_mean
from monai_uq.studies.significance import holm

CORRECTED, UNCORRECTED = "corrected", "uncorrected"
NOT_RANDOM = "The labelled cases are no random sample: their confidence differs from the others'."
ALL = "all"
_SKEWED = "The sizes are very skewed for so few labels, so the interval may hold less often than 95%."
_VOID = "It counts unlabelled scans that are unfamiliar or empty. Review those, and take any spoiled ones off the list."
_MAX_GROUPS = 30
_NOT_RANDOM_BELOW = 0.001
_ESTIMATE = ("structure", "n", "n_labelled", "mean", "low", "high", "unit", "method")


@dataclass(frozen=True)
class GroupMean:
    """Of one structure in one group.

    Attributes:
        members: a mask of the study's patients.
        labelled: likewise.
        corrected: None if the labels do not allow it, and then ``reason`` says why.
        reason: otherwise, any doubt about it.
    """

    group: str
    structure: str
    members: np.ndarray
    labelled: np.ndarray
    uncorrected: Estimate
    corrected: Estimate | None
    reason: str


def groups_of(run: FinishedRun, columns: Sequence[str]) -> pd.Series:
    """Each case's, or empty if it lacks one of the ``columns``. Several are crossed."""
    if not columns:
        return pd.Series(ALL, run.cases.index)
    cells = pd.concat([run.categories(column) for column in columns], axis=1)
    groups = cells.agg(", ".join, axis=1).where((cells != "").all(axis=1), "")
    if not groups.any() or groups.nunique() > _MAX_GROUPS:
        raise InputError(
            f"{run.folder / 'cases.csv'}: {' and '.join(columns)} would make {groups[groups != ''].nunique()} groups, "
            f"but 1 to {_MAX_GROUPS} can be compared. Name another column with --by."
        )
    return groups


def labels_look_random(run: FinishedRun, groups: pd.Series) -> bool:
    """False if, within their groups, the labelled cases rank plainly lower or higher in confidence than the others."""
    scans = run.one_scan_each()
    confidence = run.numbers("confidence")[scans].dropna().groupby(groups)
    ranks = ((confidence.rank() - 0.5) / confidence.transform("size")).to_numpy()
    is_labelled = run.true_sizes.loc[confidence.obj.index].notna().any(axis=1).to_numpy()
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
    is_void: np.ndarray | None = None,
) -> list[GroupMean]:
    """Of sizes or of changes, with a column for each label. All four have the same rows, in the same order.

    Args:
        is_void: of each row. Such rows still count, since a lesion that has vanished is void too.
    """
    numbers, known = pd.factorize(patients)
    rows_of = {group: np.flatnonzero(groups == group) for group in sorted(set(groups) - {""})}
    means = []
    for label in predicted:
        for group, rows in rows_of.items():
            x, y, own = predicted[label].to_numpy()[rows], true[label].to_numpy()[rows], numbers[rows]
            has_label = ~np.isnan(y)
            # Labelled patients without the structure show nothing of the model's error in it.
            num_telling = len(set(own[has_label & ((x != 0) | (y != 0))]))
            reason = _why_uncorrected(has_label, num_telling, are_random)
            corrected = None if reason else estimate_mean(x, y, own, len(known))
            uncorrected = estimate_mean(x, x, own, len(known))
            masks = [np.bincount(chosen, minlength=len(known)) > 0 for chosen in (own, own[has_label])]
            if corrected and _is_too_skewed(x, masks[1].sum()):
                reason = _SKEWED
            if is_void is not None and (is_void[rows] & ~has_label).any():
                reason = f"{_VOID} {reason}".strip()
            means.append(GroupMean(group, names[label], masks[0], masks[1], uncorrected, corrected, reason))
    return means


def mean_table(means: Sequence[GroupMean], unit: str) -> pd.DataFrame:
    """The rows of ``groups.csv``."""
    rows = [
        {"group": own.group, "structure": own.structure, "n": own.members.sum(), "n_labelled": own.labelled.sum()}
        | _figures(own.corrected or own.uncorrected, unit, bool(own.corrected))
        | {"uncorrected_mean": own.uncorrected.mean, "reason": own.reason}
        for own in means
    ]
    return pd.DataFrame(rows, columns=["group", *_ESTIMATE, "uncorrected_mean", "reason"])


def difference_table(means: Sequence[GroupMean], unit: str) -> pd.DataFrame:
    """The rows of ``differences.csv``: each group minus each before it. Either both means are corrected, or neither."""
    of_structure: dict[str, list[GroupMean]] = {}
    for own in means:
        of_structure.setdefault(own.structure, []).append(own)
    rows = []
    for structure, of_groups in of_structure.items():
        for other, own in combinations(of_groups, 2):
            is_corrected = bool(own.corrected and other.corrected)
            if own.corrected and other.corrected:
                difference = own.corrected - other.corrected
            else:
                difference = own.uncorrected - other.uncorrected
            counts = {"n": np.sum(own.members | other.members), "n_labelled": np.sum(own.labelled | other.labelled)}
            rows.append(
                {"group": own.group, "minus": other.group, "structure": structure, **counts}
                | _figures(difference, unit, is_corrected)
                | {"p": difference.p_value, "reason": (other.reason or own.reason) if own.corrected else own.reason}
            )
    table = pd.DataFrame(rows, columns=["group", "minus", *_ESTIMATE, "p", "p_holm", "reason"])
    return table.assign(p_holm=holm(table["p"]))


def _figures(estimate: Estimate, unit: str, is_corrected: bool) -> dict[str, Any]:
    low, high = estimate.interval
    method = CORRECTED if is_corrected else UNCORRECTED
    return {"mean": estimate.mean, "low": low, "high": high, "unit": unit, "method": method}


def _is_too_skewed(predicted: np.ndarray, num_labelled: int) -> bool:
    """A few labels seldom include one of the rare, large cases. This is a mild form of Cochran's rule."""
    return bool(np.ptp(predicted)) and num_labelled < 10 * (stats.skew(predicted) ** 2 - 1)


def _why_uncorrected(has_label: np.ndarray, num_telling: int, are_random: bool) -> str:
    if has_label.all():
        return ""
    if not has_label.any():
        return "No label applies, so this is the model's own mean, with any bias. A change needs one at both visits."
    if num_telling < MIN_LABELLED:
        return (
            f"A correction needs {MIN_LABELLED} labelled patients with this structure, and a group has {num_telling}."
        )
    return "" if are_random else NOT_RANDOM
