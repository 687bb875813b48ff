"""What the commands share. Nothing here or in them imports torch until a command runs."""

import argparse
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import TypeAlias, TypedDict

from typing_extensions import Unpack

from monai_uq.base.choices import SOURCES

# argparse has no public names for what holds the commands, and for a parser or a group of its options.
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Options: TypeAlias = "argparse._ActionsContainer"

_ON, _OFF = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


class _Settings(TypedDict, total=False):
    """The arguments of ``add_argument`` that our options use."""

    action: str
    nargs: int | str
    const: bool
    default: object
    type: Callable[[str], object]
    choices: Sequence[str]
    required: bool
    help: str
    metavar: str


class _Switch(TypedDict):
    """The arguments that make an option true if it stands alone, and let it take "true" or "false"."""

    nargs: str
    const: bool
    type: Callable[[str], bool]
    metavar: str


def _on_or_off(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _ON


SWITCH: _Switch = {"nargs": "?", "const": True, "type": _on_or_off, "metavar": "true|false"}


def with_values_of_switches(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Give each switch that stands alone the value true, so that it cannot swallow the model or the scans after it."""
    return [
        f"{word}=true" if word in switches and following.lower() not in _ON + _OFF else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def add_command(commands: Commands, name: str, summary: str, run: Callable[..., object]) -> argparse.ArgumentParser:
    """Add a command. Options that are not given are left out, so that the defaults are those of ``run``."""
    description = summary[0].upper() + summary[1:]
    command = commands.add_parser(name, help=summary, description=description, argument_default=argparse.SUPPRESS)
    command.set_defaults(command=run)
    return command


def add_option(parser: Options, name: str, *aliases: str, **settings: Unpack[_Settings]) -> None:
    """Add an option that is spelt with underscores, as in a bundle's overrides, or with hyphens."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), **settings)


def add_network_options(command: Options) -> None:
    """Add the options that say how a bundle's network is sampled, and how its output is read."""
    text = "where the samples come from; default: an ensemble, else dropout, else augmentation"
    add_option(command, "source", nargs="+", choices=SOURCES, help=text)
    text = "add dropout at this rate to a network that was trained without"
    add_option(command, "add_dropout", type=float, metavar="RATE", help=text)
    text = "the axes that augmentation flips; default: as in training"
    add_option(command, "flip_axes", nargs="*", type=int, metavar="AXIS", help=text)
    text = "what turns the network's output into probabilities; default: as the postprocessing shows"
    add_option(command, "activation", choices=["softmax", "sigmoid"], help=text)
    text = "which of the network's several outputs is the prediction"
    add_option(command, "output_key", type=lambda key: int(key) if key.isdigit() else key, metavar="KEY", help=text)


def add_identity_option(command: Options) -> None:
    text = "names the tool behind saved predictions, so that its calibration holds for its other folders too"
    add_option(command, "identity", metavar="NAME", help=text)


def add_nnunet_options(command: Options) -> None:
    add_option(command, "folds", nargs="+", metavar="FOLD", help="an nnU-Net's folds; default: all that have finished")
    add_option(command, "mirror", **SWITCH, help="false turns off an nnU-Net's mirroring")


def imported_on_use(name: str) -> Callable[..., object]:
    """Return the function with a name such as "monai_uq.demo:run_demo". It is imported only once it is called."""
    return lambda **options: resolve_name(name)(**options)


@contextmanager
def logging_to_the_terminal() -> Iterator[None]:
    """Show our log from INFO on, for the length of the block."""
    logger, handler = logging.getLogger("monai_uq"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
