"""Switching dropout on for one thread, while any other still sees the network as it was."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import SupportsFloat

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_uq.inferers.dropout import (
    explain_no_dropout,
    find_dropout,
    find_logit_dropout,
    find_places_for_dropout,
    require_switchable,
)
from monai_uq.inferers.masks import StratifiedMasks
from monai_uq.inferers.network_state import Network, evaluating, modules_of
from monai_uq.upstream.torch_internals import is_compiled

_DROPOUT_FUNCTIONS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}
# The functions that drop whole channels, and the number of axes of a batch that each takes.
_CHANNEL_DROPOUT = {functional.dropout1d: 3, functional.dropout2d: 4, functional.dropout3d: 5}
_OTHER_DRAWS = {"bernoulli", "bernoulli_", "normal", "normal_", "uniform_", "rand", "randn", "rand_like", "randn_like"}


class DropoutSwitch(TorchFunctionMode):
    """While entered, functional dropout is on in this thread, and transformers avoid the fused path that skips it.

    Attributes:
        networks: the networks to call, of which any in TorchScript is a copy.
        draws: how often dropout has run. TorchScript's cannot be counted.
        draws_shared: whether a network has drawn for a whole batch at once, as when its weights are dropped.
        scripted: TorchScript's dropout layers, whose flags are set.
        masks: serves torch's four plain kinds of dropout. Without it, and for any other kind, each draw is independent.
    """

    def __init__(self, networks: Sequence[nn.Module], masks: StratifiedMasks | None) -> None:
        super().__init__()
        # TorchScript heeds nothing but its flags, so they are set on a copy.
        self.networks = [copy.deepcopy(one) if isinstance(one, torch.jit.ScriptModule) else one for one in networks]
        self.masks = masks
        self.draws = 0
        self.scripted: list[nn.Module] = []
        self.draws_shared = False
        self._on = True
        self._first_pass: tuple[int, set[torch.Size]] | None = None

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if function in _DROPOUT_FUNCTIONS and kwargs:
            values, rate = args[0], kwargs["p"]
            assert isinstance(values, torch.Tensor)
            assert isinstance(rate, SupportsFloat)
            if 0 < float(rate) < 1:
                return self._drop(function, values, float(rate))
        output = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _OTHER_DRAWS:
            self._note_draw(output)
        return output

    def _drop(self, function: Callable, values: torch.Tensor, rate: float) -> torch.Tensor:
        self.draws += 1
        self._note_draw(values)
        if self._on and self.masks and type(values) is torch.Tensor and self.masks.can_serve(values):
            if function is functional.dropout:
                return self.masks.drop(values, rate)
            if _CHANNEL_DROPOUT.get(function) == values.dim():
                return self.masks.drop_channels(values, rate)
        # In place it could spoil the window for the next sample.
        return function(values, p=rate, training=self._on, inplace=False)

    def _note_draw(self, drawn: torch.Tensor) -> None:
        if self._first_pass is not None:
            num_images, weight_shapes = self._first_pass
            is_per_image = drawn.dim() > 0 and len(drawn) % num_images == 0 and drawn.shape not in weight_shapes
            self.draws_shared |= not is_per_image

    @contextmanager
    def must_draw(self, index: int, num_images: int) -> Iterator[None]:
        """Refuse the network of this index if the block draws no mask. Functional dropout shows in no other way."""
        network = self.networks[index]
        before = self.draws
        self._first_pass = num_images, {weight.shape for weight in (*network.parameters(), *network.buffers())}
        try:
            yield
        finally:
            self._first_pass = None
        if self.draws == before and set(self.scripted).isdisjoint(network.modules()):
            raise explain_no_dropout(network)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold all dropout off for the length of the block."""
        self._turn(False)
        try:
            yield
        finally:
            self._turn(True)

    def _turn(self, on: bool) -> None:
        self._on = on
        for layer in self.scripted:
            layer.training = on

    def switched_on(self, layer: nn.Module, **changes: float) -> Callable:
        """Return the forward pass of a training twin of ``layer``, which shares its weights and its children."""
        twin = copy.copy(layer)
        vars(twin).update(changes)

        def forward(*args: object, **kwargs: object) -> object:
            self.draws += 1
            twin.training = self._on
            return twin.forward(*args, **kwargs)

        return forward


@contextmanager
def dropout_on(
    networks: Sequence[Network], added_rate: float | None = None, masks: StratifiedMasks | None = None
) -> Iterator[DropoutSwitch]:
    """Put ``networks`` in eval mode, with their dropout on in this thread alone, and with more at ``added_rate``."""
    with evaluating(networks), ExitStack() as stack:
        switch = DropoutSwitch(list(map(require_switchable, networks)), masks)
        forwards: dict[nn.Module, Callable] = {}
        for network in switch.networks:
            forwards |= _sampling_forwards(network, switch, added_rate, stack)
        for layer, forward in forwards.items():
            stack.enter_context(_forward_in_this_thread(layer, forward))
        if any(map(is_compiled, modules_of(networks))):
            # A compiled graph holds the dropout as it was when it was compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(switch)
        yield switch


def _sampling_forwards(
    network: nn.Module, switch: DropoutSwitch, added_rate: float | None, stack: ExitStack
) -> dict[nn.Module, Callable]:
    modules, forwards = dict(network.named_modules()), {}
    for layer in map(modules.__getitem__, find_dropout(network)):
        if isinstance(layer, torch.jit.ScriptModule):
            stack.callback(setattr, layer, "training", False)
            layer.training = True
            switch.scripted.append(layer)
        else:
            forwards[layer] = switch.switched_on(layer)
    for layer in map(modules.__getitem__, find_logit_dropout(network)):
        if not isinstance(layer, torch.jit.ScriptModule):
            forwards[layer] = nn.Identity()
    if added_rate is not None:
        for layer in map(modules.__getitem__, find_places_for_dropout(network)):
            is_dropout = isinstance(layer, nn.modules.dropout._DropoutNd)
            forwards[layer] = (
                switch.switched_on(layer, p=added_rate) if is_dropout else _then_dropout(layer, added_rate)
            )
    return forwards


def _then_dropout(layer: nn.Module, rate: float) -> Callable:
    forward = layer.forward
    return lambda *args, **kwargs: functional.dropout(forward(*args, **kwargs), rate)


@contextmanager
def _forward_in_this_thread(layer: nn.Module, forward: Callable) -> Iterator[None]:
    thread, usual, had_its_own = threading.get_ident(), layer.forward, "forward" in vars(layer)

    def by_thread(*args: object, **kwargs: object) -> object:
        return (forward if threading.get_ident() == thread else usual)(*args, **kwargs)

    vars(layer)["forward"] = by_thread
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if had_its_own:
            vars(layer)["forward"] = usual
