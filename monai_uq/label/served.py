"""The model that an app serves: its own copy of a bundle, or any folder that ``open_model`` opens."""

import json
import logging
import sys
from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.processes import default_device
from monai_uq.base.settings import digest
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.stored import FILE_NAME
from monai_uq.cases.case import Case, LabelledCases
from monai_uq.cases.patients import patient_of
from monai_uq.io.images import image_stem
from monai_uq.label.files import file_stamp
from monai_uq.models.bundle_configs import BundleConfigs, is_bundle, read_configs
from monai_uq.models.bundled import SurfaceModel
from monai_uq.models.keywords import OpeningOptions
from monai_uq.models.model import Assignment, Model, OpenedModel
from monai_uq.models.nnunet_folder import is_nnunet
from monai_uq.models.opening import open_model
from monai_uq.training.recipes import RECIPES, Kind, kind_of_early_settings
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import read_spec
from monai_uq.upstream.untyped import Config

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
    options: OpeningOptions = field(default_factory=lambda: OpeningOptions(), kw_only=True)

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Return whether it can predict. A bundle cannot before its first training."""

    @property
    @abstractmethod
    def why_no_training(self) -> str:
        """Return why the app cannot train it, in sentences, or nothing if it can."""

    @property
    @abstractmethod
    def own_calibration(self) -> Path:
        """Return where a calibration on the submitted labels is kept."""

    @property
    @abstractmethod
    def structures(self) -> Mapping[str, Sequence[int]]:
        """Return the label values inside each contour or mesh. Empty for a model that labels voxels."""

    @abstractmethod
    def open(self) -> OpenedModel:
        """Return the model as its files now hold it."""

    def to_predict(self, image: str) -> Assignment:
        """Return the opened model, and the image as its one case."""
        opened = self.open()
        # nnU-Net knows its training cases by their names without the channel's number.
        case = Case(image_stem(image).removesuffix("_0000"), (Path(image),))
        return opened.cases_to_predict(case if isinstance(opened, Model) else [image])

    def assign_together(self, images: Iterable[str]) -> dict[str, Assignment]:
        """Return what :meth:`to_predict` would for each image, where that is quicker for all at once, or nothing."""
        return {}

    @abstractmethod
    def to_calibrate(self, cases: Sequence[Case]) -> Assignment:
        """Return the opened model, and those labelled cases that may calibrate it."""

    @abstractmethod
    def _state(self) -> object:
        """Return JSON values that change when the model's files do."""

    @property
    def given_calibration(self) -> Path:
        """Return the copy of the one that the app was written with."""
        return self.folder / FILE_NAME

    @cached_property
    def segments(self) -> dict[str, int]:
        """Return the label value of each segment in a viewer. Labels that one surface encloses are one segment."""
        names = {value: [name] for value, name in self.labels.items() if value}
        for inner, outer in pairwise([[], *self.structures.values()]):
            shell = sorted(names.keys() & set(outer) - set(inner))
            if shell:
                names[shell[0]] += [names.pop(value)[0] for value in shell[1:]]
        return {" + ".join(parts): value for value, parts in names.items()}

    def as_segments(self, label: np.ndarray) -> np.ndarray:
        """Return label values with each replaced by that of its segment."""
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
        """Return a digest of all that fixes the predictions and their scores, or None until it can predict."""
        if not self.is_ready:
            return None
        calibrations = [checksum(file) for file in self._calibration_files() if file.is_file()]
        return digest([self._state(), self.options, calibrations])[:16]

    def calibration_for(self, model: Model) -> Calibration | None:
        """Return the first of the app's calibrations that is this model's, or else the one that its weights carry."""
        for file in filter(Path.is_file, self._calibration_files()):
            calibration = Calibration.read(file)
            if not calibration.differences(model.calibration_key()):
                return calibration
            logger.info("%s is passed over, since it is the calibration of other weights, members or settings.", file)
        return model.calibration

    def _calibration_files(self) -> list[Path]:
        return [self.own_calibration, self.given_calibration]


