"""What the commands share. Nothing here or in them imports torch until a command runs."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from monai_uq.base.choices import SOURCES

_ON, _OFF = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


def _on_or_off(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _ON


SWITCH: dict[str, Any] = {"nargs": "?", "const": True, "type": _on_or_off, "metavar": "true|false"}


def add_option(parser: Any, name: str, *aliases: str, **settings: Any) -> None:
    """With underscores, as in a bundle's overrides, or with hyphens."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), **settings)


def add_network_options(command: Any) -> None:
    add_option(
        command,
        "source",
        nargs="+",
        choices=SOURCES,
        help="of the samples; default: an ensemble, else dropout, else augmentation",
    )
    add_option(command, "add_dropout", type=float, metavar="RATE", help="to a network that was trained without")
    add_option(
        command,
        "flip_axes",
        nargs="*",
        type=int,
        metavar="AXIS",
        help="that augmentation flips; default: as in training",
    )
    add_option(
        command,
        "activation",
        choices=["softmax", "sigmoid"],
        help="of the network's output; default: as the postprocessing shows",
    )
    key_help = "which of the network's several outputs is the prediction"
    add_option(command, "output_key", type=lambda key: int(key) if key.isdigit() else key, metavar="KEY", help=key_help)


def add_identity_option(command: Any) -> None:
    text = "names the tool behind saved predictions, so that its calibration holds for its other folders too"
    add_option(command, "identity", metavar="NAME", help=text)


def add_nnunet_options(command: Any) -> None:
    add_option(command, "folds", nargs="+", metavar="FOLD", help="of an nnU-Net; default: all that have finished")
    add_option(command, "mirror", **SWITCH, help="false turns off an nnU-Net's mirroring")


@contextmanager
def logging_to_the_terminal() -> Iterator[None]:
    logger, handler = logging.getLogger("monai_uq"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
