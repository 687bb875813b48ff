import csv
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load, read_table, run_module, save

import monai_uq
from monai_uq import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.names import patient_in
from monai_uq.cases.patients import patient_of
from monai_uq.runs.marks import Mark
from monai_uq.runs.reader import Run
from monai_uq.viewer.session import Session

RELEASED = Path(__file__).parents[1] / "released"
# As Excel saves each name.
SAVED_AS = {"001": "1", "01": "1", "1.10": "1,1", "3-4": "04-Mar", "12345678901234567": "1.23457E+16", "true": "TRUE"}


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    """The N-th case has N voxels of 1 ml."""
    root, lines = tmp_path_factory.mktemp("runs"), ["case,image,patient,dose"]
    for number, name in enumerate(SAVED_AS, start=1):
        label = (np.arange(64) < number).reshape(4, 4, 4).astype(np.uint8)
        for folder in ("images", "saved"):
            save(root / folder / f"{name}.nii.gz", label, np.diag([10.0, 10, 10, 1]))
        lines.append(f"{name},images/{name}.nii.gz,00{number},1.50")
    (root / "list.csv").write_text("\n".join(lines))
    return monai_uq.predict(root / "saved", root / "list.csv", root / "out", labels=["007"]).output_dir


@pytest.fixture(autouse=True)
def without_page(monkeypatch):
    monkeypatch.setattr("monai_uq.studies.study.write_page", lambda *_: None)


def test_a_table_has_numbers_for_figures_and_text_for_names(predicted):
    run = Run(predicted)
    structures = run.table("structures").set_index("case")
    assert structures["volume_ml"].to_dict() == {name: number for number, name in enumerate(SAVED_AS, start=1)}
    assert structures.loc["001", ["label", "structure", "patient", "dose"]].tolist() == ["1", "007", "001", "1.50"]
    assert (run.table("cases")["calibrated"].dtype, run.table("cases")["volume_ml_1_low"].isna().all()) == (bool, True)
    assert repr(run) == f"<Run in {predicted}: 6 case(s), 6 to review; tables: cases, structures>"
    with pytest.raises(InputError, match=r"holds no scores.csv. Run monai-uq evaluate"):
        run.table("scores")


def test_a_run_of_the_first_release_opens_whole():
    run = Run(RELEASED / "out")
    assert run.table("structures")[["label", "volume_ml"]].to_numpy().tolist() == [["1", 0], ["2", 0.70875]]
    assert run.table("scores")["mean_dice"].tolist() == [0.25]
    assert [(maps.name, maps.truth) for maps in run.maps] == [("a", "/data/study/scans/a_label.nii.gz")]
    assert (run.record["status"], run.marks.of_cases) == ("finished", {})


def test_a_marked_run_of_the_second_release_opens_whole(tmp_path):
    out = shutil.copytree(RELEASED / "0.2.0" / "run", tmp_path / "out")
    run = Run(out)
    assert run.table("structures")["volume_ml"].tolist() == [0.189, 0.228, 0.417, 0.132, 0.225, 0.357]
    assert ([maps.name for maps in run.maps], run.inputs["case91"].labels[0].size) == (["case90", "case91"], 195)
    marks = {"case90": {"": Mark("accepted")}, "case91": {"tail": Mark("rejected", '=Zoë said "no", twice')}}
    assert run.marks.of_cases == marks
    # The same voxels in another file have the digest that the release stored.
    path = out / "case91" / "case91_seg.nii.gz"
    save(path, load(path).astype(np.int16), nib.load(path).affine)
    assert run.marks.of_cases == marks
    means = monai_uq.study(out, tmp_path / "study").groups.set_index("structure")["uncorrected_mean"]
    assert means.to_dict() == pytest.approx({"organ": 0.417, "head": (0.189 + 0.132) / 2, "tail": 0.228})


def test_a_run_is_read_without_torch_and_pandas(predicted, tmp_path):
    (tmp_path / "probe.py").write_text(
        "import sys\nfrom monai_uq.runs.reader import Run\nrun = Run(sys.argv[1])\n"
        "print(run, run.marks.of_cases, sorted({'torch', 'pandas'} & set(sys.modules)))"
    )
    assert run_module("probe", predicted, cwd=tmp_path).stdout.endswith("> {} []\n")


def test_marks_stay_when_a_spreadsheet_changes_the_names(predicted, tmp_path):
    out = shutil.copytree(predicted, tmp_path / "out")
    viewer = Session(out)
    for name in SAVED_AS:
        viewer.mark(name, viewer.layout(name)["version"], "007", "rejected", f"of {name}")
    rows = [row | {"case": SAVED_AS[row["case"]], "structure": "7"} for row in read_table(out / "review.csv")]
    rows = [row | {"format_version": "1,00"} for row in rows] + [rows[0] | {"case": "lost"}]
    with (out / "review.csv").open("w", encoding="utf-8-sig", newline="") as file:
        headings = [heading.replace("_", " ").title() for heading in rows[0]]
        csv.writer(file, delimiter=";").writerows([headings, [" "], *(row.values() for row in rows)])
    marks = Run(out).marks
    assert [(marks.on(name, "007").in_force, marks.on(name, "007").note) for name in SAVED_AS] == [
        ("rejected", f"of {name}") for name in SAVED_AS
    ]
    assert "1 row(s), such as that of 'lost 7'" in viewer.worklist({}, 1)["notice"]
    viewer.mark("001", "", "007", None, "again")
    assert [row["case"] for row in read_table(out / "review.csv")] == [*SAVED_AS, "lost"]


@pytest.mark.parametrize(
    "pattern",
    [
        *("mri_baseline_{:03}", "ADNI3_followup_{}", "site2_visit1_{:02}_T1", "trial7_pre_P{}", "3T_left_{}"),
        *("scan_session{:02}", "mri_frame{:02}", "T1_followup{:03}", "sub-siteA_{:03}", "ct_baseline_202401{:02}"),
    ],
)
def test_a_name_merges_no_different_people(pattern):
    assert len({patient_in(pattern.format(number)) for number in range(1, 13)}) == 12


@pytest.mark.parametrize(
    "names",
    [
        ("mri_baseline_001", "mri_followup_001"),
        ("mri_baseline_smith_T1", "mri_visit2_smith_FLAIR"),
        ("AB12_pre_2024-01-09", "AB12_post_20250114", "AB12"),
        ("P01_left_nodule1", "P01_visit2_anything", "P01"),
        ("sub-01_ses-1_run-02", "sub-01_T1w", "sub-01_frame01"),
    ],
)
def test_a_name_joins_one_patients_scans(names):
    assert len(set(map(patient_in, names))) == 1


def test_only_scans_like_the_decathlons_are_paired_by_their_numbers(tmp_path):
    for shape, count in (((35, 51, 35), 1), ((96, 96, 40), 2)):
        image = save(tmp_path / "scan.nii.gz", np.zeros(shape, np.uint8), np.eye(4))
        assert len({patient_of(Case(f"hippocampus_00{n}", image)) for n in (1, 2)}) == count


def test_twelve_people_are_twelve_patients_of_a_study(tmp_path):
    names = [f"mri_baseline_{number:03}" for number in range(12)]
    (tmp_path / "cases.csv").write_text("\n".join(["case,volume_ml_1", *(f"{name},2" for name in names)]))
    assert monai_uq.study(tmp_path, tmp_path / "study").groups["n"].tolist() == [12]
