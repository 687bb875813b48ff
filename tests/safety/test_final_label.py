"""The table describes the label that the user gets, and the mathematics holds in the files that are written."""

import json
import math
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import dropout_net, load, noise, oblique_affine, read_table, refusal, run_bundle, same_row, save
from monai import transforms as mt
from PIL import Image
from pipelines import AFFINE, Threshold, block, drop_in, loading, predicted
from scipy import ndimage
from scipy.special import entr

import monai_uq
from monai_uq.metrics.overlap import dice
from monai_uq.transforms.items import result_of


def cubes(with_second=True):
    volume = np.full((40, 32, 24), 0.1, np.float32)
    volume[3:18, 3:18, 3:18], volume[26:36, 18:28, 6:16] = 1, 1 if with_second else 0.1
    return ndimage.gaussian_filter(volume, 0.4)


def saver(folder, **options):
    return mt.SaveImaged("pred", output_dir=folder, output_postfix="mine", print_log=False, **options)


def test_a_removed_piece_leaves_the_volume_the_interval_and_the_confidence(tmp_path):
    def largest(_):
        return [mt.AsDiscreted("pred", argmax=True), mt.KeepLargestConnectedComponentd("pred"), saver(tmp_path)]

    rows = [drop_in(save(tmp_path / "a.nii", cubes(both)), tmp_path, postprocess=largest) for both in (True, False)]
    assert rows[0]["volume_ml_1"] == pytest.approx(3.375)
    assert rows[0] == same_row(rows[1], rel=1e-4)


POSTPROCESSINGS = {
    "threshold": lambda pre: [
        mt.Activationsd("pred", softmax=True),
        mt.Invertd("pred", pre, "image", nearest_interp=False),
        mt.Lambdad("pred", lambda prob: (prob[1:] > 0.9).float()),
    ],
    "one-hot": lambda pre: [mt.AsDiscreted("pred", argmax=True, to_onehot=2), mt.Invertd("pred", pre, "image")],
    "the network's grid": lambda pre: [mt.AsDiscreted("pred", argmax=True)],
    "renumbered": lambda pre: [mt.AsDiscreted("pred", argmax=True), mt.MapLabelValued("pred", [1], [5])],
}


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("name", POSTPROCESSINGS)
def test_the_volume_is_that_of_the_saved_label(tmp_path, name, resample):
    def postprocess(preprocessing):
        return [*POSTPROCESSINGS[name](preprocessing), saver(tmp_path, resample=resample), mt.DeleteItemsd("pred")]

    steps = [mt.Orientationd("image", "PIR", labels=None), mt.Spacingd("image", (1.3, 1.3, 1.3))]
    row = drop_in(save(tmp_path / "a.nii", cubes(), oblique_affine()), tmp_path, steps, postprocess)
    saved = nib.load(tmp_path / "a" / "a_mine.nii.gz")
    mask, value = (
        saved.get_fdata()[..., 1] if name == "one-hot" else saved.get_fdata(),
        5 if name == "renumbered" else 1,
    )
    volume = np.count_nonzero(mask) * abs(np.linalg.det(saved.affine)) / 1000
    assert row[f"volume_ml_{value}"] == pytest.approx(volume, rel=1e-5)
    assert 0 < row[f"volume_ml_{value}_spread"] < volume * 0.2
    assert 0.99 < row["confidence"] <= 1


def test_overlapping_channels_that_are_merged_into_values_are_measured_by_value(tmp_path):
    class Nested(Threshold):
        def forward(self, image):
            return super().forward(image)[:, 1:] - torch.tensor([0, 20.0]).view(1, 2, 1, 1, 1)

    def merge(_):
        return [mt.Lambdad("pred", lambda logits: torch.where(logits[1:] > 0, 4, 2 * (logits[:1] > 0)))]

    volume = block()
    volume[8:11, 19:24, 6:9] = 2
    path = save(tmp_path / "a.nii", volume)
    row = drop_in(path, tmp_path, postprocess=merge, network=Nested(), sampling={"activation": "sigmoid"})
    assert (row["volume_ml_2"], row["volume_ml_4"], row["confidence"]) == pytest.approx((0.435, 0.045, 1))


