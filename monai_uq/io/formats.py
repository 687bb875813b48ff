"""What every format has in common: its endings, and a header that can be judged before any voxel is read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid

# As MONAI's, which cannot be imported without torch.
PathLike = str | os.PathLike
# A file's path, the time of its last change, and its size.
FileState = tuple[Path, int, int]

# DICOM and ITK count towards the left and the back, and NIfTI the other way. The matrix is its own inverse.
LPS_TO_RAS = RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])

NIFTI_ENDINGS = (".nii.gz", ".nii")
NRRD_ENDINGS = (".nrrd", ".nhdr")
SLICER_ENDING = ".seg.nrrd"
FREESURFER_ENDINGS = (".mgz", ".mgh")
IMAGE_ENDINGS = (*NIFTI_ENDINGS, *NRRD_ENDINGS, ".mha", ".mhd", *FREESURFER_ENDINGS)
# Scans that we cannot read. Of a pair of files, the header stands for both.
UNREAD_ENDINGS = (
    *(".mnc", ".mnc.gz", ".hdr", ".hdr.gz", ".par", ".head", ".gipl", ".gipl.gz", ".vti", ".mrc"),
    *(".nii.bz2", ".nii.zst", ".nrrd.gz", ".mha.gz", ".dcm.gz", ".npy", ".npz", ".h5", ".hdf5", ".tif", ".tiff"),
)
# Their resolution, if they state one, is that of a screen or a printer.
PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".tif", ".tiff")

_MILLIMETRES_IN = {
    ("nm", "nanometer", "nanometre"): 1e-6,
    ("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer", "micrometre"): 1e-3,
    ("", "mm", "millimeter", "millimetre"): 1.0,
    ("cm", "centimeter", "centimetre"): 10.0,
    ("m", "meter", "metre"): 1000.0,
}


@dataclass(frozen=True)
class ImageHeader:
    """What an image declares.

    Attributes:
        grid: of one volume.
        volumes: how many lie on that grid.
        read: gives one of them, or with None all, as (X, Y, Z, volumes).
        in_time: whether they are known to be phases, and so are not channels.
        unmeasured: why the voxel size is not known along three axes, and how to mend that.
        blocks: yields all its values in flat blocks, X changing fastest, if the format can be read piece by piece.
    """

    grid: Grid
    volumes: int
    read: Callable[[int | None], np.ndarray]
    in_time: bool = False
    unmeasured: str = ""
    blocks: Callable[[], Iterator[np.ndarray]] | None = None


@dataclass(frozen=True)
class ImageInMemory(os.PathLike):
    """A tensor that stands in for a file. As a path it is its ``name``."""

    name: str
    header: ImageHeader

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__


def state_of(path: Path) -> FileState:
    """Return the key under which something may be remembered of a file until that changes."""
    status = path.stat()
    return path.absolute(), status.st_ctime_ns, status.st_size


def is_nifti(path: PathLike) -> bool:
    return str(path).lower().endswith(NIFTI_ENDINGS)


def is_freesurfer(path: PathLike) -> bool:
    return str(path).lower().endswith(FREESURFER_ENDINGS)


def millimetres_in(unit: str) -> float | None:
    """Return the length of a unit in mm, or None if it is unknown. Medical files that name no unit mean mm."""
    name = unit.strip().lower()
    name = name.removesuffix("s") if len(name) > 2 else name
    return next((size for names, size in _MILLIMETRES_IN.items() if name in names), None)


def in_millimetres(affine: np.ndarray, unit_mm: float | np.ndarray) -> np.ndarray:
    """Return a 4 x 4 matrix in mm, given one in units of ``unit_mm``, which may differ between the world's axes."""
    return np.diag([*np.broadcast_to(unit_mm, 3), 1]) @ affine


def normal_of(steps: np.ndarray | Sequence[float]) -> np.ndarray:
    """Return the unit vector (3,) at right angles to the two steps (2, 3) that span a plane."""
    normal = np.cross(*np.reshape(steps, (2, 3)))
    return normal / np.linalg.norm(normal)


def select_volume(array: np.ndarray, volume: int | None) -> np.ndarray:
    return array if volume is None else array[..., volume, None]


@contextmanager
def naming_damage(path: PathLike) -> Iterator[None]:
    """Turn the errors of the block, of which each reader has its own, into one InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Give yourself access to it.") from error
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path}: cannot be read as an image ({cause}). Export or download it again.") from error
