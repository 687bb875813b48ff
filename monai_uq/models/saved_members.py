"""Which file in a folder of saved predictions is which member's, and which case's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, folded
from monai_uq.cases.folders import find_dicom_labels
from monai_uq.io.dicom_files import dicom_label_at
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.images import image_stem, is_image_file
from monai_uq.io.labels import is_label_file, mask_files
from monai_uq.io.marks import mark_of
from monai_uq.models.saved_forms import label_beside


def holds_predictions(folder: Path) -> bool:
    return holds_arrays(folder) or any(find_dicom_labels(folder))


def holds_arrays(folder: Path) -> bool:
    """Predictions in any other format than DICOM."""
    files = (path for pattern in ("*", "*/*", "*/*/*", "*/*/*/*") for path in folder.glob(pattern))
    return any(path.suffix == ".npz" or is_label_file(path) for path in files)


@dataclass(frozen=True)
class Member:
    """A folder, and by case its file or its folder of masks."""

    folder: Path
    paths: dict[str, Path]

    @classmethod
    def of(cls, folder: Path, cases: Sequence[Case], drawn: Mapping[str, Sequence[DicomLabel]]) -> "Member":
        """``drawn`` has, by case, those of its DICOM files that refer to that case's series. Others go by name."""
        entries: dict[str, list[Path]] = {}
        for path in sorted(folder.iterdir()):
            if mask_files(path) if path.is_dir() else _is_prediction(path):
                entries.setdefault(folded(path.name if path.is_dir() else image_stem(path)), []).append(path)
        homes = [case.images[0].absolute().parent.name for case in cases]
        paths = {}
        for case, home in zip(cases, homes, strict=True):
            # Each s0001/ct.nii.gz may be known by its folder.
            names = [case.name, home] if len(set(homes)) == len(homes) and len(homes) > 1 else [case.name]
            names += [f"{case.name}_{ending}" for ending in ("seg", "pred", "prob")]
            found = next((entries[folded(name)] for name in names if folded(name) in entries), None)
            # A folder of masks, such as our own, may hold a DICOM copy of them.
            has_masks = found and found[0].is_dir() and any(map(is_image_file, mask_files(found[0])))
            if case.name in drawn and not has_masks:
                found = _least_revised(drawn[case.name])
            if found:
                paths[case.name] = _one_of(found, case)
        return cls(folder, paths)

    def inputs_among(self, cases: Sequence[Case]) -> list[Path]:
        """Those of its paths that are the very image or true label of their case."""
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
    """A clinic's export holds the automatic contours beside the approved ones."""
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
