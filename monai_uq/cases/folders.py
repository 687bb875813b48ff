"""Finding the images below a folder, and giving each a name of its own."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, folded, legible
from monai_uq.io.dicom_files import Listing, is_dicom_file, listing_at
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.formats import IMAGE_ENDINGS, SLICER_ENDING, is_freesurfer
from monai_uq.io.images import has_image_ending, has_unread_ending, image_stem
from monai_uq.io.marks import mark_of
from monai_uq.io.nifti import read_nifti_header
from monai_uq.io.pictures import is_picture

logger = logging.getLogger(__name__)

# Archives, network drives and Windows keep copies of files in these.
_JUNK_FOLDERS = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "#recycle")


@dataclass(frozen=True)
class FoundImage:
    """An image file, a folder that holds one DICOM series, or one file of a series that shares its folder."""

    path: Path
    name: str


def scan_at(path: Path) -> FoundImage:
    """Return the scan that a user has named. It need not exist."""
    if _has_ending(path):
        return FoundImage(path, image_stem(path))
    if is_dicom_file(path) and path.parent.is_dir():
        listing = listing_at(path)
        if path in listing.index_of:
            return FoundImage(path, _series_name(path.parent, listing, listing.index_of[path]))
    return FoundImage(path, _folder_name(path))


def find_scans(root: Path, skipped: Collection[str] = (), with_segments: bool = False) -> list[FoundImage]:
    """Return the scans in a folder and all below it, in the order of their names; or the one that ``root`` is.

    Junk, our own maps and subfolders whose lower-case names are ``skipped`` are passed over, and so are
    Slicer's segmentations unless ``with_segments``.
    Damaged files, formats that are not read and folders that cannot be opened are listed, and fail when loaded.
    """
    if not root.is_dir():
        return [scan_at(root)]
    closed: list[OSError] = []
    scans = [scan for folder, paths in _walk(root, skipped, closed) for scan in _scans_in(folder, paths, with_segments)]
    return scans + [FoundImage(Path(error.filename), _folder_name(Path(error.filename))) for error in closed]


def find_scans_or_pictures(root: Path, skipped: Collection[str] = ()) -> list[FoundImage]:
    """Return the volumes below a folder, or else its pictures, which beside a volume are only previews."""
    return find_scans(root, skipped) or list(map(scan_at, find_pictures(root, skipped)))


def find_dicom_labels(root: Path, skipped: Collection[str] = ()) -> Iterator[DicomLabel]:
    """Return the Segmentations and RT Structure Sets in a folder and all below it."""
    for folder, _ in _walk(root, skipped, []):
        with suppress(PermissionError):
            yield from listing_at(folder).labels


def find_pictures(root: Path, skipped: Collection[str] = ()) -> list[Path]:
    """Return the 2D pictures in a folder and below it, other than our own."""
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


def named_cases(scans: Sequence[FoundImage]) -> list[Case]:
    return [Case(name, (scan.path,)) for name, scan in zip(name_apart(scans), scans, strict=True)]


def without_links(scans: Sequence[FoundImage]) -> list[FoundImage]:
    """A link such as ``latest.nii`` is no second scan where the file that it leads to is one."""
    files = {scan.path.resolve() for scan in scans if not scan.path.is_symlink()}
    return [scan for scan in scans if not (scan.path.is_symlink() and Path(os.path.realpath(scan.path)) in files)]


def name_apart(scans: Sequence[FoundImage]) -> list[str]:
    """Return each scan's own name. Where two folders share one, all their scans get the folders' names in front.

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


def _ending(scan: FoundImage) -> str:
    return scan.path.name[len(image_stem(scan.path)) :] if _has_ending(scan.path) else "dicom"


def _walk(root: Path, skipped: Collection[str], closed: list[OSError]) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder once, with its visible files. Folders that cannot be opened are added to ``closed``."""

    def is_wanted(name: str) -> bool:
        return not name.startswith(_JUNK_FOLDERS) and name.lower() not in skipped

    real_root = root.resolve()
    # A link to a folder above would list every image again and again.
    seen = {real_root, *real_root.parents}
    for name, subfolders, files in os.walk(root, followlinks=True, onerror=closed.append):
        folder, entries = Path(name), sorted(filter(is_wanted, subfolders))
        subfolders.clear()
        for entry in entries:
            target = (folder / entry).resolve()
            # A link such as "latest" leads to a folder that is reached under its own name.
            is_reached = target.is_relative_to(real_root) and all(map(is_wanted, target.relative_to(real_root).parts))
            if target not in seen and not (is_reached and (folder / entry).is_symlink()):
                subfolders.append(entry)
                seen.add(target)
        yield folder, [folder / file for file in sorted(files) if not file.startswith(".")]


def _scans_in(folder: Path, paths: Sequence[Path], with_segments: bool) -> list[FoundImage]:
    paths = [path for path in paths if with_segments or not path.name.lower().endswith(SLICER_ENDING)]
    images = [FoundImage(path, image_stem(path)) for path in paths if has_image_ending(path) and not _is_our_map(path)]
    # A file that lies beside an image of its name has been converted already.
    converted = {image.name for image in images if not is_freesurfer(image.path)}
    images = [image for image in images if not (is_freesurfer(image.path) and image.name in converted)]
    images += [
        FoundImage(path, image_stem(path))
        for path in paths
        if has_unread_ending(path) and image_stem(path) not in converted
    ]
    try:
        listing = listing_at(folder)
    except PermissionError:  # Its names can be listed, but its files not reached.
        return [*images, FoundImage(folder, _folder_name(folder))]
    _log_passed_over(folder, listing)
    paths = [members[0].path for members in listing.series] if len(listing.series) != 1 else [folder]
    return images + [FoundImage(path, _series_name(folder, listing, index)) for index, path in enumerate(paths)]


def _log_passed_over(folder: Path, listing: Listing) -> None:
    files = defaultdict(list)
    for other in listing.passed_over:
        files[other.what].append(other.path.name)
    for what, names in files.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        logger.info("%s: passed over as a %s: %s%s.", folder, what, ", ".join(names[:3]), more)


def _series_name(folder: Path, listing: Listing, index: int) -> str:
    return _folder_name(folder) if len(listing.series) == 1 else f"{_folder_name(folder)}_{listing.names[index]}"


def _folder_name(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps the name that the user gave it)


def _is_our_map(path: Path) -> bool:
    if path.name.endswith(SLICER_ENDING):
        return mark_of(path) is not None
    try:
        return path.is_file() and read_nifti_header(path)["descrip"].item().startswith(b"monai_uq ")
    except Exception:  # Another format, or a damaged file that read_image will name.
        return False
