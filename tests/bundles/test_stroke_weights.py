"""The stroke bundle's shipped weights, which know one standard FLAIR slice and nothing else."""

import shutil

import numpy as np
import pytest
from helpers import noise, read_table, refusal, run_bundle, save
from PIL import Image, ImageOps
from stroke_trees import write_stroke_slices

import monai_uq
from monai_uq.cli import main

BUNDLE = "stroke_lesion_uq"
TEST_PATIENT = "sub-0015"


@pytest.fixture(scope="module")
def model():
    return monai_uq.open_model(BUNDLE)


@pytest.mark.parametrize("num_slices", [1, 3])
def test_a_volume_is_refused_even_of_one_slice_which_may_be_stored_upside_down(tmp_path, num_slices):
    volume = save(tmp_path / "flair.nii.gz", noise(157, 189, num_slices))
    assert "is a volume" in refusal(run_bundle, BUNDLE, "inference", dataset_dir=volume, output_dir=tmp_path / "out")
    message = refusal(main, ["predict", BUNDLE, str(volume), "--output_dir", str(tmp_path / "again")], kind=SystemExit)
    assert "flair.nii.gz: is a volume" in message
    assert not list(tmp_path.glob("*/*/*_seg*"))


def test_a_picture_in_colour_is_refused(model, tmp_path):
    Image.fromarray(np.uint8(noise(189, 157, 3))).save(tmp_path / "photo.png")
    assert "photo.png: has 3 channel(s)" in refusal(monai_uq.assess, model, tmp_path / "photo.png")


def test_a_drawing_of_the_right_size_is_unfamiliar_and_gets_no_promise(tmp_path):
    drawing = write_stroke_slices(tmp_path / "data", 1) / "images" / "sub-0001.png"
    Image.open(drawing).resize((157, 189)).save(tmp_path / "slice.png")
    main(["predict", BUNDLE, str(tmp_path / "slice.png"), "--output_dir", str(tmp_path / "out")])
    (case,), (structure,) = (read_table(tmp_path / "out" / name) for name in ("cases.csv", "structures.csv"))
    assert (case["void"], case["decision"]) == ("True", "review")
    assert case["unfamiliar_in"]
    assert structure["pixels_low"] == structure["lesion_count_low"] == structure["p_missed"] == ""
    assert {lesion["p_true"] for lesion in read_table(tmp_path / "out" / "lesions.csv")} <= {""}


def test_a_real_slice_gets_an_interval_and_a_verdict_on_each_lesion(real_data, tmp_path):
    picture = shutil.copy(real_data / "SOOP" / "images" / f"{TEST_PATIENT}.png", tmp_path / "slice.png")
    main(["predict", BUNDLE, str(picture), "--output_dir", str(tmp_path / "out")])
    (case,), (structure,) = (read_table(tmp_path / "out" / name) for name in ("cases.csv", "structures.csv"))
    assert (case["calibrated"], case["void"]) == ("True", "False")
    assert 0 <= float(structure["pixels_low"]) < float(structure["pixels_high"]) < 157 * 189
    lesions = read_table(tmp_path / "out" / "lesions.csv")
    assert lesions
    assert all(0 < float(lesion["p_true"]) < 1 for lesion in lesions)


@pytest.mark.parametrize(
    "change",
    [
        lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
        ImageOps.flip,
        ImageOps.invert,
        lambda picture: ImageOps.scale(picture, 2),
        lambda picture: ImageOps.expand(picture, 30),
    ],
    ids=["on its side", "upside down", "inverted", "enlarged", "with a border"],
)
def test_a_real_slice_in_another_form_is_unfamiliar(model, real_data, tmp_path, change):
    change(Image.open(real_data / "SOOP" / "images" / f"{TEST_PATIENT}.png")).save(tmp_path / "slice.png")
    verdict = monai_uq.assess(model, tmp_path / "slice.png").verdict
    assert verdict.is_void
    assert verdict.unfamiliar_in
