"""Synthetic scans with known labels, for trying a bundle without data, and the tutorial's made-up trial."""

import atexit
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.config import PathLike
from monai.utils import str2bool
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from monai_uq.base.errors import InputError
from monai_uq.io.pictures import WHITE
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import new_file, writing_case

logger = logging.getLogger(__name__)

# With the default split, that leaves enough calibration patients for every guarantee.
_NUM_LABELLED = 90
_NUM_PATIENTS = 40
# The patients are drawn independently, so the first ones are a random sample.
_NUM_PATIENTS_WITH_LABELS = 12
_VOLUME_LOST = {"placebo": 0.12, "treated": 0.04}
_SPOILED_PATIENTS = (17, 26, 35)


def write_organ_phantoms(folder: PathLike, num_cases: int = 20, seed: int = 0) -> Path:
    """Write a Decathlon data set: a bent organ in two parts, whose outline fades into noise on one side."""
    root, rng = Path(folder), np.random.default_rng(seed)
    entries, volumes = [], {}
    for index in range(num_cases):
        entry = {"image": f"imagesTr/phantom_{index:03}.nii.gz", "label": f"labelsTr/phantom_{index:03}.nii.gz"}
        for array, name in zip(draw_organ(rng), entry.values(), strict=True):
            volumes[root / name] = nib.Nifti1Image(array, np.eye(4))
        entries.append(entry)
    description = {
        "name": "Phantoms",
        "modality": {"0": "MRI"},
        "labels": {"0": "background", "1": "anterior", "2": "posterior"},
        "training": entries,
    }
    return _write(root, volumes, description)


def write_lesion_phantoms(folder: PathLike, num_cases: int = 10, seed: int = 0) -> Path:
    """Write one folder a case, with four sequences of a skull-stripped head and its lesions. The first has none."""
    root, rng = Path(folder), np.random.default_rng(seed)
    volumes = {}
    for index in range(num_cases):
        for name, array in _head(rng, num_lesions=min(index, int(rng.integers(1, 4)))).items():
            volumes[root / f"phantom_{index:03}" / f"{name}.nii.gz"] = nib.Nifti1Image(array, np.diag([2.0, 2, 2, 1]))
    return _write(root, volumes)


def write_heart_phantoms(folder: PathLike, num_patients: int = 15, seed: int = 0) -> Path:
    """Write ACDC's layout: stacks with a tapering left ventricle somewhere in them, and an empty slice at each end."""
    root, rng = Path(folder), np.random.default_rng(seed)
    volumes = {}
    for number in range(1, num_patients + 1):
        for array, ending in zip(_heart(rng), ("", "_gt"), strict=True):
            path = root / "training" / f"patient{number:03}" / f"patient{number:03}_frame01{ending}.nii.gz"
            volumes[path] = nib.Nifti1Image(array, np.diag([1.5, 1.5, 10.0, 1.0]))
    return _write(root, volumes)


def write_picture_phantoms(folder: PathLike, num_cases: int = 20, seed: int = 0) -> Path:
    """Write ``images/`` with grey pictures of a fading blob, and the masks of three raters who see its edge apart."""
    root, rng = Path(folder), np.random.default_rng(seed)
    with writing_case(root, ".phantoms"):
        for index in range(num_cases):
            for subfolder, pixels in _blob(rng).items():
                with new_file(root / subfolder / f"phantom_{index:03}.png") as partial:
                    Image.fromarray(pixels.astype(np.uint8)).save(partial)
    return root


