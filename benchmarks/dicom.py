"""The time to find a large export's series, and the memory to write and read 105 structures of a 512 x 512 x 300 CT."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from measuring import print_table
from pydicom.data import get_testdata_file
from pydicom.uid import generate_uid
from scipy import ndimage

import monai_uq

SHAPE, SPACING, NUM_STRUCTURES = (512, 512, 300), (0.8, 0.8, 1.5), 105


def write_series(folder, name, volume):
    """With the header of the real CT slice that comes with pydicom."""
    tags = pydicom.dcmread(get_testdata_file("CT_small.dcm"))
    tags.SeriesInstanceUID, tags.SeriesDescription = generate_uid(), name
    tags.Columns, tags.Rows, tags.PixelSpacing = *volume.shape[:2], list(SPACING[:2])
    folder.mkdir(exist_ok=True)
    for index, pixels in enumerate(volume.T):
        tags.SOPInstanceUID, tags.ImagePositionPatient = generate_uid(), [0, 0, SPACING[2] * index]
        tags.PixelData = pixels.astype("<i2").tobytes()
        tags.save_as(folder / f"{name}_{index}")


def time_finding(folder, num_files):
    for number in range(num_files // 100):
        write_series(folder, f"series{number}", np.ones((8, 8, 100)))
    find, start, start_of_cpu = monai_uq.find_images, time.perf_counter(), time.process_time()
    assert len(find(folder)) == num_files // 100
    return num_files, f"{time.perf_counter() - start:.1f}", f"{time.process_time() - start_of_cpu:.1f}"


def write_body(root):
    """A CT, and two tools' labels of it that differ by two voxels."""
    coarse = np.zeros([size // 4 for size in SHAPE], dtype=np.uint8)
    places = np.random.default_rng(0).uniform(0.2, 0.8, (NUM_STRUCTURES, 3)) * coarse.shape
    coarse[tuple(places.astype(int).T)] = np.arange(1, NUM_STRUCTURES + 1)
    distances, nearest = ndimage.distance_transform_edt(coarse == 0, np.divide(1, SHAPE), return_indices=True)
    label = (coarse[tuple(nearest)] * (distances < 0.025)).repeat(4, 0).repeat(4, 1).repeat(4, 2)
    write_series(root / "ct", "ct", label)
    for member in range(2):
        (root / "saved" / str(member)).mkdir(parents=True)
        image = nib.Nifti1Image(np.roll(label, 2 * member, axis=0), np.diag([*np.multiply(SPACING, (-1, -1, 1)), 1]))
        nib.save(image, root / "saved" / str(member) / "ct.nii.gz")


def run(root, *arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "monai_uq", *arguments], cwd=root)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The run has failed.")
    seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return " ".join(arguments), f"{usage.ru_maxrss * 1024 / 1e9:.2f}", *(f"{part:.0f}" for part in seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["find", "write"])
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if parser.parse_args().part == "find":
            rows = [time_finding(root / str(count), count) for count in (1000, 10_000)]
            print_table(["Files", "Seconds", "CPU seconds"], rows)
            return
        write_body(root)
        (root / "list.csv").write_text("image,label\nct,b/ct/ct_seg.dcm\n")
        commands = [
            "predict saved ct --output_dir a",
            "predict saved ct --output_dir b --formats dicom slicer",
            "evaluate saved list.csv --output_dir c",
        ]
        rows = [run(root, *command.split()) for command in commands]
        print_table(["Command", "Peak GB", "Seconds", "CPU seconds"], rows)
        print_table(["File", "MB"], [(path.name, path.stat().st_size // 10**6) for path in sorted(root.glob("b/ct/*"))])


if __name__ == "__main__":
    main()
