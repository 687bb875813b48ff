"""Sorting a folder's DICOM files into series."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from monai_uq.base.errors import InputError
from monai_uq.io.formats import IMAGE_ENDINGS, UNREAD_ENDINGS, naming_damage

# A file without the standard's preamble begins with its first tag: of the group 2 or 8, with a short value.
_BARE_START = re.compile(rb"(?s)[\x02\x08]\x00.\x00(?:[A-Z]{2}.\x00|.\x00\x00\x00)")
_SCAN_CLASSES = re.compile(r"\b(MR|CT|PET|Positron Emission Tomography) Image Storage")


@dataclass(frozen=True)
class Slice:
    """One file. ``position`` is that of its first pixel and ``steps`` lead along a row and a column, in LPS mm."""

    path: Path
    fault: str = ""
    patient: str = ""
    study: str = ""
    series: str = ""
    number: str = ""
    description: str = ""
    instance: str = ""
    shape: tuple[int, ...] = ()
    position: tuple[float, ...] = ()
    steps: tuple[float, ...] = ()
    time: float = 0
    is_cine: bool = False


@contextmanager
def reading_dicom(path: Path) -> Iterator[None]:
    """Name damage, and keep quiet about the UIDs and other values in which most scanners depart from the standard."""
    with naming_damage(path), warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        yield


def is_dicom_file(path: Path) -> bool:
    """By its content, since most have no ending; or by its ending, so that a damaged one is not overlooked."""
    if path.name.startswith(".") or path.name.lower().endswith((*IMAGE_ENDINGS, *UNREAD_ENDINGS)):
        return False
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    try:
        if path.is_symlink():
            path.stat()
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        # What cannot be opened may be a slice, or a link to a folder of them, unless its ending says otherwise.
        return os.path.lexists(path) and not path.suffix[1:].isalpha()
    return start[128:] == b"DICM" or bool(_BARE_START.match(start))


def read_tags(path: Path, stop_before_pixels: bool = False) -> pydicom.Dataset:
    """Also of a file without the preamble and the group that says how it is encoded."""
    with path.open("rb") as file:
        start = file.read(132)
    if start[128:] != b"DICM" and not _BARE_START.match(start):
        raise ValueError("it has no DICOM header")
    tags = pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True)
    if start[128:] != b"DICM" and "TransferSyntaxUID" not in tags.file_meta:
        is_explicit = start[4:6].isalpha()
        tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian if is_explicit else ImplicitVRLittleEndian
    return tags


def list_series(folder: Path) -> list[list[Slice]]:
    """The series in one folder. Reports, screenshots, localizers and copies of a file are passed over."""
    files = [(path, path.lstat()) for path in sorted(folder.iterdir()) if is_dicom_file(path)]
    slices = [member for path, stat in files if (member := _read_slice(path, stat.st_ctime_ns, stat.st_size))]
    by_uid: dict[str, dict[Slice, Slice]] = defaultdict(dict)
    for member in slices:
        by_uid[member.series].setdefault(replace(member, path=folder), member)
    unreadable = list(by_uid.pop("", {}).values())
    series: dict[Any, list[Slice]] = defaultdict(list)
    for uid, members in by_uid.items():
        # Some scanners make each slice of a cine stack a series of its own.
        first, is_one_slice = next(iter(members)), len({member.position for member in members}) == 1
        plane = (first.study, first.shape, *np.round(first.steps, 2))
        series[plane if is_one_slice and not first.fault else uid] += members.values()
    # A file that does not say whose it is may be any series' last slice, which no gap would reveal.
    return [members + unreadable for members in series.values() or ([[]] if unreadable else [])]


def name_series(series: list[list[Slice]]) -> list[str]:
    """Tell series apart by their descriptions, else by their numbers, else by their order."""
    descriptions = [re.sub(r"\W+", "_", members[0].description).strip("_") for members in series]
    names = [name or f"series{members[0].number}" for name, members in zip(descriptions, series, strict=True)]
    for endings in ([members[0].number for members in series], range(1, len(series) + 1)):
        counts = Counter(name.casefold() for name in names)
        names = [
            f"{member}_{end}" if counts[member.casefold()] > 1 else member
            for member, end in zip(names, endings, strict=True)
        ]
    return names


def series_at(path: Path) -> list[Slice]:
    """The only series in a folder, or the one that a file belongs to."""
    series = list_series(path if path.is_dir() else path.parent)
    if not path.is_dir():
        series = [members for members in series if any(member.path == path for member in members)]
    if len(series) > 1:
        raise InputError(
            f"{path}: holds {len(series)} DICOM series ({', '.join(name_series(series))}). "
            "Give each a folder of its own, or name one file of the series that you mean."
        )
    if not series:
        raise InputError(f"{path}: is not an image ({', '.join(IMAGE_ENDINGS)}), nor an MR, CT or PET DICOM series.")
    return series[0]


def _is_scan(kind: str, tags: pydicom.Dataset) -> bool:
    """Converters store slices as secondary captures. Unlike screenshots, those are grey and have a place."""
    is_placed = "ImagePositionPatient" in tags and tags.get("PhotometricInterpretation") == "MONOCHROME2"
    return bool(_SCAN_CLASSES.search(kind)) or (kind == "Secondary Capture Image Storage" and is_placed)


def _is_other_examination(kind: str) -> bool:
    """Such as ultrasound or an X-ray: an image that somebody may expect a result for."""
    return "Image Storage" in kind and "Secondary Capture" not in kind


@lru_cache(maxsize=50_000)
def _read_slice(path: Path, *_changed: int) -> Slice | None:
    """Kept until the file changes, since each phase and each series of a folder asks for all of its files."""
    found = Slice(path)
    try:
        with reading_dicom(path):
            tags = read_tags(path, stop_before_pixels=True)
            kind = tags.file_meta.get("MediaStorageSOPClassUID") or tags.SOPClassUID
            is_scan = _is_scan(kind.name, tags) or "TransferSyntaxUID" not in tags.file_meta
            if not is_scan and not _is_other_examination(kind.name):
                return None
            if "LOCALIZER" in (image_type := tags.get("ImageType") or ()):
                return None
            found = replace(
                found,
                patient=str(tags.get("PatientID") or ""),
                study=tags.get("StudyInstanceUID", ""),
                number=str(tags.get("SeriesNumber") or ""),
                description=tags.get("SeriesDescription", ""),
                instance=f"{tags.get('SOPInstanceUID')} {tags.get('InstanceNumber')}",
            )
            series = tags.SeriesInstanceUID or "unnamed"
            if not is_scan:
                fault = f"{path}: is of the kind {kind.name!r}, and only MR, CT and PET series are read. Move it away."
                return replace(found, series=series, fault=fault)
            is_packed = int(tags.get("NumberOfFrames") or 1) > 1 or "Enhanced" in kind.name or "MOSAIC" in image_type
            if is_packed or tags.PhotometricInterpretation != "MONOCHROME2":
                cause = "holds several frames in one file" if is_packed else "is in colour or inverted"
                fault = f"{path}: {cause}, which is not read. Convert it to NIfTI, for example with dcm2niix."
                return replace(found, series=series, fault=fault)
            directions, sizes = np.reshape(tags.ImageOrientationPatient, (2, 3)), np.array(tags.PixelSpacing)[::-1]
            steps = directions * (sizes / np.linalg.norm(directions, axis=1))[:, None]
            return replace(
                found,
                series=series,
                shape=(int(tags.Columns), int(tags.Rows)),
                position=tuple(np.reshape(tags.ImagePositionPatient, 3).astype(float).tolist()),
                steps=tuple(steps.ravel().tolist()),
                time=float(tags.get("TriggerTime") or 0),
                is_cine=int(tags.get("CardiacNumberOfImages") or 0) > 1,
            )
    except InputError as error:
        return replace(found, fault=str(error))
