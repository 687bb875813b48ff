"""Networks in Python, and anyone's bundle."""

import json

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from foreign_bundles import PIPELINES, write_bundle, write_weights
from helpers import dropout_net, load, noise, oblique_affine, read_table, refusal, same_row, save
from monai import transforms as mt
from monai.bundle import run
from monai.inferers import SlidingWindowInferer
from monai.transforms import Activations, Compose, LoadImaged
from PIL import Image
from pipelines import Threshold, loading
from scan_files import write_dicom
from studies import AFFINE, VOXEL_ML, label_of, write_study

import monai_uq
from monai_uq.cli import main


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


class Nearest(torch.nn.Module):
    """Gives each voxel the class that is nearest to its brightness, in one of several forms."""

    def __init__(self, form="logits", offset=0.0):
        super().__init__()
        self.form, self.classes = form, torch.nn.Parameter(torch.arange(3.0).view(1, 3, 1, 1, 1) + offset)

    def forward(self, image):
        logits = -8 * (image - self.classes) ** 2
        if self.form == "tuple":
            return logits[..., ::2], logits, image
        if self.form == "regions":
            return 16 * (image - self.classes[:, 1:] + 0.5)
        return logits.softmax(dim=1) if self.form == "probabilities" else logits


def seg(folder, case="case00"):
    return load(folder / case / f"{case}_seg.nii.gz")


@pytest.mark.parametrize(
    ("network", "source"),
    [
        (dropout_net(), "10 samples from dropout"),
        (dropout_net(rate=0), "8 samples from augmentation"),
        ([dropout_net(seed=seed) for seed in range(3)], "3 samples from ensemble"),
        (lambda image: torch.cat([image, 1 - image], dim=1), "8 samples from augmentation"),
    ],
)
def test_the_source_is_the_best_that_the_network_allows_and_the_log_says_which(
    study, tmp_path, caplog, network, source
):
    with caplog.at_level("INFO"):
        monai_uq.predict(network, study / "images" / "case00.nii.gz", tmp_path)
    assert f"Model: {source}" in caplog.text
    assert load(tmp_path / "case00" / "case00_epistemic.nii.gz").max() > 0


@pytest.mark.parametrize("form", ["probabilities", "tuple", "scripted"])
def test_a_network_may_return_probabilities_or_a_tuple(study, tmp_path, form):
    networks = [Nearest(form, offset) for offset in (-0.1, 0.1)]
    if form == "scripted":
        networks = [
            torch.jit.trace(Nearest("probabilities", offset), torch.zeros(1, 1, 2, 2, 2)) for offset in (-0.1, 0.1)
        ]
    expected = monai_uq.predict([Nearest(offset=-0.1), Nearest(offset=0.1)], study / "images", tmp_path / "plain").rows
    rows = monai_uq.predict(networks, study / "images", tmp_path / "out", labels=["a", "b"]).rows
    assert rows[0] | {"case": 0} == same_row(expected[0] | {"case": 0}, rel=1e-4)


def test_label_values_and_names_reach_the_file_and_the_tables(study, tmp_path):
    preprocessing = mt.Compose([loading(["image", "label"]), mt.Orientationd(["image", "label"], "SPL", labels=None)])
    model = monai_uq.open_model(
        Nearest(), preprocessing, SlidingWindowInferer(8, overlap=0), labels=["2=liver", "7=tumour"], flip_axes=[]
    )
    monai_uq.predict(model, study / "images", tmp_path)
    assert (seg(tmp_path) == np.array([0, 2, 7])[label_of(0)]).mean() > 0.95
    liver, tumour = read_table(tmp_path / "structures.csv")[:2]
    assert (liver["label"], liver["structure"], tumour["label"], tumour["structure"]) == ("2", "liver", "7", "tumour")
    assert float(tumour["volume_ml"]) == pytest.approx((seg(tmp_path) == 7).sum() * VOXEL_ML)
    assert "holds the label value(s) 1, but the model's are 2=liver, 7=tumour" in refusal(
        monai_uq.evaluate, model, study, tmp_path
    )


