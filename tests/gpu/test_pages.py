"""The commands of the README and the tutorial, read from those pages. They run in this process, on less data."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from foreign_bundles import write_bundle
from gpu_runs import HALF_ON_THE_GPU, assert_ran_on_the_gpu, assert_tempered, assert_variances_add_up
from helpers import TINY_HIPPOCAMPUS, dropout_net, load, noise, read_table, save, section_of
from manual import CHECKOUT, blocks
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from monai.transforms import AsDiscreted, Compose, Invertd, LoadImaged, SaveImaged, Spacingd
from studies import write_study

import monai_uq
from monai_uq.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:The values all lie")]

README, TUTORIAL = CHECKOUT / "README.md", CHECKOUT / "docs" / "tutorial.md"
# What is added to each command. The last of two equal options counts.
SHORTER = {
    "predict": ["--num_samples", "2"],
    "evaluate": ["--num_samples", "2"],
    "calibrate": ["--num_samples", "2", "--num_copies", "0"],
    "demo": ["--max_epochs", "1"],
}
# A real GPU trains as the page says. A pretended one takes just the steps after which the organ is found.
FEW_STEPS = {"features": [8, 16], "steps_per_epoch": 30, "max_epochs": 1, "patch_size": [16, 24, 16]}
TUTORIAL_TRAINING = {} if torch.cuda.is_available() else FEW_STEPS


def commands_of(page):
    """The words of each of our commands and each call of MONAI's runner, but for the viewer, which never ends."""
    for line in re.split(r"\n|&&", "".join(blocks(page, "sh|bash")).replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        if words[1:3] == ["-m", "monai.bundle"] or (words[:1] == ["monai-uq"] and words[1] != "review"):
            yield words


@pytest.fixture
def run_command(layers_seen, tmp_path, monkeypatch):
    """Runs a command in an empty folder that shows the checkout's bundles, and checks where its network ran."""
    monkeypatch.chdir(tmp_path)
    Path("bundles").symlink_to(CHECKOUT / "bundles")
    run_process = subprocess.run

    def run_bundle(words, training):
        options = training if "train.json" in " ".join(words) else {"num_samples": 2}
        added = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        monkeypatch.setattr(sys, "argv", [*words[2:], *added])
        runpy.run_module("monai.bundle", run_name="__main__")

    def run(words, **training):
        def run_here(command, **options):
            if command[1:3] != ["-m", "monai.bundle"]:
                return run_process(command, **options)
            run_bundle(command, training)
            return subprocess.CompletedProcess(command, 0)

        layers_seen.clear()
        # The demo starts MONAI's runner in processes of its own.
        monkeypatch.setattr(subprocess, "run", run_here)
        if words[0] == "monai-uq":
            main([*words[1:], *SHORTER.get(words[1], [])])
        else:
            run_bundle(words, training)
        if words[0] != "monai-uq" or words[1] in SHORTER:
            assert any(device == "cuda" for device, _ in layers_seen), words

    return run


def test_the_readmes_commands(run_command, tmp_path, monkeypatch):
    write_bundle(tmp_path / "my_bundle", "no_activation")
    write_study(tmp_path / "labelled", range(19))
    shutil.copytree(write_study(tmp_path / "test", [19, 20]) / "images", tmp_path / "scans")
    monkeypatch.setattr("monai_uq.demo.write_organ_phantoms", lambda folder: monai_uq.write_organ_phantoms(folder, 6))
    for words in commands_of(README):
        run_command(words, **TINY_HIPPOCAMPUS, max_epochs=1)
    for training in ("demo/training", "runs/first"):
        assert_ran_on_the_gpu(tmp_path / training, "training_run.json")
    for run in ("demo/maps", "runs/fit", "runs/maps", "runs/test"):
        assert_ran_on_the_gpu(tmp_path / run)
    runs = tmp_path / "runs"
    assert_tempered(runs / "test")
    assert_variances_add_up(runs / "maps", "case19")
    assert any(row["calibrated"] == "True" and row["decision"] for row in read_table(runs / "maps" / "cases.csv"))


def keep_two_test_cases(folder):
    left_out = section_of(folder / "training" / "model.pt", "test")[2:]
    path = folder / "data" / "labelled" / "dataset.json"
    description = json.loads(path.read_bytes())
    kept = [entry for entry in description["training"] if not any(name in entry["image"] for name in left_out)]
    path.write_text(json.dumps(description | {"training": kept}))


def test_the_tutorials_commands(run_command, layers_seen, tmp_path):
    for words in commands_of(TUTORIAL):
        run_command(words, **TUTORIAL_TRAINING)
        if words[1] == "phantoms":
            trial = tmp_path / "data" / "trial.csv"
            trial.write_text("".join(trial.read_text().splitlines(keepends=True)[:9]))
        if words[1] == "calibrate":
            keep_two_test_cases(tmp_path)
        if words[1] in ("-m", *SHORTER):
            assert HALF_ON_THE_GPU in layers_seen
    assert_ran_on_the_gpu(tmp_path / "training", "training_run.json")
    for name in ("fit", "test", "trial"):
        assert_ran_on_the_gpu(tmp_path / name)
    assert_tempered(tmp_path / "test")
    rows = read_table(tmp_path / "trial" / "cases.csv")
    assert_variances_add_up(tmp_path / "trial", rows[0]["case"])
    assert any(row["calibrated"] == "True" and row["decision"] for row in rows)
    assert len({row["patient"] for row in read_table(tmp_path / "study" / "changes.csv")}) == 4


def test_the_readmes_drop_in(layers_seen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preprocessing = Compose([LoadImaged("image", ensure_channel_first=True), Spacingd("image", 1.5)])
    steps = [Invertd("pred", preprocessing, "image", nearest_interp=False), AsDiscreted("pred", argmax=True)]
    yours = {
        "device": "cuda",
        "loader": DataLoader(Dataset([{"image": save(tmp_path / "scan.nii", noise(12, 11, 10) / 100)}], preprocessing)),
        "network": dropout_net().cuda(),
        "inferer": SlidingWindowInferer(6),
        "preprocessing": preprocessing,
        "postprocessing": Compose([*steps, SaveImaged("pred", output_dir="labels")]),
    }
    exec(blocks(README, "py")[0], {"monai_uq": monai_uq, "SupervisedEvaluator": SupervisedEvaluator} | yours)
    assert {device for device, _ in layers_seen} == {"cuda"}
    assert_variances_add_up(tmp_path / "maps", "scan")
    assert (load("maps/scan/scan_prob.nii.gz").argmax(axis=3) == load("labels/scan/scan_trans.nii.gz")).mean() > 0.95
