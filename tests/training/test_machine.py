from types import SimpleNamespace

import numpy as np
import pytest
from helpers import save

import monai_uq


def test_the_cache_takes_half_of_the_free_memory(tmp_path, monkeypatch):
    cases = [{"image": str(save(tmp_path / "ct.nii.gz", np.zeros((100, 100, 100), np.uint8)))}] * 100
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=4e8, total=1e12))
    assert monai_uq.fitting_cache_rate(cases) == pytest.approx(0.25, rel=0.01)
    assert monai_uq.fitting_cache_rate(cases, [2, 2, 2]) == 1
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert monai_uq.fitting_cache_rate(cases) == pytest.approx(0.125, rel=0.01)


def test_only_a_gpu_gets_workers_and_processes_share_the_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "fork")
    assert [monai_uq.default_workers(device) for device in ("cpu", "cuda")] == [0, 8]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert monai_uq.default_workers("cuda") == 3
