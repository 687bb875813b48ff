"""Data sets with one image a case: the layouts of the Decathlon and nnU-Net, lists, plain folders and pictures."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, LabelledCases, by_name, check_unique_names, existing_source, one_per_rater
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.descriptions import (
    CHANNEL_FILE,
    EXAMPLE,
    describes_cases,
    description_in,
    group_channels,
    read_described_cases,
    read_description,
    select_channels,
)
from monai_uq.cases.folders import (
    find_dicom_labels,
    find_scans,
    find_scans_or_pictures,
    named_cases,
    no_images_in,
    without_links,
)
from monai_uq.cases.paired import paired_folders
from monai_uq.cases.series import split_phases, with_own_labels
from monai_uq.io.label_tables import value_names
from monai_uq.io.labels import read_label
from monai_uq.io.pictures import WHITE
from monai_uq.io.planes import read_plane
from monai_uq.io.segments import structures_in
from monai_uq.io.structure_names import merge_names, plain_name

logger = logging.getLogger(__name__)

LABEL_FOLDERS = ("labels", "labelstr", "labelsts", "masks", "segmentations")
_MAX_LABEL_VALUES = 256
_COLOURS = ["red", "green", "blue"]
# More values than this are the grey levels of a smoothed or compressed mask.
_MAX_UNNAMED_LABELS = 16


def read_decathlon(dataset_dir: PathLike | None, channels: Sequence[str] | None = None) -> LabelledCases:
    """Return the labelled cases, channels and classes of a folder with a ``dataset.json``, or of a CSV list.

    A folder may also have ``images/`` beside ``labels/`` or raters' folders. Without a ``dataset.json``, the classes
    are the segments or values that the labels hold.

    Args:
        channels: those of a trained model. Several are matched to the data set's by name.
    """
    source = existing_source(dataset_dir)
    several = list(channels) if channels and len(channels) > 1 else None
    if is_case_list(source):
        cases, columns = read_case_list(source, several, labelled=True)
        if not description_in(source.parent).is_file():
            return LabelledCases(source.parent, cases, columns, _labels_held(source, cases))
        description = read_description(source.parent)
        names = description.channels if columns == ["image"] else columns
        return LabelledCases(source.parent, cases, names, description.labels)
    if not describes_cases(source):
        return _read_undescribed(source)
    found = read_described_cases(source)
    if several is None:
        return found
    cases = select_channels(found.cases, found.channels, several, description_in(source))
    return LabelledCases(source, cases, several, found.labels)


def find_images(dataset_dir: PathLike | None, channels: Sequence[str] | None = None) -> list[Case]:
    """Return the cases of a folder or CSV list, as items for a MONAI ``Dataset``.

    A data set's root gives the images in ``imagesTs`` or ``imagesTr``.

    Args:
        channels: those of the model. With several, files ``CASE_0000``, ``CASE_0001`` and so on are one case even
            without a ``dataset.json``, and are matched by name with one.
    """
    source = existing_source(dataset_dir)
    several = list(channels) if channels and len(channels) > 1 else None
    if is_case_list(source):
        return split_phases(read_case_list(source, several)[0])
    return find_in_folder(source, several)


def find_in_folder(source: Path, channels: Sequence[str] | None) -> list[Case]:
    """Return the cases of a folder as :func:`find_images` does, with any number of ``channels`` matched by name."""
    paired = paired_folders(source)
    for folder in (source / "imagesTs", source / "imagesTr", paired.images if paired else source):
        if folder.exists() and (scans := find_scans(folder, LABEL_FOLDERS)):
            break
    else:
        raise no_images_in(source)
    root = dataset_root(folder)
    numbered = any(scan.name.endswith("_0000") for scan in scans)
    description = read_description(root) if root and (numbered or channels) else None
    # In a plain folder, scan_0000 and scan_0001 are two cases. So they are if the Decathlon's list says so.
    if description and numbered and not _lists_channel_files(description.content):
        cases = group_channels(scans, len(description.channels))
    elif not description and channels and all(CHANNEL_FILE.fullmatch(scan.name) for scan in scans) and numbered:
        cases = group_channels(scans, len(channels))
    else:
        cases = split_phases(named_cases(without_links(scans)))
    if description and channels:
        cases = select_channels(cases, description.channels, channels, description.path)
    logger.info("Found %d image(s) in %s.", len(cases), folder)
    return check_unique_names(cases)


def dataset_root(folder: Path) -> Path | None:
    """Return the folder of the ``dataset.json`` that describes this one, if any does."""
    root = folder.absolute().parent if folder.absolute().name in ("imagesTr", "imagesTs") else folder
    return root if describes_cases(root) else None


def is_labelled_export(root: Path) -> bool:
    """Return whether it holds DICOM Segmentations or RT Structure Sets, other than our own results."""
    return any(not label.is_ours for label in find_dicom_labels(root))


def _read_undescribed(root: Path) -> LabelledCases:
    paired = paired_folders(root)
    if paired is None and not is_labelled_export(root):
        raise InputError(
            f"{root}: has no dataset.json that lists cases, and no images/ beside labels/. Give the data set's root or "
            f"a CSV list, or write a dataset.json like {EXAMPLE}"
        )
    scans = find_scans_or_pictures(paired.images if paired else root)
    if not scans:
        raise no_images_in(paired.images if paired else root)
    cases = by_name(split_phases(named_cases(without_links(scans))))
    cases = paired.labelled(cases) if paired else with_own_labels(cases, root)
    labels = read_description(root).labels if description_in(root).is_file() else _labels_held(root, cases)
    return LabelledCases(root, cases, ["image"], labels)


def _lists_channel_files(content: dict) -> bool:
    return "_0000." in str([content.get("training"), content.get("test")])


def _segments_held(cases: Sequence[Case]) -> dict[int, str]:
    """Return the labels of files whose segments have names. Each keeps its first value, if that is still free."""
    held = []
    for case in cases:
        with suppress(InputError):  # It is named when its case is loaded.
            held.append({value: name for value, name in structures_in(case.labels[0]).items() if plain_name(name)})
    return {0: "background"} | merge_names(held) if any(held) else {}


def _labels_held(path: Path, cases: Sequence[Case]) -> dict[int, str]:
    cases = one_per_rater(cases)
    named = _segments_held(cases)
    if named:
        return named
    counts: Counter[int] = Counter()
    held, faults = [], []
    for case in cases:
        try:
            values, names = _values_held(case.labels[0]), value_names(case.labels[0])
            counts.update(values)
            held.append({value: names.get(value, f"label {value}") for value in values})
        except InputError as error:  # It is named again when its case is loaded.
            faults.append(error)
    if not counts:
        raise InputError(
            f"{path}: has no usable label. {faults[0] if faults else 'All are empty. Draw or export them.'}"
        )
    logger.info(
        "Label values: %s.", ", ".join(f"{value} in {count} label(s)" for value, count in sorted(counts.items()))
    )
    return {0: "background"} | merge_names(held)


def _values_held(path: Path) -> list[int]:
    values = list(structures_in(path)) or np.unique(read_label(path).numpy().round()).astype(int).tolist()
    if len(values) > _MAX_LABEL_VALUES or min(values) < 0:
        raise InputError(
            f"{path}: holds {len(values):,} values from {min(values)} to {max(values)}, and so is an image and no "
            f"label. If they are structures, name them in a dataset.json."
        )
    return [value for value in values if value]


def read_pictures(dataset_dir: PathLike | None, structure: str = "structure") -> LabelledCases:
    """Return the labelled pictures of a folder with ``images/`` and ``masks/`` or raters' folders, or of a list.

    The channels are red, green and blue if any picture is in colour.

    Args:
        structure: the name of what black-and-white masks show. It gets the label value 1.
    """
    found = read_decathlon(dataset_dir)
    counts = set(map(_count_channels, found.cases)) - {0}
    count = max(counts, default=1)
    channels = {1: ["grey"], 3: _COLOURS}.get(count) or [f"channel {number + 1}" for number in range(count)]
    values = set(found.labels) - {0}
    if description_in(found.root).is_file():
        return replace(found, channels=channels)
    if len(values) > _MAX_UNNAMED_LABELS:
        raise InputError(
            f"{existing_source(dataset_dir)}: its masks hold {len(values)} grey levels, as after smoothing or JPEG "
            "compression. Save them as PNG with one whole number a structure, or name the values in a dataset.json."
        )
    labels = {0: "background", 1: str(structure)} if values <= {1, WHITE} else found.labels
    if labels is found.labels:
        logger.warning(
            "The masks hold the values %s, so no structure is called %r. To name them, write a dataset.json beside "
            'images/, as in {"labels": {"1": "cell", "2": "nucleus"}}.',
            ", ".join(map(str, sorted(values))),
            structure,
        )
    return replace(found, channels=channels, labels=labels)


def _count_channels(case: Case) -> int:
    with suppress(InputError):  # It is named when its case is loaded.
        return len(read_plane(case.images))
    return 0
