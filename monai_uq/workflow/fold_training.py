"""Training the folds of a cross-validation through a bundle's own train.json."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path

import monai.bundle
import torch

from monai_uq.base.errors import InputError, find_input_error
from monai_uq.cases.case import Case, by_name
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.runs.record import read_record
from monai_uq.training.label_survey import LabelSurvey
from monai_uq.training.members import lists_exactly
from monai_uq.training.splits import Split
from monai_uq.training.weights import read_checkpoint, read_spec

logger = logging.getLogger(__name__)

_SET_FOR_EACH_FOLD = ("dataset_dir", "output_dir", "fold", "resume", "test_cases")
# These do not change what a fold learns, or show in its split.
_NOT_COMPARED = {*_SET_FOR_EACH_FOLD, "device", "num_workers", "cache_rate", "amp", "test_fraction"}


class FoldTraining:
    """The folds ``fold_K`` of ``output_dir``. Making it reads the data and deals the patients, and writes nothing.

    Args:
        config: a bundle's ``train.json``.
        overrides: of its values. Fold K has the seed ``seed`` + K.

    Attributes:
        splits: of each fold.
        held_out: the cases that each fold neither trains nor validates on.
        cases: all of those, which are all but the ``test`` cases.
    """

    def __init__(
        self, config: Path, data: Path, output_dir: Path, num_folds: int, overrides: Mapping[str, object]
    ) -> None:
        if not (isinstance(num_folds, int) and num_folds >= 2):
            raise InputError(f"num_folds is {num_folds!r}, but must be a whole number of at least 2.")
        if not config.is_file() or "fold" not in (configs := BundleConfigs(config)).parser:
            raise InputError(f"{config}: is missing, or has no fold. Copy the bundle anew with monai-uq copy-bundle.")
        self._configs, self._data, self._given = configs, data, {**overrides, "num_folds": num_folds}
        self._require_known(overrides)
        self._overrides = ({"test_fraction": 0} if "test_fraction" in configs.parser else {}) | self._given
        configs.parser.update(self._overrides)
        configs.set_value("dataset_dir", str(data))
        # So that the data are read once, and not for each fold.
        source = "source" if "source" in configs.parser else "cases"
        configs.set_value(source, configs.build_id(source))
        self.folders = [output_dir / f"fold_{fold}" for fold in range(num_folds)]
        self.splits = [self._split_of(fold) for fold in range(num_folds)]
        # The stroke bundle has no other test cases than those of its fold.
        section = "calibration" if "calibration" in self.splits[0] else "test"
        self.held_out = [split[section] for split in self.splits]
        self.test: list[Case] = [] if section == "test" else self.splits[0]["test"]
        self.cases = by_name([case for cases in self.held_out for case in cases])

    def labels(self) -> dict[int, str]:
        """Return the name of each label value."""
        return {int(value): name for value, name in self._configs.build_id("spec::labels").items()}

    def unfinished(self) -> list[int]:
        """Return the folds that are still to be trained. Those of other data or other settings are refused."""
        folds = [fold for fold in range(len(self.folders)) if not self._is_finished(fold)]
        for fold, folder in enumerate(self.folders):
            for path in filter(Path.exists, (folder / "model.pt", folder / "last.pt")):
                if not lists_exactly(read_spec(path).split, self.splits[fold]):
                    raise InputError(
                        f"{folder}: was trained on other data, or with another split or number of folds. Repeat the "
                        "data and options that it was made with, or choose another --output_dir."
                    )
                self._require_same_settings(fold, must_match_defaults=bool(folds))
        return folds

    def train(self) -> None:
        """Train each fold that is not finished, from where it stopped."""
        folds = self.unfinished()
        shared = self._shared_values() if folds else {}
        for fold, folder in enumerate(self.folders):
            logger.info("%s %s.", folder, "is being trained" if fold in folds else "is finished, and is kept")
            if fold in folds:
                own = {"fold": fold, "seed": self._seed_of(fold), "resume": (folder / "last.pt").exists()}
                self._run(self._overrides | shared | own | {"dataset_dir": str(self._data), "output_dir": str(folder)})

    def _require_known(self, overrides: Mapping[str, object]) -> None:
        known = self._configs.parser.get()
        for name in overrides:
            if name in _SET_FOR_EACH_FOLD:
                raise InputError(f"A cross-validation sets {name} itself. Leave it out.")
            if name not in known:
                meant = get_close_matches(name, known, 1)
                fix = f"Did you mean {meant[0]}?" if meant else "Leave it out."
                raise InputError(f"{self._configs.path}: has no setting {name!r}. {fix}")

    def _split_of(self, fold: int) -> Split:
        self._configs.set_value("fold", fold)
        return self._configs.build_id("drawn_split")

    def _seed_of(self, fold: int) -> int:
        return self._configs.build_id("seed") + fold

    def _is_finished(self, fold: int) -> bool:
        folder = self.folders[fold]
        if not (folder / "model.pt").exists():
            return False
        if read_record(folder / "training_run.json").get("status") == "finished":
            return True
        # It may have been stopped between its last epoch and its record.
        last = folder / "last.pt"
        return last.exists() and read_checkpoint(last)["epoch"] >= self._configs.build_id("max_epochs")

    def _require_same_settings(self, fold: int, must_match_defaults: bool) -> None:
        """Compare the values that were given. If more folds are to be trained, the config's own must match too."""
        recorded = read_record(self.folders[fold] / "training_run.json").get("settings", {})
        asked = self._configs.parser.get() if must_match_defaults else self._given
        for name in sorted((asked.keys() & recorded.keys()) - _NOT_COMPARED):
            value = self._seed_of(fold) if name == "seed" else asked[name]
            text = json.dumps(value, default=str)
            is_plain = not any(mark in text for mark in ('"$', '"@', '"%'))
            if is_plain and json.loads(text) != recorded[name]:
                raise InputError(
                    f"{self.folders[fold]}: was trained with {name} {recorded[name]}, not {value}. Repeat the options "
                    "that it was made with, or choose another --output_dir."
                )

    def _shared_values(self) -> dict[str, object]:
        """Return what a training derives from its own cases, derived from those of all folds, which must agree."""
        configs, shared = self._configs, dict[str, object]()
        configs.set_value("split", {"training": self.cases})
        if "spacing" in configs.parser:
            shared["spacing"] = configs.build_id("spacing")
        if "survey" in configs.parser:
            kind = f"{LabelSurvey.__module__}.{LabelSurvey.__name__}"
            shared["survey"] = {"_target_": kind, **asdict(configs.build_id("survey"))}
        return shared

    def _run(self, overrides: Mapping[str, object]) -> None:
        # MONAI's runner drops a None.
        values = {name: "$None" if value is None else value for name, value in overrides.items()}
        cudnn = torch.backends.cudnn
        kernels = cudnn.deterministic, cudnn.benchmark
        try:
            # The bundle's logging.conf would replace the handlers of the program that has called us.
            monai.bundle.run(config_file=str(self._configs.path), logging_file=False, **values)  # type: ignore[arg-type]
        except Exception as error:  # MONAI buries the message under errors of its own.
            if cause := find_input_error(error):
                raise InputError(str(cause)) from error
            raise
        finally:
            cudnn.deterministic, cudnn.benchmark = kernels
