from itertools import islice

import nibabel as nib
import numpy as np
import pytest
from helpers import load, refusal
from PIL import Image
from pipelines import Threshold
from scipy.special import expit, ndtr, ndtri, softmax
from studies import label_of, logits_of, write_members, write_study

import monai_uq
from monai_uq.calibration.outlines import fit_length, loss_by_length
from monai_uq.prediction.outlines import BoxedProbability, draw_masks
from monai_uq.uncertainty.fields import SmoothField


@pytest.mark.parametrize("length", [0.2, 1.5, 6])
def test_a_field_has_unit_variance_and_its_correlation_in_mm(length):
    rng, field = np.random.default_rng(0), SmoothField((9, 5, 1), (1, 2.5, 7), length)
    draws = np.array([field.draw(rng).ravel() for _ in range(20_000)])
    places = np.indices((9, 5)).reshape(2, -1).T * (1, 2.5)
    squared_distances = ((places[:, None] - places) ** 2).sum(axis=2)
    np.testing.assert_allclose(np.cov(draws.T), np.exp(-squared_distances / (4 * length**2)), atol=0.04)


@pytest.mark.parametrize("are_exclusive", [True, False])
def test_outlines_keep_each_voxels_probability_and_the_classes_relation(are_exclusive):
    rng = np.random.default_rng(0)
    probabilities = softmax(2 * rng.normal(size=(4, 7, 6)), axis=0)[1:]
    probabilities[0, :2] = 0
    if not are_exclusive:
        probabilities = probabilities.cumsum(axis=0)
    structures = {value: BoxedProbability.of(channel) for value, channel in enumerate(probabilities)}
    drawn = np.zeros((6000, 3, 7, 6), dtype=bool)
    draws = draw_masks(structures, (7, 6), np.ones(3), 2, are_exclusive, rng)
    for whole, masks in zip(drawn, draws, strict=False):
        for value, mask in masks.items():
            whole[value][structures[value].box] = mask
    np.testing.assert_allclose(drawn.mean(axis=0), probabilities, atol=0.03)
    assert drawn.sum(axis=1).max() == 1 if are_exclusive else (drawn[:, :-1] <= drawn[:, 1:]).all()


def test_nothing_is_drawn_of_nothing():
    for are_exclusive in (True, False):
        nothing = {1: BoxedProbability.of(np.zeros((4, 4)))}
        assert list(islice(draw_masks(nothing, (4, 4), np.ones(3), None, are_exclusive, None), 2)) == [{}, {}]


@pytest.mark.parametrize("length", [1.0, 4.0])
def test_the_length_that_made_the_truths_is_found_from_one_label_a_case(length):
    rng, spacing = np.random.default_rng(0), np.array([1.0, 2, 1])
    radii = np.hypot(*((np.indices((60, 30)).T - (30, 15)) * spacing[:2]).T)
    structure = BoxedProbability.of(expit((18 - radii) / 1.5))
    field = SmoothField(structure.probability.shape, spacing, length)
    truths = [(field.draw(rng) < ndtri(structure.probability)).sum() for _ in range(150)]
    assert fit_length([loss_by_length(structure, spacing, [truth], rng) for truth in truths], 1.0) == length


@pytest.mark.parametrize("seed", range(5))
def test_chance_does_not_choose_among_lengths_that_score_alike(seed):
    plateau = np.array([0.6, 0.5, 0.45, 0.42, 0.4, 0.4, 0.4, 0.4])
    assert fit_length(plateau + np.random.default_rng(seed).normal(0, 0.05, (150, 6, 8)), 1.0) == 64


def test_they_are_written_on_the_inputs_grid_and_repeat_under_a_seed(tmp_path):
    study = write_study(tmp_path / "study")
    saved = write_members(tmp_path / "saved", 2, content=lambda *which: softmax(logits_of(*which), axis=3).astype("f"))
    calibration = monai_uq.calibrate(saved, study, tmp_path / "fit", 0.5).calibration
    image = study / "images" / "case00.nii.gz"

    def outlines(count):
        monai_uq.predict(saved, image, tmp_path / "out", calibration, num_outlines=count)
        paths = [tmp_path / "out" / "case00" / f"case00_outline_{number + 1}.nii.gz" for number in range(count)]
        assert set(paths) == set(paths[0].parent.glob("*outline*"))
        np.testing.assert_array_equal(nib.load(paths[0]).affine, nib.load(image).affine)
        return np.array(list(map(load, paths)))

    many, few = outlines(60), outlines(3)
    np.testing.assert_array_equal(few, many[:3])
    probabilities = load(tmp_path / "out" / "case00" / "case00_prob.nii.gz")
    for value in (1, 2):
        sizes = (many == value).sum(axis=(1, 2, 3))
        assert sizes.mean() == pytest.approx(probabilities[..., value].sum(), abs=3 * sizes.std() / np.sqrt(60) + 2)


def test_several_masks_give_outlines_between_them_and_one_mask_none(tmp_path):
    study, saved = write_study(tmp_path / "study", [0]), write_members(tmp_path / "saved", 3, [0])
    monai_uq.predict(saved, study, tmp_path / "out", num_outlines=1)
    outline = load(tmp_path / "out" / "case00" / "case00_outline_1.nii.gz")
    assert np.any([outline == label_of(0, member) for member in range(3)], axis=0).all()
    assert "One hard mask" in refusal(monai_uq.predict, saved / "member0", study, tmp_path / "one", num_outlines=1)


def test_a_pictures_outlines_overlay_it(tmp_path):
    picture = np.zeros((20, 31), np.uint8)
    picture[3:9, 12:27] = 1
    Image.fromarray(picture).save(tmp_path / "a.png")
    monai_uq.predict(Threshold(), tmp_path / "a.png", tmp_path / "out", num_outlines=2)
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / "a" / "a_outline_2.png"), picture)


def test_a_surface_draws_them_from_its_own_gaussian(real_data, tmp_path):
    image = real_data / "ACDC" / "training" / "patient005" / "patient005_frame01.nii.gz"
    (row,) = monai_uq.predict("cardiac_contour_ppca", image, tmp_path, num_outlines=8).rows
    seg = load(next(tmp_path.glob("*/*_seg.nii.gz")))
    volumes = [row["volume_ml_3"] * (load(path) == 3).sum() / (seg == 3).sum() for path in tmp_path.glob("*/*outline*")]
    assert len(set(volumes)) == 8
    assert min(volumes) < row["volume_ml_3"] < max(volumes) < 1.3 * row["volume_ml_3"]


def test_stratified_fields_keep_their_covariance_and_fill_every_stratum():
    rng = np.random.default_rng(0)
    importance = rng.random((6, 5))
    draws = np.reshape([*islice(SmoothField((6, 5), (1, 2), 2).stratified_draws(importance, rng), 16_000)], (-1, 30))
    places = np.indices((6, 5)).reshape(2, -1).T * (1, 2)
    covariance = np.exp(-((places[:, None] - places) ** 2).sum(axis=2) / 16)
    np.testing.assert_allclose(draws.T @ draws / len(draws), covariance, atol=0.03)
    sums = draws[16:32] @ importance.ravel() / np.sqrt(importance.ravel() @ covariance @ importance.ravel())
    assert sorted((16 * ndtr(sums)).astype(int)) == list(range(16))
