"""nnU-Net's own predictor on the GPU, with two folds whose few weights are set by hand."""

import numpy as np
import pytest
import torch
from gpu_runs import HALF_ON_THE_GPU, assert_ran_on_the_gpu, assert_tempered, assert_variances_add_up
from hand_set_nnunet import write_nnunet
from helpers import load
from studies import write_study

import monai_uq

pytestmark = pytest.mark.slow

# Of a scan of write_study: two windows, each plain and mirrored.
PASSES_A_FOLD = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    return write_nnunet(tmp_path_factory.mktemp("nnunet"), (3,), [10, 14, 12], [2, 1.5, 1.1])


@pytest.mark.parametrize("passes", [{}, {"num_samples": 1, "tolerance": 0.08}])
def test_it_is_calibrated_and_scored(passes, folder, layers_seen, tmp_path):
    model = monai_uq.open_model(folder, num_outlines=1, lesions=True, margins=True, **passes)
    labelled, new = write_study(tmp_path / "labelled"), write_study(tmp_path / "new", [3])
    fit = monai_uq.calibrate(model, labelled, tmp_path / "fit", level=0.5, confidence=0.5, num_copies=1)
    run = monai_uq.evaluate(model, new, tmp_path / "out", fit.calibration)
    assert layers_seen == {HALF_ON_THE_GPU}
    assert run.rows[0]["calibrated"]
    assert run.summary["mean_dice"] > 0.5
    assert_ran_on_the_gpu(tmp_path / "out")
    assert_tempered(tmp_path / "out")
    assert_variances_add_up(tmp_path / "out", "case03")


@pytest.mark.parametrize("failing", [[0], [3], [PASSES_A_FOLD + 2], [2, 3 + PASSES_A_FOLD + 3]])
def test_a_fold_that_is_repeated_on_the_cpu_gives_the_same_maps(failing, folder, cuda, tmp_path, capsys):
    images, model, passes = write_study(tmp_path, [0]) / "images", monai_uq.open_model(folder), []

    def run_out_of_memory(*_):
        passes.append(True)
        if len(passes) - 1 in failing:
            raise torch.OutOfMemoryError

    monai_uq.predict(model, images, tmp_path / "roomy")
    model.predictor.network.register_forward_pre_hook(run_out_of_memory)
    monai_uq.predict(model, images, tmp_path / "tight")
    assert capsys.readouterr().out.count("Moving results arrays to CPU") == len(failing)
    for name in ("seg", "prob", "aleatoric", "epistemic"):
        roomy, tight = (load(tmp_path / run / "case00" / f"case00_{name}.nii.gz") for run in ("roomy", "tight"))
        assert roomy.max() > 0
        np.testing.assert_allclose(tight, roomy, atol=1e-6)


def test_many_classes_keep_their_likeliest_few(layers_seen, tmp_path, monkeypatch):
    folder = write_nnunet(tmp_path / "model", (17,), [10, 14, 12], [2, 1.5, 1.1])
    model, images = monai_uq.open_model(folder, num_samples=1), write_study(tmp_path, [0]) / "images"
    monai_uq.predict(model, images, tmp_path / "all")
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
    monai_uq.predict(model, images, tmp_path / "top")
    assert layers_seen == {HALF_ON_THE_GPU}
    of_all, of_top = (tmp_path / run / "case00" for run in ("all", "top"))
    assert (load(of_top / "case00_seg.nii.gz") == load(of_all / "case00_seg.nii.gz")).mean() > 0.99
    np.testing.assert_allclose(*(load(run / "case00_epistemic.nii.gz") for run in (of_top, of_all)), atol=3e-4)
