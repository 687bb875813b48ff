"""Finding the workflow that is evaluating one of our configs.

MONAI tells a config neither its own path nor which values are overrides, and has no hook for either. The functions here
read both from the calls that led to them, when a config asks. They change nothing.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import FrameType

import monai.bundle
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

# Among the globals of an initialised workflow's parser, for programs that ask that parser directly.
CONFIG_FOLDER = "_config_folder"


@dataclass(frozen=True)
class Launch:
    """A workflow, with the files and overrides given to ``monai.bundle run``. Without that runner there are none.

    Attributes:
        typed: on a command line, each option's text before MONAI has read it as Python. In a program it is None.
    """

    workflow: ConfigWorkflow
    config_files: list[str] = field(default_factory=list)
    overrides: dict[str, object] = field(default_factory=dict)
    typed: dict[str, str] | None = None


def callers() -> Iterator[FrameType]:
    """Yield the frame of each function that led here, the nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_launch() -> Launch | None:
    """Return the launch of the workflow that is evaluating a config in this thread, if there is one."""
    workflow = None
    for frame in callers():
        owner = frame.f_locals.get("self")
        if type(owner) is ConfigWorkflow:
            if workflow not in (None, owner):
                break
            workflow = owner
        elif workflow is not None and frame.f_code is monai.bundle.run.__code__:
            return _launch_by_runner(workflow, frame)
    return None if workflow is None else Launch(workflow)


def find_config_folder() -> Path | None:
    """Return the folder of the config that a workflow, or a tool such as ``ckpt_export``, is evaluating."""
    for frame in callers():
        names = frame.f_locals
        if isinstance(names.get("self"), ConfigWorkflow):
            return names["self"].config_root_path.resolve()
        if isinstance(names.get("self"), ConfigParser) and CONFIG_FOLDER in names["self"].globals:
            return names["self"].globals[CONFIG_FOLDER]
        if frame.f_globals.get("__name__") == "monai.bundle.scripts" and "config_file_" in names:
            return Path(ensure_tuple(names["config_file_"])[0]).resolve().parent
    return None


def _launch_by_runner(workflow: ConfigWorkflow, frame: FrameType) -> Launch:
    given = frame.f_locals
    stored = monai.bundle.update_kwargs(given["args_file"])
    files = ensure_tuple(given["config_file"] or stored.get("config_file"))
    runners_own = inspect.signature(ConfigWorkflow).parameters.keys() | {"workflow_name"}
    overrides = {name: value for name, value in (stored | given["override"]).items() if name not in runners_own}
    is_typed = frame.f_back is not None and frame.f_back.f_globals.get("__package__") == "fire"
    return Launch(workflow, list(map(str, files)), overrides, _typed_options() if is_typed else None)


def _typed_options() -> dict[str, str]:
    """Return the command line's options. The runner makes ``data`` of ``data#2``, which may be another folder."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return {name[2:].replace("-", "_"): text for name, text in pairwise(words) if name.startswith("--")}
