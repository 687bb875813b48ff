"""Write api.md and wiring.md from the public names' signatures and docstrings."""

import inspect
from pathlib import Path

import monai_uq

HEAD = """# API reference

Import these names from `monai_uq`, or write `"_target_": "monai_uq.Name"` in a config. `help(monai_uq.Name)` gives the
arguments, shapes and units. Those that only our bundles' configs call are [on a page of their own](wiring.md).
`python docs/write_api.py` writes both pages.
"""
WIRING_HEAD = """# The bundles' wiring

Our bundles' configs call these names. You need them only to write such a config.
The [API reference](api.md) has the others.
"""
MAIN = [
    *("open_model", "predict", "calibrate", "evaluate", "Run", "study", "compare"),
    *("MCDropoutInferer", "EnsembleInferer"),
    *("AugmentationInferer", "SaveUncertaintyd", "UncertaintyResult", "read_run", "InputError"),
]
WIRING_PACKAGES = ("engines", "handlers", "label", "models", "workflow", "cases", "training", "base")
WIRING_NAMES = {
    *("build_preprocessing", "CropFieldd", "LoadCased", "OrientStackd", "PlaceSurfaced", "SaveSurfaced"),
    *("LoadPictured", "SliceSpacingd", "StructureMasksd", "TraceContoursd"),
}
ALSO_FOR_USERS = {
    *("BatchEvaluator", "CaseReport", "UncertaintyMetric", "Model", "SamplingError", "bundle_path", "copy_bundle"),
    *("list_bundles", "find_images", "load_ensemble", "load_weights", "read_spec", "save_weights", "select_cases"),
}
TITLES = {
    "models": "Models",
    "workflow": "Tasks",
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
    "io": "Finished runs",
    "training": "Training and weights",
    "label": "MONAI Label's own app",
    "base": "Processes and errors",
}


def package_of(name):
    return getattr(monai_uq, name).__module__.split(".")[1]


def row(name):
    thing = getattr(monai_uq, name)
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    parameters = [] if is_error else inspect.signature(thing).parameters.values()
    arguments = ", ".join(one.name if one.default is one.empty else f"[{one.name}]" for one in parameters)
    summary = " ".join(thing.__doc__.split("\n\n")[0].split()).replace("``", "`").replace("|", r"\|")
    summary = summary.replace(":class:", "").replace(":func:", "").replace("*spatial", r"\*spatial")
    return f"| `{name}({arguments})` | {summary} |\n"


def table(title, names):
    head = f"\n## {title}\n\n| Name, with [optional] arguments | What it is or does |\n|---|---|\n"
    return head + "".join(map(row, names)) if names else ""


def tables(names):
    return "".join(table(title, [name for name in names if package_of(name) == key]) for key, title in TITLES.items())


def render():
    """The text of each page, by its path."""
    names = sorted(set(monai_uq.__all__) - {"__version__", *MAIN}, key=str.casefold)
    assert set(map(package_of, names)) <= set(TITLES)
    wiring = [name for name in names if name in WIRING_NAMES or package_of(name) in WIRING_PACKAGES]
    wiring = [name for name in wiring if name not in ALSO_FOR_USERS]
    reference = HEAD + table("The main names", MAIN) + tables([name for name in names if name not in wiring])
    return {
        Path(__file__).with_name("api.md"): reference,
        Path(__file__).with_name("wiring.md"): WIRING_HEAD + tables(wiring),
    }


if __name__ == "__main__":
    for page, text in render().items():
        page.write_text(text, encoding="utf-8")
