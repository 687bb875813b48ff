"""Where a case's maps lie in a run, and how each says what it holds."""

from collections.abc import Hashable
from pathlib import Path

from monai_uq.io.formats import PathLike

MAP_VERSION = 1

# In the metadata of a map: what it holds, and the source of its samples.
KIND_KEY, SOURCE_KEY = "map_kind", "map_source"


def map_path(output_dir: PathLike, case: str, name: Hashable) -> Path:
    return Path(str(output_dir)) / case / f"{case}_{name}.nii.gz"


def describe_map(kind: str, source: str) -> str:
    """Return the description in a map's NIfTI header, by which it says what it holds wherever it is copied."""
    return f"monai_uq {MAP_VERSION} {kind} {source}".rstrip()
