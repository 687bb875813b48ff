"""Which files each case of a run was made from, so that the viewer finds its scan again, also after a move."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path
from monai_uq.cases.case import Case
from monai_uq.io.receipts import RECEIPTS_FOLDER, read_versioned

FORMAT_VERSION = 1


@dataclass(frozen=True)
class InputFile:
    """A scan or a label, where it was during the run.

    Attributes:
        size: in bytes, or None for a folder and where it was not recorded.
        output_dir: where the run was then.
    """

    path: Path
    size: int | None = None
    output_dir: Path | None = None

    def find(self, output_dir: Path, moved_to: Path | None = None) -> Path:
        """Return its place below ``moved_to``, or where it lies if it has moved with the run, or where it was.

        A file of another size is another scan, whatever its name.
        """
        path = self.path
        places = [moved_to.joinpath(*path.parts[start:]) for start in range(1, len(path.parts))] if moved_to else []
        if self.output_dir and self.output_dir.anchor == path.anchor:
            places.append(output_dir.resolve() / os.path.relpath(path, self.output_dir))
        found = list(filter(os.path.exists, [*places, path]))
        if not found:
            raise InputError(f"{path}: is no longer there. If it has moved, give its new folder with --images.")
        for place in found:
            if self.size in (None, place.stat().st_size):
                return place
        raise InputError(f"{found[0]}: has changed since the run. Restore it, or predict the case again.")


@dataclass(frozen=True)
class CaseInputs:
    """What one case was made from.

    Attributes:
        labels: one for each rater.
        phase: the volume that was taken of a series in time.
        regions: for a structure that spans several values of the label file, those values by its label.
    """

    images: list[InputFile] = field(default_factory=list)
    labels: list[InputFile] = field(default_factory=list)
    phase: int | None = None
    regions: dict[str, list[int]] = field(default_factory=dict)


def inputs_path(output_dir: Path) -> Path:
    return output_dir / RECEIPTS_FOLDER / ".inputs.json"


def write_inputs(entries: Mapping[str, Mapping[str, Any]], cases: Mapping[str, Case], output_dir: Path) -> None:
    """A pipeline of the user's own lists no ``cases``. The "source" of an entry then stands for its image."""
    described = {}
    for name, entry in entries.items():
        case = cases.get(name, Case(name))
        described[name] = {
            "images": _describe(case.images) or _describe(entry.get("source")),
            "labels": _describe(case.labels),
            "phase": case.phase,
            "regions": entry.get("regions", {}),
        }
    content = {"format_version": FORMAT_VERSION, "output_dir": str(output_dir.resolve()), "cases": described}
    with atomic_path(inputs_path(output_dir)) as partial:
        partial.write_text(json.dumps(content), encoding="utf-8")


def read_inputs(output_dir: Path) -> dict[str, CaseInputs]:
    """Return the inputs of each case by its name."""
    stored = read_versioned(inputs_path(output_dir), FORMAT_VERSION)
    if not stored:
        return _inputs_of_evaluation(output_dir)
    inputs = {}
    for name, case in stored["cases"].items():
        images, labels = (
            [InputFile(Path(file["path"]), file["bytes"], Path(stored["output_dir"])) for file in case[key]]
            for key in ("images", "labels")
        )
        inputs[name] = CaseInputs(images, labels, case.get("phase"), case.get("regions", {}))
    return inputs


def _describe(paths: Any) -> list[dict[str, Any]]:
    """Of one path or several. What is already loaded has none."""
    listed = paths if isinstance(paths, list | tuple) else [paths]
    files = [Path(path).absolute() for path in listed if isinstance(path, str | os.PathLike) and Path(path).exists()]
    return [{"path": str(file), "bytes": file.stat().st_size if file.is_file() else None} for file in files]


def _inputs_of_evaluation(output_dir: Path) -> dict[str, CaseInputs]:
    """Version 0.1.0 recorded the scans of an evaluation alone."""
    inputs = {}
    for case in read_versioned(output_dir / "evaluation.json", 1).get("cases", ()):
        images, labels = (
            [InputFile(output_dir.absolute() / case[key])] if key in case else [] for key in ("image", "label")
        )
        inputs[case["case"]] = CaseInputs(images, labels)
    return inputs
