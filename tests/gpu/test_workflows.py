"""Training, calibrating and predicting with each kind of model, through the public commands."""

import json

import numpy as np
import pytest
import torch
from foreign_bundles import write_bundle
from gpu_runs import (
    HALF_ON_THE_GPU,
    assert_ran_on_the_gpu,
    assert_tempered,
    assert_variances_add_up,
    maps_of,
)
from helpers import (
    TINY_HIPPOCAMPUS,
    TINY_PICTURES,
    TINY_STROKE,
    TINY_SURFACE,
    dropout_net,
    load,
    noise,
    read_table,
    run_bundle,
    save,
)
from monai.bundle import run
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from monai.transforms import AsDiscreted, Compose, Invertd, LoadImaged, Spacingd
from scan_files import write_series
from studies import AFFINE, write_study

import monai_uq
from monai_uq.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:The values all lie")]

BUNDLES = {
    "hippocampus_uq": ("organ_data", TINY_HIPPOCAMPUS),
    "lung_nodule_uq": ("picture_data", TINY_PICTURES),
    "stroke_lesion_uq": ("lesion_data", TINY_STROKE),
    "hippocampus_surface_ppca": ("organ_data", TINY_SURFACE | {"subdivisions": 1}),
    "cardiac_contour_ppca": ("heart_data", TINY_SURFACE),
}
# What two patients can promise.
FEW_PATIENTS = {"level": 0.5, "confidence": 0.5, "num_copies": 0}
# Of one case, from its image to its files. Adaptive sampling would also wait for each batch of windows.
MOST_WAITS = 150


@pytest.mark.parametrize("bundle", BUNDLES)
def test_each_bundle_trains_and_is_scored(bundle, request, tmp_path):
    data, tiny = request.getfixturevalue(BUNDLES[bundle][0]), BUNDLES[bundle][1] | {"max_epochs": 1}
    layers_seen, out = request.getfixturevalue("layers_seen"), tmp_path / "out"
    run_bundle(bundle, "train", dataset_dir=data, output_dir=tmp_path / "training", **tiny)
    assert_ran_on_the_gpu(tmp_path / "training", "training_run.json")
    options = {"dataset_dir": data, "checkpoint": tmp_path / "training" / "model.pt", "num_samples": 2}
    # Barely trained surfaces still enclose something, so they can be calibrated, unlike barely trained voxels.
    is_calibrated = bundle.endswith("ppca")
    if is_calibrated:
        options |= {"diameter": True, "figures": False} | ({"locate": False} if "cardiac" in bundle else {})
        run_bundle(
            bundle, "inference", "calibrate", output_dir=tmp_path / "fit", section="test", **options, **FEW_PATIENTS
        )
        options |= {"calibration": tmp_path / "fit" / "calibration.json", "margins": True}
    layers_seen.clear()
    run_bundle(bundle, "inference", "evaluate", output_dir=out, num_outlines=1, **options)
    assert_ran_on_the_gpu(out)
    assert HALF_ON_THE_GPU in layers_seen
    assert {device for device, _ in layers_seen} == {"cuda"}
    row = read_table(out / "structures.csv")[0]
    assert "outline_1" in maps_of(out, row["case"])
    if is_calibrated:
        assert row["calibrated"] == "True"
        assert float(row["diameter_mm_high"]) > float(row["diameter_mm"])
        assert f"outer_{row['label']}" in maps_of(out, row["case"])
    else:
        assert_variances_add_up(out, row["case"])


def test_a_cross_validation(picture_data, layers_seen, tmp_path):
    quick = TINY_PICTURES | {"max_epochs": 1, "steps_per_epoch": 30, "learning_rate": 0.03, "num_folds": 2}
    words = [str(word) for name, value in (quick | FEW_PATIENTS).items() for word in (f"--{name}", value)]
    main(["cross-validate", "lung_nodule_uq", str(picture_data), "--output_dir", str(tmp_path), *words])
    assert_ran_on_the_gpu(tmp_path / "fold_1", "training_run.json")
    assert_ran_on_the_gpu(tmp_path)
    layers_seen.clear()
    data, out = monai_uq.write_picture_phantoms(tmp_path / "new", 1, seed=3), tmp_path / "out"
    assert monai_uq.evaluate("lung_nodule_uq", data, out, checkpoint=tmp_path / "model.pt").rows[0]["calibrated"]
    assert {device for device, _ in layers_seen} == {"cuda"}
    assert HALF_ON_THE_GPU in layers_seen
    assert_tempered(out)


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


