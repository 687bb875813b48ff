"""Paired differences between runs, with patients as the unit."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from monai_uq.metrics.bootstrap import resampling_counts
from monai_uq.metrics.ranking import area_under, compute_risk_coverage
from monai_uq.studies.inference import half_width, holm, p_of_t_test
from monai_uq.studies.like_with_like import ComparableRuns

COLUMNS = ("score", "structure", "run", "minus", "n", "mean", "other_mean", "difference", "low", "high", "p", "p_holm")
# Below this share of a score, a difference is the rounding of the tables.
_ROUNDING = 1e-9


def paired_differences(compared: ComparableRuns) -> pd.DataFrame:
    """Return the rows of ``comparison.csv``: each run minus each before it.

    Holm's correction is over the scores of whole cases, and apart from those over the scores of structures.
    """
    patients, rows = compared.patients, []
    for (score, structure), table in compared.scores.items():
        means = table.groupby(patients).mean()
        for other, run in combinations(compared.runs, 2):
            differences = means[run] - means[other]
            figures = _difference(means.mean(), differences.sem(), run, other, len(means))
            rows.append({"score": score, "structure": structure, "p": _t_test(differences), **figures})
    table = pd.DataFrame([*rows, *_ranking_rows(compared)], columns=COLUMNS)
    is_of_structure = table["structure"] != ""
    table["p_holm"] = table["p"].groupby(is_of_structure).transform(holm)
    return table.iloc[np.argsort(is_of_structure.to_numpy(), kind="stable")].reset_index(drop=True)


def risks_and_confidences(compared: ComparableRuns) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """Return 1 - Dice and the confidence, with a row a case and a column a run, or None unless all runs have both."""
    if ("mean_dice", "") not in compared.scores:
        return None
    risks = 1 - compared.scores["mean_dice", ""]
    confidences = pd.DataFrame({name: run.numbers("confidence")[risks.index] for name, run in compared.runs.items()})
    return (risks, confidences) if confidences.notna().any().all() else None


def _ranking_rows(compared: ComparableRuns) -> list[dict[str, object]]:
    """Return the rows of the area under the risk-coverage curve. It is no mean, so a bootstrap gives its error."""
    ranked = risks_and_confidences(compared)
    if ranked is None:
        return []
    risks, confidences = (table.to_numpy().T for table in ranked)
    numbers, known = pd.factorize(compared.patients[ranked[0].index])

    def areas(counts: np.ndarray) -> list[float]:
        cases = np.repeat(np.arange(len(numbers)), counts[numbers].astype(int))
        return list(map(area_under, map(compute_risk_coverage, confidences[:, cases], risks[:, cases])))

    whole = pd.Series(areas(np.ones(len(known))), list(compared.runs))
    draws = pd.DataFrame(map(areas, resampling_counts(len(known))), columns=whole.index)
    rows = []
    for other, run in combinations(compared.runs, 2):
        deviation = (draws[run] - draws[other]).std()
        p = p_of_t_test(whole[run] - whole[other], deviation, len(known) - 1) if deviation > _ROUNDING else np.nan
        rows.append({"score": "aurc", "structure": "", "p": p, **_difference(whole, deviation, run, other, len(known))})
    return rows


def _difference(means: pd.Series, error: float, run: str, other: str, count: int) -> dict[str, object]:
    """Return a row's figures, with Student's interval from the standard ``error`` of ``count`` patients."""
    difference, reach = means[run] - means[other], half_width(error, count - 1)
    figures = {"mean": means[run], "other_mean": means[other], "difference": difference}
    return {"run": run, "minus": other, "n": count, **figures, "low": difference - reach, "high": difference + reach}


def _t_test(differences: pd.Series) -> float:
    if len(differences) < 2:
        return np.nan
    if not differences.any():
        return 1.0
    if np.ptp(differences) <= _ROUNDING * differences.abs().max():
        # Equal differences have no deviation. Their signs still tell.
        return float(stats.binomtest(0, len(differences)).pvalue)
    return p_of_t_test(differences.mean(), differences.sem(), len(differences) - 1)
