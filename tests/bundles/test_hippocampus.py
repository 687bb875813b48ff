import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import (
    TINY_HIPPOCAMPUS,
    config_files,
    load,
    noise,
    oblique_affine,
    read_table,
    refusal,
    run_bundle,
    run_module,
    save,
    section_of,
)
from monai.bundle import ConfigWorkflow, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import monai_uq
from monai_uq.io.runs import map_path

BUNDLE = "hippocampus_uq"


def train(data, output_dir, max_epochs=1, **overrides):
    run_bundle(
        BUNDLE, "train", dataset_dir=data, output_dir=output_dir, max_epochs=max_epochs, **TINY_HIPPOCAMPUS | overrides
    )


def predict(images, output_dir, **overrides):
    run_bundle(BUNDLE, "inference", dataset_dir=images, output_dir=output_dir, **{"num_samples": 2} | overrides)


def logged_epochs(folder, name):
    return sorted(event.step for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name))


@pytest.mark.slow
def test_the_command_trains_on_phantoms_from_any_folder_and_says_so(tmp_path):
    options = [part for name, value in TINY_HIPPOCAMPUS.items() for part in (f"--{name}", value)]
    arguments = ["run", "training", "--config_file", *config_files(BUNDLE, "train"), "--max_epochs", 1, *options]
    arguments += ["--phantoms", "true"]
    finished = run_module("monai.bundle", *arguments, "--resume", "false", "--output_dir", "2024_1#a", cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "built-in phantoms" in finished.stdout
    assert finished.stdout.count("Epoch 1/1") == 1
    assert monai_uq.read_spec(tmp_path / "2024_1#a" / "model.pt").labels[2] == "posterior"


@pytest.mark.slow
def test_the_command_ends_bad_input_with_a_short_message_and_a_failure(tmp_path):
    arguments = ["run", "--config_file", *config_files(BUNDLE, "inference"), "--dataset_dir", tmp_path]
    finished = run_module("monai.bundle", *arguments, cwd=tmp_path)
    assert finished.returncode == 1
    assert f"error: {tmp_path}: holds no images" in finished.stderr
    assert "Traceback" not in finished.stderr + finished.stdout


def test_training_resumes_and_never_overwrites(organ_data, organ_weights, tmp_path):
    folder = shutil.copytree(organ_weights.parent, tmp_path / "run")
    assert "never overwrites" in refusal(train, organ_data, folder, 3)
    assert "other settings" in refusal(train, organ_data, folder, 3, resume=True, dropout=0.3)
    train(organ_data, folder, 3, resume=True)
    assert logged_epochs(folder, "train_loss") == logged_epochs(folder, "val_mean_dice") == [1, 2, 3]
    assert torch.load(folder / "last.pt", weights_only=True)["optimizer"]["state"][0]["step"] == 6
    kept = folder / "model_until_epoch_2.pt"
    torch.testing.assert_close(*(torch.load(path, weights_only=True) for path in (kept, organ_weights)), atol=0, rtol=0)
    assert monai_uq.read_spec(kept) == monai_uq.read_spec(organ_weights)


def test_other_decathlon_data_give_their_own_channels_classes_and_grid(tmp_path):
    data, shape, entries = tmp_path / "my données", (20, 18, 9), []
    label = np.zeros(shape, np.uint8)
    label[4:10, 5:12, 2:6], label[12:16, 5:12, 2:6] = 3, 8
    for index in range(5):
        save(data / "imagesTr" / f"{index}.nii.gz", noise(*shape, 2, seed=index), oblique_affine((1 + index / 9, 1, 3)))
        save(data / "labelsTr" / f"{index}.nii.gz", label, oblique_affine((1 + index / 9, 1, 3)))
        entries.append({"image": f"imagesTr/{index}.nii.gz", "label": f"labelsTr/{index}.nii.gz"})
    description = {"modality": {"0": "T2", "1": "ADC"}, "labels": {"3": "a", "8": "b"}, "training": entries}
    (data / "dataset.json").write_text(json.dumps(description))
    train(data, tmp_path / "run")
    options = {"checkpoint": tmp_path / "run" / "model.pt", "num_samples": 2, "entropy": True}
    run_bundle(BUNDLE, "inference", "evaluate", dataset_dir=data, output_dir=tmp_path / "out", **options)
    (case,) = section_of(tmp_path / "run" / "model.pt", "test")
    maps = {path.name[2:-7]: nib.load(path) for path in (tmp_path / "out" / case).iterdir()}
    assert len(maps) == 7
    for name, map_ in maps.items():
        assert map_.shape == ((*shape, 3) if name == "prob" else shape)
        assert map_.get_data_dtype() == (np.uint8 if name == "seg" else np.float32)
        np.testing.assert_array_equal(map_.affine, nib.load(data / "imagesTr" / f"{case}.nii.gz").affine)
    seg = maps["seg"].get_fdata()
    np.testing.assert_array_equal(seg, np.array([0, 3, 8])[maps["prob"].get_fdata().argmax(axis=-1)])
    (row,) = read_table(tmp_path / "out" / "scores.csv")
    expected = 2 * ((seg == 8) & (label == 8)).sum() / ((seg == 8).sum() + (label == 8).sum())
    assert float(row["dice_8"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "this label is listed"),
        (lambda path: save(path, load(path), np.diag([2.0, 1, 1, 1])), "grid"),
        (lambda path: save(path, load(path) * 2), "label value(s) 4"),
    ],
)
def test_a_bad_label_stops_training_before_it_starts(organ_data, tmp_path, spoil, cause):
    data = shutil.copytree(organ_data, tmp_path / "data")
    spoil(data / "labelsTr" / "phantom_001.nii.gz")
    message = refusal(train, data, tmp_path / "run")
    assert "labelsTr/phantom_001.nii.gz" in message
    assert cause in message
    assert not (tmp_path / "run").exists()


