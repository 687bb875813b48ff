"""The reviewed cases as a data set, read back by our readers and by nnU-Net's."""

import json
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
from helpers import TINY_HIPPOCAMPUS, load, oblique_affine, read_table, refusal, run_bundle, save
from PIL import Image
from scan_files import write_series

import monai_uq
from monai_uq.cases.decathlon import read_decathlon, read_pictures
from monai_uq.cli import main
from monai_uq.io.images import read_image
from monai_uq.io.labels import read_label_on
from monai_uq.runs.chosen_labels import chosen_cases
from monai_uq.runs.corrections import save_correction
from monai_uq.runs.label_origin import began_as_outline
from monai_uq.runs.masks import masks_of
from monai_uq.runs.reader import Run

SHAPE = (12, 10, 8)
SCAN = np.random.default_rng(0).integers(-1000, 1000, SHAPE).astype(np.int16)


def label(length=3):
    """Its values have a gap."""
    values = np.zeros(SHAPE, np.uint8)
    values[1 : 1 + length, 1:4, 1:3], values[9:11, 6:8, 3:5] = 1, 5
    return values


def correct(out, case, values):
    run = Run(out)
    masks = masks_of(values.reshape(*run.outline_of(case).grid.shape, -1), list(run.names))
    save_correction(run, case, masks, run.outline_of(case).checksum)


def mark(out, case, word, structure=""):
    run = Run(out)
    outline = run.outline_of(case)
    seen = f"{outline.checksum}:{outline.digests(outline.read())[structure]}"
    run.mark_book.change(case, structure, {"mark": word, "outline": seen})


def export(out, *options):
    folder = out.parent / "Dataset501_Reviewed"
    main(["export", str(out), "--output_dir", str(folder), *options])
    return folder, json.loads((folder / "dataset.json").read_bytes())


def verify_as_nnunet_does(folder):
    integrity = pytest.importorskip("nnunetv2.experiment_planning.verify_dataset_integrity")
    integrity.verify_dataset_integrity(str(folder), num_processes=1)


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Of c0 to c9, the first seven are finished. c0 and c1 are one patient's."""
    root, lines = tmp_path_factory.mktemp("export"), ["image,patient"]
    for number in range(10):
        affine = oblique_affine() if number % 2 else np.diag([-1.0, 1.5, 2, 1])
        save(root / f"images/c{number}.nii.gz", SCAN + number, affine)
        save(root / f"saved/c{number}.nii.gz", label(), affine)
        lines.append(f"images/c{number}.nii.gz,P{max(number, 1)}")
    (root / "list.csv").write_text("\n".join(lines))
    out = monai_uq.predict(root / "saved", root / "list.csv", root / "out", labels=["1=liver", "5=kidney"]).output_dir
    for case in ("c0", "c1", "c7"):
        correct(out, case, label(6))
    for number in range(2, 7):
        mark(out, f"c{number}", "accepted")
    mark(out, "c7", "rejected", "kidney")
    mark(out, "c8", "accepted", "liver")
    return out, *export(out, "--formats", "slicer")


def test_the_finished_cases_are_a_data_set_that_we_read_with_its_patients(volumes):
    out, folder, description = volumes
    found = read_decathlon(folder)
    assert (found.channels, found.labels) == (["CT"], {0: "background", 1: "liver", 2: "kidney"})
    assert [(case.name, case.patient) for case in found.cases] == [(f"c{n}", f"P{max(n, 1)}") for n in range(7)]
    for number, case in enumerate(found.cases):
        expected, original = label(6 if number < 2 else 3), out.parent / f"images/{case.name}.nii.gz"
        np.testing.assert_array_equal(load(case.images[0]), SCAN + number)
        np.testing.assert_array_equal(load(case.labels[0]), expected.clip(max=2))
        np.testing.assert_allclose(nib.load(case.labels[0]).affine, nib.load(original).affine, atol=1e-5)
        segments = read_label_on([read_image(original)], folder / f"slicer/{case.name}.seg.nrrd", Run(out).names)
        np.testing.assert_array_equal(segments[0], expected)
    assert list(description["monai_uq"]["reviews"].values()) == ["corrected"] * 2 + ["confirmed"] * 5
    for split in json.loads((folder / "splits_final.json").read_bytes()):
        assert ("c0" in split["val"]) == ("c1" in split["val"])
        assert sorted(split["train"] + split["val"]) == [case.name for case in found.cases]
    livers = [row for row in read_table(folder / "sizes.csv") if row["structure"] == "liver"]
    assert [row["review_edited"] for row in livers] == ["True"] * 2 + ["False"] * 5
    assert [float(row["volume_ml"]) for row in livers[:3:2]] == pytest.approx([0.108, 0.054])
    assert not list(folder.rglob(".*"))
    assert "is not an empty folder" in refusal(monai_uq.export_reviewed, out, folder)


@pytest.mark.slow
def test_nnunet_and_our_training_take_the_data_set(volumes, tmp_path):
    run_bundle("hippocampus_uq", "train", dataset_dir=volumes[1], output_dir=tmp_path, max_epochs=1, **TINY_HIPPOCAMPUS)
    section = {row["case"]: row["section"] for row in read_table(tmp_path / "split.csv")}
    assert (len(section), section["c0"]) == (7, section["c1"])
    verify_as_nnunet_does(volumes[1])


