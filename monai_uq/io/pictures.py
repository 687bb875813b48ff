"""2D pictures, such as PNG and JPEG files. Their first axis is the column, as in MONAI and ITK."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import PICTURE_ENDINGS, ImageHeader, PathLike, select_volume
from monai_uq.io.marks import SOFTWARE
from monai_uq.io.writer import new_file

# Set on a map whose reader has put the rows first.
ROWS_FIRST_KEY = "rows_first"
# The structure in a black-and-white mask.
WHITE = 255


def is_picture(path: PathLike) -> bool:
    return str(path).lower().endswith(PICTURE_ENDINGS)


def open_picture(path: Path) -> ImageHeader:
    """Its colours are its channels. A palette's indices stay as they are, since they are label values."""
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1:
            raise InputError(
                f"{path}: is a stack of pictures, which is not read. Convert it to NIfTI, or move it away."
            )
        (width, height), num_channels = picture.size, len(picture.getbands())

    def read(channel: int | None) -> np.ndarray:
        with Image.open(path) as picture:
            rows = np.asarray(picture).reshape(height, width, 1, num_channels)
        return select_volume(rows.swapaxes(0, 1), channel)

    grid = Grid((width, height, 1), np.eye(4), np.eye(4), measured_axes=0, is_oriented=False)
    return ImageHeader(grid, num_channels, read, unmeasured="is a picture, without a voxel size. Give a volume.")


def write_picture(values: np.ndarray, path: Path, like: PathLike) -> None:
    """Write whole numbers (columns, rows) as a PNG file that a viewer turns as it turns the picture ``like``."""
    notes, exif = PngImagePlugin.PngInfo(), Image.Exif()
    notes.add_text("Software", f"{SOFTWARE} label")
    with Image.open(like) as original:
        if ExifTags.Base.Orientation in original.getexif():
            exif[ExifTags.Base.Orientation] = original.getexif()[ExifTags.Base.Orientation]
    rows = np.ascontiguousarray(values.T, dtype=np.uint8 if values.max() < 256 else np.uint16)
    with new_file(path) as partial:
        Image.fromarray(rows).save(partial, pnginfo=notes, exif=exif.tobytes() if exif else b"")
