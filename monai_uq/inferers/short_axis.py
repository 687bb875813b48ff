"""Contours through a whole stack of slices, with no hint of where the organ is."""

from dataclasses import replace

import numpy as np
import torch
from monai.inferers import Inferer
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on
from monai_uq.inferers.kernels import FastKernels
from monai_uq.inferers.network_state import Networks, as_members, evaluating
from monai_uq.inferers.surface import SurfaceInferer
from monai_uq.inferers.windows import without_metadata
from monai_uq.networks.template_net import TemplateSurfaceNet, find_centre


class ShortAxisInferer(Inferer):
    """Inferer that finds the left ventricle and predicts its contours slice by slice.

    It also says which slices hold the ventricle.

    Args:
        inferer: predicts the contours.
        roi_size: side in pixels of the square that it is given. None gives it the whole slices.
        locate: False takes the square from the middle, and takes every slice to hold the ventricle.
    """

    def __init__(self, inferer: SurfaceInferer, roi_size: int | None = None, locate: bool = True) -> None:
        self.inferer = inferer
        self.roi_size = roi_size
        self.locate = is_on(locate)

    @torch.no_grad()
    def __call__(
        self, inputs: torch.Tensor, network: Networks, *args: object, **kwargs: object
    ) -> dict[str, torch.Tensor]:
        """Return the tensors of :class:`SurfaceInferer` and the logits of "presence", for stacks (B, C, X, Y, Z).

        Each begins with the axes (B, Z). Positions are in pixels from the middle of the whole slice.
        """
        stacks = [self._predict(stack.permute(3, 0, 1, 2), network) for stack in without_metadata(inputs)]
        return {name: torch.stack([stack[name] for stack in stacks]) for name in stacks[0]}

    def _predict(self, slices: torch.Tensor, network: Networks) -> dict[str, torch.Tensor]:
        middle = centre = (np.array(slices.shape[2:]) - 1) / 2
        locators = list(map(_require_locator, as_members(network))) if self.locate else []
        if locators:
            # One centre for the whole stack: the clear middle slices lead the faint apex.
            weights = _segment(slices, locators)[0][:, -1].sigmoid().mean(dim=0, keepdim=True)
            centre = middle + find_centre(weights, 2 * locators[0].head.shape_model.radius())[0].cpu().numpy()
        offset = np.zeros(2)
        if self.roi_size is not None:
            slices, corner = crop_slices(slices, centre, self.roi_size)
            offset = corner + (self.roi_size - 1) / 2 - middle
        result = self.inferer.predict(slices, network)
        result = result.apply(lambda part: replace(part, mean=part.mean + part.mean.new_tensor(offset)))
        presence = _segment(slices, locators)[1] if locators else slices.new_full((len(slices),), torch.inf)
        return {**result.to_tensors(), "presence": presence}


def crop_slices(slices: torch.Tensor, centre: np.ndarray, size: int) -> tuple[torch.Tensor, np.ndarray]:
    """Return the square around ``centre`` of slices (Z, C, X, Y), 0 beyond their edges, and its corner's index."""
    corner = np.round(centre - (size - 1) / 2).astype(int)
    beyond = corner + size - slices.shape[2:]
    return functional.pad(slices, (-corner[1], beyond[1], -corner[0], beyond[0])), corner


def _require_locator(network: object) -> TemplateSurfaceNet:
    if not isinstance(network, TemplateSurfaceNet):
        raise InputError(
            f"A {type(network).__name__} cannot find the ventricle in a stack. Evaluate it with small_field.json "
            "or full_field.json, or give slices that are centred on the ventricle with --locate false."
        )
    return network


def _segment(slices: torch.Tensor, networks: list[TemplateSurfaceNet]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the networks' mean logits of the masks (Z, S, X, Y) and of the presence (Z,)."""
    with evaluating(networks), FastKernels():
        outputs = [network.segment(slices) for network in networks]
    masks, presence = (torch.stack(parts).mean(dim=0) for parts in zip(*outputs, strict=True))
    return masks, presence