def test_sequences_under_keys_of_their_own_come_from_the_columns_of_those_names(study, tmp_path):
    preprocessing = mt.Compose([loading(["t1", "t2"]), mt.ConcatItemsd(["t1", "t2"], "image")])
    (tmp_path / "list.csv").write_text(f"t2,t1\n{study}/images/case01.nii.gz,{study}/labels/case00.nii.gz\n")
    monai_uq.predict(
        lambda image: Nearest()(image[:, :1]), tmp_path / "list.csv", tmp_path, preprocessing=preprocessing
    )
    np.testing.assert_array_equal(load(next(tmp_path.glob("*/*_seg.nii.gz"))), label_of(0))


def test_overlapping_channels_are_calibrated_and_scored_against_masks(tmp_path):
    study = write_study(tmp_path / "study")
    for case in range(3):
        masks = np.stack([label_of(case) > 0, label_of(case) > 1], axis=3)
        save(study / "labels" / f"case{case:02}.nii.gz", masks.astype(np.uint8), AFFINE)
    model = monai_uq.open_model([Nearest("regions", offset) for offset in (-0.1, 0.1)], activation="sigmoid")
    calibration = monai_uq.calibrate(model, study, tmp_path / "fit", 0.5).calibration
    summary = monai_uq.evaluate(model, study, tmp_path / "out", calibration).summary
    ours, true = seg(tmp_path / "out")[..., 0] > 0, label_of(0) > 0
    dice = 2 * (ours & true).sum() / (ours.sum() + true.sum())
    assert float(read_table(tmp_path / "out" / "scores.csv")[0]["dice_1"]) == pytest.approx(dice, rel=1e-5)
    assert 0 < summary["ece"] < 0.1 < 0.6 < summary["error_auroc"]


@pytest.mark.parametrize("shape", [(20, 31), (24, 24)])
@pytest.mark.parametrize(
    "steps",
    [
        [],
        [loading()],
        [loading(reader="PILReader", reverse_indexing=False)],
        [loading(), mt.Resized("image", (62, 72), mode="nearest-exact"), mt.Flipd("image", 0)],
        [mt.LoadImage(ensure_channel_first=True), mt.Flip(1)],
    ],
)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_pictures_outputs_overlay_it_pixel_for_pixel(tmp_path, shape, steps, mode):
    pixels = np.zeros(shape, np.uint8)
    pixels[2:9, 11:22] = 255
    for folder, picture in {"images": Image.fromarray(pixels).convert(mode), "labels": Image.fromarray(pixels)}.items():
        (tmp_path / folder).mkdir()
        picture.save(tmp_path / folder / "a.png")
    network = torch.nn.Sequential(torch.nn.Conv2d(len(mode), 1, 1), torch.nn.Dropout(0.01))
    network[0].weight.data.fill_(0.1 / len(mode))
    network[0].bias.data.fill_(-12.7)
    run = monai_uq.evaluate(
        network, tmp_path, tmp_path / "out", preprocessing=mt.Compose(steps) if steps else None, num_samples=4
    )
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / "a" / "a_seg.png"), pixels > 0)
    np.testing.assert_array_equal(load(tmp_path / "out" / "a" / "a_prob.nii.gz").T > 0.5, pixels > 0)
    assert (run.rows[0]["pixels_1"], run.summary["mean_dice"], run.summary["hd95_pixels_1"]) == (77, 1, 0)


