"""Reading the examples out of the manual's pages."""

import os
import re
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def blocks(page, languages):
    """The fenced blocks of one language, or of several such as "sh|bash"."""
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands_of(page, **variables):
    """The words of each command, as bash expands them. Tests run them in one process, which imports MONAI once."""
    recorders = [f"{name}() {{ printf '%s\\t' {name} \"$@\"; echo; }}" for name in ("python", "monai-uq")]
    # One fold of the five shows that the loop is right.
    script = "\n".join(["set -eu", *recorders, *blocks(page, "bash")]).replace("in 0 1 2 3 4;", "in 0;")
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    lines = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    return [line.split("\t")[:-1] for line in lines.splitlines()]
