"""The three kinds of figure in Tóthová et al. (2018)."""

from typing import TYPE_CHECKING

import numpy as np
from monai.config import PathLike
from monai.data import MetaTensor
from nibabel.affines import voxel_sizes

from monai_uq.io.input_grid import affine_of
from monai_uq.report.figures import new_figure, save_figure
from monai_uq.shapes.gaussian import VertexGaussian
from monai_uq.shapes.placed import PlacedSurface

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SLICES = 4
_NUM_SAMPLES = 12
_VERTEX_LEVELS = (0.3, 0.95, 0.999)
_ROWS = ("30% ellipses, coloured by direction", "least sure vertex: 30, 95, 99.9%", "sampled contours")


def plot_contours(surface: PlacedSurface, image: MetaTensor, path: PathLike, truth: np.ndarray | None = None) -> None:
    """Draw contours with their uncertainty ellipses.

    It saves up to four slices, each with its ellipses, one vertex's regions, and sampled contours.

    The mean is cyan and the truth red. Slices are shown as they are stored, with the first axis to the right.

    Args:
        surface: contours, with at least one slice present.
        image: (C, X, Y, B), as the network saw it.
        truth: (Z, V, 3) in RAS mm, from ``TraceContoursd``.
    """
    present, total = np.flatnonzero(surface.present), surface.result.total
    shown = present[np.linspace(0, len(present) - 1, min(len(present), _MAX_SLICES)).round().astype(int)]
    true = None if truth is None else surface.from_world(truth[surface.slices])
    width, height = np.array(image.shape[1:3]) * voxel_sizes(affine_of(image))[:2] / 2
    # The picture holds the widest region that is drawn.
    widest = surface.calibration.radius(max(_VERTEX_LEVELS), 2) * total.vertex_covariance()[shown].amax().sqrt()
    reach = max(12, float(widest)) + np.ptp(total.mean.numpy()[shown], axis=1).max() / 2
    figure = new_figure(3.4 * len(shown) + 0.3, 10.6)
    for index, axes in zip(shown, figure.subplots(3, len(shown), squeeze=False).T, strict=True):
        gaussian, pixels = total[index : index + 1], image.as_tensor()[0, ..., index].cpu().T
        mean = gaussian.mean[0].numpy()
        x, y = mean.mean(axis=0)
        for ax in axes:
            ax.imshow(pixels, cmap="gray", extent=(-width, width, height, -height), interpolation="bilinear")
            ax.set(xlim=(x - reach, x + reach), ylim=(y + reach, y - reach), xticks=[], yticks=[])
            _draw_rings(ax, surface, mean, "cyan")
        axes[0].set_title(f"slice {surface.slices[index]}")
        _draw_ellipses(axes[0], gaussian[:, ::2], surface.calibration.radius(0.3, 2), None)
        vertex = int(gaussian.vertex_covariance()[0].det().argmax())
        for level in _VERTEX_LEVELS:
            _draw_ellipses(axes[1], gaussian[:, vertex : vertex + 1], surface.calibration.radius(level, 2), "yellow")
        axes[1].plot(*mean[vertex], "o", color="cyan", markersize=3, zorder=4)
        if true is not None:
            axes[1].plot(*true[index][vertex], "o", color="red", markersize=3, zorder=4)
            for ax in axes[1:]:
                _draw_rings(ax, surface, true[index], "red")
        for sample in gaussian.sample(_NUM_SAMPLES, seed=0):
            _draw_rings(axes[2], surface, sample[0].numpy(), "royalblue", is_sample=True)
    for ax, label in zip(figure.axes[:: len(shown)], _ROWS, strict=True):
        ax.set_ylabel(label)
    figure.supxlabel(f"{2 * reach:.0f} mm across" + ("" if surface.calibration.is_fitted else ", uncalibrated"))
    save_figure(figure, path)


def _draw_rings(ax: "Axes", surface: PlacedSurface, vertices: np.ndarray, colour: str, is_sample: bool = False) -> None:
    for part in surface.parts.values():
        ring = np.concatenate([vertices[part], vertices[part][:1]])
        ax.plot(*ring.T, color=colour, linewidth=0.5 if is_sample else 0.8, zorder=2 if is_sample else 3)


def _draw_ellipses(ax: "Axes", gaussian: VertexGaussian, radius: float, colour: str | None) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Ellipse

    half_axes, directions = (tensor[0].numpy() for tensor in gaussian.ellipses(radius))
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0])) % 180
    for centre, (long, short), angle in zip(gaussian.mean[0].tolist(), half_axes, angles, strict=True):
        edge = colour or colormaps["hsv"](angle / 180)
        ax.add_patch(Ellipse(centre, 2 * long, 2 * short, angle=angle, fill=False, color=edge, linewidth=1, zorder=4))
