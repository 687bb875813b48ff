"""A bundle of which an app holds a copy: its files, its labels and its weights."""

import sys
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.processes import default_device
from monai_uq.cases.case import Case, LabelledCases
from monai_uq.label.served_model import ServedModel
from monai_uq.models.bundle_configs import BundleConfigs, read_configs
from monai_uq.models.model import Assignment, Model
from monai_uq.models.opening import open_model
from monai_uq.training.recipes import Kind, kind_of_early_settings
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import read_spec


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
        """That of a bundle of ours, which before the first training only its config states. None for any other."""
        if not self.is_ours or self.weights.exists():
            return read_spec(self.weights).kind if self.is_ours else None
        stated = self.parser("train")["spec"]
        return stated.get("kind") or kind_of_early_settings(stated["settings"])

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
        labels: Any = UserDict(self.labels)
        return LabelledCases(self.folder, cases, list(self.channels or ()), labels)

    def open(self) -> Model:
        """Anew each time, which costs little beside the samples and never leaves old weights in use."""
        configs = BundleConfigs(self.root, self.config_files("inference")[1:])
        options = {"min_dice": self.overlay("inference").get("uq_min_dice")} | self.options
        model = open_model(configs, checkpoint=None if self._is_ensemble else self.weights, **options)
        assert isinstance(model, Model)
        if self.is_ours and model.labels != self.labels:
            raise InputError(
                f"{self.weights}: has the labels {dict(model.labels)}, but the app has {self.labels}. "
                "Write another app for these weights, with --checkpoint."
            )
        return model

    def to_predict(self, image: str) -> Assignment:
        return Assignment(self.open(), [Case("case", (Path(image),))])

    def to_calibrate(self, cases: Sequence[Case], scratch: Path) -> Assignment:
        model = self.open()
        known = sections_by_patient(cases, model.split)
        return Assignment(model, [case for case in cases if known.get(case.name) not in ("training", "validation")])

    def config_files(self, kind: str) -> list[Path]:
        """The bundle's "inference" or "train" config and the app's overlay. Empty if the bundle has none."""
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

    def overlay(self, kind: str) -> dict[str, Any]:
        files = self.config_files(kind)
        return read_configs(files[1]) if len(files) > 1 else {}

    def _state(self) -> Any:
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
