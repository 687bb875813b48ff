"""The findings that one scan gives by itself, from its structures' shapes and from what their names say."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

import numpy as np

from monai_uq.base.findings import OPENINGS, Finding
from monai_uq.io.anatomy import is_on_the_midline, is_scattered, place_in_series, side_and_pair, usual_pieces
from monai_uq.prediction.survey import Contact, ScanSurvey, StructureSurvey

# Of each structure, by label value.
Findings = dict[int, list[Finding]]

# The patient's directions towards which each of the world's axes falls and rises.
DIRECTIONS = (("left", "right"), ("back", "front"), ("bottom", "top"))
# A ventricle narrows towards its apex, so one that is this wide at both ends has lost that.
_BLUNT = 0.55
# It is also about as long as it is wide, so one that is much shorter and ends at its widest has lost its base. Whole
# hearts come near enough to this that a laxer rule would keep some of them out of a study.
_WIDEST, _SHORT = 0.9, 0.75
_OFF_THE_MIDLINE_MM = 15


@dataclass(frozen=True)
class Habit:
    """What a cohort shows of a structure whose name may say nothing.

    Attributes:
        num_pieces: of which it usually consists, or None if that varies.
        has_gaps: whether empty slices within it are common, as between the discs of a spine.
    """

    num_pieces: int | None = None
    has_gaps: bool = False


def findings_in_scan(scan: ScanSurvey, habits: Mapping[int, Habit] | None = None, by_sides: bool = True) -> Findings:
    """Return the findings of each structure.

    Args:
        habits: by label value, if a cohort has shown any.
        by_sides: False if left and right are not to be believed of its header.
    """
    findings: Findings = {value: [] for value in scan.names}
    for value, own in scan.found.items():
        name, habit = scan.names[value], (habits or {}).get(value, Habit())
        # A picture shows one cut through an organ, which may be in any number of pieces.
        by_name = None if scan.is_flat else usual_pieces(name)
        num_pieces = None if is_scattered(name) else by_name or habit.num_pieces
        findings[value] += _fragments(own, num_pieces)
        findings[value] += _missing_slice(own, num_pieces == 1, bool(by_name) or not habit.has_gaps)
        if contacts := [contact for contact in own.contacts if _is_cut(contact, own, name, scan)]:
            findings[value].append(_cut_off(contacts, scan))
    cut = {value for value, own in findings.items() if any(finding.kind == "cut_off" for finding in own)}
    sides = _by_sides(scan, cut) if by_sides and scan.is_oriented and not scan.is_flat else ()
    for value, finding in (*_by_series(scan), *sides):
        add_finding(findings[value], finding)
    return findings


def findings_of(values: Sequence[int], findings: Findings) -> list[Finding]:
    """Return the findings of the structure with one label value. A union of several is only cut off with a part."""
    of_parts = [finding for value in values for finding in findings.get(value, ())]
    return of_parts if len(values) == 1 else [finding for finding in of_parts if finding.kind == "cut_off"][:1]


def add_finding(findings: list[Finding], finding: Finding) -> None:
    """Put a finding in its place among a structure's, unless that has one of its kind."""
    if all(own.kind != finding.kind for own in findings):
        findings.append(finding)
        findings.sort(key=lambda own: list(OPENINGS).index(own.kind))


def _cut_off(contacts: list[Contact], scan: ScanSurvey) -> Finding:
    """Return the finding of a structure that the field of view cuts at these faces."""
    where = ""
    if scan.is_oriented and scan.stack_axis is None and not scan.is_flat:
        steps = [np.array(scan.affine)[:3, own.axis] * (1 if own.is_upper else -1) for own in contacts]
        sides = [DIRECTIONS[axis][int(step[axis] > 0)] for step in steps for axis in [np.abs(step).argmax()]]
        where = f" at the {' and the '.join(dict.fromkeys(sides))}"
    size = "volume" if scan.size_name == "volume_ml" else "area"
    detail = f"it leaves the field of view{where}, so its {size} is only a lower bound"
    widest = max(contacts, key=lambda own: own.share)
    return Finding("cut_off", detail, widest.index, widest.axis)


def reversed_pairs(scan: ScanSurvey) -> dict[tuple[int, int], bool]:
    """Return, for the label values of each left and right structure that were both found, whether they are reversed."""
    pairs = {}
    for left, right in _pairs(scan):
        if left in scan.found and right in scan.found:
            margin = min(scan.found[value].radius for value in (left, right)) / 2
            pairs[left, right] = scan.found[left].centre[0] - scan.found[right].centre[0] > margin
    return pairs


def _is_cut(contact: Contact, own: StructureSurvey, name: str, scan: ScanSurvey) -> bool:
    if scan.is_flat:
        # Some of a picture's cells or vessels always lie on its edge.
        return not is_scattered(name) and own.largest_share >= 0.9 and contact.held >= 0.9 and contact.share >= 0.5
    if contact.axis == scan.stack_axis:
        return contact.is_deep and _cuts_the_heart(scan, contact)
    return contact.is_deep and contact.held >= (0.5 if is_scattered(name) else 0.2)


