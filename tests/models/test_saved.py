import itertools
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, read_table, refusal, same_row, save
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from PIL import Image
from scan_files import write_segments
from scipy.special import softmax
from studies import AFFINE, VOXEL_ML, label_of, logits_of, write_members, write_study

import monai_uq


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


def probabilities_of(case, member):
    return softmax(logits_of(case, member), axis=3).astype(np.float32)


def maps_in(folder, case="case00"):
    return {path.name[len(case) + 1 : -7]: load(path) for path in (folder / case).glob("*.nii.gz")}


def predicted(saved, study, out, **options):
    return monai_uq.predict(saved, study / "images", out, **options).rows


def test_probabilities_give_equation_four(study, tmp_path):
    predicted(write_members(tmp_path / "saved", 3, content=probabilities_of), study, tmp_path / "out")
    samples, maps = np.array([probabilities_of(0, member) for member in range(3)]), maps_in(tmp_path / "out")
    np.testing.assert_allclose(maps["prob"], samples.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(maps["epistemic"], samples.var(axis=0).sum(axis=3), atol=1e-6)
    np.testing.assert_allclose(maps["aleatoric"], (samples * (1 - samples)).mean(axis=0).sum(axis=3), atol=1e-6)
    np.testing.assert_array_equal(maps["seg"], samples.mean(axis=0).argmax(axis=3))


def test_labels_give_their_majority_and_their_disagreement_and_no_aleatoric_map(study, tmp_path):
    (row, *_) = predicted(write_members(tmp_path / "saved", 4), study, tmp_path / "out")
    labels, maps = np.array([label_of(0, member) for member in range(4)]), maps_in(tmp_path / "out")
    shares = np.eye(3)[labels].mean(axis=0)
    assert set(maps) == {"seg", "prob", "epistemic"}
    np.testing.assert_array_equal((np.eye(3)[maps["seg"].astype(int)] * shares).sum(axis=3), shares.max(axis=3))
    np.testing.assert_allclose(maps["prob"], shares)
    np.testing.assert_allclose(maps["epistemic"], (shares * (1 - shares)).sum(axis=3), atol=1e-6)
    pairs = list(itertools.combinations(labels == 2, 2))
    dice = sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert (row["confidence_2"], row["volume_ml_2"]) == pytest.approx((dice, (maps["seg"] == 2).sum() * VOXEL_ML))


def test_five_identical_masks_agree_fully(study, tmp_path):
    saved = write_members(tmp_path / "saved", 5, content=lambda case, _: label_of(case))
    assert [row["confidence"] for row in predicted(saved, study, tmp_path / "out")] == [1, 1, 1]


def test_one_hard_mask_gets_scores_and_a_constant_width_and_no_map(tmp_path):
    fit, test = write_study(tmp_path / "fit", range(8)), write_study(tmp_path / "test", range(9, 12))
    saved = write_members(tmp_path / "saved", 1, range(12)) / "member0"
    (row, *_) = predicted(saved, test, tmp_path / "out")
    assert set(maps_in(tmp_path / "out", "case09")) == {"seg"}
    assert np.isnan([row["confidence"], row["volume_ml_1_low"], row["volume_ml_1_high"], row["epistemic"]]).all()
    calibration = monai_uq.calibrate(saved, fit, tmp_path / "calibrated", 0.85, confidence=0.5).calibration
    run = monai_uq.evaluate(saved, test, tmp_path / "out", calibration, surface_tolerance=1.5)
    # So few patients get the plain rule, whose bound is their largest error.
    largest = max(abs(int((label_of(case, 0) == 1).sum()) - (label_of(case) == 1).sum()) for case in range(8))
    widths = [row["volume_ml_1_high"] - row["volume_ml_1"] for row in run.rows if row["calibrated"]]
    assert len(widths) >= 2
    assert widths == pytest.approx([largest * VOXEL_ML] * len(widths))
    masks, scores = (
        [torch.from_numpy(label == 2)[None, None] for label in (label_of(9, 0), label_of(9))],
        read_table(tmp_path / "out" / "scores.csv")[0],
    )
    options = {"include_background": True, "spacing": [1.0, 1.5, 2.0]}
    assert float(scores["hd95_mm_2"]) == pytest.approx(
        compute_hausdorff_distance(*masks, percentile=95, **options).item(), rel=1e-5
    )
    assert float(scores["surface_dice_2"]) == pytest.approx(
        compute_surface_dice(*masks, [1.5], **options).item(), rel=1e-5
    )
    assert not {"ece", "error_auroc", "spearman"} & run.summary.keys()
    assert "gives no confidence" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("content", [label_of, probabilities_of])
@pytest.mark.parametrize("change", ["turned", "cropped", "finer"])
def test_a_member_may_lie_in_any_orientation_and_on_any_grid(study, tmp_path, content, change):
    saved = write_members(tmp_path / "saved", 2, content=content)
    expected = predicted(saved, study, tmp_path / "plain")
    for path in (saved / "member1").iterdir():
        image = nib.Nifti1Image(load(path), AFFINE)
        if change == "turned":
            image = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
        elif change == "cropped":
            image = image.slicer[1:, 1:]
        else:
            finer = AFFINE @ nib.affines.from_matvec(np.diag([1 / 3, 1, 1]), [-1 / 3, 0, 0])
            image = nib.Nifti1Image(load(path).repeat(3, axis=0), finer)
        nib.save(image, path)
    for row, plain in zip(predicted(saved, study, tmp_path / "out"), expected, strict=True):
        assert row.pop("case") == plain.pop("case")
        assert row == same_row(plain, rel=0.05 if change == "cropped" else 1e-4)


def test_a_folder_of_masks_is_matched_to_the_truth_by_name(study, tmp_path):
    data = shutil.copytree(study, tmp_path / "data")
    pairs = [{key: f"{key}s/case{case:02}.nii.gz" for key in ("image", "label")} for case in range(3)]
    description = {"modality": {"0": "CT"}, "labels": {"1": "Spleen", "2": "kidney left"}, "training": pairs}
    (data / "dataset.json").write_text(json.dumps(description))
    for case in range(3):
        masks = {"spleen": label_of(case) == 1, "kidney_left": label_of(case, 0) == 2, "body": label_of(case) > 0}
        for name, mask in masks.items():
            image = nib.as_closest_canonical(nib.Nifti1Image(mask.astype(np.uint8), AFFINE))
            save(tmp_path / "saved" / f"case{case:02}" / f"{name}.nii.gz", image.dataobj, image.affine)
    calibration = monai_uq.calibrate(tmp_path / "saved", data, tmp_path / "fit", 0.5).calibration
    monai_uq.evaluate(tmp_path / "saved", data, tmp_path / "out", calibration)
    body, kidney, spleen = read_table(tmp_path / "out" / "structures.csv")[:3]
    assert (body["structure"], body["dice"], body["calibrated"]) == ("body", "", "False")
    assert float(body["volume_ml"]) == pytest.approx((label_of(0) > 0).sum() * VOXEL_ML)
    assert (spleen["structure"], spleen["dice"], spleen["calibrated"]) == ("spleen", "1", "True")
    assert 0.5 < float(kidney["dice"]) < 1
    named = monai_uq.calibrate(tmp_path / "saved", study, tmp_path / "named", 0.5, labels=["spleen", "kidney_left"])
    exchanged = {"calibration": named.calibration, "labels": ["kidney_left", "spleen"]}
    assert "another model" in refusal(predicted, tmp_path / "saved", study, tmp_path / "other", **exchanged)
    assert "names none of the predicted" in refusal(monai_uq.evaluate, tmp_path / "saved", study, tmp_path / "other")


def test_overlapping_probabilities_stay_apart(study, tmp_path):
    def nested(case, member):
        probabilities = probabilities_of(case, member)
        return np.stack([1 - probabilities[..., 0], probabilities[..., 2]], axis=3)

    (row, *_) = predicted(write_members(tmp_path / "saved", 2, content=nested), study, tmp_path / "out")
    masks = (nested(0, 0) + nested(0, 1)) / 2 > 0.5
    np.testing.assert_array_equal(maps_in(tmp_path / "out")["seg"], masks)
    assert [row["volume_ml_1"], row["volume_ml_2"]] == pytest.approx(masks.sum(axis=(0, 1, 2)) * VOXEL_ML)


def test_raters_pictures_give_pictures(tmp_path):
    masks = [label_of(0, member)[..., 4] > 0 for member in range(3)]
    for folder, pixels in {
        "images": masks[0] * 99,
        **{f"saved/{n}": 255 * mask for n, mask in enumerate(masks)},
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / folder / "a.png")
    (row,) = predicted(tmp_path / "saved", tmp_path, tmp_path / "out")
    np.testing.assert_array_equal(Image.open(tmp_path / "out" / "a" / "a_seg.png"), np.sum(masks, axis=0) > 1)
    assert row["pixels_1"] == (np.sum(masks, axis=0) > 1).sum()


def test_a_case_that_one_member_lacks_or_misplaces_fails_alone(study, tmp_path):
    saved = write_members(tmp_path / "saved", 2)
    (saved / "member1" / "case00.nii.gz").unlink()
    save(saved / "member0" / "case01.nii.gz", label_of(1), AFFINE + np.eye(4, k=3) * 200)
    assert "2 of 3 case(s) failed" in refusal(predicted, saved, study, tmp_path / "out")
    errors = {row["case"]: row["error"] for row in read_table(tmp_path / "out" / "cases.csv")}
    assert "member1: holds no prediction of case00" in errors["case00"]
    assert "member0/case01.nii.gz: lies outside its image" in errors["case01"]
    assert errors["case02"] == ""


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (label_of, lambda *case: 2 * label_of(*case), "Members must share their classes"),
        (
            probabilities_of,
            lambda *case: softmax(logits_of(*case)[..., :2], axis=3),
            "Members must share their classes",
        ),
        (logits_of, logits_of, "neither labels nor probabilities"),
    ],
)
def test_members_that_disagree_in_their_classes_are_refused(study, tmp_path, first, second, message):
    saved = write_members(tmp_path / "saved", 2, content=lambda case, member: (first, second)[member](case, member))
    assert message in refusal(predicted, saved, study, tmp_path / "out")


