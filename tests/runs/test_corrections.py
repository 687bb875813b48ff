import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
from helpers import load, oblique_affine, refusal, save
from PIL import Image

import monai_uq
from monai_uq.io.label_tables import value_names
from monai_uq.runs.corrections import OutlineChangedError, save_correction
from monai_uq.runs.draw import Draw
from monai_uq.runs.masks import Mask, masks_of
from monai_uq.runs.reader import Run

SHAPE = (12, 10, 6)
AFFINES = {"las": np.diag([-10.0, 10, 10, 1]), "oblique": oblique_affine((10, 10, 10))}


def label(liver=4):
    """A liver of ``liver`` x 6 ml, and a kidney of 8 ml."""
    values = np.zeros(SHAPE, np.uint8)
    values[1 : 1 + liver, 1:4, 1:3], values[9:11, 6:8, 3:5] = 1, 2
    return values


def scan(seed=0):
    return np.random.default_rng(seed).integers(1, 999, SHAPE).astype(np.int16)


def predict(root, **options):
    options = {"labels": ["liver", "kidney"], "formats": "slicer"} | options
    return monai_uq.predict(root / "saved", root / "images", root / "out", **options)


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    root = tmp_path_factory.mktemp("corrections")
    for name, affine in AFFINES.items():
        save(root / "images" / f"{name}.nii.gz", scan(), affine)
        save(root / "saved" / f"{name}.nii.gz", label(), affine)
    predict(root)
    return root


@pytest.fixture
def root(predicted, tmp_path):
    return shutil.copytree(predicted, tmp_path / "copy")


def correct(root, case, values):
    run = Run(root / "out")
    return save_correction(run, case, masks_of(values[..., None]), run.outline_of(case).checksum)


def sizes(root, case="las"):
    """The size of each structure, and whether it is marked as corrected."""
    table = Run(root / "out").table("structures", reviewed=True)
    rows = table[table["case"] == case]
    return [(round(size, 2), corrected) for size, corrected in rows[["volume_ml", "review_edited"]].to_numpy()]


AS_PREDICTED, CORRECTED = [(24, False), (8, False)], [(36, True), (8, False)]


@pytest.mark.parametrize("case", AFFINES)
def test_a_correction_lies_beside_the_untouched_label_with_its_header(root, case):
    seg, corrected = (root / "out" / case / f"{case}_{name}.nii.gz" for name in ("seg", "corrected"))
    before = seg.read_bytes()
    correct(root, case, label(6))
    np.testing.assert_array_equal(load(corrected), label(6))
    differing = [
        key for key, value in nib.load(seg).header.items() if str(value) != str(nib.load(corrected).header[key])
    ]
    assert (differing, value_names(corrected), seg.read_bytes()) == (["descrip"], {1: "liver", 2: "kidney"}, before)
    assert sizes(root, case) == CORRECTED
    row = Run(root / "out").table("cases", reviewed=True).set_index("case").loc[case]
    assert (row["volume_ml_1"], row["review_edited"]) == (pytest.approx(36), True)
    assert Run(root / "out").table("structures")["volume_ml"].max() == pytest.approx(24)


def test_a_moved_outline_is_corrected_and_the_models_own_is_not(root):
    correct(root, "las", np.roll(label() == 1, 1, axis=0) + 2 * (label() == 2))
    assert sizes(root) == [(24, True), (8, False)]
    run, whole = Run(root / "out"), tuple(slice(0, size) for size in SHAPE)
    loose = [Mask(value, whole, label() == value) for value in (2, 1, 3)]
    save_correction(run, "las", loose, run.outline_of("las").checksum)
    assert (sizes(root), list(root.glob("out/*/*corrected*"))) == (AS_PREDICTED, [])
    overlapping = [Mask(value, whole, label() > 0) for value in (1, 2)]
    assert "cannot overlap" in refusal(save_correction, run, "las", overlapping, run.outline_of("las").checksum)


