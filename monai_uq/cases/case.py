"""One case, and lists of cases."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.io.images import image_stem, open_image, oriented_affine, ras_axes, read_channels
from monai_uq.io.pictures import is_picture
from monai_uq.io.tensors import file_of, open_tensor
from monai_uq.upstream.untyped import Item

logger = logging.getLogger(__name__)

LABEL_NAMES = ("ot", "msk", "lesion", "lesions", "label", "labels", "seg", "segmentation", "mask", "gt")
# The key under which MONAI's transforms see each field of a case that holds files.
_FILE_KEYS = {"images": "image", "labels": "label", "landmarks": "landmarks", "predictions": "predictions"}
_PLAIN_FIELDS = (
    "patient",
    "phase",
    "columns",
    "fault",
    "label_names",
    "label_regions",
    "ignored_value",
    "is_unreviewed",
)


@dataclass(frozen=True, eq=False)
class Case(Mapping[str, object]):
    """One scan to predict, with its files, ground truth and patient.

    To MONAI's data sets and dictionary transforms it is a read-only dictionary with the keys "case", "image",
    "label" and so on. ``dict(case)`` makes a real one.

    Args:
        name: the name of its outputs.
        images: a file or DICOM series, or one for each sequence. An image (C, *spatial) in memory becomes ``tensor``.
        labels: the ground truth, with one file or folder for each rater.
        patient: by default this is told from the name or from the DICOM files.
        phase: the index of one volume of a 4D image.
        columns: the text in its list's own columns, by heading.
        fault: why it cannot be loaded, if the search for cases has found that.
        label_names: the name of each label value, if its data set gives them.
        label_regions: by name, the label values of each region that its data set describes.
        landmarks: 3D Slicer's closed curves, which serve as ground truth in place of labels.
        predictions: the files that each member of a folder of saved predictions holds for it.
        is_unreviewed: whether its label is a prediction that nobody has changed.
        tensor: the image, if it is in memory. ``images`` then holds the file on whose grid it lies, if it names one.
        extras: any other entries of the dictionary that it was made from.
        ignored_value: marks the voxels of its labels that nobody has outlined, as nnU-Net's "ignore" label does.

    Example:
        >>> case = Case("a", "scan.nii.gz", "label.nii.gz")
    """

    name: str
    images: tuple[Path, ...] = ()
    labels: tuple[Path, ...] = ()
    patient: str | None = None
    phase: int | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    fault: str = ""
    label_names: Mapping[int, str] = field(default_factory=dict)
    label_regions: Mapping[str, Sequence[int]] = field(default_factory=dict)
    landmarks: Path | None = None
    predictions: tuple[Path, ...] = ()
    is_unreviewed: bool = False
    tensor: MetaTensor | None = None
    extras: Mapping[str, object] = field(default_factory=dict)
    ignored_value: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.images, torch.Tensor | np.ndarray):
            image = self.images
            if image.ndim < 4 and not isinstance(image, MetaTensor):
                # A picture that is taken with its rows and columns exchanged gives a wrong result without any error.
                raise InputError(
                    f"{self.name or 'The image'}: is a plain array of the shape {tuple(image.shape)}, which does not "
                    "say what its axes are. Give a volume with its channels first, as (C, X, Y, Z). Give a picture as "
                    "a MetaTensor (C, width, height), which for a grey array from PIL is MetaTensor(array.T[None])."
                )
            tensor = (
                image
                if isinstance(image, MetaTensor)
                else MetaTensor(image if torch.is_tensor(image) else np.ascontiguousarray(image))
            )
            object.__setattr__(self, "tensor", tensor)
            object.__setattr__(self, "images", file_of(tensor))
        for name in ("images", "labels", "predictions"):
            given = getattr(self, name)
            if given is not None and not _are_paths(given):
                raise InputError(f"{self.name}: its {name} must be paths, but are a {type(given).__name__}.")
            object.__setattr__(self, name, () if given is None else tuple(map(Path, ensure_tuple(given))))
        object.__setattr__(self, "landmarks", self.landmarks and Path(self.landmarks))
        object.__setattr__(self, "patient", None if self.patient is None else str(self.patient))

    @classmethod
    def of_item(cls, item: Item) -> "Case":
        """Return the case that one of MONAI's dictionaries describes. Without a "case", its image's file names it."""
        if isinstance(item, Case):
            return item
        rest = dict(item)
        fields = {
            name: rest.pop(key)
            for name, key in _FILE_KEYS.items()
            if rest.get(key) is not None and _are_paths(rest[key])
        }
        fields |= {name: rest.pop(name) for name in _PLAIN_FIELDS if rest.get(name) is not None}
        if isinstance(rest.get("image"), torch.Tensor | np.ndarray):
            fields["images"] = rest.pop("image")
        case = cls(str(rest.pop("case", None) or ""), **fields, extras=rest)
        return case if case.name else replace(case, name=image_stem(case.images[0]) if case.images else "image")

    @property
    def is_labelled(self) -> bool:
        """Return whether it has a ground truth, as labels or as landmarks."""
        return bool(self.labels or self.landmarks)

    @property
    def source(self) -> str:
        """Return its image files, or else its name, for a message."""
        return ", ".join(map(str, self.images)) or self.name

    @property
    def sources(self) -> tuple[PathLike, ...]:
        """Return what the readers take as its images: the files, or the tensor in their place."""
        if self.tensor is None and not self.images:
            raise InputError(f"{self.name}: has no image. Give its file, or a tensor.")
        return self.images if self.tensor is None else (open_tensor(self.tensor, f"{self.name} (in memory)"),)

    @property
    def is_picture(self) -> bool:
        """Return whether its image is a 2D picture's file, or such an array without a pixel size."""
        if self.images:
            return is_picture(self.images[0])
        grid = open_image(self.sources[0]).grid
        return grid.shape[2] == 1 and not grid.measured_axes

    def read_image(self) -> MetaTensor:
        """Read its images as the channels of one image (C, X, Y, Z), on the grid of the first."""
        return read_channels(self.sources, self.phase)

    def __getitem__(self, key: str) -> object:
        return self._as_item()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._as_item())

    def __len__(self) -> int:
        return len(self._as_item())

    def __repr__(self) -> str:
        stated = (f"{name}={value!r}" for name, value in vars(self).items() if name != "tensor" and _is_stated(value))
        return f"Case({', '.join(stated)})"

    def _as_item(self) -> dict[str, object]:
        item: dict[str, object] = {"case": self.name}
        for name, key in _FILE_KEYS.items():
            if files := getattr(self, name):
                texts = list(map(str, ensure_tuple(files)))
                item[key] = texts if len(texts) > 1 else texts[0]
        if self.tensor is not None:
            item["image"] = self.tensor
        return (
            item
            | {name: getattr(self, name) for name in _PLAIN_FIELDS if _is_stated(getattr(self, name))}
            | dict(self.extras)
        )


