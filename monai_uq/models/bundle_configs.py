"""Reading what a foreign bundle's configs say."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.cases.sides import names_a_side, without_side


class BundleConfigs:
    """A bundle's inference config, and the id of its evaluator.

    Args:
        bundle: its folder, or its inference config.
    """

    def __init__(self, bundle: Path) -> None:
        found = bundle if bundle.is_file() else _find_config(bundle / "configs", "inference")
        if found is None:
            raise InputError(f"{bundle}: holds no configs/inference.json or .yaml. Give a bundle, or its config file.")
        self.path = found.resolve()
        self.root = self.path.parents[1] if self.path.parent.name == "configs" else self.path.parent
        self.parser = ConfigParser(_read(self.path))
        self.metadata = _read(path) if (path := _find_config(self.path.parent, "metadata")) else {}
        self.parser["_meta_"] = self.metadata
        if "bundle_root" in self.parser:
            self.parser["bundle_root"] = str(self.root)
        if "device" in self.parser:
            # Nothing is predicted here, so the machine that inspects needs no GPU.
            self.parser["device"] = "$torch.device('cpu')" if "torch.device" in str(self.parser["device"]) else "cpu"
        self.parser.resolve_macro_and_relative_ids()
        parts = {"val_data_loader", "network"}
        ids = [name for name, config in find_components(self.parser.get()) if parts <= set(config)]
        if len(ids) != 1:
            raise InputError(
                f"{self.path}: has {len(ids)} evaluators with a network and a val_data_loader, but an overlay needs "
                "one. In other pipelines, wrap the inferer yourself: see docs/drop-in.md."
            )
        self.evaluator_id = ids[0]
        self.evaluator = self.parser[ids[0]]

    def build(self, part: str) -> Any:
        """The object that the evaluator is given as ``part``, or None. This runs the config's code."""
        return self.build_id(f"{self.evaluator_id}::{part}") if part in self.evaluator else None

    def build_id(self, name: str) -> Any:
        sys.path.insert(0, str(self.root))
        # Importing a bundle's scripts would write bytecode into it.
        dont_write, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            return self.parser.get_parsed_content(name)
        except Exception as error:  # The config's own code may raise anything.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise InputError(
                f"{self.path}: {self.follow(name)} cannot be built ({type(cause).__name__}: {cause}). "
                "Make the bundle run by itself first, with the packages that it needs."
            ) from error
        finally:
            sys.dont_write_bytecode = dont_write
            sys.path.remove(str(self.root))

    def follow(self, name: str) -> str:
        """The id at the end of a chain of references."""
        while found := re.fullmatch(r"\$?@([\w:#]+)", str(self.parser.get(name))):
            name = found[1].replace("#", "::")
        return name

    def moved(self, part: str, holder: str) -> Any:
        """The config of the evaluator's ``part``, with its references to itself pointing at ``holder::part``."""
        text = json.dumps(self.evaluator.get(part))
        return json.loads(text.replace(f"@{self.evaluator_id}::{part}::", f"@{holder}::{part}::"))

    def without_own_weights(self) -> dict[str, bool]:
        """Overrides that keep the bundle from loading weights, by the zoo's switch or in a list of handlers."""
        loaders = [
            name for name, it in find_components(self.parser.get()) if str(it["_target_"]).endswith("CheckpointLoader")
        ]
        listed = {f"{name}::_disabled_": True for name in loaders if name.rpartition("::")[2].isdigit()}
        return listed | ({"load_pretrain": False} if "load_pretrain" in self.parser else {})

    def preprocessing_id(self) -> str | None:
        name = f"{self.evaluator_id}::val_data_loader"
        for part in ("dataset", "transform"):
            name = f"{self.follow(name)}::{part}"
        return self.follow(name) if name in self.parser else None

    def run_id(self) -> str:
        """The id that runs the evaluator: "run" in most bundles, but not in all."""
        runs = [
            name
            for name, value in self.parser.get().items()
            if f"@{self.evaluator_id}.run(" in str(value).replace("#", "::")
        ]
        return "run" if "run" in self.parser or not runs else runs[0]

    def tensor_format(self, side: str) -> dict[str, Any]:
        """The metadata of the network's first of "inputs" or "outputs"."""
        return next(iter(self.metadata.get("network_data_format", {}).get(side, {}).values()), {})

    def sided_labels(self) -> dict[int, str]:
        """The output channels whose names say left or right."""
        names = {key: str(name) for key, name in self.tensor_format("outputs").get("channel_def", {}).items()}
        return {int(key): name for key, name in names.items() if str(key).isdigit() and names_a_side(name)}

    def label_pairs(self) -> list[list[int]]:
        """The channels whose names differ by left and right alone."""
        twins: dict[str, list[int]] = {}
        for channel, name in self.sided_labels().items():
            twins.setdefault(without_side(name), []).append(channel)
        return [channels for channels in twins.values() if len(channels) == 2]

    def training_flips(self, spatial_dims: int) -> list[int] | None:
        """The network's spatial axes that the training config flips, or None if that cannot be told."""
        try:
            training = _read(_find_config(self.path.parent, "train") or self.path.with_name("train.json"))
        except InputError:
            return None
        axes: set[int] = set()
        for _, config in find_components(training):
            kind, named = str(config["_target_"]).rpartition(".")[2], config.get("spatial_axis")
            if not kind.startswith(("RandFlip", "RandAxisFlip")) or config.get("_disabled_") or config.get("prob") == 0:
                continue
            if isinstance(named, str):
                return None
            if kind.startswith("RandAxisFlip"):
                axes.update(range(spatial_dims))
            # RandFlipd flips several axes only all at once, which does not teach each by itself.
            elif named is not None and len(ensure_tuple(named)) == 1:
                axes.add(ensure_tuple(named)[0] % spatial_dims)
        return sorted(axes)


def _find_config(folder: Path, name: str) -> Path | None:
    return next((path for end in ConfigParser.suffixes if (path := folder / f"{name}.{end}").is_file()), None)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(ConfigParser.load_config_file(path))
    except Exception as error:  # JSON, YAML and MONAI each have their own.
        raise InputError(f"{path}: is no config that MONAI can read ({error}). Mend it first.") from error


def find_components(config: Any, name: str = "") -> Iterator[tuple[str, dict]]:
    if isinstance(config, dict) and "_target_" in config:
        yield name, config
    if isinstance(config, dict | list):
        for key, child in config.items() if isinstance(config, dict) else enumerate(config):
            yield from find_components(child, f"{name}::{key}" if name else str(key))
