"""The two figures of Kwon et al. (2018): slices through the uncertainty maps, and the maps' joint density."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np
from monai.config import PathLike
from monai.data import MetaTensor
from nibabel.affines import voxel_sizes

from monai_uq.io.images import onto_grid
from monai_uq.io.pictures import is_picture
from monai_uq.report.figures import new_figure, save_figure
from monai_uq.report.variance_statistics import find_most_uncertain
from monai_uq.runs.maps import CaseMaps, load_volume

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.image import AxesImage

# For the RAS axis that is cut: the directions at the picture's left and top.
_VIEW_EDGES = {0: ("P", "S"), 1: ("L", "S"), 2: ("L", "A")}
# The turn that shows a picture as a viewer does, with its first row at the top.
_AS_VIEWED = np.array([[0, 1], [1, -1], [2, 1]])
_BINS = 60
_SMALLEST = 1e-12


def plot_uncertainty_panel(rows: Mapping[str, CaseMaps], path: PathLike, axis: int = 2) -> None:
    """Draw segmentations beside their variance maps (figure 1 of Kwon et al.).

    It saves the image, ground truth and prediction, and the aleatoric, epistemic and total variance.

    A row shows the slice with the most true foreground, or without a truth the most predicted foreground,
    so rows of one labelled case show the same slice. Left is on the left, and a 2D picture, which has no known sides,
    is shown whole as a viewer shows it. Each map has its own colour scale.

    Args:
        rows: by their titles.
        axis: 0 for sagittal, 1 for coronal and 2 for axial slices.
    """
    figure = new_figure(15, 2.6 * len(rows) + 0.3)
    for (title, case), axes in zip(rows.items(), figure.subplots(len(rows), 6, squeeze=False), strict=True):
        slices, aspect = _cut(case, axis)
        _draw_labels(axes[:3], slices)
        _draw_variances(axes[3:], slices, " (logit²)" if case.variance_of == "logit" else "")
        for ax in axes:
            ax.set(xticks=[], yticks=[], aspect=aspect)
        axes[0].set_ylabel(title, parse_math=False)
        if not _is_of_picture(case):
            for label, position in zip(_VIEW_EDGES[axis], ((0.02, 0.5), (0.5, 0.92)), strict=True):
                axes[0].text(*position, label, color="yellow", transform=axes[0].transAxes)
    save_figure(figure, path)


def plot_joint_density(runs: Mapping[str, Sequence[CaseMaps]], path: PathLike, top_fraction: float = 0.01) -> None:
    """Draw aleatoric against epistemic variance (figure 2 of Kwon et al.).

    For each run, it saves the density among the voxels of highest aleatoric variance.

    The axes are logarithmic, and shared between runs whose variances have one unit.
    """
    from matplotlib.colors import LogNorm

    points = {title: find_most_uncertain(cases, top_fraction).clip(min=_SMALLEST) for title, cases in runs.items()}
    figure = new_figure(4.8 * len(runs), 4)
    for (title, cases), ax in zip(runs.items(), figure.subplots(1, len(runs), squeeze=False)[0], strict=True):
        variance_of = cases[0].variance_of
        alike = np.concatenate([points[other] for other in runs if runs[other][0].variance_of == variance_of])
        edges = [np.geomspace(values.min() / 1.2, values.max() * 1.2, _BINS + 1) for values in alike.T]
        counts = np.histogram2d(points[title][:, 0], points[title][:, 1], edges)[0]
        shown = ax.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0) / counts.sum(), norm=LogNorm())
        figure.colorbar(shown, label=f"share of the top {100 * top_fraction:g}% of voxels")
        ax.set(xscale="log", xlabel=f"aleatoric variance of the {variance_of}")
        if edges[0][-1] < 10 * edges[0][0]:
            # Within a decade the minor ticks are labelled, and as powers of ten they would overlap.
            ax.xaxis.set_minor_formatter("{x:.2g}")
        ax.set(yscale="log", ylabel=f"epistemic variance of the {variance_of}")
        ax.set_title(title, parse_math=False)
    save_figure(figure, path)


def _is_of_picture(case: CaseMaps) -> bool:
    files = [volume for volume in (case.image, case.prediction) if not isinstance(volume, MetaTensor | None)]
    return any(map(is_picture, files))


def _cut(case: CaseMaps, axis: int) -> tuple[dict[str, np.ndarray], float]:
    """Return the case's slices by name, turned to RAS, and the height of a pixel over its width."""
    grid = load_volume(case.prediction)
    volumes = dict(zip(("aleatoric", "epistemic"), case.read_variances(), strict=True))
    # Of several sigmoid masks, the last that is set gives the colour.
    volumes["prediction"] = np.max([np.asarray(mask) * (index + 1) for index, mask in enumerate(grid)], axis=0)
    if case.image is not None:
        volumes["image"] = onto_grid(load_volume(case.image), grid, "bilinear")[0].numpy()
    if case.truth is not None:
        volumes["truth"] = case.read_truth(grid)
    turn, axis = (_AS_VIEWED, 2) if _is_of_picture(case) else (nib.io_orientation(grid.affine.numpy()), axis)
    volumes = {name: nib.apply_orientation(volume, turn) for name, volume in volumes.items()}
    spacing = voxel_sizes(grid.affine.numpy())[turn[:, 0].argsort()]
    across, up = (other for other in range(3) if other != axis)
    areas = (volumes.get("truth", volumes["prediction"]) != 0).sum(axis=(across, up))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    slices = {name: volume.take(index, axis).T for name, volume in volumes.items()}
    return slices, float(spacing[up] / spacing[across])


def _draw_labels(axes: "Sequence[Axes]", slices: Mapping[str, np.ndarray]) -> None:
    image = slices.get("image", np.zeros_like(slices["prediction"]))
    darkest, brightest = np.percentile(image, (0.5, 99.5))
    for ax, name in zip(axes, ("image", "truth", "prediction"), strict=True):
        _show(ax, image, "gray", darkest, max(brightest, darkest + 1e-6))
        if name != "image" and name in slices:
            labels = slices[name].round()
            _show(ax, np.ma.masked_where(labels == 0, labels % 10), "tab10", -0.5, 9.5)
        ax.set_title(name if name in slices else f"no {name}")


def _draw_variances(axes: "Sequence[Axes]", slices: Mapping[str, np.ndarray], unit: str) -> None:
    variances = {name: slices[name] for name in ("aleatoric", "epistemic")}
    for ax, (name, variance) in zip(axes, {**variances, "total": np.add(*variances.values())}.items(), strict=True):
        shown = _show(ax, variance, "magma", 0, max(float(np.max(variance)), 1e-12))
        ax.figure.colorbar(shown, cax=ax.inset_axes((1.03, 0, 0.05, 1)), format="%.2g")
        ax.set_title(name + unit)


def _show(ax: "Axes", pixels: np.ndarray, colours: str, low: float, high: float) -> "AxesImage":
    return ax.imshow(pixels, cmap=colours, vmin=low, vmax=high, origin="lower", interpolation="nearest")
