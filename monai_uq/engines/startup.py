"""What a bundle's config calls before anything else."""

import sys
from types import TracebackType

import torch
from monai.utils import set_determinism

from monai_uq.base.errors import InputError, find_input_error
from monai_uq.base.settings import is_on
from monai_uq.engines.overrides import check_overrides, keep_paths_as_given
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.our_bundle import refuse_first_version
from monai_uq.upstream.launch import find_config_folder, find_launch


def find_bundle_root(name: str) -> str:
    """Folder of the bundle whose config is being run, so that a copy of the bundle ``name`` uses its own weights.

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
    """Seed the process, report misspelt overrides, and let an :class:`InputError` end it with its message alone.

    Unless it is ``deterministic``, a GPU takes its fastest kernels, whose rounding differs from run to run.
    """
    sys.excepthook = _show_input_error
    set_determinism(seed)
    if not is_on(deterministic):
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    launch = find_launch()
    if launch:
        refuse_first_version(launch.workflow.parser.get(), launch.workflow.config_root_path.resolve().parent)
        keep_paths_as_given(launch)
        check_overrides(launch, [path for name in list_bundles() for path in bundle_path(name).glob("configs/*.json")])


def _show_input_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    cause = find_input_error(error)
    if cause:
        print(f"error: {cause}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)
