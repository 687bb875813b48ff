"""What the page can ask of a run, which may be repeated while it is open."""

import hashlib
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from nibabel.affines import obliquity

from monai_uq.base.errors import InputError
from monai_uq.report.encoding import SCALES, palette
from monai_uq.report.legend import LEGEND
from monai_uq.runs.columns import decision_in
from monai_uq.runs.edits import edited_structure_row
from monai_uq.runs.marks import Marks
from monai_uq.runs.reader import Run
from monai_uq.viewer.case import VARIANCES, OpenCase
from monai_uq.viewer.descriptions import describe_structure, rank_of_structure
from monai_uq.viewer.listing import Listing, stamp_of
from monai_uq.viewer.niivue import describe_plane
from monai_uq.viewer.worklist import Worklist

# The case on the screen and the next. A large CT takes a gigabyte.
_CASES_KEPT = 2
_SECONDS_FOR_MARKS = 0.5


class CaseChangedError(InputError):
    """The page shows an earlier version of the case."""


class Session:
    """The viewer's state for one run. It is safe for several threads.

    Args:
        moved_to: a folder to which the scans have moved.
    """

    def __init__(self, folder: Path, moved_to: Path | None = None) -> None:
        self._listing, self._moved_to = Listing(folder), moved_to
        self._lock, self._readers = threading.Lock(), ThreadPoolExecutor(_CASES_KEPT)
        self._cases: dict[tuple[str, str], Future[OpenCase]] = {}

    @property
    def listing(self) -> Listing:
        with self._lock:
            if self._listing.is_outdated():
                self._listing = Listing(self._listing.run.output_dir)
                self._cases.clear()
            return self._listing

    @property
    def run(self) -> Run:
        return self.listing.run

    def describe(self) -> dict[str, object]:
        """Return what the page needs once: the run's name and structures, the legend and the maps' colours."""
        run = self.run
        return {
            "name": run.output_dir.resolve().name,
            "structures": list(dict.fromkeys(row["structure"] for row in run.cells("structures"))),
            "legend": LEGEND,
            "palette": palette().tolist(),
        }

    def worklist(self, query: Mapping[str, str], count: int) -> dict[str, object]:
        """Return the first ``count`` rows that the query asks for, and the counts above the list."""
        listing, (marks, notice) = self.listing, self._marks(_SECONDS_FOR_MARKS)
        worklist = Worklist(listing, marks, query)
        return {
            "rows": worklist.describe(count),
            "num_rows": len(worklist.rows),
            "num_cases": len(listing.cases),
            "num_to_review": sum(decision_in(row) == "review" for row in listing.run.case_rows.values()),
            "num_marked": sum(bool(marks.on(case).in_force) for case in marks.of_cases),
            "is_checking": any(mark.stale is None for of_case in marks.of_cases.values() for mark in of_case.values()),
            "notice": notice or marks.notice,
            "of_batch": f"{listing.batch.notice} The run's report.html says how to calibrate for them."
            if listing.batch
            else "",
        }

    def export(self, query: Mapping[str, str]) -> str:
        listing = self.listing
        return Worklist(listing, listing.run.marks, query).export()

    def summary(self, name: str) -> dict[str, object]:
        """Return what the tables and the reader say of a case."""
        listing, (marks, notice) = self.listing, self._marks(only=name)
        listing.run.row_of(name)
        sizes = listing.edits.sizes(name, name in marks.of_cases)
        structures = sorted(listing.run.structure_rows[name], key=rank_of_structure)
        return listing.describe_case(name, sizes) | {
            "structures": [describe_structure(edited_structure_row(listing.run, row, sizes)) for row in structures],
            "marks": marks.of_cases.get(name, {}),
            "notice": notice,
        }

    def layout(self, name: str) -> dict[str, object]:
        """Read a case, and say how to show it. Later requests name its "version"."""
        version = self._version_of(name)
        case = self.case(name, version)
        corners = [corner for mask in case.masks for corner in (mask.corner, mask.corner + mask.inside.shape)]
        spacing = case.grid.spacing
        return {
            "version": version,
            "shape": case.grid.shape,
            "unit_mm": None if case.outline_file.is_in_pixels else spacing.min(),
            "outlined_extent": (np.ptp(corners, axis=0) * spacing).max() / spacing.min() if corners else 0,
            "tilt": round(np.degrees(obliquity(case.grid.affine)).max()) if case.is_oriented else 0,
            "planes": [describe_plane(case, axis) for axis in case.axes],
            "channels": [channel.describe() for channel in case.channels],
            "layers": case.layers,
            "powers": SCALES[case.scale],
            "is_of_logits": case.scale != "variance",
            "places": case.places(),
            "notices": case.notices,
        }

    def case(self, name: str, version: str) -> OpenCase:
        """Return a case in memory, unless its files have changed since the page was given ``version``."""
        run = self.run
        if version != self._version_of(name):
            raise CaseChangedError(f"{name} has changed on the disk, and is shown anew. Look at it again.")
        with self._lock:
            reading = self._cases.pop((name, version), None)
            reading = reading or self._readers.submit(OpenCase, run, name, self._moved_to)
            self._cases[name, version] = reading
            for earlier in list(self._cases)[:-_CASES_KEPT]:
                del self._cases[earlier]
        return reading.result()

    def mark(self, name: str, version: str, structure: str, mark: str | None, note: str | None) -> None:
        """Store a mark and a note. None leaves either as it is, and a new note does not make a stale mark valid."""
        self.run.row_of(name)
        if structure and not self.run.label_of(name, structure):
            raise InputError(f"{name}: has no structure {structure!r}.")
        cells = {} if note is None else {"note": note}
        if mark is not None:
            cells |= {"mark": mark, "outline": self._outline_seen(name, version, structure) if mark else ""}
        self.run.mark_book.change(name, structure, cells)

    def _outline_seen(self, name: str, version: str, structure: str) -> str:
        case = self.case(name, version) if version else None
        if case is None or not case.has_outline:
            raise InputError(f"{name}: shows no outline to mark. A note can still be written.")
        return f"{case.outline_file.checksum}:{case.digests[structure]}"

    def _marks(self, seconds: float = float("inf"), only: str | None = None) -> tuple[Marks, str]:
        """Return the marks, and why there are none if they cannot be read. The cases can be looked at without."""
        try:
            return self.run.mark_book.read(seconds, only), ""
        except InputError as error:
            return Marks(self.run, {}, []), f"No mark can be shown or saved. {error}"

    def _version_of(self, name: str) -> str:
        run = self.run
        outline = run.outline_of(name)
        stamps = stamp_of(outline.path, *(run.path_of(name, f"{key}.nii.gz") for key in VARIANCES))
        return hashlib.sha256(repr([outline.checksum, stamps]).encode()).hexdigest()[:16]
