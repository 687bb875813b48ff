"""What is made for passing on names nobody."""

import shutil

import numpy as np
import pytest
from helpers import TINY_HIPPOCAMPUS, load, noise, read_table, refusal, run_bundle, save, section_of
from scan_files import turned, write_dicom, write_nrrd

import monai_uq

BUNDLE = "hippocampus_uq"


def test_weights_hold_no_name_and_know_their_scans_under_any(organ_weights, organ_data, tmp_path):
    for path in (organ_weights, organ_weights.with_name("last.pt")):
        assert b"phantom" not in path.read_bytes()
        assert str(organ_data.parent).encode() not in path.read_bytes()
    trained = section_of(organ_weights, "training")[0]
    scan = np.pad(load(organ_data / "imagesTr" / f"{trained}.nii.gz"), 2)
    renamed = {"case": "other", "image": str(write_nrrd(tmp_path / "other.nrrd", *turned(scan, np.eye(4))))}
    namesake = {"case": trained, "image": str(save(tmp_path / f"{trained}.nii.gz", noise(8, 8, 8)))}
    split = monai_uq.read_spec(organ_weights).split
    assert monai_uq.select_cases([renamed, namesake], split, "calibration") == [namesake]
    assert monai_uq.select_cases([renamed, namesake], split, "training") == [renamed]


def test_cases_that_chose_the_checkpoint_cannot_calibrate(organ_weights, organ_data, tmp_path):
    options = {"dataset_dir": organ_data, "checkpoint": organ_weights, "output_dir": tmp_path, "level": 0.5}
    assert "is a validation case" in refusal(
        run_bundle, BUNDLE, "inference", "calibrate", section="validation", **options
    )


@pytest.mark.parametrize("bundle", monai_uq.list_bundles())
def test_the_shipped_weights_hold_hashes(bundle):
    split = monai_uq.read_spec(monai_uq.bundle_path(bundle) / "models" / "model.pt").split
    assert {member.partition(":")[0] for members in split.values() for member in members} == {"scan"}


def test_the_page_names_nobody_and_the_table_leads_back(organ_weights, tmp_path):
    write_dicom(tmp_path / "in" / "Smith_John", noise(8, 8, 8).round(), np.eye(4), PatientName="Smith^John")
    (tmp_path / "in" / "Jones Mary.nii").write_text("damaged")
    options = {"dataset_dir": tmp_path / "in", "output_dir": tmp_path / "out", "checkpoint": organ_weights}

    def page_and_rows(**more):
        refusal(run_bundle, BUNDLE, "inference", num_samples=2, roi_size=8, **options, **more)
        rows = {row["case"]: row for row in read_table(tmp_path / "out" / "cases.csv")}
        return (tmp_path / "out" / "report.html").read_text(encoding="utf-8"), rows

    page, rows = page_and_rows()
    assert not any(text in page for text in ("Smith", "Jones", tmp_path.name))
    assert f">{rows['Smith_John']['report_id']}<" in page
    assert "1 case(s) failed" in page
    assert "Jones Mary.nii" in rows["Jones Mary"]["error"]
    assert str(tmp_path) not in (tmp_path / "out" / "run.json").read_text(encoding="utf-8")
    save(tmp_path / "in" / "Adams.nii", noise(8, 8, 8, seed=1))
    page, later = page_and_rows(report_names="true")
    assert later["Smith_John"]["report_id"] == rows["Smith_John"]["report_id"]
    assert "Smith_John" in page
    assert "Jones Mary.nii" in page


def test_the_records_hold_no_absolute_path_and_move_with_their_data(organ_data, tmp_path):
    study = tmp_path / "study"
    data = shutil.copytree(organ_data, study / "data")
    run_bundle(BUNDLE, "train", dataset_dir=data, output_dir=study / "run", max_epochs=1, **TINY_HIPPOCAMPUS)
    options = {"checkpoint": study / "run" / "model.pt", "output_dir": study / "run" / "test", "num_samples": 2}
    run_bundle(BUNDLE, "inference", "evaluate", dataset_dir=data, **options)
    for name in ("training_run.json", "test/run.json", "test/evaluation.json", "test/summary.json"):
        assert '"/' not in (study / "run" / name).read_text(encoding="utf-8")
    (case,) = monai_uq.read_run(study.rename(tmp_path / "moved") / "run" / "test")
    assert case.read_labels()[1].max() == 2
