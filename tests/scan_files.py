"""One scan, written in each of the forms that people have it in."""

import gzip

import nibabel as nib
import numpy as np
import pydicom
from helpers import save
from nibabel.affines import apply_affine, voxel_sizes
from pydicom.uid import (
    EnhancedMRImageStorage,
    ExplicitVRLittleEndian,
    MRImageStorage,
    RTStructureSetStorage,
    generate_uid,
)
from skimage.measure import find_contours

TO_LPS = np.diag([-1, -1, 1, 1])
SLICES_FIRST = [[1, -1], [2, 1], [0, -1]]

# MONAI Label holds pydicom at version 2.
AS_A_STANDARD_FILE = {"write_like_original": False} if pydicom.__version__ < "3" else {"enforce_file_format": True}


def turned(array, affine, turn=SLICES_FIRST):
    image = nib.Nifti1Image(array, affine).as_reoriented(turn)
    return np.asarray(image.dataobj), image.affine


def write_nrrd(path, array, affine, space="left-posterior-superior", detached=False):
    """A fourth axis is stored first, as a list, which is how 3D Slicer saves a sequence."""
    matrix = affine if space.startswith("right") else TO_LPS @ affine
    *directions, origin = ("({},{},{})".format(*column) for column in matrix[:3].T)
    array, extra = (np.moveaxis(array, 3, 0), 1) if array.ndim == 4 else (array, 0)
    lines = [
        f"NRRD0004\ntype: float\ndimension: {array.ndim}\nspace: {space}\nendian: little\nencoding: gzip",
        f"sizes: {' '.join(map(str, array.shape))}\nkinds: {'list ' * extra}domain domain domain",
        f"space directions: {'none ' * extra}{' '.join(directions)}\nspace origin: {origin}",
        f"data file: {path.stem}.raw.gz\n" if detached else "\n",
    ]
    return _write(path, lines, gzip.compress(array.astype("<f4").tobytes("F")), ".raw.gz" if detached else None)


def write_metaimage(path, array, affine):
    lps, spacing, detached = TO_LPS @ affine, voxel_sizes(affine), path.suffix == ".mhd"
    fields = {"TransformMatrix": (lps[:3, :3] / spacing).T.ravel(), "Offset": lps[:3, 3], "ElementSpacing": spacing}
    lines = [
        "ObjectType = Image\nNDims = 3\nBinaryData = True\nBinaryDataByteOrderMSB = False",
        *(f"{name} = {' '.join(map(str, values))}" for name, values in (fields | {"DimSize": array.shape}).items()),
        f"ElementType = MET_FLOAT\nElementDataFile = {f'{path.stem}.raw' if detached else 'LOCAL'}\n",
    ]
    return _write(path, lines, array.astype("<f4").tobytes("F"), ".raw" if detached else None)


def _write(path, lines, voxels, detached):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(lines).encode() + (b"" if detached else voxels))
    if detached:
        path.with_suffix(detached).write_bytes(voxels)
    return path


def write_dicom(folder, array, affine, name="{}.dcm", kind=MRImageStorage, syntax=ExplicitVRLittleEndian, **more):
    """Whole numbers (X, Y, Z) or (X, Y, Z, phases). Neither names nor instance numbers are in the slices' order."""
    folder.mkdir(parents=True, exist_ok=True)
    array, lps, spacing = array.reshape(*array.shape[:3], -1), TO_LPS @ affine, voxel_sizes(affine)
    numbers, series = np.random.default_rng(0).permutation(np.prod(array.shape[2:])), generate_uid()
    for number, (z, phase) in zip(numbers.tolist(), np.ndindex(array.shape[2:]), strict=True):
        slope = 0.5 if z % 2 else 1
        values = {
            "SOPClassUID": kind,
            "SOPInstanceUID": generate_uid(),
            "StudyInstanceUID": "1.2.3",
            "SeriesInstanceUID": series,
            "InstanceNumber": number,
            "TriggerTime": 300 * phase + z,
            "ImagePositionPatient": apply_affine(lps, (0, 0, z)).round(6).tolist(),
            "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
            "PixelSpacing": spacing[1::-1].round(8).tolist(),
            "SliceThickness": 0.7,
            "Columns": array.shape[0],
            "Rows": array.shape[1],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 1,
            "RescaleSlope": slope,
            "RescaleIntercept": -100,
            "PixelData": ((array[..., z, phase].T + 100) / slope).astype("<i2").tobytes(),
        }
        tags = pydicom.Dataset()
        for keyword, value in (values | more).items():
            if value is not None:
                setattr(tags, keyword, value(z) if callable(value) else value)
        tags.file_meta = pydicom.dataset.FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = syntax
        tags.save_as(folder / name.format(number), **AS_A_STANDARD_FILE)
    return folder


def item(**values):
    tags = pydicom.Dataset()
    for keyword, value in values.items():
        setattr(tags, keyword, value)
    return tags


