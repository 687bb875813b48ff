"""NiiVue, from the package in which its makers ship it for Python."""

import re
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from monai_uq.base.errors import InputError

_FIX = 'Run: pip install "ipyniivue>=2.4.4,<2.5"'


@cache
def niivue_module() -> bytes:
    """JavaScript that exports the class ``Niivue``. The package's own exports only a Jupyter widget made of it."""
    try:
        source = Path(str(distribution("ipyniivue").locate_file("ipyniivue/static/widget.js"))).read_bytes()
    except (PackageNotFoundError, OSError) as error:
        raise InputError(f"The viewer needs NiiVue, which is not installed. {_FIX}") from error
    found = re.search(rb"Creating new Niivue instance.{0,200}?=new ([\w$]+)\(", source)
    if found is None:
        raise InputError(f"This version of ipyniivue packs NiiVue in a way that is not known. {_FIX}")
    return source + b"\nexport { " + found[1] + b" as Niivue };\n"
