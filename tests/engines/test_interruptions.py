import json
import shutil

import pytest
import torch
from helpers import TINY_HIPPOCAMPUS, TINY_SURFACE, refusal, run_bundle
from killed_runs import kill_while_writing

from monai_uq.base import files
from monai_uq.base.files import checksum

BUNDLE = "hippocampus_uq"


def read_json(path):
    return json.loads(path.read_bytes())


def content_of(folder):
    """Every file but the records that hold the run's times and its folder."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in ("run.json", ".inputs.json"))
    return {path.relative_to(folder): checksum(path) for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "data", "options"),
    [
        (BUNDLE, "organ_data", TINY_HIPPOCAMPUS),
        ("cardiac_contour_ppca", "heart_data", TINY_SURFACE),
    ],
)
def test_killed_training_resumes_to_the_weights_of_an_unbroken_run(bundle, data, options, request, tmp_path):
    options = options | {"dataset_dir": request.getfixturevalue(data), "max_epochs": 2, "device": "cpu"}
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    kill_while_writing("last.pt", 2, bundle, "train", output_dir=killed, **options)
    assert read_json(killed / "training_run.json")["status"] == "unfinished"
    run_bundle(bundle, "train", output_dir=killed, resume=True, **options)
    run_bundle(bundle, "train", output_dir=unbroken, **options)
    resumed, expected = (torch.load(folder / "model.pt", weights_only=True) for folder in (killed, unbroken))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert read_json(killed / "training_run.json")["earlier"][0]["epoch"] == 1
    assert not list(killed.glob(".partial*"))


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "count"), [("_aleatoric.nii.gz", 2), ("phantom_001.json", 2)])
def test_a_killed_batch_resumes_without_redoing_finished_cases(ending, count, organ_data, organ_weights, tmp_path):
    options = {"dataset_dir": organ_data, "checkpoint": organ_weights, "num_samples": 2, "device": "cpu"}
    options |= {"dataset#data": "$@cases[:2]"}
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    kill_while_writing(ending, count, BUNDLE, "inference", output_dir=killed, **options)
    assert read_json(killed / "run.json")["status"] == "unfinished"
    finished = {path: path.stat().st_mtime_ns for path in killed.glob("phantom_000/*")}
    for folder in (killed, unbroken):
        run_bundle(BUNDLE, "inference", output_dir=folder, **options)
    assert read_json(killed / "run.json")["cases"]["kept"] == 1
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert content_of(killed) == content_of(unbroken)


@pytest.mark.parametrize("config", ["train", "inference"])
def test_a_folder_in_which_another_run_is_writing_is_refused(config, organ_data, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0)
    with files.claiming(tmp_path):
        message = refusal(run_bundle, BUNDLE, config, dataset_dir=organ_data, output_dir=tmp_path)
    assert "another run is writing there" in message
    assert not list(tmp_path.glob("*.json"))


def test_failed_training_says_so_and_frees_its_folder(organ_data, tmp_path):
    options = {"dataset_dir": organ_data, "output_dir": tmp_path, "learning_rate": 1e30, **TINY_HIPPOCAMPUS}
    message = refusal(run_bundle, BUNDLE, "train", **options)
    with files.claiming(tmp_path):
        record = read_json(tmp_path / "training_run.json")
    assert (record["status"], record["error"]) == ("failed", message)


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
    assert "run: cannot be written" in refusal(run_bundle, BUNDLE, "train", **options)
