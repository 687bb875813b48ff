import json
import logging

import fire
import pytest
from helpers import config_files, refusal
from monai.bundle import ConfigWorkflow, run

import monai_uq


@pytest.fixture
def start(tmp_path, caplog):
    """Initialise configs and do nothing else, and return the warnings."""

    def start(*names, bundle="hippocampus_uq", overlay=None, **overrides):
        (tmp_path / "mine.json").write_text(json.dumps({"nothing": [], **(overlay or {})}))
        caplog.clear()
        run(
            config_file=[*config_files(bundle, *names), str(tmp_path / "mine.json")],
            run_id="nothing",
            logging_file=False,
            **overrides,
        )
        return [record.getMessage() for record in caplog.records if record.name.startswith("monai_uq")]

    caplog.set_level(logging.WARNING, "monai_uq")
    return start


@pytest.mark.parametrize(
    ("config", "typed", "meant"),
    [
        ("train", "max_epoch", "max_epochs"),
        ("train", "epochs", "max_epochs"),
        ("train", "train#datset", "train#dataset"),
        ("inference", "Output_Dir", "output_dir"),
        ("inference", "data_dir", "dataset_dir"),
        ("inference", "checkpoints", "checkpoint"),
        ("inference", "+handlers", "handlers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Can't merge entry")
def test_a_misspelt_override_is_refused_with_the_nearest_name(start, config, typed, meant):
    message = refusal(start, config, **{typed: 1})
    assert message.startswith(f"--{typed} has no effect")
    assert message.endswith(f"Did you mean {meant}?")


def test_so_is_one_in_an_overlay_or_a_file_of_arguments(start, tmp_path):
    assert "'num_sample' has no effect" in refusal(start, "inference", overlay={"num_sample": 3})
    (tmp_path / "arguments.yaml").write_text("num_sample: 3")
    assert "Did you mean num_samples?" in refusal(start, "inference", args_file=str(tmp_path / "arguments.yaml"))


def test_other_overrides_without_effect_are_warned_of(start):
    assert "--colour has no effect" in start("inference", colour="red")[0]
    assert "--checkpoint has no effect" in start("inference", "ensemble", checkpoint="a.pt", checkpoints="folds")[0]
    assert start("train", overlay={"train#dataloader": []}, batch_size=1) == [
        "--batch_size has no effect: nothing in these configs reads it."
    ]
    assert start("inference", section="all")[0].endswith("It belongs to calibrate.json, evaluate.json.")
    assert "It belongs to ensemble.json" in start("inference", checkpoint="a.pt", checkpoints="folds")[0]
    assert "Pass --seed '$None'" in start("inference", seed=None)[0]
    assert start("inference", seed="$None", dataset_dir=None) == []


def test_none_on_the_command_line_is_refused():
    command = ["--config_file", *config_files("stroke_lesion_uq", "train"), "--dataset_dir", "None", "--fold", "None"]
    assert refusal(fire.Fire, run, command, kind=SystemExit).endswith("Pass --fold '$None'.")


def test_a_workflow_made_in_python_warns(caplog):
    caplog.set_level(logging.WARNING, "monai_uq")
    ConfigWorkflow(config_files("hippocampus_uq", "train"), logging_file=False, max_epoch=1).initialize()
    assert "Did you mean max_epochs?" in caplog.text


def test_a_users_own_ids_pass(start):
    overlay = {
        "seeds": [1, 2],
        "seed": "$@seeds[0]",
        "max_epoch": 3,
        "max_epochs": "%max_epoch",
        "trainings": ["$@train#trainer.run()"],
        "batch_size": "@batch_sizes",
    }
    assert start("train", overlay=overlay, batch_sizes=4) == []


def test_monai_labels_overrides_pass(start):
    overrides = {
        "bundle_root": ".",
        "device": "cpu",
        "train#trainer#max_epochs": 1,
        "train#dataset#data": [],
        "validate#dataset#data": [],
        "train#handlers": [],
        "displayable_configs": {},
        "tracking_uri": "runs",
        "experiment_name": "organ",
        "run_name": "first",
    }
    assert start("train", **overrides) == []


@pytest.mark.parametrize("bundle", monai_uq.list_bundles())
def test_the_bundles_own_overlays_pass(start, bundle):
    names = {path.stem for path in monai_uq.bundle_path(bundle).glob("configs/*.json")}
    of_training = names & {"paper", "baseline", "multi_gpu_train", "small_field"}
    of_inference = names & {"evaluate", "ensemble", "multi_gpu_inference", "small_field"}
    assert start("train", *sorted(of_training), bundle=bundle) == []
    assert start("inference", *sorted(of_inference), bundle=bundle) == []
    assert start("inference", "calibrate", "multi_gpu_inference", bundle=bundle) == []
