"""The record of a run: what made its results, so that they can be traced, and reused only by an equal run."""

import json
import os
import platform
import re
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache
from importlib.metadata import version
from pathlib import Path

import monai
import torch
from monai.utils import get_seed

from monai_uq._version import __version__
from monai_uq.base.errors import InputError, find_input_error
from monai_uq.base.files import checksum
from monai_uq.base.functions import source_checksum, source_checksums
from monai_uq.base.processes import num_processes, rank
from monai_uq.io.tables import write_json
from monai_uq.runs.record import FORMAT_VERSION
from monai_uq.training.ensembles import find_checkpoints
from monai_uq.upstream.launch import Launch
from monai_uq.upstream.untyped import Config

Settings = dict[str, object]
_LIBRARIES = ("numpy", "scipy", "nibabel", "scikit-image", "pytorch-ignite")


class RunRecord:
    """A JSON file, which the first process writes with each update. ``docs/outputs.md`` says what it holds.

    Its paths start at its own folder, so that it says nothing of the folders above.

    Args:
        settings: by default those of the launch's config.

    Attributes:
        left_over: the outputs that earlier runs had left in its folder when it began.
    """

    def __init__(
        self, path: Path, launch: Launch | None, device: torch.device, settings: Settings | None = None, **facts: object
    ) -> None:
        stated = resolved_settings(launch) if launch else {}
        self.path, self.settings, self.config = path, settings or stated, merged_config(launch) if launch else {}
        self.left_over: list[str] = []
        self.content: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "status": "unfinished",
            "started": _now(),
            "versions": versions(),
            "device": describe_device(device),
            "processes": num_processes(),
            "seed": stated.get("seed", get_seed()),
            "checkpoints": {str(file.absolute()): checksum(file) for file in _checkpoints(stated)},
            "scripts": _scripts(launch) if launch else {},
            "config_files": [str(Path(file).absolute()) for file in launch.config_files] if launch else [],
            "overrides": launch.overrides if launch else {},
            "settings": self.settings,
            "config": self.config,
        } | facts

    def update(self, **parts: object) -> None:
        self.content |= parts
        if rank() == 0:
            content = json.loads(json.dumps(self.content, default=str, skipkeys=True))
            write_json(_with_relative_paths(content, self.path.parent), self.path)

    def end(self, status: str, **content: object) -> None:
        self.update(status=status, ended=_now(), **content)

    def fail(self, error: BaseException) -> None:
        """Note what has ended the run, unless that is the folder itself."""
        with suppress(InputError):
            self.end("failed", error=str(find_input_error(error) or repr(error)))


def describe_device(device: torch.device) -> str:
    """Return the name of a GPU, or else the kind of the device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def merged_config(launch: Launch) -> Config:
    """Return the base, its overlays and the overrides as one config, not yet evaluated."""
    return {name: value for name, value in launch.workflow.parser.get().items() if name != "_meta_"}


def plain_json(content: object) -> str | None:
    """Return ``content`` as JSON, or None if it holds an object whose state JSON would not show."""

    def as_text(value: torch.device | os.PathLike[str]) -> str:
        return str(value) if isinstance(value, torch.device) else os.fspath(value)

    try:
        return json.dumps(content, default=as_text)
    except (TypeError, ValueError):
        return None


def resolved_settings(launch: Launch) -> Config:
    """Return the top-level ids that the run has read and that came to plain values, but for its cases."""
    values = launch.workflow.parser.ref_resolver.resolved_content
    texts = {name: plain_json(values[name]) for name in merged_config(launch) if name in values}
    return {name: json.loads(text) for name, text in texts.items() if text and name not in ("cases", "split")}


def _with_relative_paths(content: object, folder: Path) -> object:
    """Return nested JSON in which each absolute path, alone or within a message, starts at ``folder``."""
    if isinstance(content, dict):
        return {
            _with_relative_paths(key, folder): _with_relative_paths(value, folder) for key, value in content.items()
        }
    if isinstance(content, list):
        return [_with_relative_paths(part, folder) for part in content]
    if not isinstance(content, str):
        return content
    if content.startswith("$"):  # An expression, in which a slash may divide.
        return content
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (links keep their names, as in the paths that were given)
    if content == str(folder):
        return "."
    for steps_up, ancestor in enumerate([folder, *folder.parents]):
        start = re.escape(str(ancestor).rstrip(os.sep) + os.sep)
        content = re.sub(rf"(?<![^\s(\['\"]){start}(?=\S)", "../" * steps_up or "./", content)
    return content


def _checkpoints(settings: Config) -> list[Path]:
    if settings.get("checkpoints"):
        return find_checkpoints(settings["checkpoints"])
    return [path for path in [Path(str(settings.get("checkpoint")))] if path.is_file()]


def _scripts(launch: Launch) -> dict[str, str]:
    """Return the checksum of each other module that the config has imported, or made an object of."""
    return source_checksums(launch.workflow.parser.ref_resolver.resolved_content.values())


@cache
def versions() -> dict[str, str]:
    """Return the versions of this package, of Python and of the libraries that decide the results."""
    return {
        "monai_uq": __version__,
        # Installs from different commits can share a version number.
        "monai_uq_source": source_checksum("monai_uq"),
        "python": platform.python_version(),
        "monai": monai.__version__,
        "torch": str(torch.__version__),
        **{name: version(name) for name in _LIBRARIES},
    }


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
