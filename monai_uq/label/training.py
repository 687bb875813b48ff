"""Training a served bundle on submitted labels, through its own config."""

import logging
import math
import shutil
import time
from collections import UserDict, UserList
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.bundle import ConfigParser

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path
from monai_uq.cases.case import Case, by_name
from monai_uq.cases.patients import group_by_patient, patient_of
from monai_uq.io.images import read_image
from monai_uq.io.writer import new_file
from monai_uq.label.calibrating import Progress, calibrate_weights, spare_for_calibration
from monai_uq.label.prediction import ServedCase
from monai_uq.label.ranking import shuffled_place
from monai_uq.label.served import ServedBundle
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.training.members import Members, moved_to, section_by_name
from monai_uq.training.recipes import MeshRecipe, SurfaceRecipe
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import load_weights, read_spec
from monai_uq.upstream.untyped import Made

logger = logging.getLogger(__name__)

Split = Mapping[str, list[Case]]

_EPOCH_IDS = ("train::trainer::max_epochs", "max_epochs", "epochs", "num_epochs")
# A handful of cases would otherwise make an epoch of one or two steps.
_MIN_STEPS_PER_EPOCH = 20
_FINE_TUNING_RATE = 0.1


class Training:
    """Trains in a folder of its own, and replaces the served weights only if the new ones do no worse in validation.

    The weights that are then not served go to ``weights/NAME`` in the app.
    """

    def __init__(self, bundle: ServedBundle) -> None:
        self.bundle, self.progress = bundle, Progress(bundle)
        # It is removed after each run, so it has a name that no folder of the user's has.
        self._work = self.progress.path.with_name(f".monai_uq_{bundle.name}")

    def __call__(
        self, cases: Sequence[Case], max_epochs: int, val_split: float = 0.2, pretrained: bool = True, **notes: object
    ) -> dict[str, object]:
        """Train on labelled cases. ``notes`` are added to the stats, which are returned."""
        with self.progress.running(max(max_epochs, 1)), self.bundle.importable():
            self.progress.update(**notes)
            shutil.rmtree(self._work, ignore_errors=True)
            try:
                self._run(cases, max_epochs, val_split, pretrained and self.bundle.is_ready)
            finally:
                shutil.rmtree(self._work, ignore_errors=True)
        return self.progress.read()

    def _run(self, cases: Sequence[Case], max_epochs: int, val_split: float, fine_tunes: bool) -> None:
        seen = self.progress.seen_cases()
        split = self._split(cases, max_epochs, val_split, self._seen(cases, seen) if fine_tunes else ())
        learnt = {name: split[name] for name in ("training", "validation")}
        weights = self._train(learnt, max_epochs, fine_tunes)
        trained = replace(self.bundle, checkpoint=weights)
        # Weights that cannot predict are never served.
        ServedCase(trained, str(split["training"][0].images[0]))
        dices = self._compare(trained, split["validation"])
        is_served = dices.get("new", 1) >= dices.get("served", 0)
        outcome: dict[str, object] = {"new_weights_served": is_served, "validation_dice": dices}
        if is_served:
            weights, why_not = calibrate_weights(trained, split["calibration"], self._work / "calibration")
            outcome |= {"calibrated": not why_not} | ({"uncalibrated_because": why_not} if why_not else {})
            # Before the weights are served, so that a run killed in between cannot let these cases calibrate them.
            names = {case.name for part in learnt.values() for case in part}
            self.progress.update(seen_cases=sorted({*seen, *names}))
        self._publish(weights, is_served)
        outcome |= {f"{section}_cases": [case.name for case in own] for section, own in split.items()}
        self.progress.update(**outcome, model_version=self.bundle.version())

    def _seen(self, cases: Sequence[Case], in_this_app: Sequence[str]) -> set[str]:
        """Return the cases that have trained or chosen the served weights."""
        split = read_spec(self.bundle.weights).split if self.bundle.is_ours else {}
        sections = sections_by_patient(cases, split)
        return {*in_this_app, *(name for name, section in sections.items() if section in ("training", "validation"))}

    def _split(
        self, cases: Sequence[Case], max_epochs: int, val_split: float, seen: Collection[str]
    ) -> dict[str, list[Case]]:
        if not cases:
            raise InputError("No case has a usable label. Submit one, or mend those under skipped in the train_stats.")
        if max_epochs < 1 or not val_split < 1:
            raise InputError(f"max_epochs is {max_epochs} and val_split {val_split}. Give at least 1, and below 1.")
        # By name alone, so that a patient stays on their side as more are labelled.
        patients = sorted(group_by_patient(cases), key=lambda patient: shuffled_place(patient_of(patient[0])))
        count = sum(shuffled_place(patient_of(patient[0])) < val_split for patient in patients)
        count = min(max(count, int(val_split > 0)), len(patients) - 1)
        spared = spare_for_calibration(patients[count:], seen)
        training = [patient for patient in patients[count:] if patient not in spared]
        sections = {"training": training, "validation": patients[:count], "calibration": spared}
        return {name: by_name([case for patient in own for case in patient]) for name, own in sections.items()}

    def _compare(self, trained: ServedBundle, cases: Sequence[Case]) -> dict[str, float]:
        """Return the mean Dice of the "new" and the "served" weights on the cases, if both can be scored."""
        if not cases or not self.bundle.is_ready:
            return {}
        dices: dict[str, list[float]] = {"new": [], "served": []}
        for case in cases:
            truth = self.bundle.as_segments(read_image(case.labels[0]).numpy())
            for name, bundle in (("new", trained), ("served", self.bundle)):
                label = ServedCase(bundle, str(case.images[0])).label().numpy()
                dices[name] += [dice(label == value, truth == value) for value in self.bundle.segments.values()]
        return {name: mean_of_defined(values) for name, values in dices.items()}

    def _train(self, split: dict[str, list[Case]], max_epochs: int, fine_tune: bool) -> Path:
        parser, weights = configure_training(self.bundle, split, max_epochs, fine_tune, self._work)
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

    def _report(self, trainer: Engine, validator: Made) -> None:
        progress: dict[str, object] = {"epoch": trainer.state.epoch}
        if validator is not None and validator.state.best_metric_epoch != -1:
            name, best = validator.state.key_metric_name, float(validator.state.best_metric)
            progress["validation"] = {name: best if math.isfinite(best) else None}
            # Slicer shows this one as an accuracy.
            if "loss" not in name and 0 <= best <= 1:
                progress["best_metric"] = best
        self.progress.update(**progress)

    def _publish(self, weights: Path, is_served: bool) -> None:
        if not is_served:
            kept = self.bundle.folder / "weights" / self.bundle.name / f"{time.strftime('%Y%m%d_%H%M%S')}_not_served.pt"
            with new_file(kept) as partial:
                shutil.copyfile(weights, partial)
            logger.info("The served weights do better on the validation cases, and stay. The new ones are in %s.", kept)
            return
        version = self.bundle.version()
        if version:
            name = f"{time.strftime('%Y%m%d_%H%M%S')}_{version}.pt"
            with new_file(self.bundle.folder / "weights" / self.bundle.name / name) as partial:
                shutil.copyfile(self.bundle.weights, partial)
        # The one file of the user's that is replaced, which is what they have asked for. Its copy was made above.
        with atomic_path(self.bundle.weights) as partial:
            shutil.copyfile(weights, partial)
        logger.info("The new weights are served from %s.", self.bundle.weights)


