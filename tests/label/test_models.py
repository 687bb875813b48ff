"""Each kind of model gives in the app what it gives in the workflow. tests/models/test_nnunet.py has the nnU-Net."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from foreign_bundles import write_bundle
from helpers import load, refusal, save
from label_apps import SLICER, organ_cases, read_as_slicer_does, slicer_segments, small_app, start_app
from PIL import Image

import monai_uq
from monai_uq.cli import main
from monai_uq.label.calibrating import Calibrating
from monai_uq.label.prediction import ServedCase, find_bands, plain_scores
from monai_uq.label.ranking import ScoreBook
from monai_uq.label.writing import read_app, write_app

NAMES = ["head", "4=tail"]


def save_members(folder, cases, count):
    """Each true label, shifted further in each member and each case."""
    for number, case in enumerate(cases, start=1):
        truth = nib.load(case["label"])
        for member in range(count):
            shifted = np.uint8([0, 1, 4])[np.roll(load(case["label"]), 1 + number * member, axis=0)]
            save(folder / f"fold_{member}" / f"{case['case']}.nii.gz", shifted, truth.affine)
        save(
            folder.with_name("truth") / f"{case['case']}.nii.gz", np.uint8([0, 1, 4])[load(case["label"])], truth.affine
        )
    return folder


def assert_as_the_workflow(served, image, model, out, calibration=None, **options):
    (row,) = monai_uq.predict(model, image, out, calibration, **options).rows
    prediction, stem = ServedCase(served, str(image)), out / row["case"] / row["case"]
    assert load(f"{stem}_seg.nii.gz").any()
    np.testing.assert_array_equal(prediction.label()[0].squeeze(), load(f"{stem}_seg.nii.gz").squeeze())
    np.testing.assert_allclose(load(prediction.maps["epistemic"]), load(f"{stem}_epistemic.nii.gz"), atol=1e-6)
    figures = {name: value for name, value in plain_scores(row).items() if isinstance(value, float)}
    assert "confidence" in figures
    assert {name: prediction.scores[name] for name in figures} == pytest.approx(figures, rel=1e-4)
    return prediction


@pytest.mark.slow
def test_saved_predictions_are_served_ranked_and_calibrated(cases, tmp_path, capsys):
    saved = save_members(tmp_path / "saved", cases, 3)
    main(["label-app", str(tmp_path / "app"), "--model", str(saved), "--labels", *NAMES])
    assert "no network to train" in capsys.readouterr().out
    served = read_app(tmp_path / "app")
    prediction = assert_as_the_workflow(served, cases[0]["image"], saved, tmp_path / "out", labels=NAMES)
    disputed = np.ptp([load(path) for path in saved.glob(f"*/{cases[0]['case']}.nii.gz")], axis=0) > 0
    np.testing.assert_array_equal(find_bands(prediction, "total"), 3 * disputed)

    book, images = ScoreBook(served), {case["case"]: case["image"] for case in cases}
    images["new"] = str(shutil.copy(cases[0]["image"], tmp_path / "new.nii.gz"))
    assert "holds no prediction" in book.renew(lambda: list(images), images.get)["failed"]["new"]
    assert book.choose(dict.fromkeys(images, 0), "least_confident") == cases[2]["case"]

    assert "needs 16 labelled patients" in Calibrating(served)(cases)["uncalibrated_because"]
    assert book.outdated(list(images)) == []
    assert Calibrating(served)(cases, 0.5)["calibrated"]
    assert book.outdated(list(images)) == list(images)
    data = tmp_path / "data"
    shutil.copytree(tmp_path / "studies", data / "images")
    shutil.copytree(tmp_path / "truth", data / "labels")
    calibration = monai_uq.calibrate(saved, data, tmp_path / "fit", 0.5, labels=NAMES).calibration
    given = write_app(tmp_path / "given", str(saved), labels=NAMES, calibration=calibration)
    for app in (served, given):
        prediction = assert_as_the_workflow(
            app, cases[0]["image"], saved, tmp_path / "again", calibration, labels=NAMES
        )
        assert prediction.scores["calibrated"]
    assert "another model" in refusal(write_app, tmp_path / "other", calibration=calibration)

    assert Calibrating(served)(cases, 0.4)["calibrated"]
    assert len(list(served.own_calibration.parent.glob("submitted*.json"))) == 2


def test_scoring_saved_predictions_lists_their_folder_as_often_for_many_cases_as_for_few(cases, tmp_path, monkeypatch):
    saved = save_members(tmp_path / "saved", cases, 2)
    served = write_app(tmp_path / "app", str(saved), labels=NAMES)
    book, images, listings = ScoreBook(served), {case["case"]: case["image"] for case in cases}, []
    for name in ("iterdir", "rglob"):
        stock = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda path, *args, stock=stock: listings.append(path) or stock(path, *args))

    def count_listings(names):
        shutil.rmtree(served.folder / "scores", ignore_errors=True)
        listings.clear()
        assert book.renew(lambda: names, images.get)["scored"] == len(names)
        return sum(path.is_dir() and path.is_relative_to(saved) for path in listings)

    # The first round also opens the folder.
    count_listings(list(images)[:1])
    assert 0 < count_listings(list(images)[:2]) == count_listings(list(images))
    for name, image in images.items():
        assert book.read(name).scores == ServedCase(served, image).scores


def test_saved_predictions_must_name_their_structures(cases, tmp_path):
    saved = save_members(tmp_path / "saved", cases[:1], 1) / "fold_0"
    assert "Name them with --labels" in refusal(write_app, tmp_path / "app", str(saved))
    assert "Leave out --untrained" in refusal(write_app, tmp_path / "app", str(saved), untrained=True)
    (saved / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "head": 1, "tail": 4}}))
    served = write_app(tmp_path / "app", str(saved))
    assert served.segments == {"head": 1, "tail": 4}
    prediction = ServedCase(served, cases[0]["image"])
    np.testing.assert_array_equal(prediction.label()[0], load(saved / f"{cases[0]['case']}.nii.gz"))
    assert "there are no bands" in refusal(find_bands, prediction, "total")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:inverse has been called")
@pytest.mark.parametrize("weights", [["model.pt"], ["fold_0.pt", "fold_1.pt"]])
def test_someone_elses_bundle_takes_the_workflows_calibration(weights, organ_data, tmp_path):
    root, names = write_bundle(tmp_path / "theirs", "no_activation"), ["organ", "tumour"]
    stored = torch.load(root / "models" / "model.pt", weights_only=True)
    (root / "models" / "model.pt").unlink()
    for number, name in enumerate(weights):
        torch.save(
            {key: value * (1 + number / 10) if value.is_floating_point() else value for key, value in stored.items()},
            root / "models" / name,
        )
    cases = organ_cases(organ_data, tmp_path, 3)
    (tmp_path / "list.csv").write_text("\n".join(["case,image,label", *(",".join(case.values()) for case in cases)]))
    calibration = monai_uq.calibrate(root, tmp_path / "list.csv", tmp_path / "fit", 0.5, num_copies=0).calibration
    served = write_app(tmp_path / "app", str(root), labels=names, calibration=calibration)
    assert served.why_no_training
    prediction = assert_as_the_workflow(served, cases[0]["image"], root, tmp_path / "out", calibration)
    assert prediction.scores["interval_level"] == 0.5
    assert Calibrating(served)(cases, 0.4)["calibrated"]
    assert ServedCase(served, cases[0]["image"]).scores["interval_level"] == 0.4


@pytest.mark.slow
def test_pictures_are_served_where_a_viewer_shows_them_and_train(picture_data, tmp_path, monkeypatch):
    pytest.importorskip("monailabel")
    import SimpleITK

    studies, served = tmp_path / "studies", small_app(tmp_path / "app", "lung_nodule_uq")
    shutil.copytree(picture_data / "images", studies)
    # ITK takes a JPEG file's resolution for the size of its pixels.
    Image.open(studies / "phantom_000.png").save(studies / "scanned.jpg", dpi=(100, 50))
    app = start_app(served, studies, monkeypatch)
    for file in (studies / "phantom_000.png", studies / "scanned.jpg"):
        expected = assert_as_the_workflow(served, file, "lung_nodule_uq", tmp_path / file.stem, num_samples=2)
        request, shown = {"image": file.stem, **SLICER}, SimpleITK.ReadImage(str(file))
        label, bands = (app.infer(request | {"model": name})["file"] for name in ("segmentation", "uncertainty"))
        np.testing.assert_array_equal(read_as_slicer_does(label)[0], expected.label()[0])
        for path in (label, bands, app.datastore().get_label_uri(file.stem, "uq_epistemic")):
            served_map = SimpleITK.ReadImage(path)
            point = served_map.TransformIndexToPhysicalPoint((7, 3, 0)[: served_map.GetDimension()])[:2]
            np.testing.assert_allclose(point, shown.TransformIndexToPhysicalPoint((7, 3)), atol=1e-4)

    store, mask = app.datastore(), picture_data / "rater_1" / "phantom_001.png"
    store.save_label("scanned", label, "final", slicer_segments("nodule"))
    store.save_label("phantom_001", str(mask), "final", {})
    np.testing.assert_array_equal(load(store.get_label_uri("scanned", "final")), expected.label()[0])
    np.testing.assert_array_equal(
        load(store.get_label_uri("phantom_001", "final"))[..., 0].T, np.array(Image.open(mask)) > 0
    )
    version = served.version()
    stats = app.train({"model": "segmentation", "max_epochs": 1, "val_split": 0})
    assert (stats["training_cases"], stats["skipped"]) == (["phantom_001", "scanned"], {})
    assert served.version() != version


@pytest.mark.slow
def test_an_ensemble_of_surfaces_keeps_its_segments(tmp_path):
    shipped = monai_uq.bundle_path("hippocampus_surface_ppca") / "models" / "model.pt"
    spec = monai_uq.read_spec(shipped)
    monai_uq.save_weights(monai_uq.build_network(spec), spec, tmp_path / "second.pt")
    write_app(tmp_path / "app", "hippocampus_surface_ppca", [shipped, tmp_path / "second.pt"])
    served = read_app(tmp_path / "app")
    assert (served.segments, "several weights" in served.why_no_training) == ({"Anterior + Posterior": 1}, True)
