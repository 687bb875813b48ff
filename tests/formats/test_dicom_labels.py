import logging
import shutil

import numpy as np
import pydicom
import pytest
from dicom_labels import OF_THE_STUDY, write_segmentation
from helpers import load, noise, oblique_affine, read_table, refusal, save
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.uid import JPEGLSLossless
from scan_files import TO_LPS, item, turned, write_enhanced, write_series, write_structure_set
from studies import SHAPE, VOXEL_ML, label_of

import monai_uq

AFFINE = oblique_affine((1, 1.5, 2)) @ np.diag([-1, 1, 1, 1])
TILTED = AFFINE @ [[1, 0, 0, 0], [0, 1, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
SCAN, TRUTH = noise(*SHAPE).round(), label_of(0)
# A hole, and slices in which nothing is drawn.
TRUTH[5, 6], TRUTH[..., 5] = 0, 0
LOAD = monai_uq.LoadCased(["MRI"], {0: "background", 1: "left kidney", 2: "spleen"})


def named(label):
    return {"Spleen": label == 2, "BODY": label < 9, "Kidney_L": label == 1}


def classes(image, label):
    return LOAD({"image": image, "label": label})["label"][0].numpy()


@pytest.mark.parametrize("affine", [AFFINE, TILTED, oblique_affine((1, 1.5, 2))])
def test_contours_and_segments_give_their_voxels_by_name(tmp_path, affine):
    series = write_series(tmp_path / "scan", SCAN, affine, **OF_THE_STUDY)
    masks = {"Spleen": TRUTH == 2, "Kidney_L": TRUTH == 1}
    fractions = {name: np.where(mask, 0.6, 0.4) for name, mask in masks.items()}
    labels = [
        write_structure_set(tmp_path / "RS", series, named(TRUTH), affine),
        write_segmentation(tmp_path / "binary.dcm", series, named(TRUTH)),
        write_segmentation(tmp_path / "fractional.dcm", series, fractions, "FRACTIONAL"),
        write_segmentation(
            tmp_path / "map" / "a", series, masks, "LABELMAP", transfer_syntax_uid=JPEGLSLossless
        ).parent,
    ]
    converted, is_reversed = save(tmp_path / "a.nii", *turned(SCAN, affine)), np.linalg.det(affine) < 0
    for label in labels:
        np.testing.assert_array_equal(classes(series, label), TRUTH[..., ::-1] if is_reversed else TRUTH)
        np.testing.assert_array_equal(classes(converted, label), turned(TRUTH, affine)[0])


def test_they_are_resampled_onto_another_series_of_the_same_session(tmp_path):
    series = write_series(tmp_path / "scan", SCAN, AFFINE, **OF_THE_STUDY)
    finer = AFFINE @ from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3])
    image = save(tmp_path / "finer.nii", SCAN.repeat(3, axis=2), finer)
    masks, whole = named(label_of(0)), label_of(0).repeat(3, axis=2)
    np.testing.assert_array_equal(classes(image, write_structure_set(tmp_path / "RS", series, masks, AFFINE)), whole)
    np.testing.assert_array_equal(classes(image, write_segmentation(tmp_path / "seg", series, masks)), whole)


def test_the_structure_set_that_comes_with_pydicom(tmp_path):
    """It has no preamble, and three rectangles of 400 x 300 mm that lie 10 mm apart."""
    image = save(tmp_path / "a.nii", noise(50, 40, 12), from_matvec(np.diag([10, 10, 5]), [-245, -195, -217.5]))
    load_body = monai_uq.LoadCased(["CT"], {0: "background", 1: "Patient"})
    assert load_body({"image": image, "label": get_testdata_file("rtstruct.dcm")})["label"].sum() == 40 * 30 * 6


def test_a_contour_through_the_voxels_centres_holds_them_and_points_are_passed_over(tmp_path):
    affine = np.diag([0.8, 0.8, 2.5, 1])
    series = write_series(tmp_path / "scan", SCAN, affine, write_enhanced)
    tags = pydicom.dcmread(write_structure_set(tmp_path / "RS", series, named(TRUTH), affine))
    square = apply_affine(TO_LPS @ affine, [(2, 3, 4), (6, 3, 4), (6, 5, 4), (2, 5, 4)]).round(2).ravel().tolist()
    tags.ROIContourSequence[0].ContourSequence = [item(ContourGeometricType="CLOSED_PLANAR", ContourData=square)]
    tags.ROIContourSequence[2].ContourSequence = [item(ContourGeometricType="POINT", ContourData=square[:3])]
    tags.save_as(tmp_path / "RS")
    expected = np.zeros(SHAPE)
    expected[2:7, 3:6, 4] = 2
    np.testing.assert_array_equal(classes(series, tmp_path / "RS"), expected)


