"""What version 0.1.0 has stored still opens, and its configs still run."""

import shutil
from pathlib import Path

import pytest
from helpers import TINY_HIPPOCAMPUS, config_files, read_table, refusal, run_bundle
from monai.bundle import run

import monai_uq

BUNDLE = "hippocampus_uq"

RELEASED_BUNDLES = sorted(path.name for path in (Path(__file__).parent / "released" / "bundles").iterdir())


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
    for column in ("volume_ml_1", "volume_ml_2", "volume_ml_2_low", "volume_ml_2_high"):
        assert lenient[column] == pytest.approx(float(before[column]), rel=1e-3)
    assert not list(released.rglob("*.edited_*"))


def test_its_calibration_holds_for_the_settings_of_its_record_or_else_for_the_defaults(released):
    def is_calibrated(num_samples):
        options = {"checkpoint": released / "calibrated" / "model.pt", "num_samples": num_samples, "always_present": []}
        return monai_uq.predict(BUNDLE, released / "list.csv", released / "new", **options).rows[0]["calibrated"]

    assert (is_calibrated(2), is_calibrated(20)) == (True, False)
    (released / "calibrated" / "run.json").unlink()
    assert (is_calibrated(2), is_calibrated(20)) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("bundle", [BUNDLE, "hippocampus_surface_ppca"])
def test_its_bundles_evaluate_calibrate_and_open_as_models(bundle, released, real_data, tmp_path):
    root, data = released / "bundles" / bundle, real_data / "Task04_Hippocampus"
    shutil.copytree(monai_uq.bundle_path(bundle) / "models", root / "models")
    options = {"dataset_dir": str(data), "num_samples": 2, "dataset#data": "$@cases[:2]"}
    for name, more in {"evaluate": {}, "calibrate": {"level": 0.3}}.items():
        files = [str(root / "configs" / f"{config}.json") for config in ("inference", name)]
        run(config_file=files, output_dir=str(tmp_path / name), **options, **more)
    image = data / "imagesTr" / "hippocampus_299.nii.gz"
    (row,) = monai_uq.predict(root, image, tmp_path / "out", tmp_path / "calibrate", num_samples=2).rows
    assert row["calibrated"]
    assert row["volume_ml_1"] == pytest.approx(
        float(read_table(tmp_path / "evaluate" / "cases.csv")[0]["volume_ml_1"]), rel=1e-5
    )


def test_its_weights_keep_their_training_cases_out_of_calibration_and_lose_their_names(released, organ_data):
    options = {
        "dataset_dir": organ_data,
        "checkpoint": released / "training" / "model.pt",
        "level": 0.5,
        "confidence": 0.5,
    }
    options |= {"output_dir": released / "again", "num_samples": 2}
    assert "is a training case" in refusal(run_bundle, BUNDLE, "inference", "calibrate", section="training", **options)
    run_bundle(BUNDLE, "inference", "calibrate", section="test", **options)
    assert b"phantom_" not in (released / "again" / "model.pt").read_bytes()
    cases, split = monai_uq.read_decathlon(organ_data).cases, monai_uq.read_spec(released / "again" / "model.pt").split
    assert monai_uq.select_cases(cases, split, "training") == cases[:4]
    assert monai_uq.select_cases(cases, split, "calibration") == cases[5:]


def test_its_training_resumes_with_its_own_split(released, organ_data):
    options = {"dataset_dir": organ_data, "output_dir": released / "training", "resume": True, "max_epochs": 2}
    run_bundle(BUNDLE, "train", **TINY_HIPPOCAMPUS, **options)
    sections = [row["section"] for row in sorted(read_table(released / "training" / "split.csv"), key=str)]
    assert sections == ["training"] * 4 + ["validation", "test"]


@pytest.mark.parametrize("bundle", RELEASED_BUNDLES)
def test_its_configs_give_the_rows_of_ours(bundle, released, request, tmp_path):
    data = {"cardiac_contour_ppca": "heart_data", "stroke_lesion_uq": "lesion_data"}.get(bundle, "organ_data")
    weights = monai_uq.bundle_path(bundle) / "models" / "model.pt"
    weights = weights if weights.exists() else request.getfixturevalue("lesion_weights")
    options = {"dataset_dir": str(request.getfixturevalue(data)), "checkpoint": str(weights), "num_samples": 2}
    options |= {"dataset#data": "$@cases[:1]"} | ({"figures": False} if "ppca" in bundle else {})
    theirs = str(released / "bundles" / bundle / "configs" / "inference.json")
    for name, config in {"theirs": theirs, "ours": config_files(bundle, "inference")}.items():
        run(config_file=config, output_dir=str(tmp_path / name), **options)
    assert read_table(tmp_path / "theirs" / "cases.csv") == read_table(tmp_path / "ours" / "cases.csv")
