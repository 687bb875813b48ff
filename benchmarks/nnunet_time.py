"""The time of monai-uq predict on an nnU-Net beside that of nnUNetv2_predict, and whether their labels are equal."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

import monai_uq

THEIRS = "from nnunetv2.inference.predict_from_raw_data import predict_entry_point as main; main()"


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *map(str, arguments)],
        check=True,
        capture_output=True,
        env=os.environ | {"nnUNet_compile": "f"},
    )
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path, help="a folder of CASE_0000.nii.gz")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--device", default=monai_uq.default_device().type)
    options = parser.parse_args()
    folds = [path.name.removeprefix("fold_") for path in sorted(options.model.glob("fold_[0-9]*"))]
    model = options.model.resolve()
    trainer, plans, configuration = model.name.split("__")
    os.environ["nnUNet_results"] = str(model.parents[1])  # noqa: SIM112
    theirs, ours = [], []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as name:
            out = Path(name)
            # Without worker processes, which on a CPU is its fastest.
            settings = ["-d", model.parent.name, "-tr", trainer, "-p", plans, "-c", configuration, "-f", *folds]
            settings += ["-device", options.device, "-npp", 0, "-nps", 0]
            theirs.append(seconds("-c", THEIRS, "-i", options.images, "-o", out / "theirs", *settings))
            ours.append(
                seconds(
                    "-m",
                    "monai_uq",
                    "predict",
                    options.model,
                    options.images,
                    "--output_dir",
                    out / "ours",
                    "--device",
                    options.device,
                )
            )
            differing = 0
            for path in (out / "theirs").glob("*.nii.gz"):
                case = path.name.removesuffix(".nii.gz")
                labels = [
                    np.asarray(nib.load(file).dataobj) for file in (path, out / "ours" / case / f"{case}_seg.nii.gz")
                ]
                differing += np.count_nonzero(labels[0] != labels[1])
    their_time, our_time = map(statistics.median, (theirs, ours))
    print(f"nnUNetv2_predict {their_time:.1f} s, ours {our_time:.1f} s: {our_time / their_time:.2f} times as long.")
    print(f"{differing} voxels differ.")


if __name__ == "__main__":
    main()
