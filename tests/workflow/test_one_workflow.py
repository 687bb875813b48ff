"""Every way in gives the same row, and the commands do what the functions do."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import config_files, read_table, refusal, run_bundle, same_row, save
from label_apps import free_port
from monai.bundle import ConfigParser, ConfigWorkflow, run
from monai.data import decollate_batch, list_data_collate
from monai.transforms import Compose
from pipelines import loading, predicted
from scipy.stats import bootstrap
from studies import AFFINE, label_of, write_members, write_study

import monai_uq
from monai_uq.cli import main
from monai_uq.label.prediction import ServedCase
from monai_uq.label.writing import write_app
from monai_uq.metrics.bootstrap import mean_interval

ORGAN = "hippocampus_uq"


def numbers(row):
    """A row from a file, a function or a server, in one form."""
    cells = {name: {"True": 1, "False": 0, "": None}.get(cell, cell) for name, cell in row.items()}
    # Not every way in knows the structures' names, which follow the kind of a finding.
    cells["findings"] = row["findings"].partition(":")[0]
    return {
        name: cell if name in ("decision", "reason", "findings") else float("nan" if cell is None else cell)
        for name, cell in cells.items()
        if name not in ("case", "report_id")
    }


def as_anyones_bundle(root, weights, image):
    """The same network and transforms, with MONAI's own inferer, evaluator and saver."""
    config = {
        "imports": ["$import monai_uq"],
        "weights": f"$monai_uq.read_spec({str(weights)!r})",
        "network": f"$monai_uq.load_weights(monai_uq.build_network(@weights), {str(weights)!r})",
        "preprocessing": "$monai_uq.build_preprocessing(@weights)",
        "dataset": {"_target_": "Dataset", "data": [{"image": str(image)}], "transform": "@preprocessing"},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "@network",
            "inferer": "$monai_uq.build_windows(@weights, overlap=0.25)",
        },
        "run": ["$@evaluator.run()"],
    }
    (root / "configs").mkdir(parents=True)
    (root / "configs" / "inference.json").write_text(json.dumps(config))
    return root / "configs" / "inference.json"


