"""Making and saving figures. Matplotlib is imported on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

from monai.config import PathLike

from monai_uq.base.files import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches that needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: PathLike) -> None:
    with atomic_path(Path(path)) as partial:
        figure.savefig(partial, dpi=90)