def test_of_tabs_that_correct_one_outline_only_the_first_is_saved(root):
    seen, saved = Run(root / "out").outline_of("las").checksum, []

    def in_a_tab(liver):
        try:
            save_correction(Run(root / "out"), "las", masks_of(label(liver)[..., None]), seen)
            saved.append(liver)
        except OutlineChangedError:
            pass

    tabs = [threading.Thread(target=in_a_tab, args=[liver]) for liver in (2, 3, 5, 6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, tabs))
    (liver,) = saved
    np.testing.assert_array_equal(load(root / "out/las/las_corrected.nii.gz"), label(liver))


def test_a_save_that_fails_leaves_the_last_correction(root, monkeypatch):
    correct(root, "las", label(6))
    files = sorted((root / "out/las").iterdir())

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    assert "No space left" in refusal(correct, root, "las", label(2))
    assert (sizes(root), sorted((root / "out/las").iterdir())) == (CORRECTED, files)


def test_a_correction_outlives_another_model_and_a_scan_that_was_saved_again(root):
    correct(root, "las", label(6))
    save(root / "images/las.nii.gz", scan().astype(np.float32), AFFINES["las"])
    predict(root)
    assert sizes(root) == CORRECTED
    save(root / "saved/las.nii.gz", label(2), AFFINES["las"])
    predict(root)
    assert sizes(root) == CORRECTED
    np.testing.assert_array_equal(load(root / "out/las/las_seg.nii.gz"), label(2))


@pytest.mark.parametrize(("other", "by_viewer"), [(scan(1), False), (scan()[::-1], True)])
def test_a_correction_never_passes_for_that_of_another_scan(root, caplog, other, by_viewer):
    path = root / "out/las/las_corrected.nii.gz"
    correct(root, "las", label(6)) if by_viewer else save(path, label(6), AFFINES["las"])
    content = path.read_bytes()
    save(root / "images/las.nii.gz", other, AFFINES["las"])
    save(root / "saved/las.nii.gz", label()[::-1] if by_viewer else label(), AFFINES["las"])
    predict(root)
    (kept,) = root.glob("out/las/*corrected*")
    assert (sizes(root), kept.read_bytes(), kept.name in caplog.text) == (AS_PREDICTED, content, True)
    kept.rename(path)
    assert sizes(root)[0] == CORRECTED[0]


def as_slicer_saves(root, name, liver=6, names=("kidney", "liver")):
    """Cropped to the segments, which have other values and another order."""
    _, header = nrrd.read(str(root / "out/las/las.seg.nrrd"))
    header["space origin"] = header["space origin"] + header["space directions"].sum(axis=0)
    header |= {"Segment0_Name": names[0], "Segment1_Name": names[1]}
    nrrd.write(str(root / "out/las" / name), np.uint8([0, 2, 1])[label(liver)][1:11, 1:8, 1:5], header)


@pytest.mark.parametrize(
    "name", ["las.seg.nrrd", "las_seg.nii.gz.seg.nrrd", "las_corrected.seg.nrrd", "las_seg.nii.gz"]
)
def test_a_label_from_slicer_is_taken_up_and_outlives_a_prediction(root, name):
    if name.endswith("nrrd"):
        as_slicer_saves(root, name)
    else:
        save(root / "out/las" / name, label(6), AFFINES["las"])
    assert sizes(root) == CORRECTED
    predict(root)
    assert sizes(root) == CORRECTED
    np.testing.assert_array_equal(load(root / "out/las/las_seg.nii.gz"), label())
    correct(root, "las", label(2))
    assert sizes(root)[0] == (12, True)
    as_slicer_saves(root, "las.seg.nrrd", liver=5)
    assert sizes(root)[0] == (30, True)
    correct(root, "las", label())
    assert sizes(root) == AS_PREDICTED


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("MONAI_UQ_SLICER"), reason="MONAI_UQ_SLICER does not name slicer-core's folder")
def test_what_the_real_slicer_saves_is_studied_and_exported(root):
    path, script = root / "out/oblique/oblique.seg.nrrd", Path(__file__).parents[1] / "formats/slicer_scene.py"
    environment = os.environ | {"PYTHONPATH": os.environ["MONAI_UQ_SLICER"]}
    subprocess.run([sys.executable, script, path, path], env=environment, check=True, capture_output=True)
    predict(root)
    expected = label()
    expected[1, 1, 1] = 0
    assert monai_uq.export_reviewed(root / "out", root / "exported") == ["oblique"]
    np.testing.assert_array_equal(load(root / "exported/labelsTr/oblique.nii.gz"), expected)
    assert monai_uq.study(root / "out", root / "study").groups["mean"].tolist() == pytest.approx([23.5, 8], abs=1e-3)


