"""What a bundle's config calls before anything else."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from monai.utils import set_determinism

from monai_uq.base.errors import InputError, find_input_error
from monai_uq.base.settings import is_on
from monai_uq.engines.overrides import check_overrides, keep_paths_as_given
from monai_uq.models.bundled import refuse_first_version
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.upstream.launch import CONFIG_FOLDER, find_config_folder, find_launch


def find_bundle_root(name: str) -> str:
    """Return the folder of the bundle whose config is being run, so that a copy of ``name`` uses its own weights.

    A config cannot see its own path, and MONAI's usual ``"."`` is the working directory.
    """
    folder = find_config_folder()
    if folder is not None:
        if folder.name == "configs":
            return str(folder.parent)
        for root in (folder, *folder.parents[:2]):
            if (root / "models" / "model.pt").is_file():
                return str(root)
    raise InputError(
        f"{folder or 'A ConfigParser'}: does not show which bundle's weights to use. Set bundle_root to the bundle's "
        f"folder; the installed one is {bundle_path(name)}."
    )


def initialize_run(seed: int | None, deterministic: bool = True) -> None:
    """Seed the process, and report misspelt overrides. On a command line, an ``InputError`` will end the run in a line.

    Unless it is ``deterministic``, a GPU takes its fastest kernels, whose rounding differs from run to run.
    """
    set_determinism(seed)
    if not is_on(deterministic):
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    launch = find_launch()
    if launch is None:
        return
    workflow, is_command = launch.workflow, launch.typed is not None
    workflow.parser.globals[CONFIG_FOLDER] = folder = workflow.config_root_path.resolve()
    if is_command:
        # Only this one workflow is changed, and the process ends with it.
        workflow.run = _exiting_on_input_error()(workflow.run)  # type: ignore[method-assign]
    with _exiting_on_input_error() if is_command else nullcontext():
        refuse_first_version(workflow.parser.get(), folder.parent)
        keep_paths_as_given(launch)
        check_overrides(launch, [path for name in list_bundles() for path in bundle_path(name).glob("configs/*.json")])


@contextmanager
def _exiting_on_input_error() -> Iterator[None]:
    """Show the message alone, which MONAI would bury in the middle of a chain of tracebacks."""
    try:
        yield
    except Exception as error:
        cause = find_input_error(error)
        if cause is None:
            raise
        raise SystemExit(f"error: {cause}") from error
