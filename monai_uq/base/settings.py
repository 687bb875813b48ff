"""The settings of a transform or an inferer as plain values, so that two runs can be compared."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath

import numpy as np
import torch
from monai.utils import str2bool

from monai_uq.base.functions import parts_of_step

# They decide where and how fast a result is made, or which other keys a step also sees.
_WITHOUT_EFFECT = {
    *("device", "sw_device", "sw_batch_size", "progress", "cache_roi_weight_map", "cpu_thresh", "buffer_steps"),
    *("buffer_dim", "keys", "allow_missing_keys", "log_stats", "meta_keys", "meta_key_postfix", "transform"),
}
_MAX_DEPTH = 6

# What decides a prediction's numbers, by name: "model", "source", "num_samples", "windows" and so on. JSON values.
CalibrationKey = dict[str, object]
# The part of such a key that says whose predictions they are. The other parts are settings.
MODEL = "model"


def is_on(switch: bool | str) -> bool:
    """A config's runner passes ``--switch false`` on as a text."""
    return str2bool(str(switch))


def settings_of(thing: object, depth: int = 0) -> object:
    """Return JSON values that are equal for two objects that were built alike, in any process.

    Of an object these are its class, the arguments of its constructor that it keeps and that differ from their
    defaults, and the transforms that it wraps. Of a function they are its code and the values that it closes over.
    """
    if isinstance(thing, Enum):
        return thing.value
    if thing is None or isinstance(thing, bool | int | float | str):
        return thing
    if isinstance(thing, np.ndarray | np.generic | torch.Tensor):
        return digest(thing.tolist())
    if isinstance(thing, type | torch.dtype | np.dtype | PurePath | slice):
        return str(thing)
    if depth > _MAX_DEPTH:
        return type(thing).__name__
    if isinstance(thing, Mapping):
        return {str(name): settings_of(value, depth + 1) for name, value in thing.items()}
    if isinstance(thing, list | tuple | range):
        return [settings_of(value, depth + 1) for value in thing]
    if isinstance(thing, partial):
        return settings_of([thing.func, thing.args, thing.keywords], depth + 1)
    if inspect.isroutine(thing):
        return _settings_of_function(thing, depth)
    return {"class": type(thing).__name__} | _settings_of_object(thing, depth)


def digest(content: object) -> str:
    """Return a short checksum of JSON values."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _settings_of_object(thing: object, depth: int) -> dict[str, object]:
    parameters: dict[str, inspect.Parameter] = {}
    for kind in reversed(type(thing).__mro__):
        parameters |= inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    num_keys = len(keys) if isinstance(keys := getattr(thing, "keys", None), tuple) else None
    settings = {}
    for name, value in getattr(thing, "__dict__", {}).items():
        is_wrapped_step = not name.startswith("_") and type(value).__module__.startswith("monai.transforms")
        if name in _WITHOUT_EFFECT or not (name in parameters or is_wrapped_step):
            continue
        # Orientation's default became None in MONAI 1.6, and a calibration must fit under every version.
        if name == "labels" and value is None:
            continue
        # SliceInferer changes its roi_size when it is called.
        setting = settings_of(getattr(thing, f"orig_{name}", value) if name == "roi_size" else value, depth + 1)
        # A dictionary transform repeats an argument for each of its keys.
        if isinstance(setting, list) and setting and len(setting) == num_keys:
            setting = setting[0]
        if is_wrapped_step or setting != settings_of(parameters[name].default, depth + 1):
            settings[name] = setting
    return settings


def _settings_of_function(function: Callable[..., object], depth: int) -> object:
    function, module = getattr(function, "__func__", function), getattr(function, "__module__", None) or ""
    # A config's lambda counts as written in MONAI.
    is_of_library = module.startswith(("monai", "torch", "numpy")) and function.__name__ != "<lambda>"
    if not inspect.isfunction(function) or is_of_library:
        return function.__name__
    return digest(settings_of(parts_of_step(function), depth + 1))
