"""Fewer passes and many classes for an nnU-Net, against plain references and nnU-Net's own predictor."""

import itertools
import json
from collections import Counter

import nibabel as nib
import numpy as np
import pytest
import torch
from hand_set_nnunet import image_of, write_nnunet
from helpers import load, read_table, refusal
from scipy.ndimage import gaussian_filter
from studies import write_study

import monai_uq
from monai_uq.cli import main
from monai_uq.models.nnunet_passes import Agreement, spread_passes, window_cores

PATCH = [8, 10, 12]
LABEL_MANAGER = "nnunetv2.utilities.label_handling.label_handling.LabelManager"


@pytest.mark.parametrize("axes", [(), (1,), (0, 1), (0, 1, 2)])
@pytest.mark.parametrize("num_folds", range(1, 11))
def test_any_number_of_passes_is_spread_evenly_over_folds_and_mirrors(num_folds, axes):
    passes, num_mirrors = spread_passes(num_folds, axes), 2 ** len(axes)
    assert len(set(passes)) == len(passes) == num_folds * num_mirrors
    assert passes[0].flips == ()
    for count in range(1, len(passes) + 1):
        folds, mirrors = Counter(step.fold for step in passes[:count]), Counter(step.flips for step in passes[:count])
        for uses, number in ((folds, num_folds), (mirrors, num_mirrors)):
            assert len(uses) == min(count, number)
            assert max(uses.values()) - min(uses.values()) <= 1
        for axis in axes:
            assert abs(sum(axis + 2 in step.flips for step in passes[:count]) - count / 2) <= 1


def test_the_cores_cover_the_image_and_hold_the_voxels_nearest_to_each_centre():
    starts, size = [0, 4, 9, 13], 10
    cores = window_cores([(3, slice(start, start + size), slice(0, 6)) for start in starts])
    distances = np.abs(np.arange(23)[:, None] + 0.5 - (np.array(starts) + size / 2))
    for index, (start, (along, across)) in enumerate(zip(starts, cores, strict=True)):
        nearest = np.flatnonzero(distances[:, index] == distances.min(axis=1))
        assert (list(range(start + along.start, start + along.stop)), across) == (nearest.tolist(), slice(0, 6))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("num_own_voxels", "num_shared", "logit", "expected"),
    [(0, 0, 9, 2), (0, 10, 9, 2), (0, 10, 1, 5), (1, 19, 9, 5), (1, 9, 9, 10), (1, 4, 9, 15), (1, 0, 9, None)],
)
def test_a_window_gets_more_passes_the_less_they_agree(activation, num_own_voxels, num_shared, logit, expected):
    """Each pass marks the shared voxels and others of its own, so their Dice loss is own / (own + shared)."""
    agreement, spent = Agreement(activation, 0.08, 5), None
    for index in range(40):
        foreground = torch.full((100,), -float(logit))
        foreground[:num_shared] = foreground[50 + index : 50 + index + num_own_voxels] = logit
        channels = [foreground] if activation == "sigmoid" else [torch.zeros(100), foreground]
        agreement.update(torch.stack(channels)[None])
        if agreement.is_enough:
            spent = index + 1
            break
    assert spent == expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    return write_nnunet(tmp_path_factory.mktemp("nnunet"), (3,), PATCH, [1, 1, 1], 3, (0, 1, 2))


def write_scan(folder, channels, affine):
    folder.mkdir(exist_ok=True)
    for index, channel in enumerate(channels):
        nib.save(nib.Nifti1Image(channel.astype(np.float32), affine), folder / f"scan_{index:04}.nii.gz")
    return folder


def maps_in(folder):
    return {path.name[5:-7]: load(path) for path in folder.glob("scan/*.nii.gz")}


@torch.no_grad()
def plain_reference(model, image, passes):
    """Return the label, probabilities and epistemic variance of an image (X, Y, Z), from a list of all its samples."""
    from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window

    data, network = torch.from_numpy(image.T.copy()).float(), model.predictor.network
    logits, weights = [], []
    for starts in itertools.product(*compute_steps_for_sliding_window(data.shape, PATCH, 0.5)):
        box = [slice(start, start + size) for start, size in zip(starts, PATCH, strict=True)]
        for fold, flips in passes:
            network.load_state_dict(model.predictor.list_of_parameters[fold])
            logits.append(np.zeros((3, *data.shape)))
            logits[-1][(slice(None), *box)] = network(data[(None, None, *box)].flip(flips)).flip(flips)[0]
            weights.append(np.zeros((3, *data.shape)))
            weights[-1][(slice(None), *box)] = compute_gaussian(tuple(PATCH), 1 / 8, 10, device="cpu")
    samples = torch.tensor(np.array(logits)).softmax(dim=1).numpy()
    mean = np.average(samples, 0, weights)
    epistemic = np.average((samples - mean) ** 2, 0, weights).sum(axis=0)
    return np.average(logits, 0, weights).argmax(axis=0).T, mean.T, epistemic.T


