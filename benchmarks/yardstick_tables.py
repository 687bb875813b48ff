"""The yardstick's figures, from the tables of finished runs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import pandas as pd
from measuring import print_table

import monai_uq
from monai_uq.base.choices import Score
from monai_uq.base.grid import UNITS
from monai_uq.cases.patients import patient_of
from monai_uq.io.images import read_image

# 1 for a raw score that rises with the Dice, and -1 for a doubt.
RAW_SCORES = dict.fromkeys((*get_args(Score), "aleatoric", "epistemic"), -1)
RAW_SCORES |= dict.fromkeys(("pairwise_dice", "confidence", "soft_dice"), 1)
EJECTION, CAVITY = "ejection_fraction_percent", "3"


@dataclass(frozen=True)
class Scored:
    """An evaluation, with the calibration and the threshold that judged its cases."""

    title: str
    run: monai_uq.Run
    calibration: monai_uq.Calibration
    min_dice: float

    @cached_property
    def cases(self):
        """Its cases.csv, with each case's true "dice", and whether its bound "holds"."""
        scores, cases = (self.run.table(name).set_index("case") for name in ("scores", "cases"))
        return cases.assign(dice=scores["verdict_dice"], holds=scores["dice_bound_coverage"])

    @cached_property
    def measures(self):
        """By its title, the value, the interval and the truth of each measure, with a row for each case and rater."""
        rows = self.run.table("structures")
        size = next(name for name in UNITS if name in rows)
        names = {size: "value", f"{size}_low": "low", f"{size}_high": "high", f"true_{size}": "true"}
        rows = rows.rename(columns=names | {f"{size}_spread": "spread"})
        rows = rows.assign(plain=rows["label"].map(self.calibration.sizes.plain_factors) * rows["spread"])
        if any(len(case.labels) > 1 for case in self.run.cases):
            # The tables hold only the raters' mean, which errs less than any of them.
            assert size == "pixels", "Raters' sizes are counted in pixels, for one structure."
            of_raters = {
                case.name: [int((read_image(path) > 0).sum()) for path in case.labels] for case in self.run.cases
            }
            rows = (
                rows.assign(true=rows["case"].map(of_raters)).explode("true", ignore_index=True).astype({"true": float})
            )
        rows = rows.dropna(subset="true")
        measures = {f"{name}, {UNITS[size]}": own for name, own in rows.groupby("structure", sort=False)}
        return measures | ({"Ejection fraction, points": self._fractions(rows)} if EJECTION in self.cases else {})

    def _fractions(self, rows):
        patients = {case.name: patient_of(case) for case in self.run.cases}
        cavities = rows[rows["label"] == CAVITY].set_index("case")["true"].groupby(patients)
        names = {EJECTION: "value", f"{EJECTION}_low": "low", f"{EJECTION}_high": "high"}
        fractions = self.cases[list(names)].rename(columns=names).groupby(patients).first()
        fractions = fractions.assign(true=100 * (1 - cavities.min() / cavities.max()), plain=math.nan)
        return fractions[cavities.size() > 1].rename_axis("case").reset_index()


def share(flags):
    flags = pd.Series(flags, dtype=float).dropna()
    return f"{flags.mean():.1%}" if len(flags) else ""


def count(flags):
    return f"{sum(flags)} of {len(flags)}" if len(flags) else ""


def figure(value, form=".3f"):
    return format(value, form) if math.isfinite(value) else ""


def amount(value):
    return figure(value, ".0f" if value >= 100 else "#.3g")


def with_interval(measure):
    """Return the rows that have an interval, with its "width" and whether it "holds"."""
    given = measure.dropna(subset="low")
    return given.assign(width=given["high"] - given["low"], holds=given["true"].between(given["low"], given["high"]))


def hindsight(measure):
    """Return the width between the 5th and the 95th percentile of the signed errors."""
    low, high = (measure["value"] - measure["true"]).quantile([0.05, 0.95])
    return high - low


def interval_rows(scored):
    for title, measure in scored.measures.items():
        given = with_interval(measure)
        width, found = given["width"].mean(), given[given["value"] > 0].dropna(subset="plain")
        plain = (found["value"] + found["plain"] - (found["value"] - found["plain"]).clip(lower=0)).mean()
        yield [
            *(scored.title, title, measure["case"].nunique(), share(measure["low"].notna()), share(given["holds"])),
            *(amount(width), amount(hindsight(given)), figure(width / (hindsight(given) or math.nan), ".2f")),
            *(amount(found["width"].mean()), amount(plain)),
        ]


def dice_errors(scored, cases):
    """Return the mean absolute error of the expected Dice, of the constant and of the shifted soft Dice."""
    estimates, rivals = [cases["expected_dice"]], scored.calibration.verdicts.rivals
    if rivals:
        # A model that finds nothing believes that nothing is there.
        estimates += [rivals.constant, (cases["soft_dice"].fillna(1) + rivals.shift).clip(0, 1)]
    return [*(figure((estimate - cases["dice"]).abs().mean()) for estimate in estimates), "", ""][:3]


