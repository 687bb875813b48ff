"""The bundles that come with the package."""

import shutil
from os import PathLike
from pathlib import Path

from monai_uq.base.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the bundles inside the package, a checkout beside it.
_BUNDLES = _PACKAGE / "bundles" if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent / "bundles"


def list_bundles() -> list[str]:
    """Return the names of the bundles that come with the package."""
    return sorted(path.parents[1].name for path in _BUNDLES.glob("*/configs/metadata.json"))


def bundle_path(name: str) -> Path:
    """Return the folder of one of our bundles.

    Treat it as read-only.
    """
    if name not in list_bundles():
        raise InputError(f"There is no bundle {name!r}. Choose one of: {', '.join(list_bundles())}.")
    return _BUNDLES / name


def copy_bundle(name: str, parent: str | PathLike = ".") -> Path:
    """Copy a bundle, with its weights, to ``parent/name``, which must not exist."""
    source, target = bundle_path(name), Path(parent) / name
    if target.exists():
        raise InputError(f"{target}: exists already. Remove it or choose another folder.")
    return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))
