"""These tests run on a GPU or, without one, under a script that holds CPU tensors to CUDA's rules."""

import os
import runpy
import warnings

import pytest
import torch


@pytest.fixture
def cuda():
    """A function that gives the number of times that a call has waited for the GPU."""
    if torch.cuda.is_available():
        yield _count_real_waits
        return
    if not os.environ.get("MONAI_UQ_PRETEND_CUDA"):
        pytest.skip("needs a CUDA device, or a script in MONAI_UQ_PRETEND_CUDA that pretends one")
    script = runpy.run_path(os.environ["MONAI_UQ_PRETEND_CUDA"])

    def count_waits(function):
        script["syncs"].clear()
        function()
        return script["syncs"].total()

    with script["pretend_cuda"]():
        yield count_waits


def _count_real_waits(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)
