"""Faults of MR scans, at a severity from 0 (none) to 1 (barely usable). Images are (X, Y, Z) magnitudes."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation


def long_axes(image):
    """All three of a volume, or the two within the slices of a stack."""
    return [axis for axis, size in enumerate(image.shape) if size > 22]


def noise(image, severity, rng):
    """Rician, down to a signal-to-noise ratio of 3."""
    real, imaginary = rng.normal(0, severity * image.mean() / 3, (2, *image.shape))
    return np.hypot(image + real, imaginary)


def bias_field(image, severity, rng):
    """A quadratic field, up to 8 times as strong at one place as at another, as beside a surface coil."""
    axes = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in image.shape), indexing="ij"), axis=-1)
    field = axes @ rng.normal(size=3) + ((axes @ rng.normal(0, 0.5, (3, 3))) * axes).sum(axis=-1)
    return image * 8 ** (severity * (field - field.mean()) / np.ptp(field))


def motion(image, severity, rng):
    """Four moves of up to 5 voxels and 5 degrees an axis. The middle of k-space is read at rest, as the label is."""
    axis, centre = rng.choice(long_axes(image)), (np.array(image.shape) - 1) / 2
    spectrum, size = np.moveaxis(np.fft.fftn(image), axis, 0), image.shape[axis]
    moves = np.isin(range(3), long_axes(image))
    turns = moves if moves.all() else ~moves
    lines = np.arange(2, size - 1)
    for part in np.array_split(lines, 4):
        turn = Rotation.from_rotvec(severity * turns * rng.uniform(-5, 5, 3), degrees=True).as_matrix()
        offset = centre - turn @ centre + severity * moves * rng.uniform(-5, 5, 3)
        moved = ndimage.affine_transform(image, turn, offset, order=1, mode="mirror")
        spectrum[part] = np.moveaxis(np.fft.fftn(moved), axis, 0)[part]
    return np.abs(np.fft.ifftn(np.moveaxis(spectrum, 0, axis)))


def thick_slices(image, severity, rng):
    """Slices of up to 6 voxels along any long axis, interpolated back onto the label's grid."""
    axis, thickness = rng.choice(long_axes(image)), round(1 + 5 * severity)
    averaged = ndimage.uniform_filter1d(image, thickness, axis, mode="nearest")
    kept, centres = np.arange(thickness // 2, image.shape[axis], thickness), (thickness + 1) % 2 / 2
    return np.apply_along_axis(lambda row: np.interp(np.arange(len(row)), kept - centres, row[kept]), axis, averaged)


def ghosting(image, severity, rng):
    """Three copies along an axis, at up to a third of the brightness each, as from a pulsing vessel or breathing."""
    axis = rng.integers(2)
    ghosts = sum(np.roll(image, image.shape[axis] * quarter // 4, axis) for quarter in (1, 2, 3))
    return image + severity * ghosts / 3


def spike(image, severity, rng):
    """One wrong sample in k-space, whose stripes reach the image's own standard deviation."""
    phase = sum(rng.uniform(-0.6, 0.6) * index for index in np.indices(image.shape, sparse=True))
    return np.abs(image + severity * image.std() * np.sqrt(2) * np.cos(phase))


# No calibration makes copies with these. It does add noise, though of another kind.
UNSEEN_FAULTS = {fault.__name__: fault for fault in (bias_field, motion, thick_slices, ghosting, spike)}
FAULTS = {"noise": noise, **UNSEEN_FAULTS}
