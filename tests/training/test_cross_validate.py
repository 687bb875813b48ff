"""monai-uq cross-validate: the folds, the predictions that calibrate, and the one file of the ensemble."""

import json
import shutil

import pytest
import torch
from helpers import TINY_STROKE, TINY_SURFACE, read_table, refusal, run_bundle, section_of

import monai_uq
from monai_uq.base.files import checksum
from monai_uq.cli import main
from monai_uq.networks.dropout_unet import DropoutUNet

pytestmark = pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:The values all lie")

BUNDLE = "lung_nodule_uq"
FEW_PATIENTS = {"level": 0.5, "confidence": 0.5}
QUICK = {"features": [4, 8], "batch_size": 4, "patch_size": [32, 32], "learning_rate": 0.03, "steps_per_epoch": 15}
QUICK_ORGAN = QUICK | {"max_epochs": 2, "patch_size": [16, 16, 16], "roi_size": -1}
OPTIONS = QUICK | FEW_PATIENTS | {"max_epochs": 2, "num_folds": 3, "num_copies": 1}


def cross_validate(data, out, bundle=BUNDLE, **options):
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    main(["cross-validate", str(bundle), str(data), "--output_dir", str(out), *words])


def first_weights(network):
    return next(network.parameters()).flatten()[0].item()


def fold_network(path):
    return monai_uq.load_weights(monai_uq.build_network(monai_uq.read_spec(path)), path)


