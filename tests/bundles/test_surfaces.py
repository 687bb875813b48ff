import json

import nibabel as nib
import numpy as np
import pytest
import shapely
import torch
from helpers import TINY_SURFACE, load, noise, read_table, refusal, run_bundle, save, section_of
from nibabel.affines import apply_affine

import monai_uq
from monai_uq.metrics.overlap import dice

HEART, MESH = "cardiac_contour_ppca", "hippocampus_surface_ppca"
QUICK = {"num_samples": 2, "figures": False}


@pytest.fixture(scope="module")
def heart_weights(heart_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heart_training")
    run_bundle(HEART, "train", dataset_dir=heart_data, output_dir=folder, **TINY_SURFACE)
    return folder / "model.pt"


def read_json(path):
    return json.loads(path.read_bytes())


def test_the_shape_model_is_stored_drawn_and_blind_to_held_out_patients(heart_data, heart_weights, tmp_path):
    assert (heart_weights.parent / "modes.png").stat().st_size > 5000
    other = monai_uq.write_heart_phantoms(tmp_path / "data", num_patients=5, seed=1)
    for name in section_of(heart_weights, "training"):
        for path in heart_data.rglob(f"{name}*"):
            (other / path.relative_to(heart_data)).write_bytes(path.read_bytes())
    run_bundle(HEART, "train", dataset_dir=other, output_dir=tmp_path, **TINY_SURFACE)
    first, second = (torch.load(path, weights_only=True) for path in (heart_weights, tmp_path / "model.pt"))
    assert torch.equal(first["head.shape_model.variances"], second["head.shape_model.variances"])
    assert torch.equal(first["head.shape_model.mean"], second["head.shape_model.mean"])


def test_calibration_goes_into_new_weights_and_claims_nothing_of_its_own_cases(heart_data, heart_weights, tmp_path):
    options = {"dataset_dir": heart_data, "checkpoint": heart_weights, "locate": "false", **QUICK}
    calibrate = (HEART, "inference", "calibrate")
    assert "is a training case" in refusal(run_bundle, *calibrate, output_dir=tmp_path, section="training", **options)
    run_bundle(*calibrate, output_dir=tmp_path, level="$None", **options)
    assert "never overwritten" in refusal(run_bundle, *calibrate, output_dir=tmp_path, **options)
    assert not monai_uq.read_spec(heart_weights).calibration
    options |= {"checkpoint": tmp_path / "model.pt", "section": "calibration"}
    run_bundle(HEART, "inference", "evaluate", output_dir=tmp_path / "out", **options)
    summary = read_json(tmp_path / "out" / "summary.json")
    assert (summary["calibration_cases"], summary.get("coverage_95")) == (
        len(section_of(heart_weights, "calibration")),
        None,
    )
    assert read_table(tmp_path / "out" / "cases.csv")[0]["calibrated"] == "False"


@pytest.mark.parametrize(
    ("overlays", "field"), [([], "small_field"), (["direct"], "full_field"), (["deterministic"], "small_field")]
)
def test_the_papers_overlays_train_and_evaluate(heart_data, tmp_path, overlays, field):
    options = {"dataset_dir": heart_data, "output_dir": tmp_path}
    run_bundle(HEART, "train", "paper", *overlays, field, max_epochs=1, steps_per_epoch=2, **options)
    options |= {"checkpoint": tmp_path / "model.pt", "figures": False}
    run_bundle(HEART, "inference", "evaluate", field, **options)
    rows = read_table(tmp_path / "slices.csv")
    assert [(row["slice"], row["structure"]) for row in rows] == [(z, "epicardium") for z in "234"]
    assert all(0 < float(row["rmse_mm"]) < 60 for row in rows)
    assert "cannot find the ventricle" in refusal(run_bundle, HEART, "inference", **options)


def test_the_mesh_bundle_trains_calibrates_and_writes_meshes(organ_data, tmp_path):
    options = {"dataset_dir": organ_data, "output_dir": tmp_path}
    run_bundle(MESH, "train", subdivisions=1, patch_size=[16, 16, 16], **TINY_SURFACE, **options)
    options |= {"checkpoint": tmp_path / "model.pt", "output_dir": tmp_path / "out", "num_samples": 2}
    others = monai_uq.write_organ_phantoms(tmp_path / "others", num_cases=1, seed=1)
    run_bundle(MESH, "inference", "calibrate", level=0.5, confidence=0.5, **options | {"dataset_dir": others})
    run_bundle(MESH, "inference", "evaluate", num_meshes=1, **options | {"checkpoint": tmp_path / "out" / "model.pt"})
    (case,) = section_of(tmp_path / "model.pt", "test")
    names = {path.name.removeprefix(f"{case}_") for path in (tmp_path / "out" / case).iterdir()}
    assert names == {"seg.nii.gz", "mesh.vtk", "mesh.png", "sample_1.vtk"}
    summary = read_json(tmp_path / "out" / "summary.json")
    assert summary["calibrated"]
    assert summary["dice_1"] > 0.3


def test_the_shipped_weights_find_a_real_heart_off_centre_and_mirrored(real_data, tmp_path):
    stem = real_data / "ACDC" / "training" / "patient005" / "patient005_frame01"
    scan, truth = nib.load(f"{stem}.nii.gz"), load(f"{stem}_gt.nii.gz")
    affine = np.diag([*scan.header.get_zooms(), 1])
    nib.save(scan, tmp_path / "plain.nii.gz")
    save(tmp_path / "moved.nii.gz", np.flipud(scan.get_fdata()[40:]), affine)
    run_bundle(HEART, "inference", dataset_dir=tmp_path, output_dir=tmp_path / "out")
    assert dice(np.flipud(load(tmp_path / "out" / "moved" / "moved_seg.nii.gz")) == 3, truth[40:] == 3) > 0.9
    folder = tmp_path / "out" / "plain"
    seg = nib.load(folder / "plain_seg.nii.gz")
    assert dice(seg.get_fdata() == 3, truth == 3) > 0.9
    assert dice(seg.get_fdata() == 2, truth == 2) > 0.8
    assert (folder / "plain_contours.png").stat().st_size > 50_000
    content = read_json(folder / "plain_contours.json")
    assert content["calibrated"]
    for inner, outer in zip(content["contours"][::2], content["contours"][1::2], strict=True):
        assert shapely.Polygon(outer["mean"]).contains_properly(shapely.Polygon(inner["mean"]))
        area = (truth[..., outer["slice"]] >= 2).sum() * affine[0, 0] * affine[1, 1]
        assert shapely.Polygon(outer["mean"]).area == pytest.approx(area, rel=0.12, abs=500)
    row = next(row for row in read_table(tmp_path / "out" / "cases.csv") if row["case"] == "plain")
    voxel_ml = np.linalg.det(affine) / 1000
    assert float(row["volume_ml_3"]) == pytest.approx((seg.get_fdata() == 3).sum() * voxel_ml, rel=0.02)
    assert float(row["volume_ml_3_low"]) < (truth == 3).sum() * voxel_ml < float(row["volume_ml_3_high"])


def test_a_stack_without_a_heart_gets_no_contours_and_no_confidence(tmp_path):
    save(tmp_path / "noise.nii.gz", noise(90, 90, 4), np.diag([1.5, 1.5, 10, 1]))
    run_bundle(HEART, "inference", dataset_dir=tmp_path, output_dir=tmp_path / "out", num_samples=2)
    run_bundle(HEART, "inference", dataset_dir=tmp_path, output_dir=tmp_path / "out", num_samples=2)
    assert [row["case"] for row in read_table(tmp_path / "out" / "cases.csv")] == ["noise"]
    assert read_json(tmp_path / "out" / "noise" / "noise_contours.json")["contours"] == []
    assert float(read_table(tmp_path / "out" / "cases.csv")[0]["confidence"]) == 0


def test_the_shipped_mesh_lies_on_a_real_hippocampus_in_any_orientation(real_data, tmp_path):
    root = real_data / "Task04_Hippocampus"
    image, label = (nib.load(root / folder / "hippocampus_299.nii.gz") for folder in ("imagesTr", "labelsTr"))
    nib.save(image, tmp_path / "plain.nii.gz")
    nib.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii.gz")
    run_bundle(MESH, "inference", dataset_dir=tmp_path, output_dir=tmp_path / "out", **QUICK)
    plain, turned = (
        np.loadtxt(tmp_path / "out" / name / f"{name}_mesh.vtk", skiprows=5, max_rows=642)
        for name in ("plain", "turned")
    )
    np.testing.assert_allclose(plain, turned, atol=0.01)
    inside = apply_affine(label.affine, np.argwhere(label.get_fdata() > 0))
    np.testing.assert_allclose([plain.min(axis=0), plain.max(axis=0)], [inside.min(0), inside.max(0)], atol=3)
    seg = nib.as_closest_canonical(nib.load(tmp_path / "out" / "turned" / "turned_seg.nii.gz"))
    assert dice(seg.get_fdata() > 0, label.get_fdata() > 0) > 0.83
    assert "Anterior + Posterior, ml" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_a_baseline_without_the_papers_network_is_refused(heart_data, tmp_path):
    message = refusal(run_bundle, HEART, "train", "direct", dataset_dir=heart_data, output_dir=tmp_path)
    assert "List paper.json before" in message


def test_calibration_is_refused_if_nothing_is_found_in_any_case(tmp_path):
    for name, array in (("a", noise(90, 90, 3)), ("a_gt", np.zeros((90, 90, 3), np.uint8))):
        save(tmp_path / f"{name}.nii.gz", array, np.diag([1.5, 1.5, 10, 1]))
    options = {"dataset_dir": tmp_path, "output_dir": tmp_path, "section": "all", **QUICK}
    assert "No structure was both found and labelled" in refusal(
        run_bundle, HEART, "inference", "calibrate", level=0.5, confidence=0.5, **options
    )


def test_calibrating_on_other_cases_does_not_turn_the_old_ones_into_test_cases(heart_data, tmp_path):
    shipped = monai_uq.read_spec(monai_uq.bundle_path(HEART) / "models" / "model.pt")
    options = {"dataset_dir": heart_data, "output_dir": tmp_path, "locate": False, **QUICK}
    run_bundle(HEART, "inference", "calibrate", level=0.5, confidence=0.5, **options)
    split = monai_uq.read_spec(tmp_path / "model.pt").split
    assert set(split["calibration"]) > set(shipped.split["calibration"])
    assert split | {"calibration": []} == shipped.split | {"calibration": []}
