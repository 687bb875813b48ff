"""What the workflow needs of any model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType

import torch
from monai.config import PathLike
from monai.data import MetaTensor
from typing_extensions import Self, Unpack

from monai_uq.base.errors import InputError
from monai_uq.base.settings import MODEL, CalibrationKey
from monai_uq.calibration.calibration import Calibration
from monai_uq.cases.case import Case
from monai_uq.cases.finder import Images, LabelledData, Layout, find_cases, find_labelled_cases
from monai_uq.io.images import open_image
from monai_uq.io.labels import check_label_header
from monai_uq.io.pictures import is_picture
from monai_uq.models.identity import IDENTITY, is_unnamed, new_unnamed_identity
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.options import GivenOptions, Options
from monai_uq.prediction.prediction import MAPS, Prediction
from monai_uq.prediction.truth import read_truth
from monai_uq.training.members import Members
from monai_uq.training.splits import select_cases
from monai_uq.upstream.untyped import Item


@dataclass(frozen=True)
class Scan:
    """A case that a model has loaded.

    Attributes:
        image: (C, *spatial), after any preprocessing of the model's.
        item: the dictionary that MONAI's transforms have made, or whatever else the model keeps for its prediction.
        stored_image: (C, X, Y, Z) as the files hold it, where intensities are measured.
    """

    case: Case
    image: MetaTensor
    item: Item = field(default_factory=dict)
    stored_image: MetaTensor | None = None


@dataclass(frozen=True)
class Assignment:
    """Cases, and the model that predicts them. That is another than the one asked if its form depends on the cases."""

    model: "Model"
    cases: list[Case]


class OpenedModel(ABC):
    """What :func:`open_model` returns. It finds its cases, and says which :class:`Model` predicts them.

    Attributes:
        options: what is measured and judged of its predictions by default.
        labels: name of each label value, as far as they are known.
        calibration_section: the part of its split that calibrates by default.
        identity: the name by which calibrations and runs know it, where its weights cannot be seen.
    """

    options = Options()
    labels: Mapping[int, str] = MappingProxyType({})
    calibration_section = "calibration"
    identity: str | None = None

    def asked_for(self, **given: Unpack[GivenOptions]) -> Self:
        """Return it with these options in place of its own. It is not changed itself, and shares its weights."""
        if all(value is None for value in given.values()):
            return self
        asked = copy.copy(self)
        asked.options = self.options.updated(**given)
        asked.options.check_against(self.labels)
        return asked

    def look_again(self) -> None:  # noqa: B027
        """Forget what is known of its weights, since a training may have changed them after it was opened."""

    @abstractmethod
    def cases_to_predict(self, images: Images) -> Assignment: ...

    @abstractmethod
    def cases_to_score(self, data: LabelledData, section: str) -> Assignment:
        """Return the labelled cases of one section of its split. Patients whom it does not know serve for any."""

    def cases_to_calibrate(self, data: LabelledData, section: str | None) -> Assignment:
        return self.cases_to_score(data, section or self.calibration_section)


class Model(OpenedModel):
    """Base class for a model of your own.

    A subclass of your own needs only ``labels``, an ``identity`` and :meth:`predict`. The identity is a name for its
    weights, which must change when they do. Without one, no run is resumed and no calibration is made or taken.

    Attributes:
        description: what it is and where its samples come from, in a sentence.
        channels: names of its input channels, where they are known.
        num_channels: their number, or 0 if it is not known.
        maps: those that are written beside the label, if a prediction has them.
        calibration: the one that its weights carry.
        layout: how its data lie on disk, and ``label_name`` what a label's file is called there.
        split: the cases that its training has seen, where they are known.
        predictions: where the predictions come from, as a calibration records it.
        takes_changed_scans: whether it can predict what :meth:`changed` returns, as a calibration asks it to.
        shows_doubt: False for one hard mask, of which no outlines can be drawn.
        num_meshes: the sampled meshes that are written beside a mesh.
        figures: whether a picture of each surface is written.
        reopen: opens it again from its folder, if it came from one. A worker calls this, and needs no pickle of it.
    """

    description = "a model in Python"
    channels: Sequence[str] = ()
    num_channels = 0
    maps: Sequence[str] = MAPS
    calibration: Calibration | None = None
    layout: Layout = "any"
    label_name: str | None = None
    split: Members = MappingProxyType({})
    predictions = "held out"
    takes_changed_scans = True
    shows_doubt = True
    device = torch.device("cpu")
    seed: int | None = 0
    mixed_precision = False
    predicts_surfaces, num_meshes, figures = False, 0, False
    reopen: Callable[[], OpenedModel] | None = None

    def load(self, case: Case) -> Scan:
        """Read and preprocess a case, perhaps in a loading process. By default the image is as its files hold it."""
        image = case.read_image()
        require_channels(case.sources, len(image), self.num_channels)
        return Scan(case, as_plane(image))

    @abstractmethod
    def predict(self, scan: Scan) -> Prediction:
        """Return the uncalibrated prediction of a scan, such as that of ``Prediction.from_probabilities``."""

    def calibration_key(self) -> CalibrationKey:
        """Return what changes the numbers: the weights, the source and number of the samples, the windows and so on."""
        return {MODEL: "a class of its own", IDENTITY: self.identity or new_unnamed_identity()}

    def changed(self, scan: Scan, change: Callable[[MetaTensor], MetaTensor]) -> Scan:
        """Return the scan with ``change`` applied to the tensor that its network gets."""
        return replace(scan, image=change(scan.image))

    def settings(self) -> dict[str, object]:
        """Return whatever else changes its outputs, as JSON values. A run resumes only if these are equal too."""
        written = {"maps": list(self.maps), "num_meshes": self.num_meshes, "figures": self.figures}
        return {"seed": self.seed, "labels": dict(self.labels), **written}

    def truth(self, scan: Scan, prediction: Prediction) -> Truth:
        """Return a labelled scan's first label, on the grid of its prediction."""
        return self.truth_of_case(scan.case, prediction)

    def truth_of_case(self, case: Case, prediction: Prediction) -> Truth:
        """Return the ground truth of a case that is not loaded, such as that of a further rater."""
        return read_truth(case, prediction)

    def cases_to_predict(self, images: Images) -> Assignment:
        return Assignment(self, find_cases(images, self.channels, self._numbered_files, self.layout))

    def cases_to_score(self, data: LabelledData, section: str) -> Assignment:
        cases = find_labelled_cases(data, self.channels, self._numbered_files, self.layout, self.label_name)
        return Assignment(self, select_cases(cases, self.split, section))

    def cases_to_calibrate(self, data: LabelledData, section: str | None) -> Assignment:
        if self.identity is None and is_unnamed(self.calibration_key()):
            raise InputError(
                f"{type(self).__name__}: has no identity, so no calibration could tell that it is this model's. Give "
                'the class a name for its weights, such as identity = "liver-2".'
            )
        return super().cases_to_calibrate(data, section)

    def check_output_dir(self, folder: Path) -> None:
        """Refuse one in which outputs would change the model."""

    def check(self, case: Case) -> None:
        """Raise an :class:`InputError` for what the headers of a case's files show to be wrong."""
        paths = case.sources
        headers = [open_image(path) for path in paths]
        found = len(paths) if case.phase is not None else sum(header.volumes for header in headers)
        require_channels(paths, found, self.num_channels)
        check_label(case)

    @property
    def _numbered_files(self) -> int:
        """Return how many numbered files make one case. With one channel, scan_0000 and scan_0001 are two cases."""
        return self.num_channels if self.num_channels > 1 else 0


def as_plane(image: MetaTensor) -> MetaTensor:
    """Return an image (C, X, Y, Z) as (C, X, Y) if it has one slice, and else as it is."""
    if image.shape[3] > 1:
        return image
    return MetaTensor(image.as_tensor()[..., 0], meta=image.meta | {"spatial_shape": image.shape[1:3]})


def check_label(case: Case) -> None:
    for path in case.labels:
        if not path.is_dir():
            check_label_header(path, case.sources)


def require_channels(paths: Sequence[PathLike], found: int, needed: int) -> None:
    if needed and found != needed and is_picture(paths[0]):
        raise InputError(
            f"{paths[0]}: has {found} channel(s), but the model takes {needed}. Save it in grey or in RGB."
        )
    if needed and found != needed:
        raise InputError(
            f"{', '.join(map(str, paths))}: has {found} channel(s), but the model takes {needed}. Give one file with "
            "all of them, files that end in _0000, _0001 and so on, or a CSV list with a column for each."
        )
