"""The bundle that an app serves: its files, its labels and its weights."""

import hashlib
import json
import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from monai.bundle import ConfigParser

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.processes import default_device
from monai_uq.cases.case import LabelledCases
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
            if (version := settings["format_version"]) <= FORMAT_VERSION:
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
            if shell := sorted(names.keys() & set(outer) - set(inner)):
                names[shell[0]] += [names.pop(value)[0] for value in shell[1:]]
        return {" + ".join(parts): value for value, parts in names.items()}

    def as_segments(self, label: np.ndarray) -> np.ndarray:
        """Label values with each replaced by that of its segment."""
        merged = label.copy()
        for inner, outer in pairwise([[], *self.structures.values()]):
            if shell := sorted(set(outer) - set(inner)):
                merged[np.isin(label, shell)] = shell[0]
        return merged

    def source(self, cases: list[dict[str, Any]]) -> LabelledCases:
        # A config evaluates the text in a dict or list that starts with $ or @, and leaves other objects alone.
        labels: Any = UserDict(self.labels)
        return LabelledCases(self.folder, cases, list(self.channels or ()), labels)

    def config_files(self, kind: str) -> list[Path]:
        """The bundle's "inference" or "train" config and the app's overlay. Empty if the bundle has none."""
        own = [path for end in ConfigParser.suffixes if (path := self.root / "configs" / f"{kind}.{end}").is_file()]
        overlay = self.folder / f"{kind}.json"
        return own and [own[0], *[overlay] * overlay.is_file()]

    def parser(self, kind: str) -> ConfigParser:
        parser, files = ConfigParser(), self.config_files(kind)
        try:
            parser.read_config([str(path) for path in files])
            if (metadata := self.root / "configs" / "metadata.json").is_file():
                parser.read_meta(str(metadata))
        except Exception as error:  # JSON, YAML and MONAI each have their own.
            raise InputError(f"{' or '.join(map(str, files))}: cannot be read ({error}). Mend it.") from error
        parser["bundle_root"] = str(self.root)
        if "device" not in self.overlay(kind):
            as_text = "torch.device" not in str(parser.get("device", "torch.device"))
            parser["device"] = str(default_device()) if as_text else default_device()
        return parser

    def overlay(self, kind: str) -> dict[str, Any]:
        files = self.config_files(kind)
        return ConfigParser.load_config_file(str(files[1])) if len(files) > 1 else {}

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
