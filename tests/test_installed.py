"""The package as users get it: built from the repository, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import load, read_table
from manual import CHECKOUT, blocks
from viewer_runs import serving

import monai_uq

pytestmark = pytest.mark.slow


def call(*command, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def installed_command(source, folder):
    """Install the package alone into ``folder``, and return a function that runs its command there."""
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", source)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}
    return lambda *arguments: call(sys.executable, folder / "site" / "bin" / "monai-uq", *arguments, **options)


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """The folder in which the wheel is installed, and its command."""
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return folder, installed_command(next(folder.glob("*.whl")), folder)


@pytest.fixture(scope="module")
def tutorial(from_wheel, tmp_path_factory):
    """The folder in which the tutorial's commands have run, as they stand."""
    folder, site = tmp_path_factory.mktemp("tutorial"), from_wheel[0] / "site"
    script = "".join(blocks(CHECKOUT / "docs" / "tutorial.md", "bash"))
    path = os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    call("bash", "-eu", "-c", script, cwd=folder, env=os.environ | {"PYTHONPATH": str(site), "PATH": path})
    return folder


def test_the_tutorial_finds_what_it_promises(tutorial):
    assert json.loads((tutorial / "test" / "summary.json").read_bytes())["mean_dice"] == pytest.approx(0.9, abs=0.04)
    moved = {"P17_visit2", "P26_visit2", "P35_visit2"}
    assert {row["case"] for row in read_table(tutorial / "trial" / "cases.csv") if not row["volume_ml_1_low"]} >= moved
    (difference,) = read_table(tutorial / "study" / "change_differences.csv")
    assert (difference["group"], difference["method"]) == ("treated", "corrected")
    # 8% of an organ of 3.3 ml.
    assert 0 < float(difference["low"]) < 0.26 < float(difference["high"])


def test_the_tutorials_review_reaches_its_study(tutorial, tmp_path):
    trial = shutil.copytree(tutorial / "trial", tmp_path / "trial")
    to_review = [row["case"] for row in read_table(trial / "cases.csv") if row["decision"] == "review"]
    outline = load(trial / "P26_visit2" / "P26_visit2_seg.nii.gz")
    with serving(trial) as client:
        assert set(client.listed()[:3]) == {"P17_visit2", "P26_visit2", "P35_visit2"}
        client.edit("P26_visit2", "outside", np.argwhere(outline)[0].tolist())
        for case in to_review:
            client.mark(case, mark="rejected" if case in ("P17_visit2", "P35_visit2") else "accepted")
    found = monai_uq.study(trial, tmp_path / "study", structures=["whole"])
    corrected = np.count_nonzero(load(trial / "P26_visit2" / "P26_visit2_corrected.nii.gz"))
    assert corrected < np.count_nonzero(outline)
    assert found.changes.set_index("patient")["after"]["P26"] == pytest.approx(corrected / 1000)
    (difference,) = found.change_differences.itertuples()
    assert (difference.n, difference.n_left_out) == (38, 2)
    assert 0 < difference.low < 0.26 < difference.high


def test_the_reference_has_every_column_of_the_tutorials_tables(tutorial):
    known = set(re.findall(r"`(\w+)`", (CHECKOUT / "docs" / "outputs.md").read_text(encoding="utf-8")))
    known |= {"visit", "date", *(name.removesuffix("_K") for name in known)}
    for table in set(tutorial.glob("*/*.csv")) - {tutorial / "data" / "trial.csv"}:
        for column in read_table(table)[0]:
            general = re.sub(r"_\d[+\d]*(?=_|$)", "_K", column).removeprefix("untempered_")
            assert re.sub("_low$|_high$", "", general) in known, table


def test_the_demo_runs_from_a_wheel(from_wheel):
    folder, command = from_wheel
    assert str(folder / "site" / "monai_uq" / "bundles") in command("demo")
    assert (folder / "demo" / "demo.png").stat().st_size > 20_000
    scores = read_table(folder / "demo" / "maps" / "scores.csv")
    assert len(scores) == 4
    for row in scores:
        assert float(row["mean_dice"]) > 0.7
        assert float(row["error_auroc"]) > 0.7


def test_bundles_come_with_their_weights_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    for name in ("monai_uq", "bundles"):
        shutil.copytree(CHECKOUT / name, repository / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        call(*git, *step)
    installed_command(f"git+{repository.as_uri()}", tmp_path)("copy-bundle", "hippocampus_uq")
    weights = Path("hippocampus_uq", "models", "model.pt")
    assert monai_uq.read_spec(tmp_path / weights) == monai_uq.read_spec(CHECKOUT / "bundles" / weights)
