import pickle
from pathlib import Path

import numpy as np
from helpers import load, refusal
from monai.data import CacheDataset, DataLoader, Dataset, PersistentDataset
from monai.transforms import LoadImaged

import monai_uq
from monai_uq import Case


def test_a_case_takes_paths_as_users_type_them():
    case = Case("a", "scan.nii.gz", ["one.nii", Path("two.nii")], patient=7, phase=0)
    assert (case.images, case.labels) == ((Path("scan.nii.gz"),), (Path("one.nii"), Path("two.nii")))
    item = {"case": "a", "image": "scan.nii.gz", "label": ["one.nii", "two.nii"], "patient": "7", "phase": 0}
    assert dict(case) == item
    assert vars(Case.of_item(item)) == vars(case) == vars(pickle.loads(pickle.dumps(case)))
    assert "its labels must be paths" in refusal(Case, "a", "scan.nii", np.zeros(3))


def test_a_users_dictionaries_keep_their_own_entries():
    items = [{"image": f"{name}.nii", "label": 1, "weight": 0.5} for name in "ab"]
    assert monai_uq.select_cases(items, {"training": ["a"]}) == [items[1] | {"case": "b"}]


def test_monais_data_sets_take_cases(organ_data, tmp_path):
    cases, loader = monai_uq.read_decathlon(organ_data).cases[:2], LoadImaged(["image", "label"])
    for dataset in (
        Dataset(cases, loader),
        CacheDataset(cases, loader, progress=False, hash_as_key=True),
        PersistentDataset(cases, loader, tmp_path),
    ):
        for case, batch in zip(cases, DataLoader(dataset), strict=True):
            assert batch["case"] == [case.name]
            np.testing.assert_array_equal(batch["label"][0], load(case.labels[0]))
