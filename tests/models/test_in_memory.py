"""An image in memory gives what its file gives, with every kind of model."""

import tempfile

import numpy as np
import pytest
import torch
from foreign_bundles import PIPELINES, write_bundle
from helpers import load, noise, oblique_affine, refusal, save
from monai import transforms as mt
from monai.data import MetaTensor, NibabelReader
from pipelines import AFFINE, Threshold, block, loading

import monai_uq


def predicted(model, image):
    assignment = model.cases_to_predict(image)
    (case,) = assignment.cases
    return assignment.model.predict(assignment.model.load(case))


def loaded(paths):
    return mt.LoadImage(ensure_channel_first=True)(paths)


def nameless(image):
    return MetaTensor(image.as_tensor().clone(), affine=image.affine)


def assert_same_as_from_file(model, paths, monkeypatch):
    expected, named = predicted(model, monai_uq.Case("a", paths)), loaded(paths)
    untouched = named.clone()
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    for image in (named, nameless(named)):
        found = predicted(model, image)
        assert (found.grid.size_name, found.grid.shape) == (expected.grid.size_name, expected.grid.shape)
        np.testing.assert_allclose(found.grid.affine, expected.grid.affine, atol=1e-5)
        np.testing.assert_array_equal(found.map("seg"), expected.map("seg"))
        if expected.map("epistemic") is not None:
            assert expected.map("aleatoric").any()
            for name in ("aleatoric", "epistemic"):
                np.testing.assert_allclose(found.map(name), expected.map(name), atol=1e-6)
    assert torch.equal(named, untouched)


@pytest.mark.parametrize(
    ("bundle", "data", "pattern"),
    [
        ("hippocampus_uq", "organ_data", "imagesTr/*000.nii.gz"),
        ("hippocampus_surface_ppca", "organ_data", "imagesTr/*000.nii.gz"),
        ("cardiac_contour_ppca", "heart_data", "**/patient001_frame01.nii.gz"),
        ("lung_nodule_uq", "picture_data", "images/*000.png"),
        ("stroke_lesion_uq", "lesion_data", "phantom_001/[DFT]*.nii.gz"),
    ],
)
def test_our_bundles(bundle, data, pattern, request, tmp_path, monkeypatch):
    weights = request.getfixturevalue("lesion_weights") if data == "lesion_data" else None
    model = monai_uq.open_model(bundle, num_samples=2, checkpoint=weights)
    paths = sorted(request.getfixturevalue(data).glob(pattern))
    if data == "organ_data":
        paths = [save(tmp_path / "a.nii", load(paths[0]), oblique_affine((0.9, 1, 1.2)))]
    assert_same_as_from_file(model, paths, monkeypatch)


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_foreign_bundle(pipeline, tmp_path, monkeypatch):
    write_bundle(tmp_path / "bundle", pipeline)
    model = monai_uq.open_model(tmp_path / "bundle", num_samples=2)
    paths = [
        save(tmp_path / f"{n}.nii", noise(20, 18, 10, seed=n), oblique_affine()) for n in range(model.num_channels)
    ]
    assert_same_as_from_file(model, paths, monkeypatch)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [mt.LoadImaged("image"), mt.EnsureChannelFirstd("image"), mt.Spacingd("image", 1.2)],
        [mt.Compose([loading()]), mt.Lambdad("image", lambda image: image * 1.1)],
        [mt.LoadImage(ensure_channel_first=True), mt.Flip(0)],
        [monai_uq.LoadCased(["MR"])],
    ],
)
def test_a_network_in_python(steps, tmp_path, monkeypatch):
    model = monai_uq.open_model(Threshold(), mt.Compose(steps) if steps else None, num_samples=2)
    assert_same_as_from_file(model, [save(tmp_path / "a.nii", block(), AFFINE)], monkeypatch)


def test_sequences_that_are_loaded_under_keys_of_their_own(tmp_path, monkeypatch):
    steps = mt.Compose([loading(["t1", "t2"]), mt.ConcatItemsd(["t2", "t1"], "image")])
    paths = [save(tmp_path / f"{n}.nii", np.roll(block(), 5 * n, axis=0), AFFINE) for n in range(2)]
    assert_same_as_from_file(monai_uq.open_model(Threshold(), steps, num_samples=2), paths, monkeypatch)


