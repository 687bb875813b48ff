"""Geometry and units are known, or they are not claimed."""

import json

import itk
import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, noise, oblique_affine, read_table, refusal, run_bundle, save
from monai import transforms as mt
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from pipelines import AFFINE, Threshold, block, drop_in
from scan_files import write_dicom, write_metaimage, write_nrrd
from scipy.spatial.transform import Rotation

import monai_uq
from monai_uq.io.images import open_image, read_image
from monai_uq.io.markups import read_markups, write_markups
from monai_uq.label.files import write_label

TO_RAS = np.diag([-1, -1, 1, 1])
SCAN = noise(4, 5, 6).round()


def random_affine(rng):
    axes = (
        Rotation.random(random_state=rng.integers(1000)).as_matrix() * rng.choice([-1, 1], 3) * rng.uniform(0.4, 3, 3)
    )
    return from_matvec(axes, rng.uniform(-90, 90, 3))


def as_itk_reads(path):
    image = itk.imread(str(path), itk.F)
    return TO_RAS @ from_matvec(
        np.array(image.GetDirection()) * np.array(image.GetSpacing()), np.array(image.GetOrigin())
    )


def with_two_forms(path, array, qform, sform, codes=(1, 2), unit="mm"):
    image = nib.Nifti1Image(array, None)
    image.set_qform(qform, codes[0])
    image.set_sform(sform, codes[1])
    image.header.set_xyzt_units(unit)
    nib.save(image, path)
    return path