@pytest.fixture(scope="module")
def folds(picture_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("folds")
    cross_validate(picture_data, out, **OPTIONS, diameter=True)
    return out


@pytest.fixture(scope="module")
def new_pictures(tmp_path_factory):
    return monai_uq.write_picture_phantoms(tmp_path_factory.mktemp("new"), num_cases=3, seed=7)


@pytest.fixture
def passes():
    """For each image that goes through a network outside of a training, a number that tells which network it is."""
    seen = []

    def note(network, inputs, output):
        if isinstance(network, DropoutUNet) and not torch.is_grad_enabled():
            seen.extend([first_weights(network)] * len(output))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


@pytest.mark.slow
def test_each_patient_calibrates_through_the_one_fold_that_never_saw_them(folds, picture_data, passes, tmp_path):
    out = shutil.copytree(folds, tmp_path / "out")
    files = sorted(out.glob("fold_*/model.pt"))
    before = list(map(checksum, files))
    run = monai_uq.cross_validate(BUNDLE, picture_data, out, **OPTIONS | {"num_copies": 0})
    assert list(map(checksum, files)) == before
    fold_of = {name: first_weights(fold_network(file)) for file in files for name in section_of(file, "calibration")}
    names = [row["case"] for row in read_table(out / "calibration_cases.csv")]
    assert sorted(names) == sorted(fold_of)
    assert len(names) == 8
    assert len(set(fold_of.values())) == 3
    each = len(passes) // len(names)
    assert passes == [fold_of[case.name] for case in run.cases for _ in range(each)]
    calibration = monai_uq.Calibration.read(run.calibration)
    assert (calibration.predictions, calibration.verdicts.num_patients) == ("cross-validation", 8)
    assert calibration.probabilities.temperature != 1
    assert [json.loads(file.with_name("training_run.json").read_bytes())["seed"] for file in files] == [0, 1, 2]

    # The ensemble takes as many passes as one fold has, and shares them equally.
    passes.clear()
    monai_uq.assess(BUNDLE, run.cases[0].images[0], checkpoint=out)
    assert [passes.count(fold) for fold in set(fold_of.values())] == [each // 3] * 3


@pytest.mark.slow
def test_the_ensemble_carries_its_calibration_and_knows_its_patients(folds, picture_data, new_pictures, tmp_path):
    model = monai_uq.open_model(BUNDLE, checkpoint=folds / "model.pt", diameter=True)
    assert model.description.endswith("9 samples from dropout and ensemble")
    carried = monai_uq.evaluate(model, new_pictures, tmp_path / "carried").rows
    assert all(row["calibrated"] for row in carried)
    monai_uq.evaluate(model, new_pictures, tmp_path / "given", folds / "calibration.json")
    tables = [read_table(tmp_path / name / "structures.csv") for name in ("carried", "given")]
    assert tables[0] == tables[1]
    assert any(row["diameter_pixels_high"] for row in tables[0])
    for step in (monai_uq.evaluate, monai_uq.calibrate):
        assert "None of the 8 cases" in refusal(step, model, picture_data, tmp_path / "seen")
    assert "is a training case" in refusal(monai_uq.calibrate, model, picture_data, tmp_path / "seen", section="all")


@pytest.mark.slow
def test_the_file_is_also_the_plain_weights_of_its_first_fold(folds, new_pictures, tmp_path):
    path, image = folds / "model.pt", next((new_pictures / "images").iterdir())
    first, stored = (torch.load(file, weights_only=True) for file in (folds / "fold_0" / "model.pt", path))
    assert first.keys() == stored.keys()
    assert all(torch.equal(first[name], stored[name]) for name in first)
    # A config that loads one network draws all samples from it, which is what was calibrated.
    copy = monai_uq.copy_bundle(BUNDLE, tmp_path) / "configs" / "inference.json"
    copy.write_text(copy.read_text().replace("load_folds", "load_weights"))
    alone = monai_uq.open_model(copy, checkpoint=path)
    assert alone.description.endswith("9 samples from dropout")
    assert monai_uq.assess(alone, image).row["calibrated"]
    assert monai_uq.open_model(BUNDLE, checkpoint=path, source="dropout").calibration_key() == alone.calibration_key()
    for options, sampled in [
        ({"num_samples": 2}, "2 samples from dropout"),
        ({"num_samples": 30}, "30 samples from dropout and ensemble"),
        ({"source": "ensemble"}, "3 samples from ensemble"),
        ({"source": "augmentation"}, "8 samples from augmentation"),
    ]:
        model = monai_uq.open_model(BUNDLE, checkpoint=path, **options)
        assert model.description.endswith(sampled)
        assert not monai_uq.assess(model, image).row["calibrated"]

    options = {"dataset_dir": new_pictures, "checkpoint": path, "output_dir": tmp_path / "fit", "num_copies": 0}
    run_bundle(BUNDLE, "inference", "calibrate", **options, **FEW_PATIENTS)
    again = monai_uq.open_model(BUNDLE, checkpoint=tmp_path / "fit" / "model.pt")
    assert len(again.network) == 3
    assert again.calibration.verdicts.num_patients == 3
    assert monai_uq.assess(again, image).row["calibrated"]


@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one(folds, picture_data, tmp_path):
    steps = []

    def stop_in_the_second_epoch_of_the_second_fold(network, inputs, output):
        steps.extend([1] if isinstance(network, DropoutUNet) and network.training else [])
        if len(steps) == 3 * QUICK["steps_per_epoch"] + 2:
            raise OSError("the power has failed")

    hook = torch.nn.modules.module.register_module_forward_hook(stop_in_the_second_epoch_of_the_second_fold)
    with hook, pytest.raises(RuntimeError):
        cross_validate(picture_data, tmp_path, **OPTIONS, diameter=True)
    assert (tmp_path / "fold_1" / "last.pt").exists()
    assert not (tmp_path / "fold_2").exists()
    with pytest.raises(SystemExit, match=r"fold_0: was trained with batch_size 4, not 16"):
        cross_validate(picture_data, tmp_path, num_folds=3, **FEW_PATIENTS)
    cross_validate(picture_data, tmp_path, **OPTIONS, diameter=True)
    assert json.loads((tmp_path / "fold_1" / "training_run.json").read_bytes())["earlier"]
    assert read_table(tmp_path / "calibration_cases.csv") == read_table(folds / "calibration_cases.csv")


@pytest.mark.slow
def test_folds_of_other_data_or_options_are_refused_and_kept(folds, picture_data, tmp_path):
    out, others = shutil.copytree(folds, tmp_path / "out"), monai_uq.write_picture_phantoms(tmp_path / "data", 8, 5)
    before = {path: checksum(path) for path in out.rglob("*.pt")}
    for data, changed, message in [
        (others, {}, "other data"),
        (picture_data, {"num_folds": 2}, "number of folds"),
        (picture_data, {"split_seed": 1}, "another split"),
        (picture_data, {"max_epochs": 3}, "max_epochs 2, not 3"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cross_validate(data, out, **OPTIONS | changed)
    with pytest.raises(SystemExit, match="never overwritten"):
        cross_validate(picture_data, out / "fold_0", **OPTIONS)
    assert {path: checksum(path) for path in out.rglob("*.pt")} == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least 16 labelled patients"),
        (FEW_PATIENTS | {"num_folds": 1}, "num_folds is 1"),
        (FEW_PATIENTS | {"num_folds": 9}, "no fold 0 of 9"),
        (FEW_PATIENTS | {"max_epoch": 2}, "Did you mean max_epochs"),
        (FEW_PATIENTS | {"fold": 2}, "sets fold itself"),
        (FEW_PATIENTS | {"num_copies": -1}, "num_copies is -1"),
        (FEW_PATIENTS | {"always_present": 4}, "always_present is"),
        ({"bundle": "nowhere"}, "is not one of"),
    ],
)
def test_what_cannot_end_well_is_refused_before_any_training(options, message, picture_data, tmp_path):
    with pytest.raises(SystemExit, match=message):
        cross_validate(picture_data, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bundle", "data", "options"),
    [
        ("hippocampus_surface_ppca", "organ", TINY_SURFACE | {"subdivisions": 1}),
        ("cardiac_contour_ppca", "heart", TINY_SURFACE),
        ("stroke_lesion_uq", "lesion", TINY_STROKE | {"max_epochs": 1, "roi_size": -1}),
        ("hippocampus_uq", "organ", QUICK_ORGAN | {"test_fraction": 0.2, "always_present": []}),
    ],
)
def test_each_bundle(bundle, data, options, tmp_path):
    data = getattr(monai_uq, f"write_{data}_phantoms")(tmp_path / "data", {"organ": 7, "heart": 5, "lesion": 4}[data])
    # So short a training does not find the ventricle in a stack.
    copy = monai_uq.copy_bundle(bundle, tmp_path)
    config = copy / "configs" / "inference.json"
    config.write_text(config.read_text().replace('"locate": true', '"locate": false'))
    run = monai_uq.cross_validate(copy, data, tmp_path / "out", 2, num_copies=0, **FEW_PATIENTS, **options)
    model = monai_uq.open_model(copy, checkpoint=tmp_path / "out")
    assert model.description.endswith("10 samples from dropout and ensemble")
    assert len(model.spec.split["training"]) == len(run.cases)
    assert len(model.spec.split["test"]) == (bundle in ("hippocampus_uq", "cardiac_contour_ppca"))
    for calibration in (model.calibration, monai_uq.Calibration.read(run.calibration)):
        assert calibration.differences(model.calibration_key()) == []
    assert monai_uq.assess(model, run.cases[1]).regions