def test_a_resized_picture_has_one_count(tmp_path):
    picture = 255 * (ndimage.gaussian_filter(noise(90, 70), 2) > 100)
    Image.fromarray(picture.astype(np.uint8)).save(tmp_path / "a.png")
    row = drop_in(tmp_path / "a.png", tmp_path, [mt.ScaleIntensityd("image"), mt.Resized("image", (48, 48))])
    assert row["pixels_1"] == load(tmp_path / "a" / "a_seg.nii.gz").sum()


def test_a_bundles_table_follows_a_step_that_is_added_after_the_measures(organ_weights, organ_data, tmp_path):
    cut = "$monai.transforms.Lambdad('seg', lambda seg: seg * (seg == 1))"
    steps = {"postprocessing": cut, "num_samples": 2, "checkpoint": organ_weights}
    run_bundle("hippocampus_uq", "inference", "evaluate", dataset_dir=organ_data, output_dir=tmp_path, **steps)
    (row,), (scores,) = read_table(tmp_path / "cases.csv"), read_table(tmp_path / "scores.csv")
    seg = load(tmp_path / row["case"] / f"{row['case']}_seg.nii.gz")
    assert [float(row[f"volume_ml_{k}"]) for k in (1, 2)] == pytest.approx([(seg == 1).sum() / 1000, 0])
    assert (float(scores["dice_2"]), float(row["confidence_2"])) == (0, 0)


