"""Reading what a bundle's configs say."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError, describe_error, find_input_error
from monai_uq.base.processes import default_device
from monai_uq.training.weights import only_weights_loaded
from monai_uq.upstream.untyped import Config, Made


def is_bundle(path: Path) -> bool:
    """Return whether this is a bundle's folder, or a config."""
    if path.is_file():
        return path.suffix[1:] in ConfigParser.suffixes and path.name not in ("plans.json", "dataset.json")
    return _find_config(path / "configs", "inference") is not None


class BundleConfigs:
    """The one reader of a bundle's inference config, ours or anyone's.

    Args:
        bundle: its folder, or its inference config.
        overlays: configs that are merged after it.
    """

    def __init__(self, bundle: Path, overlays: Sequence[Path] = ()) -> None:
        found = bundle if bundle.is_file() else _find_config(bundle / "configs", "inference")
        if found is None:
            raise InputError(f"{bundle}: holds no configs/inference.json or .yaml. Give a bundle, or its config file.")
        self.path, self.overlays = found.resolve(), list(overlays)
        self.root = self.path.parents[1] if self.path.parent.name == "configs" else self.path.parent
        self.parser = ConfigParser(read_configs(self.path, *overlays))
        metadata = _find_config(self.path.parent, "metadata")
        self.parser["_meta_"] = self.metadata = read_configs(metadata) if metadata else {}
        self.is_ours = bool(re.search(r"monai_uq\.read_(ensemble_)?spec", str(self.parser.get("spec"))))
        self.parser.resolve_macro_and_relative_ids()
        self._values: dict[str, object] = {}
        if "bundle_root" in self.parser:
            self.set_value("bundle_root", str(self.root))
        self._stated_device = self.parser.get("device", "torch.device")
        # An inspection predicts nothing, so its machine needs no GPU.
        self.choose_device("cpu")

    def with_overlay(self, overlay: Path) -> "BundleConfigs":
        return BundleConfigs(self.path, [*self.overlays, overlay])

    def set_value(self, name: str, value: object) -> None:
        """Override a top-level id. The value is never read as config, whatever characters it holds."""
        self._values[name] = value
        self.parser.update({name: f"$_given[{name!r}]"})
        self.parser.globals["_given"] = self._values

    def choose_device(self, device: torch.device | str | None) -> torch.device:
        """Set the config's "device": the given one, or that of an overlay, or the best."""
        overlaid = [config["device"] for config in map(read_configs, self.overlays) if "device" in config]
        if device is None and overlaid:
            device = ConfigParser({"device": overlaid[-1]}).get_parsed_content("device")
        chosen = torch.device(device or default_device())
        if "device" in self.parser:
            self.set_value("device", chosen if "(" in str(self._stated_device) else str(chosen))
        return chosen

    @cached_property
    def evaluator_id(self) -> str:
        parts = {"val_data_loader", "network"}
        ids = [name for name, config in find_components(self.parser.get()) if parts <= set(config)]
        if len(ids) != 1:
            raise InputError(
                f"{self.path}: has {len(ids)} evaluators with a network and a val_data_loader, but we need one. "
                "Give its network and transforms to monai_uq.open_model: see docs/drop-in.md."
            )
        return ids[0]

    @property
    def evaluator(self) -> Config:
        return self.parser[self.evaluator_id]

    def has_usual_evaluator(self) -> bool:
        """Return whether it is MONAI's own ``SupervisedEvaluator``, over a plain data set."""
        dataset = self.parser.get(self.follow(f"{self.follow(f'{self.evaluator_id}::val_data_loader')}::dataset"))
        kinds = [
            str(config.get("_target_")).rpartition(".")[2]
            for config in (self.evaluator, dataset)
            if isinstance(config, dict)
        ]
        return kinds in (["SupervisedEvaluator", "Dataset"], ["SupervisedEvaluator", "CacheDataset"])

    def build_preprocessing(self) -> Callable | None:
        name = self.preprocessing_id()
        return self.build_id(name) if name else None

    def steps(self, name: str) -> list[str | Config]:
        """Return the config of each step of an id such as "initialize"."""
        steps = self.parser.get(name, [])
        return steps if isinstance(steps, list) else []

    def text_of(self, part: str) -> str:
        """Return the config of the evaluator's ``part``, with all that it refers to."""
        return self.text_of_id(f"{self.evaluator_id}::{part}")

    def text_of_id(self, name: str) -> str:
        text = str(self.parser.get(name))
        return " ".join([text, *(self.text_of_id(other) for other in set(re.findall(r"@(\w+)", text)) - {name})])

    def build(self, part: str) -> Made:
        """Return the object that the evaluator is given as ``part``, or None. This runs the config's code."""
        return self.build_id(f"{self.evaluator_id}::{part}") if part in self.evaluator else None

    def build_id(self, name: str) -> Made:
        _forget_other_scripts(self.root)
        sys.path.insert(0, str(self.root))
        # Importing a bundle's scripts would write bytecode into it.
        dont_write, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            with only_weights_loaded():
                return self.parser.get_parsed_content(name)
        except Exception as error:  # The config's own code may raise anything.
            known = find_input_error(error)
            if known:
                raise known from None
            raise InputError(
                f"{self.path}: {self.follow(name)} cannot be built ({describe_error(error)}). "
                "Make the bundle run by itself first, with the packages that it needs."
            ) from error
        finally:
            sys.dont_write_bytecode = dont_write
            sys.path.remove(str(self.root))

    def follow(self, name: str) -> str:
        """Return the id at the end of a chain of references."""
        while found := re.fullmatch(r"\$?@([\w:#]+)", str(self.parser.get(name))):
            name = found[1].replace("#", "::")
        return name

    def moved(self, part: str, holder: str) -> Config | str | None:
        """Return the config of the evaluator's ``part``, with its references to itself pointing at ``holder::part``."""
        text = json.dumps(self.evaluator.get(part))
        return json.loads(text.replace(f"@{self.evaluator_id}::{part}::", f"@{holder}::{part}::"))

    def without_own_weights(self) -> dict[str, bool]:
        """Return overrides that keep the bundle from loading weights, by the zoo's switch or in a list of handlers."""
        loaders = [
            name
            for name, config in find_components(self.parser.get())
            if str(config["_target_"]).endswith("CheckpointLoader")
        ]
        listed = {f"{name}::_disabled_": True for name in loaders if name.rpartition("::")[2].isdigit()}
        return listed | ({"load_pretrain": False} if "load_pretrain" in self.parser else {})

    def preprocessing_id(self) -> str | None:
        name = f"{self.evaluator_id}::val_data_loader"
        for part in ("dataset", "transform"):
            name = f"{self.follow(name)}::{part}"
        return self.follow(name) if name in self.parser else None

    def run_id(self) -> str:
        """Return the id that runs the evaluator: "run" in most bundles, but not in all."""
        runs = [
            name
            for name, value in self.parser.get().items()
            if f"@{self.evaluator_id}.run(" in str(value).replace("#", "::")
        ]
        return "run" if "run" in self.parser or not runs else runs[0]

    def tensor_format(self, side: str) -> Config:
        """Return the metadata of the network's first of "inputs" or "outputs"."""
        return next(iter(self.metadata.get("network_data_format", {}).get(side, {}).values()), {})

    def channel_names(self, side: str) -> dict[int, str]:
        """Return the name of each channel of the network's first of "inputs" or "outputs"."""
        names = self.tensor_format(side).get("channel_def", {})
        return dict(sorted((int(key), str(name)) for key, name in names.items() if str(key).isdigit()))

    def training_flips(self, spatial_dims: int) -> list[int] | None:
        """Return the network's spatial axes that the training config flips, or None if that cannot be told."""
        try:
            training = read_configs(_find_config(self.path.parent, "train") or self.path.with_name("train.json"))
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


