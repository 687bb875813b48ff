"""Short-axis stacks: as ACDC lays them out, ``NAME.nii.gz`` beside ``NAME_gt.nii.gz``, or in any other layout."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, by_name, existing_source
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.decathlon import LABEL_FOLDERS, dataset_root, find_images, is_labelled_export, read_decathlon
from monai_uq.cases.folders import FoundImage, find_scans, named_cases, without_links
from monai_uq.cases.names import PHASE
from monai_uq.cases.paired import paired_folders
from monai_uq.cases.series import split_phases
from monai_uq.io.dicom_files import listing_at
from monai_uq.io.formats import IMAGE_ENDINGS, SLICER_ENDING
from monai_uq.io.markups import MARKUPS_ENDING

logger = logging.getLogger(__name__)


def read_short_axis_cases(dataset_dir: PathLike | None) -> list[Case]:
    """Return the labelled stacks of a CSV list, of a ``dataset.json``, or under a folder or its ``training`` folder.

    In a folder, a stack has a label, ``NAME_gt.nii.gz``; or landmarks, which are 3D Slicer's closed curves in
    ``NAME_gt.mrk.json`` or in a folder ``NAME_gt``. Its patient is NAME without ``_frameNN``, ``_ED`` or ``_ES``.
    """
    source = existing_source(dataset_dir)
    if is_case_list(source):
        cases = read_case_list(source, ["image"], labelled=True)[0]
    elif (
        ((source / "imagesTr").is_dir() and dataset_root(source))
        or paired_folders(source)
        or is_labelled_export(source)
    ):
        cases = read_decathlon(source).cases
    else:
        scans = _find_stacks(source, "training", with_cines=False)
        truths = _find_truths(scans)
        cases = [replace(case, labels=(truth,)) for case, truth in zip(named_cases(scans), truths, strict=True)]
    cases = list(map(_with_landmarks, cases))
    for case in cases:
        if bool(case.labels) != bool(cases[0].labels):
            raise InputError(
                f"{cases[0].source} and {case.source}: one has a label and one has landmarks, whose vertices "
                "would not correspond. Give all cases the same kind."
            )
    return by_name(list(map(_with_patient, cases)))


def find_short_axis_images(dataset_dir: PathLike | None) -> list[Case]:
    """Return the stacks of a CSV list or under a folder; of ACDC's root, those in ``testing`` or else ``training``.

    A 4D file or a DICOM series with several phases gives a case for each, ``NAME_phase01`` and so on, of one patient.
    """
    source = existing_source(dataset_dir)
    if is_case_list(source) or dataset_root(source):
        cases = find_images(source)
    else:
        cases = named_cases(without_links(_find_stacks(source, "testing", "training", with_cines=True)))
    return by_name(split_phases(list(map(_with_patient, cases)), any_fourth_axis=True))


def _find_stacks(root: Path, *preferred: str, with_cines: bool) -> list[FoundImage]:
    folder = next((root / name for name in preferred if (root / name).is_dir()), root)
    scans = [scan for scan in find_scans(folder, LABEL_FOLDERS) if not scan.name.lower().endswith("_gt")]
    # ACDC has each patient's whole cine, NAME_4d, beside two of its frames.
    framed = {(scan.path.parent, f"{PHASE.sub('', scan.name)}_4d") for scan in scans}
    scans = [
        item
        for item in scans
        if not item.name.endswith("_4d") or (with_cines and (item.path.parent, item.name) not in framed)
    ]
    if not scans:
        raise InputError(
            f"{folder}: holds no images ({', '.join(IMAGE_ENDINGS)}, or DICOM series) other than *_gt"
            f"{'' if with_cines else ' and *_4d'}. Give a folder of short-axis stacks with --dataset_dir."
        )
    logger.info("Found %d stack(s) in %s.", len(scans), folder)
    return scans


def _find_truths(scans: Sequence[FoundImage]) -> list[Path]:
    beside = defaultdict(list)
    for folder in {scan.path.parent for scan in scans}:
        for path in sorted(folder.iterdir()):
            beside[folder, path.name.lower()].append(path)
    truths = []
    for scan in scans:
        names = (f"{scan.name.lower()}_gt{ending}" for ending in (*IMAGE_ENDINGS, SLICER_ENDING, MARKUPS_ENDING, ""))
        found = [path for name in names for path in beside[scan.path.parent, name]]
        if not found:
            raise InputError(f"{scan.path}: has no label {scan.name}_gt.nii.gz beside it. Add it, or move the image.")
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1]}: either could be the truth of the case. Keep one.")
        truths.append(found[0])
    return truths


def _with_landmarks(case: Case) -> Case:
    """Return the case with a label that consists of Slicer's curves as its landmarks."""
    if not any(map(_is_markups, case.labels)):
        return case
    if len(case.labels) > 1:
        raise InputError(f"{case.source}: several raters need masks, not landmarks. Export them as masks.")
    return replace(case, labels=(), landmarks=case.labels[0])


def _is_markups(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() == ".json"
    return not (listing_at(path).series or listing_at(path).labels)


def _with_patient(case: Case) -> Case:
    """A stack that is named after its phase alone belongs to its folder."""
    return replace(case, patient=case.patient or PHASE.sub("", case.name) or case.images[0].absolute().parent.name)
