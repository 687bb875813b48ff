"""How these files were made. It runs in this folder, with the package and tests of version 0.2.0 on the path."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import run_bundle, save
from monai.transforms import Compose, LoadImaged, ScaleIntensityRanged
from scipy.ndimage import gaussian_filter
from scipy.special import softmax

import monai_uq

AFFINE = np.array([[-1.0, 0, 0, 10], [0, 1.5, 0, -20], [0, 0, 2, 5], [0, 0, 0, 1]])
SHAPE = (12, 12, 8)
VOXELS = {"labels": ["head", "tail"], "unions": ["organ=head+tail"], "diameter": True}


def own_pipeline():
    """A network of the user's, whose classes are the three levels of brightness."""
    network = torch.nn.Sequential(torch.nn.Dropout(0.01), torch.nn.Conv3d(1, 3, 1))
    levels = torch.arange(3.0)
    network.load_state_dict({"1.weight": 8 * levels.view(3, 1, 1, 1, 1), "1.bias": -4 * levels**2})
    steps = [LoadImaged("image", ensure_channel_first=True), ScaleIntensityRanged("image", 16, 32, 0, 2)]
    return monai_uq.open_model(network, Compose(steps), num_samples=2)


def write_cases(root, numbers):
    """A ball in two halves, with two members' probabilities and one hard mask."""
    places = np.moveaxis(np.indices(SHAPE), 0, -1) - (np.array(SHAPE) - 1) / 2
    for number in numbers:
        rng, name = np.random.default_rng(number), f"case{number:02}.nii.gz"
        inside = rng.uniform(3.4, 4.4) - np.linalg.norm(places * (1, 1, 1.5) + rng.uniform(-0.5, 0.5, 3), axis=-1)
        logits = 3 * np.stack([0 * inside, *(np.minimum(inside, 3 * side * places[..., 0]) for side in (1, -1))], -1)
        label = logits.argmax(axis=3).astype(np.uint8)
        save(root / "images" / name, np.uint8(np.round(16 + 8 * label + rng.normal(0, 1.5, SHAPE))), AFFINE)
        save(root / "labels" / name, label, AFFINE)
        for member in range(2):
            guess = logits + 10 * gaussian_filter(rng.normal(size=logits.shape), (2, 2, 2, 0))
            shares = np.diff(np.round(16 * softmax(guess, axis=3).cumsum(axis=3)), prepend=0) / 16
            save(root / "probabilities" / f"member{member}" / name, np.float32(shares), AFFINE)
        save(root / "masks" / name, np.uint8(guess.argmax(axis=3)), AFFINE)
    rows = [f"images/case{number:02}.nii.gz,labels/case{number:02}.nii.gz\n" for number in numbers]
    (root / "list.csv").write_text("".join(["image,label\n", *rows]))
    return root / "list.csv"


def main():
    from viewer_runs import serving

    scratch, new = Path(tempfile.mkdtemp()), write_cases(Path("data"), (90, 91))
    training, held_out = write_cases(scratch / "training", range(30, 40)), write_cases(scratch / "fit", range(20))

    def keep(name, *files):
        Path(name).mkdir(exist_ok=True)
        for file in files:
            shutil.copy(file, name)

    def keep_tables(name, model, calibration=None, **options):
        out = monai_uq.predict(model, new, scratch / f"{name}_out", calibration, **options).output_dir
        keep(name, out / "cases.csv", out / "structures.csv")

    def calibrate(name, model, **options):
        keep(name, monai_uq.calibrate(model, held_out, scratch / name, 0.8, num_copies=0, **options).calibration)

    calibrate("voxels", scratch / "fit" / "probabilities", **VOXELS)
    monai_uq.evaluate("data/probabilities", new, "run", "voxels", margins=True, min_dice=0.8, **VOXELS)
    Path("run", "report.html").unlink()  # It is larger than all the rest.
    with serving(Path("run")) as viewer:
        viewer.mark("case90", mark="accepted")
        viewer.mark("case91", structure="tail", mark="rejected", note='=Zoë said "no", twice')
    calibrate("masks", scratch / "fit" / "masks")
    keep_tables("masks", "data/masks", "masks")
    calibrate("pipeline", own_pipeline())
    keep_tables("pipeline", own_pipeline(), "pipeline")

    small = {"dataset_dir": training, "features": [4, 4], "batch_size": 2, "max_epochs": 3, "steps_per_epoch": 40}
    longer = small | {"features": [6, 6], "max_epochs": 6, "learning_rate": 0.02, "flip_probability": 0}
    run_bundle("hippocampus_uq", "train", output_dir=scratch / "net", patch_size=12, roi_size=16, **longer)
    options = {"checkpoint": scratch / "net" / "model.pt", "level": 0.8, "num_copies": 0, "num_samples": 2}
    run_bundle("hippocampus_uq", "inference", "calibrate", dataset_dir=held_out, output_dir=scratch / "w", **options)
    keep("weights", scratch / "w" / "model.pt")
    keep_tables("weights", "hippocampus_uq", checkpoint="weights/model.pt")

    run_bundle(
        "hippocampus_surface_ppca",
        "train",
        output_dir=scratch / "mesh",
        num_modes=2,
        subdivisions=1,
        patch_size=[16, 20, 16],
        **small,
    )
    keep("surface", scratch / "mesh" / "model.pt")
    options = {"checkpoint": "surface/model.pt", "num_samples": 2}
    calibrate("surface", "hippocampus_surface_ppca", **options)
    keep_tables("surface", "hippocampus_surface_ppca", "surface", **options)


if __name__ == "__main__":
    main()
