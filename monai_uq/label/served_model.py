"""What an app needs of the model that it serves, whichever kind that is."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from monai_uq.base.files import checksum
from monai_uq.base.settings import digest
from monai_uq.calibration.document import FILE_NAME, Calibration
from monai_uq.calibration.key import differences
from monai_uq.cases.case import Case
from monai_uq.models.model import Assignment, Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel(ABC):
    """The model of the app in ``folder``.

    Attributes:
        labels: name of each label value, background included.
        options: of ``open_model``, as JSON values.
    """

    folder: Path
    name: str
    labels: dict[int, str]
    options: dict[str, Any] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether it can predict. A bundle cannot before its first training."""

    @property
    @abstractmethod
    def why_no_training(self) -> str:
        """In sentences. Empty if the app can train it."""

    @property
    @abstractmethod
    def own_calibration(self) -> Path:
        """Where a calibration on the submitted labels is kept."""

    @property
    @abstractmethod
    def structures(self) -> Mapping[str, Sequence[int]]:
        """The label values inside each contour or mesh. Empty for a model that labels voxels."""

    @abstractmethod
    def to_predict(self, image: str) -> Assignment:
        """The opened model, and the image as its one case."""

    @abstractmethod
    def to_calibrate(self, cases: Sequence[Case], scratch: Path) -> Assignment:
        """The opened model, and those labelled cases that may calibrate it. ``scratch`` is a folder for its files."""

    @abstractmethod
    def _state(self) -> Any:
        """JSON values that change when the model's files do."""

    @property
    def given_calibration(self) -> Path:
        """The copy of the one that the app was written with."""
        return self.folder / FILE_NAME

    @cached_property
    def segments(self) -> dict[str, int]:
        """The label value of each segment that a viewer shows. Labels that one surface encloses are one segment."""
        names = {value: [name] for value, name in self.labels.items() if value}
        for inner, outer in pairwise([[], *self.structures.values()]):
            shell = sorted(names.keys() & set(outer) - set(inner))
            if shell:
                names[shell[0]] += [names.pop(value)[0] for value in shell[1:]]
        return {" + ".join(parts): value for value, parts in names.items()}

    def as_segments(self, label: np.ndarray) -> np.ndarray:
        """Label values with each replaced by that of its segment."""
        merged = label.copy()
        for inner, outer in pairwise([[], *self.structures.values()]):
            shell = sorted(set(outer) - set(inner))
            if shell:
                merged[np.isin(label, shell)] = shell[0]
        return merged

    def importable(self) -> AbstractContextManager[None]:
        """Within this, the model can import code of its own."""
        return nullcontext()

    def version(self) -> str | None:
        """A digest of all that fixes the predictions and their scores. None until it can predict."""
        if not self.is_ready:
            return None
        calibrations = [checksum(file) for file in self._calibration_files() if file.is_file()]
        return digest([self._state(), self.options, calibrations])[:16]

    def calibration_for(self, model: Model) -> Calibration | None:
        """The first of the app's calibrations that is this model's, or else the one that its weights carry."""
        for file in filter(Path.is_file, self._calibration_files()):
            calibration = Calibration.read(file)
            if not differences(calibration.fit.whole_key, model.calibration_key()):
                return calibration
            logger.info("%s is passed over, since it is the calibration of other weights, members or settings.", file)
        return model.calibration

    def _calibration_files(self) -> list[Path]:
        return [self.own_calibration, self.given_calibration]
