"""Two real processes on loopback. Run as a script, this file is what each of them does."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY_HIPPOCAMPUS, TINY_STROKE, TINY_SURFACE, load, made_lenient, read_table, refusal, run_bundle
from monai.data import DataLoader
from monai.engines import SupervisedTrainer

import monai_uq
from monai_uq.base.processes import rank

TRAINING = {
    "hippocampus_uq": TINY_HIPPOCAMPUS | {"dataset_dir": "organs", "max_epochs": 1, "steps_per_epoch": 3},
    "stroke_lesion_uq": TINY_STROKE | {"dataset_dir": "lesions", "max_epochs": 1, "roi_size": 48},
    "cardiac_contour_ppca": TINY_SURFACE | {"dataset_dir": "hearts", "max_epochs": 1},
    "hippocampus_surface_ppca": TINY_SURFACE | {"dataset_dir": "organs", "max_epochs": 1, "subdivisions": 1},
}
# Three cases do not divide by two, and one is fewer than the processes.
NUM_CASES = {"hippocampus_uq": 3, "stroke_lesion_uq": 2, "cardiac_contour_ppca": 2, "hippocampus_surface_ppca": 1}


def predict(bundle, folder, *overlays, **overrides):
    options = {"dataset_dir": TRAINING[bundle]["dataset_dir"], "num_samples": 2, "section": "all"}
    options |= {"dataset#data": f"$@cases[-{NUM_CASES[bundle]}:]", "device": "cpu"}
    options |= {"figures": False} if bundle.endswith("ppca") else {"checkpoint": f"{bundle}/model.pt"}
    if bundle == "hippocampus_surface_ppca":
        overlays = ("evaluate", *overlays)
    else:
        del options["section"]
    run_bundle(bundle, "inference", *overlays, output_dir=f"{bundle}/{folder}", **options | overrides)


def calibrate(folder, *overlays, **overrides):
    """With a metric of MONAI's kind beside the calibrator. The cases are not shared out evenly."""
    options = {"dataset_dir": "others", "checkpoint": "hippocampus_uq/lenient.pt", "level": 0.5, "num_samples": 2}
    options |= {"confidence": 0.5, "num_copies": 0}
    options["evaluator#key_val_metric"] = "${'brier': monai_uq.UncertaintyMetric(monai_uq.BrierScoreMetric())}"
    options["run"] = ["$@evaluator.run()", f"$torch.save(@evaluator.state.metrics, '{folder}/metrics_{rank()}.pt')"]
    run_bundle(
        "hippocampus_uq", "inference", "calibrate", *overlays, output_dir=folder, device="cpu", **options | overrides
    )


def fit_line(batch_size, steps, handlers):
    """The weights after one epoch of plain gradient descent on some points."""
    torch.manual_seed(0)
    points = [{"image": torch.randn(3), "label": torch.randn(1)} for _ in range(steps)]
    network = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    loader = DataLoader(points, batch_size=batch_size)
    SupervisedTrainer("cpu", 1, loader, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers).run()
    return network.state_dict()


def numbers_in(path):
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?:e-?\d+)?", path.read_text())]


def work():
    # The group stays open from run to run, until the last.
    for bundle, options in TRAINING.items():
        keep = [f"$torch.save(@network.state_dict(), '{bundle}/rank_%d.pt' % torch.distributed.get_rank())"]
        run_bundle(bundle, "train", "multi_gpu_train", output_dir=bundle, device="cpu", finalize=keep, **options)
        predict(bundle, "two", "multi_gpu_inference", finalize=["$torch.distributed.barrier()"])
    torch.save(fit_line(1, 5, [monai_uq.ParallelTraining()]), f"line_{rank()}.pt")
    if rank() == 0:
        made_lenient(Path("hippocampus_uq/model.pt"))
    torch.distributed.barrier()
    calibrate("calibrated_two", "multi_gpu_inference", finalize=["$torch.distributed.barrier()"])
    run_bundle(
        "hippocampus_uq",
        "inference",
        "multi_gpu_inference",
        dataset_dir="mixed",
        output_dir="mixed_out",
        device="cpu",
        num_samples=2,
        checkpoint="hippocampus_uq/model.pt",
    )


