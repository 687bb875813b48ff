"""The settings of each kind of bundle as types, and the migration of specs that earlier versions have stored."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Literal

from monai.inferers import SlidingWindowInferer
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.settings import is_on, settings_of
from monai_uq.cases.finder import Layout
from monai_uq.runs.record import RUN_RECORD, read_record
from monai_uq.upstream.untyped import Checkpoint, Config

Kind = Literal["volume", "picture", "lesion", "lesion_picture", "mesh", "contour", "custom"]
# The defaults of that version's configs, where the weights' own settings do not give them.
_DEFAULTS: dict[str, Config] = {
    "hippocampus_uq": {"num_samples": 20, "overlap": 0.25, "tolerance": 0},
    "stroke_lesion_uq": {"tolerance": 0.08},
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What any bundle may state. This class itself is that of a "custom" one, whose config builds its own network.

    Attributes:
        layout: how the bundle's data lie on disk.
        spatial_dims: of the network.
        calibration_section: the part of its split that calibrates by default.
        roi_size: the window in voxels, where -1 is the whole image, and ``overlap`` the share by which windows overlap.
        always_present: the label values that no training case lacked.
        structures: the label values inside each contour or mesh.
        label_name: what the label's file is called, where a case has a file for each sequence.
    """

    layout: ClassVar[Layout] = "decathlon"
    spatial_dims: ClassVar[int] = 3
    calibration_section: ClassVar[str] = "calibration"

    num_samples: int | None = None
    stratified: bool = True
    roi_size: Sequence[int] | int = -1
    overlap: float = 0.25
    always_present: Sequence[int] | None = None
    structures: Mapping[str, Sequence[int]] = field(default_factory=dict)
    label_name: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, object], bundle: str) -> Self:
        """Return the recipe of a spec's settings. Those that only its configs read are passed over."""
        for own in fields(cls):
            if own.name not in settings and own.default is own.default_factory is MISSING:
                raise InputError(f"{bundle}: its spec lacks the setting {own.name!r}. Add it, or correct its kind.")
        values: Config = {own.name: settings[own.name] for own in fields(cls) if own.name in settings}
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class UNetRecipe(Recipe):
    """A ``DropoutUNet`` with these widths, on volumes that are resampled to ``spacing`` in mm."""

    features: Sequence[int]
    dropout: float
    spacing: Sequence[float] | float | None = None


class PictureRecipe(UNetRecipe):
    """A ``DropoutUNet`` on 2D pictures, which are not resampled."""

    layout, spatial_dims = "pictures", 2


@dataclass(frozen=True, kw_only=True)
class LesionRecipe(Recipe):
    """A ``MultiscaleUNet`` on several sequences. Its bundle cross-validates, and so keeps no cases aside.

    Attributes:
        tolerance: the default of ``MCDropoutInferer``'s, under which a window is too certain to be sampled.
        width, mirror: as in ``MultiscaleUNet``.
    """

    layout: ClassVar[Layout] = "lesions"
    calibration_section = "test"
    tolerance: ClassVar[float] = 0.08

    dropout: float
    variance_head: bool
    spacing: Sequence[float] | float | None
    spatial_size: Sequence[int] | None
    brain_only: bool
    clip_percent: float
    width: int = 16
    mirror: bool = False

    def __post_init__(self) -> None:
        if self.roi_size is None:
            raise InputError("Images that are not resized need a --patch_size, such as [64,64].")
        for name, size in (("spatial_size", self.spatial_size), ("patch_size or roi_size", self.roi_size)):
            if isinstance(size, Sequence) and len(size) != self.spatial_dims:
                raise InputError(
                    f"{name} is {size}, but the data are {self.spatial_dims}D. Give a size with {self.spatial_dims} "
                    "numbers. The overlay paper.json is for volumes."
                )
        if self.mirror and self.roi_size not in (-1, self.spatial_size):
            raise InputError(
                f"mirror compares the two halves of a whole image, but the windows are {self.roi_size} and "
                f"spatial_size is {self.spatial_size}. Make them equal, or pass --mirror false."
            )


@dataclass(frozen=True, kw_only=True)
class LesionPictureRecipe(LesionRecipe):
    """A ``MultiscaleUNet`` on 2D pictures, which are resized to ``spatial_size``."""

    layout, spatial_dims, calibration_section = "pictures", 2, "calibration"
    tolerance = 0


@dataclass(frozen=True, kw_only=True)
class SurfaceRecipe(Recipe):
    """The arguments of ``build_surface_network``, and those of its ``ShapeModel``."""

    network: Config
    shape_model: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class MeshRecipe(SurfaceRecipe):
    """A mesh in a volume that is resampled to cubes of ``voxel_size`` mm."""

    voxel_size: float


@dataclass(frozen=True, kw_only=True)
class ContourRecipe(SurfaceRecipe):
    """Contours of ``num_vertices`` each, in short-axis slices that are resampled to ``pixel_size`` mm."""

    layout, spatial_dims = "short_axis", 2

    roi_size: int = field()
    pixel_size: float
    num_vertices: int
    oriented: bool = False


RECIPES: dict[Kind, type[Recipe]] = {
    "volume": UNetRecipe,
    "picture": PictureRecipe,
    "lesion": LesionRecipe,
    "lesion_picture": LesionPictureRecipe,
    "mesh": MeshRecipe,
    "contour": ContourRecipe,
    "custom": Recipe,
}


def kind_of_early_settings(settings: Mapping[str, object]) -> Kind:
    """Return the kind of a spec that states none, as the weights and configs up to version 0.2.0 do."""
    if "shape_model" in settings:
        return "contour" if "pixel_size" in settings else "mesh"
    if "variance_head" in settings:
        return "lesion"
    if {"features", "dropout"} <= settings.keys():
        return "picture" if settings.get("spatial_dims") == 2 else "volume"
    return "custom"


def key_of_early_calibration(kind: str, fit: Checkpoint, spec: Checkpoint, path: Path) -> Config:
    """Return the key from the record of the run that wrote the weights, or else from that version's defaults."""
    record = read_record(path.with_name(RUN_RECORD))
    is_theirs = path.is_file() and checksum(path) in record.get("outputs", {}).values()
    recorded = record.get("settings", {}) if is_theirs else {}
    settings = _DEFAULTS.get(spec["bundle"], {}) | spec["settings"] | recorded
    if kind == "surface":
        can_locate = settings.get("network", {}).get("backbone") == "template"
        return {"locate": is_on(settings.get("locate", can_locate))} if "pixel_size" in settings else {}
    if not {"num_samples", "roi_size", "overlap", "tolerance"} <= settings.keys():
        return {}
    if fit.get("source") == "augmentation":
        settings |= {"num_samples": recorded.get("num_samples", 8), "tolerance": 0}
    if settings.get("variance_head"):
        settings["tolerance"] = 0
    windows = SlidingWindowInferer(settings["roi_size"], overlap=settings["overlap"], mode="gaussian")
    return {"num_samples": settings["num_samples"], "tolerance": settings["tolerance"], "windows": settings_of(windows)}