@pytest.mark.parametrize("misses_an_organ", [False, True])
def test_all_five_ways_in_give_the_row_of_predict(misses_an_organ, organ_weights, organ_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, weights, spec = (
        organ_data / "imagesTr" / "phantom_000.nii.gz",
        tmp_path / "model.pt",
        monai_uq.read_spec(organ_weights),
    )
    network = monai_uq.load_weights(monai_uq.build_network(spec), organ_weights)
    list(network.parameters())[-1].data[2] -= 100 * misses_an_organ
    monai_uq.save_weights(network, spec, weights)
    (expected,) = monai_uq.predict(ORGAN, image, "predicted", checkpoint=weights, num_samples=3).rows
    assert (expected["confidence_2"] == 0) == misses_an_organ

    run_bundle(ORGAN, "inference", dataset_dir=image, output_dir="bundle", checkpoint=weights, num_samples=3)
    config = as_anyones_bundle(tmp_path / "theirs", weights, image)
    main(["overlay", str(config), "--activation", "softmax"])
    run(config_file=[str(config), "theirs_uq.json"], uq_num_samples=3, uq_output_dir="overlay")
    rows = {name: read_table(Path(name, "cases.csv"))[0] for name in ("bundle", "overlay")}
    assert {row["report_id"] for row in rows.values()} == {str(expected["report_id"])}

    preprocessing = monai_uq.build_preprocessing(spec)
    batch = list_data_collate([preprocessing({"image": str(image)})])
    batch["pred"] = monai_uq.MCDropoutInferer(3, monai_uq.build_windows(spec, overlap=0.25), seed=0)(
        batch["image"], network
    )
    rows["transform"] = monai_uq.SaveUncertaintyd(preprocessing, "transform")(decollate_batch(batch)[0])["row"]

    served = write_app(tmp_path / "app", checkpoint=weights)
    (served.folder / "inference.json").write_text('{"num_samples": 3}')
    rows["our app"] = ServedCase(served, str(image)).scores

    # The steps of MONAI Label's BundleInferTask. tests/label/test_stock.py has the real server.
    parser = ConfigParser()
    parser.read_config(served.root / "configs" / "inference.json")
    parser["num_samples"], parser["bundle_root"] = 3, str(served.root)
    item = parser.get_parsed_content("preprocessing")({"image": str(image)})
    item["pred"] = parser.get_parsed_content("inferer")(item["image"][None], parser.get_parsed_content("network"))[0]
    rows["stock app"] = Compose(parser.get_parsed_content("post_transforms"))(item)["result"]["scores"]
    for way in ("overlay", "transform"):
        # These two were told no names.
        rows[way]["reason"] = re.sub(r"label (\d)", lambda match: spec.labels[int(match[1])], rows[way]["reason"])
    for way, row in rows.items():
        assert numbers(row) == same_row(numbers(expected), rel=1e-5), way


@pytest.mark.parametrize("bundle", ["hippocampus_surface_ppca", "cardiac_contour_ppca"])
def test_a_surface_bundle_gives_the_same_files_by_name_and_by_its_config(bundle, request, tmp_path):
    data = request.getfixturevalue("heart_data" if "cardiac" in bundle else "organ_data")
    image = next(path for path in sorted(data.rglob("*.nii.gz")) if "_gt" not in path.name)
    main(["predict", bundle, str(image), "--output_dir", str(tmp_path / "named"), "--num_samples", "2"])
    run_bundle(bundle, "inference", dataset_dir=image, output_dir=tmp_path / "config", num_samples=2)
    named, config = (
        {
            path.name: path.read_bytes()
            for path in (tmp_path / folder).rglob("[!.]*")
            if path.is_file() and ".records" not in path.parts and path.name != "run.json"
        }
        for folder in ("named", "config")
    )
    assert "structures.csv" in named
    assert named == config


def test_an_ensemble_is_calibrated_and_the_key_says_when_that_holds(lenient_weights, tmp_path):
    data, spec = monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=10), monai_uq.read_spec(lenient_weights)
    members = [tmp_path / f"{seed}.pt" for seed in range(3)]
    for seed, path in enumerate(members):
        torch.manual_seed(seed)
        monai_uq.save_weights(monai_uq.build_network(spec), spec, path)
    command = [ORGAN, str(data), "--checkpoint", *map(str, members[:2])]
    main(["calibrate", *command, "--output_dir", str(tmp_path / "fit"), "--level", "0.6"])
    assert "phantom" not in (tmp_path / "fit" / "calibration.json").read_text()
    main(["evaluate", *command, "--output_dir", str(tmp_path / "out"), "--calibration", str(tmp_path / "fit")])
    # The four new cases have calibrated, which leaves the weights' own test case.
    assert [row["calibrated"] for row in read_table(tmp_path / "out" / "cases.csv")] == ["True"]
    image, options = data / "imagesTr" / "phantom_000.nii.gz", {"calibration": tmp_path / "fit" / "calibration.json"}
    assert "another model" in refusal(monai_uq.predict, ORGAN, image, tmp_path / "other", checkpoint=members, **options)
    run_bundle(
        ORGAN,
        "inference",
        "ensemble",
        dataset_dir=image,
        output_dir=tmp_path / "config",
        checkpoints=list(map(str, members[:2])),
        **options,
    )
    assert read_table(tmp_path / "config" / "cases.csv")[0]["calibrated"] == "True"


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({"seed": 1, "sw_batch_size": 2, "entropy": True}, True),
        ({"num_samples": 2}, False),
        ({"tolerance": 0.08}, False),
        ({"overlap": 0.5}, False),
    ],
)
def test_weights_carry_the_key_of_their_calibration(change, fits, calibrated_weights, organ_data, tmp_path):
    options = {
        "dataset_dir": organ_data / "imagesTr" / "phantom_000.nii.gz",
        "checkpoint": calibrated_weights,
        "num_samples": 3,
    }
    run_bundle(ORGAN, "inference", output_dir=tmp_path, **options | change)
    assert read_table(tmp_path / "cases.csv")[0]["calibrated"] == str(fits)