@pytest.mark.parametrize("seed", range(12))
def test_the_written_maps_add_up_under_any_resampling(tmp_path, seed):
    rng = np.random.default_rng(seed)
    classes, activation = [(2, "softmax"), (3, "softmax"), (3, "sigmoid"), (11, "softmax")][seed % 4]
    reduction = ["summary", "trace", "diagonal"][seed // 4]
    steps = [
        mt.Spacingd("image", rng.uniform(1, 3, 3).tolist()),
        mt.Rotated("image", rng.uniform(-0.3, 0.3, 3).tolist()),
        mt.Resized("image", rng.integers(6, 14, 3).tolist()),
        mt.CenterSpatialCropd("image", 7),
    ]
    path, network = (
        save(tmp_path / "a.nii", noise(12, 10, 9) / 5 - 20, oblique_affine()),
        dropout_net(out_channels=classes),
    )
    options = {"network": network, "sampling": {"activation": activation, "entropy": True}, "reduction": reduction}
    steps = [steps[index] for index in sorted(rng.permutation(4)[:3])]
    drop_in(path, tmp_path / "all", steps, **options)
    drop_in(path, tmp_path / "few", steps, maps=["aleatoric"], **options)
    maps = {path.name[2:-7]: load(path) for path in (tmp_path / "all" / "a").iterdir()}
    p = maps["prob"].astype(float)
    total = (
        p * (1 - p)
        if reduction == "diagonal"
        else (p * (1 - p)).sum(axis=3) / (1 + (reduction == "summary" and classes == 2))
    )
    np.testing.assert_allclose(maps["aleatoric"] + maps["epistemic"], total, atol=2e-6)
    np.testing.assert_allclose(load(tmp_path / "few" / "a" / "a_aleatoric.nii.gz"), maps["aleatoric"], atol=2e-6)
    entropy = entr(p).sum(axis=3) if activation == "softmax" else entr(p) + entr(1 - p)
    np.testing.assert_allclose(maps["predictive_entropy"], entropy, atol=1e-5)
    np.testing.assert_allclose(maps["expected_entropy"] + maps["mutual_information"], entropy, atol=1e-5)
    assert min(map_.min() for map_ in maps.values()) >= 0 < maps["epistemic"].max()


def test_an_organ_keeps_its_volume_interval_and_confidence_at_any_voxel_size(tmp_path):
    # At this rate the noise is symmetric. A skewed probability crosses 0.5 elsewhere once it is interpolated.
    rows, network = [], Threshold(1.6)
    network.dropout.p = 0.5
    for size in (1, 0.5, 0.35, 0.8):
        places = np.moveaxis(np.indices([round(30 / size)] * 3), 0, -1) * size
        ball = 0.5 + 0.4 * np.tanh(9.3 - np.linalg.norm(places - (14.2, 14.6, 15.1), axis=-1))
        path = save(tmp_path / f"{size}.nii", ball.astype(np.float32), np.diag([size] * 3 + [1]))
        rows.append(drop_in(path, tmp_path / str(size), [mt.Spacingd("image", (1, 1, 1))], network=network))
    for row in rows[1:]:
        assert row["volume_ml_1"] == pytest.approx(rows[0]["volume_ml_1"], rel=0.02)
        assert row["confidence"] == pytest.approx(rows[0]["confidence"], abs=0.005)
        assert row["volume_ml_1_spread"] == pytest.approx(rows[0]["volume_ml_1_spread"], rel=0.15)


def evaluated(tmp_path, volumes, truths, steps, calibrates=True):
    """The scores of each case, and the temperature of a calibration on them."""
    for number, (volume, truth) in enumerate(zip(volumes, truths, strict=True)):
        save(tmp_path / "data" / "images" / f"{number}.nii", volume, AFFINE)
        save(tmp_path / "data" / "labels" / f"{number}.nii", truth, AFFINE)
    model = monai_uq.open_model(Threshold(), mt.Compose([loading(), *steps]), num_samples=4)
    out = monai_uq.evaluate(model, tmp_path / "data", tmp_path / str(len(steps))).output_dir
    scores = SimpleNamespace(rows=pd.read_csv(out / "scores.csv").to_dict("records"))
    if calibrates:
        path = monai_uq.calibrate(model, tmp_path / "data", out / "fit", 0.5, confidence=0.5, num_copies=0).calibration
        scores.temperature = json.loads(path.read_bytes())["probabilities"]["temperature"]
    return scores


def test_scores_compare_in_world_space(tmp_path):
    truth = np.roll(block() > 0.5, 2, axis=1).astype(np.float32)
    volume = ndimage.gaussian_filter(block(), 0.5)
    stored = evaluated(tmp_path, [volume], [truth], [])
    turn = mt.Orientationd("image", "RPS", labels=None)
    finer = mt.Spacingd("image", (0.4, 0.4, 1.25))
    turned, resampled = (evaluated(tmp_path, [volume], [truth], steps) for steps in ([turn], [turn, finer]))
    assert stored.rows[0]["dice_1"] == pytest.approx(dice(volume > 0.5, truth > 0))
    assert turned.rows[0]["dice_1"] == stored.rows[0]["dice_1"]
    assert turned.temperature == pytest.approx(stored.temperature, rel=0.01)
    assert resampled.rows[0]["dice_1"] == pytest.approx(stored.rows[0]["dice_1"], abs=0.02)


def test_rightly_empty_scans_count_in_every_ranking(tmp_path):
    nothing, lesion = np.full((32, 32, 20), 0.1, np.float32), (block() > 0.5).astype(np.float32)
    faint = 0.1 + 0.4 * lesion
    rows = evaluated(tmp_path, [nothing, faint], [0 * lesion, lesion], [], calibrates=False).rows
    rows = [{name: score for name, score in row.items() if name != "case"} for row in rows]
    assert [rows[0][name] for name in ("confidence", "mean_dice", "filtered_dice_score")] == pytest.approx([1, 1, 1])
    summary = json.loads((tmp_path / "0" / "summary.json").read_bytes())
    assert (summary["spearman"], summary["mean_dice"]) == pytest.approx((1, (1 + rows[1]["mean_dice"]) / 2))


def test_a_structure_that_the_postprocessing_removes_whole_is_not_trusted(tmp_path):
    def remove(_):
        return [mt.AsDiscreted("pred", argmax=True), mt.RemoveSmallObjectsd("pred", 1000)]

    row = drop_in(save(tmp_path / "a.nii", block()), tmp_path, postprocess=remove)
    assert (row["volume_ml_1"], row["confidence"]) == (0, 0)


def test_a_label_that_is_interpolated_on_its_way_back_counts_as_rounded(tmp_path):
    def strict(preprocessing):
        first = mt.Lambdad("pred", lambda logits: (logits[1:] > 9).float())
        return [first, mt.Invertd("pred", preprocessing, "image", nearest_interp=False), saver(tmp_path)]

    row = drop_in(save(tmp_path / "a.nii", cubes()), tmp_path, [mt.Spacingd("image", (1.7,) * 3)], strict)
    assert row["volume_ml_1"] == pytest.approx(load(tmp_path / "a" / "a_mine.nii.gz").round().sum() / 1000)


def test_a_picture_that_its_saver_resizes_is_counted_as_saved(tmp_path):
    Image.fromarray((255 * block((40, 36))).astype(np.uint8)).save(tmp_path / "a.png")

    def as_png(_):
        return [
            mt.AsDiscreted("pred", argmax=True),
            saver(tmp_path, output_ext=".png", resample=True, output_dtype=np.uint8),
        ]

    row = drop_in(tmp_path / "a.png", tmp_path, [mt.ScaleIntensityd("image"), mt.Resized("image", (18, 20))], as_png)
    assert row["pixels_1"] == np.asarray(Image.open(tmp_path / "a" / "a_mine.png")).sum() > 50


@pytest.mark.parametrize("postprocess", [None, lambda _: [mt.AsDiscreted("pred", argmax=True)]])
def test_a_step_of_ones_own_that_halves_the_image_keeps_its_volume_and_interval(tmp_path, postprocess):
    halve = mt.Lambdad("image", lambda image: image[:, ::2], inv_func=lambda image: image.repeat_interleave(2, dim=1))
    path = save(tmp_path / "a.nii", block(), AFFINE)
    row = drop_in(path, tmp_path, [halve], postprocess)
    assert (row["volume_ml_1"], row["volume_ml_1"] + row["volume_ml_1_spread"]) == pytest.approx(
        (0.768, 0.768 + 0.0016 * math.sqrt(0.01 / 0.1)), rel=1e-5
    )


def test_a_single_slice_may_be_squeezed(tmp_path):
    path = save(tmp_path / "a.nii", block((32, 32))[..., None], AFFINE)
    row = drop_in(path, tmp_path, [mt.SqueezeDimd("image", dim=-1)])
    seg = nib.load(tmp_path / "a" / "a_seg.nii.gz")
    assert (row["volume_ml_1"], seg.get_fdata().sum()) == pytest.approx((0.128, 80))
    np.testing.assert_allclose(seg.affine, AFFINE, atol=1e-5)


def test_ones_own_saver_never_replaces_the_scan(tmp_path):
    path = save(tmp_path / "a.nii.gz", block())
    onto_input = mt.SaveImaged("pred", output_dir=tmp_path, output_postfix="", separate_folder=False)
    steps = [mt.AsDiscreted("pred", argmax=True), onto_input]
    assert "is an input of this run" in refusal(drop_in, path, tmp_path / "maps", postprocess=lambda _: steps)
    np.testing.assert_array_equal(load(path), block())


def test_the_filtered_dice_scores_our_maps(tmp_path):
    preprocessing = mt.Compose([loading()])
    item = predicted(save(tmp_path / "a.nii", noise(9, 8, 7) / 5 - 20), preprocessing, dropout_net())
    item = monai_uq.UnpackUncertaintyd()(item | {"label": torch.zeros(1, 9, 8, 7)})
    expected = (item["aleatoric"] + item["epistemic"])[0].as_tensor() / (2 / 3)
    torch.testing.assert_close(result_of(item).comparison.of_maps[0].labels_and_doubt[1], expected)
