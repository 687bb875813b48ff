"""The joint density of aleatoric and epistemic variance."""

from collections.abc import Mapping, Sequence

import numpy as np
from monai.config import PathLike

from monai_uq.report.figures import new_figure, save_figure
from monai_uq.report.variance_statistics import find_most_uncertain
from monai_uq.runs.maps import CaseMaps

_BINS = 60
_SMALLEST = 1e-12


def plot_joint_density(runs: Mapping[str, Sequence[CaseMaps]], path: PathLike, top_fraction: float = 0.01) -> None:
    """Save figure 2 of Kwon et al.: for each run, the density among the voxels of highest aleatoric variance.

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
        ax.set(yscale="log", ylabel=f"epistemic variance of the {variance_of}")
        ax.set_title(title, parse_math=False)
    save_figure(figure, path)
