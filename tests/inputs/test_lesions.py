import shutil
from pathlib import Path

import pytest
from helpers import noise, save
from stroke_trees import SISS, SPES, lesion, write_isles_2015, write_isles_2022

from monai_uq import InputError, read_lesion_cases
from monai_uq.cases.lesions import find_lesion_images


@pytest.mark.parametrize(
    ("sequences", "channels"),
    [(SISS, ["dwi", "flair", "t1", "t2"]), (SPES, ["dwi", "cbf", "cbv", "t1c", "t2", "tmax", "ttp"])],
)
def test_isles_2015(tmp_path, sequences, channels):
    source = read_lesion_cases(write_isles_2015(tmp_path, sequences, 2))
    assert source.channels == channels
    assert [case["case"] for case in source.cases] == ["1", "2"]
    for case in source.cases:
        assert [Path(path).name.split(".")[4].lower() for path in case["image"]] == [f"mr_{name}" for name in channels]
        assert ".OT." in case["label"]


def test_isles_2022(tmp_path):
    source = read_lesion_cases(write_isles_2022(tmp_path, 2))
    assert source.channels == ["dwi", "flair", "adc"]
    case = source.cases[1]
    assert (case["case"], case["patient"]) == ("sub-strokecase0002_ses-0001", "sub-strokecase0002")
    assert case["label"].endswith("sub-strokecase0002_ses-0001_msk.nii.gz")


def test_folders_with_named_sequences_and_several_visits(tmp_path):
    for folder in ("Zoë/baseline", "Zoë/later", "Max B/baseline", "Max B/later"):
        save(tmp_path / folder / "T2.nii", noise(2, 2, 2))
        save(tmp_path / folder / f"{Path(folder).name}_flair.NII.GZ", noise(2, 2, 2))
        save(tmp_path / folder / "Drawn.nii.gz", lesion())
    source = read_lesion_cases(tmp_path, label_name="drawn")
    assert source.channels == ["flair", "t2"]
    assert [case["patient"] for case in source.cases] == ["Max B", "Max B", "Zoë", "Zoë"]


def test_a_visit_with_a_name_of_its_own_stays_with_its_patient(tmp_path):
    for folder in ("a/baseline", "a/week6", "b/baseline"):
        save(tmp_path / folder / "T2.nii", noise(2, 2, 2))
    assert [case["patient"] for case in find_lesion_images(tmp_path, ["t2"])] == ["a", "a", "b"]


def test_a_missing_sequence_is_named_and_can_be_left_out(tmp_path):
    write_isles_2015(tmp_path, num_cases=2)
    shutil.rmtree(next(tmp_path.glob("training/2/*MR_T1*")))
    with pytest.raises(InputError, match="case 2 has no sequence 't1'"):
        read_lesion_cases(tmp_path)
    assert read_lesion_cases(tmp_path, sequences=["Flair", "DWI"]).channels == ["flair", "dwi"]


def test_a_missing_label_is_named_but_inference_needs_none(tmp_path):
    write_isles_2022(tmp_path, 2)
    shutil.rmtree(tmp_path / "derivatives" / "sub-strokecase0002")
    with pytest.raises(InputError, match="sub-strokecase0002_ses-0001 has no label"):
        read_lesion_cases(tmp_path)
    assert len(find_lesion_images(tmp_path, ["DWI"])) == 2


def test_two_candidates_are_not_chosen_between(tmp_path):
    for name in ("flair", "mask", "lesion"):
        save(tmp_path / "a" / f"{name}.nii.gz", lesion())
    with pytest.raises(InputError, match=r"either could be the label.*--label_name"):
        read_lesion_cases(tmp_path)
    assert read_lesion_cases(tmp_path, label_name="lesion").channels == ["flair"]


def test_the_multiple_sclerosis_cases(real_data):
    source = read_lesion_cases(real_data / "ms_lesions")
    assert (len(source.cases), len(source.channels), source.channels[0]) == (3, 4, "flair")
