"""Mixed precision for the layers that can bear it, and full precision for those who ask."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from monai.inferers import Inferer
from torch import nn

from monai_uq.base.settings import is_on
from monai_uq.inferers.network_state import Networks, as_members, modules_of
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.surface_heads import SurfaceHead
from monai_uq.upstream.bfloat16 import cpu_bfloat16
from monai_uq.upstream.untyped import HandedOn


def with_amp(inferer: Callable, amp: bool | None) -> Callable:
    """Return the inferer, or a copy of it that keeps a CPU to float32 if ``amp`` is turned off."""
    if amp is None or is_on(amp) or not isinstance(inferer, SamplingInferer):
        return inferer
    in_float32 = copy.copy(inferer)
    in_float32.amp = False
    return in_float32


@contextmanager
def full_precision() -> Iterator[None]:
    """Left alone, a GPU rounds the inputs of float32 convolutions to the 10 bits of TF32."""
    try:
        owner, name, full = torch.backends.cudnn, "allow_tf32", cast(object, False)
        before = getattr(owner, name)
    except RuntimeError:
        # That switch cannot be read once a program has used the one of torch 2.9.
        owner, name, full = torch.backends.cudnn.conv, "fp32_precision", "ieee"  # type: ignore[attr-defined]
        before = getattr(owner, name)
    setattr(owner, name, full)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Bfloat16Inferer(Inferer):
    """Run a network on the CPU in bfloat16, and return its output in float32 for the loss.

    It makes training faster on processors with bfloat16 instructions, and much slower on others.
    """

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: object, **kwargs: object) -> torch.Tensor:
        with cpu_bfloat16():
            return network(inputs.as_subclass(torch.Tensor), *args, **kwargs).float()


class MixedPrecisionInferer(Inferer):
    """Run ``inferer`` under ``torch.autocast`` with these options; of a surface network, only the U-Net.

    Half precision has steps of 0.06 pixels at 100 from the centre, which is too coarse for vertices and their fit.
    """

    def __init__(self, inferer: Callable, **options: HandedOn) -> None:
        self.inferer = inferer
        self.options = options

    def __call__(self, inputs: torch.Tensor, network: Networks, *args: object, **kwargs: object) -> object:
        autocast = torch.autocast(inputs.device.type, **self.options)
        modules: list[nn.Module] = modules_of(as_members(network))
        with ExitStack() as stack:
            if any(isinstance(module, SurfaceHead) for module in modules):
                for unet in (module for module in modules if isinstance(module, DropoutUNet)):
                    unet.forward = autocast(unet.forward)  # type: ignore[method-assign]
                    stack.callback(delattr, unet, "forward")
            else:
                stack.enter_context(autocast)
            return self.inferer(inputs, network, *args, **kwargs)
