"""The ``dataset.json`` of the Medical Segmentation Decathlon and of nnU-Net."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, LabelledCases, by_name, can_name_folder, listed_path
from monai_uq.cases.folders import FoundImage, find_scans_or_pictures, name_apart, scan_at
from monai_uq.io.export_record import ExportRecord, export_record
from monai_uq.io.images import image_stem
from monai_uq.io.pictures import is_picture

DESCRIPTION = "dataset.json"
EXAMPLE = (
    '{"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "organ"}, '
    '"training": [{"image": "imagesTr/a.nii.gz", "label": "labelsTr/a.nii.gz"}]}'
)
CHANNEL_FILE = re.compile(r"(?P<case>.+)_(?P<channel>\d{4})")


@dataclass(frozen=True)
class Description:
    """A ``dataset.json``, with the names of its channels and label values, and its "labels" as they are written."""

    path: Path
    content: dict[str, object]
    channels: list[str]
    labels: dict[int, str]
    written_labels: dict[str, object]

    @property
    def painting_order(self) -> list[int]:
        """The value with which nnU-Net paints each region, if that is stated."""
        return list(map(int, _listed(self.content.get("regions_class_order") or [])))

    @property
    def ignored_value(self) -> int | None:
        """The value with which nnU-Net's labels mark the voxels that nobody has outlined, if there is one."""
        value = self.written_labels.get("ignore")
        return int(float(str(value))) if _is_whole(value) else None


def description_in(root: Path) -> Path:
    """Return its ``dataset.json``, in any capitals. It need not exist."""
    return max((path for path in root.glob("*.*") if path.name.lower() == DESCRIPTION), default=root / DESCRIPTION)


def describes_cases(root: Path) -> bool:
    """Return whether it has a ``dataset.json`` that names channels or lists cases, and not only the labels."""
    keys = read_description(root).content.keys() if description_in(root).is_file() else set()
    return bool(keys & {"channel_names", "modality", "training"})


def read_description(root: Path) -> Description:
    """Read a folder's ``dataset.json``. If it names no channels, there is one."""
    path = description_in(root)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Mend it, and save it as UTF-8.") from error
    keys = content.keys() if isinstance(content, dict) else set()
    if "labels" in keys and not keys & {"channel_names", "modality", "training"}:
        channels = {0: "image"}
    else:
        channels = _numbered_names(path, content, "channel_names" if "channel_names" in keys else "modality")
    if _is_of_nnunet(content):
        labels = _nnunet_labels(path, content.get("labels"))
    else:
        labels = _numbered_names(path, content, "labels")
    labels = {0: "background"} | labels
    if len(labels) < 2:
        raise InputError(f'{path}: "labels" names the background alone. Add a structure, as in {EXAMPLE}')
    return Description(path, content, list(channels.values()), labels, content["labels"])


def with_described_labels(cases: Sequence[Case], root: Path) -> list[Case]:
    """Give each labelled case what a ``dataset.json`` in ``root`` says of the label values, if there is one."""
    if not description_in(root).is_file():
        return list(cases)
    description = read_description(root)
    lists = {name: values for name, values in description.written_labels.items() if isinstance(values, list)}
    regions = region_values(lists) if not all(map(_is_whole, description.written_labels)) else {}
    return [
        replace(case, label_names=description.labels, label_regions=regions, ignored_value=description.ignored_value)
        if case.is_labelled
        else case
        for case in cases
    ]


def read_described_cases(root: Path) -> LabelledCases:
    """Return the labelled cases that ``root/dataset.json`` lists or, for nnU-Net, that are in ``imagesTr``."""
    description = read_description(root)
    content, path, count = description.content, description.path, len(description.channels)
    if isinstance(listed := content.get("dataset"), dict) and listed:
        cases = [_listed_case(path, name, entry) for name, entry in listed.items()]
    elif _is_of_nnunet(content) and "training" not in content:
        folder = root / "imagesTr"
        scans = find_scans_or_pictures(folder) if folder.is_dir() else []
        cases = group_channels(scans, count)
        if not cases:
            raise InputError(f"{root / 'imagesTr'}: holds no images. Put them there, named like a_0000.nii.gz.")
        ending = content.get("file_ending", ".nii.gz")
        patients = (export_record(path, content) or ExportRecord()).patients
        cases = [
            replace(case, labels=(root / "labelsTr" / f"{case.name}{ending}",), patient=patients.get(case.name))
            for case in cases
        ]
    else:
        entries = content.get("training")
        if not entries or not isinstance(entries, list):
            raise InputError(f'{path}: "training" lists no cases. Write it as in {EXAMPLE}')
        images = [_entry_path(path, entry, "image") for entry in entries]
        cases = [
            Case(name, _listed_image(path, image, count), _listed_labels(path, entry))
            for name, image, entry in zip(name_apart(list(map(scan_at, images))), images, entries, strict=True)
        ]
    return LabelledCases(root, by_name(cases), description.channels, description.labels)


