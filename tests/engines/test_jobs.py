"""Cases side by side, in real processes on this machine."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import refusal, save
from monai.transforms import Lambdad
from studies import AFFINE, label_of
from worker_runs import (
    ALWAYS_KILLS,
    HANGS,
    KILLS_ONCE,
    TALKS,
    Witness,
    errors_in,
    is_alive,
    processes_in,
    results_in,
    study_in,
    wait_until,
)

import monai_uq
from monai_uq.base.processes import can_fork, using_threads
from monai_uq.io.writer import new_file
from monai_uq.runs.record import read_record
from monai_uq.workflow.workers import pace
from monai_uq.workflow.workers.local import Jobs

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
# Fresh processes take seconds to import torch.
quick_if_forked = (lambda test: test) if can_fork() else pytest.mark.slow
TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def one_thread():
    """With more than one core for each job, the jobs would start afresh."""
    with using_threads(1):
        yield


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    with using_threads(2):
        yield


@pytest.fixture
def network(tmp_path):
    return Witness(tmp_path / "seen")


def counts_in(out):
    return read_record(out / "run.json")["cases"]


@quick_if_forked
def test_jobs_give_the_files_of_one_process_and_a_repeat_resumes(network, tmp_path):
    study = study_in(tmp_path, 4)
    with using_threads(2):
        # A forked process hangs if it uses threads after its parent has.
        torch.ones(1 << 20).exp()
        monai_uq.evaluate(network, study, tmp_path / "two", num_samples=2, jobs=2)
    workers = set(processes_in(network.folder)) - {os.getpid()}
    assert 1 <= len(workers) <= 2
    assert not any(map(is_alive, workers))
    monai_uq.evaluate(network, study, tmp_path / "one", num_samples=2, jobs=1)
    assert results_in(tmp_path / "two") == results_in(tmp_path / "one")
    with ThreadPoolExecutor(3) as threads:
        monai_uq.evaluate(network, study, tmp_path / "threads", num_samples=2, scheduler=threads)
    assert results_in(tmp_path / "threads") == results_in(tmp_path / "one")
    (tmp_path / "one" / "case02" / "case02_seg.nii.gz").unlink()
    monai_uq.evaluate(network, study, tmp_path / "one", num_samples=2, jobs=2)
    assert counts_in(tmp_path / "one") == {"all": 4, "kept": 3, "failed": 0}
    assert results_in(tmp_path / "two") == results_in(tmp_path / "one")
    assert not list((tmp_path / "one" / ".records" / ".workers").iterdir())


@quick_if_forked
def test_a_killed_worker_loses_no_case_and_a_case_that_kills_gets_its_row(network, tmp_path):
    images, out = study_in(tmp_path, case01=ALWAYS_KILLS) / "images", tmp_path / "out"
    for kept in (0, 5):
        assert "1 of 6 case(s) failed" in refusal(monai_uq.predict, network, images, out, num_samples=2, jobs=2)
        assert counts_in(out)["kept"] >= kept
        assert list(errors_in(out)) == ["case01"]
        assert "was killed" in errors_in(out)["case01"]
    (network.folder / "killed").unlink()
    study_in(tmp_path, case01=KILLS_ONCE)
    assert len(monai_uq.predict(network, images, out, num_samples=2, jobs=2).rows) == 6
    assert (network.folder / "killed").exists()


@quick_if_forked
def test_what_a_worker_says_is_shown_here(network, tmp_path, caplog):
    images = study_in(tmp_path, 3, case01=TALKS) / "images"
    (images / "case02.nii.gz").write_bytes(b"truncated")
    with pytest.warns(UserWarning, match="A warning from a worker"):
        assert "case02.nii.gz" in refusal(monai_uq.predict, network, images, tmp_path / "out", num_samples=2, jobs=2)
    assert "A line of 100% from a worker." in caplog.messages


@pytest.mark.parametrize("workers", [pytest.param({"jobs": 2}, marks=[] if can_fork() else pytest.mark.slow), {}])
def test_a_worker_replaces_no_input(workers, network, tmp_path):
    images = study_in(tmp_path, 2) / "images"
    scan, before = images / "case00.nii.gz", (images / "case00.nii.gz").read_bytes()

    def overwrite(item):
        with new_file(scan) as partial:
            save(partial, label_of(5), AFFINE)
        return item

    with ThreadPoolExecutor(2) as threads:
        options = {"postprocessing": overwrite, "activation": "softmax", "num_samples": 2} | (
            workers or {"scheduler": threads}
        )
        assert "is an input of this run" in refusal(monai_uq.predict, network, images, tmp_path / "out", **options)
    assert scan.read_bytes() == before


def test_a_model_that_cannot_be_sent_is_run_here_or_refused_for_a_cluster(tmp_path, caplog):
    images, lock = study_in(tmp_path, 2) / "images", threading.Lock()

    def network(image):
        with lock:
            return torch.cat([1 - image, image], dim=1)

    assert len(monai_uq.predict(network, images, tmp_path / "out", num_samples=2, jobs=2).rows) == 2
    assert "does the remaining cases alone. The model cannot be pickled" in caplog.text
    with ThreadPoolExecutor(1) as threads:
        assert "cannot be pickled" in refusal(monai_uq.predict, network, images, tmp_path / "out", scheduler=threads)


def test_a_worker_refuses_a_folder_that_does_not_give_the_model_of_the_run(organ_data, organ_weights, tmp_path):
    model = monai_uq.open_model("hippocampus_uq", checkpoint=organ_weights, num_samples=2)
    next(model.network.parameters()).data.mul_(2)
    with ThreadPoolExecutor(1) as threads:
        message = refusal(monai_uq.predict, model, organ_data / "imagesTr", tmp_path, scheduler=threads)
    assert "other weights or settings" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "whole number"),
        ({"jobs": 2, "num_workers": 1}, "Leave out"),
        ({"jobs": 2, "scheduler": ""}, "own"),
    ],
)
def test_options_that_contradict_are_refused(options, message, tmp_path):
    assert message in refusal(monai_uq.predict, tmp_path, tmp_path, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        ((5, 0.05, 1, 99, 2, True), None),
        ((500, 0.05, 1, 99, 2, True), Jobs(2, 1, True)),
        ((100, 0.05, 1, 99, 2, False), None),
        ((5000, 0.05, 1, 99, 2, False), Jobs(2, 1, False)),
        ((500, 60, 8, 1, 8, True), None),
        ((500, 60, 64, 4, 64, True), Jobs(4, 16, False)),
        ((6400, 1, 1, 99, 64, True), Jobs(64, 1, True)),
    ],
)
def test_the_default_weighs_the_start_the_cores_and_the_memory(situation, expected):
    assert pace.fastest_jobs(*situation) == expected


@pytest.fixture
def eager_default(two_cores, monkeypatch):
    """The default takes two jobs for the quickest cases, if they fit."""
    if not can_fork():
        pytest.skip("so few cases would not pay for fresh processes")
    # The tests' own runner may have started this process.
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    for name in ("_SECONDS_TO_FORK", "_SECONDS_TO_WARM_UP", "_MIN_SECONDS"):
        monkeypatch.setattr(pace, name, 1e-9)


@pytest.mark.parametrize(("free_bytes", "jobs"), [(10**12, 2), (10**8, None)])
def test_the_default_takes_workers_that_fit(free_bytes, jobs, eager_default, network, tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "available_memory", lambda: free_bytes)
    monai_uq.predict(network, study_in(tmp_path, 3) / "images", tmp_path / "out", num_samples=2)
    assert read_record(tmp_path / "out" / "run.json").get("jobs") == jobs
    assert (processes_in(network.folder) == [os.getpid()]) == (jobs is None)


@pytest.mark.parametrize("collector", ["transform", "measure", "hook"])
def test_the_default_loses_nothing_that_the_users_code_collects(collector, eager_default, network, tmp_path):
    images, seen, options = study_in(tmp_path, 3) / "images", [], {}
    if collector == "transform":
        options["preprocessing"] = Lambdad("image", lambda image: seen.append(os.getpid()) or image)
    elif collector == "measure":
        options["measures"] = {"size": lambda mask, *_, **__: seen.append(os.getpid()) or 1.0}
    else:
        network.register_forward_hook(lambda *_: seen.append(os.getpid()))
    monai_uq.predict(network, images, tmp_path / "out", num_samples=2, **options)
    assert len(seen) >= 3
    assert processes_in(network.folder) == [os.getpid()]


def test_torch_keeps_to_the_quota_for_the_length_of_a_run(two_cores, tmp_path, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    threads = set()

    def network(image):
        threads.add(torch.get_num_threads())
        return torch.cat([1 - image, image], dim=1)

    model = monai_uq.open_model(network, num_samples=2)
    threads.clear()
    monai_uq.predict(model, study_in(tmp_path, 1) / "images", tmp_path / "out")
    assert (threads, torch.get_num_threads()) == ({1}, 2)


def start_script(folder, text, **options):
    """Run a script without a guard for its main part."""
    (folder / "script.py").write_text(text)
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=environment, text=True, **options)


SPAWNED_WORKFLOW = """
import multiprocessing, torch, monai_uq
multiprocessing.set_start_method("spawn")
print("The script runs.", flush=True)

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.centres = torch.nn.Dropout(0.1), torch.nn.Parameter(torch.arange(3.0).view(1, 3, 1, 1, 1))

    def forward(self, image):
        return self.dropout(8 - 4 * (image - self.centres).abs())

