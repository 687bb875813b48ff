"""The members of a folder of saved predictions: their files, what those hold, and whether they agree in it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, folded
from monai_uq.cases.descriptions import description_in, read_description
from monai_uq.cases.folders import find_dicom_labels
from monai_uq.io.dicom_files import dicom_label_at, is_dicom_file
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.images import image_stem, is_image_file
from monai_uq.io.label_tables import value_names
from monai_uq.io.labels import is_label_file, mask_files
from monai_uq.io.marks import mark_of
from monai_uq.io.pictures import is_picture
from monai_uq.io.segments import structures_in
from monai_uq.io.structure_names import describe_values, merge_names, name_key, plain_name
from monai_uq.models.nnunet_folder import nnunet_structures
from monai_uq.models.saved_forms import (
    Form,
    Structures,
    adds_up_to_one,
    is_whole,
    label_beside,
    read_stored,
    refuse_archive_of_nnunet_v1,
)
from monai_uq.models.saved_labels import SavedLabel, surveyed_labels
from monai_uq.models.saved_probabilities import classes_of_large_softmax

# A longer table, such as FreeSurfer's, is a catalogue: only the values that some file holds are structures.
_MAX_LISTED = 16
# What may follow a case's name in its prediction's.
_ENDINGS = ("_seg", "_pred", "_prob")
_NUM_NEIGHBOURS = 5


def holds_predictions(folder: Path) -> bool:
    return holds_arrays(folder) or any(find_dicom_labels(folder))


def holds_arrays(folder: Path) -> bool:
    """Return whether a folder holds predictions in any other format than DICOM."""
    files = (path for pattern in ("*", "*/*", "*/*/*", "*/*/*/*") for path in folder.glob(pattern))
    return any(path.suffix == ".npz" or is_label_file(path) for path in files)


@dataclass(frozen=True)
class Member:
    """A folder, and by case its file or its folder of masks.

    Attributes:
        holds_no_scans: whether the folder's other files may be taken for the predictions of other cases.
    """

    folder: Path
    paths: dict[str, Path]
    holds_no_scans: bool = False

    @classmethod
    def of(cls, folder: Path, cases: Sequence[Case], drawn: Mapping[str, Sequence[DicomLabel]]) -> "Member":
        """Find a folder's predictions by name, or among the DICOM files that ``drawn`` has for each case's series."""
        entries: dict[str, list[Path]] = {}
        for path in sorted(folder.iterdir()):
            if mask_files(path) if path.is_dir() else _is_prediction(path):
                entries.setdefault(folded(path.name if path.is_dir() else image_stem(path)), []).append(path)
        homes = [case.images[0].absolute().parent.name for case in cases]
        paths = {}
        for case, home in zip(cases, homes, strict=True):
            # Each s0001/ct.nii.gz may be known by its folder.
            names = [case.name, home] if len(set(homes)) == len(homes) and len(homes) > 1 else [case.name]
            names += [case.name + ending for ending in _ENDINGS]
            found = next((entries[folded(name)] for name in names if folded(name) in entries), None)
            # A folder of masks, such as our own, may hold a DICOM copy of them.
            has_masks = found and found[0].is_dir() and any(map(is_image_file, mask_files(found[0])))
            if case.name in drawn and not has_masks:
                found = _least_revised(drawn[case.name])
            if found:
                paths[case.name] = _one_of(found, case)
        return cls(folder, paths, folder.resolve() not in {case.images[0].parent.resolve() for case in cases})

    def inputs_among(self, cases: Sequence[Case]) -> list[Path]:
        """Return those of its paths that are the very image or true label of their case."""
        own = [(self.paths[case.name], case) for case in cases if case.name in self.paths]
        return [
            path
            for path, case in own
            for given in (*case.images, *case.labels)
            if Path(given).exists() and path.samefile(given)
        ]

    def refuse_inputs_of(self, cases: Sequence[Case]) -> None:
        inputs = self.inputs_among(cases)
        if inputs:
            raise InputError(
                f"{inputs[0]}: is the image itself, or its true label. Give the folder of the predictions first, and "
                "the cases second."
            )


def _is_prediction(path: Path) -> bool:
    return (
        path.suffix == ".npz" or is_label_file(path) or (path.suffix.lower() == ".dcm" and bool(dicom_label_at(path)))
    )


def _least_revised(labels: Sequence[DicomLabel]) -> list[Path]:
    """Return the least revised labels. A clinic's export holds the automatic contours beside the approved ones."""
    unapproved = [label for label in labels if not label.is_approved]
    return [label.path for label in [label for label in unapproved if label.is_automatic] or unapproved or labels]


