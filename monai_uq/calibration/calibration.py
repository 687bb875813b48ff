"""What labelled cases have shown of one model, as one object."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import get_type_hints

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain, to_plain
from monai_uq.base.settings import MODEL, CalibrationKey, digest
from monai_uq.calibration.change import ChangeFit
from monai_uq.calibration.ejection import EjectionFit
from monai_uq.calibration.fit import Cohort, Fit, LabelledCase, Note
from monai_uq.calibration.lesions import LesionFit
from monai_uq.calibration.margins import MarginFit
from monai_uq.calibration.measures import MeasureFit
from monai_uq.calibration.patients import PatientTags
from monai_uq.calibration.probabilities import ProbabilityFit
from monai_uq.calibration.sizes import SizeFit
from monai_uq.calibration.stored import FILE_NAME, FORMAT_VERSION, read_stored, upgraded
from monai_uq.calibration.surface import SurfaceFit
from monai_uq.calibration.verdict_fit import VerdictFit
from monai_uq.cases.case import Case
from monai_uq.cases.patients import patient_numbers
from monai_uq.io.tables import write_json
from monai_uq.prediction.evidence import Evidence
from monai_uq.uncertainty.conformal import Guarantee

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseNotes:
    """All that a calibration keeps of one case until it is fitted.

    Attributes:
        key: of its prediction, with the unit of its sizes.
        present: the label values that the user says every scan holds, or else those that its truth holds.
        of_fits: each fit's own note as plain values, by the name of its class.
    """

    key: CalibrationKey
    present: list[int]
    evidence: Evidence
    of_fits: dict[str, object]

    @classmethod
    def of(cls, labelled: LabelledCase) -> "CaseNotes":
        prediction, present = labelled.prediction, labelled.options.always_present
        if present is None:
            present = [region.value for region in prediction.regions if any(labelled.comparison.true_sizes(region))]
        of_fits = {fit.__name__: to_plain(fit.note(labelled)) for fit in _fits().values()}
        return cls(
            prediction.key | {"unit": prediction.grid.size_name}, list(present), Evidence.of(prediction), of_fits
        )

    def of_fit(self, fit: type[Fit[Note]]) -> Note:
        return from_plain(self.of_fits[fit.__name__], get_type_hints(fit.note)["return"])


def cohort_of(notes: Sequence[CaseNotes], cases: Sequence[Case], guarantee: Guarantee) -> Cohort:
    """Fit the rule of what every scan holds, and judge the calibration's own cases by it."""
    always_present, number_of = sorted(set.intersection(*(set(note.present) for note in notes))), patient_numbers(cases)
    have_failed = [note.evidence.expecting(always_present).has_failed for note in notes]
    return Cohort(cases, [number_of[case.name] for case in cases], guarantee, always_present, have_failed)


