"""Simulated rescans, from which a study gets a floor under the smallest change that it can detect."""

import logging
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.config import PathLike
from nibabel.affines import voxel_sizes
from scipy import ndimage
from scipy.spatial.transform import Rotation

from monai_uq.base.errors import InputError
from monai_uq.cases.finder import Images, find_cases
from monai_uq.cases.patients import group_by_patient, patient_of
from monai_uq.io.pictures import is_picture
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import new_file, protecting, require_free
from monai_uq.studies.cohort import SIMULATED_FROM

logger = logging.getLogger(__name__)

_DEGREES, _SHIFT_VOXELS = 3.0, 1.0
# As shares of the image's standard deviation, and of its brightness.
_NOISE, _BIAS = 0.05, 0.05
# Slices that are thicker than this many pixels are moved within their plane only.
_THICK = 2


def simulate_rescans(
    images: Images, output_dir: PathLike, num_rescans: int = 2, *, channels: Sequence[str] = (), seed: int = 0
) -> Path:
    """Simulate rescans, and return the path of their CSV list.

    Each scan is written again in another pose, with noise and a bias field.

    Predict that list, and give the run to :func:`study` as ``rescans``. Real rescans differ in more ways, so these
    give a floor and no guarantee.

    Args:
        images: a folder, a CSV list of cases, or several images.
        num_rescans: of each scan, beside one unchanged copy.
        channels: the model's sequences in their order, if a case has a file for each.

    Example:
        >>> predict(model, simulate_rescans("baseline", "simulated"), "runs/rescans")
    """
    if num_rescans < 1:
        raise InputError(f"num_rescans is {num_rescans}, but must be 1 or more.")
    folder, cases = Path(str(output_dir)).expanduser(), find_cases(images, channels)
    for case in cases:
        files = case.images
        if is_picture(files[0]):
            raise InputError(f"{files[0]}: is a picture, and only volumes can be rescanned. Give real rescans.")
        if len(files) > 1 and not channels:
            raise InputError(f"{case.name}: has several sequences. Give the model's order of them with --channels.")
    patients = {case.name: patient_of(of_patient[0]) for of_patient in group_by_patient(cases) for case in of_patient}
    rows = [
        {"case": f"{name}_rescan{number}", "patient": patient, "visit": number, SIMULATED_FROM: name}
        for name, patient in patients.items()
        for number in range(num_rescans + 1)
    ]
    rng, listing = np.random.default_rng(seed), folder / "rescans.csv"
    with protecting(file for case in cases for file in case.images):
        require_free([listing, *(folder / f"{row['case']}.nii.gz" for row in rows)])
        for case in cases:
            scan = case.read_image()
            voxels, affine = scan.numpy(), scan.affine.numpy()
            for number in range(num_rescans + 1):
                copy = rescanned(voxels, voxel_sizes(affine), rng) if number else voxels
                _write(copy, affine, folder / f"{case.name}_rescan{number}.nii.gz")
        write_csv([row | {"image": f"./{row['case']}.nii.gz"} for row in rows], listing)
    logger.info("Predict %s, and pass that run to monai-uq study as --rescans.", listing)
    return listing


def rescanned(image: np.ndarray, spacing: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an image (C, X, Y, Z) with voxels of ``spacing`` mm as if it were scanned again. No volume changes."""
    shape = np.array(image.shape[1:])
    moves = (spacing <= _THICK * spacing.min()) & (shape > 1)
    turns = moves if moves.all() else ~moves * (moves.sum() == 2)
    in_mm = Rotation.from_rotvec(turns * rng.uniform(-_DEGREES, _DEGREES, 3), degrees=True).as_matrix()
    matrix, centre = in_mm * spacing / spacing[:, None], (shape - 1) / 2
    offset = centre - matrix @ centre + moves * rng.uniform(-_SHIFT_VOXELS, _SHIFT_VOXELS, 3)
    from_centre = np.ix_(*(np.arange(size) - middle for size, middle in zip(shape, centre, strict=True)))
    copy = np.empty(image.shape, dtype=np.float32)
    for changed, channel in zip(copy, image, strict=True):
        # A background of exactly 0, as in a skull-stripped scan, tells the preprocessing where the scan ends.
        inside = ndimage.affine_transform(channel != 0, matrix, offset, order=0, mode="nearest")
        moved = ndimage.affine_transform(channel.astype(np.float32), matrix, offset, order=3, mode="nearest")
        slopes = moves * rng.uniform(-_BIAS, _BIAS, 3) / np.maximum(centre, 1)
        field = 1 + sum(slope * offsets for slope, offsets in zip(slopes, from_centre, strict=True))
        # Hounsfield units are calibrated, and have no bias field.
        field = field if channel.min() >= 0 else 1
        noise = _NOISE * channel.std() * rng.standard_normal(channel.shape, dtype=np.float32)
        changed[...] = (moved * field + noise) * inside
    return copy


def _write(image: np.ndarray, affine: np.ndarray, path: Path) -> None:
    volume = np.moveaxis(image, 0, -1) if len(image) > 1 else image[0]
    with new_file(path) as partial:
        nib.save(nib.Nifti1Image(volume.astype(np.float32), affine), partial)
