"""Seeing whether a network ends in an activation. Its values cannot tell: untrained logits often lie within [0, 1]."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from monai_uq.uncertainty.activation import Activation

_BY_FUNCTION_NAME: dict[str, Activation] = {"softmax": "softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid"}


class LastActivation(TorchFunctionMode):
    """While entered, it remembers the latest softmax or sigmoid. It does not see into TorchScript."""

    _last: tuple[Activation, torch.Tensor] | None = None

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = function(*args, **kwargs or {})
        if activation := _BY_FUNCTION_NAME.get(getattr(function, "__name__", "")):
            self._last = activation, result
        return result

    def that_made(self, output: torch.Tensor) -> Activation | None:
        """Return the activation whose very result ``output`` is."""
        same = self._last and self._last[1].untyped_storage().data_ptr() == output.untyped_storage().data_ptr()
        return self._last[0] if self._last and same else None

    def could_have_made(self, output: torch.Tensor) -> bool:
        """Return whether an activation gave the shape of ``output``, which may since have been clamped or averaged."""
        return self._last is not None and self._last[1].shape[1:] == output.shape[1:]