def group_channels(scans: Sequence[FoundImage], count: int) -> list[Case]:
    """Return cases from nnU-Net's files ``CASE_0000``, ``CASE_0001`` and so on. Any other file is a case of its own."""
    groups: dict[tuple[Path, str], list[tuple[int | None, Path]]] = defaultdict(list)
    for scan in scans:
        match = CHANNEL_FILE.fullmatch(scan.name)
        name, number = (match["case"], int(match["channel"])) if match else (scan.name, None)
        groups[scan.path.parent, name].append((number, scan.path))
    names = name_apart([FoundImage(files[0][1], name) for (_, name), files in groups.items()])
    cases = []
    for name, files in zip(names, groups.values(), strict=True):
        numbers, case = [number for number, _ in files], Case(name, tuple(path for _, path in files))
        # One colour picture holds all its channels.
        if numbers not in ([None], list(range(count))) and not (numbers == [0] and is_picture(case.images[0])):
            case = replace(case, fault=f"{case.source}: case {name} needs one file each from _0000 to _{count - 1:04}.")
        cases.append(case)
    return cases


def select_channels(cases: Sequence[Case], given: Sequence[str], wanted: Sequence[str], path: Path) -> list[Case]:
    """Return the cases, whose channels are named ``given`` in ``path``, with those named ``wanted`` in that order."""
    given, wanted = ([name.lower() for name in names] for names in (given, wanted))
    if given == wanted:
        return list(cases)
    if not set(wanted) <= set(given) or len(set(given)) < len(given):
        raise InputError(f"{path}: names the channels {given}, but {wanted} are needed. Add or rename them.")
    chosen = []
    for case in cases:
        if case.fault:
            chosen.append(case)
        elif len(case.images) == 1:
            fault = f"{case.source}: holds {given} in one file, but {wanted} are needed. Save one file a channel."
            chosen.append(replace(case, fault=fault))
        else:
            chosen.append(replace(case, images=tuple(case.images[given.index(name)] for name in wanted)))
    return chosen


def _is_of_nnunet(content: dict[str, object]) -> bool:
    """Return whether the labels go from names to values, as in nnU-Net v2. That may call its channels "modality"."""
    labels = content.get("labels")
    return "channel_names" in content or (
        isinstance(labels, dict)
        and not all(map(_is_whole, labels))
        and all(_is_whole(value) for values in labels.values() for value in _listed(values))
    )


def _listed_case(path: Path, name: str, entry: object) -> Case:
    """Return a case that nnU-Net's "dataset" lists. Like nnU-Net, it fills in the environment's variables."""
    if not (isinstance(entry, dict) and entry.get("images") and isinstance(entry.get("label"), str)):
        raise InputError(f'{path}: the "dataset" entry {name} needs its "images" and its "label". Add them.')

    if not can_name_folder(name):
        raise InputError(f'{path}: the "dataset" entry {name!r} cannot name a folder. Rename it.')

    def files(key: str) -> tuple[Path, ...]:
        places = (listed_path(path.parent, os.path.expandvars(str(own))) for own in _listed(entry[key]))
        return tuple(_existing(path, place, key.removesuffix("s")) for place in places)

    return Case(name, files("images"), files("label"))


def _numbered_names(path: Path, content: object, key: str) -> dict[int, str]:
    entry = content.get(key) if isinstance(content, dict) else None
    if not entry or not isinstance(entry, dict) or not all(map(_is_whole, entry)) or not all(entry.values()):
        raise InputError(f'{path}: "{key}" must map whole numbers to names, as in {EXAMPLE}')
    return dict(sorted((int(float(number)), str(name).strip()) for number, name in entry.items()))


def region_values(labels: Mapping[str, object]) -> dict[str, list[int]]:
    """Return the label values under each name of an nnU-Net's description, other than "ignore"."""
    return {
        name: [int(float(value)) for value in _listed(values)] for name, values in labels.items() if name != "ignore"
    }


def _nnunet_labels(path: Path, entry: object) -> dict[int, str]:
    """Return the name of each value. Values that lie only in regions are numbered, and "ignore" is no label."""
    if not isinstance(entry, dict) or not all(
        _is_whole(value) for values in entry.values() for value in _listed(values)
    ):
        raise InputError(
            f'{path}: "labels" must give each name a whole number, or several for a region, as in '
            '{"background": 0, "organ": 1}.'
        )
    regions = region_values(entry)
    labels = {value: f"label {value}" for values in regions.values() for value in values}
    labels |= {values[0]: name for name, values in regions.items() if len(values) == 1}
    return dict(sorted(labels.items()))


def _listed(values: object) -> list:
    return values if isinstance(values, list) else [values]


def _is_whole(number: object) -> bool:
    return str(number).strip().removesuffix(".0").isdecimal()


def _entry_path(path: Path, entry: object, key: str) -> Path:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
        raise InputError(f'{path}: the "training" entry {entry} has no "{key}" path. Add one, or remove the entry.')
    return listed_path(path.parent, entry[key])


def _listed_labels(path: Path, entry: dict[str, object]) -> tuple[Path, ...]:
    """Return the files of an entry's "label", which is one path or a list with one for each rater."""
    files = [_entry_path(path, entry | {"label": own}, "label") for own in _listed(entry.get("label") or None)]
    return tuple(_existing(path, file, "label") for file in files)


def _listed_image(path: Path, image: Path, count: int) -> tuple[Path, ...]:
    """Return an entry's image files. The first nnU-Net lists ``a.nii.gz`` for ``a_0000.nii.gz`` and so on."""
    stem = image_stem(image)
    files = [image.with_name(f"{stem}_{number:04}{image.name[len(stem) :]}") for number in range(count)]
    if image.exists() or not files[0].exists():
        files = [image]
    return tuple(_existing(path, file, "image") for file in files)


def _existing(path: Path, file: Path, what: str) -> Path:
    if not file.exists():
        raise InputError(f"{file}: this {what} is listed in {path}, but missing. Restore it, or remove the entry.")
    return file
