"""Train a real nnU-Net briefly on the training cases of hippocampus_uq, as a yardstick and as a model to calibrate.

python benchmarks/nnunet_yardstick.py DATA/Task04_Hippocampus OUT [STEPS]

nnU-Net plans, preprocesses and trains with its own code. To fit a CPU it has half its width, and batches of two.
OUT/calibration and OUT/test hold the other sections, for ``monai-uq calibrate`` and ``monai-uq evaluate``.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import monai_uq

TRAIN_CONFIG = monai_uq.bundle_path("hippocampus_uq") / "configs" / "train.json"
DATASET = "Dataset004_Hippocampus"
STEPS_PER_EPOCH = 50


def copy_cases(cases: list[dict], folder: Path) -> None:
    for kind, source, ending in (("imagesTr", "image", "_0000.nii.gz"), ("labelsTr", "label", ".nii.gz")):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for case in cases:
            shutil.copy(case[source], folder / kind / f"{case['case']}{ending}")
    description = {"labels": {"background": 0, "Anterior": 1, "Posterior": 2}, "channel_names": {"0": "MRI"}}
    (folder / "dataset.json").write_text(
        json.dumps(description | {"numTraining": len(cases), "file_ending": ".nii.gz"})
    )


def main(data: str, output: str, steps: str = "1000") -> None:
    root = Path(output).absolute()
    os.environ.update({f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_compile="f", nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1")
    # nnU-Net reads those variables as it is imported.
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprint_dataset, preprocess_dataset
    from nnunetv2.run.run_training import get_trainer_from_args

    config = json.loads(TRAIN_CONFIG.read_text())
    names_of_sizes = (
        "validation_fraction",
        "calibration_fraction",
        "calibration_patients",
        "test_fraction",
        "max_test_cases",
    )
    split = monai_uq.split_cases(monai_uq.read_decathlon(data).cases, **{name: config[name] for name in names_of_sizes})
    copy_cases(split["training"] + split["validation"], root / "raw" / DATASET)
    for section in ("calibration", "test"):
        copy_cases(split[section], root / section)

    extract_fingerprint_dataset(4, num_processes=1, verbose=False)
    planner = ExperimentPlanner(4)
    planner.UNet_base_num_features = 16
    plans = planner.plan_experiment()
    plans["configurations"]["3d_fullres"]["batch_size"] = 2
    (root / "preprocessed" / DATASET / "nnUNetPlans.json").write_text(json.dumps(plans))
    preprocess_dataset(4, configurations=["3d_fullres"], num_processes=[1])
    names = {section: [case["case"] for case in cases] for section, cases in split.items()}
    fold = {"train": names["training"], "val": names["validation"]}
    (root / "preprocessed" / DATASET / "splits_final.json").write_text(json.dumps([fold]))

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    torch.manual_seed(0)
    trainer = get_trainer_from_args("4", "3d_fullres", 0, device=torch.device("cpu"))
    trainer.num_epochs = int(steps) // STEPS_PER_EPOCH
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = STEPS_PER_EPOCH, 1
    trainer.run_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
