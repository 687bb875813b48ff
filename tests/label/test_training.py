import json
from dataclasses import replace

import pytest
import torch
from filelock import FileLock
from foreign_bundles import LOAD, PIPELINES, step, write_bundle
from helpers import refusal
from label_apps import bundle_cases, small_app, update_json

import monai_uq
from monai_uq.label.prediction import ServedCase
from monai_uq.label.training import Training, configure_training
from monai_uq.label.writing import write_app


def tensors(path):
    return torch.cat([it.flatten().float() for it in torch.load(path, weights_only=True).values()])


def test_fine_tuning_starts_from_the_served_weights_and_keeps_them(served, cases):
    training, before, spec = Training(served), served.weights.read_bytes(), monai_uq.read_spec(served.weights)
    stats = training(cases, max_epochs=1, val_split=0.5)
    assert stats == training.progress.stats()
    assert (stats["status"], stats["epoch"], stats["model_version"]) == ("done", 1, served.version())
    assert sorted(stats["training_cases"] + stats["validation_cases"]) == [case["case"] for case in cases]
    (kept,) = (served.folder / "weights" / served.name).iterdir()
    assert kept.read_bytes() == before
    assert 0 < (tensors(kept) - tensors(served.weights)).abs().median() < 1e-3
    # The cases have another voxel size than the weights.
    assert monai_uq.read_spec(served.weights).settings == spec.settings


@pytest.mark.parametrize(
    ("overlay", "cause"), [({"learning_rate": 1e30}, ""), ({"loss": {"_target_": "NoSuchLoss"}}, "NoSuchLoss")]
)
def test_a_failed_training_leaves_the_served_weights(served, cases, overlay, cause):
    update_json(served.folder / "train.json", overlay)
    version = served.version()
    with pytest.raises(Exception, match=cause or None):
        Training(served)(cases[:1], max_epochs=1)
    assert served.version() == version
    assert Training(served).progress.stats()["status"] == "failed"
    assert Training(served).progress.stats()["error"]


def test_one_training_runs_at_a_time_and_a_killed_one_shows(served, cases):
    training, folder = Training(served), served.folder / "training"
    assert "No case has a usable label" in refusal(training, [], 1)
    assert "at least 1" in refusal(training, cases, 0)
    update_json(folder / f"{served.name}.json", {"status": "running"})
    with FileLock(folder / f"{served.name}.lock"):
        assert "being trained already" in refusal(training, cases, 1)
        assert training.progress.stats()["status"] == "running"
    assert training.progress.stats()["status"] == "stopped"


def test_text_in_weights_and_case_names_stays_text(served, cases, tmp_path):
    spec, network = monai_uq.read_spec(served.weights), served.parser("inference").get_parsed_content("network")
    monai_uq.save_weights(network, replace(spec, settings=spec.settings | {"roi_size": "$1 + 1"}), served.weights)
    split = dict.fromkeys(["training", "validation"], [replace(cases[0], name="@seed")])  # noqa: RUF024
    parser, _ = configure_training(served, split, 1, True, tmp_path / "work")
    assert parser.get_parsed_content("roi_size") == "$1 + 1"
    assert parser.get_parsed_content("train::dataset::data")[0]["case"] == "@seed"


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["cardiac_contour_ppca", "hippocampus_surface_ppca", "stroke_lesion_uq"])
def test_a_first_model_is_trained_from_nothing(bundle, request, tmp_path):
    cases, _ = bundle_cases(bundle, request, tmp_path)
    labels = ["head", "tail"] if bundle.startswith("hippocampus") else None
    channels = ["dwi", "flair", "t1", "t2"] if bundle == "stroke_lesion_uq" else None
    served = small_app(tmp_path / "app", bundle, untrained=True, labels=labels, channels=channels)
    if bundle == "hippocampus_surface_ppca":
        update_json(served.folder / "train.json", {"subdivisions": 1})
    Training(served)(cases, max_epochs=1, val_split=0)
    assert monai_uq.select_cases(cases, monai_uq.read_spec(served.weights).split, "training") == cases
    assert "confidence" in ServedCase(served, cases[0]["image"]).scores


def test_someone_elses_bundle_trains_by_its_own_config(cases, tmp_path):
    root = write_bundle(tmp_path / "theirs", "no_activation")
    both = ["image", "label"]
    transforms = [LOAD | {"keys": both}, step("CenterSpatialCropd", both, roi_size=[16, 16, 16])]
    saver = {"_target_": "CheckpointSaver", "save_dir": "@ckpt_dir", "save_dict": {"model": "@network"}}
    config = {
        "bundle_root": ".",
        "ckpt_dir": "$@bundle_root + '/models'",
        "network": PIPELINES["no_activation"][0],
        "train": {
            "dataset": {
                "_target_": "Dataset",
                "data": "$1 / 0",
                "transform": {"_target_": "Compose", "transforms": transforms},
            },
            "trainer": {
                "_target_": "SupervisedTrainer",
                "device": "cpu",
                "max_epochs": 600,
                "train_data_loader": {"_target_": "DataLoader", "dataset": "@train#dataset"},
                "network": "@network",
                "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 1e-4},
                "loss_function": {"_target_": "DiceLoss", "to_onehot_y": True, "softmax": True},
                "train_handlers": [saver | {"save_final": True, "final_filename": "model.pt"}],
            },
        },
    }
    (root / "configs" / "train.json").write_text(json.dumps(config))
    served = write_app(tmp_path / "app", str(root), labels=["organ", "tumour"])
    update_json(served.folder / "inference.json", {"uq_num_samples": 2})
    assert Training(served)(cases[:1], max_epochs=2)["epoch"] == 2
    assert 0 < (tensors(root / "models" / "model.pt") - tensors(served.weights)).abs().max() < 1e-3


@pytest.mark.slow
def test_new_weights_are_calibrated_on_patients_whom_no_training_has_seen(lenient_weights, tmp_path):
    served = small_app(tmp_path / "app", checkpoint=lenient_weights)
    cases = monai_uq.read_decathlon(monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=32, seed=5)).cases
    stats = Training(served)(cases[:16], max_epochs=1, val_split=0)
    assert (stats["calibrated"], "16 labelled patients" in stats["uncalibrated_because"]) == (False, True)
    stats = Training(served)(cases, max_epochs=1, val_split=0)
    assert stats["calibration_cases"] == [case["case"] for case in cases[16:]]
    assert stats["calibrated"]
    assert ServedCase(served, cases[16]["image"]).scores["familiarity"] > 0


def test_worse_weights_are_kept_but_not_served(served, cases, monkeypatch):
    version, training = served.version(), Training(served)
    dices = training._compare(served, cases[:1])
    assert dices["new"] == dices["served"]
    monkeypatch.setattr(Training, "_compare", lambda *_: {"new": 0.2, "served": 0.7})
    stats = training(cases, max_epochs=1, val_split=0.5)
    assert (stats["status"], stats["new_weights_served"], served.version()) == ("done", False, version)
    assert not set(stats["training_cases"]) & set(stats["validation_cases"])
    (kept,) = (served.folder / "weights" / served.name).iterdir()
    assert kept.name.endswith("_not_served.pt")