@pytest.fixture(scope="module")
def calibrated_weights(lenient_weights, organ_data, tmp_path_factory):
    options = {
        "dataset_dir": organ_data,
        "checkpoint": lenient_weights,
        "num_samples": 3,
        "section": "test",
        "level": 0.5,
        "confidence": 0.5,
    }
    run_bundle(ORGAN, "inference", "calibrate", output_dir=(folder := tmp_path_factory.mktemp("fit")), **options)
    return folder / "model.pt"


def test_a_copied_bundle_uses_its_own_weights_however_it_is_opened(tmp_path):
    root = monai_uq.copy_bundle(ORGAN, tmp_path)
    moved = ConfigWorkflow(str((root / "configs").rename(root / "mine") / "inference.json"), workflow_type="infer")
    moved.initialize()
    assert Path(moved.bundle_root) == root
    from_text = ConfigParser(json.loads(Path(config_files(ORGAN, "inference")[0]).read_bytes()))
    assert "Set bundle_root" in refusal(from_text.get_parsed_content, "checkpoint")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = write_study(tmp_path_factory.mktemp("study"), range(5))
    write_members(root / "saved", 3, range(5))
    return root


@pytest.mark.parametrize("order", [["0/3", "2/3", "1/3"], ["3/3", "1/3", "2/3"]])
def test_shards_complete_one_set_of_tables(study, tmp_path, order):
    monai_uq.evaluate(study / "saved", study, tmp_path / "whole")
    statuses = []
    for shard in order:
        main(["evaluate", str(study / "saved"), str(study), "--output_dir", str(tmp_path / "shared"), "--shard", shard])
        monai_uq.calibrate(study / "saved", study, tmp_path / "fit", 0.7, shard=shard)
        statuses.append(
            (
                json.loads((tmp_path / "shared" / "run.json").read_bytes())["status"],
                (tmp_path / "fit" / "calibration.json").exists(),
            )
        )
    assert statuses == [("unfinished", False), ("unfinished", False), ("finished", True)]
    for name in ("cases.csv", "structures.csv", "scores.csv", "summary.json", "report.html"):
        assert (tmp_path / "shared" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert "must be I/N" in refusal(monai_uq.predict, study / "saved", study, tmp_path, shard="4/3")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["shards", "torchrun"])
def test_processes_at_the_same_time_share_the_cases_and_report_a_failure(study, tmp_path, how):
    images = shutil.copytree(study / "images", tmp_path / "images")
    (images / "case03.nii.gz").write_bytes(b"truncated")
    command = ["-m", "monai_uq", "predict", study / "saved", images, "--output_dir", tmp_path / "out"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        "2",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        str(free_port()),
    ]
    commands = [[*torchrun, *command]] if how == "torchrun" else [[*command, "--shard", f"{n}/2"] for n in range(2)]
    processes = [
        subprocess.Popen([sys.executable, *line], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for line in commands
    ]
    assert [process.wait(300) for process in processes] == ([1] if how == "torchrun" else [0, 1])
    rows = read_table(tmp_path / "out" / "cases.csv")
    assert {row["case"]: bool(row["error"]) for row in rows} == {f"case{n:02}": n == 3 for n in range(5)}


def test_a_dry_run_lists_cases_and_problems_and_writes_nothing(study, tmp_path, capsys):
    data = shutil.copytree(study, tmp_path / "data")
    save(data / "labels" / "case01.nii.gz", label_of(1), AFFINE + 30 * np.eye(4, k=3))
    (data / "saved" / "member2" / "case04.nii.gz").unlink()
    with pytest.raises(SystemExit, match="1"):
        main(["calibrate", str(data / "saved"), str(data), "--output_dir", str(tmp_path / "out"), "--dry_run"])
    printed = "".join(capsys.readouterr())
    for text in (
        "case01.nii.gz: the label's grid",
        "holds no prediction of case04",
        "need at least 16",
        "5 case(s), 3 problem(s)",
    ):
        assert text in printed
    assert not (tmp_path / "out").exists()
    assert "differs from that of its image" in refusal(monai_uq.evaluate, data / "saved", data, tmp_path / "out")


def test_calibrating_into_a_folder_of_results_loses_none(study, tmp_path):
    monai_uq.predict(study / "saved", study, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("case*/*")}
    monai_uq.calibrate(study / "saved", study, tmp_path, 0.5)
    assert len(before) == 15
    assert {path: path.read_bytes() for path in tmp_path.glob("case*/*")} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:50], "cannot be read as a calibration"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "Upgrade monai_uq"),
        (lambda text: text.replace('"below": ', '"below": -'), "Expected `float` >= 0"),
        (lambda text: text.replace('"whitening"', '"white"'), "cannot be read as a calibration"),
        (lambda text: "{}", "cannot be read as a calibration"),
    ],
)
def test_a_damaged_calibration_is_refused(study, tmp_path, change, message):
    path = monai_uq.calibrate(study / "saved", study, tmp_path / "fit", 0.5).calibration
    path.write_text(change(path.read_text()))
    assert message in refusal(monai_uq.predict, study / "saved", study, tmp_path / "out", path)


