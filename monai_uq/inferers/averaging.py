"""Finding out whether an inferer whose workings are unknown averages several runs of its network."""

from collections.abc import Callable
from functools import partial

import torch

from monai_uq.inferers.network_state import Network
from monai_uq.upstream.torch_internals import tree_leaves, tree_map_only


class WatchedNetwork:
    """A stand-in for a network, which remembers the form of its output for each shape of input.

    Attributes:
        num_images: how many images it has been given.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._forms: dict[torch.Size, object] = {}
        self._is_marked: Callable[[torch.Tensor], torch.Tensor] | None = None
        self.num_images = 0

    def __call__(self, image: torch.Tensor, *args: object, **kwargs: object) -> object:
        numbers = torch.arange(self.num_images, self.num_images + len(image))
        self.num_images += len(image)
        if self._is_marked is not None and image.shape in self._forms:
            marked = self._is_marked(numbers)
            return tree_map_only(torch.Tensor, lambda form: _constant_output(form, marked), self._forms[image.shape])
        output = self._network(image, *args, **kwargs)
        self._forms[image.shape] = tree_map_only(
            torch.Tensor, lambda tensor: tensor.new_zeros(()).expand(tensor.shape), output
        )
        return output

    def __getattr__(self, name: str) -> object:
        return getattr(self._network, name)

    def is_averaged_by(self, infer: Callable[[Network], object]) -> bool:
        """Replay ``infer`` with two constant outputs in place of the network's. Only averaging gives a third value."""
        num_bits = (self.num_images - 1).bit_length()

        def replay(is_marked: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            self.num_images, self._is_marked = 0, is_marked
            tensors = [leaf for leaf in tree_leaves(infer(self)) if isinstance(leaf, torch.Tensor)]
            return torch.cat([tensor.as_subclass(torch.Tensor).float().flatten() for tensor in tensors])

        unmarked, marked = replay(lambda numbers: numbers < 0), replay(lambda numbers: numbers >= 0)
        # Any two runs differ in some bit of their numbers.
        for bit in range(num_bits):
            mixed = replay(partial(_has_bit, bit))
            if (torch.minimum((mixed - unmarked).abs(), (mixed - marked).abs()) > 1e-3).any():
                return True
        return False


def _has_bit(bit: int, numbers: torch.Tensor) -> torch.Tensor:
    return (numbers >> bit) % 2 == 1


def _constant_output(form: torch.Tensor, marked: torch.Tensor) -> torch.Tensor:
    """Return an output that is valid as logits and as probabilities: 0.25, but 0.75 in channel 0 of marked images."""
    output = torch.full_like(form, 0.25, memory_format=torch.contiguous_format)
    if output.dim() > 1 and len(output) == len(marked):
        output[marked.to(output.device), 0] = 0.75
    return output