@pytest.mark.filterwarnings("ignore:Flipping axis")
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_bundle_gives_the_label_and_the_row_of_its_overlay_and_stays_as_it_is(pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = write_bundle(tmp_path / "theirs", pipeline, training=[])
    before, images = sorted(bundle.rglob("*")), sorted((bundle / "data").iterdir())
    columns = [f"sequence{number}" for number in range(len(images))]
    (tmp_path / "list.csv").write_text(",".join(["case", *columns]) + "\n" + ",".join(["scan", *map(str, images)]))
    main(["predict", str(bundle), "list.csv", "--output_dir", "ours", "--num_samples", "4"])
    assert sorted(bundle.rglob("*")) == before
    main(["overlay", str(bundle)])
    files = [str(bundle / "configs" / "inference.json"), "theirs_uq.json"]
    run(
        "evaluating" if pipeline == "slices" else "run",
        config_file=files,
        bundle_root=str(bundle),
        output_dir="overlaid",
        uq_num_samples=4,
    )
    np.testing.assert_array_equal(seg(tmp_path / "ours", "scan"), seg(tmp_path / "overlaid", "scan"))
    assert read_table(tmp_path / "ours" / "cases.csv") == read_table(tmp_path / "overlaid" / "cases.csv")


def test_a_bundles_calibration_holds_in_its_overlay(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = write_bundle(tmp_path / "theirs", "no_activation", labels={"0": "background", "1": "liver", "2": "tumour"})
    calibration = monai_uq.calibrate(bundle, study, "fit", 0.5, num_samples=3).calibration
    monai_uq.predict(bundle, bundle / "data", "ours", calibration, num_samples=3)
    assert [row["structure"] for row in read_table(tmp_path / "ours" / "structures.csv")] == ["liver", "tumour"]
    main(["overlay", str(bundle)])
    files = [str(bundle / "configs" / "inference.json"), "theirs_uq.json"]
    run(
        config_file=files,
        bundle_root=str(bundle),
        output_dir="overlaid",
        uq_num_samples=3,
        uq_calibration=str(calibration),
    )
    (row,) = read_table(tmp_path / "overlaid" / "cases.csv")
    assert row["calibrated"] == "True"
    assert [row] == read_table(tmp_path / "ours" / "cases.csv")


def test_a_bundle_never_predicts_without_its_weights_and_its_folds_are_an_ensemble(tmp_path):
    bundle = write_bundle(tmp_path / "theirs", "no_dropout")
    (bundle / "models" / "model.pt").unlink()
    assert "model.pt: no such weights file" in refusal(monai_uq.open_model, bundle)
    unloaded = write_bundle(tmp_path / "other", "no_dropout", {"handlers": []})
    (unloaded / "models" / "model.pt").unlink()
    assert "its config loads no weights" in refusal(monai_uq.open_model, unloaded)
    for fold in range(2):
        write_weights(PIPELINES["no_dropout"][0], bundle / "models" / f"fold{fold}.pt", fold)
    assert "2 samples from ensemble" in monai_uq.open_model(bundle).description


def test_another_dropout_rate_is_neither_resumed_nor_calibrated(study, tmp_path):
    calibration = monai_uq.calibrate(dropout_net(), study, tmp_path / "fit", 0.5, num_samples=2).calibration
    for rate, num_kept in ((0.3, 0), (0.3, 3), (0.5, 0)):
        given = calibration if rate == 0.3 else None
        rows = monai_uq.predict(dropout_net(rate=rate), study, tmp_path / "out", given, num_samples=2).rows
        assert json.loads((tmp_path / "out" / "run.json").read_bytes())["cases"]["kept"] == num_kept
        assert rows[0]["calibrated"] == (rate == 0.3)
    arguments = dropout_net(rate=0.5), study, tmp_path / "out", calibration
    assert "dropout rates [0.3], not [0.5]" in refusal(monai_uq.predict, *arguments, num_samples=2)


def test_the_same_weights_in_other_layers_or_under_another_activation_are_not_calibrated(study, tmp_path):
    calibration = monai_uq.calibrate(dropout_net(), study, tmp_path / "fit", 0.5, num_samples=2).calibration
    changed = dropout_net()
    changed[2] = torch.nn.Tanh()
    for network, options in ((changed, {}), (dropout_net(), {"activation": "sigmoid"})):
        message = refusal(monai_uq.predict, network, study, tmp_path / "out", calibration, num_samples=2, **options)
        assert ("activation softmax, not sigmoid" if options else "other network settings") in message


def test_padding_widens_no_interval_and_a_postprocessing_may_take_arrays(study, tmp_path):
    class UnsureOfZeros(Nearest):
        def forward(self, image):
            return super().forward(image) * (image != 0)

    networks, image = [UnsureOfZeros(offset=offset) for offset in (-0.1, 0.1)], study / "images" / "case00.nii.gz"
    (plain,) = monai_uq.predict(networks, image, tmp_path, postprocessing=mt.AsDiscrete(argmax=True)).rows
    (padded,) = monai_uq.predict(networks, image, tmp_path, preprocessing=mt.SpatialPadd("image", 30)).rows
    assert padded | {"case": 0} == same_row(plain | {"case": 0}, rel=1e-5)
    assert "returns labels" in refusal(monai_uq.open_model, lambda image: Nearest()(image).argmax(1, keepdim=True))


def test_another_threshold_or_window_does_not_fit_a_calibration_and_other_weights_are_refused(study, tmp_path):
    def calibrated(network=None, threshold=0.0, roi_size=8, **options):
        postprocessing = mt.Lambdad("pred", lambda logits: logits[1:] - logits[:1] > threshold)
        return monai_uq.open_model(
            network or Threshold(),
            None,
            SlidingWindowInferer(roi_size, **options),
            postprocessing,
            activation="softmax",
            num_samples=2,
            identity="threshold",
        )

    for case in range(3):
        save(write_study(tmp_path, [case]) / "labels" / f"case{case:02}.nii.gz", np.uint8(label_of(case) > 0), AFFINE)
    calibration, image = (
        monai_uq.calibrate(calibrated(), tmp_path, tmp_path / "fit", 0.5).calibration,
        study / "images" / "case00.nii.gz",
    )
    assert monai_uq.predict(calibrated(sw_batch_size=3), image, tmp_path / "out", calibration).rows[0]["calibrated"]
    for part, change in (
        ("postprocessing", {"threshold": 2.0}),
        ("windows", {"roi_size": 10}),
        ("windows", {"overlap": 0.5}),
    ):
        assert f"other {part}" in refusal(monai_uq.predict, calibrated(**change), image, tmp_path / "out", calibration)
    assert "calibration of another model" in refusal(
        monai_uq.predict, dropout_net(), image, tmp_path / "out", calibration
    )
    assert json.loads((tmp_path / "out" / "run.json").read_bytes())["status"] == "finished"


def test_a_pipelines_own_loader_gets_a_series_in_the_order_of_its_positions(tmp_path):
    voxels, affine = noise(10, 9, 8).round(), oblique_affine()
    write_dicom(tmp_path / "series", voxels, affine)
    # Numbered against their places.
    for path in (tmp_path / "series").iterdir():
        tags = pydicom.dcmread(path)
        tags.InstanceNumber = 3 * int(tags.get("InstanceNumber") or 0) % 8
        tags.save_as(path)
    model = monai_uq.open_model(dropout_net(), LoadImaged("image", ensure_channel_first=True), num_samples=2)
    image = model.load(monai_uq.Case("a", tmp_path / "series")).image
    assert image.meta["filename_or_obj"] == str(tmp_path / "series")
    places = nib.affines.apply_affine(np.linalg.solve(affine, image.affine), np.argwhere(np.ones(image.shape[1:])))
    np.testing.assert_allclose(image.numpy().ravel(), voxels[tuple(places.round().astype(int).T)])


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_transforms_of_arrays_show_the_activation(activation):
    model = monai_uq.open_model(dropout_net(), postprocessing=Compose([Activations(**{activation: True})]))
    assert model.inferer.activation == activation


def test_a_damaged_scan_is_named_although_the_pipelines_own_loader_reads_it(tmp_path):
    (tmp_path / "broken.nii.gz").write_bytes(b"no image")
    model = monai_uq.open_model(dropout_net(), LoadImaged("image", ensure_channel_first=True))
    assert "broken.nii.gz: cannot be read" in refusal(
        monai_uq.predict, model, tmp_path / "broken.nii.gz", tmp_path / "out"
    )
