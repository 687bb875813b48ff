"""The label and the variance maps of a run's cases as tensors, for the analyses of the maps."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from monai.config import PathLike
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.io.images import describe_grid, onto_grid, read_image, same_grid
from monai_uq.io.labels import read_label
from monai_uq.io.placing import in_frame_of
from monai_uq.io.runs import map_path
from monai_uq.io.segments import as_label_values, read_segments, segment_names
from monai_uq.io.tables import write_json
from monai_uq.runs.volumes import is_of_logits
from monai_uq.uncertainty.result import VarianceOf

MANIFEST = "evaluation.json"
# Format 1 of the manifest has absolute paths, and no names of the labels.
MANIFEST_VERSION = 2

Volume = MetaTensor | PathLike


@dataclass(frozen=True)
class CaseMaps:
    """Uncertainty maps of one case, for the figures and analyses.

    Each volume is a MetaTensor (C, X, Y, Z), or a file that is read when needed.

    Attributes:
        name: of the case.
        prediction: labels, with 0 for background.
        aleatoric: variance on the prediction's grid. Several channels are summed.
        epistemic: variance in the same form.
        image: its first channel is shown in pictures.
        truth: true labels.
        variance_of: "probability" for Kwon's equation 4, "logit" for Kendall and Gal's equation 3.
        label_names: by value, to match the segments of a true label from 3D Slicer.
    """

    name: str
    prediction: Volume
    aleatoric: Volume
    epistemic: Volume
    image: Volume | None = None
    truth: Volume | None = None
    variance_of: VarianceOf = "probability"
    label_names: Mapping[int, str] | None = None

    def read_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the aleatoric and the epistemic variance, each (X, Y, Z)."""
        aleatoric, epistemic = map(load_volume, (self.aleatoric, self.epistemic))
        if not same_grid(aleatoric, epistemic):
            raise InputError(
                f"{self.name}: the aleatoric map ({describe_grid(aleatoric)}) and the epistemic map "
                f"({describe_grid(epistemic)}) lie on different grids. Predict the case again."
            )
        return aleatoric.as_tensor().sum(dim=0).numpy(), epistemic.as_tensor().sum(dim=0).numpy()

    def read_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted and the true labels, each (X, Y, Z) on the prediction's grid."""
        prediction = load_volume(self.prediction)
        if len(prediction) > 1:
            raise InputError(f"{self.name}: the prediction has {len(prediction)} channels. Give one label a voxel.")
        return prediction.as_tensor()[0].round().int().numpy(), self.read_truth(prediction)

    def read_truth(self, grid: MetaTensor) -> np.ndarray:
        """Return the true labels (X, Y, Z) on the grid of another volume."""
        truth = self.truth
        if truth is None:
            raise InputError(f"{self.name}: has no true labels. Use the outputs of an evaluation, not of inference.")
        if not isinstance(truth, MetaTensor) and segment_names(truth):
            return as_label_values(read_segments(truth, self.label_names or {}, grid, strict=False), grid.shape[1:])
        stored = load_volume(truth) if isinstance(truth, MetaTensor) else read_label(truth, self.label_names)
        placed = in_frame_of(stored, grid)
        return onto_grid(stored if placed is None else placed, grid, "nearest")[0].round().int().numpy()


@dataclass(frozen=True)
class _ListedCase:
    """A case in the manifest. Its paths start at the run's folder."""

    case: str
    image: str | None = None
    label: str | None = None
    label_names: dict[int, str] | None = None


def load_volume(volume: Volume) -> MetaTensor:
    """Return a volume as floats on the CPU, and read it first if it is a file."""
    return cast(MetaTensor, volume.detach().cpu().float()) if isinstance(volume, MetaTensor) else read_image(volume)


def write_manifest(output_dir: Path, cases: Sequence[Mapping[str, object]]) -> None:
    """Record the "case", "image", "label_names" and any "label" of each case. Paths start at ``output_dir``."""
    folder = output_dir.resolve()
    relative = [
        {
            key: os.path.relpath(str(value), folder) if key in ("image", "label") else value
            for key, value in case.items()
        }
        for case in cases
    ]
    write_json({"format_version": MANIFEST_VERSION, "cases": relative}, output_dir / MANIFEST)


def read_run(folder: PathLike) -> list[CaseMaps]:
    """Return the maps of each case in or below a folder.

    The folds of a cross-validation are thereby pooled.

    The outputs of an evaluation come with their images and labels. Other maps from ``SaveUncertaintyd`` come alone.

    Example:
        >>> assert [case.name for case in read_run("scored")][:2] == ["phantom_000", "phantom_001"]
    """
    root = Path(str(folder))
    found: dict[str, CaseMaps] = {}
    for output_dir in sorted({path.parents[1] for path in root.glob("**/*/*_aleatoric.nii.gz")}):
        for case in read_folder(output_dir):
            other = found.setdefault(case.name, case)
            if other is not case:
                raise InputError(
                    f"{other.aleatoric} and {case.aleatoric}: are two results for one case. Give the folder of one run."
                )
    if not found:
        raise InputError(f"{root}: holds no CASE/CASE_aleatoric.nii.gz. Give the output_dir of a finished run.")
    if len({case.variance_of for case in found.values()}) > 1:
        raise InputError(f"{root}: mixes variances of probabilities and of logits. Give the folder of one run.")
    return [found[name] for name in sorted(found)]


def read_folder(output_dir: Path) -> list[CaseMaps]:
    """Return the cases in one ``output_dir``: those of its last evaluation, or without one all that have maps."""
    manifest = output_dir / MANIFEST
    if manifest.is_file():
        return [_case_maps(output_dir, listed) for listed in _read_manifest(manifest)]
    names = sorted(path.name for path in output_dir.iterdir() if map_path(output_dir, path.name, "aleatoric").is_file())
    return [_case_maps(output_dir, _ListedCase(name)) for name in names]


def _read_manifest(path: Path) -> list[_ListedCase]:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format_version"])
        if version <= MANIFEST_VERSION:
            return from_plain(stored["cases"], list[_ListedCase])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged ({error!r}). Run the evaluation again.") from error
    raise InputError(f"{path}: has format {version}, newer than {MANIFEST_VERSION}. Upgrade monai_uq.")


def _case_maps(output_dir: Path, listed: _ListedCase) -> CaseMaps:
    label, aleatoric, epistemic = (map_path(output_dir, listed.case, key) for key in ("seg", "aleatoric", "epistemic"))
    image, truth = (path and str(output_dir / path) for path in (listed.image, listed.label))
    try:
        variance_of: VarianceOf = "logit" if is_of_logits(aleatoric) else "probability"
    except InputError as error:
        raise InputError(f"{aleatoric}: is missing, or cannot be read as an image. Predict the case again.") from error
    return CaseMaps(listed.case, label, aleatoric, epistemic, image, truth, variance_of, listed.label_names)
