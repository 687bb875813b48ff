"""The command review."""

from typing import Any


def add_review(commands: Any) -> None: ...
