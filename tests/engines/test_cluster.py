"""A real Dask cluster of processes on loopback."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import refusal
from worker_runs import (
    ALWAYS_KILLS,
    KILLS_ONCE,
    TALKS,
    Witness,
    errors_in,
    processes_in,
    results_in,
    study_in,
    wait_until,
)

import monai_uq
from monai_uq.base.processes import using_threads
from monai_uq.cli import main
from monai_uq.runs.record import read_record
from monai_uq.workflow.workers import executors

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    place = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    # Without a dashboard, the scheduler still serves a page on its health.
    without_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=0, scheduler_kwargs=without_dashboard, **place
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "calibrate", "evaluate", "audit"])
def test_each_command_gives_the_files_of_one_process_and_resumes(command, client, tmp_path, monkeypatch):
    # The workers have another working folder.
    monkeypatch.chdir(study_in(tmp_path, 10 if command == "audit" else 4))
    words = {
        "predict": ["hippocampus_uq", "images", "--num_samples", "5"],
        "calibrate": ["saved", ".", "--level", "0.5", "--confidence", "0.5"],
        "evaluate": ["saved", "."],
        "audit": ["images", "--masks", "saved/member0", "--second_opinion", "trained"],
    }[command]
    if command == "audit":
        monai_uq.audit("images", "trained", "saved/member0", training_minutes=0.01, jobs=1)
    # Other numbers of threads round otherwise.
    with using_threads(1):
        main([command, *words, "--output_dir", "here"])
    for is_repeated in (False, True):
        main([command, *words, "--output_dir", "there", "--scheduler", client.scheduler.address])
        counts = read_record(Path("there/run.json"))["cases"]
        assert counts["kept"] == is_repeated * counts["all"]
        assert results_in(Path("there")) == results_in(Path("here")) != {}


@pytest.mark.slow
def test_each_worker_opens_the_model_once_and_is_heard_here(client, tmp_path, caplog):
    network, images = Witness(tmp_path / "seen"), study_in(tmp_path, 8, case01=TALKS) / "images"
    with pytest.warns(UserWarning, match="A warning from a worker"):
        run = monai_uq.predict(network, images, tmp_path / "out", num_samples=2, scheduler=client.get_executor())
    assert len(run.rows) == 8
    assert sorted(processes_in(network.folder, "opened")) == sorted(client.run(os.getpid).values())
    assert "A line of 100% from a worker." in caplog.messages


@pytest.mark.slow
def test_a_worker_that_is_unlike_this_process_is_named(client, tmp_path, monkeypatch):
    study = study_in(tmp_path, 2)

    def message():
        return refusal(monai_uq.predict, study / "saved", study / "images", tmp_path / "out", scheduler=client)

    with monkeypatch.context() as patch:
        patch.setattr(executors, "versions", lambda own=executors.versions(): own | {"monai_uq": "0.0.1"})  # noqa: B008
        assert f"has monai_uq {monai_uq.__version__}, unlike this process, which has 0.0.1" in message()
    if Path("/proc/self/fd").is_dir():
        # Such a path leads to the folder only in the process that has opened it.
        descriptor = os.open(study, os.O_RDONLY)
        private = Path(f"/proc/self/fd/{os.dup2(descriptor, 900)}")
        try:
            for images, out in ((private / "images", tmp_path / "a"), (study / "images", private / "b")):
                assert "does not see this" in refusal(monai_uq.predict, study / "saved", images, out, scheduler=client)
        finally:
            os.close(900)
            os.close(descriptor)
    assert read_record(tmp_path / "out" / "run.json")["status"] == "failed"


@pytest.mark.slow
def test_a_killed_worker_loses_no_case_and_a_case_that_kills_gets_its_row(client, tmp_path):
    network, out = Witness(tmp_path / "seen"), tmp_path / "out"
    images = study_in(tmp_path, case01=KILLS_ONCE) / "images"
    assert len(monai_uq.predict(network, images, out, num_samples=2, scheduler=client).rows) == 6
    assert (network.folder / "killed").exists()
    study_in(tmp_path, case01=ALWAYS_KILLS)
    assert "1 of 6 case(s) failed" in refusal(monai_uq.predict, network, images, out, num_samples=2, scheduler=client)
    assert list(errors_in(out)) == ["case01"]
    assert "was killed" in errors_in(out)["case01"]


@pytest.mark.slow
def test_a_run_says_that_it_waits_for_a_worker(client, tmp_path, caplog):
    study = study_in(tmp_path, 1)
    client.cluster.scale(0)
    wait_until(lambda: not client.nthreads())
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(monai_uq.predict, study / "saved", study / "images", tmp_path / "out", scheduler=client)
        try:
            wait_until(lambda: "The run waits for one." in caplog.text)
        finally:
            client.cluster.scale(1)
        assert len(run.result().rows) == 1


def test_a_scheduler_that_does_not_answer_is_refused_before_anything_is_written(tmp_path):
    study = study_in(tmp_path, 1)

    def message(scheduler):
        return refusal(monai_uq.predict, study / "saved", study / "images", tmp_path / "out", scheduler=scheduler)

    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        silent.bind(("127.0.0.1", 0))
        assert "no Dask scheduler answers there" in message(f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert "no such file" in message(tmp_path / "scheduler.json")
    assert "must be an address" in message("processes")
    assert not (tmp_path / "out").exists()
