"""The 2D bundle."""

import shutil

import numpy as np
import pytest
from helpers import TINY_PICTURES, load, read_table, refusal, run_bundle, save
from PIL import Image

import monai_uq
from monai_uq.cases.patients import patient_of

BUNDLE = "lung_nodule_uq"


def pixels(path):
    return np.asarray(Image.open(path))


@pytest.fixture(scope="module")
def weights(picture_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("picture_training")
    options = TINY_PICTURES | {"max_epochs": 1, "steps_per_epoch": 100, "learning_rate": 0.03, "structure": "blob"}
    run_bundle(BUNDLE, "train", dataset_dir=picture_data, output_dir=folder, **options)
    return folder / "model.pt"


def test_it_learns_and_its_pictures_overlay_the_input(picture_data, weights, tmp_path):
    run = monai_uq.evaluate(BUNDLE, picture_data, tmp_path, checkpoint=weights, num_samples=2, num_outlines=2)
    row = run.rows[0]
    seg, outline = (pixels(tmp_path / row["case"] / f"{row['case']}_{name}.png") for name in ("seg", "outline_2"))
    raters = [pixels(picture_data / f"rater_{rater}" / f"{row['case']}.png") > 0 for rater in (1, 2, 3)]
    dice = np.mean([2 * (rater & (seg > 0)).sum() / (rater.sum() + seg.sum()) for rater in raters])
    assert float(read_table(tmp_path / "scores.csv")[0]["mean_dice"]) == pytest.approx(dice, abs=1e-4)
    assert dice > 0.7
    assert (outline.shape, row["pixels_1"]) == ((40, 48), seg.sum())
    assert read_table(tmp_path / "structures.csv")[0]["structure"] == "blob"


def test_every_form_of_a_grey_picture_gives_one_answer(picture_data, weights, tmp_path):
    grey, folder = Image.open(picture_data / "images" / "phantom_000.png"), tmp_path / "in"
    folder.mkdir()
    palette = Image.fromarray(255 - np.asarray(grey)).convert("P")
    palette.putpalette([255 - index for index in range(256) for _ in range(3)])
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    forms = {"grey.png": grey, "rgb.bmp": grey.convert("RGB"), "alpha.png": grey.convert("LA"), "palette.png": palette}
    for name, picture in (forms | {"deep.tif": deep}).items():
        picture.save(folder / name)
    volume = save(tmp_path / "slice.nii.gz", np.asarray(grey).T[..., None], np.diag([0.5, 0.5, 2, 1]))
    rows = monai_uq.predict(BUNDLE, [*folder.iterdir(), volume], tmp_path, checkpoint=weights, num_samples=2).rows
    first, *others = (load(tmp_path / row["case"] / f"{row['case']}_prob.nii.gz").squeeze() for row in rows)
    assert len(others) == 5
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-4)


def test_what_it_cannot_take_is_named(picture_data, weights, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9, 3), dtype=np.uint8)).save(tmp_path / "colour.png")
    save(tmp_path / "volume.nii.gz", np.arange(27.0).reshape(3, 3, 3))
    for name, cause in {"colour.png": "has 3 channel(s)", "volume.nii.gz": "is a volume"}.items():
        assert cause in refusal(monai_uq.predict, BUNDLE, tmp_path / name, tmp_path / "out", checkpoint=weights)
    data = shutil.copytree(picture_data, tmp_path / "data")
    Image.open(data / "images" / "phantom_000.png").save(data / "rater_1" / "phantom_000.png")
    assert "grey levels" in refusal(monai_uq.read_pictures, data)


def test_it_trains_on_colour_pictures_of_any_size_with_several_structures(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, shape in enumerate([(20, 90), (50, 21), (9, 9), (33, 33), (40, 30)]):
        mask = rng.choice(np.uint8([0, 3, 7]), shape)
        Image.fromarray(rng.integers(0, 255, (*shape, 3), dtype=np.uint8)).save(tmp_path / "images" / f"{number}.jpg")
        Image.fromarray(mask).save(tmp_path / "masks" / f"{number}_mask.png")
    run_bundle(BUNDLE, "train", dataset_dir=tmp_path, output_dir=tmp_path / "run", max_epochs=1, **TINY_PICTURES)
    weights = tmp_path / "run" / "model.pt"
    assert monai_uq.read_spec(weights).channels == ["red", "green", "blue"]
    monai_uq.predict(BUNDLE, tmp_path / "images" / "0.jpg", tmp_path / "out", checkpoint=weights, num_samples=2)
    seg = pixels(tmp_path / "out" / "0" / "0_seg.png")
    assert seg.shape == (20, 90)
    assert set(seg.flat) <= {0, 3, 7}


def test_lidc_is_split_by_patient_with_its_fixed_test_patients():
    cases = [{"case": f"lidc_{patient:04}_{nodule}"} for patient in range(1, 41) for nodule in range(2)]
    split = {name: {patient_of(case) for case in own} for name, own in monai_uq.split_cases(cases).items()}
    assert split["test"] == {f"lidc_{patient:04}" for patient in range(5, 41, 5)}
    assert sum(map(len, split.values())) == 40


@pytest.mark.parametrize("form", ["1", "RGB", "reduced", "web", "black paint", "white paint", "red paint"])
@pytest.mark.parametrize("size", [0, 3, 7])
def test_a_mask_means_what_a_viewer_shows(form, size, tmp_path):
    mask = np.zeros((9, 8), dtype=bool)
    mask[:size, 1:] = True
    white_on_black = Image.fromarray(mask).convert("RGB")
    paints = {"black paint": (0, 0, 0), "white paint": (255, 255, 255), "red paint": (255, 0, 0)}
    if form in paints:
        picture = Image.new("RGB", (8, 9), paints[form])
        picture.putalpha(white_on_black.convert("L"))
    else:
        picture = white_on_black.quantize(2) if form == "reduced" else white_on_black.convert(form.replace("web", "P"))
    picture.save(tmp_path / "mask.png")
    Image.fromarray(np.arange(72, dtype=np.uint8).reshape(9, 8)).save(tmp_path / "image.png")
    load_case = monai_uq.LoadPictured(["grey"], {0: "background", 1: "spot"})
    label = load_case({"image": tmp_path / "image.png", "label": tmp_path / "mask.png"})["label"]
    np.testing.assert_array_equal(label[0].numpy().T, mask)