def data_or_phantoms(
    dataset_dir: PathLike | None, write_phantoms: Callable[[Path], Path], phantoms: bool | str = False
) -> PathLike:
    """Return ``dataset_dir`` or, if ``phantoms`` asks for them, a temporary folder of phantoms."""
    if str2bool(str(phantoms)) == (dataset_dir is not None):
        raise InputError(
            "Training needs either your data, with --dataset_dir FOLDER, or --phantoms true, which tries the bundle on "
            "synthetic scans and gives weights of no use on real ones."
        )
    if dataset_dir is not None:
        return dataset_dir
    logger.info("Training on built-in phantoms.")
    folder = Path(tempfile.mkdtemp(prefix="monai_uq_phantoms_"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_phantoms(folder)


def _write(root: Path, volumes: Mapping[Path, nib.Nifti1Image], description: Mapping | None = None) -> Path:
    """Write all the files or none, so that a folder of real data is left as it is."""
    with writing_case(root, ".phantoms"):
        for path, volume in volumes.items():
            _save(volume, path)
        if description:
            with new_file(root / "dataset.json") as partial:
                partial.write_text(json.dumps(description, indent=1), encoding="utf-8")
    return root


def smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    """Return noise of unit variance whose features are about ``sigma`` voxels wide."""
    noise = gaussian_filter(rng.standard_normal(shape), sigma)
    return noise / noise.std()


def draw_organ(
    rng: np.random.Generator, volume_factor: float = 1, noise_rng: np.random.Generator | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Draw an image and its label (X, Y, Z). Equal states of ``rng`` give one organ, in the noise of ``noise_rng``."""
    noise_rng = noise_rng or rng
    shape = tuple(rng.integers((30, 42, 30), (36, 50, 36)))
    points = np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) / 2 + rng.uniform(-2, 2, 3))
    x, y, z = np.moveaxis(points @ Rotation.from_rotvec(rng.uniform(-0.2, 0.2, 3)).as_matrix(), -1, 0)
    width, length, height = rng.uniform((6.5, 14, 5.5), (9, 18, 7.5)) * volume_factor ** (1 / 3)
    taper = 1 + 0.25 * np.tanh(y / length)
    bend = z + 3 * (y / length) ** 2
    radius = np.sqrt((x / width / taper) ** 2 + (y / length) ** 2 + (bend / height / taper) ** 2)
    inside = radius + 0.04 * smooth_noise(rng, shape, 2.5) < 1
    label = np.where(y > rng.uniform(-1, 1), 1, 2) * inside
    contrast = 1 - 0.75 / (1 + np.exp(-(x - width / 2) / 1.5))
    image = gaussian_filter(contrast * np.choose(label, (0, 1.2, 0.8)), 0.8)
    image += 0.1 * smooth_noise(noise_rng, shape, 3) + 0.15 * noise_rng.standard_normal(shape)
    return (100 * (image + 1)).astype(np.float32), label.astype(np.uint8)


def _blob(rng: np.random.Generator) -> dict[str, np.ndarray]:
    shape = (40, 48)
    points = np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) / 2 + rng.uniform(-3, 3, 2))
    radius = np.linalg.norm(points / rng.uniform(6, 11, 2), axis=-1) + 0.05 * smooth_noise(rng, shape, 3)
    image = 40 + 120 / (1 + np.exp(6 * (radius - 1))) + 8 * rng.standard_normal(shape)
    masks = {f"rater_{number}": WHITE * (radius < rng.normal(1, 0.1)) for number in (1, 2, 3)}
    return {"images": image.clip(0, 255), **masks}


def _heart(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    shape = (96, 104, 7)
    x, y, _ = np.indices(shape) - np.array([*rng.uniform(36, 62, 2), 0])[:, None, None, None]
    cavity = rng.uniform(13, 19) * np.array([0, 1, 1, 0.9, 0.75, 0.5, 0])
    outside = (cavity + rng.uniform(4, 6)) * (cavity > 0)
    radius = np.hypot(x * rng.uniform(0.9, 1.1), y) * (1 + 0.04 * smooth_noise(rng, shape, 7))
    label = np.select([radius < cavity, radius < outside, np.hypot(x + outside, y / 1.4) < 0.7 * outside], [3, 2, 1])
    image = gaussian_filter(np.choose(label, (0.6, 1.4, 0.2, 1.6)), (1, 1, 0))
    image += 0.15 * smooth_noise(rng, shape, 3) + 0.08 * rng.standard_normal(shape)
    return (100 * image).astype(np.float32), label.astype(np.uint8)


def _head(rng: np.random.Generator, num_lesions: int) -> dict[str, np.ndarray]:
    shape = (40, 44, 36)
    points = np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) / 2
    brain = np.linalg.norm(points / (17, 19, 15), axis=-1) < 1
    lesions = np.zeros(shape, dtype=bool)
    for _ in range(num_lesions):
        radius = np.linalg.norm((points - rng.uniform(-7, 7, 3)) / rng.uniform(2.5, 5.5, 3), axis=-1)
        lesions |= radius + 0.1 * smooth_noise(rng, shape, 2) < 1
    blurred, anatomy = gaussian_filter(lesions.astype(float), 0.8), smooth_noise(rng, shape, 2)
    volumes = {"lesions": (lesions & brain).astype(np.uint8)}
    for name, contrast in {"DWI": 0.9, "FLAIR": 0.6, "T1": -0.3, "T2": 0.4}.items():
        image = 1 + contrast * blurred + 0.08 * anatomy + 0.1 * rng.standard_normal(shape)
        volumes[name] = (100 * image * brain).astype(np.float32)
    return volumes


def write_tutorial_data(folder: Path) -> str:
    """Write ``labelled/``, ``trial/`` and ``trial.csv``, and return what they hold, in words."""
    write_organ_phantoms(folder / "labelled", _NUM_LABELLED)
    with writing_case(folder, ".phantoms"):
        rows = [_write_visit(folder, patient, year) for patient in range(1, _NUM_PATIENTS + 1) for year in (0, 1)]
        write_csv(rows, folder / "trial.csv")
    losses = " and ".join(f"{share:.0%} in the {group} group" for group, share in _VOLUME_LOST.items())
    return (
        f"{folder / 'labelled'} has {_NUM_LABELLED} labelled scans.\n"
        f"{folder / 'trial.csv'} lists {_NUM_PATIENTS} other patients with two visits each, "
        f"of whom {_NUM_PATIENTS_WITH_LABELS} have labels.\nIn that year their organ shrinks by {losses}."
    )


def _write_visit(folder: Path, patient: int, year: int) -> dict[str, str]:
    """Write one visit's files, and return its row of the list."""
    group, case = list(_VOLUME_LOST)[patient % 2], f"P{patient:02}_visit{year + 1}"
    anatomy_rng, noise_rng = np.random.default_rng([1, patient]), np.random.default_rng([2, patient, year])
    image, label = draw_organ(anatomy_rng, 1 - year * _VOLUME_LOST[group], noise_rng)
    if year and patient in _SPOILED_PATIENTS:
        image = _moved(image, noise_rng)
    files = {"image": f"trial/images/{case}.nii.gz", "label": ""}
    _save(nib.Nifti1Image(image, np.eye(4)), folder / files["image"])
    if patient <= _NUM_PATIENTS_WITH_LABELS:
        files["label"] = f"trial/labels/{case}.nii.gz"
        _save(nib.Nifti1Image(label, np.eye(4)), folder / files["label"])
    date = f"{2024 + year}-{patient % 12 + 1:02}-15"
    return {"case": case, **files, "patient": f"P{patient:02}", "visit": str(year + 1), "date": date, "group": group}


def _moved(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the image as if the patient had moved: doubled, blurred and noisy."""
    double = gaussian_filter(image + np.roll(image, 7, axis=0), 1) / 2
    return (double + 25 * rng.standard_normal(image.shape)).astype(np.float32)


def _save(volume: nib.Nifti1Image, path: Path) -> None:
    with new_file(path) as partial:
        nib.save(volume, partial)
