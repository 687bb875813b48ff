"""Loading a case, with the checks that every bundle shares."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Transform
from monai.utils import ensure_tuple

from monai_uq.data.images import describe_grid, onto_grid, read_image, same_grid
from monai_uq.errors import InputError


class LoadCased(Transform):
    """Load "image" as float32 (C, X, Y, Z) and, if the case has one, "label" as class indices (1, X, Y, Z).

    "image" is one file, or one file a sequence. Sequences are resampled onto the first one's grid.
    The label must lie on the grid of one of them.

    Args:
        channels: names of the C channels that the network takes.
        label_values: the values that a label may hold. The ``k``-th smallest becomes class ``k``.
    """

    def __init__(self, channels: Sequence[str], label_values: Iterable[int] = (0, 1)) -> None:
        self.channels = list(channels)
        self.label_values = torch.tensor(sorted(label_values), dtype=torch.float32)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case = dict(data)
        paths = ensure_tuple(case["image"])
        sequences = [read_image(path) for path in paths]
        if (found := sum(len(sequence) for sequence in sequences)) != len(self.channels):
            raise InputError(
                f"{', '.join(map(str, paths))}: has {found} channel(s), but the model takes {len(self.channels)} "
                f"({', '.join(self.channels)}). Give images with these channels, or a model trained on yours."
            )
        for sequence in sequences:
            if torch.eq(*sequence.as_tensor().flatten(1).aminmax(dim=1)).any():
                raise InputError(f"{sequence.meta['filename_or_obj']}: every voxel has one value. Export it again.")
        image = torch.cat([onto_grid(sequence, sequences[0], "bilinear") for sequence in sequences])
        case["image"] = MetaTensor(image, meta=dict(sequences[0].meta))
        if "label" in case:
            case["label"] = self._load_label(case["label"], sequences)
        return case

    def _load_label(self, path: PathLike, sequences: Sequence[MetaTensor]) -> MetaTensor:
        label, reference = read_image(path), sequences[0]
        if len(label) != 1:
            raise InputError(f"{path}: has {len(label)} channels. A label needs one whole number a voxel.")
        if not any(same_grid(label, sequence) for sequence in sequences):
            raise InputError(
                f"{path}: the label's grid ({describe_grid(label)}) differs from that of its image "
                f"{reference.meta['filename_or_obj']} ({describe_grid(reference)}). Resample the label onto the image."
            )
        values = label.as_tensor().unique()
        # Labels stored as scaled integers or floats are whole only to within rounding.
        unknown = values[(values[:, None] - self.label_values).abs().amin(dim=1) > 1e-2]
        if len(unknown):
            raise InputError(
                f"{path}: holds the label value(s) {', '.join(f'{value:g}' for value in unknown[:5])}, but only "
                f"{self.label_values.int().tolist()} are known. Mend the file, or the data set's list of labels."
            )
        classes = torch.bucketize(onto_grid(label, reference, "nearest").round(), self.label_values)
        return MetaTensor(classes.to(torch.int16), meta={**reference.meta, "filename_or_obj": str(path)})
