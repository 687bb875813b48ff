"""The app that ``monai-uq label-app`` writes a folder for."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from urllib.parse import urlencode

import psutil
from fastapi import HTTPException
from monailabel.config import settings
from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import Datastore
from monailabel.tasks.activelearning.random import Random
from monailabel.utils.async_tasks.utils import background_executors, processes, stop_background_task

from monai_uq._version import __version__
from monai_uq.base.errors import InputError, find_input_error
from monai_uq.io.marks import mark_of
from monai_uq.label.archive import open_archive
from monai_uq.label.datastore import FINAL, convert_submissions, find_image
from monai_uq.label.prediction import MAPS
from monai_uq.label.ranking import STRATEGIES, ScoreBook
from monai_uq.label.served import ServedBundle
from monai_uq.label.tasks import (
    BandsTask,
    BundleTraining,
    LabelTask,
    ModelCalibration,
    Predictor,
    SegmentsTask,
    UncertaintyScoring,
    UncertaintyStrategy,
)
from monai_uq.label.writing import read_app
from monai_uq.upstream.untyped import LabelJson

# The server's routes call these directly.
_OF_THE_DATASTORE = (
    *("add_image", "get_image_uri", "get_image_info", "update_image_info", "remove_image"),
    *("save_label", "get_label_uri", "get_label_info", "remove_label", "datalist", "status"),
)
# The server's process ID, which its children inherit.
_SERVER = "MONAI_UQ_LABEL_SERVER"


class _Refusal(HTTPException, InputError):
    """A reply to the viewer, and still an InputError to our own code, which calls the same datastore."""

    def __str__(self) -> str:
        return str(self.detail)


def _explained(function: Callable) -> Callable:
    """Send the message of an InputError to the viewer. MONAI Label answers any other error with a bare 500."""

    @wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except HTTPException:
            raise
        except Exception as error:
            cause = find_input_error(error)
            if cause:
                raise _Refusal(422, str(cause)) from error
            raise

    return call


class UncertaintyApp(MONAILabelApp):
    """Serves a model's labels and uncertainty, orders the cases for review, and learns from the submitted ones."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        follow_server()
        self.served = read_app(Path(app_dir))
        self.predictor, self.book = Predictor(self.served), ScoreBook(self.served)
        # Batch inference uses threads, which would share the random state.
        self._inferring = threading.Lock()
        description = "Segmentation with uncertainty. Research software, not a medical device."
        if self.served.why_no_training:
            description += f" There is no training. {self.served.why_no_training}"
        super().__init__(
            app_dir,
            studies,
            conf,
            name=f"monai_uq: {self.served.name}",
            description=description,
            version=__version__,
            # Slicer makes a segment of each, so the bands are not among them.
            labels=list(self.served.segments),
        )

    def init_datastore(self) -> Datastore:
        datastore = super().init_datastore()
        convert_submissions(datastore, self.served)
        for name in _OF_THE_DATASTORE:
            setattr(datastore, name, _explained(getattr(datastore, name)))
        return datastore

    def init_remote_datastore(self) -> Datastore:
        if settings.MONAI_LABEL_DATASTORE.lower() in ("xnat", "dsa"):
            return super().init_remote_datastore()
        return open_archive(self.studies, self.served, self.conf)

    def init_infers(self) -> dict[str, SegmentsTask]:
        return {"segmentation": LabelTask(self.predictor), "uncertainty": BandsTask(self.predictor)}

    def init_trainers(self) -> Mapping[str, BundleTraining | ModelCalibration]:
        calibration = {"calibration": ModelCalibration(self.served)}
        if isinstance(self.served, ServedBundle) and not self.served.why_no_training:
            # Slicer shows the progress of the first.
            return {"segmentation": BundleTraining(self.served), **calibration}
        return calibration

    def init_strategies(self) -> dict[str, UncertaintyStrategy | Random]:
        return {name: UncertaintyStrategy(self.book, name) for name in STRATEGIES} | {"random": Random()}

    def init_scoring_methods(self) -> dict[str, UncertaintyScoring]:
        return {"uncertainty": UncertaintyScoring(self.book)}

    def on_init_complete(self) -> None:
        # Only the server gets here, and it starts its first child next.
        stop_children_on_signals()
        super().on_init_complete()

    @_explained
    def infer(self, request: LabelJson, datastore: Datastore | None = None) -> LabelJson:
        """Also store the scores and float maps of an image of the studies, and give the maps' addresses."""
        if request.get("model") not in self._infers:
            raise InputError(f"There is no model {request.get('model')!r}. Choose one of: {', '.join(self._infers)}.")
        datastore, case = datastore or self.datastore(), request["image"]
        if request.get("save_label") and request.get("label_tag") == FINAL and datastore.get_label_uri(case, FINAL):
            raise InputError(f"{case}: has a final label, which a prediction never replaces. Choose another label_tag.")
        with self._inferring:
            # An uploaded file has no place in the datastore.
            maps = {} if Path(case).exists() else self._store_prediction(case, datastore)
            result = super().infer(request, datastore)
        result["params"]["maps"] = maps
        return result

    @_explained
    def train(self, request: LabelJson) -> LabelJson:
        if request.get("model") not in self._trainers:
            cause = self.served.why_no_training or f"There is no trainer {request.get('model')!r}."
            raise InputError(f"{cause} The app's trainers are: {', '.join(self._trainers)}.")
        return super().train(request)

    @_explained
    def next_sample(self, request: LabelJson) -> LabelJson:
        return super().next_sample(request)

    def async_scoring(self, method: str | None, params: LabelJson | None = None) -> LabelJson:
        # Asked for after every next sample. A process takes seconds to start, and a running one sees new weights.
        if processes("scoring") or not self.book.outdated(self.datastore().get_unlabeled_images()):
            return {}
        return super().async_scoring(method, params)

    def _store_prediction(self, case: str, datastore: Datastore) -> dict[str, str]:
        for name in MAPS:
            stored = datastore.get_label_uri(case, f"uq_{name}")
            if stored and Path(stored).is_file() and not mark_of(Path(stored)):
                raise InputError(f"{stored}: is not an output of monai_uq, and one would replace it. Move it away.")
        prediction, addresses = self.predictor(find_image(datastore, case)), {}
        self.book.write(case, prediction.image, prediction.version, scores=prediction.scores)
        for name, path in prediction.maps.items():
            datastore.save_label(case, str(path), f"uq_{name}", {"model_version": prediction.version})
            addresses[name] = f"/datastore/label?{urlencode({'label': case, 'tag': f'uq_{name}'})}"
        return addresses


def stop_children_on_signals() -> None:
    """End the server's children when it is stopped. Call this once its own handlers are in place, which still run."""
    os.environ[_SERVER] = str(os.getpid())
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            earlier = signal.getsignal(number)
            if callable(earlier):
                signal.signal(number, partial(_on_signal, earlier))


def follow_server() -> None:
    """End this child when its server is killed with no time to stop it. In any other process, do nothing."""
    server = int(os.environ.get(_SERVER, os.getpid()))
    if server != os.getpid():
        threading.Thread(target=_end_after, args=[server], daemon=True).start()


def _on_signal(earlier: Callable, *arguments: object) -> None:
    # In a thread, since the code that the signal has interrupted may hold the lock of a queue.
    threading.Thread(target=_stop_children).start()
    earlier(*arguments)


def _stop_children() -> None:
    for kind, queue in list(background_executors.items()):
        queue.shutdown(wait=False, cancel_futures=True)
        with suppress(psutil.NoSuchProcess):
            stop_background_task(kind)


def _end_after(server_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_id)
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    own = psutil.Process()
    for process in (*own.children(recursive=True), own):
        with suppress(psutil.NoSuchProcess):
            process.kill()