def test_every_mean_has_an_interval_in_which_patients_are_the_unit(study, tmp_path):
    def summary(patients):
        lines = [
            f"{study}/images/case{n:02}.nii.gz,{study}/labels/case{n:02}.nii.gz,{patient}"
            for n, patient in enumerate(patients)
        ]
        (tmp_path / "list.csv").write_text("\n".join(["image,label,patient", *lines]))
        return monai_uq.evaluate(study / "saved", tmp_path / "list.csv", tmp_path / "out").summary

    two, scores = summary("aabbb"), read_table(tmp_path / "out" / "scores.csv")
    for name in filter(scores[0].get, list(scores[0])[1:-1]):
        values = [float(row[name]) for row in scores]
        assert [two[f"{name}_low"], two[f"{name}_high"]] == pytest.approx(
            sorted(map(np.mean, (values[:2], values[2:]))), rel=1e-4
        )
    assert np.isnan(summary("aaaaa")["mean_dice_low"])


def test_the_interval_is_scipys():
    values = np.random.default_rng(0).exponential(size=60)
    theirs = bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert mean_interval(values.repeat(3), np.arange(60).repeat(3)) == pytest.approx(tuple(theirs), abs=0.02)


def test_the_transform_in_two_processes_writes_one_table(study, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    preprocessing, savers = Compose([loading()]), []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        savers.append(monai_uq.SaveUncertaintyd(preprocessing, tmp_path))
    for rank, saver in enumerate(savers):
        saver(predicted(study / "images" / f"case{rank:02}.nii.gz", preprocessing))
        saver.write_report()
    assert [row["case"] for row in read_table(tmp_path / "cases.csv")] == ["case00", "case01"]


def _greedy(image):
    if image.shape[-1] == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.cat([1 - image, image], dim=1)


def _predict_greedily(images, out):
    monai_uq.predict(_greedy, images, out, num_samples=2)


@pytest.mark.slow
def test_a_case_that_gets_the_process_killed_ends_as_a_failure_row(study, tmp_path):
    images = shutil.copytree(study / "images", tmp_path / "images")
    save(images / "case01.nii.gz", label_of(1)[..., :7].astype(np.float32), AFFINE)
    script = (
        f"import runpy; runpy.run_path({__file__!r})['_predict_greedily']({str(images)!r}, {str(tmp_path / 'out')!r})"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    for attempt, status in enumerate([-signal.SIGKILL, -signal.SIGKILL, 1]):
        assert subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).returncode == status
        if attempt:
            errors = {row["case"]: row["error"] for row in read_table(tmp_path / "out" / "cases.csv")}
            assert "was killed" in errors.pop("case01")
            assert list(errors.values()) == [""] * 4
