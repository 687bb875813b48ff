"""What our bundles' configs call to work in MONAI Label's own monaibundle app."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.config import PathLike
from monai.transforms import Compose, Transform

from monai_uq.base.errors import InputError
from monai_uq.calibration.document import Calibration
from monai_uq.label.datastore import train_on_datastore
from monai_uq.label.prediction import plain_scores
from monai_uq.label.served import ServedBundle
from monai_uq.label.writing import describe_bundle
from monai_uq.models.bundled import BundledModel
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.way_back import steps_of
from monai_uq.training.weights import read_spec
from monai_uq.transforms.items import result_of
from monai_uq.upstream import launch
from monai_uq.workflow.runner import measure


class ServeLabeld(Transform):
    """Measure a prediction without saving it, and leave the label in "pred" and the scores in "result".

    The stock app prefers a config's ``post_transforms`` to its ``postprocessing``, and nothing else reads that id.

    Args:
        postprocessing: a bundle's model, or a chain of our transforms that measures.
        checkpoint: the served weights. After a training that app reloads their tensors, but not their calibration.
    """

    def __init__(self, postprocessing: BundledModel | Callable, checkpoint: PathLike) -> None:
        self.postprocessing, self.checkpoint = postprocessing, checkpoint

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        calibration = Calibration.of_weights(read_spec(self.checkpoint).calibration)
        if isinstance(self.postprocessing, BundledModel):
            prediction, measuring = self.postprocessing.prediction_of(data), self.postprocessing.measuring
        else:
            steps = [step for step in steps_of(self.postprocessing) if not hasattr(step, "output_dir")]
            chained = result_of(Compose(steps)(data))
            prediction, measuring = chained.prediction, getattr(chained, "measuring", Measuring())
        result = measure({}, prediction, calibration, measuring)
        label: Any = result.map("seg")
        return {
            **data,
            "seg": label.cpu(),
            "pred": label[0].cpu().short(),
            "result": {"scores": plain_scores(result.row)},
        }


def train_for_stock_app() -> None:
    """If the stock app is running this config, train as our app does, in place of the config's run.

    That app only swaps in its lists of files. It does not say which segment is which, would leave the voxel size and
    shape model to be derived from phantoms, and with Slicer's empty run id evaluates the whole config.
    """
    callers = [frame.f_locals for frame in launch.callers()]
    if any(isinstance(names.get("bundle"), ServedBundle) for names in callers):
        return
    if any("monailabel_train.json" in str(names.get("config_file")) for names in callers):
        raise InputError("In MONAI Label's monaibundle app this bundle trains in one process. Turn off multi_gpu.")
    asked = (
        names for names in callers if "datastore" in names and type(names.get("self")).__name__ == "BundleTrainTask"
    )
    task = next(asked, None)
    if task is None:
        return
    root = Path(task["self"].bundle_path).resolve()
    bundle = describe_bundle(ServedBundle(root.parents[1], root.name, {}, None))
    train_on_datastore(bundle, task["datastore"], task["request"])
    workflow = next(names["self"] for names in callers if isinstance(names.get("self"), ConfigWorkflow))
    workflow.parser["trained"], workflow.run_id = [], "trained"
