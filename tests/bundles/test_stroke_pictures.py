"""The stroke bundle's training on 2D pictures."""

import numpy as np
import pytest
from helpers import load, read_table, refusal, run_bundle
from PIL import Image
from stroke_trees import write_stroke_slices

import monai_uq
from monai_uq import Case, split_lesion_cases
from monai_uq.prediction.traits import traits_of

BUNDLE = "stroke_lesion_uq"
SMALL = {"spatial_size": [16, 16], "width": 4, "max_epochs": 1}
NUMBERED = [Case(f"sub-{number:04}", f"images/sub-{number:04}.png") for number in range(1, 51)]


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    return write_stroke_slices(tmp_path_factory.mktemp("slices"))


@pytest.fixture(scope="module")
def weights(slices, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    options = SMALL | {"patches_per_case": 24, "learning_rate": 0.02}
    run_bundle(BUNDLE, "train", dataset_dir=slices, output_dir=folder, **options)
    return folder / "model.pt"


def test_it_learns_and_answers_on_the_pictures_own_grid(slices, weights, tmp_path):
    run = monai_uq.evaluate(BUNDLE, slices, tmp_path, checkpoint=weights, num_samples=2)
    assert [case.name for case in run.cases] == ["sub-0005", "sub-0010", "sub-0015", "sub-0020"]
    for case in run.cases:
        found, true = (
            np.asarray(Image.open(path)) > 0 for path in (tmp_path / case.name / f"{case.name}_seg.png", case.labels[0])
        )
        assert 2 * np.sum(found & true) / (found.sum() + true.sum()) > 0.6


def test_the_calibration_config_leaves_the_test_patients_alone(slices, weights, tmp_path):
    options = {"level": 0.5, "confidence": 0.5, "num_copies": 0, "num_samples": 2, "checkpoint": weights}
    run_bundle(BUNDLE, "inference", "calibrate", dataset_dir=slices, output_dir=tmp_path, **options)
    kept = {row["case"] for row in read_table(weights.with_name("split.csv")) if row["section"] == "calibration"}
    assert {row["case"] for row in read_table(tmp_path / "calibration_cases.csv")} == kept != set()


def test_windows_that_would_hide_the_other_hemisphere_are_refused(slices, weights, tmp_path):
    options = {"dataset_dir": slices, "output_dir": tmp_path, "checkpoint": weights, "roi_size": 8}
    assert "two halves of a whole image" in refusal(run_bundle, BUNDLE, "inference", **options)


@pytest.mark.parametrize(
    ("overlays", "overrides", "message"),
    [
        (["paper"], {}, "spatial_size is [100, 100, 72], but the data are 2D"),
        ([], {"spatial_size": "$None"}, "need a --patch_size"),
        ([], {"patch_size": [16, 16], "mirror": True}, "mirror compares the two halves"),
    ],
)
def test_sizes_that_do_not_fit_pictures_are_refused(slices, tmp_path, overlays, overrides, message):
    assert message in refusal(
        run_bundle, BUNDLE, "train", *overlays, dataset_dir=slices, output_dir=tmp_path, **overrides
    )


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["log_mean_exp", "one_draw"])
def test_the_baseline_trains_on_pictures(slices, tmp_path, estimator):
    run_bundle(BUNDLE, "train", "baseline", dataset_dir=slices, output_dir=tmp_path, estimator=estimator, **SMALL)
    options = {"checkpoint": tmp_path / "model.pt", "output_dir": tmp_path / "test", "num_samples": 2}
    run_bundle(BUNDLE, "inference", "evaluate", dataset_dir=slices, **options)
    (means,) = read_table(tmp_path / "test" / "analysis" / "means.csv")
    assert means["variance_of"] == "logit"
    assert float(means["aleatoric"]) > 0 < float(means["epistemic"])


@pytest.mark.slow
def test_pictures_may_keep_their_size_and_be_cut_into_patches(slices, tmp_path):
    options = SMALL | {"spatial_size": "$None", "patch_size": [16, 16], "patches_per_case": 2}
    run_bundle(BUNDLE, "train", dataset_dir=slices, output_dir=tmp_path, **options)
    assert not monai_uq.read_spec(tmp_path / "model.pt").recipe.mirror
    picture = slices / "images" / "sub-0005.png"
    monai_uq.predict(BUNDLE, picture, tmp_path / "out", checkpoint=tmp_path / "model.pt")
    assert load(monai_uq.read_run(tmp_path / "out")[0].epistemic).shape[:2] == Image.open(picture).size


def test_the_folds_hold_out_each_patient_once_and_never_see_a_test_patient():
    splits = [split_lesion_cases(NUMBERED, fold, 5, 0.05) for fold in range(5)]
    for split in splits:
        assert split["test"] == NUMBERED[4::5]
        assert sorted(case.name for cases in split.values() for case in cases) == [case.name for case in NUMBERED]
    held_out = sorted(case.name for split in splits for case in split["calibration"])
    assert held_out == [case.name for case in NUMBERED if case not in NUMBERED[4::5]]


def test_options_of_the_other_kind_of_data_are_refused():
    volumes = [Case(f"case{number}", f"case{number}/flair.nii.gz") for number in range(5)]
    assert "are for pictures" in refusal(split_lesion_cases, volumes, 0, 5, 0.1, max_training_cases=2)
    assert "is for volumes" in refusal(split_lesion_cases, NUMBERED, 0, 5, 0.1, test_cases="sub-0001")


def test_a_pictures_layout_is_its_coarsest_cosines(slices, weights):
    model = monai_uq.open_model(BUNDLE, checkpoint=weights, num_samples=2)
    prediction = monai_uq.assess(model, slices / "images" / "sub-0005.png").prediction
    seen = prediction.image.numpy()[0]
    cosines = np.cos(np.pi * np.outer(range(12), np.arange(16) + 0.5) / 16) * np.sqrt([[1], *[[2]] * 11])
    plain = cosines @ (seen / seen.std()) @ cosines.T / seen.size
    np.testing.assert_allclose(traits_of(prediction)["layout"], plain.ravel()[1:], atol=2e-3)
