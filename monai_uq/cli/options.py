"""What the commands share. Nothing here or in them imports torch until a command runs."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeAlias, TypedDict

from typing_extensions import Unpack

from monai_uq.base.choices import SOURCES
from monai_uq.models.catalogue import list_bundles

# argparse has no public names for what holds the commands, and for a parser or a group of its options.
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Options: TypeAlias = "argparse._ActionsContainer"

MODEL_HELP = (
    "the folder of a MONAI bundle, of an nnU-Net or of saved predictions, or a bundle of ours: "
    f"{', '.join(list_bundles())}"
)
_ON, _OFF = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


class _Settings(TypedDict, total=False):
    """The arguments of ``add_argument`` that our options use."""

    action: str
    nargs: int | str
    const: bool
    type: Callable[[str], object]
    choices: Sequence[str]
    required: bool


def _on_or_off(text: str) -> bool:
    if text.lower() not in _ON + _OFF:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _ON


def with_underscores(words: Sequence[str]) -> list[str]:
    """Spell each option with underscores, as a bundle's overrides are, so that --output-dir is --output_dir."""
    return [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word) for word in words]


def with_values_of_switches(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Give each switch that stands alone the value true, so that it cannot swallow the model or the scans after it."""
    return [
        f"{word}=true" if word in switches and following.lower() not in _ON + _OFF else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def add_command(
    commands: Commands, name: str, arguments: str, summary: str, run: Callable[..., object], note: str = ""
) -> argparse.ArgumentParser:
    """Add a command. Options that are not given are left out, so that the defaults are those of ``run``.

    Args:
        arguments: those that must be given, as the usage line shows them.
        summary: what the command does, for the list of commands.
        note: further sentences for the command's own help.
    """
    command = commands.add_parser(
        name,
        help=summary,
        usage=" ".join(["%(prog)s", *arguments.split(), "[options]"]),
        description=f"{summary[0].upper()}{summary[1:]}. {note}".strip(),
        argument_default=argparse.SUPPRESS,
    )
    command.set_defaults(command=run)
    return command


def add_option(parser: Options, usage: str, meaning: str, default: str = "", **settings: Unpack[_Settings]) -> None:
    """Add an option, whose help says what it does and then its default.

    Args:
        usage: its name, any other names, and the word for its value, as in "--checkpoint --checkpoints PATH".
        default: in words. The value itself is that of the function which the command runs.
    """
    names = [word for word in usage.split() if word.startswith("--")]
    value = " ".join(usage.split()[len(names) :])
    text = f"{meaning}; default: {default}" if default else meaning
    parser.add_argument(*names, metavar=value or None, help=text.replace("%", "%%"), **settings)


def add_switch(parser: Options, name: str, meaning: str, default: str = "false") -> None:
    """Add an option that is true if it stands alone, and also takes "true" or "false"."""
    add_option(parser, f"{name} true|false", meaning, default, nargs="?", const=True, type=_on_or_off)


def add_output_dir(parser: Options) -> None:
    add_option(parser, "--output_dir OUT", "write the results to this folder", type=Path, required=True)


def add_labels(parser: Options) -> None:
    meaning = "name the label values, as in 1=liver 2=tumour"
    add_option(parser, "--labels [VALUE=]NAME", meaning, "as the model or the files name them", nargs="+")


def add_calibration(parser: Options) -> None:
    meaning = "apply this calibration.json from calibrate"
    add_option(parser, "--calibration FILE", meaning, "any that the weights carry", type=Path)


def add_moved_images(parser: Options) -> None:
    meaning = "look for the scans in this folder, if they have moved"
    add_option(parser, "--images DIR", meaning, "where the run found them", type=Path)


def add_report_names(parser: Options) -> None:
    add_switch(parser, "--report_names", "show the names of cases and patients in the HTML report")


def add_seed(parser: Options) -> None:
    add_option(parser, "--seed N", "seed all random draws", "0", type=int)


def add_run_options(command: argparse.ArgumentParser) -> Options:
    """Add the group of options that say which cases are run and where, and return it."""
    run = command.add_argument_group("the run")
    add_switch(run, "--dry_run", "only list the cases and the problems that their headers show")
    add_option(run, "--series TEXT", "take only the DICOM series with TEXT in their description", "all")
    add_switch(run, "--resume", "keep the work that an identical run has finished in OUT", "true")
    add_option(run, "--device DEVICE", "compute on this torch device, such as cpu or cuda:1", "a GPU if there is one")
    meaning = "work on N cases side by side"
    add_option(run, "--jobs N", meaning, "the number that is fastest and fits the memory", type=int)
    meaning = "run the cases on the Dask cluster with this scheduler file or address, such as tcp://10.0.0.5:8786"
    add_option(run, "--scheduler ADDRESS", meaning, "this machine")
    add_option(run, "--num_workers N", "load a single job's next cases in N background processes", "0", type=int)
    add_seed(run)
    return run


def add_num_samples(parser: Options) -> None:
    meaning = "make N passes through each network or nnU-Net fold; folds in one model.pt divide N among them"
    default = "10 for dropout, 8 for augmentation, 1 for an ensemble, all mirrors for an nnU-Net"
    add_option(parser, "--num_samples N", meaning, default, type=int)


def add_tolerance(parser: Options) -> None:
    meaning = "make fewer passes in sliding windows whose uncertainty stays below T, such as 0.08"
    add_option(parser, "--tolerance T", meaning, "off, but 0.08 when stroke_lesion_uq predicts volumes", type=float)


def add_network_options(parser: Options) -> None:
    """Add the options that say how a bundle's network is sampled, and how its output is read."""
    meaning = "sample by Monte Carlo dropout, test-time augmentation or an ensemble"
    default = "ensemble if there are several weights, else dropout if the network has any, else augmentation"
    add_option(parser, "--source", meaning, default, nargs="+", choices=SOURCES)
    meaning = "add dropout to a network that was trained without it"
    add_option(parser, "--add_dropout RATE", meaning, "none", type=float)
    meaning = "flip these spatial axes in test-time augmentation"
    add_option(
        parser, "--flip_axes AXIS", meaning, "those in the bundle's training config, else none", nargs="*", type=int
    )
    meaning = "turn the network's logits into probabilities with this function"
    add_option(parser, "--activation", meaning, "as in the postprocessing", choices=["softmax", "sigmoid"])
    meaning = "use this key or index of a network that has several outputs"
    add_option(
        parser,
        "--output_key KEY",
        meaning,
        "refuse such a network",
        type=lambda key: int(key) if key.isdigit() else key,
    )


def add_identity_option(parser: Options) -> None:
    meaning = "name the tool that saved the predictions, so that one calibration serves all its folders"
    add_option(parser, "--identity NAME", meaning, "none")


def add_nnunet_options(parser: Options) -> None:
    add_option(parser, "--folds FOLD", "use these folds of an nnU-Net", "all that are trained", nargs="+")
    add_switch(parser, "--mirror", "use an nnU-Net's test-time mirroring", "true")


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
