import json

import numpy as np
import pytest
import torch
from foreign_bundles import write_bundle
from helpers import (
    TINY_HIPPOCAMPUS,
    TINY_PICTURES,
    TINY_STROKE,
    TINY_SURFACE,
    dropout_net,
    load,
    noise,
    run_bundle,
    save,
)
from monai.bundle import run
from monai.inferers import SlidingWindowInferer
from monai.transforms import CenterSpatialCropd, Compose, LoadImaged, NormalizeIntensityd, Spacingd

import monai_uq
from monai_uq.cli import main
from monai_uq.prediction.way_back import WayBack
from monai_uq.workflow.api import run_task
from monai_uq.workflow.runner import CalibrationRunner

pytestmark = pytest.mark.slow

BUNDLES = {
    "hippocampus_uq": ("organ_data", TINY_HIPPOCAMPUS),
    "lung_nodule_uq": ("picture_data", TINY_PICTURES),
    "stroke_lesion_uq": ("lesion_data", TINY_STROKE),
    "hippocampus_surface_ppca": ("organ_data", TINY_SURFACE | {"subdivisions": 1}),
    "cardiac_contour_ppca": ("heart_data", TINY_SURFACE),
}
# Of one case, from its image to its files. Adaptive sampling would also wait for each batch of windows.
MOST_WAITS = 150


@pytest.mark.parametrize("bundle", BUNDLES)
def test_each_bundle_trains_calibrates_and_evaluates(bundle, request, tmp_path):
    data, tiny = request.getfixturevalue(BUNDLES[bundle][0]), BUNDLES[bundle][1] | {"max_epochs": 1}
    count_waits = request.getfixturevalue("cuda")
    run_bundle(bundle, "train", dataset_dir=data, output_dir=tmp_path / "training", **tiny)
    assert (
        json.loads((tmp_path / "training" / "training_run.json").read_bytes())["device"] == torch.cuda.get_device_name()
    )
    options = {"checkpoint": tmp_path / "training" / "model.pt", "num_samples": 2}
    model = monai_uq.open_model(bundle, **options, **{"tolerance": 0} if bundle == "stroke_lesion_uq" else {})
    assert model.mixed_precision
    if bundle == "stroke_lesion_uq":
        # Half precision is very slow where it is pretended.
        model.preprocessing.transforms += (CenterSpatialCropd("image", 14),)
    if bundle == "cardiac_contour_ppca":
        # Barely trained weights find no ventricle by themselves.
        model.inferer.locate = False
    case = model.cases_to_score(data, "test").cases[0]
    fit = CalibrationRunner(model, num_copies=1)(case)
    assert fit.calibration_note()
    assert len(fit.copies) == 1
    summary = run_task(monai_uq.EvaluateTask(model, tmp_path / "scored"), [case]).summary
    assert 0 <= summary["mean_dice"] <= 1
    unlabelled = {name: value for name, value in case.items() if name != "label"}
    assert count_waits(lambda: monai_uq.PredictTask(model, tmp_path / "one").runner(unlabelled).row) < MOST_WAITS


@pytest.mark.parametrize("through", ["predict", "overlay"])
def test_anyones_bundle(through, cuda, tmp_path):
    root = write_bundle(
        tmp_path / "bundle", "no_activation", {"evaluator::device": "cuda", "network": "$@network_def.to('cuda')"}
    )
    config = root / "configs" / "inference.json"
    if through == "predict":
        image = json.loads(config.read_bytes())["dataset"]["data"][0]["image"]
        monai_uq.predict(root, image, tmp_path / "out", device="cuda")
    else:
        main(["overlay", str(root), "--output", str(tmp_path / "overlay.json")])
        run(
            config_file=[str(config), str(tmp_path / "overlay.json")],
            output_dir=str(tmp_path / "out"),
            bundle_root=str(root),
        )
    assert load(next(tmp_path.rglob("*_epistemic.nii.gz"))).max() > 0


def pipeline(tmp_path, num_classes):
    steps = [LoadImaged("image", ensure_channel_first=True), Spacingd("image", 1.5), NormalizeIntensityd("image")]
    network = dropout_net(out_channels=num_classes).cuda()
    model = monai_uq.open_model(network, Compose(steps), SlidingWindowInferer(8), num_samples=3, amp=True)
    return model, save(tmp_path / "a.nii.gz", noise(20, 18, 14))


def same_maps(first, second, tolerance):
    for name in ("aleatoric", "epistemic"):
        np.testing.assert_allclose(
            *(load(run.output_dir / "a" / f"a_{name}.nii.gz") for run in (first, second)), atol=tolerance
        )


def test_the_top_classes_of_a_large_scan(cuda, tmp_path, monkeypatch):
    model, image = pipeline(tmp_path, 17)
    dense = monai_uq.predict(model, image, tmp_path / "dense")
    monkeypatch.setattr("monai_uq.models.pipeline.MAX_DENSE_VALUES", 0)
    same_maps(dense, monai_uq.predict(model, image, tmp_path / "top"), 0.01)


def test_maps_that_the_gpu_cannot_invert_are_inverted_on_the_cpu(cuda, tmp_path, monkeypatch):
    model, image = pipeline(tmp_path, 3)
    roomy, resample = monai_uq.predict(model, image, tmp_path / "roomy"), WayBack.resample

    def without_room(way_back, values):
        if values.is_cuda:
            raise torch.OutOfMemoryError
        return resample(way_back, values)

    monkeypatch.setattr(WayBack, "resample", without_room)
    same_maps(roomy, monai_uq.predict(model, image, tmp_path / "tight"), 1e-5)


def test_full_precision_turns_tf32_off(organ_data, cuda, tmp_path):
    model, seen = monai_uq.open_model("hippocampus_uq", amp=False, num_samples=2), []
    model.network.register_forward_hook(
        lambda _, __, output: seen.append((torch.backends.cudnn.allow_tf32, output.dtype))
    )
    model.predict(model.load({"case": "a", "image": str(next(organ_data.glob("imagesTr/*")))}))
    assert set(seen) == {(False, torch.float32)}
    assert torch.backends.cudnn.allow_tf32