def _forget_other_scripts(root: Path) -> None:
    """Every bundle calls its package "scripts", so one process must not keep another bundle's."""
    folders = list(getattr(sys.modules.get("scripts"), "__path__", ()))
    if (root / "scripts").is_dir() and str(root / "scripts") not in folders:
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]


def _find_config(folder: Path, name: str) -> Path | None:
    return next((path for end in ConfigParser.suffixes if (path := folder / f"{name}.{end}").is_file()), None)


def read_configs(*paths: Path) -> Config:
    """Read the configs, and merge them as MONAI's runner does."""
    try:
        # An overlay cannot be merged into nothing.
        return dict(
            ConfigParser.load_config_files(list(map(str, paths)))
            if paths[1:]
            else ConfigParser.load_config_file(paths[0])
        )
    except Exception as error:  # JSON, YAML and MONAI each have their own.
        files = " or ".join(map(str, paths))
        raise InputError(f"{files}: is no config that MONAI can read ({error}). Mend it first.") from error


def find_components(config: object, name: str = "") -> Iterator[tuple[str, dict]]:
    if isinstance(config, dict) and "_target_" in config:
        yield name, config
    if isinstance(config, dict | list):
        for key, child in config.items() if isinstance(config, dict) else enumerate(config):
            yield from find_components(child, f"{name}::{key}" if name else str(key))