def test_work_that_does_not_count_is_named(root, caplog):
    def notice(case):
        return Run(root / "out").outline_of(case).notice

    correct(root, "las", label(2))
    assert (notice("las"), notice("oblique")) == ("", "")
    as_slicer_saves(root, "las.seg.nrrd")
    assert "was saved after las_corrected.nii.gz, and replaces it" in notice("las")
    stray = save(root / "out/oblique/Segmentation-label.nii.gz", label(6), AFFINES["oblique"])
    monai_uq.export_reviewed(root / "out", root / "exported")
    assert "For that, name it oblique_corrected.nii.gz" in caplog.text
    Path(stray).rename(root / "out/oblique/oblique_seg_corrected.nii.gz")
    assert sizes(root, "oblique") == CORRECTED


def test_a_label_that_cannot_be_matched_gives_no_size(root):
    as_slicer_saves(root, "las.seg.nrrd", names=("kidney", "Segment_1x"))
    assert "Rename or remove" in refusal(Run(root / "out").outline_of("las").read)
    save(root / "out/oblique/oblique_corrected.nii.gz", label() * 3, AFFINES["oblique"])
    assert "holds the label value 3" in refusal(Run(root / "out").outline_of("oblique").read)
    assert Run(root / "out").table("structures", reviewed=True)["volume_ml"].isna().all()
    assert Draw.of(Run(root / "out")).progress(Run(root / "out").marks).summary.startswith("0 of the 2")


def test_a_corrected_mask_keeps_the_part_that_a_smaller_one_covers(tmp_path):
    save(tmp_path / "images/las.nii.gz", scan(), AFFINES["las"])
    cyst = np.zeros(SHAPE, np.uint8)
    cyst[1:3, 1, 1] = 1
    for name, mask in {"cyst": cyst, "liver": np.uint8(label() == 1)}.items():
        save(tmp_path / f"saved/las/{name}.nii.gz", mask, AFFINES["las"])
    predict(tmp_path, labels=None)
    values = load(tmp_path / "out/las/las_seg.nii.gz").astype(np.uint8)
    values[4, 3, 2] = 0
    correct(tmp_path, "las", values)
    assert sizes(tmp_path) == [(2, False), (23, True)]
    correct(tmp_path, "las", cyst)
    assert sizes(tmp_path) == [(2, False), (0, True)]


def test_a_picture_is_corrected_as_a_picture_too(tmp_path):
    mask = np.zeros((6, 9), np.uint8)
    mask[1:3, 2:7] = 1
    for folder in ("images", "saved"):
        (tmp_path / folder).mkdir()
        Image.fromarray(mask).save(tmp_path / folder / "eye.png")
    predict(tmp_path, labels=["vessel"])
    for row in (3, 4):
        mask[row, 2] = 1
        correct(tmp_path, "eye", mask.T[..., None])
    path = tmp_path / "out/eye/eye_corrected.png"
    np.testing.assert_array_equal(Image.open(path), mask)
    mask[5, 2] = 1
    Image.fromarray(mask * 255).save(path)
    assert Run(tmp_path / "out").table("structures", reviewed=True)["pixels"].tolist() == [13]
    assert len(list(path.parent.glob("*corrected*"))) == 3
