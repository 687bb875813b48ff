"""A drawn CT of a trunk, with organs, muscles, ribs and vessels, and a tool's imperfect masks of them."""

import nibabel as nib
import numpy as np
from scipy import ndimage

SHAPE, SPACING = (512, 512, 300), (0.8, 0.8, 1.5)
NUM_STRUCTURES, NUM_ORGANS = 104, 4
# The half-axes in mm of the four organs, and of the others in turn: lobes or muscles, bones, vessels and ribs.
_ORGANS = [(85, 65, 70), (28, 26, 52), (28, 26, 52), (42, 30, 46)]
_OTHERS = [(45, 35, 65), (24, 22, 16), (9, 9, 110), (75, 6, 7)]


def draw_label(shape, seed, error_mm=0.0):
    """Lumpy ellipsoids. With ``error_mm`` each is a little moved and dented, and one in ten has a stray piece."""
    rng, errors, label = np.random.default_rng(seed), np.random.default_rng(seed + 1), np.zeros(shape, np.uint8)
    scale = shape[0] / SHAPE[0]
    field, spacing = np.multiply(shape, SPACING), np.array(SPACING)
    for value in range(NUM_STRUCTURES, 0, -1):
        half_axes = scale * np.array(_ORGANS[value - 1] if value <= NUM_ORGANS else _OTHERS[value % len(_OTHERS)])
        half_axes = half_axes * rng.uniform(0.8, 1.2, 3)
        centre = field * (0.5 + rng.uniform(-1, 1, 3) * (0.27, 0.2, 0.42)) + errors.normal(0, error_mm / 2, 3)
        starts = ((centre - 1.5 * half_axes) / spacing).astype(int).clip(0, np.subtract(shape, 2))
        stops = ((centre + 1.5 * half_axes) / spacing).astype(int).clip(starts + 2, shape)
        box = tuple(map(slice, starts, stops))
        offsets = zip(np.ogrid[box], spacing, centre, half_axes, strict=True)
        radius = np.sqrt(sum(((axis * step - at) / half).astype(np.float32) ** 2 for axis, step, at, half in offsets))
        radius += 0.12 * _smooth_noise(rng, radius.shape, 5)
        radius += error_mm / half_axes.mean() * _smooth_noise(errors, radius.shape, 9)
        label[box][radius < 1] = value
        if error_mm and value % 10 == 1:
            label[tuple(slice(start, start + 4) for start in starts)] = value
    return label


def draw_image(label, seed):
    """Hounsfield units with a scanner's noise, in the air too, and a constant beyond the round field of view."""
    rng = np.random.default_rng(seed)
    x, y = (np.linspace(-1, 1, size) for size in label.shape[:2])
    body, in_view = np.hypot(x[:, None] / 0.85, y / 0.65) < 1, np.hypot(x[:, None], y) < 1
    levels, image = np.r_[-80, rng.integers(20, 300, NUM_STRUCTURES)], np.empty(label.shape, np.int16, order="F")
    for index in range(label.shape[2]):
        tissue = np.where(body, levels[label[..., index]], -1000) + rng.normal(0, 15, body.shape)
        image[..., index] = np.where(in_view, tissue, -1024)
    return image


def save(array, path, intercept=0):
    """Save an array as a scanner's converter does, with its first axis running to the left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(array, np.diag([-SPACING[0], *SPACING[1:], 1]))
    image.header.set_xyzt_units("mm")
    image.header.set_slope_inter(1, intercept)
    image.to_filename(path)


def _smooth_noise(rng, shape, num_knots):
    noise = rng.normal(size=(num_knots,) * 3).astype(np.float32)
    for axis, size in enumerate(shape):
        weights = ndimage.zoom(np.eye(num_knots, dtype=np.float32), (size / num_knots, 1), order=3)
        noise = np.moveaxis(np.tensordot(weights, noise, (1, axis)), 0, axis)
    return noise
