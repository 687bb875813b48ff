import logging
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
from helpers import dropout_net, noise, oblique_affine, refusal
from monai.transforms import LoadImage
from pydicom import uid
from pydicom.encaps import encapsulate
from scan_files import write_dicom, write_enhanced, write_series

from monai_uq import InputError, LoadCased, find_images, predict
from monai_uq.cases.short_axis import find_short_axis_images
from monai_uq.io import dicom_files
from monai_uq.io.map_files import write_map

SCAN, AFFINE = noise(6, 7, 5).round(), oblique_affine() @ np.diag([-1, 1, 1, 1])
LOAD = LoadCased(["MRI"])


def assert_holds(case, array=SCAN, affine=AFFINE):
    image = LOAD(case)["image"]
    np.testing.assert_array_equal(image[0], array)
    np.testing.assert_allclose(image.affine, affine, atol=1e-4)


def in_order(folder):
    return sorted(folder.iterdir(), key=lambda path: pydicom.dcmread(path).TriggerTime)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "IM{}"},
        {"name": "1.2.840.{}"},
        {"name": "{}.IMA", "syntax": uid.ImplicitVRLittleEndian},
        {"kind": uid.CTImageStorage, "TriggerTime": None},
        {"kind": uid.SecondaryCaptureImageStorage},
        {"SeriesInstanceUID": lambda z: f"1.2.{z}"},
        {"TemporalPositionIdentifier": 1},
    ],
)
def test_a_series_is_stacked_by_position_and_rescaled_slice_by_slice(tmp_path, options):
    (case,) = find_images(write_dicom(tmp_path / "scan", SCAN, AFFINE, **options))
    assert case["case"] == "scan"
    assert_holds(case)


@pytest.mark.parametrize("write", [write_dicom, write_enhanced])
@pytest.mark.parametrize("compression", ["RLE", "JPEG", "JPEG2000"])
def test_compressed_pixels(tmp_path, compression, write):
    import itk

    array = noise(40, 36, 3).round()
    for path in write(tmp_path, array, AFFINE).iterdir():
        tags = pydicom.dcmread(path)
        if compression == "RLE":
            tags.compress(uid.RLELossless)
        else:
            frames = []
            for pixels in tags.pixel_array.reshape(-1, tags.Rows, tags.Columns):
                io = itk.GDCMImageIO.New()
                io.SetCompressor(compression)
                itk.imwrite(itk.image_from_array(pixels), str(path), compression=True, imageio=io)
                packed = pydicom.dcmread(path)
                # After the table of offsets comes one fragment. Each has a head of 8 bytes, which ends in its length.
                frames.append(packed.PixelData[16 + int.from_bytes(packed.PixelData[4:8], "little") :])
            packed.PixelData = encapsulate(frames)
            tags["PixelData"] = packed["PixelData"]
            tags.file_meta.TransferSyntaxUID = packed.file_meta.TransferSyntaxUID
        assert compression[:4] in tags.file_meta.TransferSyntaxUID.name
        tags.save_as(path)
    assert_holds({"image": tmp_path}, array)


def test_an_empty_last_slice_is_not_overlooked_but_a_marker_file_is(tmp_path):
    array = noise(8, 7, 5).round()
    for number, path in enumerate(in_order(write_dicom(tmp_path / "scan", array, AFFINE)), 8):
        last = path.rename(path.with_name(f"IM{number}"))
    (tmp_path / "scan" / "LOCKFILE").touch()
    assert_holds({"image": tmp_path / "scan"}, array)
    last.write_bytes(b"")
    assert "IM12" in refusal(assert_holds, {"image": tmp_path / "scan"}, array)


def test_a_tilted_gantry_gives_a_sheared_grid_that_the_maps_keep(tmp_path):
    affine = AFFINE.copy()
    affine[:3, 2] += 0.5 * affine[:3, 1]
    case = {"image": write_dicom(tmp_path / "scan", SCAN, affine), "case": "a"}
    assert_holds(case, affine=affine)
    write_map(LOAD(case)["image"], tmp_path, "a", "image")
    np.testing.assert_allclose(nib.load(tmp_path / "a" / "a_image.nii.gz").affine, affine, atol=1e-4)


