"""Who is evaluating a config. A config cannot see that itself, so it is read from the stack."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import monai.bundle
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from monai_uq.upstream.config_folders import FOLDER_OF


@dataclass(frozen=True)
class Launch:
    """A workflow, with the files and overrides given to ``monai.bundle run``. Without that runner there are none.

    Attributes:
        is_typed: whether the runner was called from the command line.
    """

    workflow: ConfigWorkflow
    config_files: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    is_typed: bool = False


def callers() -> Iterator[FrameType]:
    """The frame of each function that led here, the nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_launch() -> Launch | None:
    """The launch of the workflow that is evaluating a config in this thread."""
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
    """That of the config which a workflow, a parser or a tool such as ``ckpt_export`` is evaluating."""
    launch = find_launch()
    if launch:
        return launch.workflow.config_root_path.resolve()
    for frame in callers():
        parser = frame.f_locals.get("self")
        if isinstance(parser, ConfigParser) and parser in FOLDER_OF:
            return FOLDER_OF[parser]
        # These tools may have read the config before this module was imported.
        if frame.f_globals.get("__name__") == "monai.bundle.scripts" and "config_file_" in frame.f_locals:
            return Path(ensure_tuple(frame.f_locals["config_file_"])[0]).resolve().parent
    return None


def _launch_by_runner(workflow: ConfigWorkflow, frame: FrameType) -> Launch:
    given = frame.f_locals
    stored = monai.bundle.update_kwargs(given["args_file"])
    files = ensure_tuple(given["config_file"] or stored.get("config_file"))
    runners_own = inspect.signature(ConfigWorkflow).parameters.keys() | {"workflow_name"}
    overrides = {name: value for name, value in (stored | given["override"]).items() if name not in runners_own}
    is_typed = frame.f_back is not None and frame.f_back.f_globals.get("__package__") == "fire"
    return Launch(workflow, list(map(str, files)), overrides, is_typed)
