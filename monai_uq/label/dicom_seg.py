"""A submitted label as a DICOM Segmentation. dcmqi writes it, since highdicom cannot run beside MONAI Label."""

import copy
import json
import subprocess
from collections.abc import Mapping, Sequence
from datetime import datetime
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import numpy as np
import pydicom
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_headers import Slice
from monai_uq.io.dicom_results import refer_to_sources, stand_ins_for
from monai_uq.io.dicom_tags import PIXELS, read_tags, zone_of
from monai_uq.io.labels import read_label_on
from monai_uq.label.files import write_label

_PROGRAM = "itkimage2segimage"
_TISSUE = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}


def find_dcmqi() -> Path:
    try:
        listed = files("dcmqi") or []
    except PackageNotFoundError:
        listed = []
    programs = [Path(file.locate()) for file in listed if file.parts[0] == "dcmqi" and file.stem == _PROGRAM]
    if not programs:
        raise InputError("Labels go to a DICOMweb store through dcmqi, which is not installed. Run pip install dcmqi.")
    return programs[0]


def as_segmentation(label: MetaTensor, names: Mapping[int, str], series: Path, scratch: Path) -> pydicom.Dataset:
    """Return the label as a Segmentation that describes every structure, so that an empty one counts as absent.

    Args:
        label: values (1, X, Y, Z) on the grid of the ``series``, which is a folder of DICOM files.
        names: of the structures, by label value and without the background.
        scratch: a folder for the files on the way.
    """
    values, path = label.as_tensor(), scratch / "segmentation.dcm"
    is_empty = not values.any()
    drawn = values.clone()
    if is_empty:
        # dcmqi writes no file without a voxel. This one is taken out again below.
        drawn[0, 0, 0, 0] = min(names)
    present = {value: name for value, name in names.items() if (drawn == value).any()}
    slices = stack_at(series).phases[0]
    _run_dcmqi(MetaTensor(drawn, meta=label.meta), list(present), slices, path)

    segmentation = pydicom.dcmread(path)
    refer_to_sources(segmentation, slices)
    if is_empty:
        segmentation.PixelData = bytes(len(segmentation.PixelData))
    _name_segments(segmentation, present, [name for value, name in names.items() if value not in present])
    # To the microsecond, since the latest of a series' Segmentations is its label.
    # A file has one time zone, and the time of its study is in the scan's.
    now = datetime.now().astimezone(zone_of(read_tags(slices[0].path, PIXELS)))
    segmentation.ContentDate, segmentation.ContentTime = f"{now:%Y%m%d}", f"{now:%H%M%S.%f}"
    segmentation.TimezoneOffsetFromUTC = f"{now:%z}"
    # The standard requires it beside the trial's tags that dcmqi adds.
    segmentation.ClinicalTrialCoordinatingCenterName = ""
    segmentation.save_as(path)
    if not torch.equal(read_label_on([label], path, names).as_tensor().long(), values.long()):
        raise InputError(
            f"{series}: a DICOM Segmentation of this series does not give the submitted voxels back, so none was "
            "stored. Save the label from your viewer, and label a NIfTI copy of the series in a folder."
        )
    return segmentation


def _run_dcmqi(label: MetaTensor, values: list[int], slices: Sequence[Slice], path: Path) -> None:
    """Run dcmqi. It takes only ASCII and no enhanced files, so it gets values for names and stand-ins for slices."""
    sources = path.with_name("sources")
    sources.mkdir()
    for number, tags in enumerate(stand_ins_for(slices)):
        # It passes over a file without pixels.
        tags.add_new("PixelData", "OW", bytes(2))
        tags.file_meta = pydicom.dataset.FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        tags.save_as(sources / f"{number}.dcm", write_like_original=False)
    label_file, description = path.with_suffix(".nrrd"), path.with_suffix(".json")
    write_label(label, label_file, dtype=np.dtype("int16"))
    codes = dict.fromkeys(("SegmentedPropertyCategoryCodeSequence", "SegmentedPropertyTypeCodeSequence"), _TISSUE)
    origin = {"SegmentAlgorithmType": "SEMIAUTOMATIC", "SegmentAlgorithmName": "monai_uq"}
    segments = [{"labelID": value, "SegmentLabel": str(value)} | codes | origin for value in values]
    about = {"SeriesDescription": "monai_uq submitted label (research only)", "ContentCreatorName": "MONAI Label^"}
    about |= {"SeriesNumber": "300", "InstanceNumber": "1"}
    description.write_text(json.dumps(about | {"segmentAttributes": [segments]}), encoding="utf-8")
    command: list[str | Path] = [find_dcmqi(), "--inputImageList", label_file, "--inputDICOMDirectory", sources]
    command += ["--inputMetadata", description, "--outputDICOM", path]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if finished.returncode or not path.is_file():
        cause = " ".join((finished.stderr or finished.stdout).strip().splitlines()[-2:])
        raise InputError(
            f"{slices[0].path.parent}: dcmqi cannot make a DICOM Segmentation of this series ({cause}). Save the "
            "label from your viewer, and label a NIfTI copy of the series in a folder."
        )


def _name_segments(segmentation: pydicom.Dataset, present: Mapping[int, str], absent: list[str]) -> None:
    # The patient's name is in the scan's character set, which may lack the letters of a structure's.
    segmentation.decode()
    segmentation.SpecificCharacterSet = "ISO_IR 192"
    segments = segmentation.SegmentSequence
    for segment in segments:
        segment.SegmentLabel = present[int(segment.SegmentLabel)]
    for name in absent:
        empty = copy.deepcopy(segments[-1])
        empty.SegmentNumber, empty.SegmentLabel = empty.SegmentNumber + 1, name
        segments.append(empty)
