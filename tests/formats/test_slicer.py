import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import dropout_net, load, noise, oblique_affine, read_table, refusal, save
from monai.transforms import Compose, LoadImaged, NormalizeIntensityd
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scan_files import write_nrrd, write_segments
from studies import SHAPE, label_of

import monai_uq
from monai_uq.base.colours import colour_of

AFFINE, TRUTH = oblique_affine(), label_of(0)
TILTED = AFFINE @ [[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
LOAD = monai_uq.LoadCased(["MRI"], {0: "background", 1: "Left kidney", 2: "Gefäß"})
MASKS = {"Gefäß": TRUTH == 2, "body": TRUTH > 0, "missed": TRUTH > 9, "spleen": TRUTH == 1}


def predicted(root, affine=AFFINE):
    """Of a tool whose structures overlap."""
    save(root / "images" / "a.nii.gz", noise(*SHAPE), affine)
    for name, mask in MASKS.items():
        save(root / "saved" / "a" / f"{name}.nii.gz", mask.astype(np.uint8), affine)
    monai_uq.predict(root / "saved", root / "images", root / "out", formats="slicer")
    return root / "out" / "a" / "a.seg.nrrd"


def dices(folder):
    return {row["structure"]: float(row["dice"] or "nan") for row in read_table(folder / "structures.csv")}


@pytest.mark.slow
@pytest.mark.parametrize("affine", [AFFINE, TILTED])
def test_slicer_reads_it_and_its_correction_comes_back_as_a_label(tmp_path, affine):
    if not os.environ.get("MONAI_UQ_SLICER"):
        pytest.skip("MONAI_UQ_SLICER does not name a folder from pip install --target FOLDER slicer-core")
    (tmp_path / "labels").mkdir()
    script, corrected = Path(__file__).with_name("slicer_scene.py"), tmp_path / "labels" / "a.seg.nrrd"
    command = [sys.executable, script, predicted(tmp_path, affine), corrected]
    told = subprocess.run(command, env=os.environ | {"PYTHONPATH": os.environ["MONAI_UQ_SLICER"]}, capture_output=True)
    assert (told.returncode, told.stderr) == (0, b"")
    segments = json.loads(told.stdout)
    assert [segment["name"] for segment in segments] == list(MASKS)
    for value, (segment, mask) in enumerate(zip(segments, MASKS.values(), strict=True), start=1):
        assert "#" + bytes(round(255 * part) for part in segment["colour"]).hex() == colour_of(value)
        points = np.reshape(segment["points"], (-1, 3))
        np.testing.assert_allclose(points, apply_affine(affine, np.argwhere(mask)), atol=1e-4)
    assert b"sizes: 2 18 14 10" not in corrected.read_bytes()
    monai_uq.evaluate(tmp_path / "saved", tmp_path, tmp_path / "scored")
    count, found = MASKS["Gefäß"].sum(), dices(tmp_path / "scored")
    assert (found["Gefäß"], found["body"], found["spleen"]) == pytest.approx((1 - 1 / (2 * count - 1), 1, 1), abs=1e-6)
    assert monai_uq.calibrate(tmp_path / "saved", tmp_path, tmp_path / "fit", 0.5, confidence=0.5).calibration.exists()


def test_our_own_file_is_a_label_and_a_saved_prediction_but_no_scan(tmp_path):
    path = predicted(tmp_path)
    assert [case["case"] for case in monai_uq.find_images(tmp_path / "images")] == ["a"]
    for folder in ("labels", "tool", "images"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / path.name).write_bytes(path.read_bytes())
    assert len(monai_uq.evaluate(tmp_path / "tool", tmp_path, tmp_path / "scored").rows) == 1
    assert [dices(tmp_path / "scored")[name] for name in ("Gefäß", "body", "spleen")] == [1, 1, 1]


def test_a_corrected_file_outlives_a_rerun(tmp_path):
    path = predicted(tmp_path)
    corrected = write_segments(path, TRUTH, AFFINE, [("spleen", 1, 0), ("Gefäß", 2, 0)]).read_bytes()
    assert predicted(tmp_path).read_bytes() != corrected
    assert [kept.read_bytes() for kept in path.parent.glob("*.edited_*")] == [corrected]


CROP, FINER = from_matvec(np.eye(3), [1, 2, 1]), from_matvec(np.diag([1 / 3, 1, 1]), [-1 / 3, 0, 0])
GRIDS = {
    "cropped": (lambda label: label[1:, 2:, 1:], CROP),
    "padded": (lambda label: np.pad(label, [(1, 0), (2, 0), (1, 3)]), np.linalg.inv(CROP)),
    "finer": (lambda label: label.repeat(3, axis=0), FINER),
    "cropped and turned": (lambda label: label[1:, 2:, 1:].swapaxes(0, 2), CROP[:, [2, 1, 0, 3]]),
}


@pytest.mark.parametrize("grid", GRIDS)
def test_a_label_may_lie_on_another_grid_and_in_layers(tmp_path, grid):
    image, (change, to_image) = save(tmp_path / "a.nii", noise(*SHAPE), AFFINE), GRIDS[grid]
    # The kidney is drawn around the vessel too, which is the smaller and so stays.
    layers, affine = np.stack([change(TRUTH == 2), change(TRUTH > 0)], axis=3), AFFINE @ to_image
    labels = [
        save(tmp_path / "snap.nii.gz", change(TRUTH), affine),
        write_nrrd(tmp_path / "snap.nrrd", change(TRUTH), affine),
        write_segments(tmp_path / "a.seg.nrrd", layers, affine, [("gefäß", 1, 0), ("Kidney_L", 1, 1)]),
        write_segments(tmp_path / "b.seg.nrrd", layers[..., ::-1], affine, [("Segment_1", 1, 0), ("Segment_2", 1, 1)]),
    ]
    for label in labels:
        np.testing.assert_array_equal(LOAD({"image": image, "label": label})["label"][0], TRUTH)


def test_a_label_that_lies_elsewhere_or_has_lost_its_place_is_refused(tmp_path):
    image, far = save(tmp_path / "a.nii", noise(*SHAPE), AFFINE), AFFINE @ from_matvec(np.eye(3), [40, 0, 0])
    for label, cause in {
        save(tmp_path / "far.nii", TRUTH[1:], far): "lies outside its image",
        write_segments(tmp_path / "far.seg.nrrd", TRUTH == 1, far, [("Gefäß", 1, 0)]): "lies outside its image",
        save(tmp_path / "shifted.nii", TRUTH, AFFINE @ CROP): "differs from that of its image",
        save(tmp_path / "cut.nii", TRUTH[1:], AFFINE): "differs from that of its image",
        write_segments(tmp_path / "b.seg.nrrd", TRUTH, AFFINE, [("Gefäß", 1, 0)]): "which no segment has",
    }.items():
        assert cause in refusal(LOAD, {"image": image, "label": label})


@pytest.mark.slow
@pytest.mark.parametrize("loader", [[], [LoadImaged("image", ensure_channel_first=True, reverse_indexing=False)]])
def test_a_pictures_segments_overlay_it(tmp_path, loader):
    (tmp_path / "images").mkdir()
    Image.fromarray(noise(9, 14).astype(np.uint8)).save(tmp_path / "images" / "a.png")
    steps = Compose([*loader, NormalizeIntensityd("image")])
    model = monai_uq.open_model(dropout_net(2), steps, num_samples=2)
    monai_uq.predict(model, tmp_path / "images", tmp_path / "out", formats="slicer")
    (tmp_path / "labels").mkdir()
    label = (tmp_path / "out" / "a" / "a.seg.nrrd").rename(tmp_path / "labels" / "a.seg.nrrd")
    picture = monai_uq.LoadPictured(["grey"], {0: "background", 1: "label 1", 2: "label 2"})
    expected = load(tmp_path / "out" / "a" / "a_seg.nii.gz").reshape(14, 9)
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(
        picture({"image": tmp_path / "images" / "a.png", "label": label})["label"][0], expected
    )
    assert monai_uq.evaluate(model, tmp_path, tmp_path / "scored").summary["mean_dice"] == 1


def test_named_segments_are_not_matched_by_value_to_a_model_without_names(tmp_path):
    label = np.zeros(SHAPE, np.uint8)
    label[1:4], label[6:8] = 1, 2
    save(tmp_path / "images" / "a.nii.gz", noise(*SHAPE), AFFINE)
    for folder, values in {"saved": label, "drawn": (3 - label) % 3}.items():
        save(tmp_path / folder / "a.nii.gz", values, AFFINE)
    names = ["tumour", "liver"]
    monai_uq.predict(tmp_path / "drawn", tmp_path / "images", tmp_path / "out", labels=names, formats="slicer")
    (tmp_path / "list.csv").write_text("image,label\nimages/a.nii.gz,out/a/a.seg.nrrd\n")
    arguments = tmp_path / "saved", tmp_path / "list.csv", tmp_path / "scored"
    assert "with --labels" in refusal(monai_uq.evaluate, *arguments)
    assert monai_uq.evaluate(*arguments, labels=names[::-1]).summary["mean_dice"] == 1
