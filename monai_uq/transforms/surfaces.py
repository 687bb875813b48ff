"""From a surface inferer's tensors to world space, labels and files."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.config import PathLike
from monai.transforms import Transform
from torch import nn

from monai_uq.io.surface_files import surface_paths
from monai_uq.io.writer import writing_case
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.prediction.surface import SurfacePrediction
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.transforms.items import RESULT_KEY
from monai_uq.workflow.surface_result import SurfaceCaseResult


class PlaceSurfaced(Transform):
    """Add "surface", a :class:`PlacedSurface` in mm; "seg", its labels on the input's grid; and its table "row".

    It reads "pred" from ``SurfaceInferer`` (a mesh) or ``ShortAxisInferer`` (contours), and the preprocessed
    "image". Contours are kept from crossing, and count in the likeliest unbroken run of slices.

    Args:
        network: the one that predicted, for its edges or faces.
        structures: the label values inside each, from the innermost to the outermost.
        calibration: a ``ModelSpec``'s ``calibration["surface"]``. None leaves the spread as predicted, and says so.
    """

    def __init__(
        self, network: nn.Module, structures: Mapping[str, Sequence[int]], calibration: Mapping[str, Any] | None = None
    ) -> None:
        self.cells = find_surface_head(network).shape_model.cells.cpu()
        self.structures = {name: list(values) for name, values in structures.items()}
        self.calibration = SurfaceCalibration(**calibration or {})

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        prediction = SurfacePrediction(data["image"], data["pred"], self.cells, self.structures)
        case, truth = {name: data[name] for name in ("case", "patient") if name in data}, prediction.truth_in(data)
        result = SurfaceCaseResult(case, prediction, self.calibration, [truth])
        added: dict[Any, Any] = {"surface": result.surface, "seg": result.map("seg"), "row": result.row}
        return {**data, **(added | truth), RESULT_KEY: result}


class SaveSurfaced(Transform):
    """Write the "surface" of a "case" to ``output_dir/CASE``: contours as JSON and markups, a mesh as VTK.

    Args:
        output_dir: created if need be.
        num_meshes: number of sampled meshes.
        seed: fixes them.
    """

    def __init__(self, output_dir: PathLike, num_meshes: int = 5, seed: int | None = 0) -> None:
        self.output_dir = Path(str(output_dir))
        self.num_meshes = num_meshes
        self.seed = seed

    def planned_files(self, case: str) -> list[Path]:
        folder = self.output_dir / case
        return [path for dims in (2, 3) for path in surface_paths(folder, case, dims, self.num_meshes)]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        with writing_case(self.output_dir, data["case"]):
            data[RESULT_KEY].write_surface(self.output_dir, data["case"], self.num_meshes, self.seed)
        return dict(data)
