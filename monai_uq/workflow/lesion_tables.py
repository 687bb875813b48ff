"""The tables of an evaluation that count lesions over all cases."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

from monai_uq.assessment.lesion_scores import RaterScores
from monai_uq.calibration.lesion_keeping import shown_false_shares
from monai_uq.calibration.lesions import LesionFit
from monai_uq.io.tables import Row, write_csv
from monai_uq.metrics.bootstrap import mean_interval
from monai_uq.metrics.lesion_matching import LesionCounts
from monai_uq.metrics.lesion_ranking import auroc_beside_size
from monai_uq.prediction.doubt import ratio
from monai_uq.uncertainty.conformal import patient_weights

logger = logging.getLogger(__name__)

TRUE_LESIONS, LESION_SCORES, LESION_PRICES = "true_lesions.csv", "lesion_scores.csv", "lesion_decisions.csv"
_PRICES = ("label", "max_false_share", "min_p_true", "share_missed")
_MAX_LOGGED = 4


@dataclass(frozen=True)
class _Scored:
    """One structure of one case against one rater."""

    scores: RaterScores
    case: str
    patient: int


def write_lesion_scores(
    of_cases: Mapping[str, Sequence[RaterScores]], patient_of: Mapping[str, int], seen: Collection[str], folder: Path
) -> dict[str, float]:
    """Write ``lesion_scores.csv`` and ``lesion_decisions.csv``, and return how good ``p_true`` is over all cases.

    Args:
        seen: the cases whose patients made the calibration or the weights. They count for no promise.
    """
    by_label = defaultdict(list)
    for case, scores in of_cases.items():
        for own in scores:
            by_label[own.label].append(_Scored(own, case, patient_of[case]))
    rows, prices, summary = [], [], dict[str, float]()
    for label, scored in sorted(by_label.items()):
        held_out = [own for own in scored if own.case not in seen]
        rows += [{"label": label} | row for row in _detection_rows(scored)]
        prices += [{"label": label} | row for row in _price_rows(held_out)]
        summary |= {f"{name}_{label}": figure for name, figure in _chance_figures(held_out).items()}
    write_csv(rows, folder / LESION_SCORES, ("label", "size"))
    write_csv(prices, folder / LESION_PRICES, _PRICES)
    for row in [row for row in rows if row["size"] == "all"][:_MAX_LOGGED]:
        logger.info(
            "Label %(label)s: %(detected).0f of %(true_lesions).0f lesion(s) are detected, and %(false_pieces).0f of "
            "%(pieces).0f piece(s) are false.",
            row,
        )
    return summary


def write_lesion_prices(fit: LesionFit, path: Path) -> None:
    """Write the threshold at each ``max_false_share``, with the share of the lesions that it misses.

    Also log how well ``p_true`` ranks the calibration's pieces.
    """
    rows = [
        dict(zip(_PRICES, (label, share, _finite(rule.threshold_for(share)), rule.missed_share_at(share)), strict=True))
        for label, rules in fit.rules.items()
        if (rule := rules.keeping)
        for share in shown_false_shares()
    ]
    write_csv(rows, path, _PRICES)
    for label, aurocs in [(label, own.aurocs) for label, own in fit.rules.items() if own.aurocs][:_MAX_LOGGED]:
        logger.info(
            "Label %s: on patients that it was not fitted to, p_true tells true from false pieces with an AUROC of "
            "%.2f. Their size alone reaches %.2f.",
            *(label, aurocs["p_true"], aurocs["size"]),
        )


def log_lesion_price(fit: LesionFit, max_false_share: float) -> None:
    """Say what this level has cost the calibration's patients, and name the structures that it leaves empty."""
    rules = {label: own.keeping for label, own in fit.rules.items() if own.keeping}
    emptied = [label for label, rule in rules.items() if rule.threshold_for(max_false_share) > 1]
    for label, rule in [(label, rule) for label, rule in rules.items() if label not in emptied][:_MAX_LOGGED]:
        logger.info(
            "Label %s: pieces are kept from a p_true of %.3g. In the calibration's patients, those miss %.0f%% of the "
            "true lesions, where all pieces miss %.0f%%.",
            *(label, rule.threshold_for(max_false_share)),
            *(100 * rule.missed_share_at(share) for share in (max_false_share, 1)),
        )
    if emptied:
        logger.warning(
            "No piece of label %s is kept, since no threshold holds their false share under %g. Raise max_false_share, "
            "or calibrate on more patients.",
            *(", ".join(emptied), max_false_share),
        )


