"""What version 0.2.0 has stored opens whole, and gives the numbers of its tables."""

import csv
import io
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import load, refusal
from viewer_runs import serving

import monai_uq
from monai_uq.cli import main

STORED = Path(__file__).parent / "released" / "0.2.0"
MAKE = runpy.run_path(str(STORED / "make.py"))
VOXELS = ["--labels", "head", "tail", "--unions", "organ=head+tail", "--diameter", "true"]
EVALUATE = ["evaluate", "data/probabilities", "data/list.csv", "--calibration", "voxels", "--margins", "true"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "study"))


def assert_same_tables(folder, stored, names=("cases.csv", "structures.csv")):
    """Every stored number is there. The expected Dice may be higher, since strangeness no longer lowers it.

    Each structure now has a decision, and no case is accepted beyond the Dice that is expected of its worst one.
    """
    for name in names:
        before = pd.read_csv(STORED / stored / name).drop(columns=["reason", "expected_dice_error"], errors="ignore")
        after = pd.read_csv(Path(folder, name))[before.columns]
        if "expected_dice" in before:
            assert not (after["expected_dice"] < before["expected_dice"] - 1e-3).any()
            after = after.assign(expected_dice=after["expected_dice"].clip(upper=before["expected_dice"]))
        if "accepted_up_to" in before and name == "cases.csv":
            structures = pd.read_csv(Path(folder, "structures.csv"))
            worst = structures.groupby("case", sort=False)["expected_dice"].min().to_numpy()
            before["accepted_up_to"] = before["accepted_up_to"].clip(upper=worst)
        if "decision" in before:
            after["decision"] = after["decision"].where(before["decision"].notna())
        pd.testing.assert_frame_equal(after, before, check_dtype=False, rtol=1e-3, atol=1e-6, obj=name)


@pytest.mark.parametrize(
    ("stored", "model"),
    [
        ("weights", "hippocampus_uq --checkpoint weights/model.pt"),
        ("masks", "data/masks --calibration masks"),
        ("surface", "hippocampus_surface_ppca --checkpoint surface/model.pt --num_samples 2 --calibration surface"),
    ],
    ids=lambda text: text.split()[0],
)
def test_its_calibrations_give_its_tables(stored, model):
    name, *options = model.split()
    main(["predict", name, "data/list.csv", *options, "--device", "cpu", "--output_dir", "out"])
    assert_same_tables("out", stored)


def test_the_calibration_of_a_network_in_python_still_knows_it():
    model = MAKE["own_pipeline"]()
    # That release's epistemic map was always equation 4.
    model.inferer.smooth_epistemic = False
    monai_uq.predict(model, "data/list.csv", "out", "pipeline")
    assert_same_tables("out", "pipeline")
    other = MAKE["own_pipeline"]()
    other.network[1].bias.data += 1
    assert "another model" in refusal(monai_uq.predict, other, "data/list.csv", "out", "pipeline")


def exported_marks():
    with serving(Path("run")) as viewer:
        tables = [viewer.fetch("worklist.csv", **query)[1].decode("utf-8-sig") for query in ({}, {"by": "structure"})]
    cases, structures = (list(csv.DictReader(io.StringIO(table))) for table in tables)
    return [(row["case"], row["review_mark"], row["review_stale"]) for row in cases + structures if row["review_mark"]]


def test_its_run_is_read_and_repeated_with_its_marks():
    first, second = monai_uq.read_run("run")
    assert (first.name, second.name) == ("case90", "case91")
    assert Path(first.truth).samefile("data/labels/case90.nii.gz")
    marks = exported_marks()
    assert {("case90", "accepted", "False"), ("case91", "rejected", "False")} <= set(marks)
    with serving(Path("run")) as viewer:
        assert viewer.mark("case91", note="seen")["tail"]["note"] == '=Zoë said "no", twice'

    main([*EVALUATE, *VOXELS, "--min_dice", "0.8", "--output_dir", "run"])
    assert_same_tables("run", "run", ("cases.csv", "structures.csv", "scores.csv"))
    for margin in STORED.glob("run/*/*er_*.nii.gz"):
        assert (load(margin.relative_to(STORED)) == load(margin)).all()
    assert exported_marks() == marks
    assert not list(Path("run").rglob("*.edited_*"))

    main(["compare", str(STORED / "run"), "run", "--names", "stored", "again", "--output_dir", "compared"])
    assert pd.read_csv("compared/outlines.csv")["dice"].tolist() == [1, 1]


def test_its_run_refuses_another_scan_of_the_same_name():
    shutil.copy("data/images/case91.nii.gz", "case90.nii.gz")
    assert "another scan" in refusal(monai_uq.predict, "data/masks", "case90.nii.gz", "run")
