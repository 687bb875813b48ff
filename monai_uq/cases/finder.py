"""The cases of any model, in whichever layout they lie."""

from collections.abc import Sequence
from contextlib import suppress
from os import PathLike as OsPathLike
from pathlib import Path

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, by_name, existing_source
from monai_uq.cases.case_lists import is_case_list, read_case_list
from monai_uq.cases.decathlon import LABEL_FOLDERS, dataset_root, find_in_folder, is_labelled_export, read_decathlon
from monai_uq.cases.descriptions import CHANNEL_FILE, description_in, group_channels, with_described_labels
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
from monai_uq.cases.short_axis import read_short_axis_cases
from monai_uq.io.dicom_files import is_dicom_file

# A folder, a list of cases or one image; or several images.
Images = PathLike | Sequence[PathLike]


def find_cases(images: Images, channels: Sequence[str] = (), numbered: int = 0) -> list[Case]:
    """The cases to predict.

    Args:
        channels: the names of the model's several channels, where they are known.
        numbered: if not 0, the files ``CASE_0000``, ``CASE_0001`` and so on are so many channels of one case.
    """
    if not isinstance(images, str | OsPathLike):
        return cases_of_files(images, numbered)
    source, names = existing_source(images), list(channels) if len(channels) > 1 else None
    if is_case_list(source):
        return split_phases(read_case_list(source, names)[0])
    folder = next((source / name for name in ("imagesTs", "imagesTr") if any((source / name).glob("*"))), source)
    if folder == source and (paired := paired_folders(source)):
        folder = paired.images
    scans = find_scans(folder, LABEL_FOLDERS)
    if not scans:
        return cases_of_files(_pictures_in(folder), numbered)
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


def find_labelled_cases(data: PathLike, channels: Sequence[str] = (), numbered: int = 0) -> list[Case]:
    """Return the labelled cases, with any names that the data set gives their values. See :func:`find_cases`."""
    source, names = existing_source(data), list(channels) if len(channels) > 1 else None
    root = source.parent if is_case_list(source) else source
    if is_case_list(source):
        cases = read_case_list(source, names, labelled=True)[0]
    elif description_in(root).is_file():
        cases = read_decathlon(source, names).cases
    elif paired := paired_folders(source):
        cases = paired.labelled(find_cases(paired.images, channels, numbered))
    elif is_labelled_export(source):
        cases = with_own_labels(find_cases(source, channels, numbered), source)
    elif any(source.rglob("*_gt.*")):
        cases = read_short_axis_cases(source)
    else:
        try:
            cases = read_lesion_cases(source, names).cases
        except InputError as error:
            raise InputError(
                f"{source}: holds no labelled cases. Give a folder with images/ and labels/, one with a dataset.json, "
                f'or a CSV list with the columns "image" and "label". As one folder a case it fails too: {error}'
            ) from error
    return with_described_labels(cases, root)


def has_paired_folders(data: PathLike | None) -> bool:
    """Whether it has a folder of images and one of labels, and no description of them."""
    source = existing_source(data)
    return not description_in(source).is_file() and paired_folders(source) is not None


def cases_of_files(paths: Sequence[PathLike], numbered: int = 0) -> list[Case]:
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
