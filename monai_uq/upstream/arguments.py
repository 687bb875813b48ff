"""Looking into a parser of the command line, for which argparse has no public way."""

import argparse


def switches_of(parser: argparse.ArgumentParser) -> set[str]:
    """Return the names of the options that are true if they stand alone, in a parser and in all of its commands."""
    names = set[str]()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            names.update(*map(switches_of, action.choices.values()))
        elif action.nargs == "?" and action.const is True:
            names.update(action.option_strings)
    return names
