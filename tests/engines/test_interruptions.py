import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import TINY_HIPPOCAMPUS, config_files, load, read_table, refusal, run_bundle

from monai_uq.files import checksum

BUNDLE = "hippocampus_uq"


def kill_at(line, config, **overrides):
    """Run the real command, and kill it when it has printed ``line``."""
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", *config_files(BUNDLE, config)]
    command += [str(part) for name, value in overrides.items() for part in (f"--{name}", value)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert any(line in printed for printed in process.stdout)
        process.kill()
    assert process.returncode == -signal.SIGKILL


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.slow
def test_killed_training_resumes_to_the_weights_of_an_unbroken_run(organ_data, tmp_path):
    options = {"dataset_dir": organ_data, "max_epochs": 8, "val_interval": 1, **TINY_HIPPOCAMPUS}
    kill_at("Epoch 3/8", "train", output_dir=tmp_path / "killed", **options)
    killed = read_json(tmp_path / "killed" / "training_run.json")
    assert killed["status"] == "unfinished"
    assert 2 <= killed["epoch"] < 8
    run_bundle(BUNDLE, "train", output_dir=tmp_path / "killed", resume=True, **options)
    run_bundle(BUNDLE, "train", output_dir=tmp_path / "unbroken", **options)
    resumed, unbroken = (torch.load(tmp_path / name / "last.pt", weights_only=True) for name in ("killed", "unbroken"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    assert read_json(tmp_path / "killed" / "training_run.json")["earlier"][0]["epoch"] == killed["epoch"]
    assert not list((tmp_path / "killed").glob(".*"))


@pytest.mark.slow
def test_a_killed_batch_resumes_without_redoing_finished_cases(organ_data, organ_weights, tmp_path):
    options = {"dataset_dir": organ_data, "checkpoint": organ_weights, "num_samples": 2}
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    kill_at("3/6", "inference", output_dir=killed, **options)
    assert read_json(killed / "run.json")["status"] == "unfinished"
    finished = {path: path.stat().st_mtime_ns for path in killed.glob("phantom_00[01]/*")}
    for folder in (killed, unbroken):
        run_bundle(BUNDLE, "inference", output_dir=folder, **options)
    assert 2 <= read_json(killed / "run.json")["cases"]["kept"] < 6
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    files = [sorted(path.relative_to(folder) for path in folder.rglob("*")) for folder in (killed, unbroken)]
    assert files[0] == files[1]
    for path in unbroken.glob("*/*.nii.gz"):
        np.testing.assert_array_equal(load(killed / path.relative_to(unbroken)), load(path))
    assert read_table(killed / "cases.csv") == read_table(unbroken / "cases.csv")


def test_training_is_recorded(organ_weights):
    record = read_json(organ_weights.with_name("training_run.json"))
    assert (record["status"], record["epoch"], record["seed"]) == ("finished", 2, 0)
    assert record["outputs"]["model.pt"] == checksum(organ_weights)
    assert record["settings"]["spacing"] == [1, 1, 1]


def test_a_training_state_without_random_states_resumes(organ_data, organ_weights, tmp_path):
    folder = shutil.copytree(organ_weights.parent, tmp_path / "run", ignore=shutil.ignore_patterns("*.json"))
    state = torch.load(folder / "last.pt", weights_only=True)
    del state["random"]
    torch.save(state, folder / "last.pt")
    run_bundle(
        BUNDLE, "train", dataset_dir=organ_data, output_dir=folder, max_epochs=3, resume=True, **TINY_HIPPOCAMPUS
    )
    assert torch.load(folder / "last.pt", weights_only=True)["epoch"] == 3


def test_an_unwritable_folder_ends_training_before_its_first_epoch(organ_data, tmp_path):
    (tmp_path / "file").touch()
    options = {"dataset_dir": organ_data, "output_dir": tmp_path / "file" / "run", **TINY_HIPPOCAMPUS}
    assert "training_run.json: cannot be written" in refusal(run_bundle, BUNDLE, "train", **options)
