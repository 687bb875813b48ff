"""The monai-uq command. Each command imports what it needs when it runs, so that help and usage errors come at once."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from monai_uq._version import __version__
from monai_uq.base.errors import InputError
from monai_uq.cli.audit import add_audit
from monai_uq.cli.cross_validate import add_cross_validate
from monai_uq.cli.export import add_export
from monai_uq.cli.label_app import add_label_app
from monai_uq.cli.options import with_underscores, with_values_of_switches
from monai_uq.cli.review import add_review
from monai_uq.cli.study import add_compare, add_rescan, add_study
from monai_uq.cli.tools import add_analyse, add_copy, add_demo, add_overlay, add_phantoms
from monai_uq.cli.workflow import add_calibrate, add_evaluate, add_predict
from monai_uq.upstream.arguments import switches_of

_COMMANDS = (
    add_predict,
    add_calibrate,
    add_evaluate,
    add_audit,
    add_review,
    add_export,
    add_study,
    add_compare,
    add_rescan,
    add_cross_validate,
    add_overlay,
    add_label_app,
    add_demo,
    add_phantoms,
    add_copy,
    add_analyse,
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser, words = build_parser(), with_underscores(sys.argv[1:] if arguments is None else arguments)
    known, others = parser.parse_known_args(with_values_of_switches(_with_thresholds(words), switches_of(parser)))
    options = vars(known)
    # Only a command that passes the other options on to a config may have any.
    if "overrides" in options:
        options["overrides"] = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    # On Linux, Torch then asks for large pages, which are several times as fast to fill and to free.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        options.pop("command")(**options)
    except (InputError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
    except KeyboardInterrupt:
        print("Interrupted. Nothing that was finished is lost.", file=sys.stderr)
        # The status that shells give a program which Ctrl+C has ended.
        raise SystemExit(130) from None


def _with_thresholds(arguments: Sequence[str]) -> list[str]:
    """Repeat --min_dice before each further NAME=D. An option that took any number of words would swallow the model."""
    spelled: list[str] = []
    for argument in arguments:
        if spelled[-2:-1] == ["--min_dice"] and re.fullmatch(r"[^-/][^/]*=[\d.,]+|0?\.\d+", argument):
            spelled.append("--min_dice")
        spelled.append(argument)
    return spelled


def build_parser() -> argparse.ArgumentParser:
    description = "Uncertainty for medical segmentation. Research software, not a medical device."
    parser = argparse.ArgumentParser(prog="monai-uq", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in _COMMANDS:
        add(commands)
    return parser