def test_wrong_labels_are_refused_with_their_cause(tmp_path):
    series, other = (write_series(tmp_path / name, SCAN, AFFINE) for name in "ab")
    far = AFFINE @ from_matvec(np.eye(3), [0, 0, 50])
    for number, (drawn_on, masks, affine, cause) in enumerate(
        [
            (other, named(TRUTH), AFFINE, "was drawn on another scan"),
            (series, named(TRUTH), far, "lies outside its image"),
            (series, {"Milz": TRUTH == 2, "Niere": TRUTH == 1}, AFFINE, "holds Milz, Niere, but the structures are"),
            (series, {"Milz": TRUTH == 2, "Kidney_L": TRUTH == 1}, AFFINE, "has no outline of 'spleen'"),
        ]
    ):
        label = write_structure_set(tmp_path / f"RS{number}", drawn_on, masks, affine)
        assert cause in refusal(classes, series, label)
    case = {"image": series, "label": write_structure_set(tmp_path / "plan", series, {"BODY": TRUTH < 9}, AFFINE)}
    assert "holds BODY, but" in refusal(monai_uq.LoadCased(["MRI"], {0: "background", 1: "liver"}), case)
    assert "but a DICOM label" in refusal(LOAD, {"image": label})


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Each study has two series, and on one of them automatic contours and the approved ones of fewer organs."""
    root = tmp_path_factory.mktemp("clinic")
    for case in range(3):
        series = write_series(root / f"p{case}" / "S1", noise(*SHAPE, seed=case).round(), AFFINE, **OF_THE_STUDY)
        first = pydicom.dcmread(min(series.iterdir()))
        same = {name: first.get(name) for name in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")}
        write_series(root / f"p{case}" / "S2", SCAN, AFFINE, SeriesDescription="T2", **same)
        automatic = named(label_of(case, 0)) | {"Liver": label_of(case) == 0}
        write_structure_set(root / f"p{case}" / "auto" / "1", series, automatic, AFFINE, algorithm="AUTOMATIC")
        approved = {"left kidney": label_of(case) == 1, "PTV": label_of(case) > 0, "SPLEEN": label_of(case) == 2}
        path = root / f"p{case}" / "approved" / "1"
        write_structure_set(path, series, approved, AFFINE, algorithm="AUTOMATIC", ApprovalStatus="APPROVED")
    # The logo of the viewer on a disc.
    Image.new("L", (4, 4)).save(root / "p0" / "logo.png")
    return root


def assert_scored(folder):
    rows = read_table(folder / "structures.csv")
    assert len(rows) == 3 * 4
    for row in rows:
        case, value = int(row["case"][1]), {"Kidney_L": 1, "Spleen": 2}.get(row["structure"])
        mask, truth = label_of(case, 0) == value, label_of(case) == value
        if value is None:
            assert row["dice"] == ""
        else:
            expected = (2 * (mask & truth).sum() / (mask.sum() + truth.sum()), mask.sum() * VOXEL_ML)
            assert (float(row["dice"]), float(row["volume_ml"])) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_one_export_holds_the_scans_the_predictions_and_the_truth(clinic, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        run = monai_uq.evaluate(clinic, clinic, tmp_path / "out")
    assert [case["case"] for case in run.cases] == ["p0_S1", "p1_S1", "p2_S1"]
    assert "another series or phase has the outlines: p0_S2, p1_S2, p2_S2" in caplog.text
    assert_scored(tmp_path / "out")
    assert len(monai_uq.predict(clinic, clinic, tmp_path / "alone", labels=["kidney_left", "spleen"]).rows) == 3
    np.testing.assert_array_equal(load(tmp_path / "alone" / "p1_S1" / "p1_S1_seg.nii.gz"), label_of(1, 0))
    assert set(monai_uq.read_decathlon(clinic).labels.values()) == {"background", "left kidney", "PTV", "SPLEEN"}


@pytest.mark.slow
def test_files_of_any_name_find_their_series_and_subfolders_are_members(clinic, tmp_path):
    for case in range(3):
        series = shutil.copytree(clinic / f"p{case}" / "S1", tmp_path / "data" / "images" / f"p{case}")
        shutil.copytree(clinic / f"p{case}" / "approved", tmp_path / "data" / "labels" / f"p{2 - case}")
        shutil.copytree(clinic / f"p{case}" / "auto", tmp_path / "tools" / "a" / f"x{case}")
        masks = named(label_of(case, 0)) | {"liver": label_of(case) == 0}
        write_segmentation(tmp_path / "tools" / "b" / f"p{2 - case}.dcm", series, masks)
    run = monai_uq.evaluate(tmp_path / "tools", tmp_path / "data", tmp_path / "out")
    assert [(len(case["predictions"]), row["confidence"]) for case, row in zip(run.cases, run.rows, strict=True)] == [
        (2, 1)
    ] * 3
    assert_scored(tmp_path / "out")


def test_a_study_with_no_label_or_with_two_is_named(clinic, tmp_path):
    export = shutil.copytree(clinic, tmp_path / "export")
    shutil.copy(export / "p0" / "approved" / "1", export / "a copy is the same label")
    write_structure_set(export / "second", export / "p1" / "S1", named(TRUTH), AFFINE, ApprovalStatus="APPROVED")
    assert "either could be the label of p1_S1" in refusal(monai_uq.read_decathlon, export)
    for name in ("auto", "approved"):
        shutil.rmtree(export / "p0" / name)
    (export / "a copy is the same label").unlink()
    assert "holds no Segmentation or RT Structure Set that refers to" in refusal(monai_uq.read_decathlon, export)
