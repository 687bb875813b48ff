"""A DICOMweb store as the app's datastore.

MONAI Label's own downloads a program, fetches a case's scan in place of its label, and gives a segment the name of
another if one before it is empty.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import nibabel as nib
import torch
from dicomweb_client import DICOMwebClient
from dicomweb_client.ext.gcp.session_utils import create_session_from_gcp_credentials
from dicomweb_client.session_utils import create_session_from_user_pass
from filelock import FileLock
from monai.data import MetaTensor
from monailabel.config import settings
from monailabel.datastore.dicom import DICOMwebClientX
from monailabel.datastore.local import LocalDatastore

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, store_json
from monai_uq.base.settings import digest
from monai_uq.io.dicom_headers import LOCALIZER_NAMES
from monai_uq.io.images import blank_image, read_image
from monai_uq.io.labels import read_label_on
from monai_uq.io.map_files import to_nifti
from monai_uq.io.structure_names import plain_name
from monai_uq.label.datastore import FINAL, PATIENT_ID, find_image
from monai_uq.label.dicom_seg import as_segmentation, find_dcmqi
from monai_uq.label.dicomweb import DicomWeb, Segmentation, Series
from monai_uq.label.files import LABEL_ENDINGS, write_label
from monai_uq.label.served import ServedModel
from monai_uq.label.submissions import CONVERTED, is_prediction
from monai_uq.upstream.untyped import LabelJson

# One request asks after every series, and must not list the store anew for each.
_LISTING_SECONDS = 10


def client_of(url: str) -> DICOMwebClient:
    """Return a client that logs in as MONAI Label's own apps do: to Google's store with Google's credentials."""
    # By the host, so that the credentials never go to another address that merely holds these words.
    address = urlsplit(url)
    if address.scheme == "https" and (address.hostname or "").endswith(".googleapis.com"):
        return DICOMwebClient(url, create_session_from_gcp_credentials())
    user = settings.MONAI_LABEL_DICOMWEB_USERNAME or settings.MONAI_LABEL_DATASTORE_USERNAME
    password = settings.MONAI_LABEL_DICOMWEB_PASSWORD or settings.MONAI_LABEL_DATASTORE_PASSWORD
    return DICOMwebClientX(
        url,
        create_session_from_user_pass(user, password) if user else None,
        qido_url_prefix=settings.MONAI_LABEL_QIDO_PREFIX,
        wado_url_prefix=settings.MONAI_LABEL_WADO_PREFIX,
        stow_url_prefix=settings.MONAI_LABEL_STOW_PREFIX,
    )


def open_archive(url: str, served: ServedModel, conf: Mapping[str, str]) -> "Archive":
    """Open a DICOMweb store with MONAI Label's settings, and the server's ``--conf modality`` and ``series``."""
    find_dcmqi()
    searches = [dict(settings.MONAI_LABEL_DICOMWEB_SEARCH_FILTER)]
    if "modality" in conf:
        searches = [searches[0] | {"Modality": name.strip().upper()} for name in conf["modality"].split(",")]
    # Outside the app's folder, which may be passed on, since DICOM files name their patients.
    root = settings.MONAI_LABEL_DICOMWEB_CACHE_PATH or settings.MONAI_LABEL_DATASTORE_CACHE_PATH
    cache = Path(root or "~/.cache/monailabel").expanduser().resolve() / "monai_uq" / digest([url, served.folder])
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Archive(DicomWeb(client_of(url)), served, cache, searches, conf.get("series", ""))


