"""Several sequences a case: ISLES 2015, ISLES 2022 (BIDS), one folder a case, nnU-Net, and lists."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.cases.case import LABEL_NAMES, Case, LabelledCases, check_unique_names, existing_source, legible
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.decathlon import dataset_root, find_in_folder, read_pictures
from monai_uq.cases.descriptions import describes_cases, description_in, read_described_cases, select_channels
from monai_uq.cases.folders import find_scans, find_scans_or_pictures, no_images_in, scan_at
from monai_uq.cases.names import rater_names
from monai_uq.cases.paired import paired_folders
from monai_uq.io.images import has_image_ending, has_unread_ending
from monai_uq.io.pictures import is_picture

_ISLES_2015 = re.compile(r"(?:VSD|SMIR)\..*\.(?:MR_)?(?P<sequence>[^.]+)\.\d+", re.IGNORECASE)
_BIDS = re.compile(r"(?P<case>(?P<patient>sub-[^_]+)(?:_ses-[^_]+)?)_(?:.*_)?(?P<sequence>[^_]+)")
# Labels are drawn on these, so the first that is present gives the grid of the outputs.
_LEADING_SEQUENCES = ("dwi", "flair")


@dataclass
class _Scans:
    """The files of one case, by sequence name in lower case, or why they cannot be listed."""

    name: str
    patient: str
    location: Path
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    fault: str = ""

    def file(self, names: Sequence[str], what: str, fix: str) -> Path:
        paths = [path for name in names for path in self.files.get(name, ())]
        if not paths:
            raise InputError(f"{self.location}: case {self.name} has no {what}, only {', '.join(self.files)}. {fix}")
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]}: either could be the {what} of case {self.name}. {fix}")
        return paths[0]

    def label(self, name: str | None) -> tuple[Path, ...]:
        """Return the file of this name, or else of any usual one, or else each rater's."""
        fix = "Give a folder whose cases have one label each, and say what the file is called with --label_name."
        if name is not None:
            return (self.file([name.lower()], "label", fix),)
        raters = rater_names(self.files, next((usual for usual in LABEL_NAMES if usual in self.files), None))
        choices = [[rater] for rater in raters] or [list(LABEL_NAMES)]
        return tuple(self.file(names, "label", fix) for names in choices)

    def case(self, sequences: Sequence[str]) -> Case:
        if self.fault:
            raise InputError(self.fault)
        fix = "Give each case one such file, or train with a list of --sequences that all cases have."
        images = tuple(self.file([name], f"sequence {name!r}", fix) for name in sequences)
        return Case(self.name, images, patient=self.patient)


def read_lesion_cases(
    dataset_dir: PathLike | None,
    sequences: str | Sequence[str] | None = None,
    label_name: str | None = None,
    label_value: int = 1,
) -> LabelledCases:
    """Return the labelled cases under a folder, in its ``dataset.json`` or in a CSV list, with one file a sequence.

    2D pictures in ``images/`` beside ``masks/``, or in a list, are read as by :func:`read_pictures`.

    Args:
        sequences: names of the input sequences, in any capitals. Outputs lie on the first one's grid.
            By default every sequence found, led by DWI or FLAIR.
        label_name: name of the label's file, without its extension or the case's name, or of a list's column.
            By default any of OT, msk, lesion(s), label(s), seg, segmentation, mask and gt.
        label_value: the value of lesion voxels.
    """
    root, labels = existing_source(dataset_dir), {0: "background", label_value: "lesion"}
    if sequences is None and _holds_pictures(root, label_name):
        return _read_lesion_pictures(root)
    channels = None if sequences is None else [str(name).lower() for name in ensure_tuple(sequences)]
    if is_case_list(root):
        channels = channels or _leading_first(read_case_list(root, None, True, label_name)[1])
        return LabelledCases(root.parent, read_case_list(root, channels, True, label_name)[0], channels, labels)
    if _is_described(root):
        found = read_described_cases(root)
        channels = channels or [name.lower() for name in found.channels]
        cases = select_channels(found.cases, found.channels, channels, description_in(root))
        return LabelledCases(root, cases, channels, labels)
    scans = _find_scans(root, channels)
    label_names = LABEL_NAMES if label_name is None else (label_name.lower(),)
    if channels is None:
        names = {name for scan in scans for name, paths in scan.files.items() if not has_unread_ending(paths[0])}
        channels = _leading_first(names.difference(LABEL_NAMES, label_names, rater_names(names)))
    if not channels:
        raise InputError(f"{root}: holds labels, but no images. Give the folder that holds both with --dataset_dir.")
    cases = [replace(scan.case(channels), labels=scan.label(label_name)) for scan in scans]
    return LabelledCases(root, check_unique_names(cases), channels, labels)