def _are_paths(value: object) -> bool:
    return all(isinstance(one, str | os.PathLike) for one in (value if isinstance(value, list | tuple) else [value]))


def _is_stated(value: object) -> bool:
    """Return whether a field of a case holds anything. The phase 0 does."""
    return not (value is None or value is False or (isinstance(value, str | tuple | Mapping) and not value))


def as_cases(items: Iterable[Item]) -> list[Case]:
    """Return the cases that a user has given, as cases or as MONAI's dictionaries."""
    return list(map(Case.of_item, items))


@dataclass(frozen=True)
class LabelledCases:
    """A data set on disk: its cases, the names of its input channels, and the names of its label values."""

    root: Path
    cases: list[Case]
    channels: list[str]
    labels: Mapping[int, str]


def existing_source(dataset_dir: PathLike | None) -> Path:
    """Return the folder, list or image that ``dataset_dir`` names. A dataset.json stands for its folder."""
    if dataset_dir is None:
        raise InputError("No data were given. Pass their folder with --dataset_dir.")
    source = Path(str(dataset_dir)).expanduser()
    if not source.exists():
        raise InputError(f"{source}: no such folder or file. Check the path of the data.")
    return source.parent if source.name.lower() == "dataset.json" else source


def folded(name: str) -> str:
    """Return one form for names that differ only in capitals or in how accents are stored, as file systems do."""
    return unicodedata.normalize("NFC", name).casefold()


def listed_path(folder: Path, text: str) -> Path:
    """Return a path that a list in ``folder`` gives, from any system. macOS stores accents in its own way."""
    # Windows' "Copy as path" adds quotes.
    text = re.sub("^~(?=/)", Path.home().as_posix(), text.strip().strip('"').replace("\\", "/"))
    paths = [folder / form for form in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))]
    return next(filter(os.path.exists, paths), paths[0])


def legible(name: str) -> str:
    """Return a file's name as text that tables can hold. Old archives store accents in bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def can_name_folder(name: str) -> bool:
    """Return whether a name that a user has typed gives a visible folder of its own, on any system."""
    return bool(name) and not re.search(r'^\.|[/\\:*?"<>|\x00-\x1f]', name)


def check_unique_names(cases: list[Case]) -> list[Case]:
    """Refuse cases whose outputs would overwrite each other."""
    seen: dict[str, Case] = {}
    for case in cases:
        other = seen.setdefault(folded(case.name), case)
        if other is not case:
            raise InputError(
                f"{other.source} and {case.source}: both are case {case.name!r}. Rename one, since its outputs "
                "would overwrite the other's."
            )
    return cases


def by_name(cases: Sequence[Case]) -> list[Case]:
    """Return the cases in the order of their names, which must differ."""
    return check_unique_names(sorted(cases, key=lambda case: case.name))


def one_per_rater(cases: Sequence[Case]) -> list[Case]:
    """Return each case once with each of its labels, so that a training draws among the raters."""
    return [
        one for case in as_cases(cases) for one in [replace(case, labels=(label,)) for label in case.labels] or [case]
    ]


def log_raters(source: Path, names: Sequence[str], cases: Sequence[Case]) -> None:
    logger.info("%s: each of these is taken as one rater's labels: %s.", source, ", ".join(names))
    lacking = [case.name for case in cases if len(case.labels) < len(names)]
    if lacking:
        logger.warning(
            "%d case(s), such as %s, lack a rater, and go by the others. A rater who saw nothing needs an empty mask.",
            len(lacking),
            lacking[0],
        )


def median_spacing(cases: Sequence[Case], orientation: str | None = None) -> list[float]:
    """Return the cases' median voxel size in mm, along R, A and S. ``orientation`` is as in ``LoadCased``."""
    grids = [open_image(case.images[0]).grid for case in as_cases(cases)]
    spacings = [grid.spacing[ras_axes(oriented_affine(grid, orientation))] for grid in grids]
    return np.median(spacings, axis=0).round(4).tolist()
