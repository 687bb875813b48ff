"""Writing the files of one case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.assessment.assess import Assessor
from monai_uq.assessment.result import CaseResult
from monai_uq.io.map_files import map_paths, outline_names, write_map
from monai_uq.io.surface_files import surface_paths, write_contours, write_meshes
from monai_uq.io.writer import writing_case
from monai_uq.prediction.lesion_maps import lesion_maps_for
from monai_uq.prediction.prediction import Prediction
from monai_uq.report.contours import plot_contours
from monai_uq.report.shapes import plot_mesh
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.workflow.exports import Export


def write_maps(prediction: Prediction, names: Sequence[str], output_dir: Path, case: str) -> None:
    """Write those of the named maps that the prediction has."""
    for name in names:
        if (map_ := prediction.map(name)) is not None:
            write_map(map_, output_dir, case, name, _value_names(prediction))


@dataclass(frozen=True)
class CaseWriter:
    """Writes a case's label, maps, lesions, outlines, margins, surfaces and ``exports`` to ``output_dir/CASE``."""

    assessor: Assessor
    output_dir: Path
    exports: Collection[Export] = ()

    def planned_files(self, case: str) -> list[Path]:
        """Return every file that it may write of a case."""
        model, calibration, options = self.assessor.model, self.assessor.calibration, self.assessor.options
        names, folder = ["seg", *model.maps, *outline_names(options.num_outlines)], self.output_dir / case
        if options.margins and calibration:
            names += [f"{side}_{value}" for value in calibration.margins.depths for side in ("inner", "outer")]
        names += [] if model.predicts_surfaces else lesion_maps_for(options)
        paths = [path for name in names for path in map_paths(self.output_dir, case, name)]
        paths += [path for export in self.exports for path in export.paths(folder, case)]
        if model.predicts_surfaces:
            paths += [path for dims in (2, 3) for path in surface_paths(folder, case, dims, model.num_meshes)]
        return paths + [folder / f"{case}_{kind}.png" for kind in ("mesh", "contours") if model.figures]

    def write(self, result: CaseResult) -> None:
        case, prediction, count = result.case.name, result.prediction, result.options.num_outlines
        with writing_case(self.output_dir, case):
            write_maps(prediction, ["seg", *self.assessor.model.maps], self.output_dir, case)
            for name, outline in zip(outline_names(count), result.outlines(count) if count else (), strict=True):
                write_map(outline, self.output_dir, case, name, _value_names(prediction))
            for name in lesion_maps_for(result.options):
                if (map_ := result.map(name)) is not None:
                    write_map(map_, self.output_dir, case, name, _value_names(prediction))
            self._write_margins(result)
            for export in self.exports:
                export.write(result, self.output_dir / case)
            if prediction.surface:
                self._write_surface(prediction.surface, result)

    def _write_margins(self, result: CaseResult) -> None:
        margins = [own.margins for own in result.regions if own.margins]
        seg = result.map("seg") if margins else None
        for own in margins:
            assert seg is not None
            for side, mask in {"inner": own.inner, "outer": own.outer}.items():
                whole = np.zeros(result.prediction.shape, dtype=np.uint8)
                whole[mask.box] = mask.inside
                margin = MetaTensor(torch.from_numpy(whole[None]), meta=seg.meta)
                write_map(margin, self.output_dir, result.case.name, f"{side}_{mask.value}")

    def _write_surface(self, surface: PlacedSurface, result: CaseResult) -> None:
        model, case, truth = self.assessor.model, result.case.name, result.comparison.typical_truth
        folder = self.output_dir / case
        if surface.dims == 2:
            write_contours(surface, folder, case)
            if model.figures and surface.present.any():
                true_vertices = truth.surface.vertices if truth and truth.surface else None
                plot_contours(surface, result.prediction.image, folder / f"{case}_contours.png", true_vertices)
        elif surface.present.any():
            write_meshes(surface, folder, case, model.num_meshes, model.seed)
            if model.figures:
                plot_mesh(surface, folder / f"{case}_mesh.png")


def _value_names(prediction: Prediction) -> dict[int, str]:
    """Return the name of each value of its label that is a whole structure."""
    nested = prediction.nested_values
    return {value: name for value, name in prediction.names.items() if nested.get(value, (value,)) == (value,)}
