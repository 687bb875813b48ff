"""nnU-Net's own predictor on the GPU, with two folds whose few weights are set by hand."""

import json

import numpy as np
import pytest
import torch
from gpu_runs import HALF_ON_THE_GPU, assert_ran_on_the_gpu, assert_tempered, assert_variances_add_up
from helpers import load
from studies import write_study

import monai_uq

pytestmark = pytest.mark.slow

# Of a scan of write_study: two windows, each plain and mirrored.
PASSES_A_FOLD = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    folder, kind = tmp_path_factory.mktemp("nnunet"), "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    layers = {"conv_op": "torch.nn.Conv3d", "n_stages": 2, "features_per_stage": 2, "kernel_sizes": 3}
    layers |= {"strides": [1, 2], "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1, "conv_bias": True}
    configuration = {
        "architecture": {"network_class_name": kind, "arch_kwargs": layers, "_kw_requires_import": ["conv_op"]},
        "patch_size": [10, 14, 12],
        "spacing": [2, 1.5, 1.1],
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": ["NoNormalization"],
        "use_mask_for_norm": [False],
    }
    for part in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{part}_kwargs"] = {"is_seg": part == "seg", "order": 1}
    plans = {
        "configurations": {"3d_fullres": configuration},
        "image_reader_writer": "NibabelIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": {}},
    }
    labels = {"background": 0, "first": 1, "second": 2}
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "T1"}, "labels": labels, "file_ending": ".nii.gz"})
    )
    for fold in range(2):
        torch.manual_seed(fold)
        network = get_network_from_plans(kind, layers, ["conv_op"], 1, 3, deep_supervision=False)
        first, last = network.encoder.stages[0][0].convs[0].conv, network.decoder.stages[0].convs[0].conv
        with torch.no_grad():
            for weight in network.parameters():
                weight.normal_(0, 0.01)
            # The brightness passes through the skip connection, and class k is likeliest where it is near k.
            first.weight[0, 0, 1, 1, 1] = last.weight[0, 2, 1, 1, 1] = 1
            network.decoder.seg_layers[0].weight[:, 0, 0, 0, 0] = torch.tensor([0.0, 4, 8])
            network.decoder.seg_layers[0].bias[:] = torch.tensor([0.0, -2, -8])
        facts = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_fullres"}}
        (folder / f"fold_{fold}").mkdir()
        torch.save(
            facts | {"network_weights": network.state_dict(), "inference_allowed_mirroring_axes": (2,)},
            folder / f"fold_{fold}" / "checkpoint_final.pth",
        )
    return folder


def test_it_is_calibrated_and_scored(folder, layers_seen, tmp_path):
    model = monai_uq.open_model(folder, num_outlines=1, lesions=True, margins=True)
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
