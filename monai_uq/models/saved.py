"""Predictions that some tool has saved, from one member or several."""

from collections.abc import Sequence
from pathlib import Path

import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Voxels
from monai_uq.base.settings import CalibrationKey
from monai_uq.cases.case import Case
from monai_uq.io.fingerprints import FINGERPRINT_KEY
from monai_uq.io.images import as_floats, read_scan
from monai_uq.io.labels import mask_files
from monai_uq.io.placing import require_coverage
from monai_uq.models.model import Model, Scan
from monai_uq.models.nnunet_folder import paints_regions, values_to_paint
from monai_uq.models.saved_forms import (
    Form,
    Structures,
    label_beside,
    read_label_runs,
    read_masks,
    read_probabilities,
)
from monai_uq.models.saved_probabilities import is_read_by_class, pool_top_classes
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.from_masks import MaskPrediction
from monai_uq.prediction.from_samples import SampledPrediction, pool_samples
from monai_uq.prediction.from_top_classes import TopClassPrediction
from monai_uq.prediction.maps import INVERTED_KEY
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES, VARIANCES, Prediction
from monai_uq.prediction.sampled import SampledMaps
from monai_uq.prediction.top_class_maps import TopClassMaps
from monai_uq.prediction.truth import read_truth
from monai_uq.prediction.voxel_sets import group_by_value
from monai_uq.prediction.way_back import WayBackByBox
from monai_uq.uncertainty.activation import Activation

_ONE_MASK = ". One mask a scan gives no map or confidence, but monai-uq audit can judge such masks without labels"


class SavedPredictions(Model):
    """Each member is a sample. A case lists its members' files as its predictions.

    Args:
        forms: of each member. Unless all hold probabilities, each counts with its label.
        key: of its calibrations.
        root: the folder in which each subfolder is a member, if there is one.
    """

    takes_changed_scans = False

    def __init__(
        self, forms: Sequence[Form], structures: Structures, key: CalibrationKey, root: Path | None = None
    ) -> None:
        self.root = root
        self.forms, self.structures, self._key = list(forms), structures, key
        self.labels = {0: "background", **structures.names}
        self.has_probabilities = set(forms) == {Form.PROBABILITIES}
        self.shows_doubt = self.has_probabilities or len(forms) > 1
        self.maps = VARIANCES if len(self.labels) > MAX_SAVED_CLASSES else ("prob", *VARIANCES)
        held = " and ".join(dict.fromkeys(form.value for form in forms))
        self.description = f"saved predictions, as {held}" + (f" from {len(forms)} members" if forms[1:] else "")
        if len(forms) == 1 and self.has_probabilities:
            self.description += ", so there is no epistemic map"
        elif not self.has_probabilities:
            self.description += ", so there is no aleatoric map" if forms[1:] else _ONE_MASK

    def load(self, case: Case) -> Scan:
        stored = read_scan(case.sources[0], case.phase)
        image = MetaTensor(stored.as_tensor()[:1], meta=stored.meta)
        if case.phase is not None or case.tensor is not None:
            # Such a case's report_id is that of its whole file.
            del image.meta[FINGERPRINT_KEY]
        return Scan(case, as_floats(image) if self.has_probabilities else image)

    def predict(self, scan: Scan) -> Prediction:
        image = scan.image
        paths = scan.case.predictions[: len(self.forms)]
        members = list(zip(paths, self.forms, strict=True))
        if self.has_probabilities:
            prediction = self._from_probabilities(image, paths)
            marked = [region.voxels for region in prediction.regions]
        else:
            masks = [self._read_masks(path, form, image) for path, form in members]
            prediction = self._from_masks(scan, masks)
            marked = [voxels for member in masks for voxels in member.values()]
        # A file of segments is cropped to what they hold, so that an empty one may have any size.
        if Form.SEGMENTS not in self.forms and not any(map(len, marked)):
            files = [
                file for path in paths for file in (mask_files(path) if path.is_dir() else [label_beside(path) or path])
            ]
            require_coverage([file for file in files if file.suffix != ".npz"], image)
        return prediction

    def truth_of_case(self, case: Case, prediction: Prediction) -> Truth:
        return read_truth(case, prediction, self.structures.values_are_arbitrary)

    def calibration_key(self) -> CalibrationKey:
        return self._key

    def check_output_dir(self, folder: Path) -> None:
        if self.root and folder.resolve().is_relative_to(self.root.resolve()):
            raise InputError(
                f"{folder}: lies in {self.root}, where it would become a member. Choose another output_dir."
            )

    def check(self, case: Case) -> None:
        self.predict(self.load(case))
        super().check(case)

    def _read_masks(self, path: Path, form: Form, image: MetaTensor) -> Voxels:
        if form is not Form.PROBABILITIES or not is_read_by_class([path], image, self.structures):
            return read_masks(path, form, image, self.structures)
        by_class = group_by_value(pool_top_classes([path], image, self.structures).top.classes[:, 0].numpy())
        return {value: by_class[index] for index, value in enumerate(self.structures.names, 1) if index in by_class}

    def _from_masks(self, scan: Scan, members: Sequence[Voxels]) -> Prediction:
        names, regions = self.structures.names, self.structures.regions
        return MaskPrediction(scan.image, members, names, self.structures.are_exclusive, self._key, regions)

    def _from_probabilities(self, image: MetaTensor, paths: Sequence[Path]) -> Prediction:
        structures = self.structures
        activation: Activation = "softmax" if structures.are_exclusive else "sigmoid"
        kind: type[SampledPrediction] = SampledPrediction
        if is_read_by_class(paths, image, structures):
            kind, result = TopClassPrediction, pool_top_classes(paths, image, structures)
            sampled: SampledMaps = TopClassMaps.of(result, WayBackByBox(image), {})
        else:
            samples = (read_probabilities(path, image, structures) for path in paths)
            sampled = pool_samples(image, samples, activation, "saved")
        label = None
        if structures.regions or (len(paths) == 1 and label_beside(paths[0])):
            values = MetaTensor(self._nnunet_label(image, paths, sampled), meta=image.meta | {INVERTED_KEY: True})
            label = FinalLabel(values, sampled, structure_values=list(structures.names), regions=structures.regions)
        prediction = kind(image, sampled, label, self.labels, key=self._key)
        prediction.image_is_as_stored = True
        return prediction

    def _nnunet_label(self, image: MetaTensor, paths: Sequence[Path], sampled: SampledMaps) -> torch.Tensor:
        """Return the label that nnU-Net saved beside its probabilities, or else paint the regions."""
        saved = label_beside(paths[0]) if len(paths) == 1 else None
        if saved:
            return torch.from_numpy(read_label_runs(saved, image, self.structures.names).as_array())
        label = torch.zeros(1, *image.shape[1:], dtype=torch.int32)
        regions = list(self.structures.regions.values())
        channels = list(range(len(regions)))
        paints = list(self.structures.regions)
        if not paints_regions(paints, regions):
            channels.sort(key=lambda channel: -len(regions[channel]))
            regions = [regions[channel] for channel in channels]
            paints = values_to_paint(regions)
        if not paints_regions(paints, regions):
            raise InputError(
                f"{paths[0]}: its regions overlap in part, which no label with one value a voxel can show. Name the "
                "channels with --labels, and list their values in the dataset.json of the labelled data."
            )
        for channel, value in zip(channels, paints, strict=True):
            label[0, sampled.probabilities.as_tensor()[channel] > 0.5] = value
        return label
