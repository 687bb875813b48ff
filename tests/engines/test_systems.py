"""Other systems than a whole Linux machine, and the command line as people type it."""

import multiprocessing

import psutil
import pytest
import torch
from helpers import noise, refusal, save
from torch.nn import functional

import monai_uq
from monai_uq.base import machine
from monai_uq.cli import main
from monai_uq.io.limits import check_memory_for_classes
from monai_uq.models.precision import full_precision
from monai_uq.networks.template_net import _block_means
from monai_uq.workflow import api


@pytest.fixture
def saved(tmp_path):
    save(tmp_path / "scans" / "a.nii", noise(8, 8, 8))
    save(tmp_path / "saved" / "a.nii", (noise(8, 8, 8) > noise(8, 8, 8).mean()).astype("uint8"))
    return str(tmp_path / "saved"), str(tmp_path / "scans")


def test_workers_may_be_asked_for_where_processes_are_spawned(saved, tmp_path):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        run = monai_uq.predict(*saved, tmp_path / "out", num_workers=1)
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert list(run.table("cases")["case"]) == ["a"]


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/slurm/job_1/step_0", {"slurm/job_1/memory.max": 2 * 10**9, "slurm/job_1/step_0/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": 2 * 10**9}),
    ],
)
def test_a_jobs_limit_on_memory_counts(tmp_path, monkeypatch, groups, limits):
    for name, text in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")

    assert machine.total_memory() == 2 * 10**9 > machine.available_memory()
    assert "this job has 2" in refusal(check_memory_for_classes, "a.nii", 10**7, 40, "of a reason")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "none")
    assert machine.total_memory() == psutil.virtual_memory().total


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9")
def test_full_precision_keeps_a_setting_in_the_newer_form():
    cudnn = torch.backends.cudnn
    cudnn.rnn.fp32_precision = "ieee"
    try:
        with full_precision():
            assert cudnn.conv.fp32_precision == "ieee"
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("tf32", "ieee")
    finally:
        cudnn.allow_tf32 = True


@pytest.mark.parametrize("shape", [(17, 30), (9, 16, 21)])
def test_block_means_are_those_of_area_pooling(shape):
    maps = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    pooled = functional.interpolate(maps[None], [(size + 7) // 8 for size in shape], mode="area")[0]
    torch.testing.assert_close(_block_means(maps), pooled)


@pytest.mark.parametrize(("switch", "is_on"), [(["--lesions"], True), (["--lesions", "false"], False)])
def test_a_switch_does_not_swallow_the_model(saved, tmp_path, switch, is_on):
    main(["predict", *switch, *saved, "--output_dir", str(tmp_path / "out")])
    assert (tmp_path / "out" / "lesions.csv").exists() == is_on


def test_ctrl_c_gives_one_line(saved, tmp_path, monkeypatch, capsys):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "run_task", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(["predict", *saved, "--output_dir", str(tmp_path / "out")])
    assert capsys.readouterr().err.endswith("Interrupted. Nothing that was finished is lost.\n")
