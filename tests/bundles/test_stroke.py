import shutil

import nibabel as nib
import numpy as np
import pytest
from helpers import TINY_STROKE, config_files, load, read_table, refusal, run_bundle
from monai.bundle import ConfigWorkflow
from stroke_trees import SHAPE, SISS, SPES, write_isles_2015, write_isles_2022

import monai_uq

BUNDLE = "stroke_lesion_uq"


def train(data, output_dir, *overlays, **overrides):
    options = {"max_epochs": 1} | TINY_STROKE | overrides
    run_bundle(BUNDLE, "train", *overlays, dataset_dir=data, output_dir=output_dir, **options)


def evaluate(data, run, **overrides):
    options = {"checkpoint": run / "model.pt", "output_dir": run / "test", "num_samples": 2, "roi_size": [16] * 3}
    run_bundle(BUNDLE, "inference", "evaluate", dataset_dir=data, **options | overrides)


@pytest.mark.parametrize(
    "write",
    [lambda root: write_isles_2015(root, SISS), lambda root: write_isles_2015(root, SPES), write_isles_2022],
    ids=["SISS", "SPES", "2022"],
)
@pytest.mark.slow
def test_isles_trains_and_evaluates_given_only_its_folder(write, tmp_path):
    data = write(tmp_path / "data")
    train(data, tmp_path / "run")
    evaluate(data, tmp_path / "run", section="all")
    cases = monai_uq.read_run(tmp_path / "run" / "test")
    assert len(cases) == len(read_table(tmp_path / "run" / "test" / "scores.csv")) == 5
    for case in cases:
        assert load(case.epistemic).shape == SHAPE
        assert load(case.epistemic).max() > 0
        np.testing.assert_array_equal(nib.load(case.epistemic).affine, nib.load(case.truth).affine)


@pytest.mark.parametrize("source", ["ensemble", "augmentation"])
@pytest.mark.slow
def test_the_other_sources_are_overlays_and_folds_never_score_their_training_cases(lesion_data, tmp_path, source):
    for fold in range(2):
        train(lesion_data, tmp_path / "folds" / str(fold), fold=fold, seed=fold)
    options = {"checkpoints": tmp_path / "folds", "checkpoint": tmp_path / "folds" / "0" / "model.pt"}
    options |= {"dataset_dir": lesion_data, "output_dir": tmp_path / "out", "num_samples": 2, "roi_size": [32] * 3}
    if source == "ensemble":
        assert "is among these weights' test" in refusal(run_bundle, BUNDLE, "inference", "evaluate", source, **options)
    run_bundle(BUNDLE, "inference", source, **options)
    saved = nib.load(monai_uq.read_run(tmp_path / "out")[0].epistemic)
    assert saved.header["descrip"].item().decode().endswith(source)
    assert saved.get_fdata().max() > 0


def test_the_units_of_a_sequence_do_not_change_the_maps(tmp_path):
    data = write_isles_2022(tmp_path / "data")
    train(data, tmp_path / "run")
    options = {"checkpoint": tmp_path / "run" / "model.pt", "num_samples": 2, "roi_size": [16] * 3}
    run_bundle(BUNDLE, "inference", dataset_dir=data, output_dir=tmp_path / "out", **options)
    _, in_one_unit, in_another, *_ = monai_uq.read_run(tmp_path / "out")
    np.testing.assert_allclose(load(in_one_unit.aleatoric), load(in_another.aleatoric), atol=1e-4)


@pytest.mark.parametrize("estimator", ["log_mean_exp", "one_draw"])
@pytest.mark.slow
def test_the_baseline_is_evaluated_beside_the_papers_method(estimator, tmp_path):
    data = write_isles_2015(tmp_path / "data")
    train(data, tmp_path / "kwon")
    train(data, tmp_path / "kendall", "baseline", estimator=estimator)
    evaluate(data, tmp_path / "kwon")
    evaluate(data, tmp_path / "kendall", compare_with=tmp_path / "kwon" / "test")
    analysis = tmp_path / "kendall" / "test" / "analysis"
    assert [row["variance_of"] for row in read_table(analysis / "means.csv")] == ["logit", "probability"]
    assert len(read_table(analysis / "regions.csv")) == 14
    assert len(list(analysis.glob("panel_*.png"))) == 1


def test_the_paper_overlay_gives_the_papers_settings(lesion_data, tmp_path):
    options = {"dataset_dir": str(lesion_data), "output_dir": str(tmp_path)}
    workflow = ConfigWorkflow(config_files(BUNDLE, "train", "paper"), workflow_type="train", **options)
    workflow.initialize()
    trainer, parsed = workflow.trainer, workflow.parser.get_parsed_content
    case = parsed("split")["training"][0]
    assert parsed("volume_preprocessing")(case)["image"].shape == (4, 100, 100, 72)
    assert len(trainer.data_loader.sampler) == 600 * len(parsed("split")["training"])
    assert next(iter(trainer.data_loader))["image"].shape == (16, 4, 16, 16, 16)
    assert (type(trainer.optimizer).__name__, trainer.optimizer.defaults["lr"]) == ("Adam", 2e-4)
    assert set(monai_uq.find_dropout(trainer.network).values()) == {0.5}
    assert (parsed("train#handlers")[-1].patience, parsed("spec").settings["num_samples"]) == (10, 5)


def test_a_resizing_model_returns_to_the_input_grid(tmp_path):
    data = write_isles_2022(tmp_path / "data")
    train(data, tmp_path / "run", "paper", spatial_size=[20, 20, 16])
    evaluate(data, tmp_path / "run")
    assert load(monai_uq.read_run(tmp_path / "run")[0].prediction).shape == SHAPE


def test_training_stops_early(tmp_path, capsys):
    train(write_isles_2015(tmp_path / "data"), tmp_path / "run", max_epochs=30, patience=2, learning_rate=0)
    assert "Stopping early" in capsys.readouterr().out


def test_a_missing_sequence_and_missing_weights_are_named(lesion_data, lesion_weights, tmp_path):
    case = shutil.copytree(lesion_data / "phantom_001", tmp_path / "data" / "case")
    (case / "T2.nii.gz").unlink()
    options = {"dataset_dir": tmp_path / "data", "output_dir": tmp_path / "out"}
    assert "has no sequence 't2'" in refusal(run_bundle, BUNDLE, "inference", checkpoint=lesion_weights, **options)
    assert "Train the bundle" in refusal(run_bundle, BUNDLE, "inference", checkpoint=tmp_path / "model.pt", **options)
