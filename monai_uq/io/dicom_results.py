"""Writing a DICOM Segmentation and Parametric Maps of a series.

highdicom takes every segment as a whole volume, which for a hundred structures is gigabytes, and takes its sources only
as one series of one kind. So it describes the frames from stand-ins of one pixel, and the true pixels and references
then take their places.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom.uid import MRImageStorage, generate_uid
from pydicom.valuerep import DA, TM, format_number_as_ds

from monai_uq._version import __version__
from monai_uq.base.colours import rgb_of
from monai_uq.base.errors import InputError
from monai_uq.base.regions import Region
from monai_uq.io.dicom_headers import Slice
from monai_uq.io.dicom_tags import PIXELS, frame_number, read_tags, reading_dicom
from monai_uq.io.formats import normal_of
from monai_uq.io.marks import LABEL_MARK, MAP_MARK, SOFTWARE
from monai_uq.io.structure_names import plain_name, side_and_rest
from monai_uq.io.writer import new_file

if TYPE_CHECKING:
    import highdicom
    from pydicom.sr.coding import Code

_Constructor = Callable[..., pydicom.Dataset]

# Every derived object has these, if only empty.
_OF_THE_STUDY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
)
# The standard's lists of what is segmented: lesions, and anatomy.
_LESIONS, _ANATOMY = (7159,), (7151, 4)
_LONG_STRING_BYTES = 64
# Far above the scanner's own, so that a PACS lists the results last.
_SERIES_NUMBER = 9000


def require_highdicom() -> None:
    if find_spec("highdicom") is None or pydicom.__version__ < "3":
        raise InputError(
            'The format "dicom" needs highdicom and pydicom 3. Run pip install highdicom, in another environment than '
            "that of MONAI Label's server, which needs pydicom 2."
        )


def write_segmentation(
    path: Path,
    structures: Sequence[Region],
    notes: Sequence[str],
    slices: Sequence[Slice],
    decision: str,
    verdict: str,
    algorithm_type: str = "AUTOMATIC",
) -> None:
    """Write a binary Segmentation, with a frame for each structure in each slice that it is in.

    Args:
        structures: on the grid of the ``slices``.
        notes: for each structure, how far to trust it.
        decision: in a word, for the PACS's list of series.
        verdict: in sentences.
        algorithm_type: "SEMIAUTOMATIC" once a reader has reviewed the structures.
    """
    import highdicom

    shape = (*slices[0].shape, len(slices))
    is_marked = np.zeros((len(slices), 1, 1, len(structures)), dtype=bool)
    for number, structure in enumerate(structures):
        is_marked[structure.voxels % len(slices), 0, 0, number] = True
    # A file needs a frame, even an empty one.
    is_marked[0, 0, 0, 0] |= not is_marked.any()
    content: list[str | np.ndarray] = [
        verdict,
        *(part for one, note in zip(structures, notes, strict=True) for part in (one.name, note, one.voxels)),
    ]
    with reading_dicom(slices[0].path):
        derive = _deriving(highdicom.seg.Segmentation, slices, 1, f"segmentation: {decision}", content)
        segmentation = derive(
            is_marked,
            "BINARY",
            [
                _describe(place + 1, structure, notes[place], algorithm_type)
                for place, structure in enumerate(structures)
            ],
            content_label="SEGMENTATION",
            content_description=_long_string(verdict.partition(". ")[0]),
        )
        segmentation.ImageComments = verdict
        frames = defaultdict(list)
        for frame, place in enumerate(refer_to_sources(segmentation, slices)):
            frames[int(frame_number(segmentation, frame, "ReferencedSegmentNumber"))].append(place)
    segmentation.SegmentsOverlap = "YES" if _overlap(structures, shape) else "NO"
    masks = (mask for number, places in frames.items() for mask in _masks(structures[number - 1], shape, places))
    segmentation.add_new("PixelData", "OB", _packed(masks))
    _save(segmentation, path, LABEL_MARK)


def write_parametric_map(path: Path, variance: np.ndarray, slices: Sequence[Slice], name: str, number: int) -> None:
    """Write a variance (X, Y, Z) on the grid of the ``slices`` as floats. ``number`` orders the results' series."""
    import highdicom
    from pydicom.sr.codedict import codes

    frames = np.ascontiguousarray(variance.T, dtype="<f4")
    highest, meaning = max(float(frames.max()), 1e-6), f"{name} variance"
    mapping = highdicom.pm.RealWorldValueMapping(
        name,
        meaning,
        highdicom.sr.CodedConcept("1", "UCUM", "no units"),
        (0.0, highest),
        quantity_definition=codes.UMLS.Variance,
    )
    with reading_dicom(slices[0].path):
        derive = _deriving(highdicom.pm.ParametricMap, slices, number, meaning, [frames])
        parametric_map = derive(
            np.zeros((len(slices), 1, 1), dtype=np.float32),
            contains_recognizable_visual_features=False,
            real_world_value_mappings=[mapping],
            voi_lut_transformations=[highdicom.VOILUTTransformation(highest / 2, highest, None, "LINEAR_EXACT")],
            content_label=name.upper(),
            content_description=meaning,
        )
        places = refer_to_sources(parametric_map, slices)
    # dcmqi, and so Slicer, takes the frames to rise along the normal whatever their positions say.
    groups = [parametric_map.PerFrameFunctionalGroupsSequence[frame] for frame in np.argsort(places).tolist()]
    for index, of_frame in enumerate(groups, start=1):
        of_frame.FrameContentSequence[0].DimensionIndexValues = index
    parametric_map.PerFrameFunctionalGroupsSequence = groups
    # The standard asks for a side, and dcmqi cannot read a map without this group.
    anatomy = pydicom.Dataset()
    anatomy.AnatomicRegionSequence = [highdicom.sr.CodedConcept.from_code(codes.SCT.AnatomicalStructure)]
    anatomy.FrameLaterality = "U"
    parametric_map.SharedFunctionalGroupsSequence[0].FrameAnatomySequence = [anatomy]
    parametric_map.FloatPixelData = frames.tobytes()
    del frames
    _save(parametric_map, path, MAP_MARK)


