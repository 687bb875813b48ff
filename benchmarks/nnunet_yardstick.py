"""Train three small folds of a real nnU-Net on all hippocampi but the test cases, for benchmarks/yardstick.py.

python benchmarks/nnunet_yardstick.py DATA/Task04_Hippocampus OUT

nnU-Net plans, preprocesses, trains and validates with its own code. To fit a CPU it has a quarter of its width,
batches of two and few steps, and mirrors only left and right. It learns with Adam, since in so few steps its own
optimiser finds nothing. The folds are dealt by patient, and a finished one is kept. OUT/test holds the test cases.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch

import monai_uq

DATASET = "Dataset004_Hippocampus"
# Below OUT.
TRAINING_SET, TEST_SET = Path("raw", DATASET), Path("test")
MODEL = Path("results", DATASET, "nnUNetTrainer__nnUNetPlans__3d_fullres")
NUM_FOLDS, NUM_TEST_CASES, BASE_FEATURES, STEPS_PER_EPOCH, LEARNING_RATE = 3, 40, 8, 25, 0.01
MIRROR_AXES = (2,)


def copy_cases(cases, folder):
    for kind in ("imagesTr", "labelsTr"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for case in cases:
        shutil.copyfile(case.images[0], folder / "imagesTr" / f"{case.name}_0000.nii.gz")
        shutil.copyfile(case.labels[0], folder / "labelsTr" / f"{case.name}.nii.gz")
    description = {"labels": {"background": 0, "Anterior": 1, "Posterior": 2}, "channel_names": {"0": "MRI"}}
    (folder / "dataset.json").write_text(
        json.dumps(description | {"numTraining": len(cases), "file_ending": ".nii.gz"})
    )


def prepare(data, root):
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, preprocess_dataset

    cases = monai_uq.read_decathlon(data).cases
    splits = [
        monai_uq.split_cases(cases, max_test_cases=NUM_TEST_CASES, fold=fold, num_folds=NUM_FOLDS)
        for fold in range(NUM_FOLDS)
    ]
    copy_cases([case for split in splits for case in split["calibration"]], root / TRAINING_SET)
    copy_cases(splits[0]["test"], root / TEST_SET)
    extract_fingerprint_dataset(4, num_processes=1, verbose=False)
    planner = ExperimentPlanner(4)
    planner.UNet_base_num_features = BASE_FEATURES
    plans = planner.plan_experiment()
    plans["configurations"]["3d_fullres"]["batch_size"] = 2
    (root / "preprocessed" / DATASET / "nnUNetPlans.json").write_text(json.dumps(plans))
    preprocess_dataset(4, configurations=["3d_fullres"], num_processes=[1])
    names = [{section: [case.name for case in own] for section, own in split.items()} for split in splits]
    return [{"train": own["training"] + own["validation"], "val": own["calibration"]} for own in names]


def train(fold, steps):
    from nnunetv2.run.run_training import get_trainer_from_args
    from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.manual_seed(fold)
    np.random.seed(fold)
    trainer = get_trainer_from_args("4", "3d_fullres", fold, device=torch.device("cpu"))
    usual_augmentation = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size

    def with_one_mirror():
        *others, _ = usual_augmentation()
        trainer.inference_allowed_mirroring_axes = MIRROR_AXES
        return *others, MIRROR_AXES

    def with_adam():
        optimizer = torch.optim.Adam(trainer.network.parameters(), LEARNING_RATE)
        return optimizer, PolyLRScheduler(optimizer, LEARNING_RATE, trainer.num_epochs)

    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size = with_one_mirror
    trainer.configure_optimizers = with_adam
    trainer.num_epochs = max(steps // STEPS_PER_EPOCH, 1)
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = STEPS_PER_EPOCH, 1
    trainer.run_training()
    trainer.perform_actual_validation(save_probabilities=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=275, help="of each fold")
    options = parser.parse_args()
    root = options.output.absolute()
    # nnU-Net reads these variables as it is imported.
    os.environ.update({f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_compile="f", nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1")
    folds = root / "preprocessed" / DATASET / "splits_final.json"
    if not folds.exists():
        folds.write_text(json.dumps(prepare(options.data, root)))
    for fold in range(NUM_FOLDS):
        if not (root / MODEL / f"fold_{fold}" / "validation" / "summary.json").exists():
            train(fold, options.steps)


if __name__ == "__main__":
    main()