def test_an_empty_folder_a_wrong_channel_count_and_foreign_weights_are_named(organ_data, tmp_path):
    assert f"{tmp_path}: has no dataset.json" in refusal(train, tmp_path, tmp_path / "out")
    save(tmp_path / "two.nii.gz", noise(8, 8, 8, 2))
    assert "two.nii.gz: has 2 channel(s), but the model takes 1" in refusal(predict, tmp_path, tmp_path / "out")
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    message = refusal(predict, organ_data, tmp_path / "out", checkpoint=tmp_path / "other.pt")
    assert "other.pt: these weights do not fit" in message


def test_a_copied_bundle_uses_its_own_weights(organ_data, organ_weights, tmp_path):
    copy = monai_uq.copy_bundle(BUNDLE, tmp_path)
    assert "exists already" in refusal(monai_uq.copy_bundle, BUNDLE, tmp_path)
    shutil.copyfile(organ_weights, copy / "models" / "model.pt")
    images = save(tmp_path / "images" / "a.nii.gz", noise(8, 8, 8)).parent
    config = str(copy / "configs" / "inference.json")
    run(config_file=config, dataset_dir=str(images), output_dir=str(tmp_path / "copy"), num_samples=2)
    predict(images, tmp_path / "given", checkpoint=organ_weights)
    np.testing.assert_array_equal(*(load(map_path(tmp_path / name, "a", "prob")) for name in ("copy", "given")))


def test_the_shipped_weights_segment_real_scans_in_any_orientation(real_data, tmp_path):
    root = real_data / "Task04_Hippocampus"
    image, label = (nib.load(root / folder / "hippocampus_299.nii.gz") for folder in ("imagesTr", "labelsTr"))
    nib.save(image, tmp_path / "plain.nii.gz")
    nib.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii.gz")
    predict(tmp_path, tmp_path / "out", num_samples=5)
    seg, aleatoric, epistemic = (
        load(map_path(tmp_path / "out", "plain", name)) for name in ("seg", "aleatoric", "epistemic")
    )
    truth = label.get_fdata()
    assert 2 * ((seg == truth) & (truth > 0)).sum() / ((seg > 0).sum() + (truth > 0).sum()) > 0.83
    assert monai_uq.compute_error_auroc(aleatoric + epistemic, seg, truth) > 0.83
    turned = nib.as_closest_canonical(nib.load(map_path(tmp_path / "out", "turned", "epistemic")))
    np.testing.assert_allclose(turned.get_fdata(), epistemic, atol=1e-4)


def test_sampling_costs_no_accuracy_at_the_trained_rate(real_data):
    workflow_options = {"dataset_dir": str(real_data / "Task04_Hippocampus"), "device": "cpu"}
    workflow = ConfigWorkflow(config_files(BUNDLE, "inference"), workflow_type="infer", **workflow_options)
    workflow.initialize()
    image, network = workflow.dataset[-1]["image"][None], workflow.evaluator.network[0].eval()
    with torch.no_grad():
        plain, sampled = (logits.argmax(dim=1) for logits in (network(image), workflow.inferer(image, network)))
    assert 2 * ((plain == sampled) & (plain > 0)).sum() / ((plain > 0).sum() + (sampled > 0).sum()) > 0.98


def test_a_margin_of_zeros_changes_nothing(tmp_path):
    save(tmp_path / "plain.nii.gz", noise(9, 10, 8))
    save(tmp_path / "padded.nii.gz", np.pad(noise(9, 10, 8), 4))
    predict(tmp_path, tmp_path / "out")
    plain, padded = (load(map_path(tmp_path / "out", name, "aleatoric")) for name in ("plain", "padded"))
    np.testing.assert_allclose(padded, np.pad(plain, 4), atol=1e-6)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_blank_image_is_named_by_a_loaders_worker_too(tmp_path):
    save(tmp_path / "blank.nii.gz", np.zeros((8, 8, 8), np.float32))
    assert "blank.nii.gz: " in refusal(predict, tmp_path, tmp_path / "out", num_workers=1)
