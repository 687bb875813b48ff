"""The results of one scan are never replaced by those of another that has its name."""

import json
import shutil

import numpy as np
import pytest
from helpers import load, refusal, save
from pipelines import AFFINE, Threshold, block, drop_in

import monai_uq

SHAPE = (16, 30, 12)


def scan(path, slices=6):
    """A block of 80 voxels a slice."""
    volume = block(SHAPE)
    volume[..., 5 + slices :] = 0.1
    return save(path, volume, AFFINE)


def predict(images, out, **options):
    return monai_uq.predict(Threshold(), images, out, num_samples=2, **options)


def slices_in(out):
    return np.count_nonzero(load(out / "t1" / "t1_seg.nii.gz")) / 80


def test_another_scan_is_refused_before_anything_is_written(tmp_path):
    out = tmp_path / "out"
    predict(scan(tmp_path / "a" / "t1.nii"), out)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and path.name[0] != "."}
    scan(tmp_path / "b" / "flair.nii", 2)
    scan(tmp_path / "b" / "t1.nii", 3)
    shutil.rmtree(tmp_path / "a")
    for options in ({}, {"resume": False}, {"shard": "1/2"}):
        assert "another scan that is also called 't1'" in refusal(predict, tmp_path / "b", out, **options)
    assert {path: path.read_bytes() for path in before} == before
    assert not (out / "flair").exists()
    shutil.rmtree(out / "t1")
    predict(tmp_path / "b", out)
    assert slices_in(out) == 3


def test_a_scan_may_be_corrected_moved_and_converted(tmp_path):
    project = tmp_path / "project"
    predict(scan(project / "a" / "t1.nii"), project / "out")
    predict((project / "a").rename(project / "b"), project / "out")
    project = project.rename(tmp_path / "moved")
    (project / "b" / "t1.nii").unlink()
    predict(scan(project / "b" / "t1.nii.gz", 4), project / "out")
    assert slices_in(project / "out") == 4


def test_a_failed_run_does_not_free_the_name(tmp_path):
    predict(path := scan(tmp_path / "a" / "t1.nii"), tmp_path / "out")
    path.write_bytes(b"truncated")
    assert "1 of 1 case(s) failed" in refusal(predict, path, tmp_path / "out")
    assert "another scan" in refusal(predict, scan(tmp_path / "b" / "t1.nii", 3), tmp_path / "out")


def test_another_patient_in_the_same_place_is_another_scan(tmp_path):
    def run(patient, slices):
        scan(tmp_path / "t1.nii", slices)
        (tmp_path / "list.csv").write_text(f"image,patient\nt1.nii,{patient}\n")
        predict(tmp_path / "list.csv", tmp_path / "out")

    run("first", 6)
    assert "another scan" in refusal(run, "second", 3)


def test_a_receipt_that_does_not_name_its_scan_is_compared_by_the_voxels(tmp_path):
    predict(scan(tmp_path / "a" / "t1.nii"), tmp_path / "out")
    receipt = tmp_path / "out" / ".records" / "t1.json"
    content = json.loads(receipt.read_bytes())
    del content["scan"]
    receipt.write_text(json.dumps(content))
    assert "another scan" in refusal(predict, scan(tmp_path / "b" / "t1.nii", 3), tmp_path / "out")
    assert predict(scan(tmp_path / "c" / "t1.nii.gz"), tmp_path / "out").rows[0]["volume_ml_1"] == pytest.approx(0.768)


def test_a_loop_of_ones_own_is_guarded_too(tmp_path):
    drop_in(scan(tmp_path / "a" / "t1.nii"), tmp_path / "out")
    assert "another scan" in refusal(drop_in, scan(tmp_path / "b" / "t1.nii", 3), tmp_path / "out")
    assert slices_in(tmp_path / "out") == 6
