"""The overlay command, with its printed command run by MONAI's runner."""

import ast
import json
import shlex

import nibabel as nib
import numpy as np
import pytest
from foreign_bundles import PIPELINES, SHAPE, WINDOWS, step, write_bundle, write_weights
from helpers import load, oblique_affine, read_table, refusal, run_module, save
from monai.bundle import ConfigWorkflow, run

import monai_uq
from monai_uq.cli import main

SIDED = {"0": "background", "1": "Kidney_Left", "2": "kidney_right", "3": "brightness"}
FLIPS = [step("RandFlipd", spatial_axis=axis) for axis in (0, [2])]


@pytest.fixture
def overlay(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(bundle, *options):
        main(["overlay", str(bundle), *map(str, options)])
        return capsys.readouterr().out

    return write


def run_printed(printed, **overrides):
    *_, run_id, _, files, _, root = shlex.split(printed.splitlines()[-1])
    run(run_id, config_file=ast.literal_eval(files), bundle_root=root, **overrides)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def written(tmp_path):
    return json.loads(next(tmp_path.glob("*_uq.json")).read_bytes())


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_labels_stay_right_and_the_maps_appear_beside_them(overlay, tmp_path, pipeline):
    bundle = write_bundle(tmp_path / "theirs", pipeline, training=[])
    before, printed = contents(bundle), overlay(bundle)
    source = "augmentation" if pipeline in ("no_dropout", "slices") else "dropout"
    assert f"Chosen: {source}." in printed
    assert ("Activation:   sigmoid" in printed) == (pipeline == "sigmoid_regions")
    run_printed(printed, output_dir=str(tmp_path / "out"), uq_num_samples=4)
    assert contents(bundle) == before
    (row,) = read_table(tmp_path / "out" / "cases.csv")
    assert row["case"] == "scan"
    assert 0 <= float(row["confidence"]) <= 1
    assert row["report_id"] in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")

    # The reference normalises with a step that no version of MONAI undoes, and has no transform of ours.
    steps = [
        {"_target_": "monai_uq.StandardizeIntensityd", "keys": "image", "clip_percent": 0}
        if "Normalize" in it["_target_"]
        else it
        for it in PIPELINES[pipeline][1]
    ]
    inferer = written(tmp_path)["uq_inferer"] | {"num_samples": 4}
    options = {"preprocessing#transforms": steps, "evaluator#inferer": inferer, "output_dir": str(tmp_path / "plain")}
    run_id = "evaluating" if pipeline == "slices" else "run"
    run(run_id, config_file=str(bundle / "configs" / "inference.json"), bundle_root=str(bundle), **options)
    labels, expected = (load(tmp_path / name / "scan" / "scan_seg.nii.gz") for name in ("out", "plain"))
    assert len(np.unique(expected)) > 1
    assert (labels == expected).mean() > 0.995

    maps = {path.name[5:-7]: nib.load(path) for path in (tmp_path / "out" / "scan").iterdir()}
    assert set(maps) == {"seg", "aleatoric", "epistemic", *["prob"] * (pipeline != "many_sided_classes")}
    for name in ("aleatoric", "epistemic"):
        assert maps[name].shape == SHAPE
        np.testing.assert_allclose(maps[name].affine, oblique_affine(), atol=1e-4)
        assert 0 <= maps[name].get_fdata().min() < maps[name].get_fdata().max() < 1
        assert maps[name].header["descrip"].item().decode().endswith(source)
    if pipeline in ("no_dropout", "slices"):
        assert (maps["prob"].get_fdata().argmax(axis=3) == labels).mean() > 0.97


@pytest.mark.slow
def test_the_printed_command_runs_as_it_is_whatever_the_folder_is_called(overlay, tmp_path):
    bundle = write_bundle(tmp_path / "it's $HOME @work, 1", "no_activation", ending="yaml")
    finished = run_module(*shlex.split(overlay(bundle).splitlines()[-1])[2:], cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert load(bundle / "eval" / "scan" / "scan_epistemic.nii.gz").max() > 0


def test_monais_check_of_properties_still_passes(overlay, tmp_path):
    bundle = write_bundle(tmp_path / "theirs", "no_activation", {"device": "cpu", "dataset_dir": "."})
    overlay(bundle)
    files = [str(bundle / "configs" / "inference.json"), str(tmp_path / "theirs_uq.json")]
    workflow = ConfigWorkflow(files, workflow_type="infer")
    workflow.initialize()
    assert workflow.check_properties() == []


@pytest.mark.parametrize(
    ("options", "source"),
    [
        (["--checkpoints", "folds"], "ensemble"),
        (["--checkpoints", "folds/0.pt", "folds/1.pt", "--flip_axes", "1"], "augmentation+ensemble"),
        (["--add_dropout", "0.1"], "added_dropout=0.1"),
    ],
)
def test_other_sources_are_chosen_by_their_options_and_named_in_the_maps(overlay, tmp_path, options, source):
    bundle = write_bundle(tmp_path / "theirs", "no_dropout")
    for seed in range(2):
        write_weights(PIPELINES["no_dropout"][0], tmp_path / "folds" / f"{seed}.pt", seed)
    printed = overlay(bundle, *options)
    assert "Dropout:      no: " in printed
    assert "dropout layers of the UNet have rate 0" in printed
    if "ensemble" in source:
        (bundle / "models" / "model.pt").unlink()
    assert ("ADDED" in printed) == ("added" in source)
    run_printed(printed)
    saved = nib.load(bundle / "eval" / "scan" / "scan_epistemic.nii.gz")
    assert saved.header["descrip"].item().decode() == f"monai_uq 1 variance {source}"
    assert saved.get_fdata().max() > 0


@pytest.mark.parametrize(
    ("pipeline", "training", "labels", "options", "expected"),
    [
        ("no_dropout", None, None, [], {"flip_axes": []}),
        ("no_dropout", FLIPS, None, [], {"flip_axes": [0, 2]}),
        ("no_dropout", FLIPS, SIDED, [], {"flip_axes": [2]}),
        ("no_dropout", [], SIDED, ["--flip_axes", 0], {"flip_axes": [0], "swap_labels": [[1, 2]]}),
        ("no_dropout", FLIPS, SIDED, ["--flip_axes", 0], {"flip_axes": [0]}),
        ("slices", [step("RandAxisFlipd")], None, [], {"flip_axes": [0, 1]}),
        ("slices", [step("RandAxisFlipd")], SIDED, [], {"flip_axes": []}),
    ],
)
def test_flips_are_those_of_training_unless_they_swap_labels(
    overlay, tmp_path, pipeline, training, labels, options, expected
):
    overlay(write_bundle(tmp_path / "theirs", pipeline, training=training, labels=labels), *options)
    assert written(tmp_path)["uq_inferer"]["augmentation"] == {"_target_": "monai_uq.Augmentation", **expected}


def test_a_flip_that_would_misname_a_label_without_a_twin_is_refused(overlay, tmp_path):
    bundle = write_bundle(tmp_path / "theirs", "no_dropout", training=[], labels=SIDED | {"4": "right middle lobe"})
    with pytest.raises(SystemExit, match="'right middle lobe' has no twin"):
        overlay(bundle, "--flip_axes", 0)


def test_a_bad_scan_gets_a_row_and_the_others_their_maps(overlay, tmp_path):
    (tmp_path / "broken.nii.gz").write_bytes(b"truncated")
    cases = [{"image": str(tmp_path / name)} for name in ("broken.nii.gz", "theirs/data/scan.nii.gz")]
    bundle = write_bundle(tmp_path / "theirs", "no_activation", {"dataset#data": cases}, labels={"1": "a", "2": "$b"})
    assert "1 of 2 case(s) failed" in refusal(run_printed, overlay(bundle), uq_num_samples=2)
    assert [(row["case"], bool(row["error"])) for row in read_table(bundle / "eval" / "cases.csv")] == [
        ("scan", False),
        ("broken", True),
    ]
    assert [row["structure"] for row in read_table(bundle / "eval" / "structures.csv")] == ["a", "_b"]


def test_a_network_with_several_outputs_that_ends_in_a_softmax(overlay, tmp_path):
    network = {"_target_": "foreign_bundles.TwoOutputs", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    changes = {"network_def": network, "evaluator#inferer": WINDOWS | {"roi_size": 12, "cval": "@#sw_batch_size"}}
    bundle = write_bundle(tmp_path / "theirs", "no_activation", changes, training=[])
    with pytest.raises(SystemExit, match=r"--output_key, one of \['features', 'classes'\]"):
        overlay(bundle)
    printed = overlay(bundle, "--output_key", "classes")
    assert "3 channel(s) of probabilities" in printed
    run_printed(printed)
    np.testing.assert_allclose(load(bundle / "eval" / "scan" / "scan_prob.nii.gz").sum(axis=3), 1, atol=1e-5)


def test_the_activation_is_read_from_the_networks_last_step_and_not_from_its_values(overlay, tmp_path):
    convolution = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    network = "$torch.nn.Sequential(torch.nn.Conv3d(1, 3, 1), torch.nn.Sigmoid())"
    printed = overlay(write_bundle(tmp_path / "ends", "no_activation", {"network_def": network}))
    assert "sigmoid: the network ends in it" in printed
    flat = {
        "network_def": convolution,
        "network": "$(@network_def.weight.data.zero_(), @network_def.bias.data.fill_(0.5), @network_def)[2]",
    }
    assert "3 channel(s) of logits" in overlay(
        write_bundle(tmp_path / "flat", "no_activation", flat), "--activation", "sigmoid"
    )


def test_a_bundle_that_resamples_as_it_saves_gets_its_maps_the_same_way(overlay, tmp_path):
    _, pre, _, (softmax, _, argmax) = PIPELINES["no_dropout"]
    saver = step("SaveImaged", "pred", output_dir="@output_dir", resample=True)
    changes = {
        "preprocessing#transforms": [*pre, step("ToTensord")],
        "postprocessing#transforms": [softmax, argmax, saver],
    }
    for name, change in {"usual": {}, "lost": changes}.items():
        run_printed(overlay(write_bundle(tmp_path / name, "no_dropout", change, training=[])), uq_num_samples=2)
    usual, lost = (load(tmp_path / name / "eval" / "scan" / "scan_prob.nii.gz") for name in ("usual", "lost"))
    np.testing.assert_allclose(lost, usual, atol=1e-4)


def test_files_of_one_name_follow_the_savers_folders_or_are_refused(overlay, tmp_path):
    image = np.random.default_rng(0).random(SHAPE)
    cases = [{"image": str(save(tmp_path / "data" / patient / "t2.nii.gz", image))} for patient in "ab"]
    bundle = write_bundle(tmp_path / "theirs", "no_activation", {"dataset#data": cases})
    printed = overlay(bundle)
    assert "would overwrite" in refusal(run_printed, printed, uq_num_samples=2)
    run_printed(printed, uq_num_samples=2, **{"postprocessing#transforms#3#data_root_dir": str(tmp_path / "data")})
    assert {"t2_seg.nii.gz", "t2_epistemic.nii.gz"} < {path.name for path in (bundle / "eval" / "b" / "t2").iterdir()}
    by_folder = "$lambda meta, saver: {'subject': meta['filename_or_obj'].split('/')[-2] + '_scan'}"
    run_printed(printed, uq_num_samples=2, **{"postprocessing#transforms#3#output_name_formatter": by_folder})
    by_formatter, by_root = (
        load(bundle / "eval" / f"{name}_epistemic.nii.gz") for name in ("b_scan/b_scan", "b/t2/t2")
    )
    assert by_formatter.max() > 0
    np.testing.assert_allclose(by_formatter, by_root, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["--source", "dropout"], "has no dropout to sample.*--add_dropout"),
        ({}, ["--source", "ensemble"], "Pass --checkpoints"),
        ({}, ["--add_dropout", "10"], "between 0 and 1"),
        ({}, ["--flip_axes", "3"], "network sees the axes"),
        ({}, ["--output", "theirs/configs/inference.json"], "exists already"),
        ({"postprocessing#transforms": []}, [], "Pass --activation softmax"),
        ({"imports": ["$import missing_package"], "network": "$missing_package.net()"}, [], "cannot be built.*missing"),
        ({"postprocessing#transforms#0": step("Activationsd", "pred", other="$torch.tanh")}, [], "Pass --activation"),
        ({"evaluator": None}, [], "has 0 evaluators"),
        ({"evaluator#decollate": False}, [], "postprocesses whole batches"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(overlay, tmp_path, changes, options, message):
    bundle = write_bundle(tmp_path / "theirs", "no_dropout", changes)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=message):
        overlay(bundle, *options)
    assert contents(tmp_path) == before


def test_a_folder_that_is_no_bundle_and_one_of_ours_are_refused(overlay, tmp_path):
    with pytest.raises(SystemExit, match=r"holds no configs/inference\.json"):
        overlay(tmp_path)
    with pytest.raises(SystemExit, match="gives uncertainty already"):
        overlay(monai_uq.bundle_path("hippocampus_uq"))
