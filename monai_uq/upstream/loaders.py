"""The readers inside MONAI's loading transforms."""

from monai.data import ImageReader
from monai.transforms import LoadImage, LoadImaged


def readers_of(loader: LoadImage | LoadImaged) -> list[ImageReader]:
    """Return the readers of a loading transform, which tries the last first."""
    return list((loader._loader if isinstance(loader, LoadImaged) else loader).readers)
