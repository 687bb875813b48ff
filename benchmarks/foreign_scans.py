"""Scans that a model of the hippocampus or the heart should not take for its own."""

import nibabel as nib
import numpy as np
from degrade import long_axes
from scipy import ndimage

# The middle of each hippocampus, in the mm of the MNI space to which ms_lesions is registered.
_HIPPOCAMPI = ((-27, -23, -14), (27, -23, -14))


def foreign_scans(image, label, affine, others, rng):
    """The kind, image and affine of each. ``others`` is the folder of the real data sets."""
    is_stack = len(long_axes(image)) < 3
    upwards = 1 if is_stack else 2
    yield "upside down", np.flip(image, upwards), affine
    yield "inverted contrast", (np.percentile(image, 99.9) - image).clip(min=1), affine
    yield "a mask as the scan", (label > 0).astype(float), affine
    lost = affine.copy()
    lost[:3, 2] /= np.linalg.norm(affine[:3, 2])
    yield "lost slice thickness", image[..., :: 1 if is_stack else 3], lost
    spacing = nib.affines.voxel_sizes(affine)
    brain = rng.choice(sorted((others / "ms_lesions").glob("patient*")))
    if is_stack:
        yield "another organ", _sampled(_sequence(brain, "T2"), image.shape, spacing), affine
        return
    heart = nib.load(rng.choice(sorted((others / "ACDC").glob("*/*/*frame01.nii.gz"))))
    yield "another organ", _sampled(heart, image.shape, spacing), affine
    for name in ("T2", "FLAIR"):
        scan = nib.as_closest_canonical(_sequence(brain, name))
        centre = nib.affines.apply_affine(np.linalg.inv(scan.affine), _HIPPOCAMPI[rng.integers(2)])
        yield "a real T2 or FLAIR", _sampled(scan, image.shape, spacing, centre), affine


def _sequence(patient, name):
    return nib.load(patient / f"{name}.nii.gz")


def _sampled(scan, shape, spacing, centre=None):
    steps = spacing / scan.header.get_zooms()[:3]
    centre = np.array(scan.shape) / 2 if centre is None else centre
    return ndimage.affine_transform(scan.get_fdata(), steps, centre - steps * shape / 2, shape, order=1)
