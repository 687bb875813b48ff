"""Asking a DICOMweb store for its series and their Segmentations."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import pydicom
import requests
from dicomweb_client import DICOMwebClient
from pydicom.valuerep import DA, TM

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path
from monai_uq.io.dicom_segments import segment_labels, structure_segments, with_sides
from monai_uq.io.dicom_tags import zone_of
from monai_uq.upstream.dicomweb import limit_waiting

# How long a store may stay silent within one request.
SILENCE_SECONDS = 60
# How long we go on asking a store that is busy, or that drops the connection.
PATIENCE_SECONDS = 10

_BUSY = (
    *(HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS),
    *(HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT),
)
_UID = re.compile(r"\d[\d.]*")
_OF_A_SERIES = ("StudyInstanceUID", "PatientID", "SeriesDescription", "NumberOfSeriesRelatedInstances")
# The tags that may date a Segmentation, the best first. Each is a date and a time.
_DATED_BY = ("Content", "InstanceCreation", "Series")
_OF_A_SEGMENTATION = (
    *("SOPInstanceUID", "SegmentSequence", "ReferencedSeriesSequence", "TimezoneOffsetFromUTC"),
    *(f"{event}{part}" for event in _DATED_BY for part in ("Date", "Time")),
)
# MONAI Label's own apps call every label automatic, although a person has submitted it.
_SUBMITTED_BY = "MONAILABEL"

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Series:
    """A series in the store. The patient's name is not kept.

    Attributes:
        patient: the PatientID, or the study's UID if there is none.
        num_files: 0 if the store does not say.
    """

    uid: str
    study: str
    patient: str
    description: str
    num_files: int


@dataclass(frozen=True)
class Segmentation:
    """What the header of a Segmentation in the store says.

    Attributes:
        drawn_on: the UIDs of the series that it refers to.
        names: of its segments, both as they are written and with their coded sides.
        time: when it was made, with its time zone.
        is_automatic: whether a program alone has drawn it.
    """

    uid: str
    series: Series
    drawn_on: frozenset[str]
    names: tuple[str, ...]
    time: datetime
    is_automatic: bool


class DicomWeb:
    """A ``DICOMwebClient``, whose requests get a time limit, and whose failures become errors that name the store."""

    def __init__(self, client: DICOMwebClient) -> None:
        limit_waiting(client, SILENCE_SECONDS)
        # Its own repetitions would wait out every time limit again, and would send a large file without its content.
        client.set_http_retry_params(retry=False)
        self.client, self.url = client, client.base_url
        self._headers: dict[Series, list[Segmentation]] = {}

    def find_series(self, filters: Mapping[str, str]) -> list[Series]:
        options = {"search_filters": dict(filters), "fields": _OF_A_SERIES, "get_remaining": True}
        rows = self._ask(partial(self.client.search_for_series, **options))
        found = []
        for row in rows:
            tags = _tags_of(row, ("SeriesInstanceUID", *_OF_A_SERIES))
            uid, study = self._checked(tags.SeriesInstanceUID), self._checked(tags.StudyInstanceUID)
            patient, description = str(tags.get("PatientID") or study), str(tags.get("SeriesDescription") or "")
            found.append(Series(uid, study, patient, description, int(tags.get("NumberOfSeriesRelatedInstances") or 0)))
        return found

    def find_segmentations(self) -> list[Segmentation]:
        found = []
        for series in self.find_series({"Modality": "SEG"}):
            if series not in self._headers:
                rows = self._ask(partial(self.client.retrieve_series_metadata, series.study, series.uid))
                self._headers[series] = [self._describe(row, series) for row in rows]
            found += self._headers[series]
        return found

    def fetch_series(self, series: Series, folder: Path) -> None:
        """Save each of its files in a folder."""

        def fetch() -> None:
            for tags in self.client.iter_series(series.study, series.uid, media_types=(("application/dicom", "*"),)):
                tags.save_as(folder / f"{self._checked(tags.SOPInstanceUID)}.dcm")

        self._ask(fetch)

    def fetch_segmentation(self, segmentation: Segmentation, path: Path) -> None:
        series = segmentation.series
        tags = self._ask(partial(self.client.retrieve_instance, series.study, series.uid, segmentation.uid))
        with atomic_path(path) as file:
            tags.save_as(file)

    def store(self, tags: pydicom.Dataset) -> None:
        self._ask(partial(self.client.store_instances, [tags]))

    def _describe(self, row: Mapping[str, object], series: Series) -> Segmentation:
        tags = _tags_of(row, _OF_A_SEGMENTATION)
        segments = structure_segments(tags)
        labels = segment_labels(segments)
        return Segmentation(
            self._checked(tags.SOPInstanceUID),
            series,
            frozenset(str(item.get("SeriesInstanceUID")) for item in tags.get("ReferencedSeriesSequence", ())),
            (*labels.values(), *with_sides(labels, segments).values()),
            _time_of(tags),
            all(
                segment.get("SegmentAlgorithmType") == "AUTOMATIC"
                and segment.get("SegmentAlgorithmName") != _SUBMITTED_BY
                for segment in segments.values()
            ),
        )

    def _checked(self, uid: object) -> str:
        """Return a UID that is safe to become the name of a file, and refuse any other."""
        if not _UID.fullmatch(str(uid)):
            raise InputError(f"{self.url}: holds the UID {str(uid)!r}, which is not valid. Mend or remove that object.")
        return str(uid)

    def _ask(self, request: Callable[[], Reply]) -> Reply:
        """Make a request, and repeat it after ever longer pauses while the store is busy or cannot be reached."""
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, PATIENCE_SECONDS / 32
        while True:
            try:
                return request()
            except requests.RequestException as error:
                is_busy = error.response is not None and error.response.status_code in _BUSY
                if not (is_busy or isinstance(error, requests.ConnectionError)) or time.monotonic() + pause > deadline:
                    raise self._failure(error, is_busy) from error
            time.sleep(pause)
            pause *= 2

    def _failure(self, error: requests.RequestException, is_busy: bool) -> InputError:
        if is_busy or isinstance(error, requests.ReadTimeout):
            return InputError(f"{self.url}: the DICOMweb store is busy or does not answer ({error}). Try again later.")
        return InputError(
            f"{self.url}: the DICOMweb store failed ({error}). Check that it runs, its address, and the login in "
            "MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD."
        )


def _time_of(tags: pydicom.Dataset) -> datetime:
    """When a Segmentation was made. One that names no zone is in ours, and one without a date is older than any."""
    for event in _DATED_BY:
        # Anonymisers leave dates empty, or put words in their place.
        with suppress(TypeError, ValueError):
            day, time_of_day = DA(tags.get(f"{event}Date")), TM(tags.get(f"{event}Time") or "00")
            made = datetime.combine(day, time_of_day, zone_of(tags))
            return made if made.tzinfo else made.astimezone()
    return datetime.min.replace(tzinfo=timezone.utc)


def _tags_of(row: Mapping[str, object], keywords: tuple[str, ...]) -> pydicom.Dataset:
    """Return only these tags of a row, since a Segmentation's header describes each of its frames."""
    keys = [f"{pydicom.tag.Tag(keyword):08X}" for keyword in keywords]
    return pydicom.Dataset.from_json({key: row[key] for key in keys if key in row})
