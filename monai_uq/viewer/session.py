"""What the page can ask of a run, which may be repeated while it is open."""

import hashlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from monai_uq.base.colours import colour_of
from monai_uq.base.errors import InputError
from monai_uq.report.encoding import palette
from monai_uq.report.legend import LEGEND
from monai_uq.runs.columns import decision_in
from monai_uq.runs.corrections import OutlineChangedError
from monai_uq.runs.edits import edited_structure_rows
from monai_uq.runs.marks import MARKS, Marks
from monai_uq.runs.reader import Run
from monai_uq.viewer.case import MAPS, OpenCase
from monai_uq.viewer.descriptions import describe_structure, rank_of_structure
from monai_uq.viewer.editor import MAX_RADIUS, Edit, Editor
from monai_uq.viewer.history import History, Step, stored_clicks
from monai_uq.viewer.layout import describe_layout, describe_step
from monai_uq.viewer.listing import Listing, stamp_of
from monai_uq.viewer.worklist import Worklist

# The case on the screen and the next. A large CT takes a gigabyte.
_CASES_KEPT = 2
_SECONDS_FOR_MARKS = 0.5
# The layers that the report does not have.
_OWN_LEGEND = {
    "candidates": ("Candidates", "Lesions that the model may have missed, in dotted yellow. Accept adds one."),
    "opinion": (
        "Second opinion",
        "The outline that the audit's network would draw, dashed in each structure's colour.",
    ),
    "model": ("Before correction", "The model's own outline of a case that you have corrected, in dotted white."),
}


