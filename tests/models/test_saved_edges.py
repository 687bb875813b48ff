import json
import math

import nibabel as nib
import numpy as np
import pytest
from helpers import read_table, refusal, save
from scipy import ndimage

import monai_uq
from monai_uq.metrics.distances import outline_scores

AFFINE = nib.affines.from_matvec(np.diag([0.8, 0.8, 2]), [-4, -3, -2])
LABEL = np.zeros((24, 24, 20), np.uint8)
LABEL[6:16, 6:16, 5:15], LABEL[8:14, 8:14, 7:13], LABEL[9:12, 9:12, 8:11] = 1, 3, 2
REGIONS = {"core": [2, 3], "whole": [1, 2, 3], "enhancing": [2]}
NESTED = np.stack([np.isin(LABEL, values) for values in REGIONS.values()], axis=3).astype(np.uint8)


def write(root, prediction, label=LABEL, affine=AFFINE, case="a"):
    save(root / f"data/images/{case}.nii.gz", np.random.default_rng(ord(case)).random(LABEL.shape, "f4"), AFFINE)
    save(root / f"data/labels/{case}.nii.gz", label, AFFINE)
    save(root / f"saved/{case}.nii.gz", prediction, affine)


def dices(root, data="data", **options):
    monai_uq.evaluate(root / "saved", root / data, root / "out", **options)
    return {row["structure"]: row["dice"] for row in read_table(root / "out/structures.csv")}


def predicted(root):
    return monai_uq.predict(root / "saved", root / "data/images", root / "out").rows[0]


def moved(*voxels):
    return AFFINE @ nib.affines.from_matvec(np.eye(3), voxels)


@pytest.mark.parametrize("prediction", [NESTED, NESTED * np.float32(0.9)], ids=["masks", "probabilities"])
@pytest.mark.parametrize("described", ["saved", "data"])
def test_nested_channels_are_unions_of_the_values_that_are_listed(tmp_path, prediction, described):
    write(tmp_path, prediction)
    (tmp_path / "data/list.csv").write_text("image,label\nimages/a.nii.gz,labels/a.nii.gz\n")
    assert "which values make up each region" in refusal(dices, tmp_path, labels=list(REGIONS))
    (tmp_path / described / "dataset.json").write_text(json.dumps({"labels": REGIONS}))
    options = {"labels": list(REGIONS)} if described == "data" else {}
    assert dices(tmp_path, "data/list.csv", **options) == dict.fromkeys(REGIONS, "1")


def test_channels_that_only_touch_are_scored_by_value(tmp_path):
    channels = np.stack([value == LABEL for value in (1, 2, 3)], axis=3).astype(np.uint8)
    channels[9, 9, 8] = 1
    write(tmp_path, channels)
    assert [float(dice) for dice in dices(tmp_path).values()] == pytest.approx([1568 / 1569, 1, 378 / 379], abs=1e-6)


def test_a_nested_truth_is_not_scored_against_classes(tmp_path):
    write(tmp_path, LABEL, NESTED)
    assert "regions that lie within each other" in refusal(dices, tmp_path)


@pytest.mark.parametrize(
    ("regions", "order", "outcome"),
    [
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": 2}, [1, 3, 2], None),
        ({"whole": [1, 2, 3], "rim": 1, "core": [2, 3]}, [1, 1, 2], None),
        ({"whole": [1, 2, 3], "core": [2, 3], "enhancing": 2}, [1, 2, 3], "Set that to [1, 3, 2]"),
        (REGIONS, [3, 1, 2], "List each region before those within it"),
    ],
)
def test_the_order_of_regions_must_paint_those_regions(tmp_path, regions, order, outcome):
    write(tmp_path, np.stack([np.isin(LABEL, values) for values in regions.values()], axis=3) * np.float32(0.9))
    (tmp_path / "saved/dataset.json").write_text(json.dumps({"labels": regions, "regions_class_order": order}))
    if outcome:
        assert outcome in refusal(dices, tmp_path)
    else:
        assert dices(tmp_path) == dict.fromkeys(regions, "1")


