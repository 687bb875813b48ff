"""The bundle that an app serves: its files, its labels and its weights."""

import hashlib
import json
import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from monai.bundle import ConfigParser

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.processes import default_device
from monai_uq.calibration.document import Calibration
from monai_uq.calibration.key import MODEL
from monai_uq.cases.case import LabelledCases
from monai_uq.models.bundle_configs import BundleConfigs, read_configs
from monai_uq.models.model import Model
from monai_uq.models.opening import open_bundle
from monai_uq.training.weights import read_spec

FORMAT_VERSION = 1
SETTINGS = "app.json"


@dataclass(frozen=True)
class ServedBundle:
    """The bundle in ``folder/model/name``. ``folder/inference.json`` and ``folder/train.json`` are its overlays.

    Attributes:
        labels: name of each label value, background included.
        channels: names of the input channels of a bundle of ours. None marks someone else's bundle.
    """

    folder: Path
    name: str
    labels: dict[int, str]
    channels: list[str] | None

    @classmethod
    def of_app(cls, folder: Path) -> Self:
        path = folder / SETTINGS
        try:
            settings = json.loads(path.read_bytes())
            version = settings["format_version"]
            if version <= FORMAT_VERSION:
                labels = dict(sorted((int(value), name) for value, name in settings["labels"].items()))
                return cls(folder.resolve(), settings["bundle"], labels, settings["channels"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: cannot be read ({error!r}). Write the app with monai-uq label-app.") from error
        raise InputError(f"{path}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")

    @property
    def root(self) -> Path:
        return self.folder / "model" / self.name

    @property
    def weights(self) -> Path:
        return self.root / "models" / "model.pt"

    @property
    def is_ours(self) -> bool:
        return self.channels is not None

    @property
    def can_train(self) -> bool:
        """An ensemble is served from files that a training would not replace."""
        return bool(self.config_files("train")) and "load_ensemble" not in str(self.overlay("inference"))

    @cached_property
    def structures(self) -> dict[str, list[int]]:
        """The label values inside each contour or mesh. Empty for a bundle that labels voxels."""
        if not self.is_ours or "structures" not in (parser := self.parser("train")):
            return {}
        if self.weights.exists():
            return read_spec(self.weights).settings["structures"]
        parser["source"] = self.source([])
        return dict(parser.get_parsed_content("structures"))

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

    def source(self, cases: list[dict[str, Any]]) -> LabelledCases:
        # A config evaluates the text in a dict or list that starts with $ or @, and leaves other objects alone.
        labels: Any = UserDict(self.labels)
        return LabelledCases(self.folder, cases, list(self.channels or ()), labels)

    def open(self, weights: Path) -> tuple[Model, Calibration | None]:
        """The model with these weights, and their calibration."""
        configs = BundleConfigs(self.root, self.config_files("inference")[1:])
        is_ensemble = "load_ensemble" in str(self.overlay("inference"))
        model = open_bundle(configs, **({} if is_ensemble else {"checkpoint": weights}))
        if self.is_ours and model.labels != self.labels:
            raise InputError(
                f"{weights}: has the labels {dict(model.labels)}, but the app has {self.labels}. "
                "Write another app for these weights, with --checkpoint."
            )
        if self.overlay("inference").get("uq_min_dice") is not None:
            model.measuring = replace(model.measuring, min_dice=self.overlay("inference")["uq_min_dice"])
        named = [self.overlay("inference").get(name) for name in ("calibration", "uq_calibration")]
        files = [self.calibration_of(weights), *(self.folder / name for name in named if isinstance(name, str))]
        for file in filter(Path.is_file, files):
            calibration = Calibration.read(file)
            # One that the overlay names is out of date after a training.
            if calibration.fit.key[MODEL] == model.calibration_key()[MODEL]:
                return model, calibration
        return model, model.calibration

    def calibration_of(self, weights: Path) -> Path:
        """Where the calibration of someone else's weights is kept."""
        return self.folder / "calibrations" / f"{checksum(weights)[:16]}.json"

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

    def version(self) -> str | None:
        """A digest of the weights and the inference configs, which fix the predictions. None without weights."""
        if not self.weights.exists():
            return None
        checksums = map(checksum, (self.weights, *self.config_files("inference")))
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Let the configs import the bundle's ``scripts``."""
        sys.path.insert(0, str(self.root))
        try:
            yield
        finally:
            sys.path.remove(str(self.root))