def save_dicom(tags, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags.file_meta = pydicom.dataset.FileMetaDataset()
    tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    tags.save_as(path, **AS_A_STANDARD_FILE)
    return path


def write_series(folder, array, affine, write=write_dicom, **more):
    """With all that a scanner says of the patient and the study. Each is a study of its own."""
    study = {
        "PatientName": "Müller^Zoë",
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientID": generate_uid()[-12:],
        "StudyInstanceUID": generate_uid(),
        "FrameOfReferenceUID": generate_uid(),
        "StudyDate": "20240229",
        "StudyTime": "120000",
        "StudyID": "1",
        "Modality": "MR",
        "SeriesDescription": "T1",
    }
    return write(folder, array, affine, **study | more)


def write_enhanced(folder, array, affine, **more):
    """One file, whose frames are in no order and have each their own slope, orientation and trigger time."""
    files = sorted(write_dicom(folder, array, affine, "slice{}", **more).glob("slice*"))
    slices = list(map(pydicom.dcmread, files))
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=tags.ImagePositionPatient)],
            PlaneOrientationSequence=[item(ImageOrientationPatient=tags.ImageOrientationPatient)],
            PixelValueTransformationSequence=[item(RescaleSlope=tags.RescaleSlope, RescaleIntercept=-100)],
            CardiacSynchronizationSequence=[item(NominalCardiacTriggerDelayTime=float(tags.TriggerTime))],
        )
        for tags in slices
    ]
    tags = slices[0]
    tags.PixelData, tags.NumberOfFrames = b"".join(one.PixelData for one in slices), len(slices)
    tags.SOPClassUID, tags.PerFrameFunctionalGroupsSequence = EnhancedMRImageStorage, frames
    tags.SharedFunctionalGroupsSequence = [item(PixelMeasuresSequence=[item(PixelSpacing=tags.PixelSpacing)])]
    del tags.ImagePositionPatient, tags.ImageOrientationPatient, tags.PixelSpacing
    del tags.RescaleSlope, tags.RescaleIntercept, tags.TriggerTime
    for file in files:
        file.unlink()
    return save_dicom(tags, folder / "enhanced").parent


def write_structure_set(path, series, masks, affine, **more):
    """Contours of the masks (X, Y, Z), by name, half way between the voxels inside and outside."""
    source = pydicom.dcmread(min(series.iterdir()))
    contours = [
        [
            apply_affine(TO_LPS @ affine, np.column_stack([ring[:-1] - 1, np.full(len(ring) - 1, z)]))
            for z in range(mask.shape[2])
            for ring in find_contours(np.pad(mask[..., z], 1), 0.5)
        ]
        for mask in masks.values()
    ]
    space, algorithm = source.FrameOfReferenceUID, more.pop("algorithm", "MANUAL")
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=source.SeriesInstanceUID)])
    values = {
        "SOPClassUID": RTStructureSetStorage,
        "SOPInstanceUID": generate_uid(),
        "ReferencedFrameOfReferenceSequence": [item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])],
        "StructureSetROISequence": [
            item(ROINumber=9 - n, ROIName=name, ReferencedFrameOfReferenceUID=space, ROIGenerationAlgorithm=algorithm)
            for n, name in enumerate(masks)
        ],
        "ROIContourSequence": [
            item(
                ReferencedROINumber=9 - n,
                ContourSequence=[
                    item(ContourGeometricType="CLOSED_PLANAR", ContourData=ring.ravel().round(2).tolist())
                    for ring in rings
                ],
            )
            for n, rings in enumerate(contours)
        ],
    }
    return save_dicom(item(**values | more), path)


def write_segments(path, layers, affine, segments):
    """As 3D Slicer saves (X, Y, Z) or (X, Y, Z, layers). Each segment is its name, its value and its layer."""
    lines = "".join(
        f"Segment{n}_Name:={name}\nSegment{n}_LabelValue:={value}\nSegment{n}_Layer:={layer}\n"
        for n, (name, value, layer) in enumerate(segments)
    )
    path.write_bytes(write_nrrd(path, layers, affine).read_bytes().replace(b"endian:", lines.encode() + b"endian:", 1))
    return path


def _write_nifti(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image.to_bytes())
    return path


def _scaled_integers(stem, array, affine):
    image = nib.Nifti1Image(((array + 100) * 4).astype(np.int16), affine)
    image.header.set_slope_inter(0.25, -100)
    return _write_nifti(ending(stem, ".nii"), image)


def _qform_only(stem, array, affine):
    image = nib.Nifti1Image(array, None, nib.Nifti1Header(endianness=">"))
    image.set_qform(affine, 1)
    return _write_nifti(ending(stem, ".nii"), image)


def ending(stem, text):
    return stem.with_name(stem.name + text)


# Each takes a path without an ending, whole numbers (X, Y, Z) and their affine, and returns what it wrote.
FORMS = {
    "nii.gz": lambda stem, *scan: save(ending(stem, ".nii.gz"), *scan),
    "capitals": lambda stem, *scan: save(ending(stem, ".NII.GZ"), *scan),
    "nifti-2": lambda stem, *scan: _write_nifti(ending(stem, ".nii"), nib.Nifti2Image(*scan)),
    "big-endian qform": _qform_only,
    "scaled integers": _scaled_integers,
    "trailing axis": lambda stem, array, affine: save(ending(stem, ".nii"), array[..., None], affine),
    "turned": lambda stem, *scan: save(ending(stem, ".nii.gz"), *turned(*scan)),
    "nrrd": lambda stem, *scan: write_nrrd(ending(stem, ".nrrd"), *scan),
    "nrrd in RAS": lambda stem, *scan: write_nrrd(ending(stem, ".NRRD"), *scan, "right-anterior-superior"),
    "nhdr": lambda stem, *scan: write_nrrd(ending(stem, ".nhdr"), *scan, detached=True),
    "mha": lambda stem, *scan: write_metaimage(ending(stem, ".mha"), *scan),
    "turned MHA": lambda stem, *scan: write_metaimage(ending(stem, ".MHA"), *turned(*scan, [[2, 1], [1, -1], [0, 1]])),
    "mhd": lambda stem, *scan: write_metaimage(ending(stem, ".mhd"), *scan),
    "dicom": write_dicom,
    "enhanced dicom": write_enhanced,
}
