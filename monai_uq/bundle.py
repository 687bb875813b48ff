"""Finding and copying bundles, and setting up the process that runs one."""

import re
import shutil
import sys
from pathlib import Path
from types import TracebackType

import torch
from monai.config import PathLike
from monai.utils import set_determinism

from monai_uq.base.errors import InputError
from monai_uq.launch import check_overrides, find_launch, keep_paths_as_given

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the bundles inside the package, a checkout beside it.
_BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"


def list_bundles() -> list[str]:
    """Names of the bundles that come with the package."""
    return sorted(path.parents[1].name for path in _BUNDLES.glob("*/configs/metadata.json"))


def bundle_path(name: str) -> Path:
    """Folder of a bundle that comes with the package. Treat it as read-only."""
    if name not in list_bundles():
        raise InputError(f"There is no bundle {name!r}. Choose one of: {', '.join(list_bundles())}.")
    return _BUNDLES / name


def copy_bundle(name: str, parent: PathLike = ".") -> Path:
    """Copy a bundle, with its weights, to ``parent/name``, which must not exist."""
    source, target = bundle_path(name), Path(parent) / name
    if target.exists():
        raise InputError(f"{target}: exists already. Remove it or choose another folder.")
    return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))


def find_bundle_root(name: str) -> str:
    """Folder of the bundle whose config is being run; outside a workflow, that of the installed bundle ``name``.

    A config cannot see its own path, and MONAI's usual ``"."`` is the working directory. Asking the
    workflow that evaluates the config lets a copied bundle use its own weights from anywhere.
    """
    launch = find_launch()
    if launch and (configs := launch.workflow.config_root_path.resolve()).name == "configs":
        return str(configs.parent)
    return str(bundle_path(name))


def default_device() -> torch.device:
    """The GPU when there is one, otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def initialize_run(seed: int | None) -> None:
    """Seed the process, report misspelt overrides, and let an :class:`InputError` end it with its message alone."""
    sys.excepthook = _show_input_error
    set_determinism(seed)
    if launch := find_launch():
        keep_paths_as_given(launch)
        check_overrides(launch, _BUNDLES.glob("*/configs/*.json"))


def find_input_error(error: BaseException | None) -> InputError | None:
    """The :class:`InputError` beneath the errors that MONAI's parser and transforms wrap around it."""
    while error is not None and not isinstance(error, InputError):
        # A DataLoader's worker hands over only the text of its traceback.
        if found := re.search(r"^monai_uq\.base\.errors\.\w+Error: (.*)", str(error), re.MULTILINE):
            return InputError(found[1])
        error = error.__cause__ or error.__context__
    return error


def _show_input_error(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if cause := find_input_error(error):
        print(f"error: {cause}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)