def stand_ins_for(slices: Sequence[Slice]) -> list[pydicom.Dataset]:
    """Return for each slice an image of one pixel, of its patient and study and in its place. Its UID is its index."""
    first = slices[0]
    if not (first.study and all(plane.instance for plane in slices)):
        raise InputError(f"{first.path}: has lost its UIDs, so that nothing can refer to it. Export the series again.")
    tags = read_tags(first.path, PIXELS)
    tags.remove_private_tags()
    tags.decode()
    steps = np.reshape(first.steps, (2, 3))
    sizes = np.linalg.norm(steps, axis=1)
    distance = normal_of(steps) @ np.subtract(slices[-1].position, first.position) / (len(slices) - 1)
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "NumberOfFrames"):
        tags.pop(keyword, None)
    for keyword in _OF_THE_STUDY:
        setattr(tags, keyword, _if_valid(keyword, tags.get(keyword)))
    tags.SOPClassUID, tags.Rows, tags.Columns = MRImageStorage, 1, 1
    tags.FrameOfReferenceUID = first.space or generate_uid(entropy_srcs=[first.series])
    tags.ImageOrientationPatient, tags.PixelSpacing = _decimals(steps / sizes[:, None]), _decimals(sizes[::-1])
    tags.SliceThickness = tags.SpacingBetweenSlices = _decimals(distance)[0]
    stand_ins = []
    for index, plane in enumerate(slices):
        stand_in = pydicom.Dataset({element.tag: element for element in tags})
        stand_in.add_new("SOPInstanceUID", "UI", str(index))
        stand_in.add_new("ImagePositionPatient", "DS", _decimals(plane.position))
        stand_ins.append(stand_in)
    return stand_ins


def _if_valid(keyword: str, value: object) -> object:
    """Return a tag's value, or None where an anonymiser has left a word in place of a date or a sex."""
    if keyword == "PatientSex":
        return value if value in ("M", "F", "O") else None
    try:
        return (DA if keyword.endswith("Date") else TM)(value) if keyword.endswith(("Date", "Time")) else value
    except ValueError:
        return None


def _decimals(numbers: ArrayLike) -> list[str]:
    return [format_number_as_ds(round(float(number), 10)) for number in np.ravel(numbers)]


def _deriving(
    kind: _Constructor, slices: Sequence[Slice], number: int, title: str, content: Iterable[str | np.ndarray]
) -> _Constructor:
    """Return a constructor of highdicom's that has its sources, its UIDs and its maker filled in.

    The UIDs follow from the content, so that a PACS keeps an equal result once, and a changed one beside it.
    """
    digest = hashlib.sha256()
    for part in (__version__, title, *(f"{plane.instance} {plane.frame}" for plane in slices), *content):
        digest.update(part.encode(errors="replace") if isinstance(part, str) else np.ascontiguousarray(part).data)
    return partial(
        kind,
        stand_ins_for(slices),
        series_instance_uid=generate_uid(entropy_srcs=["series", digest.hexdigest()]),
        sop_instance_uid=generate_uid(entropy_srcs=["instance", digest.hexdigest()]),
        series_number=_SERIES_NUMBER + number,
        instance_number=1,
        series_description=f"{SOFTWARE} {title} (research only)",
        content_creator_name=f"{SOFTWARE}^",
        manufacturer=SOFTWARE,
        manufacturer_model_name=SOFTWARE,
        software_versions=__version__,
        device_serial_number="0",
        specific_character_set="ISO_IR 192",
    )