@dataclass(frozen=True, repr=False)
class Calibration:
    """Calibration of one model: its intervals, temperature, expected Dice and decisions.

    With its defaults, it promises nothing.

    :func:`calibrate` writes one, and :meth:`read` opens it. Every argument ``calibration`` takes the path or this.

    Attributes:
        key: what the predictions were made with. It holds for no others.
        guarantee: the ``level`` of its intervals, margins and Dice bounds, and the ``confidence`` of reaching that.
        probabilities: the ``temperature``, and the ``outline_length``.
        sizes, measures, ejection, changes: the rules of those intervals.
        verdicts: what the expected Dice, the familiarity and the decision are made from.
        margins: the ``depths`` of the margins.
        lesions: the ``rules`` of each structure's ``p_true``, ``p_missed`` and number of lesions.
        surface: the regions around a surface's ``vertices``.
        cases, patients: salted hashes, by which an evaluation leaves out those who made it.
        predictions: "held out" if the model itself predicted them, or "cross-validation".
        num_began_as_outline: of its cases, those whose label is a model's outline that a reader has reviewed.
        origin: its file, for messages.
        is_carried: whether it came with the weights. It is then left out where it does not fit, and else refused.

    Example:
        >>> fitted = Calibration.read("fit/calibration.json")
        >>> print(fitted)
        >>> assert fitted.guarantee.level == 0.5
    """

    key: CalibrationKey = field(default_factory=dict)
    guarantee: Guarantee = field(default_factory=Guarantee)
    probabilities: ProbabilityFit = field(default_factory=ProbabilityFit)
    sizes: SizeFit = field(default_factory=SizeFit)
    measures: MeasureFit = field(default_factory=MeasureFit)
    ejection: EjectionFit = field(default_factory=EjectionFit)
    changes: ChangeFit = field(default_factory=ChangeFit)
    verdicts: VerdictFit = field(default_factory=VerdictFit)
    margins: MarginFit = field(default_factory=MarginFit)
    lesions: LesionFit = field(default_factory=LesionFit)
    surface: SurfaceFit = field(default_factory=SurfaceFit)
    cases: list[str] = field(default_factory=list)
    patients: PatientTags = field(default_factory=PatientTags)
    predictions: str = "held out"
    num_began_as_outline: int = 0
    origin: str = field(default="The calibration", compare=False)
    is_carried: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        count, guarantee = self.verdicts.num_patients, self.guarantee
        lines = {
            "intervals of labels": ", ".join(self.sizes.rules) or "none",
            "margins of labels": ", ".join(self.margins.depths) or "none",
            "lesions of labels": ", ".join(label for label, own in self.lesions.rules.items() if own.found) or "none",
            "temperature": f"{self.probabilities.temperature:.3g}",
            "verdicts": ", ".join(self.verdicts.abilities) or "none",
        }
        if self.num_began_as_outline:
            lines["labels that began as a model's outline, and flatter it"] = str(self.num_began_as_outline)
        head = f"Calibration of {count or 'an unknown number of'} patients ({self.predictions})"
        head += f", at the level {guarantee.level:g} with a confidence of {guarantee.confidence:g}"
        return "\n".join([head, *(f"  {name}: {text}" for name, text in lines.items())])

    @classmethod
    def fit(cls, notes: Sequence[CaseNotes], cohort: Cohort, hashes: list[str], predictions: str) -> "Calibration":
        """Fit every part to the notes of a cohort's cases, which have these ``hashes``."""
        fits = {name: fit.fit([note.of_fit(fit) for note in notes], cohort) for name, fit in _fits().items()}
        calibration = replace(cls(), **fits)  # type: ignore[arg-type]
        sizes = (own for note in notes for own in note.of_fit(SizeFit).found.values())
        if not (any(any(own.truths) for own in sizes) or calibration.surface.vertices):
            raise InputError(
                f"No structure was both found and labelled in any of the {len(notes)} case(s). Check that the labels "
                "have the model's values, and that the model works on these scans."
            )
        # Multiples of a model's own spread hold in any unit that they were fitted in.
        has_one_unit = len({note.key["unit"] for note in notes}) == 1
        key = {name: value for name, value in notes[0].key.items() if name != "unit" or has_one_unit}
        patients = PatientTags.of(cohort.cases, salt=digest(hashes)[:16])
        return replace(
            calibration, key=key, guarantee=cohort.guarantee, cases=hashes, patients=patients, predictions=predictions
        )

    @classmethod
    def read(cls, path: PathLike) -> "Calibration":
        """Open a ``calibration.json`` of any release, or the folder that holds one."""
        file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        return replace(read_stored(file, cls), origin=str(file))

    def write(self, path: Path) -> None:
        write_json(self.to_stored(), path)

    @classmethod
    def of_weights(cls, stored: dict[str, object]) -> "Calibration | None":
        """Return the one in a ``ModelSpec``'s ``calibration``, if there is any."""
        if not any(stored.values()):
            return None
        return replace(from_plain(upgraded(stored), cls), origin="The calibration in the weights", is_carried=True)

    def for_weights(self) -> dict[str, object]:
        """Return it for a ``ModelSpec``. There it lies beside the tensors and their split, so it names neither."""
        return replace(self, key={name: part for name, part in self.key.items() if name != MODEL}, cases=[]).to_stored()

    def to_stored(self) -> dict[str, object]:
        plain = from_plain(to_plain(self), dict[str, object])
        del plain["origin"], plain["is_carried"]
        return {"format_version": FORMAT_VERSION} | plain

    def differences(self, key: CalibrationKey) -> list[str]:
        """Say in words each part of a key that it knows too, and in which the two differ."""
        found = []
        for name in (name for name in self.key if name in key and self.key[name] != key[name]):
            is_short = all(len(str(own[name])) < 30 for own in (self.key, key))
            found.append(f"{name} {self.key[name]}, not {key[name]}" if is_short else f"other {name}")
        return found

    def fitting(self, key: CalibrationKey) -> "Calibration | None":
        """Return it if it holds for predictions with this key. Otherwise it is refused or, if carried, left out."""
        found = "; ".join(self.differences(key))
        if not found:
            return self
        if self.is_carried:
            _warn_once(found)
            return None
        theirs, ours = (str(own.get(MODEL, "")) for own in (self.key, key))
        if "second opinion" in theirs and theirs != ours and ours.startswith(theirs.partition(", and the")[0]):
            raise InputError(
                f"{self.origin}: was made with the second opinion of an audit. Give the folder of that same audit as "
                "--second_opinion, or calibrate again."
            )
        if theirs and ours and theirs != ours:
            which = f"{theirs}, but this is {ours}" if " " in theirs + ours else "other weights or folds"
            raise InputError(
                f"{self.origin}: is the calibration of another model ({which}). Calibrate this one with monai-uq "
                "calibrate, or leave out the calibration."
            )
        theirs, ours = (str(own.get("identity", "")) for own in (self.key, key))
        if theirs and ours and theirs != ours:
            raise InputError(
                f"{self.origin}: is the calibration of the model {theirs!r}, but this is {ours!r}. If both have the "
                f"same weights or come from the same tool, pass --identity {theirs!r}. Otherwise calibrate this one."
            )
        raise InputError(
            f"{self.origin}: was made with {found}, and holds for nothing else. Use the settings that it was made "
            "with, calibrate with these, or leave out the calibration."
        )


def open_calibration(given: "Calibration | PathLike", key: CalibrationKey) -> Calibration:
    """Return a calibration that the user has named, once it is known to fit a model with this key."""
    if not isinstance(given, Calibration | str | os.PathLike):
        raise InputError(
            f"The calibration is a {type(given).__name__}. Give its path, such as calibrate(...).calibration."
        )
    calibration = given if isinstance(given, Calibration) else Calibration.read(given)
    calibration.fitting(key)
    return calibration


@lru_cache(maxsize=1)
def _fits() -> dict[str, type[Fit]]:
    """Return the class of each of a calibration's fields that is a fit, by the field's name."""
    return {name: kind for name, kind in get_type_hints(Calibration).items() if Fit in getattr(kind, "__mro__", ())}


@lru_cache(maxsize=1)
def _warn_once(difference: str) -> None:
    logger.warning("The calibration was made with %s, so it is left out. Calibrate with these settings.", difference)