@pytest.mark.parametrize("seed", range(24))
def test_a_nifti_grid_is_nibabels_and_its_viewer_grid_is_itks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    codes = [(1, 2), (1, 1), (2, 4), (0, 2), (1, 0), (0, 1)][seed % 6]
    unit, mm = [("mm", 1), ("micron", 1e-3), ("meter", 1e3), ("unknown", 1)][seed // 6]
    qform = random_affine(rng)
    sform = from_matvec(Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), rng.uniform(-9, 9, 3)) @ qform
    scale = np.diag([1 / mm] * 3 + [1])
    path = with_two_forms(tmp_path / "a.nii", SCAN, scale @ qform, scale @ sform, codes, unit)
    grid = open_image(path).grid
    np.testing.assert_allclose(scale @ grid.affine * mm, nib.load(path).affine * mm, atol=1e-3)
    np.testing.assert_allclose(grid.viewer_affine, as_itk_reads(path), atol=1e-3)
    assert grid.voxel_size == pytest.approx(abs(np.linalg.det(qform)) / 1000, rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_the_other_formats_grids_are_itks_and_their_units_count(tmp_path, seed):
    affine, space = random_affine(np.random.default_rng(seed)), ["left-posterior-superior", "right-anterior-superior"]
    nrrd = write_nrrd(tmp_path / "a.nrrd", SCAN, affine, space[seed % 2])
    metaimage = write_metaimage(tmp_path / "a.mha", SCAN, affine)
    for path in (nrrd, metaimage):
        np.testing.assert_allclose(open_image(path).grid.affine, as_itk_reads(path), atol=1e-5)
    series = write_dicom(tmp_path / "series", SCAN, affine)
    assert open_image(series).grid.voxel_size == pytest.approx(abs(np.linalg.det(affine)) / 1000, rel=1e-4)
    unit, mm = [("cm", 10), ("um", 1e-3), ("mm", 1), ("m", 1e3)][seed // 2]
    nrrd.write_bytes(
        nrrd.read_bytes().replace(b"endian:", f'space units: "{unit}" "{unit}" "{unit}"\nendian:'.encode())
    )
    metaimage.write_bytes(metaimage.read_bytes().replace(b"Offset", f"DistanceUnits = {unit}\nOffset".encode(), 1))
    for path in (nrrd, metaimage):
        np.testing.assert_allclose(open_image(path).grid.affine[:3], mm * affine[:3], rtol=1e-5)


@pytest.mark.parametrize(("space", "signs"), [("right-anterior-superior-time", [1, 1, 1]), ("LAST", [-1, 1, 1])])
def test_a_nrrd_space_with_time_keeps_left_and_right(tmp_path, space, signs):
    lines = f"NRRD0004\ntype: float\ndimension: 4\nspace: {space}\nsizes: 4 5 6 1\nendian: little\nencoding: raw\n"
    lines += "space directions: (1,0,0,0) (0,2,0,0) (0,0,3,0) (0,0,0,1)\nspace origin: (7,8,9,0)\n\n"
    (tmp_path / "a.nrrd").write_bytes(lines.encode() + SCAN.astype("<f4").tobytes("F"))
    image = read_image(tmp_path / "a.nrrd")
    np.testing.assert_allclose(image.affine, np.diag([*signs, 1]) @ from_matvec(np.diag([1, 2, 3]), [7, 8, 9]))
    np.testing.assert_array_equal(image[0], SCAN)


def test_a_voxel_offset_of_0_means_the_end_of_the_header(tmp_path):
    content = bytearray(save(tmp_path / "a.nii", SCAN).read_bytes())
    content[108:112] = bytes(4)
    (tmp_path / "a.nii").write_bytes(content)
    np.testing.assert_array_equal(read_image(tmp_path / "a.nii")[0], SCAN)


def test_meshes_and_nrrd_labels_overlay_an_image_whose_two_forms_differ(real_data, tmp_path):
    moved = from_matvec(np.eye(3), [30, -20, 10])
    path = with_two_forms(
        tmp_path / "a.nii.gz",
        load(real_data / "Task04_Hippocampus" / "imagesTr" / "hippocampus_001.nii.gz"),
        moved,
        np.eye(4),
    )
    options = {"dataset_dir": path, "output_dir": tmp_path / "out", "num_samples": 1, "figures": False}
    run_bundle("hippocampus_surface_ppca", "inference", **options)
    seg = tmp_path / "out" / "a" / "a_seg.nii.gz"
    np.testing.assert_allclose(as_itk_reads(seg), as_itk_reads(path), atol=1e-4)
    points = np.loadtxt(seg.with_name("a_mesh.vtk"), skiprows=5, max_rows=642)
    filled = apply_affine(as_itk_reads(path), np.argwhere(load(seg)))
    np.testing.assert_allclose(points.min(axis=0) + points.max(axis=0), filled.min(axis=0) + filled.max(axis=0), atol=3)
    write_label(read_image(seg).long(), tmp_path / "label.nrrd")
    np.testing.assert_allclose(as_itk_reads(tmp_path / "label.nrrd"), as_itk_reads(path), atol=1e-4)
    for label in (tmp_path / "label.nrrd", save(tmp_path / "label.nii", load(seg), nib.load(path).affine)):
        np.testing.assert_array_equal(
            monai_uq.LoadCased(["MRI"])({"image": path, "label": label})["label"][0], load(seg)
        )


@pytest.mark.parametrize("unit", ["um", ["um", "UCUM", "micrometer"]])
def test_markups_in_microns_are_read_as_such(tmp_path, unit):
    points, path = np.random.default_rng(0).uniform(-9, 9, (5, 3)).round(2), tmp_path / "a.mrk.json"
    write_markups({"curve": 1000 * points}, path)
    path.write_text(path.read_text().replace('"mm"', json.dumps(unit)))
    np.testing.assert_allclose(read_markups(path)[0], points)


def test_a_volume_in_microns_is_right_in_a_users_pipeline(tmp_path):
    microns = np.diag([800.0, 800, 2500, 1])
    path = with_two_forms(tmp_path / "a.nii.gz", block(), microns, microns, unit="micron")
    assert drop_in(path, tmp_path / "out")["volume_ml_1"] == pytest.approx(0.768)
    assert nib.load(tmp_path / "out" / "a" / "a_seg.nii.gz").header.get_xyzt_units()[0] == "micron"


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.npy"])
def test_a_file_without_a_voxel_size_gets_a_count_of_pixels(tmp_path, name):
    if name == "a.npy":
        np.save(tmp_path / name, block())
    else:
        Image.fromarray((255 * block((32, 32))).astype(np.uint8)).save(tmp_path / name, dpi=(300, 300))
    row = drop_in(tmp_path / name, tmp_path / "out", [mt.ScaleIntensityd("image")])
    assert row["pixels_1"] == (480 if name == "a.npy" else 80)
    assert not any("ml" in column for column in read_table(tmp_path / "out" / "cases.csv")[0])
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert not any(claim in page for claim in (", ml<", "mm across", "<b>R</b>"))
    assert nib.load(tmp_path / "out" / "a" / "a_seg.nii.gz").header.get_xyzt_units()[0] == "unknown"


def test_a_2d_image_with_a_pixel_size_gets_an_area(tmp_path):
    row = drop_in(save(tmp_path / "a.nii", block((32, 32)), AFFINE), tmp_path / "out")
    assert row["area_mm2_1"] == pytest.approx(80 * 0.64)


def swap(image):
    return image.permute(0, 2, 1, 3)


class Mirror(mt.MapTransform):
    def __call__(self, data):
        return data | {"image": data["image"].flip(2)}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (mt.Lambdad("image", lambda image: np.asarray(image) + 0), r"step 3 .*Lambdad.* drops the image's place"),
        (mt.ToNumpyd("image"), r"step 3 .*ToNumpyd.* drops the image's place"),
        (mt.Lambdad("image", swap), r"step 3 .*Lambdad.* moves the voxels"),
        (mt.Lambdad("image", lambda image: image.roll(2, 3)), r"step 3 .*Lambdad.* moves the voxels"),
        (mt.Lambdad("image", lambda image: image[:, 2:]), r"step 3 .*Lambdad.* moves the voxels"),
        (mt.Lambdad("image", lambda image: image.clamp(0, 1).flip(1)), r"step 3 .*Lambdad.* moves the voxels"),
        (Mirror("image"), r"step 3 .*Mirror.* moves the voxels"),
        (lambda item: item | {"image": mt.Flip(0)(item["image"])}, r"step 3 .*lambda.* has no inverse"),
    ],
)
def test_a_step_that_leaves_no_way_back_is_refused_by_name(tmp_path, step, cause):
    steps = [mt.Flipd("image", 2), step, mt.EnsureTyped("image")]
    with pytest.raises(monai_uq.InputError, match=cause):
        drop_in(save(tmp_path / "a.nii", block(), AFFINE), tmp_path / "out", steps)
    assert not (tmp_path / "out" / "a").exists()


