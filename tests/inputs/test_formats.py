import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from helpers import noise, oblique_affine, save
from monai.transforms import LoadImage, Orientation
from scan_files import FORMS, turned, write_metaimage, write_nrrd

from monai_uq import InputError, LoadCased, find_images, median_spacing
from monai_uq.io.map_files import write_map

SCAN, AFFINE = noise(6, 7, 8).round(), oblique_affine()
TO_RAS = Orientation("RAS", labels=None)


def loaded(path, **options):
    return LoadCased(["MRI"], **options)({"image": path})["image"]


def assert_is_the_scan(image):
    array, affine = turned(SCAN, AFFINE, [[0, -1], [1, 1], [2, 1]])
    np.testing.assert_array_equal(TO_RAS(image)[0], array)
    np.testing.assert_allclose(TO_RAS(image).affine, affine, atol=1e-4)


def with_header(path, **fields):
    content = bytearray(nib.Nifti1Image(SCAN, AFFINE).to_bytes())
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(gzip.compress(header.binaryblock + content[348:]))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_found_read_and_overlaid_in_world_space(tmp_path, form):
    FORMS[form](tmp_path / "données" / "Zoë 1.5T", SCAN, AFFINE)
    (case,) = find_images(tmp_path / "données")
    assert case["case"] == "Zoë 1.5T"
    assert median_spacing([case]) == pytest.approx([0.9, 1.4, 2.2])
    case = LoadCased(["MRI"])(case)
    assert_is_the_scan(case["image"])
    write_map(case["image"], tmp_path, case["case"], "image")
    assert_is_the_scan(LoadImage(ensure_channel_first=True)(tmp_path / "Zoë 1.5T" / "Zoë 1.5T_image.nii.gz"))


@pytest.mark.parametrize("form", FORMS)
def test_a_label_may_have_another_form_than_its_image(tmp_path, form):
    values = np.random.default_rng(0).choice([0, 2, 7], SCAN.shape).astype(np.float32)
    case = {"image": save(tmp_path / "a.nii", SCAN, AFFINE), "label": FORMS[form](tmp_path / "b", values, AFFINE)}
    np.testing.assert_array_equal(LoadCased(["MRI"], [0, 2, 7])(case)["label"][0], np.searchsorted([0, 2, 7], values))


@pytest.mark.parametrize("kept", [0, 0.05, 0.9])
@pytest.mark.parametrize("form", ["nii.gz", "trailing axis", "nrrd", "nhdr", "mha", "mhd", "dicom"])
def test_a_truncated_file_is_found_and_then_named(tmp_path, form, kept):
    FORMS[form](tmp_path / "cut", noise(26, 27, 4).round(), AFFINE)
    path = max((it for it in tmp_path.rglob("*") if it.is_file()), key=lambda it: it.stat().st_size)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    (case,) = find_images(tmp_path)
    with pytest.raises(InputError, match=r"cut.*cannot be read"):
        LoadCased(["MRI"])(case)


def test_a_changed_byte_is_caught_by_the_checksum(tmp_path):
    content = bytearray(gzip.compress(nib.Nifti1Image(SCAN, AFFINE).to_bytes(), compresslevel=0))
    content[-100] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.nii\.gz: cannot be read"):
        loaded(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("write", [save, write_nrrd])
def test_a_fourth_axis_holds_channels_or_phases(tmp_path, write):
    array = noise(6, 7, 8, 3)
    path = write(tmp_path / ("a.nii" if write is save else "a.nrrd"), array, AFFINE)
    np.testing.assert_array_equal(LoadCased("abc")({"image": path})["image"], np.moveaxis(array, 3, 0))
    np.testing.assert_array_equal(LoadCased("a")({"image": path, "phase": 1})["image"][0], array[..., 1])
    with pytest.raises(InputError, match=r"has 3 channel.*phases"):
        loaded(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"xyzt_units": 1}, "900x1400x2200 mm"),
        ({"sform_code": 0, "pixdim": [1, 0, 1, 1, 1, 1, 1, 1]}, "voxel size of 0"),
        ({"srow_x": [np.nan, 0, 0, 0]}, "does not place it"),
        ({"srow_x": [0, 0, 0, 0]}, "does not place it"),
        ({"dim": [3, 6, 0, 8, 1, 1, 1, 1]}, "no voxels"),
        ({"dim": [3, 3, 7, 8, 1, 1, 1, 1], "datatype": 32, "bitpix": 64}, "complex numbers"),
    ],
)
def test_a_faulty_header_is_named(tmp_path, fields, cause):
    with pytest.raises(InputError, match=f"a.nii.gz: .*{cause}"):
        loaded(with_header(tmp_path / "a.nii.gz", **fields))