@pytest.mark.slow
def test_fewer_passes_give_the_maps_of_just_those_passes(folder, tmp_path, capsys):
    image = np.random.default_rng(0).uniform(0.1, 2, (17, 13, 12))
    images = write_scan(tmp_path / "images", [image], np.eye(4))
    main(["predict", str(folder), str(images), "--output_dir", str(tmp_path / "out"), "--num_samples", "1"])
    assert "3 sample(s) from 3 fold(s) and 1 mirror(s) for each" in capsys.readouterr().err
    maps, passes = maps_in(tmp_path / "out"), [(0, ()), (1, (2, 3, 4)), (2, (2, 3))]
    label, mean, epistemic = plain_reference(monai_uq.open_model(folder), image, passes)
    assert maps.keys() == {"seg", "prob", "aleatoric", "epistemic"}
    np.testing.assert_array_equal(maps["seg"], label)
    np.testing.assert_allclose(maps["prob"], mean, atol=1e-4)
    np.testing.assert_allclose(maps["epistemic"], epistemic, atol=1e-4)


@pytest.mark.slow
def test_a_tolerance_spends_the_passes_where_the_doubt_is(folder, tmp_path):
    """From left to right the scan is empty, holds a clear structure with a soft edge, and is one that may be there."""
    image = np.full((96, 10, 8), -0.5)
    image[36:52], image[52:54], image[78:] = 1, 0.2, np.random.default_rng(0).normal(0.45, 0.02, (18, 10, 8))
    images = write_scan(tmp_path / "images", [image], np.eye(4))
    rows = [
        monai_uq.predict(folder, images, tmp_path / name, **options).rows[0]
        for name, options in {"all": {}, "adaptive": {"tolerance": 0.08}}.items()
    ]
    of_all, adaptive = maps_in(tmp_path / "all"), maps_in(tmp_path / "adaptive")
    spent = adaptive["samples_spent"]
    assert "samples_spent" not in of_all
    np.testing.assert_allclose(spent[:18], 2, atol=0.01)
    np.testing.assert_allclose(spent[42:46], 4, atol=0.01)
    assert 20 < spent[84:].min() <= spent.max() < 24.01
    np.testing.assert_array_equal(adaptive["seg"][:70], of_all["seg"][:70])
    assert rows[1]["confidence"] == pytest.approx(rows[0]["confidence"], abs=0.02)
    total = (adaptive["prob"] * (1 - adaptive["prob"])).sum(axis=3)
    np.testing.assert_allclose(adaptive["aleatoric"] + adaptive["epistemic"], total, atol=1e-5)


def test_windows_that_stop_early_have_on_average_the_variance_and_disagreement_of_all_passes():
    from monai_uq.models.nnunet_pooling import DensePool

    def pooled(samples, is_adaptive):
        pool = DensePool((1, 4, 5), torch.ones(4, 5), 5, is_adaptive, "softmax")
        pool.add((0, slice(0, 4), slice(0, 5)), samples)
        result = pool.result()
        return torch.stack([result.epistemic, result.disagreement])

    samples = 0.3 * torch.randn(5, 1, 3, 4, 5, generator=torch.manual_seed(0))
    of_pairs = [pooled(pair, True) for pair in itertools.combinations(samples, 2)]
    torch.testing.assert_close(torch.stack(of_pairs).mean(dim=0), pooled(samples, False))


@pytest.mark.slow
def test_a_calibration_and_a_run_hold_only_for_their_own_passes(folder, tmp_path):
    def key(**options):
        return json.dumps(monai_uq.open_model(folder, **options).calibration_key())

    assert key() == key(num_samples=8) == key(tolerance=0) == key(amp=False)
    released = monai_uq.Calibration({"source": "mirrors+folds", "num_samples": 24})
    assert not released.differences(json.loads(key()))
    assert released.differences(json.loads(key(tolerance=0.08))) == ["num_samples 24, not 8 per fold, tolerance 0.08"]
    others = [{"num_samples": 1}, {"num_samples": 2}, {"mirror": False}, {"tolerance": 0.08}, {"tolerance": 0.04}]
    assert len({key(), *(key(**options) for options in others)}) == 1 + len(others)

    study, few = write_study(tmp_path / "study"), {"num_samples": 2, "tolerance": 0.08}
    fit = monai_uq.calibrate(folder, study, tmp_path / "fit", level=0.5, confidence=0.5, num_copies=0, **few)
    run = monai_uq.evaluate(folder, study, tmp_path / "out", fit.calibration, **few)
    assert all(row["calibrated"] for row in run.rows)
    for other, named in (({"num_samples": 2}, "not 2 per fold,"), ({}, "not 24")):
        message = refusal(monai_uq.predict, folder, study / "images", tmp_path / "no", fit.calibration, **other)
        assert f"num_samples 2 per fold, tolerance 0.08, {named}" in message

    for name, num_samples in (("repeated", 1), ("repeated", 2), ("fresh", 2)):
        monai_uq.predict(folder, study / "images" / "case00.nii.gz", tmp_path / name, num_samples=num_samples)
    assert read_table(tmp_path / "repeated" / "cases.csv") == read_table(tmp_path / "fresh" / "cases.csv")


