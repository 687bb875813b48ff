import pytest

from monai_uq import InputError, read_decathlon, select_cases, split_cases, split_folds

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
    assert few == everything | {"training": everything["training"][:4], "unused": everything["training"][4:]}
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
    trained, kept, held, new = names(CASES[:4])
    split = {"training": [trained], "calibration": [kept], "test": [held]}
    assert names(select_cases(CASES[:4], split, "calibration")) == [kept, new]
    assert names(select_cases(CASES[:4], split, "training")) == [trained]