def test_a_pipeline_for_one_file_with_its_channels_last(tmp_path, monkeypatch):
    steps = mt.Compose([mt.LoadImaged("image"), mt.EnsureChannelFirstd("image", channel_dim=-1)])
    path = save(tmp_path / "a.nii", np.stack([block(), 1 - block()], axis=-1), AFFINE)
    assert_same_as_from_file(monai_uq.open_model(Threshold(), steps, num_samples=2), [path], monkeypatch)


@pytest.mark.parametrize("preprocessing", [None, loading()])
def test_sizes_follow_the_geometry_that_it_has(preprocessing, tmp_path):
    model = monai_uq.open_model(Threshold(), preprocessing, num_samples=2)
    whole = loaded(save(tmp_path / "a.nii", block(), AFFINE))
    for image, unit, size in [
        (block()[None], "pixels", 480),
        (torch.from_numpy(block()[None]), "pixels", 480),
        (MetaTensor(block()[None]), "pixels", 480),
        (MetaTensor(block((32, 32))[None], affine=AFFINE), "area_mm2", 80 * 0.64),
        (mt.Spacing([0.4, 0.4, 2.5], mode="nearest", scale_extent=True)(whole), "volume_ml", 0.768),
        (mt.SpatialCrop(roi_start=[0, 0, 0], roi_end=[10, 32, 20])(whole), "volume_ml", 0.384),
    ]:
        prediction = predicted(model, image)
        assert prediction.map("seg").shape[:3] == image.shape[:3]
        assert prediction.grid.size_name == unit
        assert prediction.map("seg").sum().item() * prediction.grid.voxel_size == pytest.approx(size, rel=1e-4)


def test_what_cannot_be_done_in_memory_is_refused():
    shipped = monai_uq.open_model("hippocampus_uq")
    assert "has no voxel size. Give a MetaTensor" in refusal(predicted, shipped, block()[None])
    for image in (block(), block()[None, None], block((32, 32))):
        assert "channels first" in refusal(predicted, shipped, image)
    turning = monai_uq.open_model(Threshold(), loading(reader=NibabelReader(as_closest_canonical=True)))
    assert "as_closest_canonical" in refusal(predicted, turning, MetaTensor(block()[None], affine=AFFINE))


def test_a_first_step_that_secretly_moves_the_voxels_is_refused(tmp_path):
    model = monai_uq.open_model(Threshold(), mt.Lambdad("image", lambda image: image.flip(1)), num_samples=2)
    for image in (save(tmp_path / "a.nii", block(), AFFINE), MetaTensor(block()[None], affine=AFFINE)):
        assert "moves the voxels and keeps no record" in refusal(predicted, model, image)


def test_saved_predictions_need_the_name_of_its_file(tmp_path):
    image = loaded(save(tmp_path / "images" / "a.nii", block(), AFFINE))
    mask = save(tmp_path / "saved" / "a.nii", np.uint8(block() > 0.5), AFFINE)
    model = monai_uq.open_model(mask.parent)
    np.testing.assert_array_equal(predicted(model, image).map("seg")[0], load(mask))
    for other in (nameless(image), mt.Flip(0)(image)):
        assert "names no file" in refusal(predicted, model, other)


def test_cases_serve_in_place_of_a_data_set(tmp_path):
    model, label = monai_uq.open_model(Threshold(), num_samples=2), np.uint8(block() > 0.5)
    truth = save(tmp_path / "truth.nii", np.roll(label, 2, axis=0), AFFINE)
    cases = [
        monai_uq.Case("file", save(tmp_path / "a.nii", block(), AFFINE), truth),
        monai_uq.Case("memory", MetaTensor(block()[None], affine=AFFINE), truth),
    ]
    assert monai_uq.evaluate(model, cases, tmp_path / "out").summary["mean_dice"] == pytest.approx(0.75)
    assert "b: has no label" in refusal(monai_uq.evaluate, model, [monai_uq.Case("b", truth)], tmp_path / "other")


def test_a_run_never_keeps_the_result_of_another_tensor(tmp_path):
    model, image = monai_uq.open_model(Threshold(), num_samples=2), loaded(save(tmp_path / "a.nii", block(), AFFINE))
    assert monai_uq.predict(model, image, tmp_path / "out").rows[0]["volume_ml_1"] == pytest.approx(0.768)
    image[0, :10] = 0
    assert monai_uq.predict(model, image, tmp_path / "out").rows[0]["volume_ml_1"] == pytest.approx(0.384)
