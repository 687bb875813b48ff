"""The findings that one scan gives by itself."""

import nibabel as nib
import numpy as np
import pytest
from abdomens import AFFINE, NAMES, abdomen, kinds, survey, write_cohort
from helpers import noise, oblique_affine, read_table, save
from PIL import Image
from scipy import ndimage

import monai_uq
from monai_uq.base.findings import has_fault, is_cut_off, kinds_in
from monai_uq.base.voxel_runs import VoxelRuns
from monai_uq.io.anatomy import is_heart_part, side_and_pair, usual_pieces
from monai_uq.prediction.findings import findings_in_scan

HEART = {1: "right ventricle", 2: "myocardium", 3: "left cavity"}
STACK = np.diag([1.5, 1.5, 10, 1])


def found(label, names=NAMES, affine=AFFINE, image=None):
    return kinds(findings_in_scan(survey(noise(*label.shape) if image is None else image, label, names, affine)))


def heart():
    """A stack that the ventricles fill from its first slice to its last."""
    (x, y, z), label = np.indices((100, 80, 9)), np.zeros((100, 80, 9), np.uint8)
    radius = 18 * np.sqrt(1 - (z / 8.4) ** 2)
    for value, centre, wall in ((1, 32, 0), (2, 55, 5), (3, 55, 0)):
        label[np.hypot(x - centre, y - 40) < radius + wall] = value
    return label


@pytest.mark.parametrize("shape", [(9, 7, 8), (12, 15, 1), (1, 9, 11), (6, 1, 9), (30, 1, 1)])
def test_runs_give_the_pieces_and_sections_of_the_plain_mask(shape):
    for seed, share in enumerate([0.05, 0.1, 0.2, 0.4, 0.9]):
        mask = np.random.default_rng(seed).random(shape) < share
        mask.flat[-1] = True
        runs = VoxelRuns.of(np.flatnonzero(mask), shape)
        expected = ndimage.label(mask, np.ones((3, 3, 3)))[0]
        np.testing.assert_array_equal(np.repeat(runs.pieces(), runs.lengths), expected[mask] - 1)
        for axis in range(3):
            np.testing.assert_array_equal(runs.sections(axis), mask.sum(axis=tuple({0, 1, 2} - {axis})))


def test_predict_tells_apart_what_had_one_row(tmp_path):
    scans = {name: abdomen(seed) for seed, name in enumerate(["clean", "swapped", "pieces", "slice", "none", "cut"])}
    scans["swapped"][1][...] = np.array([0, 1, 3, 2, 4])[scans["swapped"][1]]
    scans["pieces"][1][20:26, 2:7, 2:7] = 1
    scans["slice"][1][:24, :, 27] = 0
    scans["none"][1][24:, :, 19:] = 0
    scans["cut"] = tuple(values[..., 10:] for values in scans["cut"])
    run = monai_uq.predict(*write_cohort(tmp_path, scans), tmp_path / "out", labels=NAMES, unions=["kidneys=2+3"])
    assert {row["case"]: row["findings"] for row in read_table(run.table_path("cases"))} == {
        "clean": "",
        "swapped": "On the wrong side: kidney_right, kidney_left.",
        "pieces": "In fragments: liver.",
        "slice": "In fragments: spleen. Slice missing: spleen.",
        "none": "Absent: liver.",
        "cut": "Cut off: kidney_right, kidney_left.",
    }
    rows = {(row["case"], row["structure"]): row for row in read_table(run.table_path("structures"))}
    assert [key for key, row in rows.items() if is_cut_off(row)] == [
        ("cut", name) for name in (NAMES[2], NAMES[3], "kidneys")
    ]
    assert "at the bottom, so its volume is only a lower bound" in rows["cut", "kidneys"]["findings"]
    assert (has_fault(rows["cut", "kidneys"]), has_fault(rows["none", "liver"])) == (False, True)
    assert kinds_in(rows["slice", "spleen"]["findings"]) == ["fragments", "missing_slice"]
    assert rows["slice", "spleen"]["finding_k"] == "27"
    stray = [int(rows["pieces", "liver"][f"finding_{axis}"]) for axis in "ijk"]
    assert (scans["pieces"][1][tuple(stray)], stray[2] < 7) == (1, True)

    result = monai_uq.assess(tmp_path / "masks", tmp_path / "images" / "pieces.nii", labels=NAMES)
    assert [str(own) for own in result["liver"].findings] == [rows["pieces", "liver"]["findings"]]
    assert "In fragments: liver." in repr(result)


@pytest.mark.parametrize("codes", ["LPS", "SAR", "ILA"])
def test_sides_are_the_patients_however_the_file_is_stored(codes):
    label = abdomen(0)[1][..., :28]
    turn = nib.orientations.ornt_transform(nib.io_orientation(AFFINE), nib.orientations.axcodes2ornt(codes))
    for values, wrong in (([0, 1, 2, 3, 4], {}), ([0, 1, 3, 2, 4], {2: ["wrong_side"], 3: ["wrong_side"]})):
        affine = oblique_affine((-5, 5, 5))
        stored = nib.Nifti1Image(np.array(values, np.uint8)[label], affine).as_reoriented(turn)
        findings = findings_in_scan(survey(noise(*stored.shape), np.asarray(stored.dataobj), NAMES, stored.affine))
        assert kinds(findings) == {1: ["cut_off"], 4: ["cut_off"], **wrong}
        assert "at the top" in str(findings[1][0])


def test_a_scan_that_was_padded_is_cut_where_its_image_ends():
    image, label = abdomen(0)
    image[..., 28:], label[..., 28:] = 0, 0
    assert found(label, image=image) == {1: ["cut_off"], 4: ["cut_off"]}
    # Neither an image that is masked to its organs nor a drawn one has such an end.
    image, label = abdomen(0)
    assert found(label, image=image * (label > 0)) == found(label, image=label) == {}


