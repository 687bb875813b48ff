"""The bundle's work, under MONAI Label's interfaces."""

import os
import tempfile
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from monai_uq.base.errors import InputError
from monai_uq.io.images import read_image
from monai_uq.label.bands import BANDS, EDGES, find_bands
from monai_uq.label.datastore import train_on_datastore
from monai_uq.label.files import LABEL_ENDINGS, write_label
from monai_uq.label.prediction import ServedCase
from monai_uq.label.ranking import STRATEGIES, ScoreBook, file_stamp
from monai_uq.label.served import ServedBundle
from monai_uq.label.training import Training
from monai_uq.label.training_config import default_epochs

_SERVED_AT = "uq_served_at"


class Predictor:
    """Keeps the latest prediction, since an annotator asks for a case's label and then for its bands."""

    def __init__(self, bundle: ServedBundle) -> None:
        self.bundle = bundle
        self._latest: tuple[Any, ServedCase] | None = None

    def __call__(self, image: str) -> ServedCase:
        version = self.bundle.version()
        if version is None:
            raise InputError(f"{self.bundle.name} has no weights yet. Submit a few labels, then train.")
        key = (version, image, file_stamp(image))
        if self._latest is None or self._latest[0] != key:
            self._latest = key, ServedCase(self.bundle, image)
        return self._latest[1]


class SegmentsTask(InferTask):
    """Serves the segments numbered 1, 2 and so on, since Slicer names them by place."""

    def __init__(self, predictor: Predictor, names: list[str], description: str, config: dict | None = None) -> None:
        labels = {name: number for number, name in enumerate(names, start=1)}
        super().__init__(InferType.SEGMENTATION, labels, 3, description, config)
        self.predictor = predictor

    def is_valid(self) -> bool:
        return self.predictor.bundle.weights.exists()

    def get_path(self, validate: bool = True) -> str | None:
        return str(self.predictor.bundle.weights) if self.is_valid() or not validate else None

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        ending = request.get("result_extension") or ".nii.gz"
        if ending not in LABEL_ENDINGS:
            raise InputError(f"result_extension is {ending!r}, but must be one of: {', '.join(LABEL_ENDINGS)}.")
        prediction = self.predictor(request["image"])
        segments = self.segments(prediction, request)
        # The server removes this file once it is sent.
        handle, name = tempfile.mkstemp(suffix=ending)
        os.close(handle)
        write_label(segments, Path(name), are_bands=tuple(self.labels) == BANDS)
        return name, {"label_names": self.labels, "scores": prediction.scores, "model_version": prediction.version}

    @abstractmethod
    def segments(self, prediction: ServedCase, request: dict[str, Any]) -> MetaTensor:
        """(1, X, Y, Z), on the image's grid."""


class LabelTask(SegmentsTask):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor, list(predictor.bundle.segments), "The label, with the case's scores in the JSON")

    def segments(self, prediction: ServedCase, request: dict[str, Any]) -> MetaTensor:
        label, values = prediction.label(), torch.tensor([0, *prediction.bundle.segments.values()])
        return MetaTensor(torch.bucketize(label.as_tensor().contiguous(), values), meta=label.meta)


class BandsTask(SegmentsTask):
    def __init__(self, predictor: Predictor) -> None:
        description = "Where the label is uncertain. Remove these segments before you submit"
        super().__init__(predictor, list(BANDS), description, {"uncertainty": list(EDGES)})

    def segments(self, prediction: ServedCase, request: dict[str, Any]) -> MetaTensor:
        bands = find_bands(prediction, str(request.get("uncertainty", "total")))
        return MetaTensor(torch.from_numpy(bands[None]), meta=read_image(prediction.image).meta)


class UncertaintyScoring(ScoringMethod):
    def __init__(self, book: ScoreBook) -> None:
        super().__init__(
            "Confidence and epistemic uncertainty of the unlabelled cases that these weights have not seen"
        )
        self.book = book

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        return self.book.renew(datastore.get_unlabeled_images, datastore.get_image_uri)


class UncertaintyStrategy(Strategy):
    def __init__(self, book: ScoreBook, name: str) -> None:
        super().__init__(STRATEGIES[name])
        self.book, self.name = book, name

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any] | None:
        waiting = {case: _last_served(datastore.get_image_info(case)) for case in datastore.get_unlabeled_images()}
        case = self.book.choose(waiting, self.name)
        if case is None:
            return None
        # The server records whole seconds, which cannot tell quick requests apart.
        datastore.update_image_info(case, {_SERVED_AT: time.time()})
        record = self.book.read(case)
        why = {"reason": record["scores"]["reason"]} if "reason" in record.get("scores", {}) else {}
        return {"id": case} | why | {key: record[key] for key in ("scores", "error", "model_version") if key in record}


class BundleTraining(TrainTask):
    def __init__(self, bundle: ServedBundle) -> None:
        super().__init__(f"Train {bundle.name} on the submitted labels")
        self.bundle = bundle
        self._config = {"max_epochs": default_epochs(bundle), "pretrained": True, "val_split": 0.2}

    def config(self) -> dict[str, Any]:
        return self._config

    def stats(self) -> dict[str, Any]:
        return Training(self.bundle).stats()

    def __call__(self, request: dict[str, Any], datastore: Any) -> dict[str, Any]:
        return train_on_datastore(self.bundle, datastore, request)


def _last_served(info: dict[str, Any]) -> float:
    by_others = [served.get("ts", 0) for name, served in info.get("strategy", {}).items() if name not in STRATEGIES]
    return max([info.get(_SERVED_AT, 0), *by_others])
