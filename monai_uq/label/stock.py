"""What our bundles' configs call to work in MONAI Label's own monaibundle app."""

from pathlib import Path

from monai.bundle import ConfigWorkflow
from monai.config import PathLike
from monai.transforms import Transform

from monai_uq.assessment.judging import judge
from monai_uq.base.errors import InputError
from monai_uq.calibration.calibration import Calibration
from monai_uq.cases.case import Case
from monai_uq.label.datastore import train_on_datastore
from monai_uq.label.prediction import plain_scores
from monai_uq.label.served import ServedBundle
from monai_uq.label.writing import describe_bundle
from monai_uq.models.bundled import BundledModel
from monai_uq.models.model import Scan
from monai_uq.training.weights import read_spec
from monai_uq.upstream import launch
from monai_uq.upstream.untyped import Item, NewItem


class ServeLabeld(Transform):
    """Measure a prediction without saving it, and leave the label in "pred" and the scores in "result".

    The stock app prefers a config's ``post_transforms`` to its ``postprocessing``, and nothing else reads that id.

    Args:
        model: that of the bundle's config.
        checkpoint: the served weights. After a training that app reloads their tensors, but not their calibration.
    """

    def __init__(self, model: BundledModel, checkpoint: PathLike) -> None:
        # That app loads the file's own tensors into the network, and so predicts with one fold.
        self.model, self.checkpoint = model.first_fold(), checkpoint

    def __call__(self, data: Item) -> NewItem:
        calibration = Calibration.of_weights(read_spec(self.checkpoint).calibration)
        result = judge(
            Scan(Case("case"), data["image"]), self.model.prediction_of(data), calibration, self.model.options
        )
        label = result.map("seg")
        assert label is not None
        return {
            **data,
            "seg": label,
            "pred": label[0].short(),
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