def refer_to_sources(result: pydicom.Dataset, slices: Sequence[Slice]) -> list[int]:
    """Give a result the size and the UIDs of the true slices, and return the index of each frame's slice."""
    result.Columns, result.Rows = slices[0].shape
    places = []
    for groups in result.PerFrameFunctionalGroupsSequence:
        stand_in = groups.DerivationImageSequence[0].SourceImageSequence[0]
        places.append(int(stand_in.ReferencedSOPInstanceUID))
        source, reference = slices[places[-1]], _reference_to(slices[places[-1]])
        reference.PurposeOfReferenceCodeSequence = stand_in.PurposeOfReferenceCodeSequence
        reference.SpatialLocationsPreserved = "YES"
        if source.frame is not None:
            reference.ReferencedFrameNumber = source.frame + 1
        groups.DerivationImageSequence[0].SourceImageSequence = [reference]
    files = {plane.instance: plane for plane in slices}.values()
    result.SourceImageSequence = list(map(_reference_to, files))
    result.ReferencedSeriesSequence = []
    for series in dict.fromkeys(plane.series for plane in files):
        item = pydicom.Dataset()
        item.SeriesInstanceUID = series
        item.ReferencedInstanceSequence = [_reference_to(plane) for plane in files if plane.series == series]
        result.ReferencedSeriesSequence.append(item)
    return places


def _reference_to(plane: Slice) -> pydicom.Dataset:
    reference = pydicom.Dataset()
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = plane.kind, plane.instance
    return reference


def _describe(number: int, structure: Region, note: str, algorithm_type: str) -> "highdicom.seg.SegmentDescription":
    """Return a segment's description, with the standard's codes for its name and side, or else as tissue."""
    import highdicom
    from pydicom.sr.codedict import codes

    side, rest = side_and_rest(structure.name)
    coded = _coded_structures()
    # The left ventricle has a code of its own, but the side of a kidney is a modifier.
    key = side + rest if side + rest in coded else rest
    category, kind = coded.get(key, (codes.SCT.Tissue, codes.SCT.Tissue))
    description = highdicom.seg.SegmentDescription(
        number,
        _long_string(structure.printable_name),
        category,
        kind,
        algorithm_type,
        highdicom.AlgorithmIdentificationSequence(SOFTWARE, codes.DCM.ArtificialIntelligence, __version__),
        display_color=highdicom.color.CIELabColor.from_rgb(*rgb_of(structure.value)),
    )
    if side in ("left", "right") and key == rest and key in coded:
        modifier = highdicom.sr.CodedConcept.from_code(getattr(codes.SCT, side.title()))
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [modifier]
    if note:
        description.SegmentDescription = note
    return description


@cache
def _coded_structures() -> dict[str, tuple["Code", "Code"]]:
    """Return the codes of each known structure's category and kind, by its plain name."""
    from pydicom.sr.codedict import codes

    categories = {_ANATOMY: codes.SCT.AnatomicalStructure, _LESIONS: codes.SCT.MorphologicallyAbnormalStructure}
    return {
        plain_name(code.meaning): (category, code)
        for lists, category in categories.items()
        for number in lists
        for code in getattr(codes, f"cid{number}").concepts.values()
    }


def _long_string(text: str) -> str:
    """Return text that fits DICOM's Long String, which a backslash would part into two values."""
    return text.replace("\\", "/").encode(errors="replace")[:_LONG_STRING_BYTES].decode(errors="ignore")


def _overlap(structures: Sequence[Region], shape: Sequence[int]) -> bool:
    is_taken = np.zeros(np.prod(shape), dtype=bool)
    for structure in structures:
        is_taken[structure.voxels] = True
    return bool(np.count_nonzero(is_taken) < sum(len(structure.voxels) for structure in structures))


def _masks(structure: Region, shape: Sequence[int], places: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the structure's mask (rows, columns) in each of these slices."""
    columns, rows, slices = np.unravel_index(structure.voxels, shape)
    order = np.argsort(slices, kind="stable")
    starts = np.searchsorted(slices[order], np.arange(shape[2] + 1))
    for place in places:
        own, mask = order[starts[place] : starts[place + 1]], np.zeros(shape[1::-1], dtype=bool)
        mask[rows[own], columns[own]] = True
        yield mask


def _packed(masks: Iterable[np.ndarray]) -> bytes:
    """Return the masks as one run of bits, in which a frame may begin within a byte."""
    parts, left_over = [], np.zeros(0, dtype=bool)
    for mask in masks:
        bits = np.concatenate([left_over, mask.ravel()])
        whole_words, left_over = np.split(bits, [len(bits) // 16 * 16])
        parts.append(np.packbits(whole_words, bitorder="little").tobytes())
    last_word = np.packbits(np.pad(left_over, (0, -len(left_over) % 16)), bitorder="little")
    return b"".join([*parts, last_word.tobytes()])


def _save(result: pydicom.Dataset, path: Path, mark: str) -> None:
    result.preamble = mark.encode().ljust(128, b"\0")
    with new_file(path) as file, pydicom.config.disable_value_validation():
        pydicom.dcmwrite(file, result)
