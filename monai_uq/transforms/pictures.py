"""Loading a 2D case."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Transform

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.io.images import read_image
from monai_uq.io.labels import as_classes, misses_its_image, read_label, read_label_on
from monai_uq.io.pictures import WHITE, is_picture
from monai_uq.io.planes import read_plane
from monai_uq.io.segments import segment_names


class LoadPictured(Transform):
    """Load "image" as float32 (C, X, Y) and, if the case has one, "label" as class indices (1, X, Y).

    The image is a picture, or a volume of one slice. X runs across a picture.

    Args:
        channels: names of the C channels that the network takes. A grey picture serves for three colours.
        labels: name of each label value. With one structure, white in a mask is that structure.
    """

    def __init__(self, channels: Sequence[str], labels: Mapping[int, str]) -> None:
        self.channels, self.labels = list(channels), dict(sorted(labels.items()))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        case, item = Case.of_item(data), dict(data)
        if case.fault:
            raise InputError(case.fault)
        paths = case.sources
        image = read_plane(paths)
        if len(image) == 1 and len(self.channels) == 3 and case.is_picture:
            image = MetaTensor(image.as_tensor().repeat(3, 1, 1), meta=image.meta)
        if len(image) != len(self.channels):
            raise InputError(
                f"{paths[0]}: has {len(image)} channel(s), but the model takes {len(self.channels)} "
                f"({', '.join(self.channels)}). Give images with these channels, or a model trained on yours."
            )
        if torch.equal(*image.as_tensor().aminmax()):
            raise InputError(f"{paths[0]}: every pixel has one value. Export it again.")
        item["image"] = image
        if "label" in item:
            item["label"] = MetaTensor(
                self._classes(item["label"], paths[0], case.label_names or None), meta=dict(image.meta)
            )
        return item

    def _classes(self, path: PathLike, image_path: PathLike, described: Mapping[int, str] | None) -> torch.Tensor:
        image = read_image(image_path)
        if segment_names(path) or not (is_picture(path) or is_picture(image_path)):
            label = read_label_on([image], path, self.labels, described=described)
        else:
            label = read_label(path, self.labels, described=described)
        if label.shape[1:] != image.shape[1:]:
            raise misses_its_image(label, image)
        values, structures = label.as_tensor()[..., 0], [value for value in self.labels if value]
        if len(structures) == 1 and is_picture(path):
            values = values.where(values != WHITE, structures[0])
        return as_classes(values, self.labels, path)
