"""What the tags of a DICOM label say of its segments: which is the background, and on which side each lies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import pydicom

from monai_uq.io.structure_names import plain_name, side_and_rest

_BACKGROUND_CODE = "125040"
# In SNOMED CT, and in the older SNOMED RT.
_SIDE_CODES = {"7771000": "left", "G-A101": "left", "24028007": "right", "G-A100": "right"}
# The sequences that say what a segment or a region of interest is, and those that say where in the body it lies.
_KINDS = ("SegmentedPropertyTypeCodeSequence", "RTROIIdentificationCodeSequence")
_PLACES = ("AnatomicRegionSequence", "PrimaryAnatomicStructureSequence")
_KIND_MODIFIERS = ("SegmentedPropertyTypeModifierCodeSequence",)
_PLACE_MODIFIERS = ("AnatomicRegionModifierSequence", "PrimaryAnatomicStructureModifierSequence")


def is_background(segment: pydicom.Dataset) -> bool:
    """Return whether the code or the label of a segment calls it the background, whatever its number."""
    is_coded = any(kind.get("CodeValue") == _BACKGROUND_CODE for kind in _codes_in([segment], _KINDS))
    return is_coded or plain_name(str(segment.get("SegmentLabel") or "")) == "background"


def structure_segments(tags: pydicom.Dataset) -> dict[int, pydicom.Dataset]:
    """Return the segments of a Segmentation other than its background, by their numbers."""
    segments = tags.get("SegmentSequence", ())
    return {int(segment.SegmentNumber): segment for segment in segments if not is_background(segment)}


def segment_labels(segments: Mapping[int, pydicom.Dataset]) -> dict[int, str]:
    """Return the label of each segment, as it is written."""
    return {number: str(segment.get("SegmentLabel") or "") for number, segment in segments.items()}


def coded_side(description: pydicom.Dataset) -> str:
    """Return the side, "left" or "right", that modifies the code of what a structure is, or no text if none does."""
    # Older writers put the modifier beside the code, and not within it.
    return _side_of(_codes_in([description, *_codes_in([description], _KINDS)], _KIND_MODIFIERS))


def with_sides(labels: Mapping[int, str], descriptions: Mapping[int, pydicom.Dataset]) -> dict[int, str]:
    """Return the names of structures: each label, followed by its coded side where it does not state one itself.

    The side of the region in which a structure lies counts only where it tells equal labels apart, so that a tumour in
    the left lung is still called a tumour.

    Args:
        descriptions: by the same numbers, the items of the Segment Sequence or of the RT ROI Observations Sequence.
    """
    sides = {number: coded_side(one) or _side_of_place(one) for number, one in descriptions.items()}
    sides_of_label = defaultdict(set)
    for number, label in labels.items():
        sides_of_label[plain_name(label)].add(sides.get(number, ""))
    names = dict(labels)
    for number, label in labels.items():
        if sides.get(number) and plain_name(label) and not side_and_rest(label)[0]:
            tells_apart = len(sides_of_label[plain_name(label)]) > 1
            if tells_apart or coded_side(descriptions[number]):
                names[number] = f"{label} {sides[number]}"
    return names


def _side_of_place(description: pydicom.Dataset) -> str:
    """Return the side in the modifier of a structure's anatomic region, or within a code such as "Left lung"."""
    codes = _codes_in([description], (*_KINDS, *_PLACES))
    return _side_of(_codes_in([description, *codes], _PLACE_MODIFIERS)) or _side_of(codes)


def _side_of(codes: Iterable[pydicom.Dataset]) -> str:
    """Return the one side that some codes state. It is empty if they state none, or both."""
    sides = {
        _SIDE_CODES.get(code.get("CodeValue")) or side_and_rest(str(code.get("CodeMeaning") or ""))[0] for code in codes
    } - {""}
    return sides.pop() if sides in ({"left"}, {"right"}) else ""


def _codes_in(items: Iterable[pydicom.Dataset], keywords: tuple[str, ...]) -> list[pydicom.Dataset]:
    return [code for item in items for keyword in keywords for code in item.get(keyword) or ()]
