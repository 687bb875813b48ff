"""The labels that are drawn beside a case's outline: margins, plausible outlines, a second opinion and the truth."""

import colorsys
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path

from monai_uq.base.colours import rater_colour
from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Mask
from monai_uq.runs.reader import Run
from monai_uq.runs.volumes import read_masks
from monai_uq.viewer.notices import Notices
from monai_uq.viewer.truths import read_truth

_MAX_OUTLINES, _MAX_MARGINS = 16, 8
# Of all plausible outlines' boxes together.
_MAX_OUTLINE_VOXELS = 400_000_000


@dataclass(frozen=True)
class Alternative:
    """One plausible outline of a case, or one rater's label."""

    name: str
    colour: str
    masks: list[Mask]


class Overlays:
    """A case's other labels, each read when it is first shown. What cannot be read is left out, with a notice.

    Args:
        outline: the masks of the case's own label, which tell how much memory another takes.
        scan: the series that a DICOM label refers to.
    """

    def __init__(
        self,
        run: Run,
        case: str,
        grid: Grid,
        outline: Sequence[Mask],
        scan: Path | None,
        moved_to: Path | None,
        notices: Notices,
    ) -> None:
        self._run, self._case, self._grid, self._scan, self._moved_to = run, case, grid, scan, moved_to
        self._names, self._notices = run.names_of(case), notices
        self._masks_of_files: dict[Path, list[Mask]] = {}
        self._outline_paths = list(takewhile(Path.is_file, (self._path(f"outline_{number}") for number in count(1))))
        self._num_affordable = _MAX_OUTLINE_VOXELS // (1 + sum(mask.inside.size for mask in outline))
        self.values_with_margins = [value for value in self._names if self._path(f"outer_{value}").is_file()]

    @property
    def has_plausible_outlines(self) -> bool:
        return bool(self._outline_paths)

    @property
    def has_second_opinion(self) -> bool:
        return self._path("second_opinion").is_file()

    @property
    def second_opinion(self) -> list[Mask]:
        """The label that an audit's network would give the scan."""
        return self._masks_in(self._path("second_opinion"), self._names) if self.has_second_opinion else []

    @cached_property
    def plausible_outlines(self) -> list[Alternative]:
        paths = self._outline_paths[: min(_MAX_OUTLINES, max(self._num_affordable, 2))]
        if len(paths) < len(self._outline_paths):
            self._notices.add(f"The first {len(paths)} of {len(self._outline_paths)} plausible outlines are shown.")
        return [
            Alternative(f"Plausible outline {index + 1}", _hue(index / len(paths)), self._masks_in(path, self._names))
            for index, path in enumerate(paths)
        ]

    @cached_property
    def truths(self) -> list[Alternative]:
        """The label of each rater. One that cannot be read is left out, and so is not taken for an empty one."""
        truths, inputs = [], self._run.inputs[self._case]
        for index, file in enumerate(inputs.labels):
            path = self._notices.attempt(file.find, self._run.output_dir, self._moved_to)
            masks = (
                self._notices.attempt(read_truth, path, self._grid, self._names, inputs, self._scan) if path else None
            )
            # A rater who has not seen the case has no file, and the others keep their numbers.
            named = re.search(r"rater_(\d+)", "/".join(file.path.parts[-2:]))
            number = int(named[1]) if named else index + 1
            if masks is not None and len(inputs.labels) > 1:
                truths.append(Alternative(f"Rater {number}", rater_colour(number - 1), masks))
            elif masks is not None:
                truths.append(Alternative("Truth", rater_colour(0), masks))
        return truths

    def margins(self, side: str, chosen: Collection[int]) -> list[Mask]:
        """Return the "inner" or "outer" margins of the ``chosen`` label values, or without any of a few structures."""
        values = [value for value in self.values_with_margins if value in chosen or not chosen]
        if len(values) > _MAX_MARGINS and not chosen:
            # Each is a file as large as the scan.
            self._notices.add("With so many structures, the margins are shown for the chosen one alone.")
            return []
        return [
            Mask(value, mask.box, mask.inside)
            for value in values
            for mask in self._masks_in(self._path(f"{side}_{value}"), {})
        ]

    def to_take(self, number: int) -> list[Mask]:
        """Return the plausible outline with this number from 1, or with 0 the second opinion's label.

        A file that cannot be read is an error here, since an empty outline in its place would erase the label.
        """
        path = self._path(f"outline_{number}" if number else "second_opinion")
        if not path.is_file():
            raise InputError(f"{path}: is missing, so that outline cannot be taken.")
        return self._masks_of_files.get(path) or read_masks(path, self._grid, self._names, self._scan)

    def _path(self, name: str) -> Path:
        return self._run.path_of(self._case, f"{name}.nii.gz")

    def _masks_in(self, path: Path, names: Mapping[int, str]) -> list[Mask]:
        if path not in self._masks_of_files:
            self._masks_of_files[path] = self._notices.attempt(read_masks, path, self._grid, names, self._scan) or []
        return self._masks_of_files[path]


def _hue(share: float) -> str:
    """Return a light colour from green through blue to violet, as ``share`` goes from 0 to 1. Reds are the truth's."""
    return f"#{bytes(round(255 * part) for part in colorsys.hls_to_rgb(0.2 + 0.7 * share, 0.68, 1)).hex()}"