def test_wrong_folders_are_refused_and_the_predictions_are_never_replaced(study, tmp_path):
    assert "is no model" in refusal(predicted, tmp_path, study, tmp_path / "out")
    assert "no such folder" in refusal(predicted, tmp_path / "missing", study, tmp_path / "out")
    assert "is the image itself" in refusal(predicted, study / "images", study, tmp_path / "out")
    other = write_members(tmp_path / "other", 2, cases=[7])
    assert "holds no prediction for any of the 3" in refusal(predicted, other, study, tmp_path / "out")
    rows = predicted(write_members(tmp_path / "saved", 1), study, tmp_path / "out")
    assert "is an input of this run" in refusal(predicted, tmp_path / "out", study, tmp_path / "out")
    assert predicted(tmp_path / "out", study, tmp_path / "again")[0]["volume_ml_2"] == rows[0]["volume_ml_2"]


def test_the_truth_and_our_outputs_never_become_members(study, tmp_path):
    root = write_members(shutil.copytree(study, tmp_path / "all"), 1)
    alone = monai_uq.evaluate(root / "member0", root, tmp_path / "alone").summary["mean_dice"]
    (root / "labels").rename(root / "masks")
    assert monai_uq.evaluate(root, root, tmp_path / "out").summary["mean_dice"] == alone < 1
    assert "or its true label" in refusal(monai_uq.evaluate, root / "masks", root, tmp_path / "out")
    assert "would become a member" in refusal(monai_uq.evaluate, root, root, root / "out")


