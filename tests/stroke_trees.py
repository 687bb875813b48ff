"""Folders laid out as the ISLES data sets are when downloaded, filled with small synthetic scans."""

import numpy as np
from helpers import noise, save
from PIL import Image

SISS = ("DWI", "Flair", "T1", "T2")
SPES = ("T1c", "T2", "DWI", "CBF", "CBV", "TTP", "Tmax")
SHAPE = (14, 12, 10)


def lesion(present=True):
    mask = np.zeros(SHAPE, np.uint8)
    mask[3:7, 4:8, 4:7] = present
    return mask


def write_isles_2015(root, sequences=SISS, num_cases=5):
    for case in range(1, num_cases + 1):
        volumes = {
            f"MR_{name}": noise(*SHAPE, seed=10 * case + seed) + 80 * lesion() for seed, name in enumerate(sequences)
        }
        for offset, (name, array) in enumerate((volumes | {"OT": lesion()}).items()):
            stem = f"VSD.Brain.XX.O.{name}.{70600 + 10 * case + offset}"
            save(root / "training" / str(case) / stem / f"{stem}.nii", array)
            (root / "training" / str(case) / stem / "License_ODC_ODBL.txt").write_text("licence")
    return root


def write_isles_2022(root, num_cases=5):
    """LAS and float64, FLAIR on a finer grid, ADC in two units, and no lesion in the first case."""
    coarse, fine = np.diag([-2.0, 2, 2, 1]), np.diag([-1.0, 1, 2, 1])
    for case in range(1, num_cases + 1):
        folder, name = f"sub-strokecase{case:04}/ses-0001", f"sub-strokecase{case:04}_ses-0001"
        mask = lesion(case > 1).astype(np.float64)
        save(root / folder / "dwi" / f"{name}_dwi.nii.gz", noise(*SHAPE) + 80 * mask + case / 1000, coarse)
        save(
            root / folder / "dwi" / f"{name}_adc.nii.gz",
            (noise(*SHAPE, seed=1) - 40 * mask) / 1e3 ** (case % 2),
            coarse,
        )
        save(root / folder / "anat" / f"{name}_FLAIR.nii.gz", noise(28, 24, 10), fine)
        save(root / "derivatives" / folder / f"{name}_msk.nii.gz", mask, coarse)
        (root / folder / "dwi" / f"{name}_dwi.json").write_text("{}")
    return root


def write_stroke_slices(root, num_patients=20):
    """Pictures that are named as SOOP's, with a bright lesion to one side. Some slices show none."""
    rng, (rows, columns) = np.random.default_rng(0), np.indices((48, 40))
    brain = np.hypot((rows - 23.5) / 23, (columns - 19.5) / 19) < 1
    for number in range(1, num_patients + 1):
        lesion = np.hypot(rows - rng.uniform(16, 32), columns - rng.choice([11, 28])) < 6
        lesion &= number % 3 != 0 or number % 5 == 0
        image = brain * (rng.normal(100, 5, brain.shape) + 100 * lesion)
        for folder, pixels in (("images", image), ("masks", 255 * lesion)):
            (root / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(root / folder / f"sub-{number:04}.png")
    return root