model = monai_uq.open_model(Network(), preprocessing=lambda item: item, num_samples=2)
for jobs in (1, 2):
    fit = monai_uq.calibrate(model, ".", f"{jobs}/fit", 0.5, confidence=0.5, jobs=jobs).calibration
    monai_uq.evaluate("hippocampus_uq", ".", f"{jobs}/scored", section="all", num_samples=5, jobs=jobs)
monai_uq.predict(model, "images", "predicted", fit, num_workers=1)
monai_uq.audit(".", "audited")
"""


@pytest.mark.slow
def test_the_whole_workflow_runs_where_processes_are_spawned(tmp_path):
    script = start_script(study_in(tmp_path, 4), SPAWNED_WORKFLOW, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    printed, logged = script.communicate(timeout=600)
    assert script.returncode == 0, logged
    assert printed.count("The script runs.") == 1
    assert "remaining cases alone" not in logged
    assert results_in(tmp_path / "2") == results_in(tmp_path / "1")
    for step in ("fit", "scored"):
        assert json.loads((tmp_path / "2" / step / "run.json").read_bytes())["jobs"] == 2
    assert [counts_in(tmp_path / name)["all"] for name in ("predicted", "audited")] == [4, 4]


HANGING_RUN = """
import multiprocessing, pathlib, monai_uq, worker_runs
multiprocessing.set_start_method({!r})
monai_uq.predict(worker_runs.Witness(pathlib.Path("seen")), "images", "out", num_samples=2, jobs=2)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and fork")
@pytest.mark.parametrize(("start", "ending"), [("fork", "SIGINT"), ("fork", "SIGKILL"), ("forkserver", "SIGKILL")])
def test_no_worker_outlives_its_run_and_no_case_is_blamed(start, ending, tmp_path):
    study_in(tmp_path, 3, case00=HANGS, case01=HANGS)
    script = start_script(tmp_path, HANGING_RUN.format(start), stderr=subprocess.PIPE, start_new_session=True)
    try:
        wait_until(lambda: len(set(processes_in(tmp_path / "seen")) - {script.pid}) == 2)
        # A terminal sends Ctrl+C to the whole group.
        (os.killpg if ending == "SIGINT" else os.kill)(script.pid, getattr(signal, ending))
        logged = script.communicate(timeout=60)[1]
    finally:
        script.kill()
    wait_until(lambda: not any(map(is_alive, processes_in(tmp_path / "seen"))))
    assert logged.count("Traceback") == (ending == "SIGINT")
    assert not list((tmp_path / "out" / ".records" / ".working").iterdir())
