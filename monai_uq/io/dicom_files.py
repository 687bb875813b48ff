"""Sorting a folder's DICOM files into series."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.misc import is_dicom

from monai_uq.base.errors import InputError
from monai_uq.io.formats import IMAGE_ENDINGS, naming_damage

_SCAN_CLASSES = re.compile(r"\b(MR|CT|PET|Positron Emission Tomography) Image Storage")


@dataclass(frozen=True)
class Slice:
    """One file. ``position`` is that of its first pixel and ``steps`` lead along a row and a column, in LPS mm."""

    path: Path
    fault: str = ""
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
    if path.name.startswith(".") or path.name.lower().endswith(IMAGE_ENDINGS):
        return False
    with suppress(OSError):
        return path.suffix.lower() in (".dcm", ".ima") or (path.is_file() and is_dicom(path))
    return False


def list_series(folder: Path) -> list[list[Slice]]:
    """The series in one folder. Reports, screenshots, localizers and copies of a file are passed over."""
    files = [(path, path.lstat()) for path in sorted(folder.iterdir()) if is_dicom_file(path)]
    slices = [it for path, stat in files if (it := _read_slice(path, stat.st_ctime_ns, stat.st_size))]
    by_uid: dict[str, dict[Slice, Slice]] = defaultdict(dict)
    for it in slices:
        by_uid[it.series].setdefault(replace(it, path=folder), it)
    unreadable = list(by_uid.pop("", {}).values())
    series: dict[Any, list[Slice]] = defaultdict(list)
    for uid, members in by_uid.items():
        # Some scanners make each slice of a cine stack a series of its own.
        first, is_one_slice = next(iter(members)), len({it.position for it in members}) == 1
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
        names = [f"{it}_{end}" if counts[it.casefold()] > 1 else it for it, end in zip(names, endings, strict=True)]
    return names


def series_at(path: Path) -> list[Slice]:
    """The only series in a folder, or the one that a file belongs to."""
    series = list_series(path if path.is_dir() else path.parent)
    if not path.is_dir():
        series = [members for members in series if any(it.path == path for it in members)]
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


@lru_cache(maxsize=50_000)
def _read_slice(path: Path, *_changed: int) -> Slice | None:
    """Kept until the file changes, since each phase and each series of a folder asks for all of its files."""
    found = Slice(path)
    try:
        with reading_dicom(path):
            tags = pydicom.dcmread(path, stop_before_pixels=True)
            kind = tags.file_meta.get("MediaStorageSOPClassUID") or tags.SOPClassUID
            if "TransferSyntaxUID" in tags.file_meta and not _is_scan(kind.name, tags):
                return None
            if "LOCALIZER" in (image_type := tags.get("ImageType") or ()):
                return None
            found = replace(
                found,
                study=tags.get("StudyInstanceUID", ""),
                number=str(tags.get("SeriesNumber") or ""),
                description=tags.get("SeriesDescription", ""),
                instance=f"{tags.get('SOPInstanceUID')} {tags.get('InstanceNumber')}",
            )
            series = tags.SeriesInstanceUID or "unnamed"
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