def find_lesion_images(dataset_dir: PathLike | None, sequences: Sequence[str]) -> list[Case]:
    """Return the cases under a folder or in a CSV list, with these sequences in this order. Labels are not needed.

    A case that lacks a sequence fails when it is loaded, unless all do.
    """
    root, channels = existing_source(dataset_dir), [name.lower() for name in sequences]
    if is_case_list(root):
        return read_case_list(root, channels)[0]
    if _is_described(root) or (root.name in ("imagesTr", "imagesTs") and dataset_root(root)):
        return find_in_folder(root, channels)
    cases = []
    for scan in _find_scans(root, channels):
        try:
            cases.append(scan.case(channels))
        except InputError as error:
            files = tuple(path for paths in scan.files.values() for path in paths)
            cases.append(Case(scan.name, files, patient=scan.patient, fault=str(error)))
    if all(case.fault for case in cases):
        raise InputError(cases[0].fault)
    return check_unique_names(cases)


def _holds_pictures(root: Path, label_name: str | None) -> bool:
    if is_case_list(root):
        return all(case.is_picture for case in read_case_list(root, None, True, label_name)[0])
    if _is_described(root):
        return all(case.is_picture for case in read_described_cases(root).cases)
    paired = paired_folders(root) if root.is_dir() else None
    images = find_scans_or_pictures(paired.images) if paired else []
    return bool(images) and all(is_picture(image.path) for image in images)


def _read_lesion_pictures(root: Path) -> LabelledCases:
    found = read_pictures(root, "lesion")
    if len(found.labels) != 2:
        raise InputError(
            f"{root}: its masks hold the values {list(found.labels)}, but this bundle learns one kind of lesion. Save "
            "them in black and white, or train lung_nodule_uq, which takes any number of structures."
        )
    return found


def _is_described(root: Path) -> bool:
    return describes_cases(root) and any((root / name).is_dir() for name in ("imagesTr", "imagesTs"))


def _leading_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name not in _LEADING_SEQUENCES, name))


def _split_flat(scan: _Scans, sequences: Sequence[str] | None) -> list[_Scans]:
    """Return the cases of a folder that holds several, as ``CASE_SEQUENCE``; or else the folder's one case."""
    wanted = {*(sequences or ()), *LABEL_NAMES, *_LEADING_SEQUENCES}
    if wanted & {*scan.files}:
        return [scan]
    cases: dict[str, _Scans] = {}
    for path in (path for paths in scan.files.values() for path in paths):
        stem = scan_at(path).name
        endings = [name for name in wanted if stem.lower().endswith(f"_{name}")]
        length = max(map(len, endings), default=len(stem.rpartition("_")[2]))
        name = stem[: -length - 1]
        if not name:
            return [scan]
        cases.setdefault(name, _Scans(name, name, scan.location)).files[stem[-length:].lower()].append(path)
    return list(cases.values()) if any(wanted & {*case.files} for case in cases.values()) else [scan]


def _find_scans(root: Path, sequences: Sequence[str] | None) -> list[_Scans]:
    root = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps the name that the user gave it)
    scans: dict[str | Path, _Scans] = {}
    for found in find_scans(root, with_segments=True):
        path, stem, folder = found.path, found.name, found.path.parent
        if not os.access(path, os.R_OK | os.X_OK * path.is_dir()) and not has_image_ending(path):
            # It may hold any number of cases, so it cannot pass for a spare sequence of its parent.
            scans[path] = _Scans(stem, stem, path, fault=f"{path}: cannot be opened. Give yourself access to it.")
            continue
        bids = _BIDS.fullmatch(stem)
        if bids:
            scan = scans.setdefault(bids["case"], _Scans(bids["case"], bids["patient"], folder))
            sequence = bids["sequence"]
        else:
            isles = _ISLES_2015.fullmatch(stem)
            if isles:
                sequence = isles["sequence"]
                folder = folder.parent if _ISLES_2015.fullmatch(folder.name) else folder
            else:
                sequence = re.sub(rf"^{re.escape(folder.name)}[-_. ]", "", stem, flags=re.IGNORECASE)
            scan = scans.setdefault(folder, _Scans(folder.name, folder.name, folder))
        scan.files[sequence.lower()].append(path)
    if not scans:
        raise no_images_in(root)
    # Folders of one name, such as each patient's "baseline", are told apart by their parents.
    repeated = {name for name, count in Counter(scan.name for scan in scans.values()).items() if count > 1}
    parents = {scan.location.parent for scan in scans.values() if scan.name in repeated}
    for scan in scans.values():
        if scan.location.parent in parents and (parts := scan.location.relative_to(root).parts):
            scan.name = "_".join(parts)
            scan.patient = scan.name if scan.location.name.isdecimal() else "_".join(parts[:-1]) or scan.name
    cases = [case for scan in scans.values() for case in _split_flat(scan, sequences)]
    for case in cases:
        case.name, case.patient = legible(case.name), legible(case.patient)
    return sorted(cases, key=lambda case: case.name)
