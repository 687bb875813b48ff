"""A calibration as one JSON document, or as weights carry it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jsonschema
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.calibration.key import MODEL, differences
from monai_uq.calibration.margins import MarginFit
from monai_uq.calibration.patients import PatientTags
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.verdict import VerdictFit
from monai_uq.io.tables import write_json
from monai_uq.prediction.confidence import expected_by_default
from monai_uq.shapes.calibration import SurfaceCalibration

FORMAT_VERSION = 2
FILE_NAME = "calibration.json"
Fit = SegmentationCalibration | SurfaceCalibration

_KINDS: dict[str, Any] = {"segmentation": SegmentationCalibration, "surface": SurfaceCalibration}
_POSITIVE = {"type": "number", "exclusiveMinimum": 0}
_FIT_SCHEMA = {
    "type": "object",
    "required": ["key", "interval_level", "interval_factors"],
    "properties": {
        "key": {"type": "object", "required": [MODEL]},
        "interval_level": _POSITIVE | {"exclusiveMaximum": 1},
        "interval_factors": {"type": "object", "additionalProperties": {"type": "number", "minimum": 0}},
        "temperature": _POSITIVE,
        "variance_scale": _POSITIVE,
        "num_cases": {"type": "integer"},
        "outline_length": {"type": ["number", "null"], "exclusiveMinimum": 0},
        "measure_factors": {"type": "object", "additionalProperties": {"type": "number", "minimum": 0}},
        "margins": {"properties": {"depths": {"additionalProperties": {"type": "number", "minimum": 0}}}},
        "verdicts": {"type": "object"},
    },
}
_SCHEMA = {
    "type": "object",
    "required": ["format_version", "cases"],
    "oneOf": [{"required": [kind]} for kind in _KINDS],
    "properties": {"format_version": {"type": "integer"}, "cases": {"type": "array", "items": {"type": "string"}}}
    | dict.fromkeys(_KINDS, _FIT_SCHEMA),
}


@dataclass(frozen=True)
class Calibration:
    """A fit, and what is known of its cases.

    Attributes:
        cases: their salted hashes, by which an evaluation leaves them out.
        predictions: "held out" if the model itself predicted them, or "cross-validation".
        patients: by which it leaves out their other scans too.
        path: the file that the user has named. Such a calibration is refused where it does not fit.
    """

    fit: Fit
    cases: Sequence[str] = field(default_factory=list)
    predictions: str = "held out"
    patients: PatientTags = field(default_factory=PatientTags)
    path: Path | None = None

    @classmethod
    def of_weights(cls, stored: Mapping[str, Any]) -> "Calibration | None":
        """From a ``ModelSpec``'s ``calibration``."""
        patients = PatientTags(**stored.get("patients", {}))
        fits = (fit(**_migrated(stored[kind])) for kind, fit in _KINDS.items() if stored.get(kind))
        return next((cls(fit, patients=patients) for fit in fits), None)

    def for_weights(self) -> dict[str, Any]:
        """For a ``ModelSpec``. It lies beside the tensors, so it need not say which they are."""
        key = {name: value for name, value in self.fit.key.items() if name != MODEL}
        return {self._kind: asdict(replace(self.fit, key=key)), "patients": asdict(self.patients)}

    @classmethod
    def read(cls, path: PathLike) -> "Calibration":
        """Of a ``calibration.json``, or of the folder that holds it."""
        file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        fix = "Give the calibration.json that monai-uq calibrate has written."
        try:
            content = json.loads(file.read_bytes(), parse_constant=str)
            version = content.get("format_version") if isinstance(content, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise InputError(f"{file}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")
            jsonschema.validate(content, _SCHEMA)
            kind = next(kind for kind in _KINDS if kind in content)
            fields = content[kind]
            if fields.get("constant_variance", 0) is None:
                fields["constant_variance"] = math.nan
            VerdictFit.from_plain(fields.get("verdicts", {}))
            MarginFit(**fields.get("margins", {}))
            fit, patients = _KINDS[kind](**_migrated(fields)), PatientTags(**content.get("patients", {}))
            return cls(fit, content["cases"], content.get("predictions", cls.predictions), patients)
        except InputError:
            raise
        except jsonschema.ValidationError as error:
            cause = f"{error.json_path}: {error.message}" if len(error.message) < 200 else "it holds no fit"
            raise InputError(f"{file}: is no calibration ({cause}). {fix}") from error
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{file}: cannot be read as a calibration ({error}). {fix}") from error

    def write(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "predictions": self.predictions}
        members = {"cases": sorted(self.cases), "patients": asdict(self.patients)}
        write_json(header | {self._kind: asdict(self.fit)} | members, path)

    def require_fit(self, key: Mapping[str, Any]) -> None:
        """Refuse predictions that were made in another way, if the user has named this calibration."""
        theirs, ours = self.fit.key.get("identity"), key.get("identity")
        if theirs and ours and theirs != ours and self.path:
            raise InputError(
                f"{self.path}: is the calibration of the model {theirs!r}, but this is {ours!r}. If both have the same "
                f"weights or come from the same tool, pass --identity {theirs!r}. Otherwise calibrate this one."
            )
        found = differences(self.fit.whole_key, key)
        if found and self.path:
            raise InputError(
                f"{self.path}: was made with {'; '.join(found)}, and holds for nothing else. Use the settings that it "
                "was made with, calibrate with these, or leave out the calibration."
            )

    @property
    def _kind(self) -> str:
        return next(kind for kind, fit in _KINDS.items() if isinstance(self.fit, fit))


def _migrated(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A fit of format 1 set aside each case that lacked any of 2 to 16 structures, but did not store that rule."""
    verdicts = fields.get("verdicts") or {}
    dice, acceptance = verdicts.get("dice") or {}, verdicts.get("acceptance") or {}
    if "has_seen_failures" not in dice or "always_present" not in fields or min(acceptance["soft_dices"]) >= 0:
        return dict(fields)
    rule = {*(fields["always_present"] or ()), *expected_by_default(dice["known_values"], True)}
    return {**fields, "always_present": sorted(rule)}