@pytest.mark.parametrize(
    ("content", "affine", "message"),
    [
        (label_of(0), np.eye(4), "an identity matrix for its affine"),
        (np.moveaxis(probabilities_of(0, 0), 3, 0), AFFINE, "classes along the first axis"),
        ((255 * probabilities_of(0, 0)[..., 0]).astype(np.uint8), AFFINE, "look like grey levels"),
    ],
)
def test_a_prediction_that_was_saved_wrongly_is_refused(study, tmp_path, content, affine, message):
    save(tmp_path / "saved" / "case00.nii.gz", content, affine)
    assert message in refusal(
        monai_uq.predict, tmp_path / "saved", study / "images" / "case00.nii.gz", tmp_path / "out"
    )


@pytest.mark.parametrize("labels", [{"1": "liver", "2": "tumour"}, {"background": 0, "liver": 1, "tumour": 2}])
def test_a_description_beside_them_names_their_values(study, tmp_path, labels):
    saved = write_members(tmp_path / "saved", 1) / "member0"
    (saved / "dataset.json").write_text(json.dumps({"labels": labels}))
    predicted(saved, study, tmp_path / "out")
    assert [row["structure"] for row in read_table(tmp_path / "out" / "structures.csv")[:2]] == ["liver", "tumour"]


def test_a_changed_member_is_read_again(study, tmp_path):
    saved = write_members(tmp_path / "saved", 2)
    predicted(saved, study, tmp_path / "out")
    save(saved / "member1" / "case01.nii.gz", label_of(1, 0), AFFINE)
    assert predicted(saved, study, tmp_path / "out")[1]["confidence"] == 1
    assert json.loads((tmp_path / "out" / "run.json").read_bytes())["cases"]["kept"] == 2


def test_segments_are_known_by_their_names_in_every_file(study, tmp_path):
    for case in range(3):
        names = [("spleen", 1 + case % 2, 0), ("Kidney_L", 2 - case % 2, 0)]
        values = np.array([0, names[0][1], names[1][1]])[label_of(case)]
        write_segments(tmp_path / "saved" / f"case{case:02}.seg.nrrd", values, AFFINE, names)
    run = monai_uq.evaluate(tmp_path / "saved", study, tmp_path / "out", labels=["spleen", "left kidney"])
    assert run.summary["mean_dice"] == 1
    volumes = [row["volume_ml_2"] for row in predicted(tmp_path / "saved", study, tmp_path / "alone")]
    assert volumes == pytest.approx([(label_of(case) == 1).sum() * VOXEL_ML for case in range(3)])
