"""A model that an app serves from where it lies: an nnU-Net, saved predictions, or a bundle with several weights."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.base.settings import digest
from monai_uq.cases.case import Case
from monai_uq.cases.patients import patient_of
from monai_uq.io.images import image_stem
from monai_uq.label.files import file_stamp
from monai_uq.label.served_model import ServedModel
from monai_uq.models.bundle_configs import is_bundle
from monai_uq.models.bundled import SurfaceModel
from monai_uq.models.model import Assignment, Model, OpenedModel
from monai_uq.models.nnunet_folder import is_nnunet
from monai_uq.models.opening import open_model


@dataclass(frozen=True)
class ServedFolder(ServedModel):
    """Whatever ``open_model`` makes of ``path``. The app reads that folder, and never writes to it."""

    path: Path

    @property
    def is_ready(self) -> bool:
        return True

    @property
    def why_no_training(self) -> str:
        if is_nnunet(self.path):
            return "An nnU-Net is trained by nnU-Net itself. Add the submitted labels to its data set, and train there."
        if is_bundle(self.path):
            return "This bundle has several weights or another file than models/model.pt, which training would write."
        return "Saved predictions hold no network to train. Train the tool that made them, and save them anew."

    @property
    def own_calibration(self) -> Path:
        return self.folder / "calibrations" / "submitted.json"

    @cached_property
    def structures(self) -> Mapping[str, Sequence[int]]:
        opened = self.open() if is_bundle(self.path) else None
        return opened.spec.recipe.structures if isinstance(opened, SurfaceModel) else {}

    def open(self) -> OpenedModel:
        return _open_once(self.path, json.dumps(self.options), digest(self._state()))

    def to_predict(self, image: str) -> Assignment:
        return self._assign(self.open(), image)

    def _assign(self, opened: OpenedModel, image: str) -> Assignment:
        if isinstance(opened, Model):
            # nnU-Net knows its training cases by their names without the channel's number.
            assignment = Assignment(opened, [Case(image_stem(image).removesuffix("_0000"), (Path(image),))])
        else:
            assignment = opened.cases_to_predict([image])
        found = {value: name for value, name in assignment.model.labels.items() if value}
        if found and found != {value: name for value, name in self.labels.items() if value}:
            raise InputError(
                f"{self.path}: has the labels {found}, but the app has {self.labels}. Write another app for it, and "
                "name the labels of saved predictions with --labels."
            )
        return assignment

    def to_calibrate(self, cases: Sequence[Case], scratch: Path) -> Assignment:
        # The workflow takes labelled cases as a list, and then tells an nnU-Net's training cases from new ones.
        listed, opened = scratch / "labelled.csv", self.open()
        with listed.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["case", "patient", "image", "label"])
            for case in cases:
                name = self._assign(opened, str(case.images[0])).cases[0].name
                writer.writerow([name, patient_of(case), case.images[0], case.labels[0]])
        return opened.cases_to_calibrate(listed, None)

    def _state(self) -> Any:
        # By size and time, since reading every fold or prediction at each request would take seconds.
        others = [Path(path) for path in self.options.get("checkpoint", ())] if is_bundle(self.path) else []
        files = {file for root in (self.path, *others) for file in (root, *root.rglob("*")) if file.suffix != ".pyc"}
        return {str(file): file_stamp(str(file)) for file in files if file.is_file()}


@lru_cache(maxsize=1)
def _open_once(path: Path, options: str, _state: str) -> OpenedModel:
    """An nnU-Net takes seconds to open, so it is kept until its files change."""
    return open_model(path, **json.loads(options))
