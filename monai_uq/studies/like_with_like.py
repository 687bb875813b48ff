"""The scores of several runs, as far as they mean the same in all of them."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.io.structure_names import plain_name
from monai_uq.runs.columns import TEMPERED_SCORES
from monai_uq.runs.frames import numbers_in
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.exclusions import DAMAGED, WAS_REJECTED

_OF_CASES = (
    *("mean_dice", *TEMPERED_SCORES, "expected_dice_error", "dice_bound_coverage", "accepted", "wrongly_accepted"),
    *("energy_distance", "matched_iou", "aleatoric_rater_correlation", "surface_distance_mm", "normal_distance_mm"),
)
# By the names that a comparison gives them, their columns for label K.
_OF_STRUCTURES = {name: f"{name}_{{}}" for name in ("dice", "hd95_mm", "hd95_pixels", "surface_dice")}
_OF_STRUCTURES |= {"volume_error": "volume_{}_mean_error", "volume_bias": "volume_{}_signed_error"}
_OF_STRUCTURES |= {name: f"volume_{{}}_{name}" for name in ("interval_coverage", "interval_width")}

# A score's name, and that of its structure or nothing.
Score = tuple[str, str]


class ComparableRuns:
    """Several runs, with the cases, structures and scores that they share.

    Attributes:
        runs: by name.
        cases: that have succeeded in all of them.
        structures: by name, the label of each in every run.
        scores: each with a row a case and a column a run.
        are_untempered: whether the probabilities are scored without a temperature, since only some runs have one.
        tempered: the names of those.
        notes: what is left out, and why. They name no case.
    """

    def __init__(self, runs: Mapping[str, Cohort]) -> None:
        self.runs, self.cases, self.structures = runs, _shared_cases(runs), _shared_structures(runs)
        self.scores: dict[Score, pd.DataFrame] = {}
        self.are_untempered, self.tempered, self.notes = False, list[str](), list[str]()
        self._note_cases()
        self._add_sizes()
        self._add_scores()

    @property
    def patients(self) -> pd.Series:
        """Each case's patient in the run that joins most cases, since only one list may have named them."""
        return min((run.patients[self.cases] for run in self.runs.values()), key=pd.Series.nunique)

    def _note_cases(self) -> None:
        for name, run in self.runs.items():
            others = len(run.cases) - len(self.cases)
            self.notes += [f"In {name}, {caveat}" for caveat in run.run.caveats]
            if run.failed:
                self.notes.append(f"{len(run.failed)} case(s) have failed in {name}. To leave them out may flatter it.")
            if others:
                self.notes.append(f"{others} case(s) of {name} are left out, since another run lacks them.")
        scans = self._across({name: run.numbers("report_id") for name, run in self.runs.items()})
        count = int((scans.nunique(axis=1) > 1).sum())
        if count:
            self.notes.append(f"{count} case(s) have the same name in all runs, but not the same scan.")

    def _add_sizes(self) -> None:
        if len({run.unit for run in self.runs.values()}) > 1:
            self.notes.append("The sizes are left out, since their units differ.")
            return
        reviewed = {}
        for name, run in self.runs.items():
            is_dropped = run.exclusions.isin([WAS_REJECTED, DAMAGED])
            reviewed[name] = run.sizes.mask(is_dropped)
            corrected, dropped = (int(frame.loc[self.cases].any(axis=1).sum()) for frame in (run.is_edited, is_dropped))
            if corrected or dropped:
                self.notes.append(
                    f"The volumes of {name} are those after review: {corrected} case(s) are corrected, and {dropped} "
                    "with a rejected or unreadable outline are left out. The scores are the model's own."
                )
        for structure, labels in self.structures.items():
            sizes = self._across({name: reviewed[name][labels[name]] for name in self.runs}).dropna()
            if len(sizes):
                self.scores["volume", structure] = sizes

    def _add_scores(self) -> None:
        scored = {name: cohort.run for name, cohort in self.runs.items() if cohort.run.has_table("scores")}
        tables = {name: run.table("scores").set_index("case") for name, run in scored.items()}
        if len(tables) < len(self.runs):
            lacking = ", ".join(name for name in self.runs if name not in tables)
            self.notes.append(f"There are no scores against labels, since these are no evaluations: {lacking}.")
            return
        self._note_other_truths()
        left_out = self._unlike_scores(tables)
        for score in _OF_CASES:
            is_swapped = self.are_untempered and score in TEMPERED_SCORES
            columns = {
                name: f"untempered_{score}" if is_swapped and name in self.tempered else score for name in tables
            }
            if score not in left_out:
                self._add_columns((f"untempered_{score}" if is_swapped else score, ""), tables, columns)
        for score, pattern in _OF_STRUCTURES.items():
            for structure, labels in self.structures.items() if score not in left_out else ():
                self._add_columns((score, structure), tables, {name: pattern.format(labels[name]) for name in tables})
        self._keep_complete_cases()

    def _keep_complete_cases(self) -> None:
        """Keep of each score the cases in which every run has it, and count those whose loss may flatter a run."""
        missed, uneven, uneven_scores = set[str](), set[str](), set[str]()
        for (score, structure), table in self.scores.items():
            is_known = np.isfinite(table)
            is_uneven = is_known.any(axis=1) & ~is_known.all(axis=1)
            if score.startswith("hd95") and ("dice", structure) in self.scores and is_known.any(axis=None):
                # Runs up to version 0.2.0 gave a structure that was missed no distance.
                is_missed = ((self.scores["dice", structure] == 0) & ~is_known).any(axis=1)
                missed.update(table.index[is_missed])
                is_uneven &= ~is_missed
            if is_uneven.any() and is_known.all(axis=1).any():
                uneven.update(table.index[is_uneven])
                uneven_scores.add(score)
        complete = {score: table[np.isfinite(table).all(axis=1)] for score, table in self.scores.items()}
        self.scores = {score: table for score, table in complete.items() if len(table)}
        if missed:
            self.notes.append(
                f"The HD95 leaves out {len(missed)} case(s) in which an older run has missed a structure, which "
                "flatters that run. Evaluate it again."
            )
        if uneven:
            self.notes.append(
                f"{len(uneven)} case(s) are left out of {', '.join(sorted(uneven_scores))}, since only some runs have "
                "that figure for them. That may flatter a run."
            )

    def _unlike_scores(self, tables: Mapping[str, pd.DataFrame]) -> set[str]:
        """Return the scores that do not mean the same in all runs, and note why."""
        runs, left_out = self.runs, set[str]()
        calibrated = [name for name, run in runs.items() if run.is_calibrated.any(axis=None)]
        # Version 0.1.0 gave a calibrated run no untempered scores.
        self.tempered = [
            name
            for name, table in tables.items()
            if "untempered_ece" in table or ("ece" in table and name in calibrated)
        ]
        self.are_untempered = 0 < len(self.tempered) < len(runs)
        if self.are_untempered and all("ece" in table for table in tables.values()):
            older = [name for name in self.tempered if "untempered_ece" not in tables[name]]
            consequence = f"Evaluate {', '.join(older)} again" if older else "So all are scored without one"
            self.notes.append(f"Only {', '.join(self.tempered)} has a temperature. {consequence}.")
        levels = {run.interval_level for run in runs.values()}
        if len(calibrated) < len(runs) or len(levels) > 1:
            left_out |= {"interval_coverage", "interval_width", "dice_bound_coverage"}
            if calibrated:
                self.notes.append("The intervals are left out, since the runs are not all calibrated at one level.")
        settings = [cohort.run.record.get("settings", {}) for cohort in runs.values()]
        if len({stated.get("surface_tolerance", 1.0) for stated in settings}) > 1:
            left_out.add("surface_dice")
            self.notes.append("The surface Dice is left out, since its tolerances differ.")
        if len({str(re.findall(r"min_dice=([\d.]+)", str(stated.get("measuring")))) for stated in settings}) > 1:
            left_out |= {"accepted", "wrongly_accepted"}
        if any(len(run.names) - sum("+" in label for label in run.names) > self._num_plain for run in runs.values()):
            left_out |= set(_OF_CASES)
            self.notes.append("Scores of whole cases are left out, since the runs do not have the same structures.")
        return left_out

    @property
    def _num_plain(self) -> int:
        """The number of shared structures that are no unions."""
        return sum("+" not in next(iter(labels.values())) for labels in self.structures.values())

    def _note_other_truths(self) -> None:
        for structure, labels in self.structures.items():
            truths = self._across({name: run.true_sizes[labels[name]] for name, run in self.runs.items()})
            # A model may be scored on a resampled label.
            differs = truths.max(axis=1) - truths.min(axis=1) > 0.05 * truths.max(axis=1)
            if differs.any():
                self.notes.append(
                    f"In {differs.sum()} case(s) the true size of {structure} differs between the runs. Were they "
                    "scored against the same labels?"
                )
                return

    def _add_columns(self, score: Score, tables: Mapping[str, pd.DataFrame], columns: Mapping[str, str]) -> None:
        paths = {name: cohort.run.table_path("scores") for name, cohort in self.runs.items()}
        if all(columns[name] in table for name, table in tables.items()):
            values = {name: numbers_in(table, columns[name], paths[name]) for name, table in tables.items()}
            self.scores[score] = self._across(values)

    def _across(self, values: Mapping[str, pd.Series]) -> pd.DataFrame:
        return pd.DataFrame({name: of_run.reindex(self.cases) for name, of_run in values.items()})


