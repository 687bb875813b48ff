"""An audit's tables and page: those of any run, with each structure's agreement and suspicion."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from monai_uq.assessment.result import CaseResult
from monai_uq.auditing.learning import MIN_PATIENTS
from monai_uq.auditing.suspicion import Judged, Usual, suspicion_of_findings, suspicion_of_looks
from monai_uq.base.findings import has_fault, kinds_in
from monai_uq.calibration.order import SUSPECT_FROM
from monai_uq.calibration.verdict import NO_CALIBRATION
from monai_uq.io.structure_names import describe_values
from monai_uq.io.tables import Row
from monai_uq.prediction.from_opinion import OpinionPrediction
from monai_uq.report.entry import ReviewEntry
from monai_uq.workflow.review_table import ReviewNote, ReviewTable
from monai_uq.workflow.tables import Notes

logger = logging.getLogger(__name__)

_MAX_NAMED = 5
# A structure whose usual agreement is lower has not been learnt.
_LEARNT_FROM = 0.2
# A second opinion with less than this share of its training is called weak.
_WEAK_BELOW = 0.5
# The disputed share that counts as usual until the cohort is known.
_FIRST_SHARE = 0.01
# Cells that a structure's note holds only until the cohort is known.
_SIZE, _DISPUTED = "_size", "_disputed"


class AuditTable(ReviewTable):
    """Adds ``agreement`` and ``suspicion``, and says in each ``reason`` what is suspect.

    Args:
        shortage: why there is no second opinion, if there is none.
        lenders_agreements: by label value, the usual agreement in the audit whose networks are borrowed.
        share_trained: of the second opinion's planned steps.
    """

    name = "audit"

    def __init__(
        self,
        output_dir: Path,
        report_names: bool = False,
        shortage: str = "",
        lenders_agreements: Mapping[int, float] | None = None,
        share_trained: float = 1.0,
    ) -> None:
        super().__init__(output_dir, report_names, learns_from_cohort=True)
        self.shortage, self.lenders_agreements, self.share_trained = shortage, lenders_agreements or {}, share_trained

    def structure_rows(self, result: CaseResult) -> list[Row]:
        """Return its rows with a first suspicion, by which the structures to picture are chosen."""
        prediction, rows = result.prediction, super().structure_rows(result)
        for row, region in zip(rows, prediction.regions, strict=True):
            row |= {"agreement": math.nan, "suspicion": suspicion_of_findings(kinds_in(row["findings"]))}
            if isinstance(prediction, OpinionPrediction) and region.doubt:
                dispute = prediction.disputes[region.value]
                judged = Judged(region.size, dispute.size, region.doubt.agreement)
                first = Usual(region.size, _FIRST_SHARE, math.nan).suspicion_of(judged) + float(row["suspicion"])
                row |= {
                    "agreement": judged.agreement,
                    "suspicion": first,
                    _SIZE: judged.size,
                    _DISPUTED: judged.disputed,
                }
                for axis, letter in enumerate("ijk"):
                    row[f"disagreement_{letter}"] = dispute.index[axis] if dispute.index else math.nan
        return rows

    def completed(self, entries: dict[str, ReviewEntry], notes: Notes[ReviewNote]) -> dict[str, ReviewEntry]:
        """Return the entries with their suspicion, the highest first."""
        usual, completed = self._usual_in(entries), {}
        surveys = {case: note.survey for case, note in notes.of_cases.items() if note.survey}
        of_looks = {} if usual else suspicion_of_looks(surveys)
        for case, entry in entries.items():
            of_look = of_looks.get(case, 0)
            structures = [self._ranked(row, usual.get(int(row["label"])), of_look) for row in entry.structures]
            suspicion, reason = max((float(row["suspicion"]), str(row["reason"])) for row in structures)
            first: Row = {"suspicion": suspicion, "reason": reason, "findings": entry.row["findings"]}
            completed[case] = replace(entry, row=first | _without_spreads(entry.row) | first, structures=structures)
        return dict(sorted(completed.items(), key=lambda pair: -float(pair[1].row["suspicion"])))

    def write(self, notes: Notes[ReviewNote]) -> dict[str, float]:
        text = (
            "The time allowed {:.0%} of the second opinion's training, so it disputes more masks that are right, and "
            "misses more that are wrong."
        )
        self.caveats = [text.format(self.share_trained)] if self.share_trained < _WEAK_BELOW else []
        figures = super().write(notes)
        for caveat in self.caveats:
            logger.warning("%s", caveat)
        suspect = [str(row["case"]) for row in self.rows if float(row["suspicion"]) >= SUSPECT_FROM]
        worst = f" The worst: {', '.join(suspect[:_MAX_NAMED])}." * bool(suspect)
        logger.info(
            "%d of %d cases have a suspicion of %d or more.%s monai-uq review shows all, the most suspect first.",
            *(len(suspect), len(self.rows), SUSPECT_FROM, worst),
        )
        return figures

    def _usual_in(self, entries: dict[str, ReviewEntry]) -> dict[int, Usual]:
        """Return what is usual for each label value, or nothing without a second opinion. Add any caveat on it."""
        judged, names = defaultdict(list), {}
        for row in (row for entry in entries.values() for row in entry.structures if _DISPUTED in row):
            judged[int(row["label"])].append(_judged(row))
            names[int(row["label"])] = str(row["structure"])
        usual = dict(zip(judged, Usual.of_each(list(judged.values())), strict=True))
        held = {value: own.agreement for value, own in usual.items() if own.size}
        lent = {value: own for value, own in self.lenders_agreements.items() if value in held and own >= _LEARNT_FROM}
        if unlearnt := {value: names[value] for value in held if held[value] < _LEARNT_FROM and value not in lent}:
            self.caveats.append(
                f"The second opinion hardly ever agrees with {len(unlearnt)} structure(s): "
                f"{describe_values(unlearnt)}. Either most of their masks are wrong, or it could not learn them. Audit "
                "them by themselves with --labels, or allow a longer training."
            )
        if fallen := {value: names[value] for value in lent if 1 - held[value] > SUSPECT_FROM * (1 - lent[value])}:
            self.caveats.append(
                f"The second opinion agrees far less with {describe_values(fallen)} than in its own audit. Either most "
                "of these masks are wrong, or these scans are unlike those that it has learnt from."
            )
        # What is usual in a few scans may be that all are wrong.
        is_small = len(entries) < MIN_PATIENTS
        return usual | {value: usual[value].with_agreement(lent[value]) for value in (lent if is_small else fallen)}

    def _ranked(self, row: Row, usual: Usual | None, of_look: float) -> Row:
        """Return a structure's row with its suspicion among the cohort, and the reason for that."""
        of_dispute, name = usual.suspicion_of(_judged(row)) if usual else 0.0, row["structure"]
        sentences = [str(row["reason"]).removesuffix(NO_CALIBRATION).strip()] * bool(row["void"])
        if usual and usual.size and usual.agreement < _LEARNT_FROM:
            sentences.append(f"The second opinion hardly ever agrees with {name}, and so says little of it.")
        elif usual and of_dispute >= SUSPECT_FROM:
            sentences.append(
                f"The second opinion disputes {name}. Their Dice is {row['agreement']:.2f}, where "
                f"{usual.agreement:.2f} is usual."
            )
        otherwise = f"The findings speak against {name}." if has_fault(row) else "No check has flagged this mask."
        reason = f"{' '.join(sentences) or otherwise} {self.shortage}".strip()
        kept = {column: cell for column, cell in _without_spreads(row).items() if column not in (_SIZE, _DISPUTED)}
        suspicion = of_dispute + of_look + suspicion_of_findings(kinds_in(row["findings"]))
        return kept | {"suspicion": suspicion, "reason": reason}


def _judged(row: Row) -> Judged:
    return Judged(float(row[_SIZE]), float(row[_DISPUTED]), float(row["agreement"]))


def _without_spreads(row: Row) -> Row:
    """Empty the cells of the sizes' spreads. That of a second opinion means something only once it is calibrated."""
    return row | {column: math.nan for column in row if column.endswith("_spread")}
