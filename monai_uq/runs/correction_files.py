"""Which file in a case's folder holds the reader's corrected label, and of which scan it is."""

import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum, read_versioned, store_json
from monai_uq.io.marks import Mark, mark_of
from monai_uq.io.receipts import Receipt

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run

FORMAT_VERSION = 1
_LOCK_SECONDS = 10
_ENDING = r"(\.seg\.nrrd|\.nrrd|\.nii\.gz|\.nii|\.mha|\.png|\.dcm)"
# 3D Slicer names a segmentation after the file that it was loaded from, as in CASE_seg.nii.gz.seg.nrrd.
_AFTER_THE_NAME = re.compile(
    rf"(?:(?:_seg)?[-_]corrected|_seg|(?=\.seg\.nrrd$))(?:\.nii(?:\.gz)?)??{_ENDING}", re.IGNORECASE
)


@dataclass(frozen=True)
class ScanSigns:
    """What tells a case's scan from another that is predicted under its name. What is unknown is empty.

    Attributes:
        file: a checksum of the scan's file.
        report_id: stands for its voxels' values in any format, but also for their mirror image.
        model_label: the checksum of the model's label.
        phase: the volume that was taken of a series in time.
    """

    file: str
    report_id: str
    model_label: str
    phase: int | None

    def is_of_same_scan(self, other: "ScanSigns") -> bool:
        are_listed = bool(self.report_id and other.report_id)
        if are_listed and self.phase != other.phase:
            return False
        if not (self.file and other.file):
            return not are_listed or self.report_id == other.report_id
        # A scan that was saved again has other bytes. Its unchanged label shows that its voxels have kept their places.
        is_saved_again = are_listed and (self.report_id, self.model_label) == (other.report_id, other.model_label)
        return self.file == other.file or is_saved_again


@dataclass(frozen=True)
class CorrectionRecord:
    """The content of ``CASE_corrected.json``.

    Attributes:
        label: the name of the file that counts, or "" once the reader has gone back to the model's label.
        files: the checksum of each of the reader's files at that time. Any other content has been saved since.
    """

    scan: ScanSigns
    label: str
    files: dict[str, str]


