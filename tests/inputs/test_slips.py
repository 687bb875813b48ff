import logging

import numpy as np
import pytest
from helpers import noise, save

import monai_uq
from monai_uq.cases.slips import doubts_on_groups, lookalike_patients


@pytest.mark.parametrize("pair", [("knee_01L", "knee_01R"), ("P-7", "p007"), ("eye_L_3", "eye_R_3"), ("a1", "a1.")])
def test_patients_who_differ_only_in_a_side_or_a_spelling_are_doubted(pair):
    assert lookalike_patients([*pair, "knee_02L", "p70"]) == [list(pair)]


@pytest.mark.parametrize(
    "names", [("L", "R"), ("s1_12", "s11_2"), ("p1a", "p1b"), ("Иван 1", "Пётр 1"), ("甲1", "乙1")]
)
def test_other_patients_are_not_doubted(names):
    assert not lookalike_patients(names)


@pytest.mark.parametrize(
    ("sizes", "doubted"),
    [
        ({"drug": 12, "drug.": 1, "placebo": 12}, ["drug."]),
        ({"drug": 12, "placebo": 12, "palcebo": 2}, ["palcebo"]),
        ({"low dose": 6, "low-dose": 6}, ["low dose"]),
        ({"drug": 12, "x": 1}, ["x"]),
        ({"treated": 12, "untreated": 9}, []),
        ({"HER2+": 3, "HER2-": 30, "dose 1.5": 4, "dose 15": 20}, []),
        ({"a": 1, "b": 1}, []),
    ],
)
def test_groups_that_look_like_slips_are_doubted(sizes, doubted):
    assert [doubt.split('"')[1] for doubt in doubts_on_groups(sizes)] == doubted


def test_the_log_tells_how_patients_and_groups_were_formed(tmp_path, caplog):
    names = ["knee_01L", "knee_01R", "knee_02_visit1", "knee_02_visit2", "knee_03", "knee_04"]
    lines = ["image,label,arm"]
    for seed, (name, arm) in enumerate(zip(names, ["drug"] * 5 + ["drug."], strict=True)):
        save(tmp_path / "images" / f"{name}.nii.gz", noise(8, 8, 8, seed=seed))
        for folder in ("labels", "saved"):
            save(tmp_path / folder / f"{name}.nii.gz", np.pad(np.ones((4, 4, 4), np.uint8), 2))
        lines.append(f"images/{name}.nii.gz,labels/{name}.nii.gz,{arm}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    caplog.set_level(logging.INFO, "monai_uq")
    doubt = "knee_01L and knee_01R count as different patients"

    monai_uq.evaluate(tmp_path / "saved", tmp_path / "list.csv", tmp_path / "run")
    assert "6 case(s) are of 5 patient(s). knee_02_visit1 and knee_02_visit2 are one patient, by their" in caplog.text
    assert doubt in caplog.text
    caplog.clear()
    found = monai_uq.study(tmp_path / "run", tmp_path / "study")
    assert 'grouped by arm: 4 in "drug", 1 in "drug."' in caplog.text
    assert doubt in caplog.text
    assert any('"drug." may be a misspelling of "drug"' in note for note in found.notes)

    dry_run = monai_uq.calibrate(tmp_path / "saved", tmp_path / "list.csv", tmp_path / "fit", dry_run=True)
    assert "need at least 16 labelled patients whom training never saw, but there are 5" in dry_run.problems[""]
