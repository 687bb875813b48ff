"""The cases of any model, in whichever layout they lie."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, as_cases, by_name, existing_source
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.decathlon import (
    LABEL_FOLDERS,
    dataset_root,
    find_images,
    find_in_folder,
    is_labelled_export,
    read_decathlon,
)
from monai_uq.cases.descriptions import CHANNEL_FILE, describes_cases, group_channels, with_described_labels
from monai_uq.cases.folders import (
    FoundImage,
    find_pictures,
    find_scans,
    named_cases,
    no_images_in,
    scan_at,
    without_links,
)
from monai_uq.cases.lesions import find_lesion_images, read_lesion_cases
from monai_uq.cases.paired import paired_folders
from monai_uq.cases.series import split_phases, with_own_labels
from monai_uq.cases.short_axis import find_short_axis_images, read_short_axis_cases
from monai_uq.io.dicom_files import is_dicom_file

# A folder, a CSV list or one image; several images; cases; or one image in memory.
Images = PathLike | Sequence[PathLike] | Sequence[Case] | Case | torch.Tensor | np.ndarray
# A labelled data set, a CSV list, or cases with labels.
LabelledData = PathLike | Sequence[Case]
# How a model's data lie on disk. With "any" that is told from the files. The others are those of our bundles.
Layout = Literal["any", "decathlon", "lesions", "short_axis", "pictures"]


def find_cases(images: Images, channels: Sequence[str] = (), numbered: int = 0, layout: Layout = "any") -> list[Case]:
    """Return the cases to predict.

    Args:
        channels: the names of the model's several channels, where they are known.
        numbered: if not 0, the files ``CASE_0000``, ``CASE_0001`` and so on are so many channels of one case.
    """
    if isinstance(images, Mapping):
        return [Case.of_item(images)]
    if isinstance(images, torch.Tensor | np.ndarray):
        case = Case.of_item({"image": images})
        return [replace(case, name=case.name.removesuffix("_0000" if numbered else ""))]
    if not isinstance(images, str | OsPathLike | Iterable | None):
        raise InputError(f"The image is a {type(images).__name__}. Give its path, or load it with MONAI's LoadImage.")
    if not isinstance(images, str | OsPathLike | None):
        listed = list(images)
        cases = [one for one in listed if isinstance(one, Case)]
        paths = [one for one in listed if not isinstance(one, Case)]
        return by_name(cases + (_cases_of_files(paths, numbered) if paths or not cases else []))
    if layout == "any":
        return _find_in_any_layout(images, channels, numbered)
    if layout == "pictures":
        return _find_in_any_layout(images, (), 0)
    if layout == "short_axis":
        return find_short_axis_images(images)
    return (find_lesion_images if layout == "lesions" else find_images)(images, channels)


def find_labelled_cases(
    data: LabelledData,
    channels: Sequence[str] = (),
    numbered: int = 0,
    layout: Layout = "any",
    label_name: str | None = None,
) -> list[Case]:
    """Return the labelled cases, with any names that the data set gives their values. See :func:`find_cases`.

    Args:
        label_name: what the label's file is called in the layout "lesions".
    """
    if not isinstance(data, str | OsPathLike | None):
        cases = by_name(as_cases(data))
        lacking = [case.name for case in cases if not case.is_labelled]
        if lacking or not cases:
            raise InputError(f"{lacking[0] if lacking else 'The list'}: has no label. Give cases that have one each.")
        return cases
    source = existing_source(data)
    if layout == "pictures":
        cases = _find_labelled_in_any_layout(source, (), 0)
    elif layout == "any" or (not describes_cases(source) and paired_folders(source)):
        cases = _find_labelled_in_any_layout(source, channels, numbered)
    elif layout == "short_axis":
        cases = read_short_axis_cases(source)
    elif layout == "lesions":
        cases = read_lesion_cases(source, channels, label_name).cases
    else:
        cases = read_decathlon(source, channels).cases
    return with_described_labels(cases, source if source.is_dir() else source.parent)


def _find_in_any_layout(images: PathLike, channels: Sequence[str], numbered: int) -> list[Case]:
    source, names = existing_source(images), list(channels) if len(channels) > 1 else None
    if is_case_list(source):
        return split_phases(read_case_list(source, names)[0])
    folder = next((source / name for name in ("imagesTs", "imagesTr") if any((source / name).glob("*"))), source)
    if folder == source and (paired := paired_folders(source)):
        folder = paired.images
    scans = find_scans(folder, LABEL_FOLDERS)
    if not scans:
        return _cases_of_files(_pictures_in(folder), numbered)
    if dataset_root(folder):
        return find_in_folder(source, names)
    if _are_numbered([scan.name for scan in scans]) and numbered:
        return _cases_of_scans(scans, numbered)
    if names and source.is_dir():
        # Either each case has a file for each sequence, or one file holds them all.
        with suppress(InputError):
            return find_lesion_images(source, names)
    stems = {scan.name for scan in scans}
    return _cases_of_scans([scan for scan in scans if not (scan.name.endswith("_gt") and scan.name[:-3] in stems)])


def _find_labelled_in_any_layout(source: Path, channels: Sequence[str], numbered: int) -> list[Case]:
    names = list(channels) if len(channels) > 1 else None
    if is_case_list(source):
        return read_case_list(source, names, labelled=True)[0]
    if describes_cases(source):
        return read_decathlon(source, names).cases
    if paired := paired_folders(source):
        return paired.labelled(find_cases(paired.images, channels, numbered))
    if is_labelled_export(source):
        return with_own_labels(find_cases(source, channels, numbered), source)
    if any(source.rglob("*_gt.*")):
        return read_short_axis_cases(source)
    try:
        return read_lesion_cases(source, names).cases
    except InputError as error:
        raise InputError(
            f"{source}: holds no labelled cases. Give a folder with images/ and labels/, one with a dataset.json, "
            f'or a CSV list with the columns "image" and "label". As one folder a case it fails too: {error}'
        ) from error


def _cases_of_files(paths: Sequence[PathLike], numbered: int = 0) -> list[Case]:
    scans = [scan_at(existing_source(path)) for path in paths]
    if not scans:
        raise InputError("No images were given. Give their folder, their files or a CSV list.")
    # A pattern such as scan/* names every slice of a series.
    unique = {(scan.path.parent, scan.name) if is_dicom_file(scan.path) else n: scan for n, scan in enumerate(scans)}
    return _cases_of_scans(list(unique.values()), numbered)


def _cases_of_scans(scans: Sequence[FoundImage], numbered: int = 0) -> list[Case]:
    if numbered and _are_numbered([scan.name for scan in scans]):
        return by_name(group_channels(scans, numbered))
    return by_name(split_phases(named_cases(without_links(scans))))


def _are_numbered(names: Sequence[str]) -> bool:
    return all(map(CHANNEL_FILE.fullmatch, names)) and any(name.endswith("_0000") for name in names)


def _pictures_in(folder: Path) -> list[Path]:
    pictures = find_pictures(folder / "images" if (folder / "images").is_dir() else folder, LABEL_FOLDERS)
    if not pictures:
        raise no_images_in(folder)
    return pictures
