"""Training a served bundle on submitted labels, through its own config."""

import json
import logging
import shutil
import time
from collections import UserDict, UserList
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from ignite.engine import Events
from monai.bundle import ConfigParser

from monai_uq.data.cases import Case
from monai_uq.errors import InputError
from monai_uq.files import atomic_path
from monai_uq.label.prediction import Prediction
from monai_uq.label.ranking import describe_error, shuffled_place
from monai_uq.label.served import ServedBundle
from monai_uq.networks.weights import load_weights, read_spec

logger = logging.getLogger(__name__)

_EPOCH_IDS = ("max_epochs", "epochs", "num_epochs")
# A handful of cases would otherwise make an epoch of one or two steps.
_MIN_STEPS_PER_EPOCH = 20
_FINE_TUNING_RATE = 0.1


class Training:
    """Trains in a folder of its own, and replaces the served weights only once the new ones have made a prediction.

    The weights that they replace go to ``weights/NAME`` in the app.
    """

    def __init__(self, bundle: ServedBundle) -> None:
        self.bundle = bundle
        self._work = bundle.folder / "training" / bundle.name
        self._stats_path = self._work.with_name(f"{bundle.name}.json")

    def default_epochs(self) -> int:
        parser = self.bundle.parser("train")
        return next(
            (it for name in ("train::trainer::max_epochs", *_EPOCH_IDS) if type(it := parser.get(name)) is int), 50
        )

    def stats(self) -> dict[str, Any]:
        """The progress of the latest run, under the names that 3D Slicer reads."""
        return json.loads(self._stats_path.read_bytes()) if self._stats_path.exists() else {}

    def __call__(
        self, cases: Sequence[Case], max_epochs: int, val_split: float = 0.2, pretrained: bool = True, **notes: Any
    ) -> dict[str, Any]:
        """Train on cases with "case", "image" and "label". ``notes`` are added to the stats, which are returned."""
        self._work.parent.mkdir(exist_ok=True)
        try:
            lock = FileLock(self._work.with_name(f"{self.bundle.name}.lock")).acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"{self.bundle.root}: is being trained already. Wait, or stop that run.") from error
        with lock, self.bundle.importable():
            start = time.monotonic()
            self._write_stats({"status": "running", "epoch": 0, "total_epochs": max(max_epochs, 1), **notes})
            shutil.rmtree(self._work, ignore_errors=True)
            try:
                split = self._split(cases, max_epochs, val_split)
                weights = self._train(split, max_epochs, pretrained and self.bundle.weights.exists())
                Prediction(self.bundle, split["validation"][0]["image"], weights)
                self._publish(weights)
            except Exception as error:
                self._write_stats(self.stats() | {"status": "failed", "error": describe_error(error)})
                raise
            finally:
                shutil.rmtree(self._work, ignore_errors=True)
            outcome = {"status": "done", "total_time": f"{time.monotonic() - start:.0f} s"}
            names = {f"{section}_cases": [case["case"] for case in cases] for section, cases in split.items()}
            self._write_stats(self.stats() | outcome | names | {"model_version": self.bundle.version()})
            return self.stats()

    def _split(self, cases: Sequence[Case], max_epochs: int, val_split: float) -> dict[str, list[Case]]:
        if not cases:
            raise InputError("No case has a usable label. Submit one first.")
        if max_epochs < 1 or not val_split < 1:
            raise InputError(f"max_epochs is {max_epochs} and val_split {val_split}. Give at least 1, and below 1.")
        # By name alone, so that a case stays on its side as more are labelled.
        validation = [case for case in cases if shuffled_place(case["case"]) < val_split]
        training = [case for case in cases if case not in validation]
        if not (training and validation):
            logger.warning("No case is set aside: validation uses the training cases, and flatters.")
            training = validation = list(cases)
        return {"training": training, "validation": validation}

    def _train(self, split: dict[str, list[Case]], max_epochs: int, fine_tune: bool) -> Path:
        parser = self.bundle.parser("train")
        parser.update({name: max_epochs for name in (*_EPOCH_IDS, "train::trainer::max_epochs") if name in parser})
        weights = (self._configure_ours if self.bundle.is_ours else self._configure_foreign)(parser, split, fine_tune)
        if "initialize" in parser:
            parser.get_parsed_content("initialize")
        trainer = parser.get_parsed_content("train::trainer")
        if fine_tune:
            load_weights(trainer.network, self.bundle.weights)
        validates = "validate::evaluator" in parser
        validator = parser.get_parsed_content("validate::evaluator") if validates else None
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._report, validator)
        trainer.run()
        if not all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values()):
            raise InputError("Training diverged: the weights are not finite. Lower the learning rate in train.json.")
        if not weights.exists():
            # A bundle that saves only after a validation has saved nothing in a short run.
            weights.parent.mkdir(parents=True, exist_ok=True)
            torch.save(trainer.network.state_dict(), weights)
        return weights

    def _configure_ours(self, parser: ConfigParser, split: dict[str, list[Case]], fine_tune: bool) -> Path:
        # Objects that a config does not look into, since a case may be named "$x" or "@x".
        source = self.bundle.source([*split["training"], *split["validation"]])
        parser.update({"source": source, "labels": source.labels, "split": UserDict(split)})
        parser.update({"output_dir": str(self._work), "resume": False})
        if parser.get("steps_per_epoch", 0) is None:
            steps = len(split["training"]) // parser.get_parsed_content("batch_size")
            parser["steps_per_epoch"] = max(steps, _MIN_STEPS_PER_EPOCH)
        if fine_tune:
            spec = read_spec(self.bundle.weights)
            # The network, its voxel size and its shape model stay those of the weights.
            ids = {"network": "network_options"}
            parser.update({ids.get(key, key): it for key, it in spec.settings.items()})
            if "shape_model" in spec.settings:
                parser["shape_model"] = {"_target_": "monai_uq.ShapeModel", **spec.settings["shape_model"]}
            if "learning_rate" not in self.bundle.overlay("train"):
                parser["learning_rate"] = _FINE_TUNING_RATE * parser["learning_rate"]
            parser["spec"] = replace(spec, split=_merged(spec.split, split), calibration={})
        parser.parse(reset=True)
        return self._work / "model.pt"

    def _configure_foreign(self, parser: ConfigParser, split: dict[str, list[Case]], fine_tune: bool) -> Path:
        if missing := [name for name in ("train::trainer", "train::dataset::data") if name not in parser]:
            raise InputError(f"{self.bundle.config_files('train')[0]}: has no {missing[0]}, which the app needs.")
        # It writes under bundle_root, so that is a copy, without the weights that it will make.
        shutil.copytree(self.bundle.root, self._work, ignore=shutil.ignore_patterns("model.pt"))
        parser["bundle_root"] = str(self._work)
        folders = {"ckpt_dir": self._work / "models", "output_dir": self._work / "eval"}
        parser.update({name: str(folder) for name, folder in folders.items() if name in parser})
        for name, section in (("train::dataset::data", "training"), ("validate::dataset::data", "validation")):
            if name in parser:
                parser[name] = UserList({key: case[key] for key in ("image", "label")} for case in split[section])
        return self._work / "models" / "model.pt"

    def _report(self, trainer: Any, validator: Any) -> None:
        progress = {"epoch": trainer.state.epoch}
        if validator is not None and validator.state.best_metric_epoch != -1:
            name, best = validator.state.key_metric_name, float(validator.state.best_metric)
            progress["validation"] = {name: best if best == best else None}
            # Slicer shows this one as an accuracy.
            if "loss" not in name and 0 <= best <= 1:
                progress["best_metric"] = best
        self._write_stats(self.stats() | progress)

    def _publish(self, weights: Path) -> None:
        if version := self.bundle.version():
            name = f"{time.strftime('%Y%m%d_%H%M%S')}_{version}.pt"
            with atomic_path(self.bundle.folder / "weights" / self.bundle.name / name) as partial:
                shutil.copyfile(self.bundle.weights, partial)
        with atomic_path(self.bundle.weights) as partial:
            shutil.copyfile(weights, partial)
        logger.info("The new weights are served from %s.", self.bundle.weights)

    def _write_stats(self, stats: dict[str, Any]) -> None:
        with atomic_path(self._stats_path) as partial:
            partial.write_text(json.dumps(stats, indent=1), encoding="utf-8")


def _merged(before: Mapping[str, list[str]], now: Mapping[str, list[Case]]) -> dict[str, list[str]]:
    """The sections of fine-tuned weights. A case that either run trained on is a training case."""
    section_of = {name: section for section, names in before.items() for name in names}
    section_of |= {case["case"]: "validation" for case in now["validation"]}
    section_of |= dict.fromkeys([*before.get("training", ()), *(case["case"] for case in now["training"])], "training")
    return {section: [name for name, it in section_of.items() if it == section] for section in {**before, **now}}
