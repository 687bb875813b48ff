"""Loading a volume or a picture with its label, with the checks that every bundle shares."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.data.utils import AFFINE_TOL
from monai.transforms import Transform
from monai.utils import ensure_tuple_rep
from nibabel.affines import voxel_sizes
from scipy.linalg import polar

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.io.images import (
    join_channels,
    open_image,
    oriented_affine,
    parse_orientation,
    ras_axes,
    read_image,
)
from monai_uq.io.labels import as_classes, misses_its_image, read_label, read_label_on
from monai_uq.io.limits import check_resampling, check_spacing, check_voxel_count
from monai_uq.io.pictures import WHITE, is_picture
from monai_uq.io.planes import read_plane
from monai_uq.io.segments import segment_names
from monai_uq.prediction.surface import shell_names
from monai_uq.upstream.untyped import Item, NewItem

# As JSON, which survives collation.
LABEL_NAMES_KEY = "label_names"


class LoadCased(Transform):
    """Load "image" as float32 (C, X, Y, Z) and, if the case has one, "label" as class indices (1, X, Y, Z).

    "image" is one file, DICOM series or tensor, or a file for each sequence. Sequences are resampled onto the first
    one's grid. So is the label, which may be cropped, or be a DICOM Segmentation or RT Structure Set. A "phase" picks
    one volume of a 4D image, and a "fault", which a search for cases noted, is raised here.

    Args:
        channels: names of the C channels that the network takes.
        label_values: the values that a label may hold. The ``k``-th smallest becomes class ``k``. Given each with its
            name, the segments of a ``.seg.nrrd`` or a DICOM file are matched by name.
        spacing: voxel size in mm, along right, anterior and superior, to which a later step resamples. An image
            for which that is absurd is then refused before it is read, and all formats resample to one grid.
        orientation: towards where the axes run in files that do not say, such as "LAS". With None they are refused.
        structures: of a surface model, as in ``StructureMasksd``. A label may then have a segment for each, named as
            the model names it.
    """

    def __init__(
        self,
        channels: Sequence[str],
        label_values: Iterable[int] = (0, 1),
        spacing: Sequence[float] | float | None = None,
        orientation: str | None = None,
        structures: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.spacing = None if spacing is None else np.array(ensure_tuple_rep(spacing, 3), dtype=float)
        self.channels = list(channels)
        self.label_values = sorted(map(int, label_values))
        self.label_names = dict(label_values) if isinstance(label_values, Mapping) else None
        self.orientation = orientation
        self._shell_names = shell_names(structures or {}, self.label_names or {})
        if orientation is not None:
            parse_orientation(orientation)

    def __call__(self, data: Item) -> NewItem:
        case, item = Case.of_item(data), dict(data)
        if case.fault:
            raise InputError(case.fault)
        paths = case.sources
        is_resampled = self._check_headers(paths)
        sequences = [read_image(path, case.phase, self.orientation) for path in paths]
        found = sum(len(sequence) for sequence in sequences)
        if found != len(self.channels):
            raise InputError(
                f"{', '.join(map(str, paths))}: has {found} channel(s), but the model takes {len(self.channels)} "
                f"({', '.join(self.channels)}). Give images with these channels, or a model trained on yours. "
                "If they are phases in time, save each as a file of its own."
            )
        for sequence in sequences:
            if any(torch.equal(*channel.aminmax()) for channel in sequence.as_tensor()):
                raise InputError(f"{sequence.meta['filename_or_obj']}: every voxel has one value. Export it again.")
        item["image"] = join_channels(sequences)
        if "label" in item:
            item["label"] = self._load_label(item["label"], sequences, case.label_names or None)
        for key in {"image", "label"} & {*item} if is_resampled else ():
            item[key].affine = _without_ties(item[key].affine)
        return item

    def _check_headers(self, paths: Sequence[PathLike]) -> bool:
        """Refuse what is absurd, and say whether the image will be resampled."""
        headers = [open_image(path) for path in paths]
        for path, header in zip(paths, headers, strict=True):
            if header.unmeasured:
                raise InputError(f"{path}: {header.unmeasured}")
            check_spacing(path, header.grid.spacing)
            if not header.grid.is_oriented and self.orientation is None:
                raise InputError(
                    f"{path}: does not say where left, anterior and superior are, which the model must know. Save it "
                    "with its orientation, or state towards where its axes run, as in --orientation LAS."
                )
        first = headers[0].grid
        check_voxel_count(paths[0], first.shape)
        check_voxel_count(paths[0], [*first.shape, len(self.channels)], "with all channels on its grid, has")
        if self.spacing is None:
            return False
        axes = ras_axes(oriented_affine(first, self.orientation))
        spacing = first.spacing[axes]
        # To MONAI's Spacing, a size that is not positive keeps the image's own.
        target = np.where(self.spacing > 0, self.spacing, spacing)
        check_resampling(paths[0], [first.shape[axis] for axis in axes], spacing, target, len(self.channels))
        return not np.allclose(spacing, target, atol=AFFINE_TOL)

    def _load_label(
        self, path: PathLike, sequences: Sequence[MetaTensor], described: Mapping[int, str] | None
    ) -> MetaTensor:
        names = self.label_names
        if self._shell_names and set(self._shell_names.values()) == set(segment_names(path).values()):
            names = self._shell_names
        label = read_label_on(sequences, path, names, self.orientation, described=described)
        meta = label.meta | {LABEL_NAMES_KEY: json.dumps(self.label_names)}
        return MetaTensor(as_classes(label.as_tensor(), self.label_values, path), meta=meta)


def _without_ties(affine: torch.Tensor) -> torch.Tensor:
    """Return nearly the same affine, so that its last digits, which differ by format, do not sway ``Spacing``.

    That aligns grids by a corner if the axes are square to within 1e-8, and otherwise by the centre. It also rounds
    the size, which from 0.5 mm to 1 mm often ends in exactly a half.
    """
    matrix, sizes = affine.numpy().copy(), voxel_sizes(affine.numpy())
    directions = matrix[:3, :3] / sizes
    square = polar(directions)[0]
    matrix[:3, :3] = (square if np.allclose(square, directions, atol=2e-5) else directions) * sizes * (1 + 1e-5)
    return torch.from_numpy(matrix)


class LoadPictured(Transform):
    """Load "image" as float32 (C, X, Y) and, if the case has one, "label" as class indices (1, X, Y).

    The image is a picture, or a volume of one slice. X runs across a picture.

    Args:
        channels: names of the C channels that the network takes. A grey picture serves for three colours.
        labels: name of each label value. With one structure, white in a mask is that structure.
    """

    def __init__(self, channels: Sequence[str], labels: Mapping[int, str]) -> None:
        self.channels, self.labels = list(channels), dict(sorted(labels.items()))

    def __call__(self, data: Item) -> NewItem:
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