class Archive(LocalDatastore):
    """Each series is a case, named by its UID. Its final label is the latest Segmentation of all the app's segments.

    The store alone holds the final labels. ``cache`` holds the fetched series, and other labels such as float maps.

    Args:
        searches: the filters of each search for series.
        description: take only the series with this text in theirs.
    """

    def __init__(
        self, web: DicomWeb, served: ServedModel, cache: Path, searches: Sequence[Mapping[str, str]], description: str
    ) -> None:
        self._web, self._served, self._cache = web, served, cache
        self._searches, self._description = searches, description.casefold()
        self._names = {value: name for name, value in served.segments.items()}
        self._listing: tuple[float, dict[str, Series], dict[str, Segmentation]] | None = None
        # So a scoring or training process never writes the index, over the changes of the server.
        super().__init__(str(cache), extensions=[f"*{ending}" for ending in LABEL_ENDINGS], read_only=True)

    def name(self) -> str:
        return self._web.url

    def list_images(self) -> list[str]:
        return list(self._list()[0])

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return list(self._list()[1])

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        series, labelled = self._list()
        return [uid for uid in series if uid not in labelled]

    def datalist(self, full_path: bool = True) -> list[dict[str, str]]:
        cases = self.get_labeled_images()
        return [{"image": self.get_image_uri(uid), "label": self.get_label_uri(uid, FINAL)} for uid in cases]

    def get_image_uri(self, image_id: str) -> str:
        """Return the path of a NIfTI copy of the series, which names nobody, or "" if the store has no such series."""
        series = self._find(image_id)
        if series is None:
            return ""
        path, folder = self._cache / f"{series.uid}.nii.gz", self._dicom_folder(series.uid)
        folder.parent.mkdir(exist_ok=True)
        with FileLock(f"{folder}.lock"):
            # It may have been fetched while a scanner was still sending it.
            if not folder.is_dir() or series.num_files not in (0, len(list(folder.iterdir()))):
                path.unlink(missing_ok=True)
                self._fetch(series, folder)
            if not path.exists():
                image = to_nifti(read_image(folder))
                with atomic_path(path) as partial:
                    nib.save(image, partial)
        return str(path)

    def get_image_info(self, image_id: str) -> LabelJson:
        series = self._find(image_id)
        if series is None:
            return {}
        identity = {PATIENT_ID: series.patient, "StudyInstanceUID": series.study, "SeriesInstanceUID": series.uid}
        return self._notes(series.uid) | identity | {"name": f"{series.uid}.nii.gz"}

    def update_image_info(self, image_id: str, info: LabelJson) -> None:
        # Not in the index, which knows only the series that have been fetched and could be read.
        if self._find(image_id) is None:
            raise InputError(f"{self._web.url}: has no series {image_id!r} that the app takes. Check its UID.")
        store_json(self._notes(image_id) | info, self._cache / "notes" / f"{image_id}.json")

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        return super().get_labels_by_image_id(image_id) | ({FINAL: image_id} if image_id in self._list()[1] else {})

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        """Return the path of a label. A final one is NIfTI on the grid of its image, in the model's values."""
        if label_tag != FINAL:
            return super().get_label_uri(label_id, label_tag)
        segmentation = self._list()[1].get(label_id)
        if segmentation is None:
            return ""
        fetched = self._cache / "segmentations" / f"{segmentation.uid}.dcm"
        if not fetched.exists():
            self._web.fetch_segmentation(segmentation, fetched)
        find_image(self, label_id)
        label = read_label_on([blank_image(self._dicom_folder(label_id))], fetched, self._names)
        path = fetched.with_name(f"{label_id}.nii.gz")
        with atomic_path(path) as partial:
            write_label(MetaTensor(label.as_tensor().long(), meta=label.meta), partial)
        return str(path)

    def get_label_info(self, label_id: str, label_tag: str) -> LabelJson:
        if label_tag != FINAL:
            return super().get_label_info(label_id, label_tag)
        segmentation = self._list()[1].get(label_id)
        if segmentation is None:
            return {}
        names = [{"name": name, "idx": value} for value, name in self._names.items()]
        return {"SeriesInstanceUID": segmentation.series.uid, "label_info": names, CONVERTED: True}

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: LabelJson) -> str:
        """A final label must be in the model's values and on its image's grid. Earlier ones stay in the store."""
        find_image(self, image_id)
        if label_tag != FINAL:
            self.refresh()
            return super().save_label(image_id, label_filename, label_tag, label_info)
        if is_prediction(label_info):
            raise InputError(
                f"{image_id}: a prediction would pass for a person's label in the store. Choose another label_tag."
            )
        folder = self._dicom_folder(image_id)
        values = self._served.as_segments(read_image(label_filename).numpy())
        label = MetaTensor(torch.from_numpy(values).long(), meta=blank_image(folder).meta)
        with tempfile.TemporaryDirectory(prefix="monai_uq_") as scratch:
            segmentation = as_segmentation(label, self._names, folder, Path(scratch))
        self._web.store(segmentation)
        self._listing = None
        latest = self._list()[1].get(image_id)
        if latest is None or latest.uid != segmentation.SOPInstanceUID:
            raise InputError(
                f"{self._web.url}: does not list the submitted label as the latest of {image_id}. Check its log, and "
                "whether it holds a Segmentation whose time lies ahead, as from a time zone that it does not name."
            )
        return image_id

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if label_tag == FINAL:
            self._refuse_change()
        super().remove_label(label_id, label_tag)

    def add_image(self, image_id: str, image_filename: str, image_info: LabelJson) -> str:
        self._refuse_change()

    def remove_image(self, image_id: str) -> None:
        self._refuse_change()

    def _refuse_change(self) -> NoReturn:
        raise InputError(f"{self._web.url}: the app only adds labels to a store. Make this change with its own tools.")

    def _list(self) -> tuple[dict[str, Series], dict[str, Segmentation]]:
        """Return the series that are cases, and the labels of those that have one, by their UIDs."""
        listing = self._listing
        if listing is None or time.monotonic() - listing[0] > _LISTING_SECONDS:
            found = [series for search in self._searches for series in self._web.find_series(search)]
            found = [series for series in found if not LOCALIZER_NAMES.search(series.description)]
            cases = {series.uid: series for series in found if self._description in series.description.casefold()}
            in_order = sorted(filter(self._is_label, self._web.find_segmentations()), key=lambda one: one.time)
            labels = {uid: one for one in in_order for uid in one.drawn_on if uid in cases}
            listing = self._listing = time.monotonic(), cases, labels
        return listing[1:]

    def _is_label(self, segmentation: Segmentation) -> bool:
        """Return whether it describes every structure. One that nobody has looked for would count as background."""
        held = {plain_name(name) or name for name in segmentation.names}
        return not segmentation.is_automatic and all(
            (plain_name(name) or name) in held for name in self._names.values()
        )

    def _find(self, uid: str) -> Series | None:
        if uid not in self._list()[0]:
            # A viewer may have opened a series that has just arrived.
            self._listing = None
        return self._list()[0].get(uid)

    def _fetch(self, series: Series, folder: Path) -> None:
        """Fetch all of a series or nothing, since a stack that lacks its last slices looks whole."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            partial = Path(scratch) / "series"
            partial.mkdir()
            self._web.fetch_series(series, partial)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)

    def _dicom_folder(self, uid: str) -> Path:
        return self._cache / "series" / uid

    def _notes(self, uid: str) -> LabelJson:
        path = self._cache / "notes" / f"{uid}.json"
        return json.loads(path.read_bytes()) if path.exists() else {}
