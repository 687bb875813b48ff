"""Making and saving figures. Matplotlib is imported on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

from monai_uq.io.formats import PathLike
from monai_uq.io.marks import SOFTWARE
from monai_uq.io.writer import new_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """Return a figure of this size in inches that needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def new_plot(width: float, height: float) -> "tuple[Figure, Axes]":
    """Return a figure of this size in inches, and its one pair of axes."""
    figure = new_figure(width, height)
    # One pair of axes needs only this quicker layout, and a study draws dozens.
    figure.set_layout_engine("tight", pad=0.4)
    return figure, figure.subplots()


def save_figure(figure: "Figure", path: PathLike) -> None:
    with new_file(Path(path)) as partial:
        # By this the writer knows a figure of ours. Other formats get a receipt.
        metadata = {"Software": SOFTWARE} if partial.suffix == ".png" else None
        figure.savefig(partial, dpi=90, metadata=metadata)