def _shared_cases(runs: Mapping[str, Cohort]) -> pd.Index:
    first, *others = runs.values()
    shared = first.cases.index
    for cohort in others:
        if not cohort.cases.index.isin(shared).any():
            raise InputError(
                f"{cohort.run.output_dir}: shares no case with the run(s) before it. Its cases are named like "
                f"{cohort.cases.index[0]}, and theirs like {shared[0]}. Run all models on one list of cases."
            )
        shared = shared.intersection(cohort.cases.index)
    return shared


def _shared_structures(runs: Mapping[str, Cohort]) -> dict[str, dict[str, str]]:
    """Return each structure's label in every run. Names match them if the runs share a real one, and else labels."""
    label_of = {
        name: {plain_name(text) or f"label{label}": label for label, text in run.names.items()}
        for name, run in runs.items()
    }
    (first_name, first), *_ = runs.items()
    keys = [key for key in label_of[first_name] if all(key in of_run for of_run in label_of.values())]
    if any(not re.fullmatch(r"label\d+", key) and "+" not in label_of[first_name][key] for key in keys):
        return {first.names[label_of[first_name][key]]: {name: label_of[name][key] for name in runs} for key in keys}
    labels = [label for label in first.names if all(label in run.names for run in runs.values())]
    if not labels:
        names = "; ".join(", ".join(run.names.values()) for run in runs.values())
        raise InputError(f"The runs share no structure ({names}). Give them the same names with --labels.")
    names_of = {label: [run.names[label] for run in runs.values()] for label in labels}
    return {
        next((text for text in texts if text != f"label {label}"), texts[0]): dict.fromkeys(runs, label)
        for label, texts in names_of.items()
    }
