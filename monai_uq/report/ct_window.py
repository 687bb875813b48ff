"""The window of grey values in which a CT shows what is outlined. From air to bone, all soft tissue is one grey."""

from collections.abc import Sequence

import numpy as np

# The lowest and the highest Hounsfield unit of each window.
_LUNG, _SOFT_TISSUE, _BONE = (-1000, 200), (-160, 240), (-300, 1200)
_MIN_AIR = 0.01
# A structure above this would be nearly white among soft tissue.
_DENSE = 200


def is_in_hounsfield_units(volume: np.ndarray) -> bool:
    """Return whether a volume (X, Y, Z) holds air near -1000, and more that is soft tissue near 0 than far below it."""
    sample = volume[::4, ::4, ::4]
    air, between, tissue = np.histogram(sample, [-1100, -800, -200, 200])[0] / sample.size
    return bool(air >= _MIN_AIR and tissue > between)


def in_ct_window(pixels: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return a CT's slice, clipped to the narrowest window that shows the structures with these masks."""
    known = [pixels[mask & np.isfinite(pixels)] for mask in masks]
    levels = [np.median(own) for own in known if len(own)] or [0]
    low, high = _SOFT_TISSUE
    if min(levels) < low:
        low, high = _LUNG
    if max(levels) > _DENSE:
        low, high = min(low, _BONE[0]), _BONE[1]
    return pixels.clip(low, high)
