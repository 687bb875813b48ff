"""From labels or landmarks to training patches."""

import json
import logging

import numpy as np
import pytest
import torch
from helpers import oblique_affine, refusal, save
from known_shapes import HEART, ball_mask, circle
from monai.data import MetaTensor
from monai.transforms import Compose
from nibabel.affines import apply_affine

import monai_uq
from monai_uq.cases.short_axis import find_short_axis_images
from monai_uq.io.markups import write_markups
from monai_uq.metrics.overlap import dice
from monai_uq.shapes.contours import fill_contour, resample_contour

AFFINE, LABELS = oblique_affine((1.2, 1.5, 8)), range(4)
PREPROCESSING = Compose(
    [
        monai_uq.LoadCased(channels=["cine"], label_values=LABELS),
        monai_uq.StructureMasksd(HEART, LABELS),
        monai_uq.TraceContoursd(2, 50),
        monai_uq.SliceSpacingd(["image", "masks"], 1.0),
    ]
)


def stack_label():
    """Slices: empty, closed, closed, open, solid."""
    cavity, whole = (ball_mask((50, 44), (22, 24), radii) for radii in ((9, 5), (13, 8)))
    ring = (2 * whole + cavity).astype(np.uint8)
    opened = ring.copy()
    opened[22:, 23:26] *= opened[22:, 23:26] == 3
    return np.stack([0 * ring, ring, ring, opened, 2 * whole.astype(np.uint8)], axis=2)


def read(folder):
    return [PREPROCESSING(case) for case in monai_uq.read_short_axis_cases(folder)]


def curve(radius, z=1, count=50):
    return apply_affine(AFFINE, np.column_stack([np.roll(circle(radius, (22, 24), count), 7, 0), np.full(count, z)]))


@pytest.fixture
def unlabelled(tmp_path):
    save(tmp_path / "a.nii.gz", stack_label().astype(np.float32), AFFINE)
    return tmp_path


@pytest.fixture
def labelled(unlabelled):
    save(unlabelled / "a_gt.nii.gz", stack_label(), AFFINE)
    return unlabelled


def test_slices_without_closed_contours_are_left_out_and_counted(labelled, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("monai_uq"), "propagate", True)
    with caplog.at_level(logging.INFO, "monai_uq"):
        shapes = monai_uq.contour_samples(read(labelled))
    assert [sample.vertices is not None for sample in shapes.samples] == [False, True, True, False, False]
    assert "2 with closed contours. Left out of the shapes: 2 open or solid, 1 empty" in caplog.text


def test_image_masks_and_vertices_move_together_and_still_correspond(labelled):
    shapes = monai_uq.contour_samples(read(labelled), mid_slices=1)
    patches = monai_uq.ShapePatchDataset(shapes, (56, 60), max_shift=5, max_rotation=180, max_scale=0.2, flip=True)
    torch.manual_seed(0)
    for _ in range(12):
        patch = patches[0]
        contours = np.split(patch["label"]["vertices"].numpy() + np.array([27.5, 29.5]), 2)
        assert dice(fill_contour(contours[1], (56, 60)), patch["image"][0].numpy() > 1) > 0.96
        for contour, mask in zip(contours, patch["label"]["masks"].numpy() > 0.5, strict=True):
            np.testing.assert_allclose(contour, monai_uq.contour_from_mask(mask), atol=0.8)
            np.testing.assert_allclose(contour, resample_contour(contour, 50), atol=0.05)


def test_landmarks_keep_their_numbers_whatever_the_order_of_the_curves(unlabelled):
    write_markups({"outer": curve(12), "inner": curve(7)}, unlabelled / "a_gt.mrk.json")
    (stack,) = read(unlabelled)
    np.testing.assert_allclose(stack["vertices"][1], np.concatenate([curve(7), curve(12)]), atol=1e-3)
    assert stack["masks"].sum(dim=(1, 2, 3)).tolist() == pytest.approx(np.pi * 1.8 * np.array([49, 144]), rel=0.02)
    patches = monai_uq.ShapePatchDataset(monai_uq.contour_samples([stack], 1), (48, 48), max_rotation=180, flip=True)
    first = torch.stack([patches[0]["label"]["vertices"][0] for _ in range(20)])
    assert torch.cosine_similarity(first, first[:1]).min() > np.cos(np.radians(31))


