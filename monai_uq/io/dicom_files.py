"""Sorting a folder's DICOM files into series, labels and the rest."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from pydicom.uid import SecondaryCaptureImageStorage

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_headers import LOCALIZER, SCREENSHOT, DicomLabel, PassedOver, Slice, read_header
from monai_uq.io.dicom_tags import starts_as_dicom
from monai_uq.io.formats import IMAGE_ENDINGS, UNREAD_ENDINGS

# It differs once a file or folder has changed.
_Stamp = tuple[int, ...]


@dataclass(frozen=True)
class Listing:
    """The DICOM files of one folder. A series has no two copies of a slice."""

    series: list[list[Slice]]
    labels: list[DicomLabel]
    passed_over: list[PassedOver]
    stamps: dict[Path, _Stamp]

    @cached_property
    def names(self) -> list[str]:
        """The names of its series: their descriptions, with their numbers or their order where those are equal."""
        firsts = [members[0] for members in self.series]
        names = [re.sub(r"\W+", "_", first.description).strip("_") or f"series{first.number}" for first in firsts]
        for endings in ([first.number for first in firsts], range(1, len(firsts) + 1)):
            counts = Counter(name.casefold() for name in names)
            names = [
                f"{name}_{ending}" if counts[name.casefold()] > 1 else name
                for name, ending in zip(names, endings, strict=True)
            ]
        return names

    @cached_property
    def index_of(self) -> dict[Path, int]:
        """The index in ``series`` of each file's series."""
        return {member.path: index for index, members in enumerate(self.series) for member in members}


def is_dicom_file(path: Path) -> bool:
    """Return whether a file is DICOM by its content, as most have no ending, or by its ending, as it may be damaged."""
    if path.name.startswith(".") or path.name.lower().endswith((*IMAGE_ENDINGS, *UNREAD_ENDINGS)):
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    try:
        if path.is_symlink():
            path.stat()
        return path.is_file() and starts_as_dicom(path)
    except OSError:
        # What cannot be opened may be a slice, or a link to a folder of them, unless its ending says otherwise.
        return os.path.lexists(path) and not path.suffix[1:].isalpha()


def dicom_label_at(path: Path) -> DicomLabel | None:
    """Return the Segmentation or RT Structure Set that a file is, or the only one in a folder, or else None."""
    if path.is_dir():
        labels = listing_at(path).labels
        return labels[0] if len(labels) == 1 else None
    header = _read_header(path, _stamp(path)) if is_dicom_file(path) else None
    return header if isinstance(header, DicomLabel) else None


def listing_at(path: Path) -> Listing:
    """Return the listing of a folder, or of the one that holds a file.

    Of a file, only its own series is looked at again, so that loading each series of a large folder takes linear time.
    """
    folder = path if path.is_dir() else path.parent
    listing = _list(folder, _stamp(folder))
    index = listing.index_of.get(path)
    files = listing.stamps if index is None else {member.path for member in listing.series[index]}
    if any(_stamp(file) != listing.stamps[file] for file in files):
        _list.cache_clear()
    return _list(folder, _stamp(folder))


def series_at(path: Path) -> list[Slice]:
    """Return the only series in a folder, or the one that a file belongs to."""
    listing, is_folder = listing_at(path), path.is_dir()
    if is_folder and len(listing.series) > 1:
        raise InputError(
            f"{path}: holds {len(listing.series)} DICOM series ({', '.join(listing.names)}). Pick one by its "
            "description with --series, or name one file of the series that you mean."
        )
    if path in listing.index_of or (is_folder and listing.series):
        return listing.series[listing.index_of.get(path, 0)]
    others = {other.what for other in listing.passed_over if is_folder or other.path == path}
    others |= {"label" for label in listing.labels if is_folder or label.path == path}
    cause = f", but a DICOM {' and '.join(sorted(others))}" if others else ""
    raise InputError(f"{path}: is not an image ({', '.join(IMAGE_ENDINGS)}), nor an MR, CT or PET DICOM series{cause}.")


