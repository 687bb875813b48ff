"""Finding the members of a folder of saved predictions, and what they predict."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.base.settings import digest
from monai_uq.calibration.key import MODEL
from monai_uq.cases.case import Case, folded
from monai_uq.cases.descriptions import CHANNEL_FILE, DESCRIPTION, read_description
from monai_uq.cases.finder import Images, find_cases, find_labelled_cases
from monai_uq.io.images import image_stem
from monai_uq.io.labels import is_label_file, mask_files, plain_name, segment_names
from monai_uq.io.marks import mark_of
from monai_uq.io.pictures import is_picture
from monai_uq.models.model import Assignment, Model, Scan
from monai_uq.models.nnunet_folder import nnunet_structures
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_forms import Form, Structures, adds_up_to_one, is_whole, label_beside, read_stored
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.prediction import CalibrationKey, Prediction
from monai_uq.training.splits import select_cases


def holds_predictions(folder: Path) -> bool:
    files = (path for pattern in ("*", "*/*", "*/*/*", "*/*/*/*") for path in folder.glob(pattern))
    return any(path.suffix == ".npz" or is_label_file(path) for path in files)


class SavedFolder(Model):
    """A folder whose form shows only beside the cases: ``a/b.nii.gz`` may be a member's case, or a case's mask.

    Args:
        labels: name of each label value, in place of those that the files give.
    """

    def __init__(self, folder: Path, labels: Mapping[int, str] | None = None) -> None:
        self.folder, self.labels = folder, dict(labels or {})
        self.description = "saved predictions"

    def cases_to_predict(self, images: Images) -> Assignment:
        return self._assign(lambda numbered: find_cases(images, numbered=numbered))

    def cases_to_score(self, data: PathLike, section: str) -> Assignment:
        return self._assign(lambda numbered: select_cases(find_labelled_cases(data, numbered=numbered), {}, section))

    def load(self, case: Case) -> Scan:
        raise TypeError("A folder of predictions predicts through the model of its assignment.")

    def predict(self, scan: Scan) -> Prediction:
        raise TypeError("A folder of predictions predicts through the model of its assignment.")

    def calibration_key(self) -> CalibrationKey:
        raise TypeError("A folder of predictions has the key of the model of its assignment.")

    def _assign(self, find: Callable[[int], list[Case]]) -> Assignment:
        cases = find(0)
        members = self._members(cases)
        numbers = [CHANNEL_FILE.fullmatch(case["case"]) for case in cases]
        if not members and all(numbers):
            cases = find(1 + max(int(number["channel"]) for number in numbers if number))
            members = self._members(cases)
        if not members:
            raise InputError(
                f"{self.folder}: holds no prediction for any of the {len(cases)} case(s), such as {cases[0]['case']}. "
                f"Name each after its image, as in {cases[0]['case']}.nii.gz, here or in a subfolder for each member."
            )
        surveys = [_survey(member, self.labels) for member in members]
        structures, forms = _shared_structures(members, surveys, self.labels), [survey.form for survey in surveys]
        model = SavedPredictions(forms, structures, _key(forms, structures))
        if self.measuring != Measuring():
            model.measuring = self.measuring
        return Assignment(model, [_with_predictions(case, members) for case in cases])

    def _members(self, cases: Sequence[Case]) -> list["_Member"]:
        alone = _Member.of(self.folder, cases)
        if alone.paths:
            return [alone]
        folders = [
            path for path in sorted(self.folder.iterdir()) if path.is_dir() and not path.name.startswith((".", "__"))
        ]
        members = [_Member.of(folder, cases) for folder in folders if holds_predictions(folder)]
        return members if any(member.paths for member in members) else []


@dataclass(frozen=True)
class _Member:
    """A folder, and by case its file or its folder of masks."""

    folder: Path
    paths: dict[str, Path]

    @classmethod
    def of(cls, folder: Path, cases: Sequence[Case]) -> "_Member":
        entries: dict[str, list[Path]] = {}
        for path in sorted(folder.iterdir()):
            if path.is_dir() or path.suffix == ".npz" or is_label_file(path):
                entries.setdefault(folded(path.name if path.is_dir() else image_stem(path)), []).append(path)
        homes = [Path(ensure_tuple(case["image"])[0]).absolute().parent.name for case in cases]
        paths = {}
        for case, home in zip(cases, homes, strict=True):
            # Each s0001/ct.nii.gz may be known by its folder.
            names = [case["case"], home] if len(set(homes)) == len(homes) and len(homes) > 1 else [case["case"]]
            names += [f"{case['case']}_{ending}" for ending in ("seg", "pred", "prob")]
            found = next((entries[folded(name)] for name in names if folded(name) in entries), None)
            if found:
                paths[case["case"]] = _one_of(found, case)
        return cls(folder, paths)


@dataclass(frozen=True)
class _Survey:
    """What one member holds. ``is_complete`` is False where it has only the label values that were seen."""

    form: Form
    structures: Structures
    is_complete: bool = True


def _one_of(paths: list[Path], case: Case) -> Path:
    archives = [path for path in paths if path.suffix == ".npz"]
    if len(paths) > 1 and not archives:
        raise InputError(f"{paths[0]} and {paths[1]}: are both predictions of {case['case']}. Move one away.")
    path = (archives or paths)[0]
    if path.is_file() and any(Path(image).exists() and path.samefile(image) for image in ensure_tuple(case["image"])):
        raise InputError(
            f"{path}: is the image itself. Give the folder of the predictions first, and the images second."
        )
    # MONAI's SaveImaged, and we, put CASE_seg.nii.gz in a folder of its own.
    named = [file for file in mask_files(path) if file.name.startswith(f"{path.name}_")] if path.is_dir() else []
    if any(map(mark_of, named)):
        named = [file for file in named if image_stem(file) == f"{path.name}_seg"][:1]
    return named[0] if len(named) == 1 else path


def _with_predictions(case: Case, members: Sequence[_Member]) -> Case:
    lacking = [member.folder for member in members if case["case"] not in member.paths]
    if lacking:
        fault = (
            f"{lacking[0]}: holds no prediction of {case['case']}. Add it, or leave out that "
            f"{'member or that ' if len(members) > 1 else ''}case."
        )
        return {"fault": fault} | case
    paths = [member.paths[case["case"]] for member in members]
    # The labels beside nnU-Net's archives are inputs too.
    return case | {"predictions": list(map(str, [*paths, *filter(None, map(label_beside, paths))]))}


def _survey(member: _Member, labels: Mapping[int, str]) -> _Survey:
    paths = list(member.paths.values())
    if not paths:
        raise InputError(f"{member.folder}: holds none of the cases that the members beside it hold. Move it away.")
    if any(path.is_dir() for path in paths):
        masks = sorted({image_stem(file) for path in paths if path.is_dir() for file in mask_files(path)})
        stated = {value: name for value, name in labels.items() if value}
        return _Survey(Form.MASK_FILES, Structures(stated or dict(enumerate(masks, start=1)), {}, False, not stated))
    names, regions = {value: name for value, name in labels.items() if value}, dict[int, Any]()
    if (member.folder / DESCRIPTION).is_file() and not names:
        description = read_description(member.folder)
        is_nnunet = "channel_names" in description.content
        names, regions = (
            nnunet_structures(description) if is_nnunet else (dict(list(description.labels.items())[1:]), {})
        )
    form, seen, num_channels, are_exclusive = Form.LABELS, dict[int, str](), 0, True
    for path in paths:
        with suppress(InputError):  # It is named when its case is loaded.
            values = read_stored(path)
            num_channels = num_channels or len(values)
            are_exclusive &= adds_up_to_one(values) and not regions
            if path.suffix == ".npz" or not is_whole(values):
                form, num_channels = Form.PROBABILITIES, len(values)
                break
            if len(values) > 1:
                form = Form.CHANNEL_MASKS
            elif names and values.max() > 1:
                break
            else:
                seen = _values_in(path, values) | seen
    if form is Form.LABELS:
        return _Survey(form, Structures(names or dict(sorted(seen.items())), regions, not regions), bool(names))
    numbers = range(1, num_channels + 1 - are_exclusive)
    if names and len(names) != len(numbers):
        raise InputError(
            f"{paths[0]}: has {num_channels} channel(s), which do not fit the labels {names}. Name one a channel."
        )
    return _Survey(form, Structures(names or {value: f"label {value}" for value in numbers}, regions, are_exclusive))


def _values_in(path: Path, label: Any) -> dict[int, str]:
    values = [int(value) for value in label.round().unique().tolist() if value]
    if is_picture(path) and values == [255]:
        return {1: "label 1"}
    if len(values) > 1000:
        raise InputError(f"{path}: holds {len(values)} values, and so is no label.")
    segments = {value: name for (_, value), name in segment_names(path).items()}
    return {value: segments.get(value, f"label {value}") for value in values}


def _shared_structures(members: Sequence[_Member], surveys: Sequence[_Survey], labels: Mapping[int, str]) -> Structures:
    """A member that has found none of a structure in any of several cases is taken not to know it."""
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
            plain_name(own.names.get(value, "")) not in ("", plain_name(name))
            for value, name in shared.names.items()
            if plain_name(name)
        )
        may_have_missed = not survey.is_complete and (len(member.paths) < 3 or leader.is_complete)
        values_differ = (
            not set(own.names) <= set(shared.names) if may_have_missed else set(own.names) != set(shared.names)
        )
        if names_differ or values_differ or own.values_are_arbitrary != shared.values_are_arbitrary:
            raise InputError(
                f"{member.folder}: predicts {_listed(own)}, but {leading_folder} predicts {_listed(shared)}. Members "
                "must share their classes. If they do, name them with --labels, as in 1=liver 2=tumour."
            )
    are_exclusive = all(survey.structures.are_exclusive for survey in surveys)
    if {survey.form for survey in surveys} - {Form.LABELS, Form.MASK_FILES} and are_exclusive != shared.are_exclusive:
        raise InputError(
            f"{members[0].folder.parent}: only some members' channels begin with the background. Save them alike."
        )
    return Structures(shared.names, shared.regions, are_exclusive, shared.values_are_arbitrary)


def _listed(structures: Structures) -> str:
    names = [f"{value}={name}" if plain_name(name) else str(value) for value, name in structures.names.items()]
    return f"the label(s) {', '.join(names[:8])}{' and more' if names[8:] else ''}" if names else "nothing"


def _key(forms: Sequence[Form], structures: Structures) -> CalibrationKey:
    """Files do not say which weights made them, so this knows only their kind."""
    held = "probabilities" if set(forms) == {Form.PROBABILITIES} else "masks"
    named = digest(dict(structures.names)) if structures.values_are_arbitrary else "by value"
    return {MODEL: f"{len(forms)} saved, with {held}, {named}", "source": "saved"}
