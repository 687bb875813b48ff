"""The lines that the page draws on a slice, as SVG paths in the slice's pixels."""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

import numpy as np

from monai_uq.base.colours import CANDIDATE, DIMMED, colour_of
from monai_uq.base.regions import Mask
from monai_uq.report.encoding import outline_rings, ring_path
from monai_uq.report.planes import Plane
from monai_uq.viewer.boxes import inside_of
from monai_uq.viewer.case import OpenCase

# Its "layer", its "path", and any "colour", "number" within its layer, and "emphasis": "chosen" or "dimmed".
Line = dict[str, object]


def lines_in(case: OpenCase, plane: Plane, layers: Collection[str], structure: str, lesion: int) -> list[Line]:
    """Return the lines of some layers in a slice, the lowest first.

    A chosen ``structure`` stands out among the others, and alone has its margins, plausible outlines and truth.
    """
    chosen, overlays, label = case.values_in(structure), case.overlays, case.label

    def of_chosen(masks: Iterable[Mask]) -> list[Mask]:
        return [mask for mask in masks if mask.value in chosen or not chosen]

    def drawn(layer: str, masks: Iterable[Mask], **style: object) -> Iterator[Line]:
        for mask in masks:
            if path := _path_round(mask, plane):
                yield {"layer": layer, "colour": colour_of(mask.value), "path": path, **style}

    lines: list[Line] = []
    if case.ellipses and "ellipses" in layers:
        lines.append({"layer": "ellipses", "path": case.ellipses.outline(plane)})
    if lesion and lesion in case.lesions and "outline" in layers:
        lines += drawn("lesion", [case.lesions[lesion]])
    for number, outline in enumerate(overlays.plausible_outlines if "outlines" in layers else (), start=1):
        lines += drawn("outlines", of_chosen(outline.masks), colour=outline.colour, number=number)
    for side in ("inner", "outer") if "margins" in layers else ():
        lines += drawn(side, overlays.margins(side, chosen))
    if "model" in layers:
        unchanged = {line["path"] for line in drawn("outline", of_chosen(label.masks))}
        lines += [line for line in drawn("model", of_chosen(case.model_label.masks)) if line["path"] not in unchanged]
    if "opinion" in layers:
        lines += drawn("opinion", of_chosen(overlays.second_opinion))
    if "candidates" in layers:
        here = [mask for mask in of_chosen(case.candidates) if _is_cut_by(mask, plane)]
        left = [mask for mask in here if not (mask.inside & inside_of(label.masks_of(mask.value), mask.box)).any()]
        lines += drawn("candidates", left, colour=CANDIDATE)
    if "outline" in layers:
        others = [mask for mask in label.masks if chosen and mask.value not in chosen]
        lines += drawn("outline", others, colour=DIMMED, emphasis="dimmed")
        lines += drawn("outline", of_chosen(label.masks), emphasis="chosen" if chosen and not lesion else "")
    # Dashed and on top, so that both show where they agree.
    for number, truth in enumerate(overlays.truths if "truth" in layers else (), start=1):
        lines += drawn("truth", of_chosen(truth.masks), colour=truth.colour, number=number)
    return lines


def _is_cut_by(mask: Mask, plane: Plane) -> bool:
    return mask.box[plane.axis].start <= plane.index < mask.box[plane.axis].stop


def _path_round(mask: Mask, plane: Plane) -> str:
    """Return an SVG path round the mask, which is empty where the plane misses it."""
    if not _is_cut_by(mask, plane):
        return ""
    section = mask.inside.transpose(plane.axis, *plane.axes)[plane.index - mask.corner[plane.axis]]
    origin, *ahead = plane.in_pixels(mask.corner + np.vstack([np.zeros(3), np.eye(3)[list(plane.axes)]]))
    placing = np.vstack([ahead - origin, origin])
    return _path_of_section(np.packbits(section).tobytes(), section.shape, tuple(placing.flat))


# An edit changes one of a slice's hundred outlines, and the others need not be traced again.
@lru_cache(maxsize=512)
def _path_of_section(bits: bytes, shape: tuple[int, int], placing: tuple[float, ...]) -> str:
    """Return an SVG path round a packed 2D mask. ``placing`` has its two axes' steps and its origin, in pixels."""
    section = np.unpackbits(np.frombuffer(bits, np.uint8), count=shape[0] * shape[1]).reshape(shape)
    steps, origin = np.reshape(placing[:4], (2, 2)), placing[4:]
    return "".join(ring_path(ring @ steps + origin) for ring in outline_rings(section))
