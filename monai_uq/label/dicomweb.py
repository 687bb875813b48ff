"""Asking a DICOMweb store for its series and their Segmentations."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydicom
import requests

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path

_UID = re.compile(r"\d[\d.]*")
_OF_A_SERIES = ("StudyInstanceUID", "PatientID", "SeriesDescription", "NumberOfSeriesRelatedInstances")
_OF_A_SEGMENTATION = ("SOPInstanceUID", "ContentDate", "ContentTime", "SegmentSequence", "ReferencedSeriesSequence")
# MONAI Label's own apps call every label automatic, although a person has submitted it.
_SUBMITTED_BY = "MONAILABEL"


@dataclass(frozen=True)
class Series:
    """One in the store. The patient's name is not kept.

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
    """What the header of one in the store says.

    Attributes:
        drawn_on: the UIDs of the series that it refers to.
        names: of its segments.
        time: when it was made, as text that sorts.
        is_automatic: whether a program alone has drawn it.
    """

    uid: str
    series: Series
    drawn_on: frozenset[str]
    names: tuple[str, ...]
    time: str
    is_automatic: bool


class DicomWeb:
    """A ``DICOMwebClient``, whose failures become errors that name the store."""

    def __init__(self, client: Any) -> None:
        self.client, self.url = client, client.base_url
        self._headers: dict[Series, list[Segmentation]] = {}

    def find_series(self, filters: Mapping[str, Any]) -> list[Series]:
        with self._naming_failures():
            rows = self.client.search_for_series(search_filters=dict(filters), fields=_OF_A_SERIES, get_remaining=True)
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
                with self._naming_failures():
                    rows = self.client.retrieve_series_metadata(series.study, series.uid)
                self._headers[series] = [self._describe(row, series) for row in rows]
            found += self._headers[series]
        return found

    def fetch_series(self, series: Series, folder: Path) -> None:
        """Into an empty folder."""
        with self._naming_failures():
            for tags in self.client.iter_series(series.study, series.uid, media_types=(("application/dicom", "*"),)):
                tags.save_as(folder / f"{self._checked(tags.SOPInstanceUID)}.dcm")

    def fetch_segmentation(self, segmentation: Segmentation, path: Path) -> None:
        with self._naming_failures():
            tags = self.client.retrieve_instance(segmentation.series.study, segmentation.series.uid, segmentation.uid)
        with atomic_path(path) as partial:
            tags.save_as(partial)

    def store(self, tags: pydicom.Dataset) -> None:
        with self._naming_failures():
            self.client.store_instances([tags])

    def _describe(self, row: Mapping[str, Any], series: Series) -> Segmentation:
        tags = _tags_of(row, _OF_A_SEGMENTATION)
        segments = tags.get("SegmentSequence", ())
        return Segmentation(
            self._checked(tags.SOPInstanceUID),
            series,
            frozenset(str(item.get("SeriesInstanceUID")) for item in tags.get("ReferencedSeriesSequence", ())),
            tuple(str(segment.get("SegmentLabel") or "") for segment in segments),
            f"{tags.get('ContentDate') or ''} {tags.get('ContentTime') or ''}",
            all(
                segment.get("SegmentAlgorithmType") == "AUTOMATIC"
                and segment.get("SegmentAlgorithmName") != _SUBMITTED_BY
                for segment in segments
            ),
        )

    def _checked(self, uid: Any) -> str:
        """UIDs become the names of files."""
        if not _UID.fullmatch(str(uid)):
            raise InputError(f"{self.url}: holds the UID {str(uid)!r}, which is not valid. Mend or remove that object.")
        return str(uid)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            raise InputError(
                f"{self.url}: the DICOMweb store failed ({error}). Check that it runs, its address, and the login in "
                "MONAI_LABEL_DICOMWEB_USERNAME and MONAI_LABEL_DICOMWEB_PASSWORD."
            ) from error


def _tags_of(row: Mapping[str, Any], keywords: tuple[str, ...]) -> pydicom.Dataset:
    """Only these, since a Segmentation's header describes each of its frames."""
    keys = [f"{pydicom.tag.Tag(keyword):08X}" for keyword in keywords]
    return pydicom.Dataset.from_json({key: row[key] for key in keys if key in row})
