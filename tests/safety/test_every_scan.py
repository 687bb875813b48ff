"""Every scan that was given ends as a result or a failure row, and every class stays itself."""

import json
import os

import numpy as np
import pydicom
import pytest
from helpers import noise, read_table, refusal, run_bundle, save
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from scan_files import write_dicom, write_nrrd

import monai_uq

SCAN = noise(8, 8, 8).round()


@pytest.mark.parametrize("syntax", [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
@pytest.mark.parametrize("name", ["IM{}", "{}.dcm"])
@pytest.mark.parametrize("keeps_its_group_2", [False, True])
def test_dicom_without_a_preamble_is_read(tmp_path, syntax, name, keeps_its_group_2):
    for path in write_dicom(tmp_path / "bare", SCAN, np.eye(4), name, syntax=syntax).iterdir():
        group_length = pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
        path.write_bytes(path.read_bytes()[132 if keeps_its_group_2 else 144 + group_length :])
    (case,) = monai_uq.find_images(tmp_path)
    np.testing.assert_array_equal(monai_uq.LoadCased(["MRI"])(case)["image"][0], SCAN)


def test_what_cannot_be_read_gets_a_row_and_fails_the_run(organ_weights, tmp_path, monkeypatch):
    scans, scandir = tmp_path / "scans", os.scandir
    save(scans / "good.nii", SCAN)
    save(scans / "closed" / "t1.nii", SCAN)
    (scans / "minc.mnc").write_bytes(b"0")
    (scans / "notes.txt").write_text("not a scan")
    write_dicom(scans / "ultrasound", SCAN, np.eye(4), kind="1.2.840.10008.5.1.4.1.1.6.1")
    (scans / "unmounted").mkdir()
    (scans / "unmounted" / "series").symlink_to(tmp_path / "gone")

    def closed_to_us(path="."):
        # Permissions do not stop root.
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed_to_us)
    options = {"dataset_dir": scans, "output_dir": tmp_path / "out", "checkpoint": organ_weights, "num_samples": 2}
    assert "4 of 5 case(s) failed" in refusal(run_bundle, "hippocampus_uq", "inference", **options)
    errors = {row["case"]: row["error"] for row in read_table(tmp_path / "out" / "cases.csv")}
    assert {name for name, error in errors.items() if error} == {"closed", "minc", "ultrasound", "unmounted"}
    assert "Convert it to NIfTI" in errors["minc"]
    assert "Ultrasound" in errors["ultrasound"]


def listed(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    return [
        (case["case"], os.path.relpath(case["image"], tmp_path)) for case in monai_uq.find_images(tmp_path / "list.csv")
    ]


@pytest.mark.parametrize(
    "text",
    [
        'image,notes\na.nii,ok\nb.nii,"5 mm lesion\nc.nii,ok\n',
        'image,notes\na.nii,ok\nb.nii,"\nc.nii,"\nd.nii,ok\n',
        'notes;image\nok;a.nii\n";b.nii\n";c.nii\n',
        'image\na.nii\n"b.nii\nc.nii\n',
    ],
)
def test_a_quote_that_would_hide_rows_is_refused_with_its_line(tmp_path, text):
    assert "a quote in line 3" in refusal(listed, tmp_path, text)


def test_a_note_of_several_lines_and_an_inch_are_fine(tmp_path):
    text = 'image,notes\na.nii,"first, and\nsecond"\nb.nii,a 2" scar\nc.nii,\n'
    assert [name for name, _ in listed(tmp_path, text)] == ["a", "b", "c"]


@pytest.mark.parametrize("headings", ["Image ID,File", "image_id,image_path", "Image name,Path", "Case,Filename"])
def test_the_column_that_holds_the_files_is_the_images(tmp_path, headings):
    assert listed(tmp_path, f"{headings}\n17,scans/a.nii\n") == [("17", os.path.join("scans", "a.nii"))]  # noqa: PTH118


@pytest.mark.parametrize(
    ("name", "encoding"), [("Иванов", "cp1251"), ("Ян", "cp1251"), ("Νίκος", "cp1253"), ("张三", "gbk")]
)
def test_a_list_in_another_code_page_is_refused_and_never_garbled(tmp_path, name, encoding):
    text = f"case,image\n{name},a.nii\n" + "".join(f"p{n},{n}.nii\n" for n in range(30))
    assert "its encoding is not UTF-8" in refusal(listed, tmp_path, text, encoding)
    assert (name, "a.nii") in listed(tmp_path, text)


def segments(path, values, names):
    write_nrrd(path, values.astype(np.float32), np.eye(4))
    lines = (
        f"Segment{n}_Name:={name}\nSegment{n}_LabelValue:={n + 1}\nSegment{n}_Layer:=0\n"
        for n, name in enumerate(names)
    )
    path.write_bytes(path.read_bytes().replace(b"endian:", "".join(lines).encode() + b"endian:", 1))
    return path


def test_slicers_segments_are_matched_by_name(tmp_path):
    truth = np.random.default_rng(0).integers(3, size=(8, 8, 8))
    image, load = save(tmp_path / "a.nii", SCAN), monai_uq.LoadCased(["MRI"], {0: "background", 1: "Niere", 2: "Gefäß"})

    def classes(values, names):
        return load({"image": image, "label": segments(tmp_path / "a.seg.nrrd", values, names)})["label"][0].numpy()

    np.testing.assert_array_equal(classes(np.array([0, 2, 1])[truth], ["gefäß", "NIERE"]), truth)
    np.testing.assert_array_equal(classes(truth == 2, ["Gefäß"]), 2 * (truth == 2))
    np.testing.assert_array_equal(classes(truth, ["Segment_1", "Segment_2"]), truth)
    assert "holds the segment 'Leber'" in refusal(classes, truth, ["Leber", "Niere"])


def test_a_list_takes_its_labels_from_the_segments_and_the_analysis_follows(tmp_path):
    truth = np.random.default_rng(0).integers(3, size=(8, 8, 8))
    save(tmp_path / "a.nii", SCAN)
    segments(tmp_path / "1.seg.nrrd", truth, ["anterior", "posterior"])
    segments(tmp_path / "2.seg.nrrd", np.array([0, 2, 1])[truth], ["posterior", "anterior"])
    (tmp_path / "list.csv").write_text("case,image,label\n1,a.nii,1.seg.nrrd\n2,a.nii,2.seg.nrrd\n")
    assert monai_uq.read_decathlon(tmp_path / "list.csv").labels == {0: "background", 1: "anterior", 2: "posterior"}
    options = {"dataset_dir": tmp_path / "list.csv", "output_dir": tmp_path / "out", "num_samples": 2, "roi_size": 8}
    run_bundle("hippocampus_uq", "inference", "evaluate", **options)
    assert json.loads((tmp_path / "out" / "summary.json").read_bytes())["cases"] == 2
    for case in monai_uq.read_run(tmp_path / "out"):
        np.testing.assert_array_equal(case.read_labels()[1], truth)