def test_series_that_share_a_folder_are_cases_and_the_rest_is_passed_over(tmp_path):
    folder = write_dicom(tmp_path / "study", SCAN, AFFINE, "a{}", SeriesDescription="T1 / sag")
    write_dicom(folder, SCAN + 1, AFFINE, "b{}", SeriesDescription="T2")
    write_dicom(folder, SCAN, AFFINE, "scout{}", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_dicom(folder, SCAN, AFFINE, "report{}", uid.BasicTextSRStorage)
    write_dicom(folder, SCAN, AFFINE, "shot{}", uid.SecondaryCaptureImageStorage, ImagePositionPatient=None)
    shutil.copy(folder / "a1", folder / "a1 - Copy")
    for junk in ("Thumbs.db", "._a1.dcm", "notes.txt"):
        (folder / junk).write_text("junk")
    cases = find_images(tmp_path)
    assert [case["case"] for case in cases] == ["study_T1_sag", "study_T2"]
    assert_holds(cases[0])
    assert_holds(cases[1], SCAN + 1)
    with pytest.raises(InputError, match="holds 2 DICOM series"):
        LOAD({"image": folder})


def test_each_phase_is_a_case(tmp_path):
    cine = noise(6, 7, 5, 3).round()
    folder = write_dicom(tmp_path / "cine", cine, AFFINE)
    cases = find_short_axis_images(folder)
    assert [(case["case"], case["patient"]) for case in cases] == [(f"cine_phase0{it}", "cine") for it in (1, 2, 3)]
    for phase, case in enumerate(cases):
        assert_holds(case, cine[..., phase])
    assert [dict(case) | {"patient": "cine"} for case in find_images(folder)] == cases
    with pytest.raises(InputError, match="holds 3 phases"):
        LoadCased("abc")({"image": folder})
    in_order(folder)[7].unlink()
    with pytest.raises(InputError, match=r"has 3 phases, but that of .* has 2"):
        LOAD(find_short_axis_images(folder)[0])


def test_phases_in_one_file_or_by_their_temporal_position(tmp_path):
    cine = noise(6, 7, 5, 2).round()
    write_enhanced(tmp_path / "a", cine, AFFINE)
    for phase in range(2):
        tags = {"SeriesInstanceUID": "1.2", "TriggerTime": None, "TemporalPositionIdentifier": phase + 1}
        write_dicom(tmp_path / "b", cine[..., phase], AFFINE, f"{1 - phase}_{{}}", **tags)
    cases = find_images(tmp_path)
    assert [case["case"] for case in cases] == ["a_phase01", "a_phase02", "b_phase01", "b_phase02"]
    for case in cases:
        assert_holds(case, cine[..., case["phase"]])


@pytest.mark.parametrize("spacing", [0.625, 0.45, 1.25])
def test_positions_with_one_decimal_are_one_square_grid(tmp_path, spacing):
    array, affine = noise(4, 4, 30).round(), oblique_affine((0.7, 0.7, spacing)) @ np.diag([-1, 1, 1, 1])
    rounded = (np.array([[0, 0, z, 1] for z in range(30)]) @ affine[:3].T * [-1, -1, 1]).round(1).tolist()
    image = LOAD({"image": write_dicom(tmp_path, array, affine, ImagePositionPatient=rounded.__getitem__)})["image"]
    np.testing.assert_array_equal(image[0], array)
    np.testing.assert_allclose(image.affine[:3, :3], affine[:3, :3], atol=2e-3)
    products = (image.affine[:3, :3].T @ image.affine[:3, :3]).numpy()
    np.testing.assert_allclose(products, np.diag(np.diag(products)), atol=1e-6)


def test_what_is_no_scan_is_listed(tmp_path, caplog):
    folder, across = write_dicom(tmp_path / "scan", SCAN, AFFINE, SeriesInstanceUID="1.2"), AFFINE[:, [0, 2, 1, 3]]
    write_dicom(folder, SCAN[..., :1], across, "index", SeriesInstanceUID="1.2")
    write_dicom(folder, SCAN, across, "scout{}", SeriesDescription="AAHead_Scout")
    write_dicom(folder, SCAN, AFFINE, "dose{}", uid.CTImageStorage, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    write_dicom(folder, SCAN, AFFINE, "fused{}", ImageType=["DERIVED", "SECONDARY"], SamplesPerPixel=3)
    write_dicom(folder, SCAN[..., :1], across, "summary", uid.SecondaryCaptureImageStorage)
    planes = [[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1]]
    write_dicom(folder, SCAN[..., :3], AFFINE, "three{}", ImageOrientationPatient=planes.__getitem__)
    write_dicom(folder, SCAN[..., :1], AFFINE, "report", uid.EncapsulatedPDFStorage)
    with caplog.at_level(logging.INFO):
        (case,) = find_images(tmp_path)
    assert_holds(case)
    for listed in ("localizer: index, three0, three1 and 6 more", "screenshot: summary, dose0", "PDF: report"):
        assert listed in caplog.text
    assert "but a DICOM localizer" in refusal(LOAD, {"image": folder / "scout0"})


def test_a_series_is_picked_by_its_description(tmp_path, caplog):
    for patient, descriptions in {"a": ["T1", "T1 post", "T2"], "b": ["ax t1 mprage", "T2"], "c": ["T2"]}.items():
        for number, text in enumerate(descriptions):
            tags = {"PatientID": patient, "StudyInstanceUID": f"1.{ord(patient)}", "SeriesDescription": text}
            write_series(tmp_path / "in", SCAN, AFFINE, name=f"{patient}{number}_{{}}", **tags)

    def found(images=tmp_path / "in", **options):
        run = predict(dropout_net(), images, tmp_path / "out", dry_run=True, **options)
        return [pydicom.dcmread(case["image"]).SeriesDescription for case in run.cases]

    assert len(found()) == len(found(sorted((tmp_path / "in").iterdir()))) == 6
    assert "2 of the studies hold several series, such as" in caplog.text
    assert sorted(found(series="T1")) == ["T1", "ax t1 mprage"]
    assert "No series is called 'T1' in the studies of in_T2" in caplog.text
    assert "but the descriptions are 'T1', 'T1 post', 'T2'" in refusal(found, series="FLAIR")
    (tmp_path / "list.csv").write_text("image\nin\n")
    assert found(tmp_path / "list.csv", series="post") == ["T1 post"]


def test_loading_a_series_looks_at_no_other_and_sees_its_changes(tmp_path, monkeypatch):
    for name in "abc":
        write_dicom(tmp_path, SCAN, AFFINE, name + "{}", SeriesDescription=name)
    case, looked_at, stamp = find_images(tmp_path)[0], set(), dicom_files._stamp
    monkeypatch.setattr(dicom_files, "_stamp", lambda path: looked_at.add(path.name) or stamp(path))
    assert_holds(case)
    assert looked_at == {tmp_path.name, *(f"a{number}" for number in range(5))}
    write_dicom(tmp_path, SCAN[..., ::-1], AFFINE @ np.diag([2, 1, 1, 1]), "a{}", SeriesDescription="changed")
    assert_holds(case, SCAN[..., ::-1], AFFINE @ np.diag([2, 1, 1, 1]))


def test_a_missing_slice_is_named(tmp_path):
    files = in_order(write_dicom(tmp_path, SCAN, AFFINE))
    files[2].unlink()
    with pytest.raises(InputError, match=f"not evenly stacked.*between {files[1].name} and {files[3].name}"):
        LOAD({"image": tmp_path})


@pytest.mark.parametrize(
    ("array", "tags", "cause"),
    [
        (SCAN[..., :1], {}, "a single slice"),
        (noise(6, 7, 5, 2), {"TriggerTime": None}, "two images of one slice"),
        (SCAN, {"TriggerTime": lambda z: 300 * (z % 2), "CardiacNumberOfImages": 20}, "mixes cardiac phases"),
        (SCAN, {"PixelSpacing": lambda z: [1, 1 + z]}, "differ in size or orientation"),
        (SCAN, {"NumberOfFrames": 2}, "several frames in one file"),
        (SCAN, {"ImageType": ["ORIGINAL", "MOSAIC"]}, "several frames in one file"),
        (SCAN, {"PhotometricInterpretation": "MONOCHROME1"}, "colour or inverted"),
        (SCAN, {"ImagePositionPatient": None}, "ImagePositionPatient"),
        (SCAN, {"Rows": 30000, "Columns": 30000}, "over the limit"),
    ],
)
def test_what_is_no_even_stack_is_found_and_then_refused(tmp_path, array, tags, cause):
    (case,) = find_short_axis_images(write_dicom(tmp_path / "scan", array, AFFINE, **tags))
    with pytest.raises(InputError, match=f"scan.*{cause}"):
        LOAD(case)


def test_sunnybrook_is_read_as_itk_reads_it_and_its_phases_are_split(real_data, caplog):
    folder = real_data / "sunnybrook_dicom"
    cases = {case["case"]: case for case in find_short_axis_images(folder)}
    assert list(cases) == ["one_phase", "two_phases_phase01", "two_phases_phase02"]
    assert "Invalid value" not in caplog.text
    expected = LoadImage("ITKReader")(folder / "one_phase")
    for name in ("one_phase", "two_phases_phase02"):
        image = LOAD(cases[name])["image"]
        np.testing.assert_array_equal(image[0], expected)
        np.testing.assert_allclose(image.affine, expected.affine, atol=1e-2)
    assert not np.array_equal(LOAD(cases["two_phases_phase01"])["image"][0], expected)