@dataclass(frozen=True)
class ServedBundle(ServedModel):
    """The bundle in ``folder/model/name``. ``folder/inference.json`` and ``folder/train.json`` are its overlays.

    Attributes:
        channels: names of the input channels of a bundle of ours. None marks someone else's bundle.
        checkpoint: weights that are tried in place of the served ones.
    """

    channels: list[str] | None
    checkpoint: Path | None = None

    @property
    def root(self) -> Path:
        return self.folder / "model" / self.name

    @property
    def weights(self) -> Path:
        return self.checkpoint or self.root / "models" / "model.pt"

    @property
    def is_ours(self) -> bool:
        return self.channels is not None

    @property
    def is_ready(self) -> bool:
        return self.weights.exists()

    @cached_property
    def kind(self) -> Kind | None:
        """Return the kind of a bundle of ours, or None. Before the first training only its config states that."""
        if not self.is_ours or self.weights.exists():
            return read_spec(self.weights).kind if self.is_ours else None
        stated = self.parser("train")["spec"]
        # The stroke bundle's is an expression, since it follows from the data. An app without weights takes volumes.
        return stated["kind"] if stated.get("kind") in RECIPES else kind_of_early_settings(stated["settings"])

    @property
    def why_no_training(self) -> str:
        if not self.config_files("train"):
            return "This bundle has no configs/train.json or .yaml. Add one to the app's copy of it."
        if self._is_ensemble:
            return "An ensemble is served from files that a training would not replace. Train its members one by one."
        return ""

    @property
    def own_calibration(self) -> Path:
        return self.folder / "calibrations" / f"{checksum(self.weights)[:16]}.json"

    @property
    def _is_ensemble(self) -> bool:
        return "load_ensemble" in str(self.overlay("inference"))

    @cached_property
    def structures(self) -> Mapping[str, Sequence[int]]:
        if self.kind not in ("mesh", "contour"):
            return {}
        if self.weights.exists():
            return read_spec(self.weights).recipe.structures
        parser = self.parser("train")
        parser["source"] = self.source([])
        return dict(parser.get_parsed_content("structures"))

    def source(self, cases: list[Case]) -> LabelledCases:
        # A config evaluates the text in a dict or list that starts with $ or @, and leaves other objects alone.
        return LabelledCases(self.folder, cases, list(self.channels or ()), UserDict(self.labels))

    def open(self) -> Model:
        """Open the model anew, which costs little beside the samples and never leaves old weights in use."""
        configs = BundleConfigs(self.root, self.config_files("inference")[1:])
        min_dice, weights = self.overlay("inference").get("uq_min_dice"), None if self._is_ensemble else self.weights
        model = open_model(configs, **OpeningOptions(min_dice=min_dice, checkpoint=weights) | self.options)
        assert isinstance(model, Model)
        if self.is_ours and model.labels != self.labels:
            raise InputError(
                f"{self.weights}: has the labels {dict(model.labels)}, but the app has {self.labels}. "
                "Write another app for these weights, with --checkpoint."
            )
        return model

    def to_calibrate(self, cases: Sequence[Case]) -> Assignment:
        model = self.open()
        known = sections_by_patient(cases, model.split)
        return Assignment(model, [case for case in cases if known.get(case.name) not in ("training", "validation")])

    def config_files(self, kind: str) -> list[Path]:
        """Return the bundle's "inference" or "train" config and the app's overlay, or nothing if it has none."""
        own = [path for end in ConfigParser.suffixes if (path := self.root / "configs" / f"{kind}.{end}").is_file()]
        overlay = self.folder / f"{kind}.json"
        return [own[0], overlay] if own and overlay.is_file() else own[:1]

    def parser(self, kind: str) -> ConfigParser:
        parser, metadata = ConfigParser(read_configs(*self.config_files(kind))), self.root / "configs" / "metadata.json"
        parser["_meta_"] = read_configs(metadata) if metadata.is_file() else {}
        parser["bundle_root"] = str(self.root)
        if "device" not in self.overlay(kind):
            as_text = "torch.device" not in str(parser.get("device", "torch.device"))
            parser["device"] = str(default_device()) if as_text else default_device()
        return parser

    def overlay(self, kind: str) -> Config:
        files = self.config_files(kind)
        return read_configs(files[1]) if len(files) > 1 else {}

    def _state(self) -> object:
        return [checksum(file) for file in (self.weights, *self.config_files("inference"))]

    def _calibration_files(self) -> list[Path]:
        named = [self.overlay("inference").get(name) for name in ("calibration", "uq_calibration")]
        return [*super()._calibration_files(), *(self.folder / name for name in named if isinstance(name, str))]

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Let the configs import the bundle's ``scripts``."""
        sys.path.insert(0, str(self.root))
        try:
            yield
        finally:
            sys.path.remove(str(self.root))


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
        return self._with_own_labels(super().to_predict(image))

    def assign_together(self, images: Iterable[str]) -> dict[str, Assignment]:
        """Search a folder of saved predictions once for all images, since each search lists the whole folder."""
        try:
            opened = self.open()
            if isinstance(opened, Model):
                return {}
            together = self._with_own_labels(opened.cases_to_predict(list(images)))
        except Exception:
            # An archive may raise anything. The image at fault gets the message when it is assigned alone.
            return {}
        return {str(case.images[0]): Assignment(together.model, [case]) for case in together.cases}

    def _with_own_labels(self, assignment: Assignment) -> Assignment:
        """Return the assignment, unless its model has other labels than the app."""
        found = {value: name for value, name in assignment.model.labels.items() if value}
        if found and found != {value: name for value, name in self.labels.items() if value}:
            raise InputError(
                f"{self.path}: has the labels {found}, but the app has {self.labels}. Write another app for it, and "
                "name the labels of saved predictions with --labels."
            )
        return assignment

    def to_calibrate(self, cases: Sequence[Case]) -> Assignment:
        # Under the names by which the model knows them, since an nnU-Net must tell its training cases from new ones.
        images = [str(case.images[0]) for case in cases]
        together = self.assign_together(images)
        names = [(together.get(image) or self.to_predict(image)).cases[0].name for image in images]
        named = [replace(case, name=name, patient=patient_of(case)) for name, case in zip(names, cases, strict=True)]
        return self.open().cases_to_calibrate(named, None)

    def _state(self) -> object:
        # By size and time, since reading every fold or prediction at each request would take seconds.
        others = map(Path, ensure_tuple(self.options.get("checkpoint") or ())) if is_bundle(self.path) else ()
        files = {file for root in (self.path, *others) for file in (root, *root.rglob("*")) if file.suffix != ".pyc"}
        return {str(file): file_stamp(str(file)) for file in files if file.is_file()}


@lru_cache(maxsize=1)
def _open_once(path: Path, options: str, _state: str) -> OpenedModel:
    """An nnU-Net takes seconds to open, so it is kept until its files change."""
    return open_model(path, **json.loads(options))
