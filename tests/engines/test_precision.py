import json

import numpy as np
import pytest
import torch
from helpers import config_files, load, run_bundle
from monai.bundle import ConfigWorkflow

import monai_uq
from monai_uq.models.precision import MixedPrecisionInferer


def test_half_precision_reaches_a_surface_networks_unet_and_not_its_geometry(heart_data):
    options = {"dataset_dir": str(heart_data), "num_samples": 1, "device": "cpu"}
    workflow = ConfigWorkflow(config_files("cardiac_contour_ppca", "inference"), workflow_type="infer", **options)
    workflow.initialize()
    # Some folds see no heart in this phantom, and a shape that is fitted to nothing follows any rounding.
    network, stack = workflow.parser.get_parsed_content("network")[0], workflow.dataset[0]["image"][None, ..., 2:3]
    types = {}
    for name in ("unet", "read_vertex", "head.linear"):
        layer = network.get_submodule(name)
        layer.register_forward_hook(lambda _, __, out, name=name: types.update({name: out.dtype}))
    half = MixedPrecisionInferer(workflow.inferer, dtype=torch.float16)(stack, network)
    assert types == {"unet": torch.float16, "read_vertex": torch.float32, "head.linear": torch.float32}
    full = workflow.inferer(stack, network)
    assert types["unet"] == torch.float32
    for name in full:
        torch.testing.assert_close(half[name], full[name], atol=0.05, rtol=0.01)


@pytest.mark.parametrize("overlays", [[], ["augmentation"]])
def test_half_precision_leaves_the_moments_in_float32(overlays, organ_data):
    options = {"dataset_dir": str(organ_data), "num_samples": 4, "roi_size": 12, "device": "cpu"}
    workflow = ConfigWorkflow(config_files("hippocampus_uq", "inference", *overlays), workflow_type="infer", **options)
    workflow.initialize()
    network, image = workflow.parser.get_parsed_content("network"), workflow.dataset[0]["image"][None]
    image, types = image[..., 10:22, 10:22, 10:22], []
    for fold in network.modules():
        if isinstance(fold, monai_uq.DropoutUNet):
            fold.register_forward_hook(lambda _, __, out: types.append(out.dtype))
    half = MixedPrecisionInferer(workflow.inferer.predict, dtype=torch.float16)(image, network)
    assert set(types) == {torch.float16}
    full = workflow.inferer.predict(image, network)
    for name in ("mean", "aleatoric", "epistemic"):
        assert getattr(half, name).dtype == torch.float32
        expected = getattr(full, name).as_tensor()
        assert (getattr(half, name) - expected).abs().sum() < 0.05 * expected.sum()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("bundle", "data"),
    [
        ("hippocampus_uq", "organ_data"),
        ("stroke_lesion_uq", "lesion_data"),
        ("cardiac_contour_ppca", "heart_data"),
        ("hippocampus_surface_ppca", "organ_data"),
    ],
)
def test_every_bundle_takes_the_gpu_with_mixed_precision(bundle, data, request, tmp_path):
    options = {"dataset_dir": request.getfixturevalue(data)}
    if bundle == "stroke_lesion_uq":
        options["checkpoint"] = request.getfixturevalue("lesion_weights")
    run_bundle(bundle, "inference", output_dir=tmp_path / "half", **options)
    run_bundle(bundle, "inference", output_dir=tmp_path / "full", amp="false", **options)
    records = [json.loads((tmp_path / name / "run.json").read_bytes()) for name in ("half", "full")]
    assert [record["mixed_precision"] for record in records] == [True, False]
    assert records[0]["device"] == torch.cuda.get_device_name()
    half, full = (sorted((tmp_path / name).glob("*/*_seg.nii.gz")) for name in ("half", "full"))
    assert np.mean([(load(first) == load(second)).mean() for first, second in zip(half, full, strict=True)]) > 0.98
