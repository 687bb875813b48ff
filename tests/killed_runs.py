"""Runs that are really killed, at a chosen moment, in processes that need not import MONAI again."""

import multiprocessing
import os
import signal
from pathlib import Path

import torch
from helpers import run_bundle


def kill_while_writing(ending, count, bundle, *names, **overrides):
    """Run a bundle until SIGKILL hits it halfway through the ``count``-th file whose name has this ``ending``."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["monai_uq", "pytest", "torch._dynamo", "torch.utils.tensorboard"])
    arguments = (ending, count, torch.get_num_threads(), bundle, names, overrides)
    process = context.Process(target=_run, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def _run(ending, count, num_threads, bundle, names, overrides):
    torch.set_num_threads(num_threads)
    replace, seen = Path.replace, []

    def replace_or_die(partial, target):
        seen.append(target.name.endswith(ending))
        if sum(seen) == count:
            os.truncate(partial, partial.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(partial, target)

    Path.replace = replace_or_die
    run_bundle(bundle, *names, **overrides)