def _one_of(paths: list[Path], case: Case) -> Path:
    archives = [path for path in paths if path.suffix == ".npz"]
    if len(paths) > 1 and not archives:
        raise InputError(f"{paths[0]} and {paths[1]}: are both predictions of {case.name}. Move one away.")
    path = (archives or paths)[0]
    # MONAI's SaveImaged, and we, put CASE_seg.nii.gz in a folder of its own.
    named = [file for file in mask_files(path) if file.name.startswith(f"{path.name}_")] if path.is_dir() else []
    if any(map(mark_of, named)):
        named = [file for file in named if image_stem(file) == f"{path.name}_seg"][:1]
    return named[0] if len(named) == 1 else path


def with_predictions(case: Case, members: Sequence[Member]) -> Case:
    lacking = [member.folder for member in members if case.name not in member.paths]
    if lacking:
        fault = (
            f"{lacking[0]}: holds no prediction of {case.name}. Add it, or leave out that "
            f"{'member or that ' if len(members) > 1 else ''}case."
        )
        return replace(case, fault=case.fault or fault)
    paths = [member.paths[case.name] for member in members]
    # The labels beside nnU-Net's archives are inputs too.
    return replace(case, predictions=(*paths, *filter(None, map(label_beside, paths))))


@dataclass(frozen=True)
class Survey:
    """What one member holds.

    Attributes:
        is_complete: False where it has only the label values that were seen.
        files_have_names: whether each file names its values, so that other members may number them differently.
    """

    form: Form
    structures: Structures
    is_complete: bool = True
    files_have_names: bool = False


def survey_member(member: Member, labels: Mapping[int, str]) -> Survey:
    paths = list(member.paths.values())
    if not paths:
        raise InputError(f"{member.folder}: holds none of the cases that the members beside it hold. Move it away.")
    segments = {path: _segments_of(path) for path in paths}
    paths = [path for path in paths if not segments[path] and not is_dicom_file(path)]
    if not paths:
        return _survey_segments(segments.values(), labels)
    if any(path.is_dir() for path in paths):
        masks = sorted({image_stem(file) for path in paths if path.is_dir() for file in mask_files(path)})
        stated = {value: name for value, name in labels.items() if value}
        return Survey(Form.MASK_FILES, Structures(stated or dict(enumerate(masks, start=1)), {}, False, not stated))
    names, regions = {value: name for value, name in labels.items() if value}, dict[int, tuple[int, ...]]()
    if description_in(member.folder).is_file() and not names:
        names, regions = described_structures(member.folder)
    form, seen, num_channels, are_exclusive = Form.LABELS, list[dict[int, str]](), 0, True
    for path in paths:
        if path.suffix == ".npz":
            refuse_archive_of_nnunet_v1(path)
        with suppress(InputError):  # It is named when its case is loaded.
            if not regions and (num_classes := classes_of_large_softmax(path, len(names))):
                form, num_channels = Form.PROBABILITIES, num_classes
                break
            stored = read_stored(path)
            values = stored.as_tensor()
            num_channels = num_channels or len(values)
            are_exclusive &= adds_up_to_one(values) and not regions
            if path.suffix == ".npz" or not is_whole(values):
                form, num_channels = Form.PROBABILITIES, len(values)
                break
            if len(values) > 1:
                form = Form.CHANNEL_MASKS
                continue
            label = SavedLabel.of(stored)
            surveyed_labels.keep(path, label)
            if names and label.runs.values.max() > 1:
                break
            seen.append(_values_in(path, label.runs.values))
    is_binary = form is Form.CHANNEL_MASKS or (form is Form.LABELS and seen and set(merge_names(seen)) <= {1})
    if is_binary and member.holds_no_scans and _lie_among_probabilities(paths, member.folder, num_channels):
        form = Form.PROBABILITIES
    if form is Form.LABELS and not names:
        held = merge_names(seen)
        _refuse_grey_levels(paths[0], [value for value, name in held.items() if not plain_name(name)])
        have_names = bool(held) and all(plain_name(name) for own in seen for name in own.values())
        return Survey(form, Structures(held), False, have_names)
    if form is Form.LABELS:
        return Survey(form, Structures(names, regions, not regions))
    numbers = range(1, num_channels + 1 - are_exclusive)
    if names and len(names) != len(numbers):
        raise InputError(
            f"{paths[0]}: has {num_channels} channel(s), which do not fit the labels {names}. Name one a channel."
        )
    return Survey(form, Structures(names or {value: f"label {value}" for value in numbers}, regions, are_exclusive))


def _lie_among_probabilities(paths: Sequence[Path], folder: Path, num_channels: int) -> bool:
    """Return whether other cases' files hold probabilities. Those of an empty or easy scan may be only 0 and 1."""
    own, ending = set(paths), _ending_of(paths[0])
    others = [path for path in sorted(folder.iterdir()) if path not in own and is_image_file(path)]
    for path in [path for path in others if _ending_of(path) == ending][:_NUM_NEIGHBOURS]:
        with suppress(InputError):
            values = read_stored(path).as_tensor()
            if len(values) == num_channels and not is_whole(values) and 0 <= values.min() <= values.max() <= 1:
                return True
    return False


