"""Write api.md from the public names' signatures and docstrings."""

import inspect
from pathlib import Path

import monai_uq

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

These are all the public names: first the dozen that most work needs, and last those that only the bundles' configs call. Import them from `monai_uq`, or write `"_target_": "monai_uq.Name"` in a config.
`help(monai_uq.Name)` gives the arguments, shapes and units. `python docs/write_api.py` writes this page.
"""
TITLES = {
    "inferers": "Inferers",
    "uncertainty": "Results",
    "transforms": "Transforms",
    "metrics": "Metrics",
    "handlers": "Handlers",
    "networks": "Networks",
    "losses": "Losses",
    "shapes": "Shapes",
    "report": "Figures",
    "cases": "Cases",
    "io": "Finished runs",
    "training": "Training and weights",
    "label": "MONAI Label's own app",
    "": "Runs and errors",
}


def render():
    rows = {package: [] for package in TITLES}
    for name in sorted(set(monai_uq.__all__) - {"__version__"}, key=str.casefold):
        thing = getattr(monai_uq, name)
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        parameters = [] if is_error else inspect.signature(thing).parameters.values()
        arguments = ", ".join(it.name if it.default is it.empty else f"[{it.name}]" for it in parameters)
        summary = " ".join(thing.__doc__.split("\n\n")[0].split()).replace("``", "`").replace("|", r"\|")
        summary = summary.replace(":class:", "").replace(":func:", "").replace("*spatial", r"\*spatial")
        rows.get(thing.__module__.split(".")[1], rows[""]).append(f"| `{name}({arguments})` | {summary} |\n")
    table = "\n## {}\n\n| Name, with [optional] arguments | What it is or does |\n|---|---|\n{}"
    return HEAD + "".join(table.format(TITLES[package], "".join(lines)) for package, lines in rows.items())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
