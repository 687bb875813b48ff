"""No input, and no file that we did not write, is ever replaced."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from helpers import TINY_HIPPOCAMPUS, dropout_net, noise, read_table, refusal, run_bundle, same_row, save
from pipelines import AFFINE, block, drop_in

import monai_uq
from monai_uq.cli import main

BUNDLE = "hippocampus_uq"


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file() and ".records" not in path.parts
    }


@pytest.fixture
def study(tmp_path):
    for seed, name in enumerate("ab"):
        save(tmp_path / "scans" / f"{name}.nii.gz", noise(8, 8, 8, seed=seed))
        save(tmp_path / "labels" / f"{name}.nii.gz", (noise(8, 8, 8) > 100).astype("u1"))
    (tmp_path / "list.csv").write_text("image,label\nscans/a.nii.gz,labels/a.nii.gz\nscans/b.nii.gz,labels/b.nii.gz\n")
    return tmp_path


@pytest.fixture
def run(study, organ_weights):
    def run(*overlays, **overrides):
        options = {"dataset_dir": study / "list.csv", "output_dir": study / "out", "checkpoint": organ_weights}
        run_bundle(BUNDLE, "inference", *overlays, **options | {"num_samples": 8, "roi_size": 8} | overrides)

    return run


@pytest.mark.parametrize(
    "name",
    [
        *("b/b_seg.nii.gz", "b/b_epistemic.nii.gz", "b", "cases.csv", "scores.csv", "report.html", "run.json"),
        *("summary.json", "evaluation.json", "analysis/means.csv", "analysis/panel_b.png"),
    ],
)
def test_a_users_file_is_refused_before_any_work(run, study, name):
    theirs = study / "out" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text("case,age\n")
    assert str(theirs) in refusal(run, "evaluate")
    assert contents(study / "out") == {theirs: b"case,age\n"}


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_our_own_label_is_safe_once_it_is_an_input(run, study, link):
    run()
    label = study / "out" / "b" / "b_seg.nii.gz"
    if link:
        link(label, study / "accepted.nii.gz")
    (study / "list.csv").write_text(f"image,label\nscans/b.nii.gz,{'accepted.nii.gz' if link else label}\n")
    before = contents(study / "out")
    assert "b_seg.nii.gz: is an input of this run" in refusal(run, "evaluate", seed=1)
    assert contents(study / "out") == before


def test_a_rerun_replaces_our_outputs_but_not_a_table_that_was_worked_on(run, study):
    run()
    first = contents(study / "out")
    run(seed=1)
    second = contents(study / "out")
    assert first.keys() == second.keys()
    assert first[study / "out" / "a" / "a_epistemic.nii.gz"] != second[study / "out" / "a" / "a_epistemic.nii.gz"]
    shutil.rmtree(study / "out" / ".records")
    run(seed=1)
    assert contents(study / "out").keys() == first.keys()
    with (study / "out" / "cases.csv").open("a") as table:
        table.write("my note\n")
    assert "cases.csv: has been changed" in refusal(run)


def test_a_cases_old_results_stay_until_all_its_new_ones_are_written(run, study, monkeypatch):
    run()
    before, open_file = contents(study / "out" / "a"), Path.open
    files_of_b = contents(study / "out" / "b").keys()

    def fill_at_the_last_map(path, mode="r", *args, **kwargs):
        if path.name.endswith("a_epistemic.nii.gz") and "w" in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fill_at_the_last_map)
        assert "No space left" in refusal(run, seed=1)
    assert {path: path.read_bytes() for path in (study / "out" / "a").iterdir()} == before
    assert contents(study / "out" / "b").keys() == files_of_b
    run(seed=1)
    assert not list(study.rglob("*.earlier"))


def test_one_folder_can_be_input_and_output(run, study):
    save(study / "scans" / "p1" / "p1.nii.gz", noise(8, 8, 8, seed=5))
    for seed in range(2):
        run(dataset_dir=study / "scans", output_dir=study / "scans", seed=seed)
    assert [row["case"] for row in read_table(study / "scans" / "cases.csv")] == ["a", "b", "p1"]


def test_a_hash_in_a_path_stays(run, study):
    (study / "scans").rename(study / "scans#2")
    run(dataset_dir=study / "scans#2", output_dir=study / "out#1")
    assert len(read_table(study / "out#1" / "cases.csv")) == 2
    assert not list(study.glob("*::*"))


@pytest.mark.parametrize("name", ["scan/scan_seg.nii.gz", "cases.csv", "report.html"])
def test_the_drop_in_transform_refuses_too(tmp_path, name):
    scan, theirs = save(tmp_path / "scan.nii.gz", block(), AFFINE), tmp_path / "out" / name
    theirs.parent.mkdir(parents=True)
    shutil.copyfile(scan, theirs)
    assert str(theirs) in refusal(drop_in, scan, tmp_path / "out")
    assert str(theirs) in refusal(monai_uq.SaveUncertaintyd, None, tmp_path / "out", cases=[{"image": scan}])
    assert contents(tmp_path / "out") == {theirs: scan.read_bytes()}
    theirs.unlink()
    assert drop_in(scan, tmp_path / "out") == same_row(drop_in(scan, tmp_path / "out"))


def test_phantoms_weights_figures_and_analyses_refuse_too(tmp_path, organ_data):
    for name in ("data/dataset.json", "weights.pt", "figure.png", "analysis/bands.csv", "training/split.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    drop_in(save(tmp_path / "scan.nii.gz", block(), AFFINE), tmp_path / "run")
    before, spec = contents(tmp_path), monai_uq.ModelSpec("x", ["T1"], {0: "no"}, {})
    rows = {"scan": monai_uq.read_run(tmp_path / "run")[0]}
    assert "dataset.json: is not an output" in refusal(monai_uq.write_organ_phantoms, tmp_path / "data", 2)
    assert "weights.pt: is not an output" in refusal(
        monai_uq.save_weights, dropout_net(), spec, tmp_path / "weights.pt"
    )
    assert "figure.png: is not an output" in refusal(monai_uq.plot_uncertainty_panel, rows, tmp_path / "figure.png")
    assert "bands.csv" in refusal(
        main, ["analyse", str(tmp_path / "run"), "--output_dir", str(tmp_path / "analysis")], kind=SystemExit
    )
    options = {"dataset_dir": organ_data, "output_dir": tmp_path / "training", **TINY_HIPPOCAMPUS}
    assert "split.csv: is not an output" in refusal(run_bundle, BUNDLE, "train", **options)
    assert contents(tmp_path) == before
    for seed in range(2):
        monai_uq.write_organ_phantoms(tmp_path / "ours", 1, seed)
        monai_uq.save_weights(dropout_net(seed=seed), spec, tmp_path / "ours.pt")
