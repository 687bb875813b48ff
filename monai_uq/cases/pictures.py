"""Data sets of 2D pictures with masks."""

from contextlib import suppress
from dataclasses import replace

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, LabelledCases, existing_source
from monai_uq.cases.decathlon import read_decathlon
from monai_uq.cases.descriptions import description_in
from monai_uq.io.pictures import WHITE
from monai_uq.io.planes import read_plane

_COLOURS = ["red", "green", "blue"]
# More values than this are the grey levels of a smoothed or compressed mask.
_MAX_UNNAMED_LABELS = 16


def read_pictures(dataset_dir: PathLike | None, structure: str = "structure") -> LabelledCases:
    """The labelled pictures of a folder with ``images/`` and ``masks/`` or raters' folders, or of a list.

    The channels are red, green and blue if any picture is in colour.

    Args:
        structure: the name of what black-and-white masks show. It gets the label value 1.
    """
    found = read_decathlon(dataset_dir)
    counts = set(map(_count_channels, found.cases)) - {0}
    count = max(counts, default=1)
    channels = {1: ["grey"], 3: _COLOURS}.get(count) or [f"channel {number + 1}" for number in range(count)]
    values = set(found.labels) - {0}
    if description_in(found.root).is_file():
        return replace(found, channels=channels)
    if len(values) > _MAX_UNNAMED_LABELS:
        raise InputError(
            f"{existing_source(dataset_dir)}: its masks hold {len(values)} grey levels, as after smoothing or JPEG "
            "compression. Save them as PNG with one whole number a structure, or name the values in a dataset.json."
        )
    labels = {0: "background", 1: str(structure)} if values <= {1, WHITE} else found.labels
    return replace(found, channels=channels, labels=labels)


def _count_channels(case: Case) -> int:
    with suppress(InputError):  # It is named when its case is loaded.
        return len(read_plane(case.images))
    return 0