@pytest.fixture(scope="module")
def launched(organ_data, lesion_data, heart_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    monai_uq.write_organ_phantoms(folder / "others", num_cases=3, seed=1)
    for name, data in {"organs": organ_data, "lesions": lesion_data, "hearts": heart_data}.items():
        (folder / name).symlink_to(data)
    (folder / "mixed").mkdir()
    shutil.copyfile(organ_data / "imagesTr" / "phantom_000.nii.gz", folder / "mixed" / "a.nii.gz")
    (folder / "mixed" / "b.nii.gz").write_bytes(b"truncated")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    command += ["--master_addr", "127.0.0.1", "--master_port", str(port), __file__]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert (folder / "mixed_out").exists(), finished.stderr
    return folder, finished


@pytest.mark.slow
@pytest.mark.parametrize("bundle", TRAINING)
def test_training_ends_with_equal_weights_in_both(launched, bundle):
    folder = launched[0] / bundle
    first, second, saved = (
        torch.load(folder / f"{name}.pt", weights_only=True) for name in ("rank_0", "rank_1", "model")
    )
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    torch.testing.assert_close(saved, first, rtol=0, atol=0)
    random = [state["cpu"] for state in torch.load(folder / "last.pt", weights_only=True)["random"]]
    assert not torch.equal(*random)


@pytest.mark.slow
def test_two_processes_step_as_one_does_with_twice_the_batch(launched):
    torch.testing.assert_close(torch.load(launched[0] / "line_1.pt", weights_only=True), fit_line(2, 5, []))


@pytest.mark.slow
@pytest.mark.parametrize("bundle", TRAINING)
def test_two_processes_give_the_maps_and_table_of_one(launched, bundle, monkeypatch):
    monkeypatch.chdir(launched[0])
    predict(bundle, "one")
    one, two = Path(bundle, "one"), Path(bundle, "two")
    files = sorted(path.relative_to(one) for path in one.rglob("*"))
    assert sorted(path.relative_to(two) for path in two.rglob("*")) == files
    for name in (name for name in files if name.suffix == ".gz"):
        np.testing.assert_allclose(load(two / name), load(one / name), atol=1e-5)
    for name in (name for name in files if name.suffix == ".vtk" or name.name.endswith("_contours.json")):
        assert numbers_in(two / name) == pytest.approx(numbers_in(one / name), abs=1e-2)
    rows = read_table(two / "cases.csv")
    assert len(rows) == NUM_CASES[bundle] == json.loads((two / "run.json").read_bytes())["cases"]["all"]
    for row, expected in zip(rows, read_table(one / "cases.csv"), strict=True):
        assert row["case"] == expected["case"]
        assert float(row["confidence"]) == pytest.approx(float(expected["confidence"]), abs=1e-3)


@pytest.mark.slow
def test_two_processes_give_the_calibration_and_metrics_of_one(launched, monkeypatch):
    monkeypatch.chdir(launched[0])
    calibrate("calibrated_one")
    folders = (Path("calibrated_one"), Path("calibrated_two"))
    one, two = (
        monai_uq.Calibration.of_weights(monai_uq.read_spec(folder / "model.pt").calibration) for folder in folders
    )
    assert (two.key, two.verdicts.num_patients) == (one.key, 3)
    assert two.margins.depths == pytest.approx(one.margins.depths, rel=1e-3)
    rules = [
        {name: astuple(rule) for name, rule in (fit.sizes.rules | fit.measures.rules).items()} for fit in (one, two)
    ]
    assert rules[1] == {name: pytest.approx(rule, rel=1e-3) for name, rule in rules[0].items()} != {}
    assert astuple(two.probabilities) == pytest.approx(astuple(one.probabilities), rel=1e-3)
    one, two = (torch.load(folder / "metrics_0.pt", weights_only=True) for folder in folders)
    assert two["brier"] == pytest.approx(one["brier"], rel=1e-4)


@pytest.mark.slow
def test_a_bad_case_of_the_second_process_is_listed_and_fails_the_launch(launched):
    folder, finished = launched
    assert finished.returncode != 0
    assert finished.stderr.count("1 of 2 case(s) failed") == 1
    errors = {row["case"]: row["error"] for row in read_table(folder / "mixed_out" / "cases.csv")}
    assert (errors["a"], "b.nii.gz" in errors["b"]) == ("", True)


def test_torchrun_without_the_overlay_is_refused(organ_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    message = refusal(run_bundle, "hippocampus_uq", "inference", dataset_dir=organ_data, output_dir=tmp_path)
    assert "multi_gpu_inference.json" in message


if __name__ == "__main__":
    work()
