"""Slices through an image, its labels and its uncertainty maps, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Orientation

from monai_uq.files import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For the RAS axis that is cut: the directions at the picture's left and top.
_VIEW_EDGES = {0: ("P", "S"), 1: ("L", "S"), 2: ("L", "A")}


@dataclass(frozen=True)
class PanelRow:
    """One case under one method. Each tensor is (1, X, Y, Z) on one grid; of more channels the first is shown."""

    title: str
    image: MetaTensor
    truth: MetaTensor | None
    prediction: MetaTensor
    aleatoric: MetaTensor
    epistemic: MetaTensor


def plot_uncertainty_panel(rows: Sequence[PanelRow], path: PathLike, axis: int = 2) -> None:
    """Save a picture with a row each: image, truth, prediction, aleatoric, epistemic and total variance.

    A row shows the slice with the most true foreground, or without a truth the most predicted foreground,
    so rows of one case show the same slice. Left is on the left.

    Args:
        axis: 0 for sagittal, 1 for coronal and 2 for axial slices.
    """
    figure = new_figure(15, 2.6 * len(rows) + 0.3)
    for row, axes in zip(rows, figure.subplots(len(rows), 6, squeeze=False), strict=True):
        slices, aspect = _cut(row, axis)
        _draw_row(axes, slices, aspect)
        axes[0].set_ylabel(row.title, parse_math=False)
        for label, position in zip(_VIEW_EDGES[axis], ((0.02, 0.5), (0.5, 0.92)), strict=True):
            axes[0].text(*position, label, color="yellow", transform=axes[0].transAxes)
    save_figure(figure, path)


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches that needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: PathLike) -> None:
    with atomic_path(Path(path)) as partial:
        figure.savefig(partial, dpi=90)


def _cut(row: PanelRow, axis: int) -> tuple[dict[str, np.ndarray], float]:
    to_ras = Orientation("RAS", labels=None)
    volumes: dict[str, Any] = {name: to_ras(item[:1]) for name, item in vars(row).items() if hasattr(item, "affine")}
    across, up = (other for other in range(3) if other != axis)
    foreground = np.asarray(volumes.get("truth", volumes["prediction"])[0]) != 0
    areas = foreground.sum(axis=(across, up))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    spacing = volumes["image"].pixdim
    slices = {name: np.asarray(volume[0]).take(index, axis).T for name, volume in volumes.items()}
    return slices, float(spacing[up] / spacing[across])


def _draw_row(axes: Sequence[Any], slices: Mapping[str, np.ndarray], aspect: float) -> None:
    style = {"origin": "lower", "aspect": aspect, "interpolation": "nearest"}
    darkest, brightest = np.percentile(slices["image"], (0.5, 99.5))
    for ax, name in zip(axes, ("image", "truth", "prediction"), strict=False):
        ax.imshow(slices["image"], cmap="gray", vmin=darkest, vmax=brightest, **style)
        if name != "image" and name in slices:
            colours = np.ma.masked_where(slices[name] == 0, slices[name] % 10)
            ax.imshow(colours, cmap="tab10", vmin=-0.5, vmax=9.5, alpha=0.75, **style)
        ax.set_title(name if name in slices else "no truth")
    variances = {name: slices[name] for name in ("aleatoric", "epistemic")}
    for ax, (name, variance) in zip(axes[3:], {**variances, "total": sum(variances.values())}.items(), strict=True):
        shown = ax.imshow(variance, cmap="magma", vmin=0, vmax=max(float(np.max(variance)), 1e-12), **style)
        ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.05, 1)), format="%.2g")
        ax.set_title(name)
    for ax in axes:
        ax.set(xticks=[], yticks=[])