def brightness_network(num_classes, seed=0):
    """Gives class k where the image is near k, as in ``write_study``, with some noise from its dropout."""
    network, classes = (
        dropout_net(out_channels=num_classes, rate=0.1, kernel_size=1, seed=seed),
        torch.arange(num_classes),
    )
    with torch.no_grad():
        network[0].weight.fill_(1)
        network[0].bias.uniform_(0, 0.05)
        network[-1].weight.copy_(classes.view(-1, 1, 1, 1, 1) / 2)
        network[-1].bias.copy_(-2 * classes**2)
    return network.cuda()


def pipeline(network, **options):
    steps = Compose([LoadImaged("image", ensure_channel_first=True), Spacingd("image", 1.4)])
    postprocessing = Compose([AsDiscreted("pred", argmax=True), Invertd("pred", steps, "image")])
    return monai_uq.open_model(network, steps, SlidingWindowInferer((13, 15, 12)), postprocessing, amp=True, **options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Labelled cases to calibrate on, and one other."""
    root = tmp_path_factory.mktemp("study")
    return write_study(root / "labelled", range(2)), write_study(root / "new", [3])


def calibrate(model, study, tmp_path, **options):
    return monai_uq.calibrate(model, study[0], tmp_path / "fit", **FEW_PATIENTS | options).calibration


def same_maps(first, second, tolerance):
    for name in ("aleatoric", "epistemic"):
        np.testing.assert_allclose(
            *(load(folder / "case03" / f"case03_{name}.nii.gz") for folder in (first, second)), atol=tolerance
        )


@pytest.mark.parametrize(
    "source",
    [{"num_samples": 2, "tolerance": 0.08}, {"source": "augmentation", "flip_axes": [0], "num_samples": 2}, {}],
)
def test_each_source_of_samples_gives_every_calibrated_output(source, study, layers_seen, tmp_path):
    network = brightness_network(3) if source else [brightness_network(3, seed) for seed in range(2)]
    outputs = {"num_outlines": 1, "margins": True, "diameter": True, "lesions": True, "entropy": True}
    model = pipeline(network, unions={"both": [1, 2]}, **source, **outputs)
    calibration = calibrate(model, study, tmp_path, num_copies=0 if source else 1)
    (row,) = monai_uq.evaluate(model, study[1], tmp_path / "out", calibration).rows
    assert HALF_ON_THE_GPU in layers_seen
    assert row["calibrated"]
    assert row["volume_ml_1+2_low"] < row["volume_ml_1+2"] < row["volume_ml_1+2_high"]
    assert_tempered(tmp_path / "out")
    assert_variances_add_up(tmp_path / "out", "case03")
    assert {"outline_1", "inner_1", "outer_2", "mutual_information"} <= maps_of(tmp_path / "out", "case03")
    assert float(read_table(tmp_path / "out" / "structures.csv")[0]["diameter_mm_high"]) > 0
    assert read_table(tmp_path / "out" / "lesions.csv")


def test_a_dicom_series_gets_its_segmentation(study, layers_seen, tmp_path):
    # Beside pydicom 2, highdicom is found and fails on import.
    pydicom = pytest.importorskip("pydicom", minversion="3")
    pytest.importorskip("highdicom")
    series = write_series(tmp_path / "scan", load(study[1] / "labels" / "case03.nii.gz").astype(np.int16), AFFINE)
    model = monai_uq.open_model(brightness_network(3), num_samples=2, amp=True)
    monai_uq.predict(model, series, tmp_path / "out", formats=["nifti", "dicom"])
    assert HALF_ON_THE_GPU in layers_seen
    segments = pydicom.dcmread(tmp_path / "out" / "scan" / "scan_seg.dcm").pixel_array
    assert segments.sum() == (load(tmp_path / "out" / "scan" / "scan_seg.nii.gz") > 0).sum() > 0


def test_the_top_classes_of_a_large_scan_take_the_temperature(study, layers_seen, tmp_path, monkeypatch):
    model = pipeline(brightness_network(17), num_samples=3, always_present=[1], num_outlines=1)
    calibration = calibrate(model, study, tmp_path)
    monai_uq.evaluate(model, study[1], tmp_path / "dense", calibration)
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
    # Every class would go through the inferer's call.
    monkeypatch.setattr(monai_uq.MCDropoutInferer, "__call__", None)
    monai_uq.evaluate(model, study[1], tmp_path / "top", calibration)
    assert HALF_ON_THE_GPU in layers_seen
    assert_tempered(tmp_path / "top")
    same_maps(tmp_path / "dense", tmp_path / "top", 0.01)


def test_the_cpu_finishes_a_calibrated_case_whenever_the_memory_runs_out(study, cuda, tmp_path, monkeypatch, caplog):
    model = pipeline(brightness_network(3), num_samples=2, entropy=True)
    calibration, images = calibrate(model, study, tmp_path), study[1] / "images"
    resample, room = torch.nn.functional.grid_sample, 1000

    def within_room(input, *args, **options):
        nonlocal room
        room -= input.is_cuda
        if input.is_cuda and room < 0:
            raise torch.OutOfMemoryError
        return resample(input, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "grid_sample", within_room)
    monai_uq.predict(model, images, tmp_path / "roomy", calibration)
    # The GPU resamples the label, the probabilities, the two variances and the three entropies.
    calls_a_map = (1000 - room) // 7
    for num_maps in (0, 1, 3, 5):
        room, out = num_maps * calls_a_map, tmp_path / str(num_maps)
        caplog.clear()
        assert monai_uq.predict(model, images, out, calibration).rows[0]["calibrated"]
        assert "The GPU's memory ran out" in caplog.text
        same_maps(tmp_path / "roomy", out, 1e-5)


def test_the_drop_in_applies_a_calibration(study, layers_seen, tmp_path):
    steps = Compose([LoadImaged("image", ensure_channel_first=True), Spacingd("image", 1.4)])
    network, inferer = brightness_network(3), monai_uq.MCDropoutInferer(2, SlidingWindowInferer(16), seed=0)
    model = monai_uq.open_model(network, steps, inferer)
    calibration = calibrate(model, study, tmp_path)
    monai_uq.evaluate(model, study[1], tmp_path / "handed_over", calibration)
    assert_tempered(tmp_path / "handed_over")
    saver = monai_uq.SaveUncertaintyd(steps, tmp_path / "maps", calibration=calibration, network=network)
    loader = DataLoader(Dataset([{"image": study[1] / "images" / "case03.nii.gz"}], steps))
    layers_seen.clear()
    SupervisedEvaluator("cuda", loader, network, inferer=inferer, postprocessing=saver).run()
    saver.write_report()
    assert {device for device, _ in layers_seen} == {"cuda"}
    assert read_table(tmp_path / "maps" / "cases.csv")[0]["calibrated"] == "True"
    same_maps(tmp_path / "handed_over", tmp_path / "maps", 1e-4)


def test_a_case_seldom_waits_for_the_gpu(study, cuda, tmp_path):
    model = pipeline(brightness_network(3), num_samples=4)
    calibration = calibrate(model, study, tmp_path)
    assert cuda(lambda: monai_uq.predict(model, study[1] / "images", tmp_path / "out", calibration)) < MOST_WAITS


def test_full_precision_turns_tf32_off(cuda, tmp_path):
    model, seen = monai_uq.open_model("hippocampus_uq", amp=False, num_samples=2), []
    for fold in model.network.modules():
        if isinstance(fold, monai_uq.DropoutUNet):
            fold.register_forward_hook(lambda _, __, out: seen.append((torch.backends.cudnn.allow_tf32, out.dtype)))
    monai_uq.predict(model, save(tmp_path / "a.nii", noise(8, 8, 8)), tmp_path / "out")
    assert set(seen) == {(False, torch.float32)}
    assert torch.backends.cudnn.allow_tf32
