"""Making and saving figures. Matplotlib is imported on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

from monai.config import PathLike

from monai_uq.io.marks import SOFTWARE
from monai_uq.io.writer import new_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches that needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: PathLike) -> None:
    with new_file(Path(path)) as partial:
        # By this the writer knows a figure of ours. Other formats get a receipt.
        metadata = {"Software": SOFTWARE} if partial.suffix == ".png" else None
        figure.savefig(partial, dpi=90, metadata=metadata)
