"""The command cross-validate."""

import ast
from collections.abc import Sequence
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cli.options import Commands, add_command, add_option, add_output_dir, add_switch, logging_to_the_terminal
from monai_uq.cli.workflow import add_calibration_options, add_level, add_measuring_options
from monai_uq.models.catalogue import list_bundles

_WORDS = {"true": True, "false": False, "null": None, "$None": None}


def add_cross_validate(commands: Commands) -> None:
    summary = "train the folds of one of our bundles, calibrate out of fold, and write both to OUT/model.pt"
    note = "Any other option overrides a value of the bundle's train.json, such as --max_epochs 20."
    command = add_command(commands, "cross-validate", "BUNDLE DATA --output_dir OUT", summary, _run, note)
    # An override such as --fold must not be taken for the beginning of another option.
    command.allow_abbrev = False
    command.set_defaults(overrides=())
    command.add_argument("bundle", metavar="BUNDLE", help=f"{', '.join(list_bundles())}, or the folder of a copy")
    command.add_argument("data", type=Path, metavar="DATA", help="a labelled data set or a CSV list")
    add_output_dir(command)
    add_option(command, "--num_folds N", "train N folds", "5", type=int)
    add_level(command)
    add_calibration_options(command)
    measures = command.add_argument_group("what is measured")
    add_switch(measures, "--diameter", "also calibrate each structure's longest diameter")
    add_measuring_options(measures)


def _run(overrides: Sequence[str], **options: object) -> None:
    values = _parse_overrides(overrides)
    from monai_uq.workflow.cross_validate import cross_validate

    with logging_to_the_terminal():
        cross_validate(**options, **values)  # type: ignore[arg-type]


def _parse_overrides(arguments: Sequence[str]) -> dict[str, object]:
    """Return the value of each ``--name value``. As for MONAI's runner, it is Python where it can be read so."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values: dict[str, object] = {}
    for name, text in zip(words[::2], [*words[1::2], "--"], strict=False):
        if not name.startswith("--") or text.startswith("--"):
            raise InputError(f'{name}: an override is a name and one value, such as --patch_size "[96,96,48]".')
        try:
            value = _WORDS[text] if text in _WORDS else ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = text
        values[name[2:]] = value
    return values
