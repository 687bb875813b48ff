"""What our bundles' configs call to work in MONAI Label's own monaibundle app."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.config import PathLike
from monai.transforms import Transform

from monai_uq.base.errors import InputError
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.label.datastore import train_on_datastore
from monai_uq.label.prediction import plain_scores
from monai_uq.label.served import ServedBundle
from monai_uq.label.writing import describe_bundle
from monai_uq.prediction.way_back import steps_of
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.training.weights import read_spec
from monai_uq.upstream import launch

_CALIBRATIONS = {SegmentationCalibration: "segmentation", SurfaceCalibration: "surface"}


class ServeLabeld(Transform):
    """Run a postprocessing without its savers, and leave the label in "pred" and the scores in "result".

    The stock app prefers a config's ``post_transforms`` to its ``postprocessing``, and nothing else reads that id.

    Args:
        checkpoint: the served weights. After a training that app reloads their tensors, but not their calibration.
    """

    def __init__(self, postprocessing: Callable, checkpoint: PathLike) -> None:
        self.steps: list[Any] = [step for step in steps_of(postprocessing) if not hasattr(step, "output_dir")]
        self.checkpoint = checkpoint

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item, calibrations = dict(data), read_spec(self.checkpoint).calibration
        for step in self.steps:
            if (kind := type(getattr(step, "calibration", None))) in _CALIBRATIONS:
                step.calibration = kind(**calibrations.get(_CALIBRATIONS[kind], {}))
            item = step(item)
        label = item["seg"].cpu()
        return {**data, "seg": label, "pred": label[0].short(), "result": {"scores": plain_scores(item["row"])}}


def train_for_stock_app() -> None:
    """If the stock app is running this config, train as our app does, in place of the config's run.

    That app only swaps in its lists of files. It does not say which segment is which, would leave the voxel size and
    shape model to be derived from phantoms, and with Slicer's empty run id evaluates the whole config.
    """
    callers = [frame.f_locals for frame in launch.callers()]
    if any(isinstance(it.get("bundle"), ServedBundle) for it in callers):
        return
    if any("monailabel_train.json" in str(it.get("config_file")) for it in callers):
        raise InputError("In MONAI Label's monaibundle app this bundle trains in one process. Turn off multi_gpu.")
    asked = (it for it in callers if "datastore" in it and type(it.get("self")).__name__ == "BundleTrainTask")
    if (task := next(asked, None)) is None:
        return
    root = Path(task["self"].bundle_path).resolve()
    bundle = describe_bundle(ServedBundle(root.parents[1], root.name, {}, None))
    train_on_datastore(bundle, task["datastore"], task["request"])
    workflow = next(it["self"] for it in callers if isinstance(it.get("self"), ConfigWorkflow))
    workflow.parser["trained"], workflow.run_id = [], "trained"
