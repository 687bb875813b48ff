"""Noting which file each ``ConfigParser`` reads, of which it keeps no trace."""

import os
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from wrapt import register_post_import_hook

FOLDER_OF: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()


def remember_config_folders() -> None:
    """From when MONAI is imported, which takes seconds and is left to those who need it. Nothing else changes."""
    register_post_import_hook(_watch_parser, "monai.bundle.config_parser")


def _watch_parser(module: ModuleType) -> None:
    read_config = module.ConfigParser.read_config

    @wraps(read_config)
    def read_and_note(self: Any, f: Any, **options: Any) -> None:
        read_config(self, f, **options)
        first = f[0] if f and isinstance(f, list | tuple) else f
        if isinstance(first, str | os.PathLike):
            FOLDER_OF[self] = Path(first).resolve().parent

    module.ConfigParser.read_config = read_and_note
