"""A saved label as its runs. A folder's survey keeps those, so that the label's case need not read it again."""

from dataclasses import dataclass
from pathlib import Path

import torch
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.io.formats import FileState, state_of
from monai_uq.io.images import same_grid
from monai_uq.io.labels import read_label
from monai_uq.io.placing import place_on
from monai_uq.prediction.label_runs import LabelRuns

# This holds about 25 whole-body labels, or 5,000 of a small organ. Any further label is read a second time.
_MAX_KEPT_BYTES = 64_000_000
_METADATA_BYTES = 8000


@dataclass(frozen=True)
class SavedLabel:
    """The runs of a label (1, X, Y, Z) on its own grid, and the ``meta`` of its file."""

    runs: LabelRuns
    meta: dict[str, object]

    @classmethod
    def of(cls, label: MetaTensor) -> Self:
        return cls(LabelRuns.of(label.as_tensor().numpy()), label.meta)

    @classmethod
    def read(cls, path: Path) -> "SavedLabel":
        """Return the label of a file, which is read unless the last survey has kept it."""
        return surveyed_labels.take(path) or cls.of(read_label(path, compact=True))

    def placed_on(self, image: MetaTensor) -> LabelRuns:
        """Return its runs on the grid of an image."""
        if same_grid(MetaTensor(torch.zeros(()).expand(self.runs.shape), meta=self.meta), image):
            return self.runs
        return LabelRuns.of(place_on(MetaTensor(torch.from_numpy(self.runs.as_array()), meta=self.meta), image, 0))


class SurveyedLabels:
    """The labels that the last survey has read, as many as fit. They are no part of the model, which is pickled."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._labels: dict[FileState, SavedLabel] = {}
        self._num_bytes = 0

    def keep(self, path: Path, label: SavedLabel) -> None:
        self._num_bytes += label.runs.starts.nbytes + label.runs.values.nbytes + _METADATA_BYTES
        if self._num_bytes <= _MAX_KEPT_BYTES:
            self._labels[state_of(path)] = label

    def take(self, path: Path) -> SavedLabel | None:
        """Return a file's label and forget it, or None if it was not kept or has changed since."""
        return self._labels.pop(state_of(path), None) if path.exists() else None


surveyed_labels = SurveyedLabels()