def test_a_miss_counts_as_the_diagonal_and_every_mean_has_its_count(tmp_path):
    organ = (LABEL > 0).astype(np.uint8)
    write(tmp_path, np.roll(organ, 1, 0), organ)
    write(tmp_path, 0 * organ, organ, case="b")
    summary = monai_uq.evaluate(tmp_path / "saved", tmp_path / "data", tmp_path / "out").summary
    assert summary["hd95_mm_1"] == pytest.approx((0.8 + math.hypot(19.2, 19.2, 40)) / 2)
    assert (summary["hd95_mm_1_cases"], summary["confidence_cases"]) == (2, 0)
    assert all(name.removesuffix("_low") + "_cases" in summary for name in summary if name.endswith("_low"))


@pytest.mark.parametrize("side", [1 - 1e-6, 1, 1 + 2e-7, 1 + 1e-5])
def test_the_surface_dice_counts_boundary_voxels_whatever_the_last_bit(side):
    masks = [LABEL > 0, np.roll(LABEL > 0, (1, 1), (0, 2))]
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
    near = [ndimage.distance_transform_edt(~other, (1, 1, 5))[own] <= 1 for own, other in (edges, edges[::-1])]
    _, overlap = outline_scores(*map(np.flatnonzero, masks), LABEL.shape, (side, side, 5), 1)
    assert overlap == pytest.approx(np.concatenate(near).mean())


def test_a_grid_half_a_voxel_aside_gives_one_label_whatever_the_last_bit(tmp_path):
    scores = []
    for offset in (0.5 - 2e-5, 0.5 + 2e-5):
        write(tmp_path, LABEL[1:], affine=moved(1 + offset, 0, 0))
        scores.append(dices(tmp_path))
    assert scores == [dict.fromkeys(["label 1", "label 2", "label 3"], "1")] * 2


@pytest.mark.parametrize(
    ("prediction", "affine", "message"),
    [
        (LABEL[..., 10], AFFINE, "is a volume"),
        (0 * LABEL[..., 10], AFFINE, "is a volume"),
        (LABEL[:, 10:11] / np.float32(4), moved(0, 10, 0), "is a volume"),
        (0 * LABEL[:4, :4, :4], AFFINE, "covers 0.6% of its image"),
        (LABEL, AFFINE @ np.diag([0.001, 0.001, 0.001, 1]), "covers 0.0% of its image"),
        (0 * LABEL, moved(20, 0, 0), "lies outside its image"),
        (LABEL[5:17, 5:17, 4:16], np.eye(4), "an identity matrix"),
    ],
)
def test_a_prediction_that_has_not_seen_the_scan_is_refused(tmp_path, prediction, affine, message):
    write(tmp_path, prediction, affine=affine)
    assert message in refusal(predicted, tmp_path)


@pytest.mark.parametrize(
    ("prediction", "voxels"), [(np.ones((2, 2, 1), np.uint8), 4), (np.zeros((12, 12, 10), np.uint8), 0)]
)
def test_a_cropped_prediction_is_placed(tmp_path, prediction, voxels):
    write(tmp_path, prediction, affine=moved(9, 9, 8))
    assert predicted(tmp_path)["volume_ml_1"] == pytest.approx(voxels * 0.00128)


@pytest.mark.parametrize(
    "sure",
    [np.zeros(LABEL.shape), LABEL > 0, np.stack([LABEL == 0, LABEL > 0], axis=3)],
    ids=["empty", "one channel", "with the background"],
)
def test_probabilities_of_only_0_and_1_are_known_by_the_files_beside_them(tmp_path, sure):
    write(tmp_path, sure.astype("f4"), LABEL.clip(max=1))
    found = np.stack([LABEL == 0, LABEL > 0], axis=3) if sure.ndim == 4 else LABEL > 0
    write(tmp_path, (0.1 + 0.8 * found).astype("f4"), LABEL.clip(max=1), case="b")
    fit = monai_uq.calibrate(tmp_path / "saved", tmp_path / "data", tmp_path / "fit", 0.5, confidence=0.5)
    alone = monai_uq.predict(tmp_path / "saved", tmp_path / "data/images/a.nii.gz", tmp_path / "out", fit.calibration)
    assert alone.path_of("a", "prob.nii.gz").is_file()


def test_a_mask_stays_one_beside_its_own_probabilities(tmp_path):
    write(tmp_path, LABEL.clip(max=1))
    save(tmp_path / "saved/a_prob.nii.gz", LABEL / np.float32(4), AFFINE)
    assert math.isnan(predicted(tmp_path)["confidence"])
