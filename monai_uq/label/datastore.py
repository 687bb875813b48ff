"""Between MONAI Label's datastore and the training: checking labels on their way in, and again on their way out."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.utils import str2bool

from monai_uq.base.errors import InputError
from monai_uq.io.images import has_image_ending
from monai_uq.label.files import write_label
from monai_uq.label.served import ServedBundle
from monai_uq.label.submissions import CONVERTED, read_submission
from monai_uq.label.training import Training
from monai_uq.label.training_config import default_epochs
from monai_uq.transforms.loading import LoadCased

logger = logging.getLogger(__name__)

FINAL = "final"


def convert_submissions(datastore: Any, bundle: ServedBundle) -> None:
    """Make a datastore of any kind store final labels in the bundle's values, or refuse them and keep the old."""
    save = datastore.save_label

    def save_label(image_id: str, label_filename: str, label_tag: str, label_info: dict, *args: Any) -> str:
        if label_tag != FINAL or not has_image_ending(label_filename):
            return save(image_id, label_filename, label_tag, label_info, *args)
        label = read_submission(bundle, label_filename, label_info or {}, find_image(datastore, image_id))
        names = [{"name": name, "idx": value} for value, name in bundle.labels.items() if value]
        with tempfile.TemporaryDirectory() as folder:
            write_label(label, path := Path(folder) / "label.nii.gz")
            return save(image_id, str(path), label_tag, {**(label_info or {}), "label_info": names, CONVERTED: True})

    datastore.save_label = save_label


def find_image(datastore: Any, image_id: str) -> str:
    path = datastore.get_image_uri(image_id)
    if not path:
        raise InputError(f"The studies have no image {image_id!r}. Give its file's name without the extension.")
    return path


def train_on_datastore(bundle: ServedBundle, datastore: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    """Train on the final labels. Those that cannot be used are left out, and named under "skipped" in the stats."""
    training, cases, skipped = Training(bundle), [], {}
    try:
        max_epochs = int(request.get("max_epochs", default_epochs(bundle)))
        val_split, pretrained = float(request.get("val_split", 0.2)), str2bool(str(request.get("pretrained", True)))
    except (TypeError, ValueError) as error:
        raise InputError(f"max_epochs and val_split take numbers, and pretrained true or false ({error}).") from error
    with tempfile.TemporaryDirectory(prefix="monai_uq_") as folder:
        for number, case in enumerate(sorted(datastore.get_labeled_images())):
            image, label = datastore.get_image_uri(case), Path(folder) / str(number) / f"{Path(case).name}.nii.gz"
            label.parent.mkdir()
            try:
                path, info = datastore.get_label_uri(case, FINAL), datastore.get_label_info(case, FINAL)
                write_label(read_submission(bundle, path, info, image), label)
                if bundle.channels is not None:
                    LoadCased(bundle.channels, orientation=bundle.overlay("train").get("orientation"))({"image": image})
                cases.append({"case": case, "image": image, "label": str(label)})
            except InputError as error:
                logger.warning("%s is left out of the training. %s", case, error)
                skipped[case] = str(error)
        return training(cases, max_epochs, val_split, pretrained, skipped=skipped)
