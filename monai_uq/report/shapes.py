"""Pictures of a shape model's modes, and of a predicted mesh."""

from typing import TYPE_CHECKING

import numpy as np
from monai.config import PathLike

from monai_uq.report.figures import new_figure, save_figure
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.shapes.shape_model import ShapeModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import PolyCollection

# The RAS directions to a picture's right, to its top, and towards the viewer.
_VIEWS = {
    "from above (A up, R right)": np.eye(3),
    "from below (A up, L right)": np.diag([-1, 1, -1]),
    "from the right (S up, A right)": np.eye(3)[[1, 2, 0]],
}


def plot_shape_modes(model: ShapeModel, path: PathLike, num_modes: int = 8) -> None:
    """Draw the first modes of a shape model.

    Each lies at two standard deviations to either side of the mean shape.
    """
    from matplotlib.collections import LineCollection

    mean, basis, cells = (tensor.cpu().numpy() for tensor in (model.mean, model.basis(), model.cells))
    shares = (model.variances / (model.variances.sum() + model.residual_variance * model.mean.numel())).tolist()
    count, is_mesh = min(num_modes, len(shares)), cells.shape[1] == 3 and len(cells) > 0
    figure = new_figure(1.8 * count, 5.2 if is_mesh else 2.4)
    axes = figure.subplots(2 if is_mesh else 1, count, squeeze=False, sharex=True, sharey=True)
    for mode, column in enumerate(axes.T):
        column[0].set_title(f"mode {mode + 1}: {shares[mode]:.1%}")
        for ax, step, colour in ((column[0], -2, "tab:blue"), (column[-1], 2, "tab:red")):
            vertices = mean + step * basis[..., mode]
            if is_mesh:
                _draw_mesh(ax, vertices, cells, colour)
            else:
                ax.add_collection(LineCollection(list(vertices[cells]), colors=colour))
                ax.plot(*vertices[:, :2].T, ".", color=colour, markersize=2)
            ax.set_aspect("equal")
            ax.set_axis_off()
    figure.supxlabel("two standard deviations below (blue) and above (red) the mean")
    save_figure(figure, path)


def plot_mesh(surface: PlacedSurface, path: PathLike) -> None:
    """Draw a mesh coloured by its uncertainty.

    It saves three views, whose colour is the half-width of the 95% band along the normal.
    """
    total = surface.result.total
    bands = surface.calibration.radius(0.95, 1) * total.std_along(vertex_normals(total.mean, surface.cells))[0].numpy()
    figure = new_figure(11, 4)
    axes = figure.subplots(1, 3, sharex=True, sharey=True)
    vertices = surface.to_world(total.mean)[0]
    for ax, (title, view) in zip(axes, _VIEWS.items(), strict=True):
        shown = _draw_mesh(ax, (vertices - vertices.mean(axis=0)) @ view.T, surface.cells.numpy(), "none", bands)
        ax.set(title=title, xlabel="mm", aspect="equal")
    note = "" if surface.calibration.is_fitted else ", uncalibrated"
    figure.colorbar(shown, ax=axes, label=f"95% band, ± mm{note}", shrink=0.8)
    save_figure(figure, path)


def _draw_mesh(
    ax: "Axes", vertices: np.ndarray, faces: np.ndarray, edges: str, values: np.ndarray | None = None
) -> "PolyCollection":
    """Draw a mesh as seen down the third axis, coloured by its vertices' ``values``, and return its triangles."""
    from matplotlib.collections import PolyCollection

    faces = faces[vertices[faces, 2].mean(axis=1).argsort()]
    triangles = PolyCollection(list(vertices[faces, :2]), facecolors="white", edgecolors=edges, linewidths=0.25)
    if values is not None:
        triangles.set(array=values[faces].mean(axis=1), cmap="viridis", edgecolor="face")
    ax.add_collection(triangles)
    ax.autoscale_view()
    return triangles
