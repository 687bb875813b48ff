"""The app on MONAI Label's local datastore, in this process."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from helpers import load, save
from label_apps import SLICER, balance_classes, read_as_slicer_does, slicer_segments, small_app

from monai_uq.label.bands import BANDS

settings = pytest.importorskip("monailabel.config").settings
HTTPException = pytest.importorskip("fastapi").HTTPException
pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, monkeypatch):
    from monai_uq.label.app import UncertaintyApp

    # Scoring by itself would call a server, and there is none.
    for name in ("AUTO_UPDATE_SCORING", "DATASTORE_AUTO_RELOAD", "SESSIONS"):
        monkeypatch.setattr(settings, f"MONAI_LABEL_{name}", False)
    monkeypatch.setattr(settings, "MONAI_LABEL_INFER_CONCURRENCY", 1)
    return lambda served: UncertaintyApp(str(served.folder), str(tmp_path / "studies"), {})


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
