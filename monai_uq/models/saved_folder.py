"""A folder of saved predictions as a model."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.base.settings import MODEL, CalibrationKey, digest
from monai_uq.cases.case import Case
from monai_uq.cases.descriptions import CHANNEL_FILE
from monai_uq.cases.finder import Images, LabelledData, find_cases, find_labelled_cases
from monai_uq.cases.series import labels_drawn_on, without_other_series
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.models.identity import IDENTITY
from monai_uq.models.model import Assignment, OpenedModel
from monai_uq.models.opinion.judged_masks import JudgedMasks
from monai_uq.models.opinion.second_opinion import SecondOpinion
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_forms import Form, Structures
from monai_uq.models.saved_labels import surveyed_labels
from monai_uq.models.saved_members import (
    Member,
    holds_arrays,
    holds_predictions,
    shared_structures,
    survey_member,
    with_predictions,
)
from monai_uq.training.splits import select_cases

logger = logging.getLogger(__name__)

_TRUTH = ("labels", "labelstr", "labelsts", "gt", "truth")
# By case, the DICOM files that refer to its series.
_Drawn = dict[str, list[DicomLabel]]


class SavedFolder(OpenedModel):
    """A folder whose form shows only beside the cases: ``a/b.nii.gz`` may be a member's case, or a case's mask.

    Args:
        labels: name of each label value, in place of those that the files give.
        seed: of the outlines.
        opinion: an audit's networks, which cast doubt on one member's masks.
    """

    def __init__(
        self, folder: Path, labels: Mapping[int, str] | None = None, seed: int = 0, opinion: SecondOpinion | None = None
    ) -> None:
        self.folder, self.labels, self.seed, self.opinion = folder, dict(labels or {}), seed, opinion

    def cases_to_predict(self, images: Images) -> Assignment:
        return self._assign(lambda numbered: find_cases(images, numbered=numbered))

    def cases_to_score(self, data: LabelledData, section: str) -> Assignment:
        return self._assign(lambda numbered: select_cases(find_labelled_cases(data, numbered=numbered), {}, section))

    def _assign(self, find: Callable[[int], list[Case]]) -> Assignment:
        cases = find(0)
        if not cases[0].images:
            raise InputError(
                f"{self.folder}: holds saved predictions, which are found by the name of their scan's file. The image "
                "in memory names no file on whose grid it lies. Give that file."
            )
        members = self._members(cases)
        numbers = [CHANNEL_FILE.fullmatch(case.name) for case in cases]
        if not members and all(numbers):
            cases = find(1 + max(int(number["channel"]) for number in numbers if number))
            members = self._members(cases)
        if not members:
            raise InputError(
                f"{self.folder}: holds no prediction for any of the {len(cases)} case(s), such as {cases[0].name}. "
                f"Name each after its image, as in {cases[0].name}.nii.gz, here or in a subfolder for each member."
            )
        return self.assign_members(members, cases)

    def assign_members(self, members: Sequence[Member], cases: Sequence[Case]) -> Assignment:
        """Return the model of what these members hold, and the cases with their predictions."""
        surveyed_labels.clear()
        surveys = [survey_member(member, self.labels) for member in members]
        structures, forms = shared_structures(members, surveys, self.labels), [survey.form for survey in surveys]
        root = None if members[0].folder == self.folder else self.folder
        model = SavedPredictions(forms, structures, _key(forms, structures) | {IDENTITY: self.identity}, root)
        if root:
            logger.info("The members are %s.", ", ".join(member.folder.name for member in members))
        model.options, model.seed = self.options, self.seed
        if self.opinion:
            model = JudgedMasks(model, self.opinion, has_all_structures=bool(self.labels))
        cases = without_other_series(cases, {name for member in members for name in member.paths})
        return Assignment(model, [with_predictions(case, members) for case in cases])

    def _members(self, cases: Sequence[Case]) -> list[Member]:
        drawn = self._dicom_predictions(cases)
        folders = [
            path for path in sorted(self.folder.iterdir()) if path.is_dir() and not path.name.startswith((".", "__"))
        ]
        if drawn and self._has_members(folders, cases, drawn):
            alone = Member.of(self.folder, cases, _only(drawn, lambda path: path.parent == self.folder))
        else:
            alone = Member.of(self.folder, cases, drawn)
        if alone.paths:
            alone.refuse_inputs_of(cases)
            return [alone]
        members = [
            Member.of(folder, cases, _only(drawn, partial(_lies_in, folder)))
            for folder in folders
            if holds_predictions(folder)
        ]
        members = [member for member in members if _is_member(member, cases)]
        return members if any(member.paths for member in members) else []

    def _has_members(self, folders: Sequence[Path], cases: Sequence[Case], drawn: _Drawn) -> bool:
        """Return whether the subfolders are members. DICOM folders that share no case are one member's export."""
        if any(len({one.path.relative_to(self.folder).parts[0] for one in own}) > 1 for own in drawn.values()):
            return True
        of_arrays = (Member.of(folder, cases, {}) for folder in folders if holds_arrays(folder))
        return any(member.paths and _is_member(member, cases) for member in of_arrays)

    def _dicom_predictions(self, cases: Sequence[Case]) -> _Drawn:
        """Return each case's DICOM predictions, without the true labels that the same export may hold."""
        truths = {Path(path).resolve() for case in cases for path in case.labels}
        drawn = labels_drawn_on(cases, self.folder, _TRUTH)
        return _only(drawn, lambda path: truths.isdisjoint([path.resolve(), path.parent.resolve()]))


def _is_member(member: Member, cases: Sequence[Case]) -> bool:
    """Return whether a folder is a member. The scans and their true labels may lie beside the members."""
    return not (member.inputs_among(cases) or member.folder.name.lower() in _TRUTH)


def _only(drawn: _Drawn, is_kept: Callable[[Path], bool]) -> _Drawn:
    kept = {name: [label for label in labels if is_kept(label.path)] for name, labels in drawn.items()}
    return {name: labels for name, labels in kept.items() if labels}


def _lies_in(folder: Path, path: Path) -> bool:
    return path.is_relative_to(folder)


def _key(forms: Sequence[Form], structures: Structures) -> CalibrationKey:
    """Return the calibration's key, which knows only the files' kind, since they do not name their weights."""
    held = "probabilities" if set(forms) == {Form.PROBABILITIES} else "masks"
    named = digest(dict(structures.names)) if {Form.MASK_FILES, Form.SEGMENTS} & set(forms) else "by value"
    return {MODEL: f"{len(forms)} saved, with {held}, {named}", "source": "saved"}
