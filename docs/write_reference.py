"""Write commands.md, api.md and wiring.md from the command's options and the public names' docstrings."""

import argparse
import doctest
import inspect
import re
from pathlib import Path

import monai_uq
from monai_uq.cli import build_parser

COMMANDS_HEAD = """# Commands

Each command also prints its options with `--help`. An option may be written with hyphens in place of underscores.
One that ends in … takes several values, so put it after the command's own arguments.
"""
API_HEAD = """# Python

Import these names from `monai_uq`, or write `"_target_": "monai_uq.Name"` in a config. The main names come first.
For any other, `help(monai_uq.Name)` gives shapes and units. Arguments in brackets are optional.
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

Our bundles' configs call these names, and you need them only to write such a config. `help(monai_uq.Name)` describes
each. [The Python reference](api.md) has all other names.
"""
WORKFLOW = ("predict", "calibrate", "evaluate")
MAIN = [
    *("open_model", "assess", "Options", "CaseResult", "calibrate", "Calibration", "predict", "evaluate", "Run"),
    *("study", "compare", "correct_outline"),
    *("MCDropoutInferer", "EnsembleInferer", "AugmentationInferer", "UncertaintyResult", "SaveUncertaintyd"),
    *("read_run", "InputError", "FailedCasesError"),
]
WIRING_PACKAGES = ("engines", "handlers", "label", "models", "workflow", "cases", "training", "base")
WIRING_NAMES = {
    *("build_preprocessing", "CropFieldd", "LoadCased", "OrientStackd"),
    *("LoadPictured", "SliceSpacingd", "StructureMasksd", "TraceContoursd"),
}
ALSO_FOR_USERS = {
    *(
        "BatchEvaluator",
        "UncertaintyMetric",
        "Model",
        "Case",
        "Scan",
        "Region",
        "SamplingError",
        "bundle_path",
        "copy_bundle",
        "audit",
        "export_reviewed",
        "cross_validate",
    ),
    *("list_bundles", "find_images", "load_ensemble", "load_weights", "read_spec", "save_weights", "select_cases"),
}
TITLES = {
    "models": "Models",
    "prediction": "Predictions",
    "assessment": "Results",
    "calibration": "Estimates and verdicts",
    "workflow": "Tasks",
    "auditing": "Audits",
    "studies": "Studies",
    "engines": "Evaluators and runs",
    "inferers": "Inferers",
    "transforms": "Transforms",
    "metrics": "Metrics",
    "handlers": "Handlers",
    "networks": "Networks",
    "losses": "Losses",
    "shapes": "Shapes",
    "report": "Figures and analyses",
    "cases": "Cases",
    "runs": "Finished runs",
    "io": "Files",
    "training": "Training and weights",
    "label": "MONAI Label's own app",
    "base": "Regions and errors",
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


def signature(name):
    thing = getattr(monai_uq, name)
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    parameters = [] if is_error else inspect.signature(thing).parameters.values()
    return f"`{name}({', '.join(one.name if one.default is one.empty else f'[{one.name}]' for one in parameters)})`"


def main_name(name):
    """Its whole docstring, with a table of the arguments and the example as code."""
    text = f"\n## {name}\n\n{signature(name)}\n"
    for paragraph in inspect.getdoc(getattr(monai_uq, name)).split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(r"^    (\w+): (.*(?:\n     .*)*)", body, re.MULTILINE)
            text += table(["Name", "Meaning"], [(f"`{key}`", markdown(meaning)) for key, meaning in entries])
        elif heading == "Example":
            code = "".join(example.source for example in doctest.DocTestParser().get_examples(body))
            text += f"\n```python\n{code}```\n"
        else:
            text += f"\n{markdown(paragraph)}\n"
    assert "```python" in text, f"{name} has no example."
    return text


def other_names(names):
    text = ""
    for package, title in TITLES.items():
        own = [name for name in names if package_of(name) == package]
        rows = [(signature(name), markdown(getattr(monai_uq, name).__doc__.split("\n\n")[0])) for name in own]
        if rows:
            text += f"\n## {title}\n" + table(["Name", "What it is or does"], rows)
    return text


def options_of(command):
    """A row for each argument and option. argparse has no public list of them."""
    rows = []
    for action in command._actions:
        if action.dest != "help":
            choices = action.choices and ", ".join(action.choices)
            value = "" if action.nargs == 0 else str(action.metavar or choices or action.dest.upper())
            value = value.replace(", ", "/") + (" …" if action.nargs in ("+", "*") else "")
            usage = " ".join([*action.option_strings[:1], value.replace("|", "/")]).strip()
            rows.append((f"`{usage}`", markdown(action.help % (vars(action) | {"choices": choices}))))
    return rows


def commands_page():
    (subparsers,) = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    options = {name: options_of(command) for name, command in subparsers.choices.items()}
    shared = [row for row in options["predict"] if all(row in options[name] for name in WORKFLOW)]
    text = COMMANDS_HEAD + "\n## Options of predict, calibrate and evaluate\n" + table(["Option", "Meaning"], shared)
    for entry in subparsers._choices_actions:
        name = entry.dest
        own = [row for row in options[name] if name not in WORKFLOW or row not in shared]
        text += f"\n## {name}\n\n{entry.help[0].upper()}{entry.help[1:]}.\n" + table(["Option", "Meaning"], own)
    return text


def render():
    """The text of each page, by its path."""
    names = sorted(set(monai_uq.__all__) - {"__version__", *MAIN}, key=str.casefold)
    assert set(map(package_of, names)) <= set(TITLES)
    wiring = [name for name in names if name in WIRING_NAMES or package_of(name) in WIRING_PACKAGES]
    wiring = [name for name in wiring if name not in ALSO_FOR_USERS]
    others = [name for name in names if name not in wiring]
    folder = Path(__file__).parent
    return {
        folder / "commands.md": commands_page(),
        folder / "api.md": API_HEAD + "".join(map(main_name, MAIN)) + other_names(others),
        folder / "wiring.md": WIRING_HEAD + "\n" + "".join(f"- {signature(name)}\n" for name in wiring),
    }


if __name__ == "__main__":
    for page, text in render().items():
        page.write_text(text, encoding="utf-8")