def default_epochs(bundle: ServedBundle) -> int:
    parser = bundle.parser("train")
    return next((epochs for name in _EPOCH_IDS if type(epochs := parser.get(name)) is int), 50)


def configure_training(
    bundle: ServedBundle, split: Split, max_epochs: int, fine_tune: bool, work: Path
) -> tuple[ConfigParser, Path]:
    """Return the config, and the file under ``work`` to which it saves its weights."""
    parser = bundle.parser("train")
    parser.update({name: max_epochs for name in _EPOCH_IDS if name in parser})
    if not bundle.is_ours:
        _configure_foreign(parser, bundle, split, work)
        return parser, work / "models" / "model.pt"
    # Objects that a config does not look into, since a case may be named "$x" or "@x".
    source = bundle.source([*split["training"], *split["validation"]])
    parser.update({"source": source, "labels": source.labels, "split": UserDict(split)})
    parser.update({"output_dir": str(work), "resume": False})
    if parser.get("steps_per_epoch", 0) is None:
        steps = len(split["training"]) // parser.get_parsed_content("batch_size")
        parser["steps_per_epoch"] = max(steps, _MIN_STEPS_PER_EPOCH)
    if fine_tune:
        _continue_from_weights(parser, bundle, split)
    parser.parse(reset=True)
    return parser, work / "model.pt"


def _continue_from_weights(parser: ConfigParser, bundle: ServedBundle, split: Split) -> None:
    """The network, its voxel size and its shape model stay those of the weights. Their calibration is dropped."""
    spec = read_spec(bundle.weights)
    parser["spec"] = replace(spec, split=_merged(spec.split, split), calibration={})
    # By reference: text from a weights file must not become part of a config, which would run it.
    for name in (spec.settings.keys() & parser.get().keys()) - {"network"}:
        parser[name] = f"$@spec.settings['{name}']"
    recipe = spec.recipe
    if isinstance(recipe, SurfaceRecipe):
        parser["network_options"] = "$@spec.settings['network']"
        parser["shape_model"] = "$monai_uq.ShapeModel(**@spec.settings['shape_model'])"
    if isinstance(recipe, MeshRecipe):
        # Each makes four faces of one, starting from an icosahedron's 20.
        parser["subdivisions"] = round(math.log((recipe.shape_model["num_vertices"] - 2) / 10, 4))
    if "learning_rate" not in bundle.overlay("train"):
        parser["learning_rate"] = _FINE_TUNING_RATE * parser["learning_rate"]


def _configure_foreign(parser: ConfigParser, bundle: ServedBundle, split: Split, work: Path) -> None:
    missing = [name for name in ("train::trainer", "train::dataset::data") if name not in parser]
    if missing:
        raise InputError(f"{bundle.config_files('train')[0]}: has no {missing[0]}, which the app needs. Add it.")
    # It writes under bundle_root, so that is a copy, without the weights that it will make.
    shutil.copytree(bundle.root, work, ignore=shutil.ignore_patterns("model.pt"))
    parser["bundle_root"] = str(work)
    folders = {"ckpt_dir": work / "models", "output_dir": work / "eval"}
    parser.update({name: str(folder) for name, folder in folders.items() if name in parser})
    for name, section in (("train::dataset::data", "training"), ("validate::dataset::data", "validation")):
        if name in parser:
            parser[name] = UserList(
                {"image": str(case.images[0]), "label": str(case.labels[0])} for case in split[section]
            )


def _merged(before: Members, now: Split) -> dict[str, list[str]]:
    """Return the sections of fine-tuned weights. A case that either run trained on is a training case."""
    earlier = section_by_name(now["validation"], before)
    validation = [case for case in now["validation"] if earlier.get(case.name) != "training"]
    return moved_to("training", now["training"], moved_to("validation", validation, before))
