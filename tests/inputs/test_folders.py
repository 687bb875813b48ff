import json
import os
import sys

import pytest
from helpers import dropout_net, noise, oblique_affine, refusal, save
from scan_files import write_dicom

import monai_uq
from monai_uq import InputError, LoadCased, find_images, predict, read_decathlon
from monai_uq.cases.lesions import find_lesion_images
from monai_uq.cases.short_axis import find_short_axis_images
from monai_uq.io.map_files import write_map

NNUNET = {"channel_names": {"0": "FLAIR", "1": "DWI"}, "labels": {"background": 0, "core": 1}, "file_ending": ".nrrd"}


def touch(root, *names):
    """Empty files will do, since finding cases reads no voxel."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def names(cases, key="case"):
    return [case[key] for case in cases]


def files(case):
    return [os.path.basename(path) for path in case["image"]]  # noqa: PTH119


@pytest.fixture
def nnunet(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps(NNUNET))
    images = [f"images{case}_000{channel}.nrrd" for case in ("Tr/a", "Tr/b_1", "Ts/c") for channel in (0, 1)]
    return touch(tmp_path, *images, "labelsTr/a.nrrd", "labelsTr/b_1.nrrd")


def test_junk_labels_and_our_own_maps_are_passed_over(tmp_path):
    touch(tmp_path, "._a.nii.gz", ".DS_Store", "a.json", "__MACOSX/a.nii", ".git/b.nii", "Labels/a.nii", "b/c d/é.mha")
    case = LoadCased("a")({"image": save(tmp_path / "a.nii.gz", noise(2, 2, 2))})
    write_map(case["image"], tmp_path / "output", "a", "image")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert names(find_images(tmp_path)) == ["a", "é"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a/t1.nii", "b/t1.nii", "b/t2.nii", "c/own.nii"], ["a_t1", "b_t1", "b_t2", "own"]),
        (["t1.nii", "old/T1.nii"], ["t1", "old_T1"]),
        (["x/a/mri/t1.nii", "x/b/mri/t1.nii"], ["a_mri_t1", "b_mri_t1"]),
        (["a.nii", "a.nii.gz", "a.nrrd", "b.nii"], ["a_nii", "a_nii_gz", "a_nrrd", "b"]),
        (["a/e\u0301.nii", "b/é.nii"], ["a_e\u0301", "b_é"]),
        (["scan_0000.nii", "scan_0001.nii"], ["scan_0000", "scan_0001"]),
    ],
)
def test_equal_names_are_told_apart(tmp_path, paths, expected):
    assert names(find_images(touch(tmp_path, *paths), ["MRI"])) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_from_an_old_archive_can_be_written_to_a_table(tmp_path):
    assert names(find_images(touch(tmp_path, os.fsdecode(b"Zo\xeb.nii")))) == ["Zo\ufffd"]


def test_an_image_that_is_not_read_is_a_case_unless_it_was_converted(tmp_path):
    assert names(find_images(touch(tmp_path, "a.nii", "a.mgz", "b.mgz", "c.hdr", "c.img"))) == ["a", "b", "c"]


def test_one_file_is_a_data_set(tmp_path):
    assert names(find_images(touch(tmp_path, "a.nii", "b.nii") / "b.nii")) == ["b"]


def test_nnunet(nnunet):
    source = read_decathlon(nnunet)
    assert (source.channels, source.labels) == (["FLAIR", "DWI"], {0: "background", 1: "core"})
    assert (names(source.cases), files(source.cases[1])) == (["a", "b_1"], ["b_1_0000.nrrd", "b_1_0001.nrrd"])
    assert source.cases[1]["label"] == str(nnunet / "labelsTr" / "b_1.nrrd")
    assert monai_uq.read_lesion_cases(nnunet).cases == read_decathlon(nnunet / "dataset.json").cases == source.cases
    assert find_images(nnunet) == find_images(nnunet / "imagesTs")
    assert names(find_images(nnunet)) == ["c"]


@pytest.mark.parametrize("find", [find_images, find_lesion_images])
def test_nnunets_channels_are_matched_to_the_models_by_name(nnunet, find):
    assert files(find(nnunet, ["dwi", "flair"])[0]) == ["c_0001.nrrd", "c_0000.nrrd"]
    with pytest.raises(InputError, match=r"dataset\.json: names the channels"):
        find(nnunet, ["dwi", "adc"])


def test_a_missing_channel_fails_its_own_case(nnunet):
    (nnunet / "imagesTr" / "a_0000.nrrd").unlink()
    first, second = read_decathlon(nnunet).cases
    assert "fault" not in second
    with pytest.raises(InputError, match="case a needs one file each from _0000 to _0001"):
        LoadCased("ab")(first)


def test_nnunets_regions_give_their_values(nnunet):
    (nnunet / "dataset.json").write_text(json.dumps(NNUNET | {"labels": {"background": 0, "whole": [1, 2]}}))
    assert read_decathlon(nnunet).labels == {0: "background", 1: "label 1", 2: "label 2"}


def test_the_first_nnunet_lists_its_files_without_their_channel(nnunet):
    training = [{"image": "./imagesTr/a.nrrd", "label": "./labelsTr/a.nrrd"}]
    description = {"modality": NNUNET["channel_names"], "labels": {"1": "core"}, "training": training}
    (nnunet / "dataset.json").write_text(json.dumps(description))
    assert files(read_decathlon(nnunet).cases[0]) == ["a_0000.nrrd", "a_0001.nrrd"]


def test_sequences_of_several_cases_in_one_folder(tmp_path):
    touch(tmp_path, *(f"{case}_{name}.nii" for case in ("p_1", "p_2") for name in ("T1", "FLAIR", "mask")))
    source = monai_uq.read_lesion_cases(tmp_path)
    assert (names(source.cases), source.channels) == (["p_1", "p_2"], ["flair", "t1"])
    assert files(find_lesion_images(tmp_path, ["t1", "flair"])[1]) == ["p_2_T1.nii", "p_2_FLAIR.nii"]


def test_sequences_as_dicom_series_and_a_case_that_lacks_one(tmp_path):
    scan = noise(3, 4, 2).round(), oblique_affine()
    for name in ("DWI", "FLAIR"):
        write_dicom(tmp_path / "a" / name, *scan)
        write_dicom(tmp_path / "b", *scan, name + "{}", SeriesDescription=name)
    touch(tmp_path, "c/dwi.nii")
    *whole, lacking = find_lesion_images(tmp_path, ["dwi", "flair"])
    assert names(whole) == ["a", "b"]
    assert [LoadCased("ab")(case)["image"].shape for case in whole] == [(2, 3, 4, 2)] * 2
    with pytest.raises(InputError, match="case c has no sequence 'flair'"):
        LoadCased("ab")(lacking)


@pytest.mark.parametrize(
    ("paths", "patients"),
    [
        (["p1/p1_frame01.nii", "p1/p1_frame12.nii", "p1/p1_4d.nii", "p1/p1_frame01_gt.nii"], ["p1", "p1"]),
        (["a/ED.nii", "a/ES.nii", "b/ED.nii"], ["a", "a", "b"]),
        (["x/p_ED.nii", "x/p_ES.nii", "y/p_ED.nii"], ["x_p", "x_p", "y_p"]),
        (["a/ED.nii", "a/ES.nii"], ["a", "a"]),
    ],
)
def test_the_phases_of_a_heart_share_a_patient(tmp_path, paths, patients):
    assert names(find_short_axis_images(touch(tmp_path, *paths)), "patient") == patients


def test_a_cine_file_on_its_own_is_split(tmp_path):
    save(tmp_path / "p_4d.nii.gz", noise(3, 3, 3, 2))
    cases = find_short_axis_images(tmp_path)
    assert (names(cases), names(cases, "phase")) == (["p_4d_phase01", "p_4d_phase02"], [0, 1])
    assert len({*names(cases, "patient")}) == 1


def test_hearts_in_nnunets_layout(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps(NNUNET | {"channel_names": {"0": "cine"}}))
    touch(
        tmp_path,
        *(f"{it}.nrrd" for phase in ("ED", "ES") for it in (f"imagesTr/p_{phase}_0000", f"labelsTr/p_{phase}")),
    )
    for cases in (monai_uq.read_short_axis_cases(tmp_path), find_short_axis_images(tmp_path)):
        assert (names(cases), names(cases, "patient")) == (["p_ED", "p_ES"], ["p", "p"])


def test_a_link_to_a_scan_that_is_found_anyway_is_no_second_case(tmp_path):
    root = save(tmp_path / "in" / "v2" / "a.nii", noise(4, 4, 4)).parents[1]
    (root / "latest").symlink_to("v2")
    (root / "newest.nii").symlink_to("v2/a.nii")
    for name in ("outside", "outside_again"):
        (root / name).symlink_to(save(tmp_path / "elsewhere" / "b.nii", noise(4, 4, 4)).parent)
    assert [case["image"] for case in find_images(root)] == [str(root / "outside/b.nii"), str(root / "v2/a.nii")]


def test_a_name_that_is_too_long_for_a_file_fails_alone_and_says_so(tmp_path):
    for name in ("a", "y" * 235, "z" * 251):
        save(tmp_path / "in" / f"{name}.nii", noise(4, 4, 4))
    message = refusal(predict, dropout_net(), tmp_path / "in", tmp_path / "out")
    assert "2 of 3 case(s) failed" in message
    assert message.count("this name is too long for a file") == 2
