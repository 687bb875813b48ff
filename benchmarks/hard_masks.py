"""One hard mask of a large CT beside reading its files, and the outline distances beside other packages.

The packages of ``distance_rivals.PACKAGES`` are looked for in WORK/rivals too.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import drawn_ct
import nibabel as nib
import numpy as np
import psutil
import torch
from distance_rivals import RIVALS, in_boxes, ours
from measuring import measure, print_table
from scipy import ndimage

import monai_uq

# By the name of each row: the folders of its image and of its mask.
FORMS = {
    "4 structures": ("images", "few"),
    "104 structures": ("images", "many"),
    "104 structures as floats, and a CT with an intercept": ("scaled", "floats"),
    "104 files of one structure": ("images", "files"),
}
NUM_SCANS, NUM_CT_STRUCTURES = 20, 24


def fill(work, shape):
    """Draw the CT and its masks, unless they are there."""
    if (work / "cases.csv").exists():
        return
    true, mask = (np.asfortranarray(drawn_ct.draw_label(shape, 2, error_mm)) for error_mm in (0, 1.5))
    image = drawn_ct.draw_image(true, 2)
    arrays = {"images": image, "true": true, "many": mask, "floats": mask.astype(np.float32)}
    for folder, array in (arrays | {"few": mask * (mask <= drawn_ct.NUM_ORGANS)}).items():
        drawn_ct.save(array, work / folder / "ct.nii.gz")
    drawn_ct.save((image.clip(min=-1024) + 1024).astype(np.uint16), work / "scaled" / "ct.nii.gz", intercept=-1024)
    for value in range(1, drawn_ct.NUM_STRUCTURES + 1):
        drawn_ct.save((mask == value).view(np.uint8), work / "files" / "ct" / f"structure_{value:03}.nii.gz")
    (work / "cases.csv").write_text("case,image,label\nct,images/ct.nii.gz,true/ct.nii.gz\n")


def count_voxels(images, masks):
    """The least that a table of volumes and a picture need."""
    np.asarray(nib.load(images / "ct.nii.gz").dataobj)
    for path in masks.rglob("*.nii.gz"):
        values = np.asarray(nib.load(path).dataobj).ravel(order="K")
        np.bincount(values[values != 0].astype(np.intp))


def run(command, *arguments, **options):
    """Seconds, and the most megabytes that the whole process has held, of a whole run on one core."""
    with tempfile.TemporaryDirectory() as folder:
        held = []

        def call(_):
            held.append(psutil.Process().memory_info().rss / 1e6)
            command(*arguments, folder, jobs=1, **options)

        seconds, more = measure(call, torch.zeros(()))
    return seconds, held[0] + more


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def case_rows(work, repeats):
    run(monai_uq.predict, work / "few", work / "images")
    for name, (images, masks) in FORMS.items():
        turns = [
            (seconds_of(count_voxels, work / images, work / masks), *run(monai_uq.predict, work / masks, work / images))
            for _ in range(1 if masks == "files" else repeats)
        ]
        (reading, own, _), megabytes = np.median(turns, axis=0), np.max(turns, axis=0)[2]
        yield name, f"{reading:.2f}", f"{own:.2f}", f"{own / reading:.2f}", f"{megabytes:.0f}"


def command_rows(work):
    for command in (monai_uq.evaluate, monai_uq.calibrate):
        labels = {value: f"label {value}" for value in range(1, drawn_ct.NUM_STRUCTURES + 1)}
        seconds, megabytes = run(command, work / "many", work / "cases.csv", labels=labels)
        yield f"`{command.__name__}`", f"{seconds:.1f}", f"{megabytes:.0f}"


def read_label(path):
    image = nib.load(path)
    return np.asarray(image.dataobj).astype(np.uint8), [float(side) for side in image.header.get_zooms()]


def warped(label, rng):
    """A label whose outlines have moved by a voxel or two, as a good model's have."""
    zoom = np.divide(label.shape, 5)
    moves = [ndimage.zoom(rng.normal(0, voxels, (5, 5, 5)), zoom, order=1) for voxels in (1.5, 1.5, 0.2)]
    return np.asfortranarray(ndimage.map_coordinates(label, np.indices(label.shape) + moves, order=0))


def label_pairs(work, data):
    """By the name of each column: the predicted label, the true one and the spacing of each of its scans."""
    (predicted, spacing), (true, _) = (read_label(work / folder / "ct.nii.gz") for folder in ("many", "true"))
    some = [label * (label <= NUM_CT_STRUCTURES) for label in (predicted, true)]
    pairs, rng = {f"CT, {NUM_CT_STRUCTURES} structures": [(*some, spacing)]}, np.random.default_rng(0)
    if data:
        abdomens = map(read_label, sorted((data / "CHAOS" / "labelsTr").glob("*.nii.gz"))[:NUM_SCANS])
        pairs["CHAOS, warped"] = [(warped(true, rng), true, spacing) for true, spacing in abdomens]
        hearts = [sorted(folder.glob("*_gt.nii.gz")) for folder in sorted((data / "ACDC" / "training").iterdir())]
        pairs["ACDC, systole against diastole"] = [
            (read_label(systole)[0], *read_label(diastole)) for diastole, systole in hearts[-NUM_SCANS:]
        ]
    return pairs


def distance_rows(pairs):
    functions = {"Ours": ours} | {name: in_boxes(rival) for name, rival in RIVALS.items()}
    milliseconds, distances = {name: [] for name in functions}, {name: [] for name in functions}
    cube = np.pad(np.ones((3, 3, 3), np.uint8), 2)
    for name, function in list(functions.items()):
        try:
            function(cube, np.roll(cube, 1, 0), [1.0, 1.0, 1.0])
        except ImportError as error:
            print(f"{name} is left out: {error}.", file=sys.stderr)
            del functions[name]
    for scans in pairs.values():
        for name, function in functions.items():
            start = time.perf_counter()
            distances[name] += [distance for scan in scans for distance in function(*scan)]
            milliseconds[name].append(1000 * (time.perf_counter() - start) / len(scans))
    for name in functions:
        gap = np.abs(np.subtract(distances[name], distances["MONAI"])).max()
        yield name, *(f"{own:,.1f}" for own in milliseconds[name]), f"{gap:.2f}"
    fastest = np.min([milliseconds[name] for name in functions if name != "Ours"], axis=0)
    yield "Fastest other / ours", *(f"{ratio:.1f}" for ratio in fastest / milliseconds["Ours"]), ""


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="holds the drawn CT, and is reused")
    parser.add_argument("--data", type=Path, help="holds CHAOS and ACDC")
    parser.add_argument("--shape", type=int, nargs=3, default=drawn_ct.SHAPE)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tables", nargs="+", choices=["cases", "distances"], default=["cases", "distances"])
    options = parser.parse_args(arguments)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", FutureWarning)
    fill(options.work, tuple(options.shape))
    if "cases" in options.tables:
        head = ["One mask", "Reading and counting (s)", "`predict` (s)", "Ratio", "Whole process (MB)"]
        print_table(head, list(case_rows(options.work, options.repeats)))
        print_table(["104 structures and their labels", "s", "Whole process (MB)"], list(command_rows(options.work)))
    if "distances" in options.tables:
        sys.path.append(str(options.work / "rivals"))
        pairs = label_pairs(options.work, options.data)
        head = ["HD95, ms a scan", *pairs, "Largest difference from MONAI (mm)"]
        print_table(head, list(distance_rows(pairs)))


if __name__ == "__main__":
    main()