class CorrectionFiles:
    """The labels in a case's folder that the run did not write, or that were changed since it did.

    Attributes:
        files: their checksums by name.
        record: None if there is none, or if it cannot be read.
    """

    def __init__(self, run: "Run", case: str) -> None:
        self.run, self.case, self.folder, self.stem = run, case, run.output_dir / case, Path(case).name
        self.record_path = self.folder / f"{self.stem}_corrected.json"
        # Another tab may write or remove the record at any moment, which must not make it look damaged.
        stamp = stamp_of(self.record_path)
        self.record = read_versioned(self.record_path, FORMAT_VERSION, CorrectionRecord)
        self._is_record_damaged = self.record is None and bool(stamp) and stamp == stamp_of(self.record_path)
        self.receipt = Receipt(run.output_dir, case)
        self.files = self._readers_files()

    @cached_property
    def label(self) -> Path | None:
        """The file that counts: the last one saved since the record was written, or else the record's."""
        known = self.record.files if self.record else {}
        saved_since = [self.folder / name for name, sha256 in self.files.items() if known.get(name) != sha256]
        if saved_since:
            return max(saved_since, key=lambda path: (_saved_at(path), path.name.endswith(".nii.gz")))
        if self.record and self.record.label in self.files and not self.of_another_scan:
            return self.folder / self.record.label
        return None

    @cached_property
    def of_another_scan(self) -> list[Path]:
        """The reader's files that were made before another scan took the case's name."""
        if not self.record or self.record.scan.is_of_same_scan(self._scan_signs()):
            return []
        return [self.folder / name for name, sha256 in self.files.items() if self.record.files.get(name) == sha256]

    @cached_property
    def notice(self) -> str:
        """Sentences on any work of the reader's in the case's folder that does not count, or ""."""
        label, of_viewer, said = self.label, f"{self.stem}_corrected.nii.gz", []
        said += [
            f"{path.name} was drawn on another scan of this name, and does not count."
            for path in self.of_another_scan[:1]
        ]
        if label and of_viewer in self.files and label.name not in (of_viewer, f"{self.stem}_corrected.png"):
            said.append(
                f"{label.name} was saved after {of_viewer}, and replaces it. If it lacks the corrections in that file, "
                "open that one and save your changes there."
            )
        for name in self._other_labels()[:1]:
            said.append(
                f"{name} is not taken as a correction. For that, name it {self.stem}_corrected{ending_of(Path(name))}."
            )
        return " ".join(said)

    def as_picture(self, label: Path) -> Path:
        """Return the PNG file that holds the same as a picture's NIfTI ``label``, or else that label."""
        twin = label.with_name(label.name.replace(".nii.gz", ".png"))
        known = self.record.files if self.record else {}
        are_unchanged = all(self.files.get(path.name) == known.get(path.name) for path in (label, twin))
        is_twin = are_unchanged and (label.name in self.files) == (twin.name in self.files)
        return twin if is_twin and twin.is_file() else label

    def require_readable_record(self) -> None:
        if self._is_record_damaged:
            raise InputError(
                f"{self.record_path}: is damaged, or of a newer monai_uq. If the corrected label beside it is of "
                "this scan, remove this file."
            )

    def write_record(self, label: Path | None) -> None:
        """Record that ``label`` counts for the present scan, and that the reader's other files are older."""
        files = self._readers_files()
        if files:
            record = CorrectionRecord(self._scan_signs(), label.name if label else "", files)
            store_json({"format_version": FORMAT_VERSION, **asdict(record)}, self.record_path)
        else:
            self.record_path.unlink(missing_ok=True)

    def _readers_files(self) -> dict[str, str]:
        files = {}
        for name in self._names:
            if not (name.startswith(self.stem) and _AFTER_THE_NAME.fullmatch(name, len(self.stem))):
                continue
            path = self.folder / name
            written = self.receipt.checksums.get(path.absolute(), [])
            # A pipeline of the user's own saves its label as CASE_seg too, and no receipt lists that.
            is_pipelines = not written and name.removeprefix(self.stem).startswith("_seg.") and "nrrd" not in name
            is_unlisted_export = not self.receipt.checksums and name == f"{self.stem}.seg.nrrd"
            with suppress(FileNotFoundError):  # Another tab has just gone back to the model's label.
                if not (is_pipelines or is_unlisted_export) and path.is_file() and checksum_of(path) not in written:
                    files[name] = checksum_of(path)
        return files

    def _other_labels(self) -> list[str]:
        """Return the files beside the run's own label that may be labels, but whose names do not make them count."""
        written = {path.name for path in self.receipt.checksums}
        if f"{self.stem}_seg.nii.gz" not in written:  # A pipeline of the user's own saves under any name.
            return []
        others = sorted(name for name in self._names if name not in written and name not in self.files)
        labels = [name for name in others if re.search(f"{_ENDING}$", name, re.IGNORECASE) and not name.startswith(".")]
        inputs = self.run.inputs[self.case]
        given = {file.path.name for file in (*inputs.images, *inputs.labels)}
        return [name for name in labels if name not in given and mark_of(self.folder / name) is not Mark.RESULT]

    @property
    def _names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208 (many times as fast)

    def _scan_signs(self) -> ScanSigns:
        row = self.run.case_rows.get(self.case)
        return ScanSigns(
            file=next(iter(self.receipt.scan), ""),
            report_id=row.get("report_id", "") if row else "",
            model_label=self.receipt.checksums.get((self.folder / f"{self.stem}_seg.nii.gz").absolute(), [""])[-1],
            phase=self.run.inputs[self.case].phase if row else None,
        )


def correction_lock(run: "Run") -> FileLock:
    """Return the lock under which a run's corrected labels are changed."""
    return FileLock(run.output_dir / ".corrections.lock", timeout=_LOCK_SECONDS)


def ending_of(path: Path) -> str:
    """Return the ending that says a label's format, such as ".seg.nrrd"."""
    found = re.search(f"{_ENDING}$", path.name, re.IGNORECASE)
    return found[1].lower() if found else path.suffix


def checksum_of(path: Path) -> str:
    """Return a file's SHA-256, which is computed again only once the file has been written again."""
    return _checksum_at(path, stamp_of(path))


def stamp_of(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file is written, made or removed."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


def _saved_at(path: Path) -> int:
    """Return when a file was last written, in nanoseconds, or 0 if it has been removed meanwhile."""
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0


@lru_cache(maxsize=1 << 15)
def _checksum_at(path: Path, stamp: tuple[int, ...]) -> str:
    return checksum(path)
