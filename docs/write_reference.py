"""Write commands.md, api.md and wiring.md from the command's options and the public names' docstrings."""

import argparse
import dataclasses
import doctest
import inspect
import re
from pathlib import Path

import numpy as np

import monai_uq
from monai_uq.cli import build_parser

COMMANDS_HEAD = """# Commands

`monai-uq COMMAND --help` prints the same options. Hyphens may stand for underscores.
A switch such as `--lesions` is off unless a default is shown, and also takes `true` or `false`.
An option that ends in … takes several values, so put it after the command's arguments.
"""
API_HEAD = """# Python reference

Import these names from `monai_uq`, or write `"_target_": "monai_uq.Name"` in a config. `help(monai_uq.Name)` describes
every argument. In shapes, B is the batch, C the channels and K the classes.
The examples follow on from each other, and from these lines:

```python
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import UNet
from monai.transforms import LoadImaged

from monai_uq import *

torch.manual_seed(0)
write_organ_phantoms("data", num_cases=4)
network = UNet(3, 1, 3, channels=(4, 8), strides=(2,), dropout=0.1)  # yours, trained
```
"""
WIRING_HEAD = """# The bundles' wiring

Our bundles' configs call these names, and you need them only to write such a config. `help(monai_uq.Name)` gives the
arguments of each. [The Python reference](api.md) has all other names.
"""
# The names that get a section with their arguments and an example.
MAIN = [
    *("MCDropoutInferer", "AugmentationInferer", "EnsembleInferer", "UncertaintyResult", "SaveUncertaintyd"),
    *("SoftmaxVarianceDecomposition", "PPCASurfaceHead"),
    *("open_model", "assess", "Options", "CaseResult", "calibrate", "predict", "evaluate", "Run"),
    *("audit", "correct_outline"),
]
# The methods and properties that their sections list.
MEMBERS = {
    "MCDropoutInferer": ("predict", "__call__"),
    "CaseResult": ("map", "table", "outlines", "plot"),
    "Run": ("table", "rows", "summary", "calibration"),
}
# Arguments and attributes that few users need, and that only help() describes.
RARE = {"scan", "raw_scores", "uncalibrated", "comparison", "measured", "votes", "cases", "channel_names", "orig_key"}
# Keywords that are also options of a command are explained on that command's page alone.
COMMAND_OF = {"open_model": "predict", "Options": "evaluate"} | {
    name: name for name in ("predict", "calibrate", "evaluate", "audit")
}
OTHER_IN_PYTHON = {"postprocessing", "labels", "unions", "scheduler"}
WIRING_PACKAGES = ("engines", "handlers", "label", "models", "workflow", "cases", "training", "base")
WIRING_NAMES = {
    *("build_preprocessing", "CropFieldd", "LoadCased", "OrientStackd"),
    *("LoadPictured", "SliceSpacingd", "StructureMasksd", "TraceContoursd"),
}
ALSO_FOR_USERS = {
    *("BatchEvaluator", "UncertaintyMetric", "Model", "Case", "Scan", "Region", "cross_validate", "export_reviewed"),
    *("InputError", "FailedCasesError", "SamplingError", "bundle_path", "copy_bundle", "list_bundles", "find_images"),
    *("load_ensemble", "load_weights", "read_spec", "save_weights", "select_cases", "split_folds"),
}
# The other names are listed under these titles, by their package.
TITLES = {
    "Workflows": ("auditing", "studies", "workflow", "engines"),
    "Models, cases and results": ("models", "cases", "prediction", "assessment", "calibration", "runs", "base"),
    "Inferers": ("inferers",),
    "Transforms": ("transforms",),
    "Metrics": ("metrics", "handlers"),
    "Networks and losses": ("networks", "losses"),
    "Shapes": ("shapes",),
    "Figures and analyses": ("report",),
    "Weights and splits": ("training",),
}


