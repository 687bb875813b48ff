"""Pictures and outlines in the small forms that a page can hold by the thousand."""

import base64
import io
import math
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter
from skimage.measure import find_contours

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NUM_COLOURS = 32
# Powers of ten at the two ends of the colour bar. They are fixed, so that all cases and runs compare.
SCALES = {"variance": (-3, 0), "logit_variance": (-2, 2)}
# The colour bar of a second opinion's map runs evenly from 0 to 1.
LINEAR_KIND = "disagreement"


def figure(value: float | None) -> str:
    """Return a number with three significant digits or more and no exponent, or "" for one that is not given."""
    if value is None or not math.isfinite(value):
        return ""
    return f"{value:.{max(0, min(5, 2 - math.floor(math.log10(abs(value) or 100))))}f}"


def p_value(value: float) -> str:
    """Return a p-value as a table prints it, or "" for NaN."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def data_uri(picture: "Image.Image | Figure", kind: str, dpi: int | None = None) -> str:
    """Return an address that holds a picture, or a figure at ``dpi``, as a file of this ``kind``, such as "png"."""
    buffer = io.BytesIO()
    if isinstance(picture, Image.Image):
        picture.save(buffer, format=kind, quality=80)
    else:
        picture.savefig(buffer, format=kind, dpi=dpi)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def display_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return grey values (rows, columns), or colours (rows, columns, 3) from 0 to 255, as bytes. NaN is black."""
    if pixels.ndim == 2:
        known = pixels[np.isfinite(pixels)]
        low, high = np.percentile(known, [0.5, 99.5]) if len(known) else (0, 1)
        pixels = 255 * (pixels - low) / max(high - low, 1e-12)
    return np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)


def encode_anatomy(pixels: np.ndarray, max_pixels: int) -> str:
    picture = Image.fromarray(display_pixels(pixels))
    picture.thumbnail((max_pixels, max_pixels))
    return data_uri(picture, "webp")


def variance_shares(variance: np.ndarray, kind: str) -> np.ndarray:
    """Return the place of each value on the colour bar, from 0 to 1."""
    if kind == LINEAR_KIND:
        return variance.clip(0, 1)
    low, high = SCALES[kind]
    return (np.log10(variance.clip(10.0**low, 10.0**high)) - low) / (high - low)


def encode_variance(variance: np.ndarray, kind: str, max_pixels: int) -> str:
    shrink = -(-max(variance.shape) // max_pixels)
    if shrink > 1:
        # Averaging would hide a thin line of doubt.
        variance = maximum_filter(variance, shrink)
    picture = Image.fromarray((variance_shares(variance, kind) * (_NUM_COLOURS - 1)).round().astype(np.uint8))
    picture.putpalette(palette().tobytes())
    picture.thumbnail((max_pixels, max_pixels), Image.Resampling.NEAREST, reducing_gap=None)
    return data_uri(picture, "png")


@cache
def palette() -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["inferno"](np.linspace(0, 1, _NUM_COLOURS), bytes=True)[:, :3]


def outline_rings(mask: np.ndarray) -> list[np.ndarray]:
    """Return the closed lines around a 2D mask, each as indices (N, 2) between its pixels."""
    return [ring - 1 for ring in find_contours(np.pad(mask, 1), 0.5)]


def ring_path(points: np.ndarray) -> str:
    return "M" + " ".join(f"{value:.1f}" for value in points.flat) + "Z"


def ellipses_path(centres: np.ndarray, covariances: np.ndarray, radius: float) -> str:
    """Return an SVG path of the ellipses at a Mahalanobis radius, for centres (N, 2) and covariances (N, 2, 2)."""
    variances, directions = np.linalg.eigh(covariances)
    parts = []
    for centre, (short, long), axes in zip(centres, radius * np.sqrt(variances.clip(min=0)), directions, strict=True):
        (x, y), (dx, dy) = centre - long * axes[:, 1], 2 * long * axes[:, 1]
        arc = f"a{long:.2f} {short:.2f} {np.degrees(np.arctan2(dy, dx)):.0f} 0 0"
        parts.append(f"M{x:.1f} {y:.1f}{arc} {dx:.2f} {dy:.2f}{arc} {-dx:.2f} {-dy:.2f}")
    return "".join(parts)