@pytest.mark.parametrize(
    ("form", "line", "changed", "cause"),
    [
        ("nrrd", b"endian:", b'space units: "px" "px" "px"\nendian:', "voxel size in 'px'"),
        ("mha", b"ElementSpacing", b"Comment", "no voxel size"),
    ],
)
def test_what_itk_would_assume_of_a_voxel_size_is_refused(tmp_path, form, line, changed, cause):
    path = FORMS[form](tmp_path / "a", SCAN, AFFINE)
    path.write_bytes(path.read_bytes().replace(line, changed, 1))
    with pytest.raises(InputError, match=cause):
        loaded(path)


def test_an_image_without_an_orientation_is_refused_until_that_is_stated(tmp_path):
    for path in (
        write_nrrd(tmp_path / "a.nrrd", SCAN, AFFINE, "scanner-xyz"),
        with_header(tmp_path / "a.nii.gz", sform_code=0),
    ):
        with pytest.raises(InputError, match=rf"{path.name}: does not say where left.*--orientation"):
            loaded(path)
        assert nib.aff2axcodes(loaded(path, orientation="pil").affine.numpy()) == ("P", "I", "L")
    placed = write_metaimage(tmp_path / "placed.mha", SCAN, AFFINE)
    np.testing.assert_allclose(loaded(placed, orientation="PIL").affine, AFFINE, atol=1e-4)
    with pytest.raises(InputError, match="as RAS or LPS"):
        loaded(placed, orientation="RLS")


@pytest.mark.parametrize(
    ("size", "cause"), [(1e-3, "outside 0.005 to 100 mm"), (1e3, "outside"), (0.1, "units"), (10, "units")]
)
def test_an_absurd_voxel_size_is_named(tmp_path, size, cause):
    with pytest.raises(InputError, match=f"a.nii: has voxels of {size:g}x.*{cause}"):
        loaded(save(tmp_path / "a.nii", SCAN, np.diag([size, size, size, 1])), spacing=1)


def test_too_many_voxels_are_refused_before_they_take_memory(tmp_path):
    declared = [with_header(tmp_path / "a.nii.gz", dim=[3, 900, 900, 900, 1, 1, 1, 1])]
    for path in (write_nrrd(tmp_path / "a.nrrd", SCAN, AFFINE), write_metaimage(tmp_path / "a.mha", SCAN, AFFINE)):
        loaded(path)
        path.write_bytes(path.read_bytes().replace(b"6 7 8", b"900 900 900", 1))
        declared.append(path)
    coarse = save(tmp_path / "coarse.nii", SCAN, np.diag([99, 99, 99, 1]))
    tracemalloc.start()
    try:
        for path in declared:
            with pytest.raises(InputError, match=r"declares 900x900x900 .*600,000,000.*MONAI_UQ_MAX_VOXELS"):
                loaded(path)
        with pytest.raises(InputError, match=r"resampled from 99x99x99 mm to 0\.75x0\.75x0\.75 mm, has 792x924x1056"):
            loaded(coarse, spacing=0.75)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_the_limit_is_adjustable(tmp_path, monkeypatch):
    path = save(tmp_path / "a.nii", SCAN, AFFINE)
    for limit, cause in (("335", "336 in all, over the limit of 335"), ("many", "must be a number")):
        monkeypatch.setenv("MONAI_UQ_MAX_VOXELS", limit)
        with pytest.raises(InputError, match=cause):
            loaded(path)
    monkeypatch.setenv("MONAI_UQ_MAX_VOXELS", "3.36e2")
    assert_is_the_scan(loaded(path))
    with pytest.raises(InputError, match="with all channels on its grid, has 6x7x8x2"):
        LoadCased("ab")({"image": [path, path]})