def package_of(name):
    return getattr(monai_uq, name).__module__.split(".")[1]


def markdown(text):
    """A docstring's or a help's text, on one line."""
    text = " ".join(text.split()).replace("``", "`").replace("|", "&#124;").replace("*spatial", r"\*spatial")
    return re.sub(":(class|func|meth):", "", text)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n" + "".join(f"|{'|'.join(line)}|\n" for line in lines)


def parameters_of(thing):
    """Yield each parameter as Python spells it, with its default and without its type."""
    factories = (
        {field.name: field.default_factory for field in dataclasses.fields(thing)}
        if dataclasses.is_dataclass(thing)
        else {}
    )
    has_star = False
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            yield "*"
        has_star = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        default = parameter.default
        if callable(factory := factories.get(parameter.name)):
            default = factory()
        if default is parameter.empty:
            yield str(parameter.replace(annotation=parameter.empty))
        else:
            yield f"{parameter.name}={spelt(default)}"


def spelt(default):
    if dataclasses.is_dataclass(default):
        return f"{type(default).__name__}()"
    if isinstance(default, np.ndarray):
        return "..."
    return default.__name__ if callable(default) else repr(default).replace("'", '"')


def signature(name):
    thing = getattr(monai_uq, name)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return f"`{name}`"
    return f"`{name}({', '.join(parameters_of(thing))})`"


def summary_of(thing):
    return markdown(thing.__doc__.split("\n\n")[0])


def member_row(name, member):
    thing = getattr(getattr(monai_uq, name), member)
    arguments = f"({', '.join(list(parameters_of(thing))[1:])})" if callable(thing) else ""
    return f"`{member}{arguments}`", summary_of(thing)


def example_of(name):
    docstring = inspect.getdoc(getattr(monai_uq, name))
    return "".join(example.source for example in doctest.DocTestParser().get_examples(docstring))


def arguments_of(name, body):
    """Return the table of the arguments in a docstring's section, without those that a command's page explains."""
    entries = dict(re.findall(r"^    (\w+): (.*(?:\n     .*)*)", body, re.MULTILINE))
    command = COMMAND_OF.get(name)
    options = {action.dest for action in actions_of(command) if action.option_strings} if command else set()
    as_options = [key for key in entries if key in options - OTHER_IN_PYTHON]
    rows = [(f"`{key}`", markdown(meaning)) for key, meaning in entries.items() if key not in {*as_options, *RARE}]
    text = table(["Name", "Meaning"], rows)
    if command:
        unseen = [f"`{key}`" for key in as_options if key not in inspect.signature(getattr(monai_uq, name)).parameters]
        keywords = f"The keywords {', '.join(unseen)}" if unseen else "The other arguments"
        text += f"\n{keywords} are explained under [`monai-uq {command}`](commands.md#{command}).\n"
    return text


def main_name(name):
    """Return a name's section: its signature, its docstring with a table of the arguments, and its example."""
    text = f"\n## {name}\n\n{signature(name)}\n"
    for paragraph in inspect.getdoc(getattr(monai_uq, name)).split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading in ("Args", "Attributes"):
            text += arguments_of(name, body)
        elif heading == "Returns":
            text += f"\nIt returns {markdown(body)[0].lower()}{markdown(body)[1:]}\n"
        elif heading != "Example" and not (name in COMMAND_OF and paragraph.startswith("The other arguments")):
            text += f"\n{markdown(paragraph)}\n"
    if name in MEMBERS:
        text += table(["Member", "Purpose"], [member_row(name, member) for member in MEMBERS[name]])
    assert example_of(name), f"{name} has no example."
    return f"{text}\n```python\n{example_of(name)}```\n"


def other_names(names):
    text = ""
    for title, packages in TITLES.items():
        listed = [name for name in names if package_of(name) in packages]
        rows = [(signature(name), summary_of(getattr(monai_uq, name))) for name in listed]
        text += f"\n## {title}\n" + table(["Name", "Purpose"], rows)
    return text


