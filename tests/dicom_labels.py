"""Writing DICOM Segmentations with highdicom, and reading any DICOM label as masks."""

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from monai_uq.io.dicom_files import dicom_label_at
from monai_uq.io.dicom_labels import read_dicom_structures
from monai_uq.io.images import read_image

OF_THE_STUDY = {"PatientBirthDate": "", "PatientSex": "", "AccessionNumber": ""}


def read_masks(path, scan, phase=None):
    """The mask (X, Y, Z) of each structure on a scan, by its name."""
    label, image = dicom_label_at(path), read_image(scan, phase)
    masks = {}
    for number, voxels in read_dicom_structures(label, label.names, image).items():
        masks.setdefault(label.names[number], np.zeros(image.shape[1:], dtype=bool)).ravel()[voxels] = True
    return masks


def write_segmentation(path, series, masks, kind="BINARY", **options):
    """As highdicom's own users do, with the series' slices in the order of the array."""
    highdicom = pytest.importorskip("highdicom")
    from pydicom.sr.codedict import codes

    sources = sorted(map(pydicom.dcmread, series.iterdir()), key=lambda tags: tags.TriggerTime)
    tissue = codes.SCT.Tissue
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL") for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], axis=3)
    identity = (generate_uid(), 1, generate_uid(), 1, "maker", "model", "1", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(sources, pixels, kind, descriptions, *identity, **options).save_as(path)
    return path