class Session:
    """The viewer's state for one run. It is safe for several threads.

    A case's version has two parts. The first changes with the model's files, and the second with each correction.

    Args:
        moved_to: a folder to which the scans have moved.
    """

    def __init__(self, folder: Path, moved_to: Path | None = None) -> None:
        self._listing, self._moved_to = Listing(folder), moved_to
        self._lock, self._readers = threading.Lock(), ThreadPoolExecutor(_CASES_KEPT)
        self._cases: dict[tuple[str, str], Future[OpenCase]] = {}
        # They are small, and so outlast the cases in memory.
        self._histories: dict[tuple[str, str], History] = {}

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
            "id": hashlib.sha256(bytes(run.output_dir.resolve())).hexdigest()[:16],
            "structures": list(dict.fromkeys(row["structure"] for row in run.cells("structures"))),
            "has_lesions": bool(self.listing.lesions),
            "max_radius": MAX_RADIUS,
            "legend": LEGEND | _OWN_LEGEND,
            "palette": palette().tolist(),
        }

    def worklist(self, query: Mapping[str, str], count: int) -> dict[str, object]:
        """Return the first ``count`` rows that the query asks for, and the counts above the list."""
        listing, (marks, notice) = self.listing, self._marks(_SECONDS_FOR_MARKS)
        worklist, unmarked = Worklist(listing, marks, query), Worklist(listing, marks, {"mark": "none"})
        return {
            "rows": worklist.describe(count),
            "num_rows": len(worklist.rows),
            "num_cases": len(listing.cases),
            "num_to_review": sum(decision_in(row) == "review" for row in listing.run.case_rows.values()),
            "num_marked": len(listing.cases) - len(unmarked.rows),
            "num_left": unmarked.count_left(),
            "of_draw": worklist.progress.summary,
            "is_checking": any(mark.stale is None for of_case in marks.of_cases.values() for mark in of_case.values()),
            "notice": " ".join(filter(None, [notice or marks.notice, *listing.run.caveats])),
            "of_batch": f"{listing.batch.notice} The run's report.html says how to calibrate for them."
            if listing.batch
            else "",
        }

    def export(self, query: Mapping[str, str]) -> str:
        listing = self.listing
        return Worklist(listing, listing.run.marks, query).export()

    def summary(self, name: str) -> dict[str, object]:
        """Return what the tables and the reader say of a case, and the "version" of its files of which that holds."""
        listing, (marks, notice) = self.listing, self._marks(only=name)
        run, version = listing.run, self._version_of(name)
        sizes, history = listing.edits.sizes(name, name in marks.of_cases), self._history_of(name, version)
        # In the model's order, so that a correction moves no structure under the reader's hand.
        ranks = {row["label"]: rank_of_structure(row) for row in run.structure_rows[name]}
        rows = edited_structure_rows(run, name, sizes)
        rows.sort(key=lambda row: (row["label"] not in ranks, ranks.get(row["label"], ())))
        listed = {row["label"] for row in rows}
        missed = {value: text for value, text in run.names.items() if str(value) not in listed} if rows else {}
        return listing.describe_case(name, sizes) | {
            "version": version,
            "num_raters": len(run.inputs[name].labels),
            "structures": [describe_structure(row) | {"is_corrected": row["label"] in sizes} for row in rows],
            "missed": [{"structure": text, "colour": colour_of(value)} for value, text in missed.items()],
            "marks": marks.of_cases.get(name, {}),
            "lesion_marks": marks.of_lesions.get(name, {}),
            "clicks": [asdict(click) | {"structure": run.names.get(click.structure)} for click in history.clicks],
            "undo": history.done[-1].name if history.done else "",
            "redo": history.undone[-1].name if history.undone else "",
            "notice": notice,
        }

    def layout(self, name: str) -> dict[str, object]:
        """Read a case, and say how to show it. Later requests name its "version"."""
        version, listing = self._version_of(name), self.listing
        case = self.case(name, version)
        lesions = [listing.describe_lesion(row) for row in listing.lesions if row["case"] == name]
        return describe_layout(case) | {"version": version, "lesions": lesions}

    def case(self, name: str, version: str) -> OpenCase:
        """Return a case in memory with its present label, unless the model's files have changed since ``version``."""
        run, (of_model, _, of_outline) = self.run, self._version_of(name).partition(".")
        if version.partition(".")[0] != of_model:
            raise OutlineChangedError(f"{name} has changed on the disk, and is shown anew. Look at it again.")
        with self._lock:
            reading = self._cases.pop((name, of_model), None)
            reading = reading or self._readers.submit(OpenCase, run, name, self._moved_to)
            self._cases[name, of_model] = reading
            for earlier in list(self._cases)[:-_CASES_KEPT]:
                del self._cases[earlier]
        case = reading.result()
        if case.outline_file.checksum != of_outline:
            case.follow_file()
        return case

    def edit(self, edit: Edit) -> dict[str, object]:
        """Carry out and save an edit, and return the case's new summary with what has "changed"."""
        with self._as_seen(edit.case, edit.version) as case:
            return self._after(case, self._editor(case, edit.version).carry_out(edit))

    def mark(self, name: str, version: str, structure: str, mark: str | None, note: str | None) -> dict[str, object]:
        """Store a mark and a note. None leaves either as it is, and a new note does not make a stale mark valid."""
        self.run.row_of(name)
        if structure and not self.run.label_of(name, structure):
            raise InputError(f"{name}: has no structure {structure!r} of the model's. Mark the whole case.")
        cells = {} if note is None else {"note": note}
        if not mark:
            self.run.mark_book.change(name, structure, cells | ({} if mark is None else {"mark": "", "outline": ""}))
            return self.summary(name)
        with self._as_seen(name, version) as case:
            seen = f"{case.outline_file.checksum}:{case.outline_file.digests(case.label.masks)[structure]}"
            self.run.mark_book.change(name, structure, cells | {"mark": mark, "outline": seen})
            return self.summary(name)

    def mark_lesion(
        self, name: str, version: str, number: int, mark: str | None, note: str | None
    ) -> dict[str, object]:
        """Store a note on a lesion, or a mark, which may take it out of the outline or put it in."""
        if mark not in (None, "", *MARKS):
            raise InputError(f"{mark!r} is no mark. Choose among {', '.join(MARKS)}.")
        # Also without a note, since a table that cannot be written must stop the change to the outline.
        self.run.mark_book.change_lesion(name, number, note=note)
        if mark is None:
            return self.summary(name)
        with self._as_seen(name, version) as case:
            return self._after(case, self._editor(case, version).mark_lesion(number, mark))

    @contextmanager
    def _as_seen(self, name: str, version: str) -> Iterator[OpenCase]:
        """Yield a case that no other thread changes meanwhile, if its outline is still the one that the page shows."""
        case = self.case(name, version) if version else None
        if case is None or not case.has_outline:
            raise InputError("Its outline cannot be read, so it cannot be marked or corrected. A note can be written.")
        with case.lock:
            if case.outline_file.checksum != version.partition(".")[2]:
                raise OutlineChangedError(f"{name} has been corrected in another tab or program. Look at it again.")
            yield case

    def _editor(self, case: OpenCase, version: str) -> Editor:
        history = self._histories[case.name, version.partition(".")[0]] = self._history_of(case.name, version)
        return Editor(case, history)

    def _after(self, case: OpenCase, step: Step) -> dict[str, object]:
        """Return the summary, with what the step has "changed"."""
        # From the label in memory, so that the page cannot take a later version for the result of its own step.
        version = f"{self._version_of(case.name).partition('.')[0]}.{case.outline_file.checksum}"
        return self.summary(case.name) | {"changed": describe_step(case, step), "version": version}

    def _history_of(self, name: str, version: str) -> History:
        """Return the steps that have led to this version. They end where another program has changed the label."""
        of_model, _, checksum = version.partition(".")
        history = self._histories.get((name, of_model))
        if history is None or history.checksum != checksum:
            history = History(checksum, stored_clicks(self.run.output_dir, name, checksum))
        return history

    def _marks(self, seconds: float = float("inf"), only: str | None = None) -> tuple[Marks, str]:
        """Return the marks, and why there are none if they cannot be read. The cases can be looked at without."""
        try:
            return self.run.mark_book.read(seconds, only), ""
        except InputError as error:
            return Marks(self.run, {}, []), f"No mark can be shown or saved. {error}"

    def _version_of(self, name: str) -> str:
        run = self.run
        model = run.model_outline_of(name)
        stamps = stamp_of(model.path, *(run.path_of(name, f"{key}.nii.gz") for key in MAPS))
        of_model = hashlib.sha256(repr([model.checksum, stamps]).encode()).hexdigest()[:16]
        return f"{of_model}.{run.outline_of(name).checksum}"
