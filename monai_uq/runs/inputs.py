"""Which files each case of a run was made from, so that the viewer finds its scan again, also after a move."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from monai_uq.base.errors import InputError
from monai_uq.base.files import read_versioned, store_json
from monai_uq.runs.label_origin import began_as_outline
from monai_uq.runs.record import inputs_path

if TYPE_CHECKING:
    from monai_uq.cases.case import Case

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
            places.append(Path(os.path.normpath(output_dir.resolve() / os.path.relpath(path, self.output_dir))))
        found = list(filter(os.path.exists, [*places, path]))
        if not found:
            raise InputError(
                f"{path}: is no longer there. If it has moved, give its new folder with --images, or predict it again "
                "from there."
            )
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
        channels: the names of the model's input channels, where they are known.
        began_as_outline: whether a label is a model's outline that a reader has corrected or confirmed.
        label_names, label_regions: what the data set says of the values in ``labels``, as in a :class:`Case`.
    """

    images: list[InputFile] = field(default_factory=list)
    labels: list[InputFile] = field(default_factory=list)
    phase: int | None = None
    regions: dict[str, list[int]] = field(default_factory=dict)
    channels: list[str] = field(default_factory=list)
    began_as_outline: bool = False
    label_names: dict[int, str] = field(default_factory=dict)
    label_regions: dict[str, list[int]] = field(default_factory=dict)


class _StoredFile(TypedDict):
    path: str
    bytes: int | None


@dataclass(frozen=True)
class _StoredCase:
    images: list[_StoredFile]
    labels: list[_StoredFile]
    phase: int | None = None
    regions: dict[str, list[int]] = field(default_factory=dict)
    channels: list[str] = field(default_factory=list)
    began_as_outline: bool = False
    label_names: dict[int, str] = field(default_factory=dict)
    label_regions: dict[str, list[int]] = field(default_factory=dict)


class _StoredInputs(TypedDict):
    output_dir: str
    cases: dict[str, _StoredCase]


@dataclass(frozen=True)
class _StoredCaveats:
    caveats: list[str] = field(default_factory=list)


class _Manifest(TypedDict):
    cases: list[dict[str, object]]


def write_inputs(
    cases: Mapping[str, "Case"],
    regions: Mapping[str, Mapping[int, Sequence[int]]],
    output_dir: Path,
    channels: Sequence[str] = (),
    caveats: Sequence[str] = (),
) -> None:
    """Record the files of each case, the label values in its nested structures, and any caveats on the labels."""
    described = {
        name: {
            "images": _describe(case.images),
            "labels": _describe(case.labels),
            "phase": case.phase,
            "regions": regions[name],
            "channels": list(channels),
            "began_as_outline": began_as_outline(case.labels),
            "label_names": dict(case.label_names),
            "label_regions": dict(case.label_regions),
        }
        for name, case in cases.items()
    }
    content = {"format_version": FORMAT_VERSION, "output_dir": str(output_dir.resolve()), "cases": described}
    store_json(content | {"caveats": list(caveats)}, inputs_path(output_dir), indent=None)


def read_inputs(output_dir: Path) -> dict[str, CaseInputs]:
    """Return the inputs of each case by its name."""
    stored = read_versioned(inputs_path(output_dir), FORMAT_VERSION, _StoredInputs)
    if not stored:
        return _inputs_of_evaluation(output_dir)
    inputs = {}
    for name, case in stored["cases"].items():
        images, labels = (
            [InputFile(Path(file["path"]), file["bytes"], Path(stored["output_dir"])) for file in files]
            for files in (case.images, case.labels)
        )
        inputs[name] = replace(CaseInputs(**vars(case)), images=images, labels=labels)
    return inputs


def read_caveats(output_dir: Path) -> list[str]:
    """Return what a run has recorded about the labels that its figures rest on."""
    return (read_versioned(inputs_path(output_dir), FORMAT_VERSION, _StoredCaveats) or _StoredCaveats()).caveats


def _describe(paths: Sequence[Path]) -> list[_StoredFile]:
    files = [path.absolute() for path in paths if path.exists()]
    return [{"path": str(file), "bytes": file.stat().st_size if file.is_file() else None} for file in files]


def _inputs_of_evaluation(output_dir: Path) -> dict[str, CaseInputs]:
    """Version 0.1.0 recorded the scans of an evaluation alone."""
    inputs, manifest = {}, read_versioned(output_dir / "evaluation.json", 1, _Manifest)
    for case in manifest["cases"] if manifest else ():
        images, labels = (
            [InputFile(output_dir.absolute() / str(case[key]))] if key in case else [] for key in ("image", "label")
        )
        inputs[str(case["case"])] = CaseInputs(images, labels)
    return inputs
