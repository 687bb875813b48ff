"""The other ways to the same maps. Each yields its variants, as functions from an image to its variance."""

import copy
import importlib.util
import runpy
from pathlib import Path

import torch
from monai.utils import optional_import

# The samples that the rivals draw, and ours by default.
USUAL, DEFAULT = 20, 10


def loop(workload, num_samples):
    network = copy.deepcopy(workload.network)
    for module in network.modules():
        module.training = isinstance(module, torch.nn.modules.dropout._DropoutNd)
    for size in workload.batch_sizes:

        def run(image, windows=workload.windows(size)):  # noqa: B008
            samples = torch.stack([_activate(windows(image, network), workload, 1) for _ in range(num_samples)])
            return samples.mean(dim=0), samples.var(dim=0)

        yield run


def torch_uncertainty(workload, num_samples):
    """Its sampler's file is run alone: the package imports torchvision and much else that sampling does not use."""
    package = importlib.util.find_spec("torch_uncertainty")
    for on_batch in (True, False) if package else ():
        wrap = runpy.run_path(str(Path(package.origin).parent / "methods" / "mc_dropout.py"))["mc_dropout"]
        sampler = wrap(copy.deepcopy(workload.network), num_samples, on_batch=on_batch).eval()
        yield from _in_windows(workload, lambda it, run=sampler: run(it).unflatten(0, (num_samples, -1)), on_batch)


def baal(workload, num_samples):
    """It does not know Dropout3d, and gives identical samples of a network that has no other."""
    wrappers, found = optional_import("baal.modelwrapper")
    has_dropout = any(isinstance(it, torch.nn.Dropout) and it.p for it in workload.network.modules())
    for on_batch in (True, False) if found and has_dropout else ():
        network = optional_import("baal.bayesian.dropout")[0].patch_module(workload.network, inplace=False)
        wrapper = wrappers.ModelWrapper(network, wrappers.TrainingArgs(use_cuda=False, replicate_in_memory=on_batch))
        yield from _in_windows(
            workload, lambda it, run=wrapper: run.predict_on_batch(it, num_samples).movedim(-1, 0), on_batch
        )


def _in_windows(workload, sample, on_batch):
    """Neither library has sliding windows. Each is given ours: the moments of a window's samples are blended."""

    def moments(windows):
        samples = _activate(sample(windows), workload, 2)
        mean = samples.mean(dim=0)
        return torch.cat([mean, (samples - mean).square_().mean(dim=0)], dim=1)

    for size in (1,) if on_batch else workload.batch_sizes:
        yield lambda image, size=size: workload.windows(size)(image, moments)


def _activate(logits, workload, dim):
    return logits.float().sigmoid() if workload.activation == "sigmoid" else logits.float().softmax(dim)


PEERS = {"loop": loop, "baal": baal, "torch-uncertainty": torch_uncertainty}
