"""Writing scans and reviewed labels in nnU-Net's layout, which our own training reads too."""

import logging
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip
from PIL import Image

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path
from monai_uq.base.grid import Grid
from monai_uq.cases.case import Case
from monai_uq.io.images import onto_grid
from monai_uq.io.nifti import has_right_angles
from monai_uq.io.pictures import write_picture
from monai_uq.io.placing import blank_on, in_frame_of
from monai_uq.io.planes import read_plane
from monai_uq.io.runs import describe_map
from monai_uq.runs.masks import Mask, as_label, without_overlaps
from monai_uq.runs.outline import OutlineFile
from monai_uq.runs.reader import Run

logger = logging.getLogger(__name__)

# Only a CT has air far below 0, in Hounsfield units.
_AIR_BELOW = -900
_NAMED = 3
_COLOURS = ["red", "green", "blue"]


class TrainingSet:
    """Writes ``imagesTr`` and ``labelsTr`` in a ``folder``, case by case.

    nnU-Net needs label values without a gap, so the run's structures are numbered from 1 in their order.

    Args:
        channels: the names of the scans' channels, if they are not to be the model's.
    """

    def __init__(self, run: Run, folder: Path, channels: Sequence[str] = ()) -> None:
        self.run, self.folder, self.channels = run, folder, list(channels)
        values = {value for case in run.case_rows for label in run.names for value in run.values_in(case, str(label))}
        self._new_value = {value: number for number, value in enumerate(sorted(values), start=1)}
        # By structure, the values that lie within it in some case, and those that have a voxel outside it in some case.
        self._inside: dict[int, set[int]] = {value: {value} for value in run.names}
        self._outside: dict[int, set[int]] = {value: set() for value in run.names}
        self._ending, self._num_cases, self._has_shear = "", 0, False

    def add(self, case: Case, outline: OutlineFile) -> None:
        ending = ".png" if case.is_picture else ".nii.gz"
        if self._ending not in ("", ending):
            raise InputError(f"{self.run.output_dir}: holds both pictures and volumes. Predict each kind by itself.")
        self._ending, grid, label = ending, outline.grid, self._label(outline)
        label_path = self.folder / "labelsTr" / f"{case.name}{ending}"
        if case.is_picture:
            pixels = read_plane(case.images).numpy()
            self._name_channels(case, pixels)
            self._write_pictures(pixels, case)
            # Exif would turn the label but not the scan, which has lost its own.
            write_picture(label[..., 0], label_path, self._image_path(case, 0), atomic_path)
        else:
            image, blank = case.read_image(), blank_on(grid, outline.path)
            placed = in_frame_of(image, blank)
            volumes = (onto_grid(image, blank, "bilinear") if placed is None else placed).numpy()
            self._name_channels(case, volumes)
            for number, volume in enumerate(volumes):
                _write_nifti(_in_smallest_type(volume), grid, self._image_path(case, number))
            _write_nifti(label, grid, label_path, describe_map("label", "reviewed"))
            self._has_shear |= not has_right_angles(grid.affine, 1e-4)
        self._num_cases += 1

    def description(self) -> dict[str, object]:
        """Return the content of ``dataset.json``, once all cases are added."""
        regions = {value: self._inside[value] - self._outside[value] for value in self.run.names}
        for value, name in self.run.names.items():
            if self._inside[value] & self._outside[value]:
                logger.warning("%s overlaps another structure in part. The smaller one has those voxels.", name)
        if renumbered := [f"{old} is now {new}" for old, new in self._new_value.items() if old != new]:
            logger.warning(
                "nnU-Net allows no gap in the label values, so %s. dataset.json has the structures' names.",
                ", ".join(renumbered[:_NAMED]) + ", and so on" * (len(renumbered) > _NAMED),
            )
        # nnU-Net paints nested regions in this order, so the outer ones come first.
        order = sorted(regions, key=lambda value: -len(regions[value]))
        is_nested = any(len(region) > 1 for region in regions.values())
        labels: dict[str, int | list[int]] = {"background": 0}
        for value in order:
            region, name = sorted(self._new_value[part] for part in regions[value]), self.run.names[value]
            labels[name if name not in labels else f"{name} {value}"] = region if len(region) > 1 else region[0]
        description = {
            "channel_names": dict(enumerate(self.channels)),
            "labels": labels,
            "numTraining": self._num_cases,
            "file_ending": self._ending,
        }
        description |= {"regions_class_order": [self._new_value[value] for value in order]} if is_nested else {}
        # nnU-Net's usual reader refuses the shear of a tilted gantry.
        return description | ({"overwrite_image_reader_writer": "NibabelIO"} if self._has_shear else {})

    def _label(self, outline: OutlineFile) -> np.ndarray:
        """Return the label (X, Y, Z) with the data set's values, and note which structures lie within which."""
        masks, shape = outline.read(), outline.grid.shape
        unknown = [mask.value for mask in masks if mask.value not in self._new_value]
        if unknown:
            raise InputError(f"{outline.path}: holds the value {unknown[0]}, which is none of the run's structures.")
        if outline.has_channels:
            drawn, masks = masks, without_overlaps(masks, shape)
            self._note_overlaps(drawn, masks, shape)
        for value in self.run.names:
            self._inside[value].update(self.run.values_in(outline.case, str(value)))
        return as_label([Mask(self._new_value[mask.value], mask.box, mask.inside) for mask in masks], shape)

    def _note_overlaps(self, drawn: Sequence[Mask], painted: Sequence[Mask], shape: Sequence[int]) -> None:
        label = as_label(painted, shape)
        for mask in drawn:
            counts = np.bincount(label[mask.box][mask.inside], minlength=max(self._new_value) + 1)
            self._inside[mask.value].update(np.flatnonzero(counts).tolist())
            self._outside[mask.value].update(one.value for one in painted if counts[one.value] < one.inside.sum())

    def _name_channels(self, case: Case, channels: np.ndarray) -> None:
        if not self.channels:
            of_model = self.run.inputs[case.name].channels
            if len(channels) == 1 and channels.min() < _AIR_BELOW:
                self.channels = ["CT"]
            elif len(of_model) == len(channels):
                self.channels = of_model
            elif case.is_picture and len(case.images) == 1 and len(channels) == len(_COLOURS):
                self.channels = _COLOURS
            else:
                self.channels = [f"channel {number}" for number in range(1, len(channels) + 1)]
        # A grey picture among those in colour is written in colour.
        is_grey = case.is_picture and len(channels) == 1 and self.channels == _COLOURS
        if len(channels) != len(self.channels) and not is_grey:
            raise InputError(
                f"{case.source}: has {len(channels)} channel(s), but the data set has {', '.join(self.channels)}. "
                "Name them all with --channels, as in --channels red green blue."
            )

    def _write_pictures(self, pixels: np.ndarray, case: Case) -> None:
        """Write channels (C, X, Y) as one picture in colour, or else as a grey picture each."""
        whole = next(
            (pixels.astype(kind) for kind in (np.uint8, np.uint16) if (pixels.astype(kind) == pixels).all()), None
        )
        if whole is None:
            raise InputError(f"{case.source}: has values that no PNG file holds. Convert the scans to NIfTI first.")
        whole = np.broadcast_to(whole, (len(self.channels), *whole.shape[1:]))
        is_in_colour = len(case.images) == 1 and len(whole) == len(_COLOURS) and whole.dtype == np.uint8
        for number, values in enumerate([whole] if is_in_colour else whole):
            with atomic_path(self._image_path(case, number)) as partial:
                Image.fromarray(np.ascontiguousarray(values.T)).save(partial)

    def _image_path(self, case: Case, channel: int) -> Path:
        return self.folder / "imagesTr" / f"{case.name}_{channel:04}{self._ending}"


def _in_smallest_type(volume: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole = volume.astype(np.int16)
    return whole if np.array_equal(whole, volume) else volume


def _write_nifti(values: np.ndarray, grid: Grid, path: Path, description: str = "") -> None:
    """Write (X, Y, Z) with a header that is the same for a scan and its label, and that all programs read alike."""
    image = nib.Nifti1Image(values[..., 0] if grid.measured_axes == 2 else values, grid.affine)
    if has_right_angles(grid.affine, 1e-4):
        image.set_qform(grid.affine, code="aligned")
    image.header.set_xyzt_units("mm" if grid.measured_axes else "unknown")
    image.header["descrip"] = description
    with atomic_path(path) as partial:
        partial.write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
