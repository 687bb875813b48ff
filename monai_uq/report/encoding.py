"""Pictures and outlines in the small forms that a page can hold by the thousand."""

import base64
import io
from functools import cache
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import maximum_filter
from skimage.measure import approximate_polygon, find_contours

_MAX_PIXELS, _NUM_COLOURS = 160, 32
# Powers of ten at the two ends of the colour bar. They are fixed, so that all cases and runs compare.
SCALES = {"variance": (-3, 0), "logit_variance": (-2, 2)}


def data_uri(picture: Any, kind: str, **options: Any) -> str:
    """Of a PIL image or a Matplotlib figure."""
    buffer = io.BytesIO()
    (picture.save if isinstance(picture, Image.Image) else picture.savefig)(buffer, format=kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def encode_anatomy(pixels: np.ndarray) -> str:
    """NaN, for what lies beyond the image, is black."""
    known = pixels[np.isfinite(pixels)]
    low, high = np.percentile(known, [0.5, 99.5]) if len(known) else (0, 1)
    grey = np.nan_to_num((pixels - low) / max(high - low, 1e-12)).clip(0, 1)
    picture = Image.fromarray((255 * grey).round().astype(np.uint8))
    picture.thumbnail((_MAX_PIXELS, _MAX_PIXELS))
    return data_uri(picture, "webp", quality=80)


def encode_variance(variance: np.ndarray, kind: str) -> str:
    low, high = SCALES[kind]
    shrink = -(-max(variance.shape) // _MAX_PIXELS)
    if shrink > 1:
        # Averaging would hide a thin line of doubt.
        variance = maximum_filter(variance, shrink)
    shares = (np.log10(variance.clip(10.0**low, 10.0**high)) - low) / (high - low)
    picture = Image.fromarray((shares * (_NUM_COLOURS - 1)).round().astype(np.uint8))
    picture.putpalette(palette().tobytes())
    picture.thumbnail((_MAX_PIXELS, _MAX_PIXELS), Image.Resampling.NEAREST, reducing_gap=None)
    return data_uri(picture, "png")


@cache
def palette() -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["inferno"](np.linspace(0, 1, _NUM_COLOURS), bytes=True)[:, :3]


def outline_path(mask: np.ndarray, pixel_mm: np.ndarray) -> str:
    """SVG path around a mask (rows, columns)."""
    rings = (approximate_polygon(ring, 0.2) for ring in find_contours(np.pad(mask, 1), 0.5))
    return "".join(ring_path((ring[:, ::-1] - 0.5) * pixel_mm) for ring in rings)


def ring_path(points: np.ndarray) -> str:
    return "M" + " ".join(f"{value:.1f}" for value in points.flat) + "Z"


def ellipses_path(centres: np.ndarray, covariances: np.ndarray, radius: float) -> str:
    """SVG path of the ellipses at a Mahalanobis radius, for centres (N, 2) and covariances (N, 2, 2)."""
    variances, directions = np.linalg.eigh(covariances)
    parts = []
    for centre, (short, long), axes in zip(centres, radius * np.sqrt(variances.clip(min=0)), directions, strict=True):
        (x, y), (dx, dy) = centre - long * axes[:, 1], 2 * long * axes[:, 1]
        arc = f"a{long:.2f} {short:.2f} {np.degrees(np.arctan2(dy, dx)):.0f} 0 0"
        parts.append(f"M{x:.1f} {y:.1f}{arc} {dx:.2f} {dy:.2f}{arc} {-dx:.2f} {-dy:.2f}")
    return "".join(parts)
