import json

import numpy as np
import pytest
from helpers import dropout_net, noise, save
from studies import write_study

from monai_uq import InputError, calibrate, find_images, read_decathlon
from monai_uq.prediction import truth

DESCRIPTION = {
    "modality": {"1": "ADC", "0": "T2"},
    "labels": {"0": "background", "4": "tumeur à droite"},
    "training": [{"image": "./imagesTr/a.1.nii.gz", "label": "labelsTr\\a.1.nii.gz"}],
}


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "imagesTr" / "a.1.nii.gz", noise(2, 2, 2, 2))
    save(tmp_path / "labelsTr" / "a.1.nii.gz", np.zeros((2, 2, 2), np.uint8))
    (tmp_path / "imagesTr" / "._a.1.nii.gz").write_bytes(b"junk")
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_channels_and_classes_come_from_the_description(root, encoding):
    (root / "dataset.json").write_text(json.dumps(DESCRIPTION, ensure_ascii=False), encoding=encoding)
    source = read_decathlon(root)
    assert source.channels == ["T2", "ADC"]
    assert source.labels == {0: "background", 4: "tumeur à droite"}
    assert [case["case"] for case in source.cases] == ["a.1"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"training": []}, 'dataset.json: "training" lists no cases'),
        ({"training": [{"image": "imagesTr/a.1.nii.gz"}]}, 'has no "label" path'),
        ({"training": [{"image": "imagesTr/a.1.nii.gz", "label": "b.nii.gz"}]}, "b.nii.gz: this label .* missing"),
        ({"training": DESCRIPTION["training"] * 2}, "both are case 'a.1'"),
        ({"labels": {"0": "background"}}, "background alone"),
        ({"modality": {"0": None}}, '"modality" must map whole numbers to names'),
        ({"labels": {"tumour": "one"}}, '"labels" must map whole numbers'),
    ],
)
def test_a_faulty_description_is_named_with_the_cause(root, change, cause):
    (root / "dataset.json").write_text(json.dumps(DESCRIPTION | change))
    with pytest.raises(InputError, match=cause):
        read_decathlon(root)


def test_broken_json_is_named_with_its_line(root):
    (root / "dataset.json").write_text('{\n"labels": }')
    with pytest.raises(InputError, match=r"dataset\.json: is not valid JSON.*line 2"):
        read_decathlon(root)


def test_inference_takes_a_folder_or_a_root_and_skips_junk(root):
    assert find_images(root) == find_images(root / "imagesTr")
    assert [case["case"] for case in find_images(root)] == ["a.1"]
    save(root / "imagesTs" / "new.NII", noise(2, 2, 2))
    assert [case["case"] for case in find_images(root)] == ["new"]


def test_a_description_in_capitals_and_labels_that_are_images(tmp_path):
    save(tmp_path / "images" / "a.nii", np.zeros((8, 8, 8), np.uint8))
    save(tmp_path / "labels" / "a.nii", np.arange(512, dtype=np.int16).reshape(8, 8, 8))
    with pytest.raises(InputError, match=r"a\.nii: holds 512 values from 0 to 511, and so is an image"):
        read_decathlon(tmp_path)
    entries = [{"image": "images/a.nii", "label": "labels/a.nii"}]
    (tmp_path / "dataset.JSON").write_text(json.dumps({"modality": {0: "CT"}, "labels": {1: "a"}, "training": entries}))
    assert read_decathlon(tmp_path).channels == ["CT"]


@pytest.mark.slow
def test_a_calibration_reads_each_label_once_for_all_its_copies(tmp_path, monkeypatch):
    read, paths = truth.read_label_on, []
    monkeypatch.setattr(truth, "read_label_on", lambda *args, **more: paths.append(args[1]) or read(*args, **more))
    data = write_study(tmp_path / "data", range(2))
    calibrate(dropout_net(), data, tmp_path / "fit", 0.5, confidence=0.5, num_samples=2, num_copies=2)
    assert paths == sorted((data / "labels").iterdir())
