"""Knowing a scan by its voxels, which survives renaming and names nobody."""

import hashlib

import numpy as np
import torch

FINGERPRINT_KEY = "fingerprint"


def fingerprint(image: torch.Tensor) -> str:
    """Return the SHA-256 of the values of an image's first channel that are not 0, in rising order.

    It is the same in any format, with the axes in any order and direction, and with any margin of zeros.
    """
    values = image.as_subclass(torch.Tensor)[0].detach().cpu().float().numpy()
    values = values[values != 0]
    values.sort()
    return hashlib.sha256(np.ascontiguousarray(values, dtype="<f4").data).hexdigest()


def report_id_of(scan: str) -> int:
    """Return the nine digits that stand for a scan with this fingerprint on a page."""
    return int(scan, 16) % (9 * 10**8) + 10**8