def commands():
    """Return what holds the commands' parsers. argparse has no public list of those, nor of their options."""
    (subparsers,) = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return subparsers


def actions_of(command):
    """Return a command's arguments and options in the order of its help."""
    groups = commands().choices[command]._action_groups
    return [action for group in groups for action in group._group_actions if action.dest != "help"]


def row_of(action):
    """Return an option as it is written, what it does, and its default."""
    is_switch = action.nargs == 0 or action.const is True
    value = "" if is_switch else action.metavar or "/".join(action.choices)
    usage = " ".join([*action.option_strings[:1], value]).strip() + ("…" if action.nargs in ("+", "*") else "")
    meaning, _, default = (action.help % {"choices": ", ".join(action.choices or ())}).partition("; default: ")
    return f"`{usage}`", markdown(meaning), "" if is_switch and default == "false" else markdown(default)


def name_in(row):
    return row[0].split()[0].rstrip("`") + "`"


def options_table(command, explained):
    """Return the table of a command's options that are not explained yet, under the titles of its help."""
    rows = []
    # argparse's own two groups come first, and hold the arguments and the main options.
    for number, group in enumerate(commands().choices[command]._action_groups):
        of_group = [row_of(action) for action in group._group_actions if action.dest != "help"]
        new = [row for row in of_group if row not in explained]
        if new and number > 1:
            rows.append((f"**{group.title[0].upper()}{group.title[1:]}**", "", ""))
        rows += new
    return table(["Option", "Meaning", "Default"], rows)


def shared_options(rows, shared):
    """Return the sentence that names those of a command's options that an earlier command has explained."""
    of_predict = [row_of(action) for action in actions_of("predict") if action.option_strings]
    if len(shared) <= len(of_predict) / 2:
        return f"\nIt also takes {', '.join(map(name_in, shared))}, as above.\n" if shared else ""
    others = "".join(f"{name_in(row)}, and " for row in shared if row not in of_predict)
    lacking = ", ".join(name_in(row) for row in of_predict if row not in rows)
    return f"\nIt also takes {others}the options of [`predict`](#predict){lacking and f', except {lacking}'}.\n"


def commands_page():
    """Return the page of all commands, in which an option that several share is explained at the first."""
    text, explained = COMMANDS_HEAD, []
    for name, command in commands().choices.items():
        rows = [row_of(action) for action in actions_of(name)]
        usage = command.format_usage().removeprefix("usage: ").removesuffix(" [options]\n")
        shared = [row for row in rows if row in explained and row[0].startswith("`--") and row[0][1:-1] not in usage]
        text += f"\n## {name}\n\n`{usage}`\n\n{markdown(command.description)}\n"
        text += options_table(name, explained) + shared_options(rows, shared)
        explained += rows
    return text


def public_names(*left_out):
    """Return the public names in the order of the alphabet. Study comes before study, whatever the order of the set."""
    return sorted(set(monai_uq.__all__) - {"__version__", *left_out}, key=lambda name: (name.casefold(), name))


def wiring_names():
    names = public_names(*MAIN, *ALSO_FOR_USERS)
    return [name for name in names if name in WIRING_NAMES or package_of(name) in WIRING_PACKAGES]


def render():
    """Return the text of each page, by its path."""
    others = public_names(*MAIN, *wiring_names())
    assert set(map(package_of, others)) <= {package for packages in TITLES.values() for package in packages}
    folder = Path(__file__).parent
    return {
        folder / "commands.md": commands_page(),
        folder / "api.md": API_HEAD + "".join(map(main_name, MAIN)) + other_names(others),
        folder / "wiring.md": WIRING_HEAD + "\n" + ", ".join(f"`{name}`" for name in wiring_names()) + "\n",
    }


if __name__ == "__main__":
    for page, text in render().items():
        page.write_text(text, encoding="utf-8")
