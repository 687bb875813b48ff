"""An ensemble's own training cases, each predicted by the one fold that never saw it."""

from collections.abc import Callable, Mapping
from pathlib import Path

from monai.data import MetaTensor

from monai_uq.base.settings import CalibrationKey
from monai_uq.cases.case import Case
from monai_uq.models.model import Model, Scan
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.prediction import Prediction


class HeldOutModel(Model):
    """Sends each case to its fold. It has the ensemble's key, so that its calibration applies to the ensemble.

    Args:
        ensemble: of all folds, which share their labels and their preprocessing.
        fold_of: by a case's name, the model that has neither trained nor validated on its patient.
    """

    predictions = "cross-validation"

    def __init__(self, ensemble: Model, fold_of: Mapping[str, Model]) -> None:
        self.ensemble, self.fold_of = ensemble, fold_of
        self.description = f"{next(iter(fold_of.values())).description}, each case by the fold that held it out"
        self.options, self.labels, self.maps = ensemble.options, ensemble.labels, ensemble.maps
        self.channels, self.num_channels = ensemble.channels, ensemble.num_channels
        self.device, self.seed, self.mixed_precision = ensemble.device, ensemble.seed, ensemble.mixed_precision
        self.predicts_surfaces = ensemble.predicts_surfaces

    def load(self, case: Case) -> Scan:
        return self.fold_of[case.name].load(case)

    def predict(self, scan: Scan) -> Prediction:
        prediction = self.fold_of[scan.case.name].predict(scan)
        prediction.key = prediction.key | self.calibration_key()
        return prediction

    def calibration_key(self) -> CalibrationKey:
        return self.ensemble.calibration_key()

    def changed(self, scan: Scan, change: Callable[[MetaTensor], MetaTensor]) -> Scan:
        return self.ensemble.changed(scan, change)

    def settings(self) -> dict[str, object]:
        return self.ensemble.settings() | {"predictions": self.predictions}

    def truth(self, scan: Scan, prediction: Prediction) -> Truth:
        return self.ensemble.truth(scan, prediction)

    def truth_of_case(self, case: Case, prediction: Prediction) -> Truth:
        return self.ensemble.truth_of_case(case, prediction)

    def check_output_dir(self, folder: Path) -> None:
        self.ensemble.check_output_dir(folder)

    def check(self, case: Case) -> None:
        self.ensemble.check(case)
