"""Training's defaults are safe for anyone's labels."""

import json

import numpy as np
import pytest
from helpers import TINY_HIPPOCAMPUS, config_files, noise, refusal, run_bundle, save
from monai.bundle import ConfigWorkflow

import monai_uq
from monai_uq.cases.names import names_a_side, without_side

LEFT, RIGHT, FRONT, BACK = np.s_[3:9, 8:16], np.s_[15:21, 8:16], np.s_[9:15, 14:20], np.s_[9:15, 4:10]


def data_set(folder, names, places, affine=None, num_cases=6):
    """``places`` gives, for a case's number, where each label lies, or None."""
    entries = []
    for number in range(num_cases):
        label = np.zeros((24, 24, 16), np.uint8)
        for value, place in enumerate(places(number), start=1):
            if place:
                label[place][..., 4:12] = value
        save(folder / "imagesTr" / f"{number}.nii", noise(24, 24, 16, seed=number) + 50 * (label > 0), affine)
        save(folder / "labelsTr" / f"{number}.nii", label, affine)
        entries.append({"image": f"imagesTr/{number}.nii", "label": f"labelsTr/{number}.nii"})
    description = {"modality": {"0": "CT"}, "labels": dict(enumerate(["background", *names])), "training": entries}
    (folder / "dataset.json").write_text(json.dumps(description))
    return monai_uq.read_decathlon(folder)


@pytest.mark.parametrize(
    ("names", "places", "affine", "can_mirror"),
    [
        (["a", "b"], lambda _: [LEFT, RIGHT], None, False),
        (["a"], lambda _: [RIGHT], None, False),
        (["Kidney_L"], lambda _: [FRONT], None, False),
        (["a", "b"], lambda _: [FRONT, BACK], np.eye(4)[[1, 0, 2, 3]], False),
        (["a", "b"], lambda n: [np.s_[:6], np.s_[6:12]] if n % 2 else [np.s_[12:18], np.s_[18:]], None, False),
        (["a", "b"], lambda _: [FRONT, BACK], None, True),
        (["lesion"], lambda n: [[LEFT, RIGHT][n % 2]], None, True),
    ],
)
def test_labels_are_mirrored_only_if_they_do_not_tell_left_from_right(tmp_path, names, places, affine, can_mirror):
    data = data_set(tmp_path, names, places, affine)
    assert monai_uq.survey_labels(data.cases, data.labels).can_mirror == can_mirror


def test_a_structure_that_some_scan_lacks_may_be_absent(tmp_path):
    data = data_set(tmp_path, ["organ", "tumour"], lambda number: [FRONT, BACK if number else None])
    assert monai_uq.survey_labels(data.cases, data.labels).always_present == [1]


def test_default_training_never_exchanges_left_and_right(tmp_path):
    data_set(tmp_path, ["one", "other"], lambda _: [LEFT, RIGHT])
    options = TINY_HIPPOCAMPUS | {"dataset_dir": str(tmp_path), "patch_size": [24, 24, 16]}
    workflow = ConfigWorkflow(config_files("hippocampus_uq", "train"), workflow_type="train", **options)
    workflow.initialize()
    for _ in range(40):
        (patch,) = workflow.train_dataset[0]
        left, right = (patch["label"][k].nonzero()[:, 0].float().mean() for k in (1, 2))
        assert left < right
    assert workflow.parser.get_parsed_content("spec").settings["flip_axes"] == []


def test_the_hippocampus_and_the_lesions_are_mirrored(real_data):
    for data in (
        monai_uq.read_decathlon(real_data / "Task04_Hippocampus"),
        monai_uq.read_lesion_cases(real_data / "ms_lesions"),
    ):
        assert monai_uq.survey_labels(data.cases, data.labels).can_mirror


def test_names_that_say_a_side():
    assert all(map(names_a_side, ["left kidney", "LeftLung", "Parotid_R", "rib_right_12", "Niere links", "L-Femur"]))
    assert not any(map(names_a_side, ["liver", "bright spot", "cleft", "LV", "Anterior", "label 1", "L5"]))
    assert without_side("rib_left_1") == without_side("Rib_Right_1") != without_side("rib_right_2")


@pytest.mark.parametrize("bundle", monai_uq.list_bundles())
def test_phantoms_are_trained_on_only_when_asked_for(bundle, tmp_path):
    assert "--phantoms true" in refusal(run_bundle, bundle, "train", output_dir=tmp_path / "out")
    assert not list(tmp_path.rglob("*.pt"))
