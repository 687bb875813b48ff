"""Against real nnU-Nets, and against what nnU-Net's own command makes of the same scans."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import tiny_nnunet
import torch
from helpers import load, read_table, refusal
from label_apps import SLICER, read_as_slicer_does, slicer_segments, start_app, update_json
from manual import CHECKOUT, commands_of
from monai.data import MetaTensor
from monai.transforms import LoadImage
from tiny_nnunet import MODELS, NEW_SCANS, model_folder, raw_folder

import monai_uq
from monai_uq.cli import main
from monai_uq.label.writing import read_app

pytestmark = pytest.mark.slow

# What four patients can promise. So short a training finds no core, which would void every interval.
FEW = {"level": 0.6, "confidence": 0.5, "always_present": [1]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    pytest.importorskip("nnunetv2")
    # Training takes minutes, so a folder from an earlier run of tiny_nnunet.py may stand in.
    if "MONAI_UQ_TINY_NNUNETS" in os.environ:
        return Path(os.environ["MONAI_UQ_TINY_NNUNETS"])
    folder = tmp_path_factory.mktemp("nnunet")
    command = [sys.executable, tiny_nnunet.__file__, folder]
    finished = subprocess.run(command, env=tiny_nnunet.environment(folder), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return folder


def saved(folder, case, name):
    return load(folder / case / f"{case}_{name}.nii.gz")


@pytest.mark.parametrize("name", MODELS)
def test_the_label_is_nnunets_own_and_the_maps_lie_on_it(root, name, tmp_path, capsys):
    images = raw_folder(root, name) / "imagesTs"
    main(["predict", str(model_folder(root, name)), str(images), "--output_dir", str(tmp_path)])
    assert f"from {len(MODELS[name][3])} fold(s) and {4 if name == '2d' else 8} mirror(s)" in capsys.readouterr().err
    structures = {(row["case"], row["structure"]): row for row in read_table(tmp_path / "structures.csv")}
    for case, (_, affine) in NEW_SCANS.items():
        theirs, ours = (
            load(root / "predicted" / name / f"{case}.nii.gz"),
            nib.load(tmp_path / case / f"{case}_seg.nii.gz"),
        )
        assert theirs.any()
        np.testing.assert_array_equal(ours.dataobj, theirs)
        np.testing.assert_allclose(ours.affine, affine, atol=1e-5)
        prob = saved(tmp_path, case, "prob")
        foreground = prob[..., 0] if name == "regions" else 1 - prob[..., 0]
        assert ((foreground > 0.5) == (theirs > 0)).mean() > 0.97
        total = saved(tmp_path, case, "aleatoric") + saved(tmp_path, case, "epistemic")
        np.testing.assert_allclose(total, (prob * (1 - prob)).sum(axis=3), atol=1e-5)
        first = structures[case, "whole"] if name == "regions" else structures[case, "shell"]
        count = (theirs > 0 if name == "regions" else theirs == 1).sum()
        assert float(first["volume_ml"]) == pytest.approx(count * abs(np.linalg.det(affine)) / 1000, rel=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_scan_in_memory_gets_nnunets_own_label(root, name):
    model = monai_uq.open_model(model_folder(root, name))
    for case in model.cases_to_predict(raw_folder(root, name) / "imagesTs").cases:
        image = LoadImage(ensure_channel_first=True)(case.images)
        (in_memory,) = model.cases_to_predict(MetaTensor(image.as_tensor(), affine=image.affine)).cases
        label = model.predict(model.load(in_memory)).map("seg")[0]
        np.testing.assert_array_equal(label, load(root / "predicted" / name / f"{case.name}.nii.gz"))
    assert "has no voxel size" in refusal(model.load, monai_uq.Case("a", image.numpy()))


def test_the_variance_is_that_of_its_folds_and_mirrors(root, tmp_path):
    model, image = (
        monai_uq.open_model(model_folder(root, "3d")),
        raw_folder(root, "3d") / "imagesTs" / "usual_0000.nii.gz",
    )
    monai_uq.predict(model, image, tmp_path)
    values, samples = load(image).T, []
    assert values.shape == tuple(model.predictor.configuration_manager.patch_size)
    window = torch.from_numpy((values - values.mean()) / values.std())[None, None]
    for weights in model.predictor.list_of_parameters:
        model.predictor.network.load_state_dict(weights)
        for axes in (axes for count in range(4) for axes in itertools.combinations((2, 3, 4), count)):
            samples.append(model.predictor.network(window.flip(axes)).flip(axes).softmax(dim=1)[0].detach().numpy().T)
    np.testing.assert_allclose(saved(tmp_path, "usual", "prob"), np.mean(samples, axis=0), atol=1e-4)
    np.testing.assert_allclose(saved(tmp_path, "usual", "epistemic"), np.var(samples, axis=0).sum(axis=3), atol=1e-4)
    masks = np.argmax(samples, axis=4) == 1
    pairs = list(itertools.combinations(masks, 2))
    dice = sum(2 * (a & b).sum() for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
    assert float(read_table(tmp_path / "cases.csv")[0]["confidence_1"]) == pytest.approx(dice, abs=2e-3)


def test_one_pass_has_no_epistemic_map(root, tmp_path):
    images = raw_folder(root, "3d") / "imagesTs"
    rows = monai_uq.predict(model_folder(root, "3d"), images, tmp_path, folds=[0], mirror=False).rows
    assert {path.name for path in (tmp_path / "thick").iterdir()} == {
        f"thick_{name}.nii.gz" for name in ("seg", "prob", "aleatoric")
    }
    assert all(0 < row["confidence"] < 1 and np.isnan(row["epistemic"]) for row in rows)
    prob = saved(tmp_path, "thick", "prob")
    np.testing.assert_allclose(saved(tmp_path, "thick", "aleatoric"), (prob * (1 - prob)).sum(axis=3), atol=1e-5)


def test_its_cross_validation_calibrates_it_even_under_other_names(root, tmp_path):
    model, raw = model_folder(root, "3d"), shutil.copytree(raw_folder(root, "3d"), tmp_path / "raw")
    for path in raw.glob("*Tr/*"):
        path.rename(path.with_name(path.name.replace("ball", "renamed")))
    calibration = monai_uq.calibrate(model, raw, tmp_path / "fit", section="all", num_copies=1, **FEW).calibration
    fitted = monai_uq.Calibration.read(calibration)
    assert (fitted.predictions, fitted.verdicts.num_patients, fitted.key["num_samples"]) == ("cross-validation", 4, 16)
    assert fitted.probabilities.temperature != 1
    for row in monai_uq.predict(model, raw / "imagesTs", tmp_path / "out", calibration).rows:
        assert row["calibrated"]
        assert row["volume_ml_1_high"] > row["volume_ml_1_low"]
        assert 0 < row["soft_dice"] <= 1
    assert "another model" in refusal(
        monai_uq.predict, model, raw / "imagesTs", tmp_path / "out", calibration, folds=[0]
    )
    scored = monai_uq.evaluate(model, raw, tmp_path / "scored")
    theirs = [
        json.loads(path.read_bytes())["foreground_mean"]["Dice"]
        for path in model.glob("fold_*/validation/summary.json")
    ]
    assert (len(scored.rows), scored.summary["mean_dice"]) == (4, pytest.approx(np.mean(theirs)))
    for path in model.glob("fold_*/validation/*.nii.gz"):
        case = path.name.removesuffix(".nii.gz").replace("ball", "renamed")
        np.testing.assert_array_equal(saved(tmp_path / "scored", case, "seg"), load(path))
        assert saved(tmp_path / "scored", case, "epistemic").max() > 0


def test_its_splits_say_which_fold_held_a_case_out(root, tmp_path, monkeypatch, caplog):
    raw, model = raw_folder(root, "regions"), shutil.copytree(model_folder(root, "regions"), tmp_path / "model")
    path = root / "preprocessed" / raw.name / "splits_final.json"
    splits = json.loads(path.read_bytes())
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)
    assert len(monai_uq.evaluate(model, raw, tmp_path / "out", dry_run=True).cases) == 10
    assert "cannot be recognised" in caplog.text

    monkeypatch.setenv("nnUNet_preprocessed", str(root / "preprocessed"))
    rows = monai_uq.evaluate(model, raw, tmp_path / "out", mirror=False).rows
    assert sorted(row["case"] for row in rows) == sorted(splits[0]["val"] + splits[3]["val"])
    for fold in (0, 3):
        case = splits[fold]["val"][0]
        scan = monai_uq.Case(case, sorted((raw / "imagesTr").glob(f"{case}_*")))
        alone = monai_uq.assess(model, scan, folds=[fold], mirror=False).map("prob").numpy()
        np.testing.assert_allclose(saved(tmp_path / "out", case, "prob"), np.moveaxis(alone, 0, -1), atol=1e-4)
    assert "patient(s) have scans" not in caplog.text
    assert "none of the folds in use (0, 3) has held them out" in caplog.text

    monkeypatch.delenv("nnUNet_preprocessed")
    shutil.copy(path, model)

    def listed(names):
        lines = [f"{raw}/imagesTr/{name}_0000.nii.gz,{raw}/imagesTr/{name}_0001.nii.gz" for name in names]
        lines = [f"{name},{line},{raw}/labelsTr/{name}.nii.gz,one" for name, line in zip(names, lines, strict=True)]
        (tmp_path / "list.csv").write_text("\n".join(["case,T1,T2,label,patient", *lines]))
        return tmp_path / "list.csv"

    assert "held none of them out" in refusal(monai_uq.calibrate, model, listed(splits[1]["val"]), tmp_path / "fit")
    for names, is_split in [(splits[0]["val"], False), ([splits[0]["val"][0], splits[1]["val"][0]], True)]:
        monai_uq.evaluate(model, listed(names), tmp_path / "listed", dry_run=True)
        assert ("1 patient(s) have scans" in caplog.text) == is_split


@pytest.mark.parametrize("name", MODELS)
def test_our_own_loop_over_all_passes_gives_what_its_predictor_does(root, name, tmp_path):
    """No window of these barely trained models meets so small a tolerance."""
    images, model = raw_folder(root, name) / "imagesTs", monai_uq.open_model(model_folder(root, name))
    monai_uq.predict(model, images, tmp_path / "its")
    monai_uq.predict(model_folder(root, name), images, tmp_path / "ours", tolerance=1e-9, amp=False)
    for case in NEW_SCANS:
        its, ours = (partial(saved, tmp_path / run, case) for run in ("its", "ours"))
        assert (ours("seg") == its("seg")).mean() > 0.998
        assert ours("samples_spent").max() == pytest.approx(model.num_samples, abs=0.01)
        for map_name in ("prob", "epistemic"):
            np.testing.assert_allclose(ours(map_name), its(map_name), atol=1e-3)


def test_a_calibration_of_the_saved_labels_of_its_folds_still_applies(root, tmp_path):
    """Earlier releases calibrated on those as on any hard masks, and knew the model by its weights alone."""
    model, raw = monai_uq.open_model(model_folder(root, "3d")), raw_folder(root, "3d")
    stored = json.loads((Path(__file__).parents[1] / "released/0.2.0/masks/calibration.json").read_bytes())
    stored["predictions"], fit = "cross-validation", stored["segmentation"]
    fit |= {
        "key": {"model": model.calibration_key()["model"], "unit": "volume_ml"},
        "source": "",
        "always_present": [1],
    }
    fit["verdicts"]["familiarity"] = None
    (tmp_path / "calibration.json").write_text(json.dumps(stored))
    for row in monai_uq.predict(model, raw / "imagesTs", tmp_path / "out", tmp_path / "calibration.json").rows:
        assert row["volume_ml_1_high"] - row["volume_ml_1"] == pytest.approx(fit["interval_factors"]["volume_1"])


@pytest.mark.parametrize("name", ["3d", "regions"])
def test_new_cases_calibrate_and_score_it(root, name, tmp_path):
    for folder in ("images", "labels"):
        shutil.copytree(raw_folder(root, name) / f"{folder}Ts", tmp_path / "data" / folder)
    model = monai_uq.open_model(model_folder(root, name), mirror=False, always_present=[1])
    calibration = monai_uq.calibrate(model, tmp_path / "data", tmp_path / "fit", level=0.75, confidence=0.5).calibration
    assert json.loads(calibration.read_bytes())["probabilities"]["temperature"] != 1
    run = monai_uq.evaluate(model, tmp_path / "data", tmp_path / "out", calibration)
    assert all(row["volume_ml_1_high"] > row["volume_ml_1"] for row in run.rows)
    # Under five patients are too few for an expected Dice.
    assert all(row["soft_dice"] > 0 and np.isnan(row["expected_dice"]) for row in run.rows)
    if name == "3d":
        held_out = monai_uq.evaluate(model, raw_folder(root, name), tmp_path / "held_out", calibration).rows
        assert len(held_out) == 4
        # A single fold may find a core, of which the ensemble's calibration has no example.
        assert any(row["calibrated"] for row in held_out)
    row = read_table(tmp_path / "out" / "scores.csv")[0]
    masks = saved(tmp_path / "out", row["case"], "seg"), load(tmp_path / "data" / "labels" / f"{row['case']}.nii.gz")
    ours, true = (mask > 0 if name == "regions" else mask == 1 for mask in masks)
    assert float(row["dice_1"]) == pytest.approx(2 * (ours & true).sum() / (ours.sum() + true.sum()), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_what_its_command_saves_opens_as_saved_predictions(root, name, tmp_path):
    monai_uq.predict(root / "predicted" / name, raw_folder(root, name) / "imagesTs", tmp_path)
    assert {row["structure"] for row in read_table(tmp_path / "structures.csv")} == {
        "core",
        "whole" if name == "regions" else "shell",
    }
    for case in NEW_SCANS:
        theirs, prob = load(root / "predicted" / name / f"{case}.nii.gz"), saved(tmp_path, case, "prob")
        np.testing.assert_array_equal(saved(tmp_path, case, "seg"), theirs)
        label = np.where(prob[..., 1] > 0.5, 2, prob[..., 0] > 0.5) if name == "regions" else prob.argmax(axis=3)
        assert (label == theirs).mean() > 0.999


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_its_postprocessing_is_applied_on_request_as_nnunet_applies_it(root, tmp_path):
    from nnunetv2.postprocessing.remove_connected_components import (
        remove_all_but_largest_component_from_segmentation as keep_largest,
    )

    one = nib.load(raw_folder(root, "3d") / "imagesTs" / "usual_0000.nii.gz")
    scan, steps = tmp_path / "two.nii.gz", tmp_path / "postprocessing.json"
    nib.save(nib.Nifti1Image(np.concatenate([one.get_fdata(), one.get_fdata()[:, :, ::-1]]), one.affine), scan)
    stored = {"postprocessing_fns": [keep_largest.__name__], "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}]}
    steps.write_text(json.dumps(stored))
    model, command = model_folder(root, "3d"), ["predict", str(model_folder(root, "3d")), str(scan), "--output_dir"]

    main([*command, str(tmp_path / "plain")])
    main([*command, str(tmp_path / "largest"), "--postprocessing", str(steps.with_suffix(".pkl"))])

    plain, largest = (saved(tmp_path / name, "two", "seg") for name in ("plain", "largest"))
    np.testing.assert_array_equal(largest, keep_largest(plain, [1, 2]))
    assert 0 < largest.sum() < plain.sum()
    steps.write_text(json.dumps(stored | {"postprocessing_fns": ["fill_holes"]}))
    assert "cannot be read as nnU-Net's postprocessing" in refusal(monai_uq.open_model, model, postprocessing=steps)


def test_a_version_that_is_too_old_is_named(root, monkeypatch):
    monkeypatch.setattr("monai_uq.models.nnunet_folder.version", lambda _: "2.4.2")
    assert "2.5.2 or later, but 2.4.2 is installed" in refusal(monai_uq.open_model, model_folder(root, "2d"))


def test_what_cannot_work_is_refused_with_its_reason(root, tmp_path):
    folder = shutil.copytree(model_folder(root, "3d"), tmp_path / "results" / "model")
    assert "fold_4: holds no checkpoint_final.pth" in refusal(monai_uq.open_model, folder, folds=[4])
    assert "entropy has no meaning" in refusal(monai_uq.open_model, folder, entropy=True)
    for near in (folder.parent, folder / "fold_0"):
        assert f"Give {folder}," in refusal(monai_uq.open_model, near)
    two_channels = raw_folder(root, "regions") / "imagesTs"
    assert "needs one file each from _0000 to _0000" in refusal(
        monai_uq.predict, folder, sorted(two_channels.iterdir()), tmp_path / "out"
    )
    plans = json.loads((folder / "plans.json").read_bytes())
    plans["configurations"]["3d_fullres"]["previous_stage"] = "3d_lowres"
    (folder / "plans.json").write_text(json.dumps(plans))
    assert "second stage of a cascade" in refusal(monai_uq.open_model, folder)
    shutil.copyfile(model_folder(root, "3d") / "plans.json", folder / "plans.json")
    torch.save({"network_weights": Trap(tmp_path / "ran")}, folder / "fold_1" / "checkpoint_final.pth")
    assert "could run code" in refusal(monai_uq.open_model, folder)
    assert not (tmp_path / "ran").exists()


def test_the_label_app_serves_it_with_fewer_passes(root, tmp_path, monkeypatch):
    pytest.importorskip("monailabel")
    model, studies = model_folder(root, "3d"), tmp_path / "studies"
    studies.mkdir()
    scan = shutil.copy(raw_folder(root, "3d") / "imagesTs" / "turned_0000.nii.gz", studies / "turned.nii.gz")
    main(["label-app", str(tmp_path / "app"), "--model", str(model), "--num_samples", "3", "--tolerance", "0.08"])
    app = start_app(read_app(tmp_path / "app"), studies, monkeypatch)
    served = app.infer({"model": "segmentation", "image": "turned"})["params"]["scores"]["confidence"]
    few, every = (
        monai_uq.predict(model, scan, tmp_path / str(len(options)), **options).rows[0]["confidence"]
        for options in ({"num_samples": 3, "tolerance": 0.08}, {})
    )
    assert served == pytest.approx(few, abs=1e-4) != every


@pytest.mark.parametrize("name", ["3d", "regions"])
def test_the_label_app_serves_ranks_and_calibrates_it(root, name, tmp_path, monkeypatch):
    pytest.importorskip("monailabel")
    raw, studies = raw_folder(root, name), tmp_path / "studies"
    studies.mkdir()
    for case in NEW_SCANS:
        channels = [nib.load(path) for path in sorted((raw / "imagesTs").glob(f"{case}_*"))]
        nib.save(nib.concat_images(channels) if channels[1:] else channels[0], studies / f"{case}.nii.gz")
    main(["label-app", str(tmp_path / "app"), "--model", str(model_folder(root, name))])
    # So short a training finds no core, which would void every case of a calibration.
    update_json(tmp_path / "app" / "app.json", {"options": {"always_present": [1]}})
    app = start_app(read_app(tmp_path / "app"), studies, monkeypatch)
    info = app.info()
    assert (list(info["trainers"]), "trained by nnU-Net itself" in info["description"]) == (["calibration"], True)
    assert "trained by nnU-Net itself" in refusal(app.train, {"model": "segmentation"})

    confidences = {}
    for case in NEW_SCANS:
        result = app.infer({"model": "segmentation", "image": case, **SLICER})
        (label, points), (theirs, their_points) = (
            read_as_slicer_does(file) for file in (result["file"], root / "predicted" / name / f"{case}.nii.gz")
        )
        np.testing.assert_array_equal(label, theirs)
        np.testing.assert_allclose(points, their_points, atol=1e-3)
        assert read_as_slicer_does(app.infer({"model": "uncertainty", "image": case, **SLICER})["file"])[0].any()
        confidences[case] = result["params"]["scores"]["confidence"]
    assert confidences[app.next_sample({"strategy": "least_confident"})["id"]] == min(confidences.values())

    for case in NEW_SCANS:
        truth = str(raw / "labelsTs" / f"{case}.nii.gz")
        app.datastore().save_label(case, truth, "final", slicer_segments(*info["labels"]))
    stats = app.train({"model": "calibration", "level": 0.5})
    assert (stats["calibrated"], stats.get("predictions")) == (True, "held out"), stats
    assert app.infer({"model": "segmentation", "image": "usual"})["params"]["scores"]["interval_level"] == 0.5


def test_the_guides_commands(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, folder in (("raw", raw_folder(root, "3d")), ("results", model_folder(root, "3d").parent)):
        Path(kind).mkdir()
        Path(kind, "Dataset004_Hippocampus").symlink_to(folder)
    for _, *arguments in commands_of(CHECKOUT / "docs" / "nnunet.md", nnUNet_raw="raw", nnUNet_results="results"):
        if "--min_dice" in arguments:
            # The two folds have held out four patients, which is too few for a decision.
            assert "needs 19" in refusal(main, arguments, kind=SystemExit)
        else:
            main(arguments)
    assert len(read_table(tmp_path / "runs/maps/cases.csv")) == len(NEW_SCANS)
    assert len(read_table(tmp_path / "runs/fit/calibration_cases.csv")) == 4
