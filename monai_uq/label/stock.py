"""What our bundles' configs call to work in MONAI Label's own monaibundle app."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.transforms import Transform

from monai_uq.label.datastore import train_on_datastore
from monai_uq.label.prediction import plain_scores
from monai_uq.label.served import ServedBundle
from monai_uq.label.writing import describe_bundle
from monai_uq.transforms.inverse import steps_of


class ServeLabeld(Transform):
    """Run a postprocessing without its savers, and leave the label in "pred" and the scores in "result".

    The stock app prefers a config's ``post_transforms`` to its ``postprocessing``, and nothing else reads that id.
    """

    def __init__(self, postprocessing: Callable) -> None:
        self.steps = [step for step in steps_of(postprocessing) if not hasattr(step, "output_dir")]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = {"case": "case", **data}
        for step in self.steps:
            item = step(item)
        return {
            **data,
            "seg": item["seg"],
            "pred": item["seg"][0].short(),
            "result": {"scores": plain_scores(item["row"])},
        }


def train_for_stock_app() -> None:
    """If the stock app is running this config, train as our app does, in place of the config's run.

    That app only swaps in its lists of files. It does not say which segment is which, would leave the voxel size and
    shape model to be derived from phantoms, and with Slicer's empty run id evaluates the whole config.
    """
    callers = list(_callers())
    asked = (it for it in callers if {"request", "datastore"} <= it.keys() and hasattr(it.get("self"), "bundle_path"))
    if (task := next(asked, None)) is None or any(isinstance(it.get("bundle"), ServedBundle) for it in callers):
        return
    root = Path(task["self"].bundle_path).resolve()
    bundle = describe_bundle(ServedBundle(root.parents[1], root.name, {}, None))
    train_on_datastore(bundle, task["datastore"], task["request"])
    workflow = next(it["self"] for it in callers if isinstance(it.get("self"), ConfigWorkflow))
    workflow.parser["trained"], workflow.run_id = [], "trained"


def _callers() -> Iterator[Mapping[str, Any]]:
    """The local names of each function that led here. A config has no other way to see who runs it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_locals
