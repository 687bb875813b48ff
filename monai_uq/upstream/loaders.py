"""The readers inside MONAI's loading transforms."""

from typing import Any

from monai.transforms import LoadImaged


def readers_of(loader: Any) -> list[Any]:
    """Of a ``LoadImage`` or ``LoadImaged``. It tries the last first."""
    return list((loader._loader if isinstance(loader, LoadImaged) else loader).readers)