def _cuts_the_heart(scan: ScanSurvey, face: Contact) -> bool:
    """A stack is planned from the valves to the apex, so a heart that merely reaches its ends is whole."""
    figures = np.zeros((len(scan.found), 2))
    for row, own in zip(figures, scan.found.values(), strict=True):
        for contact in own.contacts:
            if (contact.axis, contact.is_upper) == (face.axis, face.is_upper):
                row[:] = contact.share, contact.opposite_share
    shares, opposite_shares = figures.T
    if median_low(np.minimum(shares, opposite_shares)) >= _BLUNT:
        return True
    lengths = np.array([own.lengths for own in scan.found.values()])
    length_over_width = lengths[:, face.axis].max() / np.delete(lengths, face.axis, axis=1).min(axis=1).max()
    return bool(shares.mean() >= _WIDEST and length_over_width < _SHORT)


def _fragments(own: StructureSurvey, usual: int | None) -> list[Finding]:
    if usual is None or own.num_pieces <= usual:
        return []
    detail = f"it has {own.num_pieces} pieces where {'one is' if usual == 1 else f'{usual} are'} usual"
    detail += f", and the largest holds {min(own.largest_share, 0.99):.0%}" if usual == 1 else ""
    return [Finding("fragments", detail, own.stray_index)]


def _missing_slice(own: StructureSurvey, is_one_piece: bool, is_rare: bool) -> list[Finding]:
    gap = own.gap
    if not (gap and is_rare):
        return []
    # Several empty slices between unlike sections are only the space between two fragments.
    is_clean_break = gap.share >= 0.01 and (gap.count == 1 or gap.overlap >= 0.5)
    if not (gap.is_abrupt or (is_one_piece and is_clean_break)):
        return []
    which = f"slice {gap.first}" if gap.count == 1 else f"slices {gap.first} to {gap.first + gap.count - 1}"
    return [Finding("missing_slice", f"it skips {which} of axis {gap.axis}", gap.index, gap.axis)]


def _pairs(scan: ScanSurvey) -> list[tuple[int, int]]:
    """Return the label values of each left structure and of its counterpart on the right."""
    values = {sided: value for value, name in scan.names.items() if (sided := side_and_pair(name))}
    return [
        (value, values["right", key])
        for (side, key), value in values.items()
        if side == "left" and ("right", key) in values
    ]


def _by_sides(scan: ScanSurvey, cut: set[int]) -> Iterator[tuple[int, Finding]]:
    """Yield the structures that lie on the other side than their names say, and the counterparts that are lacking."""
    pairs = reversed_pairs(scan)
    mirrored = ", as with every pair, so the mask or the header may be mirrored" * (
        len(pairs) > 1 and all(pairs.values())
    )
    for left, right in (pair for pair, is_reversed in pairs.items() if is_reversed):
        yield left, Finding("wrong_side", f"it has changed sides with {scan.names[right]}{mirrored}")
        yield right, Finding("wrong_side", f"it has changed sides with {scan.names[left]}{mirrored}")
    middles = [own.centre[0] for value, own in scan.found.items() if is_on_the_midline(scan.names[value])]
    middles = middles or [fmean(scan.found[value].centre[0] for value in pair) for pair in pairs]
    if not middles:
        return
    midline = float(np.median(middles))
    for left, right in _pairs(scan):
        for value, other, side in ((left, right, -1), (right, left, 1)):
            if value not in scan.found or other in scan.found or not usual_pieces(scan.names[value]):
                continue
            across, *rest = scan.found[value].centre
            if side * (midline - across) > _OFF_THE_MIDLINE_MM:
                yield value, Finding("wrong_side", f"it lies on the patient's {DIRECTIONS[0][side < 0]}")
            elif value not in cut and scan.holds(np.array([2 * midline - across, *rest]), scan.found[value].radius / 2):
                yield other, Finding("absent", f"the scan shows its place, across the midline from {scan.names[value]}")


def _by_series(scan: ScanSurvey) -> Iterator[tuple[int, Finding]]:
    """Yield each vertebra or rib that is lacking between two that were found."""
    places = {value: place for value, name in scan.names.items() if (place := place_in_series(name))}
    for value in places.keys() - scan.found.keys():
        series, number = places[value]
        found = {own[1]: other for other, own in places.items() if own[0] == series and other in scan.found}
        if found and min(found) < number < max(found):
            above, below = max(own for own in found if own < number), min(own for own in found if own > number)
            if below - above <= 3:
                between = f"{scan.names[found[above]]} and {scan.names[found[below]]}"
                yield value, Finding("absent", f"it should lie between {between}")