@pytest.mark.slow
def test_a_fold_that_stands_in_for_all_takes_as_many_passes(folder):
    for num_samples, expected in ((1, 3), (2, 6), (3, 8)):
        single = monai_uq.open_model(folder, num_samples=num_samples).of_one_fold("1")
        assert f"{expected} sample(s) from 1 fold(s) and {expected} mirror(s)" in single.description


@pytest.mark.slow
def test_passes_that_cannot_be_had_are_refused(folder):
    for count in (0, 9, 1.5):
        assert "has 8 mirror(s) in use" in refusal(monai_uq.open_model, folder, num_samples=count)
    assert "has 1 mirror(s) in use" in refusal(monai_uq.open_model, folder, num_samples=2, mirror=False)
    assert "below 0.25" in refusal(monai_uq.open_model, folder, tolerance=0.3)
    assert "has none to save" in refusal(monai_uq.open_model, folder, folds=[0], num_samples=1, tolerance=0.08)


TURNED = np.array([[0, 0, 0.8, 3], [0, -0.7, 0, 9], [-1.1, 0, 0, -4], [0, 0, 0, 1]])
REORIENTED = {
    "image_reader_writer": "NibabelIOWithReorient",
    "transpose_forward": [1, 2, 0],
    "transpose_backward": [2, 0, 1],
}
# The grid of classes, the window, the scan's affine, the model's other plans, and the options.
# Resampling is exact only where neighbours keep each other's classes, so it gets soft edges and a row of classes.
MANY_CLASSES = {
    "as in training": ((10, 10), PATCH, np.eye(4), {}, {}),
    "turned, resampled and padded": ((20,), [8, 32, 12], TURNED, REORIENTED, {}),
    "thick slices, one pass": ((20,), PATCH, np.diag([0.8, 0.9, 3.5, 1]), {}, {"folds": [1], "mirror": False}),
    "2D, adaptive": ((20,), PATCH[1:], np.diag([0.8, 1.2, 2, 1]), {"mirror_axes": (0, 1)}, {"tolerance": 0.08}),
}


def runner_up_of_a_tie(_, logits):
    """Stand in for nnU-Net's argmax. Both ways hold logits in half precision, whose steps here are up to 0.06."""
    values, classes = torch.as_tensor(logits).float().topk(2, dim=0)
    return classes[1].where(values[0] - values[1] <= 0.125, classes[0]).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", MANY_CLASSES)
def test_many_classes_give_the_same_from_their_likeliest_few(name, tmp_path, monkeypatch, caplog):
    pytest.importorskip("nnunetv2")
    grid, patch, affine, plans, options = MANY_CLASSES[name]
    folder = write_nnunet(tmp_path / "model", grid, patch, [1] * len(patch), noise=0.003, **plans)
    label = np.zeros((22, 19, 9), dtype=int)
    label[3:11, 2:9, 1:6], label[11:18, 4:15, 3:8], label[4:9, 11:17, :4] = 1, 2, 21 if len(grid) == 2 else 3
    channels = gaussian_filter(image_of(label, grid), [0, 1.2, 1.2, 1.2]) + 0.05
    channels[:, -2:] = 0
    images = write_scan(tmp_path / "images", channels, affine)

    # The default keeps every class for longer than the other ways do.
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 2**26 if "tolerance" in options else 0)
    monai_uq.predict(folder, images, tmp_path / "all", **options)
    assert "may differ" not in caplog.text
    monkeypatch.setattr(f"{LABEL_MANAGER}.convert_logits_to_segmentation", runner_up_of_a_tie)
    runner_up = monai_uq.assess(folder, monai_uq.Case("scan", sorted(images.iterdir())), **options).map("seg")[0]
    monkeypatch.setattr("monai_uq.uncertainty.top_classes.MAX_DENSE_VALUES", 0)
    monkeypatch.setattr("monai_uq.models.nnunet.MAX_VALUES_FOR_ITS_LABEL", 0)
    monkeypatch.setattr("monai_uq.models.nnunet_passes._MAX_COPIED", 0)
    monkeypatch.delattr("monai_uq.models.nnunet.DensePool")
    monai_uq.predict(folder, images, tmp_path / "top", **options)
    assert ("may differ" in caplog.text) == ("tolerance" not in options)

    of_all, of_top = maps_in(tmp_path / "all"), maps_in(tmp_path / "top")
    assert of_top.keys() == of_all.keys()
    assert {1, 2} < set(np.unique(of_top["seg"]))
    differs = of_top["seg"] != of_all["seg"]
    np.testing.assert_array_equal(of_top.pop("seg")[differs], runner_up.numpy()[differs])
    for map_name, values in of_top.items():
        # The epistemic variance has the rounding of half precision. The aleatoric also lacks the fifth class.
        np.testing.assert_allclose(values, of_all[map_name], atol=0.04 if map_name == "aleatoric" else 3e-4)
    confidences = [float(read_table(tmp_path / run / "cases.csv")[0]["confidence_2"]) for run in ("all", "top")]
    assert confidences[1] == pytest.approx(confidences[0], abs=0.005)
