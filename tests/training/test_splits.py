import numpy as np
import pytest
from helpers import noise, save
from scan_files import write_dicom

from monai_uq import InputError, read_decathlon, select_cases, split_by_number, split_cases, split_folds
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient, patient_of

CASES = [{"case": f"p{i:02}_{visit}", "patient": f"p{i:02}", "image": "x"} for i in range(23) for visit in "ab"]


def patients(cases):
    return {case["patient"] for case in cases}


def names(cases):
    return [case["case"] for case in cases]


@pytest.mark.parametrize("split", [split_cases(CASES), *(split_folds(CASES, fold) for fold in range(5))])
def test_every_patient_is_in_one_section(split):
    assert sum(len(patients(section)) for section in split.values()) == 23
    assert sorted(name for section in split.values() for name in names(section)) == names(CASES)
    assert all(split.values())


def test_five_folds_test_every_case_once():
    assert sorted(name for fold in range(5) for name in names(split_folds(CASES, fold)["test"])) == names(CASES)


def test_named_test_cases_take_their_patient_along():
    assert names(split_folds(CASES, test_cases="p03_a")["test"]) == ["p03_a", "p03_b"]
    with pytest.raises(InputError, match="p99"):
        split_folds(CASES, test_cases=["p99"])


def test_fewer_training_cases_change_no_other_section():
    few, everything = split_cases(CASES, max_training_cases=2), split_cases(CASES)
    assert len(few["training"]) == 4
    assert sorted(names(few["training"] + few["unused"])) == names(everything["training"])
    assert all(few[section] == everything[section] for section in ("validation", "calibration", "test"))
    assert select_cases(CASES, {section: names(cases) for section, cases in few.items()}) == everything["test"]


def test_the_test_section_never_holds_a_training_case():
    split = {"training": ["p00_a"], "test": ["p00_b"]}
    assert names(select_cases(CASES[:3], split)) == ["p00_b", "p01_a"]
    with pytest.raises(InputError, match="--section all"):
        select_cases(CASES[:1], split)


def test_impossible_splits_are_refused():
    with pytest.raises(InputError, match="leave none for training"):
        split_cases(CASES[:2])
    with pytest.raises(InputError, match="must be 0 to 4"):
        split_folds(CASES, fold=5)


def test_the_hippocampus_test_cases_are_the_last_forty(real_data):
    cases = read_decathlon(real_data / "Task04_Hippocampus").cases
    tested = names(split_cases(cases, max_test_cases=40)["test"])
    assert (len(tested), tested[0], tested[-1]) == (40, "hippocampus_299", "hippocampus_351")


def test_new_cases_can_calibrate_but_never_pass_for_training_cases():
    cases = [*CASES[0:8:2], CASES[1]]
    trained, kept, held, new, later_visit = names(cases)
    split = {"training": [trained], "calibration": [kept], "test": [held]}
    assert names(select_cases(cases, split, "calibration")) == [kept, new]
    assert names(select_cases(cases, split, "training")) == [trained, later_visit]


@pytest.mark.parametrize("divide", [split_cases, split_by_number, split_folds])
def test_sections_are_random_by_patient_and_repeat_under_a_seed(divide):
    cases = [{"case": f"site{index // 50}_{index:03}", "image": "x"} for index in range(100)]
    assert divide(cases, seed=1) == divide(cases[::-1], seed=1) != divide(cases, seed=2)
    for section in divide(cases):
        sites = [case["case"][4] for seed in range(20) for case in divide(cases, seed=seed)[section]]
        assert sites.count("0") / len(sites) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_few_patients_never_validate_on_their_training_cases(count):
    split = split_folds(CASES[: 2 * count], fold=None)
    assert sorted(names(split["training"] + split["validation"])) == names(CASES[: 2 * count])


def test_names_copies_and_dicom_ids_keep_one_persons_scans_together(tmp_path):
    together = [["sub-01_ses-1", "sub-01_ses-2"], ["a_frame01", "a_frame12"], ["b_visit1", "b_visit2"], ["c1"], ["c2"]]
    cases = [{"case": name, "image": "x"} for group in together for name in group]
    for name, seed in {"x": 0, "y": 0, "z": 1, "zz": 2}.items():
        cases.append({"case": name, "image": str(save(tmp_path / f"{name}.nii", noise(4, 4, 4, seed=seed)))})
    for seed, (name, patient) in enumerate({"d1": "P1", "d2": "P1", "d3": "P2"}.items(), start=5):
        write_dicom(tmp_path / name, noise(4, 4, 4, seed=seed).round(), np.eye(4), PatientID=patient)
        cases.append({"case": name, "image": str(tmp_path / name)})
    expected = [*together, ["x", "y"], ["z"], ["zz"], ["d1", "d2"], ["d3"]]
    assert sorted(map(names, group_by_patient(list(map(Case.of_item, cases))))) == sorted(expected)


def test_the_public_data_keep_their_test_cases_and_their_pairs(real_data):
    cases = read_decathlon(real_data / "Task04_Hippocampus").cases
    first, second = (split_cases(cases, max_test_cases=40, seed=seed) for seed in range(2))
    assert first["test"] == second["test"]
    assert first["calibration"] != second["calibration"]
    section = {int(case["case"][-3:]): name for name, own in first.items() for case in own}
    assert all(section.get(number + 1, name) == name for number, name in section.items() if number % 2)
    hearts = [{"case": f"patient{n:03}_frame01", "patient": f"patient{n:03}", "image": "x"} for n in range(1, 101)]
    assert names(split_by_number(hearts, seed=3)["test"]) == names(hearts[4::5])


@pytest.mark.parametrize("name", ["P01_visit1_T1", "P01_pre", "P01-post_flair", "P01_left", "P01_baseline_T2"])
def test_a_visit_or_a_side_in_a_name_is_no_other_patient(name):
    assert patient_of(Case(name)) == "P01"
    assert patient_of(Case("the_left_03")) == "the_left_03"