def test_landmarks_may_be_a_folder_of_files_in_ras(unlabelled):
    (unlabelled / "a_gt").mkdir()
    for radius in (7, 12):
        markup = {"coordinateSystem": "RAS", "controlPoints": [{"position": it} for it in curve(radius).tolist()]}
        (unlabelled / "a_gt" / f"{radius}.mrk.json").write_text(json.dumps({"markups": [markup]}), "utf-8-sig")
    np.testing.assert_allclose(read(unlabelled)[0]["vertices"][1, 50:], curve(12), atol=1e-3)


@pytest.mark.parametrize(
    ("curves", "cause"),
    [
        ([curve(7), curve(12, count=40)], "40 points"),
        ([curve(7)], "slice 1 has 1 curve"),
        ([curve(7), curve(12, z=9)], "does not lie in one slice"),
        ([curve(7), curve(12)[np.r_[0:10, 30, 11:30, 10, 31:50]]], "crosses itself"),
        ([], "holds no curves"),
    ],
)
def test_bad_landmarks_are_named(unlabelled, curves, cause):
    write_markups({str(index): it for index, it in enumerate(curves)}, unlabelled / "a_gt.mrk.json")
    message = refusal(read, unlabelled)
    assert "a_gt.mrk.json" in message
    assert cause in message


def test_a_missing_label_and_slices_on_another_axis_are_named(unlabelled):
    assert "has no label a_gt.nii.gz" in refusal(read, unlabelled)
    for name in ("a", "a_gt"):
        save(unlabelled / f"{name}.nii.gz", stack_label().T, np.diag([8, 1.5, 1.5, 1]))
    assert "slices last" in refusal(read, unlabelled)


def test_the_official_downloads_extra_files_are_passed_over(tmp_path):
    for name in ("frame01", "frame01_gt", "4d"):
        save(tmp_path / "training" / "patient001" / f"patient001_{name}.nii.gz", stack_label())
        save(tmp_path / "testing" / "patient101" / f"patient101_{name}.nii.gz", stack_label())
    assert [case["case"] for case in monai_uq.read_short_axis_cases(tmp_path)] == ["patient001_frame01"]
    assert [case["case"] for case in find_short_axis_images(tmp_path)] == ["patient101_frame01"]


def test_acdcs_split_is_by_patient_number(real_data):
    split = monai_uq.split_by_number(monai_uq.read_short_axis_cases(real_data / "ACDC"))
    patients = {name: {int(case["patient"][-3:]) for case in cases} for name, cases in split.items()}
    assert patients["test"] == set(range(5, 101, 5))
    assert sum(map(len, patients.values())) == 99


def test_clockwise_landmarks_start_at_the_same_point_and_must_all_be_so(unlabelled):
    backwards = [np.roll(curve(radius)[::-1], 1, axis=0) for radius in (7, 12)]
    write_markups(dict(zip("ab", backwards, strict=True)), unlabelled / "a_gt.mrk.json")
    stacks = read(unlabelled)
    assert len(monai_uq.contour_samples(stacks, 1).samples) == 1
    np.testing.assert_allclose(stacks[0]["vertices"][1, :50], curve(7), atol=1e-3)
    write_markups({"a": curve(7), "b": curve(12)}, unlabelled / "a_gt.mrk.json")
    assert "the same way round" in refusal(monai_uq.contour_samples, stacks + read(unlabelled))


@pytest.mark.parametrize("pixel", [0.9, 1.5, 1.8, 1.805, 2.2])
def test_resampled_slices_stay_in_place(pixel):
    ramp = (pixel * torch.arange(256.0))[None, :, None, None].expand(1, 256, 8, 2)
    stack = MetaTensor(ramp, affine=torch.diag(torch.tensor([pixel, pixel, 10, 1])))
    resampled = monai_uq.SliceSpacingd("image", 1.8)({"image": stack})["image"]
    position = apply_affine(resampled.affine, (100, 0, 0))[0]
    assert resampled[0, 100, 2, 0].item() == pytest.approx(position, abs=0.08)


def test_a_lost_voxel_size_is_named(labelled):
    for name in ("a", "a_gt"):
        save(labelled / f"{name}.nii.gz", stack_label())
    assert "voxel size was probably lost" in refusal(read, labelled)
