"""Data sets with one image a case: the layouts of the Decathlon and nnU-Net, lists of cases, and plain folders."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, LabelledCases, by_name, check_unique_names, existing_source
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.descriptions import (
    CHANNEL_FILE,
    DESCRIPTION,
    EXAMPLE,
    group_channels,
    read_described_cases,
    read_description,
    select_channels,
)
from monai_uq.cases.folders import find_pictures, find_scans, name_apart, no_images_in, scan_at
from monai_uq.cases.paired import paired_folders
from monai_uq.cases.raters import one_per_rater
from monai_uq.io.labels import plain_name, read_label, segment_names

logger = logging.getLogger(__name__)

LABEL_FOLDERS = ("labels", "labelstr", "labelsts", "masks", "segmentations")
_MAX_LABEL_VALUES = 256


def read_decathlon(dataset_dir: PathLike | None, channels: Sequence[str] | None = None) -> LabelledCases:
    """The labelled cases, channels and classes of a folder with a ``dataset.json``, or of a CSV list.

    A folder may also have ``images/`` beside ``labels/`` or raters' folders. Without a ``dataset.json``, the classes
    are the segments or values that the labels hold.

    Args:
        channels: those of a trained model. Several are matched to the data set's by name.
    """
    source = existing_source(dataset_dir)
    several = list(channels) if channels and len(channels) > 1 else None
    if is_case_list(source):
        cases, columns = read_case_list(source, several, labelled=True)
        if not (source.parent / DESCRIPTION).is_file():
            return LabelledCases(source.parent, cases, columns, _labels_held(source, cases))
        description = read_description(source.parent)
        names = description.channels if columns == ["image"] else columns
        return LabelledCases(source.parent, cases, names, description.labels)
    if not (source / DESCRIPTION).is_file():
        return _read_paired_folders(source)
    found = read_described_cases(source)
    if several is None:
        return found
    cases = select_channels(found.cases, found.channels, several, source / DESCRIPTION)
    return LabelledCases(source, cases, several, found.labels)


def find_images(dataset_dir: PathLike | None, channels: Sequence[str] | None = None) -> list[Case]:
    """The images in a CSV list, or in a folder and below it; of a data set's root, in ``imagesTs`` or ``imagesTr``.

    Args:
        channels: those of the model. With several, files ``CASE_0000``, ``CASE_0001`` and so on are one case even
            without a ``dataset.json``, and are matched by name with one.
    """
    source = existing_source(dataset_dir)
    several = list(channels) if channels and len(channels) > 1 else None
    if is_case_list(source):
        return read_case_list(source, several)[0]
    return find_in_folder(source, several)


def find_in_folder(source: Path, channels: Sequence[str] | None) -> list[Case]:
    """As :func:`find_images`, with any number of ``channels`` matched by name."""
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
        cases = [{"case": name, "image": str(scan.path)} for name, scan in zip(name_apart(scans), scans, strict=True)]
    if description and channels:
        cases = select_channels(cases, description.channels, channels, description.path)
    logger.info("Found %d image(s) in %s.", len(cases), folder)
    return check_unique_names(cases)


def dataset_root(folder: Path) -> Path | None:
    """The folder of the ``dataset.json`` that describes this one, if any does."""
    root = folder.absolute().parent if folder.absolute().name in ("imagesTr", "imagesTs") else folder
    return root if (root / DESCRIPTION).is_file() else None


def _read_paired_folders(root: Path) -> LabelledCases:
    paired = paired_folders(root)
    if paired is None:
        raise InputError(
            f"{root}: has no dataset.json, and no images/ beside labels/. Give the data set's root or a CSV list, or "
            f"write a dataset.json like {EXAMPLE}"
        )
    scans = find_scans(paired.images) or list(map(scan_at, find_pictures(paired.images)))
    if not scans:
        raise no_images_in(paired.images)
    cases = [{"case": name, "image": str(scan.path)} for name, scan in zip(name_apart(scans), scans, strict=True)]
    cases = paired.labelled(by_name(cases))
    return LabelledCases(root, cases, ["image"], _labels_held(root, cases))


def _lists_channel_files(content: dict) -> bool:
    return "_0000." in str([content.get("training"), content.get("test")])


def _segments_held(cases: Sequence[Case]) -> dict[int, str]:
    """The labels of files whose segments have names. Each keeps the first value that it had, if that is still free."""
    labels = {0: "background"}
    for case in cases:
        with suppress(InputError):  # It is named when its case is loaded.
            for (_, value), name in segment_names(case["label"]).items():
                if plain_name(name) not in ("", *map(plain_name, labels.values())):
                    labels[max(labels) + 1 if value in labels else value] = name
    return dict(sorted(labels.items())) if len(labels) > 1 else {}


def _labels_held(path: Path, cases: Sequence[Case]) -> dict[int, str]:
    cases = one_per_rater(cases)
    named = _segments_held(cases)
    if named:
        return named
    counts: Counter[int] = Counter()
    for case in cases:
        with suppress(InputError):  # It is named when its case is loaded.
            values = np.unique(read_label(case["label"]).numpy().round())
            if len(values) > _MAX_LABEL_VALUES or values[0] < 0:
                continue
            counts.update(values[values > 0].astype(int).tolist())
    if not counts:
        raise InputError(f"{path}: none of its labels, such as {cases[0]['label']}, can be read and marks anything.")
    logger.info(
        "Label values: %s.", ", ".join(f"{value} in {count} label(s)" for value, count in sorted(counts.items()))
    )
    return {0: "background"} | {value: f"label {value}" for value in sorted(counts)}
