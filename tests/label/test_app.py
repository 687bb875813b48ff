"""The app on MONAI Label's local datastore, in this process."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load, save
from label_apps import (
    OHIF,
    SLICER,
    balance_classes,
    ohif_segments,
    read_as_ohif_does,
    read_as_slicer_does,
    slicer_segments,
    small_app,
    start_app,
)

from monai_uq.label.prediction import BANDS

pytest.importorskip("monailabel.config")
HTTPException = pytest.importorskip("fastapi").HTTPException
pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, monkeypatch):
    return lambda served: start_app(served, tmp_path / "studies", monkeypatch)


def test_from_no_weights_to_a_first_prediction(start, cases, tmp_path):
    served = small_app(tmp_path / "app", untrained=True, labels=["3=head", "7=tail"])
    app = start(served)
    assert (app.info()["models"], app.info()["labels"]) == ({}, ["head", "tail"])
    name = app.next_sample({"strategy": "least_confident"})["id"]
    request = {"model": "segmentation", "image": name, **SLICER}
    for call, options, cause in [
        (app.infer, request, "no weights yet"),
        (app.train, {"model": "segmentation"}, "Submit one"),
        (app.train, {"model": "segmentation", "max_epochs": "many"}, "take numbers"),
    ]:
        with pytest.raises(HTTPException, match=cause):
            call(options)

    truth = tmp_path / "truth" / f"{name}.nii.gz"
    app.datastore().save_label(name, str(truth), "final", slicer_segments("head", "tail"))
    np.testing.assert_array_equal(load(app.datastore().get_label_uri(name, "final")), np.array([0, 3, 7])[load(truth)])
    app.train({"model": "segmentation", "max_epochs": 1})
    assert app.info()["models"]["segmentation"]["labels"] == {"head": 1, "tail": 2}
    balance_classes(served, cases[0]["image"])
    label = read_as_slicer_does(app.infer(request)["file"])[0]
    assert np.unique(label).tolist() == [0, 1, 2]
    np.testing.assert_array_equal(np.array([0, 3, 7])[label], app.predictor(cases[int(name[-1])]["image"]).label()[0])
    with pytest.raises(HTTPException, match="result_extension"):
        app.infer(request | {"result_extension": ".png"})


def test_labels_that_came_past_the_app_are_checked_before_training(start, served, cases, tmp_path):
    from monailabel.datastore.local import LocalDatastore

    good, banded, flat = cases
    store = LocalDatastore(str(tmp_path / "studies"))
    store.save_label(banded["case"], banded["label"], "final", slicer_segments("anterior", BANDS[0]))
    save(tmp_path / "studies" / f"{flat['case']}.nii.gz", load(flat["image"]) * 0, nib.load(flat["label"]).affine)
    for case in (good, flat):
        shutil.copy(case["label"], tmp_path / "studies" / "labels" / "final")
    stats = start(served).train({"model": "segmentation", "max_epochs": 1})
    assert stats["training_cases"] == [good["case"]]
    assert "shows uncertainty" in stats["skipped"][banded["case"]]
    assert "one value" in stats["skipped"][flat["case"]]


def test_a_label_has_the_form_that_is_asked_for(start, served, cases):
    case = cases[0]
    save(Path(case["image"]), load(case["image"])[:29, :41, :29], nib.load(case["label"]).affine)
    balance_classes(served, case["image"])
    app, request = start(served), {"model": "segmentation", "image": case["case"]}
    expected = load(app.infer(request)["file"])
    assert (expected.size % 2, expected.max()) == (1, 2)
    for dtype in ("uint8", "uint16"):
        file = app.infer(request | OHIF | {"result_dtype": dtype})["file"]
        np.testing.assert_array_equal(read_as_ohif_does(Path(file).read_bytes(), dtype), expected.ravel("F"))
    plain = nib.load(app.infer(request | {"result_compress": "false", "result_dtype": "int16"})["file"])
    assert (Path(plain.get_filename()).suffix, plain.get_data_dtype()) == (".nii", np.int16)
    np.testing.assert_array_equal(plain.dataobj, expected)
    assert b"encoding: gzip" in Path(app.infer(request | SLICER)["file"]).read_bytes()
    for name, value in {"result_dtype": "complex", "result_compress": "perhaps"}.items():
        with pytest.raises(HTTPException, match=name):
            app.infer(request | {name: value})


def test_no_kind_of_file_becomes_a_final_label_unchecked(start, served, cases, tmp_path):
    store, case, truth = start(served).datastore(), cases[0]["case"], load(cases[0]["label"])
    np.uint16([0, 5, 2])[truth].ravel("F").tofile(tmp_path / "label.bin")
    store.save_label(case, str(tmp_path / "label.bin"), "final", ohif_segments(posterior=2, anterior=5))
    (tmp_path / "label.json").write_text("{}")
    for name, cause in {"label.bin": "shows uncertainty", "label.json": "is not an image"}.items():
        with pytest.raises(HTTPException, match=cause):
            store.save_label(case, str(tmp_path / name), "final", ohif_segments(anterior=2, uncertainty_low=5))
    np.testing.assert_array_equal(load(store.get_label_uri(case, "final")), truth)


def test_an_app_that_the_first_release_wrote_starts(start, served, cases):
    released = Path(__file__).parents[1] / "released" / "bundles" / "hippocampus_uq" / "configs"
    settings = {"format_version": 1, "bundle": served.name, "labels": served.labels, "channels": served.channels}
    (served.folder / "app.json").write_text(json.dumps(settings))
    app = start(served)
    assert list(app.info()["strategies"]) == ["least_confident", "most_epistemic", "random"]
    label = app.infer({"model": "segmentation", "image": cases[0]["case"], **SLICER})["file"]
    assert read_as_slicer_does(label)[0].shape == load(cases[0]["label"]).shape
    shutil.copytree(released, served.root / "configs", dirs_exist_ok=True)
    with pytest.raises(Exception, match="Copy the bundle anew"):
        app.infer({"model": "segmentation", "image": cases[0].name, **SLICER})


def test_stored_predictions_calibrate_nothing(start, served, cases):
    app = start(served)
    for case in cases:
        app.infer({"model": "segmentation", "image": case["case"], "save_label": True, "label_tag": "final"})
    assert app.info()["datastore"]["completed"] == 3
    assert "but there are 0" in app.train({"model": "calibration", "level": 0.5})["uncalibrated_because"]
