import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
from helpers import noise, oblique_affine
from monai.transforms import LoadImage
from pydicom import uid
from scan_files import write_dicom

from monai_uq import InputError, LoadCased, SaveMapsd, find_images, find_short_axis_images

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
    ],
)
def test_a_series_is_stacked_by_position_and_rescaled_slice_by_slice(tmp_path, options):
    (case,) = find_images(write_dicom(tmp_path / "scan", SCAN, AFFINE, **options))
    assert case["case"] == "scan"
    assert_holds(case)


@pytest.mark.parametrize("compression", ["RLE", "JPEG", "JPEG2000"])
def test_compressed_pixels(tmp_path, compression):
    import itk

    array = noise(40, 36, 3).round()
    for path in write_dicom(tmp_path, array, AFFINE).iterdir():
        tags = pydicom.dcmread(path)
        if compression == "RLE":
            tags.compress(uid.RLELossless)
        else:
            io, stored = itk.GDCMImageIO.New(), itk.image_from_array(tags.pixel_array)
            io.SetCompressor(compression)
            itk.imwrite(stored, str(path), compression=True, imageio=io)
            packed = pydicom.dcmread(path)
            tags["PixelData"], tags.file_meta.TransferSyntaxUID = (
                packed["PixelData"],
                packed.file_meta.TransferSyntaxUID,
            )
        assert compression[:4] in tags.file_meta.TransferSyntaxUID.name
        tags.save_as(path)
    assert_holds({"image": tmp_path}, array)


def test_a_tilted_gantry_gives_a_sheared_grid_that_the_maps_keep(tmp_path):
    affine = AFFINE.copy()
    affine[:3, 2] += 0.5 * affine[:3, 1]
    case = {"image": write_dicom(tmp_path / "scan", SCAN, affine), "case": "a"}
    assert_holds(case, affine=affine)
    SaveMapsd("image", tmp_path)(LOAD(case))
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


def test_phases_are_split_for_the_heart_and_refused_elsewhere(tmp_path):
    cine = noise(6, 7, 5, 3).round()
    folder = write_dicom(tmp_path / "cine", cine, AFFINE)
    cases = find_short_axis_images(folder)
    assert [(case["case"], case["patient"]) for case in cases] == [(f"cine_phase0{it}", "cine") for it in (1, 2, 3)]
    for phase, case in enumerate(cases):
        assert_holds(case, cine[..., phase])
    with pytest.raises(InputError, match="holds 3 phases"):
        LoadCased("abc")(find_images(folder)[0])
    in_order(folder)[7].unlink()
    with pytest.raises(InputError, match=r"has 3 phases, but that of .* has 2"):
        LOAD(find_short_axis_images(folder)[0])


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
