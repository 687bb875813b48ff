"""Between MONAI Label's datastore and the model: checking labels on their way in, and again on their way out."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from monai.utils import str2bool

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.names import patient_in
from monai_uq.io.pictures import is_picture
from monai_uq.label.calibrating import Calibrating
from monai_uq.label.files import write_label
from monai_uq.label.served import ServedBundle, ServedModel
from monai_uq.label.submissions import CONVERTED, is_prediction, read_submission
from monai_uq.label.training import Training, default_epochs
from monai_uq.transforms.loading import LoadCased, LoadPictured
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL
from monai_uq.upstream.untyped import HandedOn, LabelJson

if TYPE_CHECKING:
    from monailabel.interfaces.datastore import Datastore

logger = logging.getLogger(__name__)

FINAL = "final"
# In an image's info.
PATIENT_ID = "PatientID"


def convert_submissions(datastore: "Datastore", served: ServedModel) -> None:
    """Make a datastore of any kind store final labels in the model's values, or refuse them and keep the old."""
    save = datastore.save_label

    def save_label(image_id: str, label_filename: str, label_tag: str, label_info: LabelJson, *args: HandedOn) -> str:
        if label_tag != FINAL:
            return save(image_id, label_filename, label_tag, label_info, *args)
        label = read_submission(served, label_filename, label_info or {}, find_image(datastore, image_id))
        names = [{"name": name, "idx": value} for value, name in served.labels.items() if value]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "label.nii.gz"
            write_label(label, path)
            return save(image_id, str(path), label_tag, {**(label_info or {}), "label_info": names, CONVERTED: True})

    datastore.save_label = save_label


def find_image(datastore: "Datastore", image_id: str) -> str:
    path = datastore.get_image_uri(image_id)
    if not path:
        raise InputError(
            f"The studies have no image {image_id!r}. Give its file's name without the extension or, in a DICOMweb "
            "store, the UID of a series that the server's --conf modality and --conf series let through."
        )
    return path


def train_on_datastore(bundle: ServedBundle, datastore: "Datastore", request: LabelJson) -> dict[str, object]:
    """Train on the final labels. Those that cannot be used are left out, and named under "skipped" in the stats."""
    try:
        max_epochs = int(request.get("max_epochs", default_epochs(bundle)))
        val_split, pretrained = float(request.get("val_split", 0.2)), str2bool(str(request.get("pretrained", True)))
    except (TypeError, ValueError) as error:
        raise InputError(f"max_epochs and val_split take numbers, and pretrained true or false ({error}).") from error
    with _labelled_cases(bundle, datastore) as (cases, skipped):
        return Training(bundle)(cases, max_epochs, val_split, pretrained, skipped=skipped)


def calibrate_on_datastore(served: ServedModel, datastore: "Datastore", request: LabelJson) -> dict[str, object]:
    """Calibrate the model as it is on the final labels, which are chosen as in :func:`train_on_datastore`."""
    try:
        level = float(request.get("level", INTERVAL_LEVEL))
    except (TypeError, ValueError) as error:
        raise InputError(f"level takes a number, such as {INTERVAL_LEVEL} ({error}).") from error
    with _labelled_cases(served, datastore) as (cases, skipped):
        return Calibrating(served)(cases, level, skipped=skipped)


@contextmanager
def _labelled_cases(served: ServedModel, datastore: "Datastore") -> Iterator[tuple[list[Case], dict[str, str]]]:
    """Yield the usable cases, whose checked labels last as long as the block, and what is wrong with the others."""
    cases, skipped = [], {}
    with tempfile.TemporaryDirectory(prefix="monai_uq_") as folder:
        for number, name in enumerate(sorted(datastore.get_labeled_images())):
            try:
                cases.append(_labelled_case(served, datastore, name, Path(folder) / str(number)))
            except InputError as error:
                logger.warning("%s is left out. %s", name, error)
                skipped[name] = str(error)
        yield cases, skipped


def _labelled_case(served: ServedModel, datastore: "Datastore", name: str, folder: Path) -> Case:
    image = find_image(datastore, name)
    # A picture's label is a picture too, which every reader lays on it pixel for pixel.
    label = folder / f"{Path(name).name}{'.png' if is_picture(image) else '.nii.gz'}"
    folder.mkdir()
    stored, info = datastore.get_label_uri(name, FINAL), datastore.get_label_info(name, FINAL)
    write_label(read_submission(served, stored, info, image), label)
    if isinstance(served, ServedBundle) and served.channels is not None:
        if served.kind in ("picture", "lesion_picture"):
            LoadPictured(served.channels, served.labels)({"image": image})
        else:
            LoadCased(served.channels, orientation=served.overlay("train").get("orientation"))({"image": image})
    patient = str(datastore.get_image_info(name).get(PATIENT_ID) or patient_in(name))
    return Case(name, (Path(image),), (label,), patient, is_unreviewed=is_prediction(info))