def _detection_rows(scored: Sequence[_Scored]) -> Iterable[Row]:
    """Yield the scores of all lesions together, and then of each decade of sizes."""
    yield {"size": "all"} | _pooled(scored, [list(own.scores.by_size.values()) for own in scored])
    for unit, decade in sorted({(own.scores.size_name, decade) for own in scored for decade in own.scores.by_size}):
        counts = [
            [own.scores.by_size[decade]] if own.scores.size_name == unit and decade in own.scores.by_size else []
            for own in scored
        ]
        row = {"size": f"{unit} from {10.0**decade:g} to {10.0 ** (decade + 1):g}"} | _pooled(scored, counts)
        # Where no true lesion has this size, its true pieces belong to lesions of other rows, and only precision holds.
        yield {name: cell for name, cell in row.items() if row["true_lesions"] or not name.startswith(("f1", "dice"))}


def _pooled(scored: Sequence[_Scored], counts: Sequence[Sequence[LesionCounts]]) -> Row:
    """Return the sums of each entry's counts, and the scores of those sums with their intervals by patient."""
    num_raters = Counter(own.case for own in scored)
    sums = [
        np.reshape(list(map(astuple, parts)), (-1, len(fields(LesionCounts)))).sum(axis=0) / num_raters[own.case]
        for own, parts in zip(scored, counts, strict=True)
    ]
    total, fractions = LesionCounts(*np.sum(sums, axis=0).tolist()), [LesionCounts(*own).fractions for own in sums]
    row: Row = {"true_lesions": total.lesions, "detected": total.detected}
    row |= {"pieces": total.pieces, "false_pieces": total.pieces - total.true_pieces}
    for name, figure in total.scores.items():
        parts, wholes = np.transpose([own[name] for own in fractions])
        low, high = mean_interval(parts / np.where(wholes, wholes, 1), [own.patient for own in scored], wholes)
        row |= {name: figure, f"{name}_low": low, f"{name}_high": high}
    return row


def _price_rows(scored: Sequence[_Scored]) -> Iterable[Row]:
    """Yield what keeping pieces at each level gains and costs. Every patient counts alike."""
    at_levels = [own.scores.kept for own in scored if own.scores.kept]
    if not at_levels:
        return
    counts, first = [own.counts for own in at_levels], at_levels[0]
    weights = patient_weights([own.patient for own in scored if own.scores.kept])
    kept, false = weights @ [own.kept for own in counts], weights @ [own.false for own in counts]
    missed, lesions = weights @ [own.missed for own in counts], float(weights @ [own.lesions for own in counts])
    within_scans = np.average([own.false_shares for own in counts], axis=0, weights=weights)
    for step, (share, threshold) in enumerate(zip(first.false_shares, first.thresholds, strict=True)):
        yield {
            "max_false_share": share,
            "min_p_true": _finite(threshold),
            "share_missed": ratio(float(missed[step]), lesions),
            "share_false": ratio(float(false[step]), float(kept[step])),
            "mean_share_false": float(within_scans[step]),
        }


def _chance_figures(scored: Sequence[_Scored]) -> dict[str, float]:
    """Return how the found pieces' ``p_true`` adds up and ranks, beside their size alone."""
    num_raters = Counter(own.case for own in scored)
    rows = [
        (*piece, 1 / num_raters[own.case])
        for own in scored
        for piece in zip(own.scores.p_true, own.scores.sizes, own.scores.is_true, strict=True)
    ]
    if not rows:
        return {}
    p_true, sizes, is_true, weights = np.transpose(rows)
    figures = {"p_true_sum": float(weights @ p_true), "true_pieces": float(weights @ is_true)}
    figures["p_true_brier"] = float(np.average((p_true - is_true) ** 2, weights=weights))
    aurocs = auroc_beside_size(p_true, sizes, is_true, weights)
    return figures | {f"{name}_auroc": aurocs.get(name, math.nan) for name in ("p_true", "size")}


def _finite(threshold: float) -> float:
    """Return a threshold on a chance, or NaN if no chance reaches it."""
    return threshold if threshold <= 1 else math.nan
