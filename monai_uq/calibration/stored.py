"""Reading a stored calibration, and migrating those of earlier releases."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from scipy.special import expit

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain, to_plain
from monai_uq.base.settings import MODEL, CalibrationKey
from monai_uq.calibration import ejection
from monai_uq.calibration.acceptance import PATIENTS_NEEDED, Acceptance
from monai_uq.calibration.dice import DiceEstimator
from monai_uq.calibration.dice_curves import DiceCurve
from monai_uq.calibration.familiarity import Familiarity
from monai_uq.calibration.fit import CASE, Bounds
from monai_uq.calibration.intervals import IntervalRule
from monai_uq.calibration.limits import DiceLimits
from monai_uq.calibration.verdict_fit import VerdictFit
from monai_uq.prediction.confidence import expected_by_default
from monai_uq.uncertainty import changes
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL

FORMAT_VERSION = 2
FILE_NAME = "calibration.json"

_Stored = TypeVar("_Stored")


def read_stored(file: Path, kind: type[_Stored]) -> _Stored:
    """Return the content of a ``calibration.json`` of any format, checked against the type that it becomes."""
    try:
        content = from_plain(json.loads(file.read_bytes(), parse_constant=str), dict[str, object])
        version = from_plain(content.get("format_version"), int)
        if version > FORMAT_VERSION:
            raise InputError(f"{file}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")
        content = upgraded(content)
        if MODEL not in from_plain(content.get("key", {}), CalibrationKey):
            raise ValueError("it names no model")
        return from_plain(content, kind)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file}: cannot be read as a calibration ({error}). Give the calibration.json that monai-uq calibrate "
            "has written."
        ) from error


@dataclass
class _FirstDice:
    """The expected Dice of format 1. Its ``curves`` are logistic in the logit of the soft Dice."""

    curves: dict[str, list[float]]
    known_values: list[int]
    error_factors: Bounds

    def upgraded(self) -> DiceEstimator:
        """Return the curves as fine tables. Their last weights, for size and shape, misled at other sites."""
        logits = np.linspace(math.log(0.01 / 0.99), math.log(0.995 / 0.005), 2000)
        curves = {
            name: DiceCurve(expit(logits).tolist(), (ceiling * expit(offset + slope * logits)).tolist())
            for name, (ceiling, offset, slope, *_) in self.curves.items()
        }
        return DiceEstimator(curves, self.known_values)


@dataclass
class _FirstAcceptance:
    soft_dices: list[float]
    dices: list[float]
    weights: list[float]


@dataclass
class _FirstVerdicts:
    """The verdicts of format 1."""

    num_patients: int = 0
    confidence: float | None = None
    familiarity: Familiarity | None = None
    dice: _FirstDice | None = None
    acceptance: _FirstAcceptance | None = None
    unions: "dict[str, _FirstVerdicts]" = field(default_factory=dict)

    def upgraded(self, always_present: list[int] | None = None) -> VerdictFit:
        first, acceptances = self.acceptance, {}
        if first and self.num_patients >= PATIENTS_NEEDED:
            acceptances[CASE] = Acceptance(first.soft_dices, first.dices, first.weights)
        return VerdictFit(
            self.num_patients,
            always_present,
            familiarity=self.familiarity,
            dice=self.dice.upgraded() if self.dice else None,
            limits=DiceLimits(self.dice.error_factors if self.dice else {}, acceptances, by_soft_dice=True),
            surest=max(first.soft_dices) if first else 1.0,
            unions={union: own.upgraded() for union, own in self.unions.items()},
        )


@dataclass
class _FirstFit:
    """The one fit of format 1, which stood under "segmentation" or "surface"."""

    interval_factors: dict[str, float] = field(default_factory=dict)
    interval_level: float = INTERVAL_LEVEL
    key: CalibrationKey = field(default_factory=dict)
    verdicts: _FirstVerdicts = field(default_factory=_FirstVerdicts)
    margins: dict[str, object] = field(default_factory=dict)
    measure_factors: dict[str, float] = field(default_factory=dict)
    temperature: float = 1.0
    outline_length: float | None = None
    always_present: list[int] | None = None
    source: str = ""
    spread_grid: str = "network"
    constant_unit: str = ""
    variance_scale: float = 1.0
    radius_factors: list[float] | None = None
    constant_variance: float | None = None
    num_members: int | None = None

    def factors(self, prefix: str, scale: float = 1.0) -> dict[str, float]:
        """Return the factors whose names begin so, by the rest of their names."""
        named = self.interval_factors.items()
        return {name.removeprefix(prefix): scale * factor for name, factor in named if name.startswith(prefix)}

    def rule_of_presence(self) -> list[int] | None:
        """Format 1 set aside each case that lacked any of 2 to 16 structures, but did not store that rule."""
        dice, acceptance = self.verdicts.dice, self.verdicts.acceptance
        if self.always_present is None or not (dice and acceptance and min(acceptance.soft_dices) < 0):
            return self.always_present
        return sorted({*self.always_present, *expected_by_default(dice.known_values, are_exclusive=True)})


def upgraded(stored: dict[str, object]) -> dict[str, object]:
    """Return a calibration from a file or from weights in the present format. Weights did not state format 1."""
    if stored.get("format_version", 1) != 1:
        return stored
    first = from_plain(stored.get("segmentation") or stored.get("surface"), _FirstFit)
    in_key = {"unit": first.constant_unit, "source": first.source, "num_members": first.num_members}
    # A surface's factors multiplied its scaled standard deviation, and now multiply its own.
    scale, level = math.sqrt(first.variance_scale), first.interval_level
    vertices = {
        "variance_scale": first.variance_scale,
        "radius_factors": first.radius_factors,
        "constant_variance": first.constant_variance or math.nan,
        "interval_factors": {f"area_{name}": factor for name, factor in first.factors("area_").items()},
        "interval_level": level,
    }
    return {
        "key": {name: part for name, part in in_key.items() if part} | first.key,
        "guarantee": {"level": level, "confidence": first.verdicts.confidence or CONFIDENCE},
        "probabilities": {"temperature": first.temperature, "outline_length": first.outline_length},
        "sizes": {
            "rules": _plain_rules(first.factors("volume_", scale), has_spread=not first.constant_unit),
            "spread_on_input": first.spread_grid == "input" and not first.constant_unit,
        },
        "measures": {"rules": _plain_rules(first.measure_factors)},
        "ejection": {"rule": _plain_rules(first.factors(ejection.NAME, scale)).get("")},
        "changes": {"factors": first.factors(changes.PREFIX)},
        "verdicts": to_plain(first.verdicts.upgraded(first.rule_of_presence())),
        "margins": first.margins,
        "surface": {"vertices": vertices if first.radius_factors else None},
        "cases": stored.get("cases", []),
        "predictions": stored.get("predictions", "held out"),
    }


def _plain_rules(factors: dict[str, float], has_spread: bool = True) -> dict[str, object]:
    """Return the rules of intervals that reach to either side by a factor, times the spread if there is one."""
    largest_spread = 1.0 if has_spread else None
    return {name: to_plain(IntervalRule(own, own, largest_spread=largest_spread)) for name, own in factors.items()}
