"""The model's work, under MONAI Label's interfaces."""

import os
import tempfile
import time
from abc import abstractmethod
from pathlib import Path

import torch
from monai.data import MetaTensor
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from monai_uq.base.errors import InputError
from monai_uq.label.calibrating import Calibrating
from monai_uq.label.datastore import calibrate_on_datastore, train_on_datastore
from monai_uq.label.files import ResultFormat, blank_study, file_stamp, write_label
from monai_uq.label.prediction import BANDS, EDGES, ServedCase, find_bands
from monai_uq.label.ranking import STRATEGIES, ScoreBook
from monai_uq.label.served import ServedBundle, ServedModel
from monai_uq.label.training import Training, default_epochs
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL
from monai_uq.upstream.untyped import LabelJson

_SERVED_AT = "uq_served_at"


class Predictor:
    """Keeps the latest prediction, since an annotator asks for a case's label and then for its bands."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self._latest: tuple[object, ServedCase] | None = None

    def __call__(self, image: str) -> ServedCase:
        version = self.served.version()
        if version is None:
            raise InputError(f"{self.served.name} has no weights yet. Submit a few labels, then train.")
        key = (version, image, file_stamp(image))
        if self._latest is None or self._latest[0] != key:
            self._latest = key, ServedCase(self.served, image, version)
        return self._latest[1]


class SegmentsTask(InferTask):
    """Serves the segments numbered 1, 2 and so on, since Slicer names them by place."""

    def __init__(self, predictor: Predictor, names: list[str], description: str, config: dict | None = None) -> None:
        labels = {name: number for number, name in enumerate(names, start=1)}
        super().__init__(InferType.SEGMENTATION, labels, 3, description, config)
        self.predictor = predictor

    def is_valid(self) -> bool:
        return self.predictor.served.is_ready

    def get_path(self, validate: bool = True) -> str | None:
        served = self.predictor.served
        return str(served.weights) if isinstance(served, ServedBundle) and (served.is_ready or not validate) else None

    def __call__(self, request: LabelJson) -> tuple[str, dict[str, object]]:
        asked = ResultFormat.of_request(request, len(self.labels))
        prediction = self.predictor(request["image"])
        segments = self.segments(prediction, request)
        # The server removes this file once it is sent.
        handle, name = tempfile.mkstemp(suffix=asked.ending)
        os.close(handle)
        write_label(
            segments, Path(name), are_bands=tuple(self.labels) == BANDS, dtype=asked.dtype, compress=asked.compress
        )
        return name, {"label_names": self.labels, "scores": prediction.scores, "model_version": prediction.version}

    @abstractmethod
    def segments(self, prediction: ServedCase, request: LabelJson) -> MetaTensor:
        """Return the numbers of the segments (1, X, Y, Z), on the image's grid."""


class LabelTask(SegmentsTask):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor, list(predictor.served.segments), "The label, with the case's scores in the JSON")

    def segments(self, prediction: ServedCase, request: LabelJson) -> MetaTensor:
        label, values = prediction.label(), torch.tensor([0, *prediction.served.segments.values()])
        return MetaTensor(torch.bucketize(label.as_tensor().contiguous(), values), meta=label.meta)


class BandsTask(SegmentsTask):
    def __init__(self, predictor: Predictor) -> None:
        description = "Where the label is uncertain. Remove these segments before you submit"
        super().__init__(predictor, list(BANDS), description, {"uncertainty": list(EDGES)})

    def segments(self, prediction: ServedCase, request: LabelJson) -> MetaTensor:
        bands = find_bands(prediction, str(request.get("uncertainty", "total")))
        return MetaTensor(torch.from_numpy(bands[None]), meta=blank_study(prediction.image).meta)


class UncertaintyScoring(ScoringMethod):
    def __init__(self, book: ScoreBook) -> None:
        super().__init__("Confidence and epistemic uncertainty of the unlabelled cases that this model has not scored")
        self.book = book

    def __call__(self, request: LabelJson, datastore: Datastore) -> dict[str, object]:
        return self.book.renew(datastore.get_unlabeled_images, datastore.get_image_uri)


class UncertaintyStrategy(Strategy):
    def __init__(self, book: ScoreBook, name: str) -> None:
        super().__init__(STRATEGIES[name])
        self.book, self.name = book, name

    def __call__(self, request: LabelJson, datastore: Datastore) -> dict[str, object] | None:
        waiting = {case: _last_served(datastore.get_image_info(case)) for case in datastore.get_unlabeled_images()}
        case = self.book.choose(waiting, self.name)
        if case is None:
            return None
        # The server records whole seconds, which cannot tell quick requests apart.
        datastore.update_image_info(case, {_SERVED_AT: time.time()})
        outcome = self.book.read(case)
        told = {"scores": outcome.scores, "error": outcome.error, "model_version": outcome.model_version}
        why = {"reason": outcome.scores["reason"]} if "reason" in outcome.scores else {}
        return {"id": case, **why, **{name: part for name, part in told.items() if part}}


class BundleTraining(TrainTask):
    def __init__(self, bundle: ServedBundle) -> None:
        super().__init__(f"Train {bundle.name} on the submitted labels")
        self.bundle = bundle
        self._config = {"max_epochs": default_epochs(bundle), "pretrained": True, "val_split": 0.2}

    def config(self) -> dict[str, float]:
        return self._config

    def stats(self) -> dict[str, object]:
        return Training(self.bundle).progress.stats()

    def __call__(self, request: LabelJson, datastore: Datastore) -> dict[str, object]:
        return train_on_datastore(self.bundle, datastore, request)


class ModelCalibration(TrainTask):
    """A trainer, since that is what a viewer can start and watch."""

    def __init__(self, served: ServedModel) -> None:
        super().__init__(f"Calibrate {served.name} on the submitted patients whom no training has seen")
        self.served = served

    def config(self) -> dict[str, float]:
        return {"level": INTERVAL_LEVEL}

    def stats(self) -> dict[str, object]:
        return Calibrating(self.served).progress.stats()

    def __call__(self, request: LabelJson, datastore: Datastore) -> dict[str, object]:
        return calibrate_on_datastore(self.served, datastore, request)


def _last_served(info: LabelJson) -> float:
    by_others = [served.get("ts", 0) for name, served in info.get("strategy", {}).items() if name not in STRATEGIES]
    return max([info.get(_SERVED_AT, 0), *by_others])
