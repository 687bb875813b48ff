"""The commands study and compare."""

from typing import Any


def add_study(commands: Any) -> None: ...


def add_study_options(workflow_command: Any) -> None: ...
