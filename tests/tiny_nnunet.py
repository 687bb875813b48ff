"""Real nnU-Nets, planned and trained by nnU-Net's own code, but narrow and for a few steps.

Run as a script, this trains them all and predicts with the function behind ``nnUNetv2_predict``.
"""

import json
import os
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.ndimage import gaussian_filter

PLAIN = {"labels": {"background": 0, "shell": 1, "core": 2}, "channel_names": {"0": "T1"}}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2], "core": 2},
    "regions_class_order": [1, 2],
    "channel_names": {"0": "T1", "1": "T2"},
    "overwrite_image_reader_writer": "NibabelIOWithReorient",
}
# Number, description, configuration and folds.
MODELS = {
    "3d": (1, PLAIN, "3d_fullres", [0, 1]),
    "2d": (1, PLAIN, "2d", [0]),
    "regions": (2, REGIONS, "3d_fullres", [0, 3]),
}
# Shape and affine: as in training; thick slices with a margin of zeros; turned, fine and larger than a window.
NEW_SCANS = {
    "usual": ((20, 24, 16), np.diag([1, 1, 1.5, 1])),
    "thick": ((31, 27, 7), np.diag([-0.9, 1.2, 5, 1])),
    "turned": ((26, 43, 38), np.array([[0, 0, 0.8, 3], [0, -0.7, 0, 9], [1.1, 0, 0, -4], [0, 0, 0, 1]])),
}


def phantom(shape, seed):
    rng = np.random.default_rng(seed)
    places = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) / shape
    radius = np.linalg.norm((places - rng.uniform(0.42, 0.58, 3)) / rng.uniform(0.25, 0.36, 3), axis=-1)
    label = (radius < 1).astype(np.uint8) + (radius < 0.6)
    return 20 + 30 * gaussian_filter(label.astype(float), 0.6) + rng.normal(0, 4, shape), label


def write_case(images, labels, name, shape, affine, seed, num_channels):
    image, label = phantom(shape, seed)
    if name == "thick":
        image[:4], image[:, -3:], label[:4], label[:, -3:] = 0, 0, 0, 0
    for folder in (images, labels):
        folder.mkdir(parents=True, exist_ok=True)
    for channel in range(num_channels):
        values = (image if channel == 0 else (150 - image) * (image != 0)).astype(np.float32)
        nib.save(nib.Nifti1Image(values, affine), images / f"{name}_{channel:04}.nii.gz")
    nib.save(nib.Nifti1Image(label, affine), labels / f"{name}.nii.gz")


def raw_folder(root, name):
    return root / "raw" / f"Dataset{MODELS[name][0]:03}_Balls"


def model_folder(root, name):
    return root / "results" / raw_folder(root, name).name / f"nnUNetTrainer__nnUNetPlans__{MODELS[name][2]}"


def plan(root, name):
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, preprocess_dataset

    (number, description, *_), raw = MODELS[name], raw_folder(root, name)
    count = len(description["channel_names"])
    for seed in range(10):
        write_case(raw / "imagesTr", raw / "labelsTr", f"ball_{seed}", *NEW_SCANS["usual"], seed, count)
    for seed, (case, grid) in enumerate(NEW_SCANS.items(), start=20):
        write_case(raw / "imagesTs", raw / "labelsTs", case, *grid, seed, count)
    (raw / "dataset.json").write_text(json.dumps(description | {"numTraining": 10, "file_ending": ".nii.gz"}))
    extract_fingerprint_dataset(number, num_processes=1, verbose=False)
    planner = ExperimentPlanner(number)
    planner.UNet_base_num_features = 4
    plans = planner.plan_experiment()
    for configuration in plans["configurations"].values():
        configuration["batch_size"] = 2 if len(configuration["patch_size"]) == 3 else 8
    (root / "preprocessed" / raw.name / "nnUNetPlans.json").write_text(json.dumps(plans))
    wanted = [configuration for own, _, configuration, _ in MODELS.values() if own == number]
    preprocess_dataset(number, configurations=wanted, num_processes=[1] * len(wanted))


def train(name, fold):
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.manual_seed(fold)
    np.random.seed(fold)
    trainer = get_trainer_from_args(str(MODELS[name][0]), MODELS[name][2], fold, device=torch.device("cpu"))
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 30, 1
    trainer.initial_lr = 0.03
    trainer.run_training()
    if name == "3d":
        trainer.perform_actual_validation()


def predict(root, name):
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    number, _, configuration, folds = MODELS[name]
    options = ["-i", raw_folder(root, name) / "imagesTs", "-o", root / "predicted" / name, "-d", number]
    options += ["-c", configuration, "-f", *folds, "-device", "cpu", "-npp", 0, "-nps", 0, "--save_probabilities"]
    sys.argv = ["nnUNetv2_predict", *map(str, options), "--disable_progress_bar"]
    predict_entry_point()


def environment(root):
    folders = {"nnUNet_raw": "raw", "nnUNet_preprocessed": "preprocessed", "nnUNet_results": "results"}
    settings = {"nnUNet_compile": "f", "nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1"}
    return os.environ | settings | {name: str(root / folder) for name, folder in folders.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for model in ("3d", "regions"):
        plan(folder, model)
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    for model, (*_, folds) in MODELS.items():
        for fold in folds:
            train(model, fold)
    for model in MODELS:
        predict(folder, model)