@pytest.mark.parametrize(
    "step",
    [
        mt.Lambdad("image", swap, inv_func=swap),
        mt.Transposed("image", (0, 2, 1, 3)),
        mt.Lambdad("image", lambda image: image.clamp(0, 1) ** 2),
        mt.Lambdad("image", lambda image: (image - image.min()) / (image.max() - image.min())),
        mt.Lambdad("image", lambda image: image + 0.01 * torch.randn_like(image)),
        mt.Lambdad("image", mt.GaussianSmooth(0.3)),
        mt.Lambdad("image", lambda image: torch.cat([image, 1 - image])),
    ],
)
def test_own_steps_that_keep_or_restore_the_places_give_maps_in_place(tmp_path, step):
    row = drop_in(save(tmp_path / "a.nii", block(), oblique_affine()), tmp_path / "out", [mt.Flipd("image", 2), step])
    np.testing.assert_array_equal(load(tmp_path / "out" / "a" / "a_seg.nii.gz"), block() > 0.5)
    assert row["confidence"] == pytest.approx(1, abs=1e-3)


def test_an_own_step_may_put_a_pictures_colours_first(tmp_path):
    picture = np.repeat(255 * block((32, 40))[..., None], 3, axis=2).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "a.png")
    preprocessing = mt.Compose(
        [mt.LoadImaged("image"), mt.Lambdad("image", lambda image: image.permute(2, 0, 1) / 255)]
    )
    item = preprocessing({"image": tmp_path / "a.png"})
    item["pred"] = monai_uq.MCDropoutInferer(2, seed=0)(item["image"][None], Threshold())[0]
    assert monai_uq.SaveUncertaintyd(preprocessing, tmp_path / "out")(item)["row"]["pixels_1"] == 80


def test_a_bundle_asks_for_a_missing_orientation(organ_weights, tmp_path):
    path = with_two_forms(tmp_path / "a.nii.gz", noise(8, 8, 8), np.eye(4), np.eye(4), (0, 0))
    options = {"dataset_dir": path, "output_dir": tmp_path / "out", "checkpoint": organ_weights, "num_samples": 2}
    assert "--orientation LAS" in refusal(run_bundle, "hippocampus_uq", "inference", **options)
    run_bundle("hippocampus_uq", "inference", orientation="LPS", **options)
    save(tmp_path / "b.nii.gz", noise(8, 8, 8), TO_RAS)
    run_bundle("hippocampus_uq", "inference", **options | {"dataset_dir": tmp_path / "b.nii.gz"})
    np.testing.assert_allclose(*(load(tmp_path / "out" / name / f"{name}_prob.nii.gz") for name in "ab"), atol=1e-6)
