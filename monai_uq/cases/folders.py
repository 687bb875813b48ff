"""Finding the images below a folder, and giving each a name of its own."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import folded, legible
from monai_uq.io.dicom_files import is_dicom_file, list_series, name_series
from monai_uq.io.formats import IMAGE_ENDINGS
from monai_uq.io.images import has_image_ending, has_unread_ending, image_stem
from monai_uq.io.marks import mark_of
from monai_uq.io.nifti import read_nifti_header
from monai_uq.io.pictures import is_picture

# Archives, network drives and Windows keep copies of files in these.
_JUNK_FOLDERS = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle")


@dataclass(frozen=True)
class Scan:
    """An image file, a folder that holds one DICOM series, or one file of a series that shares its folder."""

    path: Path
    name: str


def scan_at(path: Path) -> Scan:
    """The scan that a user has named. It need not exist."""
    if _has_ending(path):
        return Scan(path, image_stem(path))
    if is_dicom_file(path) and path.parent.is_dir():
        for scan, members in zip(_series_in(path.parent), list_series(path.parent), strict=True):
            if any(entry.path == path for entry in members):
                return Scan(path, scan.name)
    return Scan(path, _folder_name(path))


def find_scans(root: Path, skipped: Collection[str] = ()) -> list[Scan]:
    """The scans in a folder and all below it, in the order of their names; or the one that ``root`` is.

    Junk, our own maps and subfolders whose lower-case names are ``skipped`` are passed over.
    Damaged files, formats that are not read and folders that cannot be opened are listed, and fail when loaded.
    """
    return list(_walk(root, skipped)) if root.is_dir() else [scan_at(root)]


def find_pictures(root: Path, skipped: Collection[str] = ()) -> list[Path]:
    """The 2D pictures in a folder and below it, other than our own."""
    return [
        path
        for path in sorted(root.rglob("*"))
        if is_picture(path)
        and not any(part.startswith(_JUNK_FOLDERS) or part.lower() in skipped for part in path.relative_to(root).parts)
        and not mark_of(path)
    ]


def no_images_in(root: Path) -> InputError:
    return InputError(
        f"{root}: holds no images ({', '.join(IMAGE_ENDINGS)}, or DICOM series). Give the folder that does."
    )


def name_apart(scans: Sequence[Scan]) -> list[str]:
    """Each scan's own name. Where two folders share one, all their scans get the folders' names in front.

    Files of one name in one folder keep their endings, as in ``a_nii`` and ``a_nrrd``.
    """
    folders = [Path(os.path.abspath(scan.path.parent)) for scan in scans]  # noqa: PTH100 (a link keeps its name)
    holders, endings = defaultdict(set), defaultdict(set)
    for scan, folder in zip(scans, folders, strict=True):
        holders[folded(scan.name)].add(folder)
        endings[folder, folded(scan.name)].add(_ending(scan))
    clashing = {folder for group in holders.values() if len(group) > 1 for folder in group}
    shared = len(Path(os.path.commonpath(clashing)).parts) if clashing else 0
    names = []
    for scan, folder in zip(scans, folders, strict=True):
        before = folder.parts[shared:] if folder in clashing else ()
        after = re.findall(r"\w+", _ending(scan)) if len(endings[folder, folded(scan.name)]) > 1 else ()
        names.append(legible("_".join([*before, scan.name, *after])))
    return names


def _has_ending(path: Path) -> bool:
    return has_image_ending(path) or has_unread_ending(path) or is_picture(path)


def _ending(scan: Scan) -> str:
    return scan.path.name[len(image_stem(scan.path)) :] if _has_ending(scan.path) else "dicom"


def _walk(root: Path, skipped: Collection[str]) -> Iterator[Scan]:
    closed: list[OSError] = []
    for name, subfolders, files in os.walk(root, followlinks=True, onerror=closed.append):
        folder = Path(name)
        # A link to a folder above would list every image again and again.
        above = {entry.resolve() for entry in (folder, *folder.parents) if entry.is_relative_to(root)}
        above.update(root.resolve().parents)
        subfolders[:] = sorted(
            entry
            for entry in subfolders
            if not entry.startswith(_JUNK_FOLDERS)
            and entry.lower() not in skipped
            and (folder / entry).resolve() not in above
        )
        paths = [folder / file for file in sorted(files) if not file.startswith(".")]
        images = [Scan(path, image_stem(path)) for path in paths if has_image_ending(path) and not _is_our_map(path)]
        yield from images
        # A file that lies beside an image of its name has been converted already.
        unread = (Scan(path, image_stem(path)) for path in paths if has_unread_ending(path))
        yield from (scan for scan in unread if scan.name not in {image.name for image in images})
        try:
            yield from _series_in(folder)
        except PermissionError:  # Its names can be listed, but its files not reached.
            yield Scan(folder, _folder_name(folder))
    yield from (Scan(Path(error.filename), _folder_name(Path(error.filename))) for error in closed)


def _series_in(folder: Path) -> list[Scan]:
    series, name = list_series(folder), _folder_name(folder)
    if len(series) == 1:
        return [Scan(folder, name)]
    return [Scan(members[0].path, f"{name}_{own}") for members, own in zip(series, name_series(series), strict=True)]


def _folder_name(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps the name that the user gave it)


def _is_our_map(path: Path) -> bool:
    try:
        return path.is_file() and read_nifti_header(path)["descrip"].item().startswith(b"monai_uq ")
    except Exception:  # Another format, or a damaged file that read_image will name.
        return False
