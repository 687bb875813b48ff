"""What version 0.1.0 has stored still opens."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import TINY_HIPPOCAMPUS, read_table, refusal, run_bundle
from monai.bundle import run

import monai_uq

BUNDLE = "hippocampus_uq"


@pytest.fixture
def released(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "released", tmp_path / "released"))


def test_its_outputs_are_replaced_and_its_calibration_gives_the_same_intervals(released):
    (before,) = read_table(released / "out" / "cases.csv")
    assert monai_uq.read_run(released / "out")[0].truth == "/data/study/scans/a_label.nii.gz"
    options = {"dataset_dir": released / "list.csv", "checkpoint": released / "calibrated" / "model.pt"}
    run_bundle(BUNDLE, "inference", "evaluate", output_dir=released / "out", num_samples=2, device="cpu", **options)
    (after,) = read_table(released / "out" / "cases.csv")
    # These weights miss a structure, so what was called calibrated is void, unless that structure may be absent.
    assert (after["calibrated"], after["volume_ml_2_high"], after["decision"]) == ("False", "", "review")
    options = {"checkpoint": options["checkpoint"], "num_samples": 2, "always_present": []}
    (lenient,) = monai_uq.predict(BUNDLE, released / "list.csv", released / "lenient", **options).rows
    assert "Calibrate again" in lenient["reason"]
    # No interval now reaches beyond the volume of the whole scan.
    scan = nib.load(released / "scans" / "a.nii.gz")
    whole_ml = np.prod([*scan.shape, *scan.header.get_zooms()]) / 1000
    for column in ("volume_ml_1", "volume_ml_2", "volume_ml_2_low", "volume_ml_2_high"):
        assert lenient[column] == pytest.approx(min(float(before[column]), whole_ml), rel=1e-3)
    assert not list(released.rglob("*.edited_*"))


def test_its_calibration_holds_for_the_settings_of_its_record_or_else_for_the_defaults(released):
    def is_calibrated(num_samples):
        options = {"checkpoint": released / "calibrated" / "model.pt", "num_samples": num_samples, "always_present": []}
        return monai_uq.predict(BUNDLE, released / "list.csv", released / "new", **options).rows[0]["calibrated"]

    assert (is_calibrated(2), is_calibrated(20)) == (True, False)
    (released / "calibrated" / "run.json").unlink()
    assert (is_calibrated(2), is_calibrated(20)) == (False, True)


def test_its_weights_keep_their_training_cases_out_of_calibration_and_lose_their_names(released, organ_data):
    options = {
        "dataset_dir": organ_data,
        "checkpoint": released / "training" / "model.pt",
        "level": 0.5,
        "confidence": 0.5,
    }
    options |= {"output_dir": released / "again", "num_samples": 2}
    assert "is a training case" in refusal(run_bundle, BUNDLE, "inference", "calibrate", section="training", **options)
    # These barely trained weights find only one of their two structures.
    lenient = "$(spec := monai_uq.read_spec(@checkpoint)).settings.update(always_present=[]) or spec"
    run_bundle(BUNDLE, "inference", "calibrate", section="test", spec=lenient, **options)
    assert b"phantom_" not in (released / "again" / "model.pt").read_bytes()
    cases, split = monai_uq.read_decathlon(organ_data).cases, monai_uq.read_spec(released / "again" / "model.pt").split
    assert monai_uq.select_cases(cases, split, "training") == cases[:4]
    assert monai_uq.select_cases(cases, split, "calibration") == cases[5:]


def test_its_training_resumes_with_its_own_split(released, organ_data):
    options = {"dataset_dir": organ_data, "output_dir": released / "training", "resume": True, "max_epochs": 2}
    run_bundle(BUNDLE, "train", **TINY_HIPPOCAMPUS, **options)
    sections = [row["section"] for row in sorted(read_table(released / "training" / "split.csv"), key=str)]
    assert sections == ["training"] * 4 + ["validation", "test"]


def test_a_copy_of_its_bundle_is_refused_with_a_fix_that_works(released):
    root, scans, out = released / "bundles" / BUNDLE, released / "list.csv", released / "new"
    weights = shutil.copytree(released / "training", root / "models") / "model.pt"
    by_config = refusal(run, config_file=str(root / "configs" / "inference.json"), dataset_dir=str(scans))
    assert by_config == refusal(monai_uq.predict, root, scans, out)
    assert "monai-uq copy-bundle" in by_config
    assert by_config.endswith(f"--checkpoint {weights}.")
    anew = monai_uq.copy_bundle(BUNDLE, released / "anew")
    (row,) = monai_uq.predict(anew, scans, out, checkpoint=weights, num_samples=2).rows
    (before,) = read_table(released / "out" / "cases.csv")
    assert row["volume_ml_2"] == pytest.approx(float(before["volume_ml_2"]), rel=1e-3)