def series_files(path: Path) -> list[Path]:
    """Return the files of the series that a file belongs to, if it belongs to any."""
    if dicom_label_at(path):
        return []
    listing = listing_at(path)
    members = listing.series[listing.index_of[path]] if path in listing.index_of else []
    return sorted({member.path for member in members})


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size


@lru_cache(maxsize=50_000)
def _read_header(path: Path, _stamp: _Stamp) -> list[Slice] | DicomLabel | PassedOver:
    return read_header(path)


@lru_cache(maxsize=1000)
def _list(folder: Path, _folder_stamp: _Stamp) -> Listing:
    stamps = {path: _stamp(path) for path in _dicom_files_in(folder)}
    headers = [_read_header(path, stamp) for path, stamp in stamps.items()]
    series, passed_over = _sort_into_series(
        member for header in headers if isinstance(header, list) for member in header
    )
    passed_over += [header for header in headers if isinstance(header, PassedOver)]
    return Listing(series, [header for header in headers if isinstance(header, DicomLabel)], passed_over, stamps)


def _dicom_files_in(folder: Path) -> list[Path]:
    """Return the DICOM files, and any empty file that is numbered like them, which is a slice whose copy has failed."""
    paths = set(folder.iterdir())
    found = set(filter(is_dicom_file, paths))
    patterns = {re.sub(r"\d+", "0", path.name) for path in found}
    alike = (path for path in paths - found if re.sub(r"\d+", "0", path.name) in patterns)
    return sorted(found | {path for path in alike if path.is_file() and not path.stat().st_size})


def _sort_into_series(slices: Iterable[Slice]) -> tuple[list[list[Slice]], list[PassedOver]]:
    by_uid: dict[str, dict[Slice, Slice]] = defaultdict(dict)
    for member in slices:
        by_uid[member.series].setdefault(replace(member, path=Path()), member)
    unreadable = list(by_uid.pop("", {}).values())
    series: dict[Hashable, list[Slice]] = defaultdict(list)
    passed_over = []
    for uid, unique in by_uid.items():
        members, strays = _without_strays(list(unique.values()))
        passed_over += [PassedOver(stray.path, LOCALIZER) for stray in strays]
        if not members:
            continue
        # Some scanners make each slice of a cine stack a series of its own.
        first, is_one_slice = members[0], _count_places(members) == 1
        plane = (first.study, first.shape, *np.round(first.steps, 2))
        series[plane if is_one_slice and not first.fault else uid] += members
    scans = []
    for members in series.values():
        if members[0].kind == SecondaryCaptureImageStorage and _count_places(members) == 1 and not members[0].fault:
            passed_over += [PassedOver(member.path, SCREENSHOT) for member in members]
        else:
            scans.append(members)
    # A file that does not say whose it is may be any series' last slice, which no gap would reveal.
    return [members + unreadable for members in scans or ([[]] if unreadable else [])], passed_over


def _without_strays(members: list[Slice]) -> tuple[list[Slice], list[Slice]]:
    """Return the slices of a series' stack, and apart from them any images that show where other slices lie.

    Those are one image across the stack, or all if no two are parallel, as in three planes or a turning projection.
    """
    if len(members) < 3 or any(member.fault for member in members):
        return members, []
    steps = np.array([member.steps for member in members]).reshape(-1, 2, 3)
    directions = steps / np.linalg.norm(steps, axis=2, keepdims=True)
    if len(np.unique(directions.round(2), axis=0)) == len(members):
        return [], members
    is_stray = np.abs(directions - np.median(directions, axis=0)).max(axis=(1, 2)) > 0.1
    if is_stray.sum() != 1:
        return members, []
    stray = members[int(is_stray.argmax())]
    return [member for member in members if member is not stray], [stray]


def _count_places(members: list[Slice]) -> int:
    return len({member.position for member in members})
