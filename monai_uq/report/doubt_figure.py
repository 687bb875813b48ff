"""The figure of one result, as a notebook shows it."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse

from monai_uq.base.colours import TRUTH, colour_of
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.prediction import Prediction
from monai_uq.report.encoding import LINEAR_KIND, SCALES, display_pixels
from monai_uq.report.figures import new_figure
from monai_uq.report.slices import DoubtfulSlice, Slices

_MAX_IN_LEGEND = 8


def plot_doubtful_slice(prediction: Prediction, truth: Truth | None, title: str) -> Figure:
    """Return the most doubtful slice with its outlines, and beside it each variance map on the report's scale."""
    slices = Slices(prediction, [truth] if truth else [])
    shown, scale = slices.most_doubtful()[0], slices.scale
    figure = new_figure(max(3.3 * (1 + len(shown.maps)), 7), 4.2)
    first, *others = figure.subplots(1, 1 + len(shown.maps), squeeze=False)[0]
    extent = 0, shown.plane.size_mm[0], shown.plane.size_mm[1], 0
    first.imshow(display_pixels(shown.anatomy), cmap="gray", vmin=0, vmax=255, extent=extent)
    is_flat = min((*prediction.shape, 1)[:3]) == 1
    first.set_title("" if is_flat else f"slice {shown.plane.index} of axis {shown.plane.axis}", fontsize=10)
    keys = _draw_lines(first, shown, prediction)
    for ax, (name, variance) in zip(others, shown.maps.items(), strict=True):
        norm = Normalize(0, 1) if scale == LINEAR_KIND else LogNorm(*10.0 ** np.array(SCALES[scale]))
        picture = ax.imshow(variance.clip(min=norm.vmin or 0), cmap="inferno", norm=norm, extent=extent)
        ax.set_title(name, fontsize=10)
    if others:
        figure.colorbar(picture, ax=others, shrink=0.7, label=scale.replace("_", " "))
    for ax in (first, *others):
        ax.set(xticks=[], yticks=[], xlim=extent[:2], ylim=extent[2:])
    if 0 < len(keys) <= _MAX_IN_LEGEND:
        legend = figure.legend(
            keys.values(), keys, loc="outside lower left", ncols=4, facecolor="0.2", labelcolor="white"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.suptitle(title, fontsize=11, parse_math=False)
    return figure


def _draw_lines(ax: Axes, shown: DoubtfulSlice, prediction: Prediction) -> dict[str, Line2D]:
    """Draw the outlines, the truth and the vertices' regions, and return a line for each name of the legend."""
    keys = {}
    if shown.ellipses:
        keys["95% region of a vertex"] = Line2D([], [], color="#ffee58", linewidth=0.6)
        variances, directions = np.linalg.eigh(shown.ellipses.covariances)
        diameters = 2 * shown.ellipses.radius * np.sqrt(variances.clip(min=0))
        for centre, (short, long), axes in zip(shown.ellipses.centres, diameters, directions, strict=True):
            angle = np.degrees(np.arctan2(axes[1, 1], axes[0, 1]))
            ax.add_patch(Ellipse(centre, long, short, angle=angle, fill=False, color="#ffee58", linewidth=0.6))
    lines = [(prediction.name_of(value), rings, colour_of(value), "-") for value, rings in shown.outlines.items()]
    for name, rings, colour, style in [*lines, *(("truth", rings, TRUTH, "--") for rings in shown.truths)]:
        for ring in rings:
            (keys[name],) = ax.plot(*np.vstack([ring, ring[:1]]).T, style, color=colour, linewidth=1.2)
    return keys
