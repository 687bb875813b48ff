"""2D pictures, such as PNG and JPEG files. Their first axis is the column, as in MONAI and ITK."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import PICTURE_ENDINGS, ImageHeader, PathLike, naming_damage, select_volume
from monai_uq.io.marks import SOFTWARE
from monai_uq.io.writer import NewFile, new_file

# Set on a map whose reader has put the rows first.
ROWS_FIRST_KEY = "rows_first"
# The structure in a black-and-white mask.
WHITE = 255

# The modes whose samples are not plain levels of grey, or of red, green and blue.
_CODED_COLOURS = ("P", "PA", "CMYK", "YCbCr", "keyed")
# By the depth and the colour type in a PNG's header, the modes that Pillow would cut to 8 bits.
_DEEP_PNG_MODES = {b"\x10\x02": "RGB", b"\x10\x04": "LA", b"\x10\x06": "RGBA"}
_TIFF_CODINGS: dict[int, str] = {
    tifffile.PHOTOMETRIC.YCBCR: "YCbCr",
    tifffile.PHOTOMETRIC.PALETTE: "P",
    tifffile.PHOTOMETRIC.SEPARATED: "CMYK",
}
_TIFF_ALPHAS = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
# By a TIFF's orientation, the axes that are reversed once those from 5 on have been transposed.
_TIFF_FLIPS = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


@dataclass(frozen=True)
class _Layout:
    """What the header of a picture says.

    Attributes:
        size: its width and height.
        mode: what its channels mean, by Pillow's names, or "keyed" where one colour stands for transparency. The last
            channel of "LA" and "RGBA" is the opacity. It may be empty for plain levels.
        read: gives its stored samples (rows, columns, channels).
    """

    size: tuple[int, int]
    num_channels: int
    mode: str
    read: Callable[[], np.ndarray]


def is_picture(path: PathLike) -> bool:
    return str(path).lower().endswith(PICTURE_ENDINGS)


def open_picture(path: Path) -> ImageHeader:
    """Return a picture's header. Its channels are its stored samples, or a palette's indices, at their full depth."""
    layout = _layout_of(path)

    def read(channel: int | None) -> np.ndarray:
        return select_volume(layout.read().swapaxes(0, 1)[:, :, None], channel)

    grid = Grid((*layout.size, 1), np.eye(4), np.eye(4), measured_axes=0, is_oriented=False)
    return ImageHeader(grid, layout.num_channels, read, unmeasured="is a picture, without a voxel size. Give a volume.")


def has_palette(path: PathLike) -> bool:
    return _layout_of(Path(path)).mode == "P"


def read_colours(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the colours (X, Y, C) that a viewer shows, at their full depth, and whether each pixel is opaque."""
    with naming_damage(path):
        layout = _layout_of(Path(path))
        if layout.mode in _CODED_COLOURS:
            with Image.open(path) as picture:
                pixels = np.asarray(picture.convert("RGBA")).swapaxes(0, 1)
        else:
            pixels = layout.read().swapaxes(0, 1)
    if layout.mode not in (*_CODED_COLOURS, "LA", "RGBA"):
        return pixels, np.ones(pixels.shape[:2], dtype=bool)
    opaque = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    return pixels[..., :-1], pixels[..., -1] > opaque / 2


def exif_orientation(path: PathLike) -> int:
    """Return the Exif code by which a viewer turns the pixels that we read. A TIFF's are turned already."""
    if _is_tiff(Path(path)):
        return 1
    with Image.open(path) as picture:
        return picture.getexif().get(ExifTags.Base.Orientation, 1)


def write_picture(values: np.ndarray, path: Path, like: PathLike, new_file: NewFile = new_file) -> None:
    """Write whole numbers (columns, rows) as a PNG file that a viewer turns as it turns the picture ``like``."""
    notes, exif = PngImagePlugin.PngInfo(), Image.Exif()
    notes.add_text("Software", f"{SOFTWARE} label")
    if (orientation := exif_orientation(like)) != 1:
        exif[ExifTags.Base.Orientation] = orientation
    rows = np.ascontiguousarray(values.T, dtype=np.uint8 if values.max() < 256 else np.uint16)
    with new_file(path) as file:
        Image.fromarray(rows).save(file, pnginfo=notes, exif=exif.tobytes() if exif else b"")


def _layout_of(path: Path) -> _Layout:
    """Return a picture's layout. Pillow holds colours in 8 bits, so TIFF and deep PNG files have other readers."""
    if _is_tiff(path):
        return _tiff_layout(path)
    with Image.open(path) as picture:
        if getattr(picture, "n_frames", 1) > 1:
            raise _is_a_stack(path)
        deep_mode = _DEEP_PNG_MODES.get(_start_of(path)[24:26]) if picture.format == "PNG" else None
        if deep_mode:
            return _Layout(picture.size, len(deep_mode), deep_mode, partial(_read_deep_png, path, len(deep_mode)))
        mode = "keyed" if picture.mode == "RGB" and "transparency" in picture.info else picture.mode
        return _Layout(picture.size, len(picture.getbands()), mode, partial(_read_with_pillow, path))


def _read_with_pillow(path: Path) -> np.ndarray:
    with Image.open(path) as picture:
        return np.atleast_3d(np.asarray(picture))


def _read_deep_png(path: Path, num_channels: int) -> np.ndarray:
    return imagecodecs.png_decode(path.read_bytes())[..., :num_channels]


def _tiff_layout(path: Path) -> _Layout:
    with tifffile.TiffFile(path) as tiff:
        # A thumbnail, or a level of a pyramid, is no further picture.
        if any(not other.aspage().is_reduced for other in tiff.pages[1:]) or tiff.pages.first.imagedepth > 1:
            raise _is_a_stack(path)
        page = tiff.pages.first
        orientation = int(page.tags.valueof("Orientation", 1))
    mode = _TIFF_CODINGS.get(page.photometric, "") if page.bitspersample <= 8 else ""
    if not mode and page.extrasamples and page.extrasamples[-1] in _TIFF_ALPHAS:
        mode = {2: "LA", 4: "RGBA"}.get(page.samplesperpixel, "")
    size = (page.imagewidth, page.imagelength) if orientation < 5 else (page.imagelength, page.imagewidth)

    def read() -> np.ndarray:
        pixels = tifffile.imread(path, key=0)
        pixels = np.atleast_3d(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels)
        # As Pillow turns a TIFF, and with it MONAI's own reader.
        turned = np.flip(pixels if orientation < 5 else pixels.swapaxes(0, 1), _TIFF_FLIPS.get(orientation, ()))
        return np.ascontiguousarray(turned)

    return _Layout(size, page.samplesperpixel, mode, read)


def _is_tiff(path: Path) -> bool:
    return _start_of(path).startswith((b"II", b"MM"))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _is_a_stack(path: Path) -> InputError:
    return InputError(f"{path}: is a stack of pictures, which is not read. Convert it to NIfTI, or move it away.")
