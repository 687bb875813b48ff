"""Slices through an image, its labels and its uncertainty maps, side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Orientation

from monai_uq.io.images import onto_grid
from monai_uq.report.figures import new_figure, save_figure
from monai_uq.runs.maps import CaseMaps, load_volume

# For the RAS axis that is cut: the directions at the picture's left and top.
_VIEW_EDGES = {0: ("P", "S"), 1: ("L", "S"), 2: ("L", "A")}


def plot_uncertainty_panel(rows: Mapping[str, CaseMaps], path: PathLike, axis: int = 2) -> None:
    """Save figure 1 of Kwon et al.: image, truth, prediction, aleatoric, epistemic and total variance.

    A row shows the slice with the most true foreground, or without a truth the most predicted foreground,
    so rows of one labelled case show the same slice. Left is on the left. Each map has its own colour scale.

    Args:
        rows: by their titles.
        axis: 0 for sagittal, 1 for coronal and 2 for axial slices.
    """
    figure = new_figure(15, 2.6 * len(rows) + 0.3)
    for (title, case), axes in zip(rows.items(), figure.subplots(len(rows), 6, squeeze=False), strict=True):
        slices, aspect = _cut(case, axis)
        style = {"origin": "lower", "aspect": aspect, "interpolation": "nearest"}
        _draw_labels(axes[:3], slices, style)
        _draw_variances(axes[3:], slices, style, " (logit²)" if case.variance_of == "logit" else "")
        for ax in axes:
            ax.set(xticks=[], yticks=[])
        axes[0].set_ylabel(title, parse_math=False)
        for label, position in zip(_VIEW_EDGES[axis], ((0.02, 0.5), (0.5, 0.92)), strict=True):
            axes[0].text(*position, label, color="yellow", transform=axes[0].transAxes)
    save_figure(figure, path)


def _cut(case: CaseMaps, axis: int) -> tuple[dict[str, np.ndarray], float]:
    grid = load_volume(case.prediction)
    volumes: dict[str, Any] = dict(zip(("aleatoric", "epistemic"), case.read_variances(), strict=True))
    # Of several sigmoid masks, the last that is set gives the colour.
    volumes["prediction"] = np.max([np.asarray(mask) * (index + 1) for index, mask in enumerate(grid)], axis=0)
    if case.image is not None:
        volumes["image"] = onto_grid(load_volume(case.image), grid, "bilinear")[0].numpy()
    if case.truth is not None:
        volumes["truth"] = case.read_truth(grid)
    stack: Any = Orientation("RAS", labels=None)(MetaTensor(np.stack(list(volumes.values())), affine=grid.affine))
    volumes = dict(zip(volumes, stack.numpy(), strict=True))
    across, up = (other for other in range(3) if other != axis)
    areas = (volumes.get("truth", volumes["prediction"]) != 0).sum(axis=(across, up))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    slices = {name: volume.take(index, axis).T for name, volume in volumes.items()}
    return slices, float(stack.pixdim[up] / stack.pixdim[across])


def _draw_labels(axes: Any, slices: Mapping[str, np.ndarray], style: Mapping[str, Any]) -> None:
    image = slices.get("image", np.zeros_like(slices["prediction"]))
    darkest, brightest = np.percentile(image, (0.5, 99.5))
    for ax, name in zip(axes, ("image", "truth", "prediction"), strict=True):
        ax.imshow(image, cmap="gray", vmin=darkest, vmax=max(brightest, darkest + 1e-6), **style)
        if name != "image" and name in slices:
            labels = slices[name].round()
            ax.imshow(np.ma.masked_where(labels == 0, labels % 10), cmap="tab10", vmin=-0.5, vmax=9.5, **style)
        ax.set_title(name if name in slices else f"no {name}")


def _draw_variances(axes: Any, slices: Mapping[str, np.ndarray], style: Mapping[str, Any], unit: str) -> None:
    variances = {name: slices[name] for name in ("aleatoric", "epistemic")}
    for ax, (name, variance) in zip(axes, {**variances, "total": sum(variances.values())}.items(), strict=True):
        shown = ax.imshow(variance, cmap="magma", vmin=0, vmax=max(float(np.max(variance)), 1e-12), **style)
        ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.05, 1)), format="%.2g")
        ax.set_title(name + unit)