def spearman(figures, dices):
    """Return NaN unless every case has the figure, so that all rivals rank the same cases."""
    can_rank = figures.notna().all() and figures.nunique() > 1 and dices.nunique() > 1
    return figures.rank().corr(dices.rank()) if can_rank else math.nan


def dice_row(scored):
    cases = scored.cases.dropna(subset="expected_dice")
    ranks = {name: sign * spearman(cases[name], cases["dice"]) for name, sign in RAW_SCORES.items() if name in cases}
    ranks = pd.Series(ranks, dtype=float).dropna()
    return [
        *(scored.title, figure(scored.cases["dice"].mean()), share(scored.cases["expected_dice"].notna())),
        *dice_errors(scored, cases),
        figure(spearman(cases["expected_dice"], cases["dice"]), ".2f"),
        f"{ranks.max():.2f} ({ranks.idxmax()})" if len(ranks) else "",
        *(share(scored.cases["expected_dice_low"].notna()), share(scored.cases["holds"])),
    ]


def decision_row(scored):
    cases = scored.cases
    is_bad, to_review = cases["dice"] < scored.min_dice, cases["decision"] != "accept"
    caught, by_confidence = (is_bad & to_review).sum(), is_bad[cases["confidence"].sort_values(kind="stable").index]
    return [
        *(scored.title, scored.min_dice, len(cases), share(to_review), share(is_bad), count(to_review[is_bad])),
        share(by_confidence.cumsum().shift(fill_value=0) < caught),
        *(share(is_bad[~to_review]), share(is_bad & ~to_review), share(is_unfamiliar(cases)), share(cases["void"])),
    ]


def is_unfamiliar(cases):
    return cases["unfamiliar_in"].fillna("") != ""


def print_real(sets):
    print("Intervals on real scans. Hindsight is the range of the middle 90% of the same scans' signed errors.\n")
    head = ["Set", "Measure", "Cases", "With an interval", "Holds", "Width", "Hindsight", "Ratio"]
    rows = (row for scored in sets for row in interval_rows(scored))
    print_table([*head, "Width where found", "That of size ± q·spread"], rows)
    print("The expected Dice on real scans: its mean absolute error, and its rank correlation with the Dice.\n")
    head = ["Set", "Dice", "With an estimate", "Error", "Of a constant", "Of the shifted soft Dice", "Spearman"]
    print_table([*head, "Of the best raw score", "With a bound", "Bound holds"], map(dice_row, sets))
    print("Decisions on real scans. Hindsight reviews the least confident cases until it has caught as many.\n")
    head = ["Set", "Threshold", "Cases", "Reviewed", "Bad", "Bad ones caught", "Hindsight reviews"]
    print_table([*head, "Bad among the accepted", "Bad and accepted", "Unfamiliar", "Void"], map(decision_row, sets))


def print_biased(unbiased, biased):
    rows = []
    for title in unbiased.measures:
        given = [with_interval(scored.measures[title]) for scored in (unbiased, biased)]
        for scored, own in zip((unbiased, biased), given, strict=True):
            size, width = own["value"].mean() / own["true"].mean(), own["width"].mean()
            ratio = width / given[0]["width"].mean()
            figures = figure(size, ".2f"), share(own["holds"]), amount(width), figure(ratio, ".2f")
            rows.append([title, scored.title, len(own), *figures])
    print("A biased model: the nnU-Net's out-of-fold probabilities, with their threshold moved.\n")
    print_table(["Measure", "Model", "Cases", "Size over the truth", "Holds", "Width", "Ratio"], rows)


def degraded_row(scored):
    cases = scored.cases
    is_bad, is_accepted = cases["dice"] < scored.min_dice, cases["decision"] == "accept"
    sizes = [with_interval(measure) for measure in scored.measures.values() if "label" in measure]
    return [
        *(scored.title, len(cases), figure(cases["dice"].mean()), share(is_bad), share(cases["void"])),
        *(share(is_accepted), share(is_accepted & is_bad), count(pd.concat(sizes)["holds"]), share(cases["holds"])),
        *(share(cases["expected_dice"].notna()), *dice_errors(scored, cases.dropna(subset="expected_dice"))),
    ]


def print_degraded(sets):
    print("Degraded copies, with faults that no calibration sees. No promise is made for them.\n")
    head = ["Set", "Copies", "Dice", "Bad", "Void", "Accepted", "Bad and accepted", "Intervals hold", "Bound holds"]
    head += ["With an expected Dice", "Its error", "Of a constant", "Of the shifted soft Dice"]
    print_table(head, map(degraded_row, sets))


def print_foreign(runs):
    rows = []
    for title, run in runs.items():
        for kind, cases in run.table("cases").groupby("kind", sort=False):
            is_refused = cases["decision"] == ""
            rows.append([title, kind, count(cases["void"] | is_refused), count(cases["decision"] == "accept")])
    print("Foreign scans.\n")
    print_table(["Set", "Scans", "Void or refused", "Accepted"], rows)
