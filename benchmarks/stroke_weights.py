"""The shipped stroke weights on SOOP's test patients, and on pictures that they should not take for such a slice.

python benchmarks/stroke_weights.py DATA
"""

import argparse
import logging
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from measuring import print_table
from PIL import Image, ImageOps
from scipy import ndimage
from stroke_training import interval, resampled

import monai_uq

BUNDLE, SIZE, NUM_OTHERS = "stroke_lesion_uq", (157, 189), 20
# In standard deviations of the brain's brightness.
THRESHOLDS = np.arange(0.5, 2.1, 0.1)
CHANGES = {
    "Mirrored, which is as good a slice": ImageOps.mirror,
    "Upside down": ImageOps.flip,
    "On its side": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
    "Turned by 20 degrees": lambda picture: picture.rotate(20, Image.Resampling.BILINEAR),
    "Inverted": ImageOps.invert,
    "Twice as large": lambda picture: ImageOps.scale(picture, 2),
    "With a border": lambda picture: ImageOps.expand(picture, 15),
}
# A sequence of ms_lesions, and the height in standard space, in mm. SOOP's slice shows the lateral ventricles.
OTHER_SLICES = [("FLAIR", 18), ("T1", 18), ("T2", 18), ("FLAIR", -20), ("FLAIR", 55)]


def truth_of(case):
    return np.asarray(Image.open(case.labels[0])) > 0


def excess_brightness(case):
    """Return how much brighter each pixel's surroundings are than those across the midline."""
    image = np.asarray(Image.open(case.images[0]), dtype=float)
    brain = image > 0
    smooth = ndimage.gaussian_filter(image / image[brain].std(), 3)
    return (smooth - smooth[:, ::-1]) * (brain & brain[:, ::-1])


def overlaps(masks, cases):
    """Return for each case twice the overlap, the predicted area and the true area."""
    pairs = zip(masks, map(truth_of, cases), strict=True)
    return np.array([(2 * np.sum(mask & truth), mask.sum(), truth.sum()) for mask, truth in pairs]).T


def dice_figures(overlap, found, true):
    """Return the pooled Dice, the mean over slices with a lesion, and the share of the others that stay empty."""
    of_each = overlap / np.maximum(found + true, 1)
    pooled = overlap.sum(axis=-1) / (found + true).sum(axis=-1)
    return pooled, np.mean(of_each, axis=-1, where=true > 0), np.mean(found == 0, axis=-1, where=true == 0)


def best_threshold(cases):
    maps = [excess_brightness(case).astype(np.float16) for case in cases]
    return max(THRESHOLDS, key=lambda level: dice_figures(*overlaps((each > level for each in maps), cases))[0])


def print_dice(model, training, test):
    def predicted(model):
        return (
            monai_uq.assess(model, case.images[0], lesions=False).map("seg").numpy().squeeze().T > 0 for case in test
        )

    threshold, rows = best_threshold(training[::4]), []
    methods = {
        "Five folds": predicted(model),
        "The first fold": predicted(model.first_fold()),
        "Brighter than the other side": (excess_brightness(case) > threshold for case in test),
    }
    for title, masks in methods.items():
        counts = overlaps(masks, test)
        rows.append([title, *map(interval, dice_figures(*counts), dice_figures(*counts[:, resampled(len(test))]))])
    print_table(["Method", "Pooled Dice", "Mean over slices with a lesion", "Empty slices left empty"], rows)


def standard_slice(path, height):
    """Return an axial slice of a volume in standard space. As in SOOP, the brain fills the picture."""
    volume = nib.as_closest_canonical(nib.load(path))
    pixels = np.rot90(volume.get_fdata()[..., round((height - volume.affine[2, 3]) / volume.affine[2, 2])])
    picture = Image.fromarray(np.uint8(255 * np.clip(pixels / np.percentile(pixels[pixels > 0], 99.9), 0, 1)))
    return picture.crop(picture.getbbox()).resize(SIZE, Image.Resampling.BILINEAR)


def other_pictures(data, test):
    """Yield each kind's title and pictures. Those from elsewhere get SOOP's size, so that it does not betray them."""
    slices = [Image.open(case.images[0]) for case in test[:NUM_OTHERS]]
    for title, change in CHANGES.items():
        yield title, map(change, slices)
    for name in ("nuclei", "LIDC"):
        paths = sorted((data / name / "images").glob("*.png"))[:NUM_OTHERS]
        yield name, (Image.open(path).convert("L").resize(SIZE) for path in paths)
    for sequence, height in OTHER_SLICES:
        paths = sorted((data / "ms_lesions").glob(f"*/{sequence}.nii.gz"))
        yield f"Multiple sclerosis, {sequence} at {height} mm", (standard_slice(path, height) for path in paths)


def print_unfamiliar(model, data, test):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for title, pictures in other_pictures(data, test):
            flags = []
            for picture in pictures:
                picture.save(path := Path(folder) / "slice.png")
                flags.append(bool(monai_uq.assess(model, path, lesions=False).verdict.unfamiliar_in))
            rows.append([title, f"{sum(flags)} of {len(flags)}"])
    print_table(["Picture", "Unfamiliar"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--checkpoint", type=Path, help="the model.pt of another cross-validation")
    options = parser.parse_args()
    logging.getLogger("monai_uq").setLevel(logging.WARNING)
    model = monai_uq.open_model(BUNDLE, checkpoint=options.checkpoint)
    cases = monai_uq.read_lesion_cases(options.data / "SOOP").cases
    training, test = (monai_uq.select_cases(cases, model.split, section) for section in ("training", "test"))
    print_dice(model, training, test)
    print_unfamiliar(model, options.data, test)


if __name__ == "__main__":
    main()