def _ending_of(path: Path) -> str:
    return next((ending for ending in _ENDINGS if image_stem(path).lower().endswith(ending)), "")


def _segments_of(path: Path) -> dict[int, str]:
    with suppress(InputError):  # It is named when its case is loaded.
        return {} if path.is_dir() else structures_in(path)
    return {}


def _survey_segments(files: Collection[Mapping[int, str]], labels: Mapping[int, str]) -> Survey:
    """Survey files of segments. Each numbers them in its own way, so those with names are numbered afresh."""
    stated = {value: name for value, name in labels.items() if value}
    named = {name_key(name): name for held in files for name in held.values() if plain_name(name)}
    if stated or not named:
        unnamed = {value: f"label {value}" for held in files for value in held}
        return Survey(Form.SEGMENTS, Structures(stated or dict(sorted(unnamed.items())), {}, False), bool(stated))
    names = dict(enumerate(sorted(named.values(), key=plain_name), start=1))
    return Survey(Form.SEGMENTS, Structures(names, {}, False, True))


def described_structures(folder: Path) -> tuple[dict[int, str], dict[int, tuple[int, ...]]]:
    """Return the names and regions in a ``dataset.json``, which needs no more than its "labels"."""
    description = read_description(folder)
    if all(key.strip().isdecimal() for key in description.written_labels):
        return {value: name for value, name in description.labels.items() if value}, {}
    return nnunet_structures(description)


def _values_in(path: Path, held: np.ndarray) -> dict[int, str]:
    """Return the structures of one label file, by their values. ``held`` has each of those at least once."""
    values, names = [int(value) for value in np.unique(held.round()) if value], value_names(path)
    if is_picture(path) and values == [255] and 255 not in names:
        values = list(names) if len(names) == 1 else [1]
    listed = names if len(names) <= _MAX_LISTED else {}
    return listed | {value: names.get(value, f"label {value}") for value in values}


def _refuse_grey_levels(path: Path, values: list[int]) -> None:
    """Probabilities in 8 bits, and masks after a lossy compression, look like labels with very many values."""
    is_8_bit = len(values) > (20 if is_picture(path) else 100) and 200 < values[-1] < 256
    if is_8_bit or len(values) > 2000:
        raise InputError(
            f"{path}: with the files beside it, holds {len(values)} values, which look like grey levels. Save labels "
            "without loss, and probabilities as fractions from 0 to 1. If they are labels, name them with --labels."
        )


def shared_structures(members: Sequence[Member], surveys: Sequence[Survey], labels: Mapping[int, str]) -> Structures:
    """Return the structures of all members. One that finds none of a structure in several cases does not know it."""
    leader = max(
        surveys,
        key=lambda survey: (
            survey.is_complete,
            any(map(plain_name, survey.structures.names.values())),
            len(survey.structures.names),
        ),
    )
    shared, leading_folder = leader.structures, members[surveys.index(leader)].folder
    if not shared.names:
        return Structures({1: "label 1"})
    for member, survey in zip(members, surveys, strict=True):
        own = survey.structures
        names_differ = any(
            name_key(own.names.get(value, "")) not in ("", name_key(name))
            for value, name in shared.names.items()
            if plain_name(name)
        )
        held, known = set[int | str](own.names), set[int | str](shared.names)
        if survey.files_have_names and all(map(plain_name, shared.names.values())) and not shared.regions:
            held, known, names_differ = (
                {*map(name_key, own.names.values())},
                {*map(name_key, shared.names.values())},
                False,
            )
        may_have_missed = not survey.is_complete and (len(member.paths) < 3 or leader.is_complete)
        values_differ = not held <= known if may_have_missed else held != known
        if names_differ or values_differ or own.values_are_arbitrary != shared.values_are_arbitrary:
            raise InputError(
                f"{member.folder}: predicts {_listed(own)}, but {leading_folder} predicts {_listed(shared)}. Members "
                "must share their classes. If they do, name them with --labels, as in 1=liver 2=tumour."
            )
    are_exclusive = all(survey.structures.are_exclusive for survey in surveys)
    if {survey.form for survey in surveys} - {
        Form.LABELS,
        Form.MASK_FILES,
        Form.SEGMENTS,
    } and are_exclusive != shared.are_exclusive:
        raise InputError(
            f"{members[0].folder.parent}: only some members' channels begin with the background. Save them alike."
        )
    return Structures(shared.names, shared.regions, are_exclusive, shared.values_are_arbitrary)


def _listed(structures: Structures) -> str:
    return f"the label(s) {describe_values(structures.names)}" if structures.names else "nothing"
