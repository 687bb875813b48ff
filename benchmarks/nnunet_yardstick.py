"""Train a real nnU-Net that fits a CPU on the hippocampi, without the test cases.

python benchmarks/nnunet_yardstick.py DATA/Task04_Hippocampus OUT [--recipe converged]

nnU-Net plans, preprocesses, trains and validates with its own code. It learns with Adam, since in so few steps its
own optimiser finds nothing. The folds are dealt by patient, and a finished one is kept. OUT/test holds the test cases.

The recipe "small", for benchmarks/yardstick.py, has three folds of a quarter of the width, and mirrors only left and
right. The recipe "converged", for benchmarks/nnunet_time.py, has five folds of half the width and all eight mirrors.
It takes half an hour of a core that has bfloat16. No fold sees the cases in OUT/tuning, on which settings are chosen.
"""

import argparse
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import monai_uq
from monai_uq.upstream.bfloat16 import cpu_bfloat16

DATASET = "Dataset004_Hippocampus"
# Below OUT.
TRAINING_SET, TUNING_SET, TEST_SET = Path("raw", DATASET), Path("tuning"), Path("test")
MODEL = Path("results", DATASET, "nnUNetTrainer__nnUNetPlans__3d_fullres")
NUM_TEST_CASES, STEPS_PER_EPOCH = 40, 25


@dataclass(frozen=True)
class Recipe:
    """How a network is trained. With ``is_lean`` it learns in bfloat16, and mirroring is its only augmentation."""

    num_folds: int
    base_features: int
    mirror_axes: tuple[int, ...]
    batch_size: int
    steps: int
    learning_rate: float
    num_tuning_cases: int = 0
    is_lean: bool = False


RECIPES = {
    "small": Recipe(num_folds=3, base_features=8, mirror_axes=(2,), batch_size=2, steps=275, learning_rate=0.01),
    "converged": Recipe(
        num_folds=5,
        base_features=16,
        mirror_axes=(0, 1, 2),
        batch_size=1,
        steps=1600,
        learning_rate=0.004,
        num_tuning_cases=20,
        is_lean=True,
    ),
}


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


def prepare(data, root, recipe):
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, preprocess_dataset

    cases = monai_uq.read_decathlon(data).cases
    num_unseen = NUM_TEST_CASES + recipe.num_tuning_cases
    splits = [
        monai_uq.split_cases(cases, test_fraction=1, max_test_cases=num_unseen, fold=fold, num_folds=recipe.num_folds)
        for fold in range(recipe.num_folds)
    ]
    test_cases = monai_uq.split_cases(cases, max_test_cases=NUM_TEST_CASES)["test"]
    copy_cases([case for split in splits for case in split["calibration"]], root / TRAINING_SET)
    copy_cases(test_cases, root / TEST_SET)
    if recipe.num_tuning_cases:
        copy_cases([case for case in splits[0]["test"] if case not in test_cases], root / TUNING_SET)
    extract_fingerprint_dataset(4, num_processes=1, verbose=False)
    planner = ExperimentPlanner(4)
    planner.UNet_base_num_features = recipe.base_features
    plans = planner.plan_experiment()
    plans["configurations"]["3d_fullres"]["batch_size"] = recipe.batch_size
    (root / "preprocessed" / DATASET / "nnUNetPlans.json").write_text(json.dumps(plans))
    preprocess_dataset(4, configurations=["3d_fullres"], num_processes=[1])
    names = [{section: [case.name for case in own] for section, own in split.items()} for split in splits]
    return [{"train": own["training"] + own["validation"], "val": own["calibration"]} for own in names]


def make_lean(trainer):
    """Let a trainer learn in bfloat16 and augment only by mirroring, since on one core the rest is slow."""
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform

    usual_step = trainer.train_step

    def mirrors_alone(patch_size, rotation, scales, mirror_axes, *others, **options):
        transforms = trainer.get_validation_transforms(scales)
        transforms.transforms.insert(0, MirrorTransform(allowed_axes=mirror_axes))
        return transforms

    def step_in_bfloat16(batch):
        with cpu_bfloat16():
            return usual_step(batch)

    trainer.get_training_transforms, trainer.train_step = mirrors_alone, step_in_bfloat16
    trainer.initialize()
    trainer.network.to(memory_format=torch.channels_last_3d)
    # The loss needs more digits than the network.
    trainer.loss.register_forward_pre_hook(lambda _, given: ([logits.float() for logits in given[0]], given[1]))


def train(fold, recipe):
    from nnunetv2.run.run_training import get_trainer_from_args
    from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.manual_seed(fold)
    np.random.seed(fold)
    trainer = get_trainer_from_args("4", "3d_fullres", fold, device=torch.device("cpu"))
    usual_augmentation = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size

    def with_chosen_mirrors():
        rotation, is_flat, size_before_rotation, _ = usual_augmentation()
        trainer.inference_allowed_mirroring_axes = recipe.mirror_axes
        size = trainer.configuration_manager.patch_size if recipe.is_lean else size_before_rotation
        return rotation, is_flat, size, recipe.mirror_axes

    def with_adam():
        optimizer = torch.optim.Adam(trainer.network.parameters(), recipe.learning_rate)
        return optimizer, PolyLRScheduler(optimizer, recipe.learning_rate, trainer.num_epochs)

    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size = with_chosen_mirrors
    trainer.configure_optimizers = with_adam
    trainer.num_epochs = max(recipe.steps // STEPS_PER_EPOCH, 1)
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = STEPS_PER_EPOCH, 1
    if recipe.is_lean:
        make_lean(trainer)
    trainer.run_training()
    trainer.perform_actual_validation(save_probabilities=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--recipe", choices=RECIPES, default="small")
    parser.add_argument("--steps", type=int, help="of each fold, in place of the recipe's")
    options = parser.parse_args()
    recipe = RECIPES[options.recipe]
    recipe = replace(recipe, steps=options.steps or recipe.steps)
    root = options.output.absolute()
    # nnU-Net reads these variables as it is imported.
    os.environ.update({f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_compile="f", nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1")
    folds = root / "preprocessed" / DATASET / "splits_final.json"
    if not folds.exists():
        folds.write_text(json.dumps(prepare(options.data, root, recipe)))
    for fold in range(recipe.num_folds):
        if not (root / MODEL / f"fold_{fold}" / "validation" / "summary.json").exists():
            train(fold, recipe)


if __name__ == "__main__":
    main()