def test_an_organ_is_cut_although_a_network_has_shied_away_from_the_last_slice():
    ball = (np.linalg.norm(np.indices((41, 41, 45)) - 20, axis=0) <= 20).astype(np.uint8)
    half = np.pad(ball[..., 19:], [(2, 2), (2, 2), (0, 0)])
    half[:, :, 0], half[22, 22, 0] = 0, 1
    assert found(half, {1: "organ"}, np.eye(4)) == {1: ["cut_off"]}
    assert found(ball, {1: "organ"}, np.eye(4)) == {}


def test_a_whole_ball_of_few_voxels_may_touch_the_edge():
    rng, places = np.random.default_rng(0), np.moveaxis(np.indices((14, 14, 14)), 0, -1)
    for radius in rng.uniform(2.8, 6, 40):
        centre = [radius - rng.uniform(0, 0.3), *rng.uniform(6.3, 6.7, 2)]
        ball = (np.linalg.norm(places - centre, axis=-1) <= radius).astype(np.uint8)
        assert found(ball, {1: "organ"}, np.eye(4)) == {}
        assert found(ball[round(radius * 0.7) :], {1: "organ"}, np.eye(4)) == {1: ["cut_off"]}


def test_pieces_that_may_be_joined_beyond_the_scan_are_no_fragments():
    label = np.zeros((30, 20, 30), np.uint8)
    label[5:9, 5:9, 20:], label[15:19, 5:9, 5:] = 1, 1
    assert found(label, {1: "aorta"}) == {1: ["cut_off"]}


def test_what_is_out_of_view_is_not_absent_but_a_vertebra_between_two_is():
    label = abdomen(0)[1]
    assert found(label[..., :19]) == {}
    assert found(np.where(label == 3, 0, label)) == {3: ["absent"]}
    assert found(np.array([0, 1, 0, 2, 4])[label]) == {2: ["wrong_side"]}
    spine, names = np.zeros((10, 10, 30), np.uint8), dict(enumerate(("T11", "T12", "L1", "L2"), start=1))
    spine[3:7, 3:7, 20:25], spine[3:7, 3:7, 4:9] = 1, 3
    assert found(spine, {value: f"vertebrae_{name}" for value, name in names.items()}) == {2: ["absent"]}


@pytest.mark.parametrize("names", [HEART, {1: "RV", 2: "MYO", 3: "LV"}, {value: f"label {value}" for value in HEART}])
def test_a_short_axis_stack_may_end_with_its_heart_but_not_half_way(names):
    assert found(heart(), names, STACK) == found(heart()[::-1, :, ::-1], names, STACK) == {}
    assert found(heart()[..., :5], names, STACK) == {value: ["cut_off"] for value in HEART}
    assert found(heart()[30:], names, STACK) == {1: ["cut_off"]}


@pytest.mark.parametrize("name", ["lesion", "liver tumour", "label 1"])
def test_scattered_lesions_get_no_finding(name):
    for seed in range(5):
        field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(50, 50, 40)), 1.5, mode="constant")
        label = (field > np.quantile(field, 0.99)).astype(np.uint8)
        label[:3, :3, :3] = 1
        assert found(label, {1: name}) == {}


def test_cells_on_the_edge_of_a_picture_get_none_but_one_halved_organ_does(tmp_path):
    cells = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 80)), 2) > 0.15
    for name, mask in (("cells", cells), ("halved", np.hypot(*np.indices((80, 80)) - [[[5]], [[40]]]) < 25)):
        for folder, pixels in (("images", noise(80, 80)), ("masks", mask * 255)):
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / folder / f"{name}.png")
    rows = monai_uq.predict(tmp_path / "masks", tmp_path / "images", tmp_path / "out").table("structures")
    assert rows["cut_off"].tolist() == [False, True]
    assert rows["findings"][1] == "Cut off: it leaves the field of view, so its area is only a lower bound."


def test_a_file_without_an_orientation_has_no_sides(tmp_path):
    image, label = abdomen(0)
    for folder, values in (("images", image), ("masks", np.array([0, 1, 3, 2, 4], np.uint8)[label])):
        stored = nib.load(save(tmp_path / folder / "a.nii.gz", values, AFFINE))
        stored = nib.Nifti1Image(np.asarray(stored.dataobj), None, stored.header)
        stored.set_sform(None, 0)
        stored.set_qform(None, 0)
        nib.save(stored, tmp_path / folder / "a.nii.gz")
    assert not monai_uq.assess(tmp_path / "masks", tmp_path / "images" / "a.nii.gz", labels=NAMES).row["findings"]


def test_the_names_of_totalsegmentator_and_freesurfer_are_understood():
    one = ["Left-Thalamus-Proper", "Brain-Stem", "lung_upper_lobe_left", "rib_right_10", "vertebrae_L5", "Kidney_R"]
    unknown = ["kidney_cyst_left", "WM-hypointensities", "Left-Lateral-Ventricle", "colon", "liver_vessels", "label 3"]
    assert [usual_pieces(name) for name in [*one, "kidneys", *unknown]] == [1] * 6 + [2] + [None] * 6
    for left, right in [("ctx-lh-insula", "ctx-rh-insula"), ("Left-Lateral-Ventricle", "Right-Lateral-Ventricle")]:
        assert side_and_pair(left) == ("left", side_and_pair(right)[1])
    assert not any(map(side_and_pair, ["heart_ventricle_left", "atrial_appendage_left", "vertebrae_L1", "RV"]))
    assert not any(map(is_heart_part, ["3rd-Ventricle", "Left-Lateral-Ventricle", "ventricle", ""]))
