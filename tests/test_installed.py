"""The package as users get it: built from the repository, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import read_table

import monai_uq

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[1]


def call(*command, **options):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def installed_command(source, folder):
    """Install the package alone into ``folder``, and return a function that runs its command there."""
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", source)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}
    return lambda *arguments: call(sys.executable, folder / "site" / "bin" / "monai-uq", *arguments, **options)


def test_the_demo_runs_from_a_wheel(tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    output = installed_command(next(tmp_path.glob("*.whl")), tmp_path)("demo")
    assert str(tmp_path / "site" / "monai_uq" / "bundles") in output
    assert (tmp_path / "demo" / "demo.png").stat().st_size > 20_000
    for row in read_table(tmp_path / "demo" / "maps" / "scores.csv"):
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
