"""How fast clicks correct real outlines, beside a ball brush, and how long a click takes in a large CT.

python benchmarks/clicks.py DATA

Each click lies in the middle of the largest error that is left, and each structure is corrected by itself.
"""

import argparse
import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import monai_uq
from monai_uq.base.regions import Mask, box_of, joined

# Each set's bundle and folder, and the brushes' radii in mm or pixels.
SETS = {
    "nodules": ("lung_nodule_uq", "LIDC", (1, 1.5, 2, 3, 4)),
    "hippocampus": ("hippocampus_uq", "Task04_Hippocampus", (1.5, 2, 2.5, 3, 4)),
    "heart": ("cardiac_contour_ppca", "ACDC", (3, 4.5, 6, 8, 9.5)),
}
NUM_CLICKS, NUM_OUTLINES, ROOM_MM = 5, 16, 20


@dataclass(frozen=True)
class Outline:
    """One structure's probability, one rater's mask of it, and the model's other structures, all (X, Y, Z)."""

    probability: np.ndarray
    truth: np.ndarray
    neighbours: np.ndarray
    spacing: np.ndarray


def outlines_of(result):
    """Yield a labelled case's structures, cropped, for each rater who has seen them."""
    prediction, shape = result.prediction, result.prediction.shape
    spacing = prediction.grid.spacing_or_pixels[: len(shape)]
    label = np.asarray(result.map("seg"))[0]
    if prediction.probabilities is None:
        # A surface's probability is the share of its plausible outlines that hold a voxel.
        drawn = np.stack([np.asarray(outline)[0] for outline in result.outlines(NUM_OUTLINES)])
    for number, region in enumerate(prediction.regions):
        for truth in filter(len, result.comparison.true_voxels(region)):
            box = box_of(joined([region.voxels, truth]), shape, np.ceil(ROOM_MM / spacing).astype(int))
            own = label[box] == region.value
            if prediction.probabilities is None:
                probability = (drawn[(slice(None), *box)] == region.value).mean(axis=0)
            else:
                probability = prediction.probabilities.in_box(number, box)
            probability = np.where(own, probability.clip(min=0.501), probability.clip(max=0.499)).astype(np.float32)
            mask = Mask.of_voxels(region.value, truth, shape, box).inside
            yield Outline(probability, mask, (label[box] > 0) & ~own, spacing)


def middle_of_largest_error(mask, outline):
    """Return the click on the voxel that lies deepest in the largest piece of missed or of added voxels."""
    largest = None
    for is_inside, wrong in ((True, outline.truth & ~mask), (False, mask & ~outline.truth)):
        pieces, count = ndimage.label(wrong)
        sizes = np.bincount(pieces[wrong])
        if count and (largest is None or sizes.max() > len(largest[0])):
            largest = np.argwhere(pieces == sizes.argmax()), is_inside
    if largest is None:
        return None
    voxels, is_inside = largest
    room = (np.array(mask.shape) > 1).astype(int)
    within = voxels - voxels.min(axis=0) + room
    piece = np.zeros(within.max(axis=0) + room + 1, dtype=bool)
    piece[tuple(within.T)] = True
    depths = ndimage.distance_transform_edt(piece, outline.spacing)[tuple(within.T)]
    # In a thin sheet many voxels are as deep.
    deepest = voxels[depths == depths.max()]
    off_centre = np.linalg.norm((deepest - voxels.mean(axis=0)) * outline.spacing, axis=1)
    return tuple(deepest[off_centre.argmin()].tolist()), is_inside


def with_clicks(outline, clicks):
    return monai_uq.correct_outline(outline.probability, clicks, outline.spacing)


def with_neighbours(outline, clicks):
    return monai_uq.correct_outline(outline.probability, clicks, outline.spacing, blocked=outline.neighbours)


def with_hard_mask(outline, clicks):
    return with_clicks(replace(outline, probability=outline.probability > 0.5), clicks)


def with_brush(outline, clicks, radius):
    mask = outline.probability > 0.5
    axes = np.ogrid[tuple(map(slice, mask.shape))]
    for index, is_inside in clicks:
        squares = (((axis - at) * step) ** 2 for axis, at, step in zip(axes, index, outline.spacing, strict=True))
        mask[sum(squares) <= radius**2] = is_inside
    return mask


def dice_by_clicks(outlines, correct):
    """Return the mean Dice after 0 to NUM_CLICKS clicks."""
    dices = np.zeros((len(outlines), NUM_CLICKS + 1))
    for row, outline in zip(dices, outlines, strict=True):
        mask, clicks = outline.probability > 0.5, []
        for count in range(NUM_CLICKS + 1):
            if count and (click := middle_of_largest_error(mask, outline)):
                clicks.append(click)
                mask = correct(outline, clicks)
            row[count] = 2 * (mask & outline.truth).sum() / (mask.sum() + outline.truth.sum())
    return dices.mean(axis=0)


def print_set(name, outlines):
    brushes = {radius: dice_by_clicks(outlines, partial(with_brush, radius=radius)) for radius in SETS[name][2]}
    radius = max(brushes, key=lambda radius: brushes[radius][-1])
    tools = {
        "Clicks": with_clicks,
        "Clicks that know the neighbours": with_neighbours,
        "On the hard mask": with_hard_mask,
    }
    if not any(outline.neighbours.any() for outline in outlines):
        del tools["Clicks that know the neighbours"]
    rows = {title: dice_by_clicks(outlines, tool) for title, tool in tools.items()}
    for title, dices in (rows | {f"The best ball, of radius {radius}": brushes[radius]}).items():
        gain = (dices[-1] - dices[0]) / (brushes[radius][-1] - dices[0])
        print(f"| {name}, {len(outlines)} | {title} | {' | '.join(f'{dice:.3f}' for dice in dices)} | {gain:.2f} |")


def print_time():
    """Time clicks on the surface of a ball as large as a liver, in a scan of 512 x 512 x 300 voxels."""
    spacing, centre, radius = np.array([0.8, 0.8, 1.0]), np.array([200, 250, 150]), 75
    offsets = ((axis - at) * step for axis, at, step in zip(np.ogrid[:512, :512, :300], centre, spacing, strict=True))
    distance = np.sqrt(sum(offset.astype(np.float32) ** 2 for offset in offsets))
    probability = np.clip(0.5 + (radius - distance) / 6, 0, 1)
    rng, clicks = np.random.default_rng(0), []
    for direction, depth in zip(rng.normal(size=(20, 3)), rng.uniform(-8, 8, 20), strict=True):
        index = centre + (radius + depth) * direction / np.linalg.norm(direction) / spacing
        clicks.append((tuple(index.round().astype(int)), bool(depth > 0)))
    for title, given in (("probabilities", probability), ("a hard mask", probability > 0.5)):
        for count in (1, 20):
            start = time.process_time()
            monai_uq.correct_outline(given, clicks[:count], spacing)
            print(f"{count} clicks on {title}: {time.process_time() - start:.2f} s of processor time")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    options = parser.parse_args()
    logging.getLogger("monai_uq").setLevel(logging.WARNING)
    print(f"| Set, outlines | Tool | Dice after {' | '.join(map(str, range(NUM_CLICKS + 1)))} | Gain over the ball's |")
    for name in options.sets:
        model = monai_uq.open_model(SETS[name][0])
        cases = model.cases_to_score(options.data / SETS[name][1], "test").cases
        print_set(name, [outline for case in cases for outline in outlines_of(monai_uq.assess(model, case))])
    print_time()


if __name__ == "__main__":
    main()