@pytest.mark.parametrize(("word", "structure"), [("flagged", ""), ("rejected", "liver")])
def test_a_doubt_outlasts_further_strokes_until_the_case_is_accepted(volumes, tmp_path, caplog, word, structure):
    out = shutil.copytree(volumes[0], tmp_path / "out")
    mark(out, "c9", word, structure)
    correct(out, "c9", label(5))
    assert "c9" not in monai_uq.export_reviewed(out, tmp_path / "first")
    assert "until you accept them: c7, c9." in caplog.text
    mark(out, "c9", "accepted")
    assert "c9" in monai_uq.export_reviewed(out, tmp_path / "second")


def test_labels_that_join_an_export_are_the_users_own_and_its_record_is_checked(volumes, tmp_path):
    folder = shutil.copytree(volumes[1], tmp_path / "data")
    save(folder / "imagesTr/own_0000.nii.gz", SCAN - 1)
    save(folder / "labelsTr/own.nii.gz", label().clip(max=2))
    labels = {case.name: case.labels for case in read_decathlon(folder).cases}
    assert [case for case, files in labels.items() if not began_as_outline(files)] == ["own"]
    assert chosen_cases(labels) == {f"c{number}" for number in range(7)}
    for change, cause in ({"patients": ["P1"]}, "is damaged"), ({"format_version": 2}, "newer"):
        (folder / "dataset.json").write_text(json.dumps(volumes[2] | {"monai_uq": change}))
        assert cause in refusal(read_decathlon, folder)


def test_the_model_is_scored_against_an_export_and_against_that_evaluation_by_the_structures_names(volumes, tmp_path):
    saved, data = volumes[0].parent / "saved", volumes[1]
    for name in ("first", "second"):
        run = monai_uq.evaluate(saved, data, tmp_path / name, labels=["1=liver", "5=kidney"])
        assert run.table("structures").query("structure == 'kidney'")["dice"].tolist() == [1] * 7
        data = run.output_dir


def test_nested_structures_of_a_dicom_series_become_regions_and_a_segmentation(tmp_path):
    pytest.importorskip("highdicom")
    nested = np.zeros((*SHAPE, 2), np.float32)
    nested[2:9, 2:8, 2:6, 0], nested[4:6, 4:6, 3:5, 1] = 1, 1
    series = write_series(tmp_path / "scan", SCAN, oblique_affine())
    save(tmp_path / "saved/scan.nii.gz", 0.1 + 0.7 * nested, oblique_affine())
    out = monai_uq.predict(tmp_path / "saved", series, tmp_path / "out", labels=["liver", "tumour"]).output_dir
    assert "has no corrected or accepted case" in refusal(monai_uq.export_reviewed, out, tmp_path / "none")
    nested = load(out / "scan/scan_seg.nii.gz").astype(np.uint8)
    nested[..., 1] |= np.roll(nested[..., 1], 1, axis=0)
    correct(out, "scan", nested)
    np.testing.assert_array_equal(load(out / "scan/scan_corrected.nii.gz"), nested)
    folder, description = export(out, "--formats", "dicom")
    assert description["labels"] == {"background": 0, "liver": [1, 2], "tumour": 2}
    np.testing.assert_array_equal(load(folder / "labelsTr/scan.nii.gz"), nested.sum(axis=3))
    path = folder / "dicom/scan_seg.dcm"
    np.testing.assert_array_equal(read_label_on([read_image(series)], path, Run(out).names)[0], nested.sum(axis=3))
    assert pydicom.dcmread(path).SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root, mask = tmp_path_factory.mktemp("pictures"), np.zeros((8, 12), np.uint8)
    mask[2:4, 3:9] = 1
    for folder in ("images", "saved"):
        (root / folder).mkdir()
    for number in range(5):
        pixels = np.random.default_rng(number).integers(0, 255, (8, 12, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"images/eye{number}.jpg")
        Image.fromarray(mask).save(root / f"saved/eye{number}.png")
    out = monai_uq.predict(root / "saved", root / "images", root / "out", labels=["vessel"]).output_dir
    mask[4, 3] = 1
    for number in range(5):
        correct(out, f"eye{number}", mask.T) if number else mark(out, "eye0", "accepted")
    return out, export(out)[0], mask


def test_pictures_are_exported_as_pictures_and_calibrate_from_their_run(pictures):
    out, folder, mask = pictures
    found = read_pictures(folder)
    assert (found.channels, len(found.cases)) == (["red", "green", "blue"], 5)
    np.testing.assert_array_equal(Image.open(found.cases[1].labels[0]), mask)
    np.testing.assert_array_equal(Image.open(found.cases[1].images[0]), Image.open(out.parent / "images/eye1.jpg"))
    monai_uq.calibrate(out.parent / "saved", out, out.parent / "fit", labels=["vessel"])
    errors = [row["volume_1_signed_error"] for row in read_table(out.parent / "fit/calibration_cases.csv")]
    assert sorted(map(float, errors)) == [-1] * 4 + [0]


@pytest.mark.slow
def test_nnunet_takes_the_pictures(pictures):
    verify_as_nnunet_does(pictures[1])
