"""What each case of a batch was made from, so that an equal run can keep it and no other does."""

import hashlib
import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.cases.case import Case
from monai_uq.io.dicom_files import is_dicom_file, series_files
from monai_uq.io.label_tables import label_tables_of
from monai_uq.io.origins import DETACHED_HEADERS
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import is_input
from monai_uq.models.identity import is_unnamed
from monai_uq.workflow.record import RunRecord, plain_json

logger = logging.getLogger(__name__)

# Ids that cannot change a case's result. The case's own files stand for the one that says where it is.
_WITHOUT_EFFECT = ("output_dir", "num_workers", "resume", "finalize", "dataset_dir", "report_names")
_ORIGIN = ("versions", "scripts", "device", "seed", "checkpoints", "network_sha256")
_SET_ASIDE = ".earlier"
_JOINING = "$monai_uq.join_processes(@device)"


def run_key(record: RunRecord, *more: object, files_are_named: bool = True) -> str | None:
    """Return a checksum of all that decides the results, apart from the cases. None if some of it cannot be seen.

    With ``files_are_named``, any setting that is the path of a file stands for that file's content.
    """
    if is_unnamed(record.settings):
        return None
    settings, config = (
        {name: value for name, value in part.items() if name not in _WITHOUT_EFFECT}
        for part in (record.settings, record.config)
    )
    if isinstance(steps := config.get("initialize"), list):
        config["initialize"] = [step for step in steps if step != _JOINING]
    named_files = [checksum(path) for path in named_paths(settings) if files_are_named and path.is_file()]
    origin = [record.content[part] for part in _ORIGIN]
    return _digest([origin, sorted(settings.items()), sorted(config.items()), named_files, more])


class CaseStore:
    """Keeps each case's key and notes in the receipt of its files.

    Args:
        stores_every_case: also one of which no file is written.

    Attributes:
        key: from :func:`run_key`. With None, nothing that is stored will be reused.
    """

    def __init__(self, output_dir: Path, stores_every_case: bool = False) -> None:
        self.output_dir, self.stores_every_case = output_dir.absolute(), stores_every_case
        self.key: str | None = None

    def quick_key(self, case: Case) -> str | None:
        """Return the same as :meth:`case_key`, but of the sizes of its files."""
        sizes = [path.stat().st_size for path in files_of(case)]
        return _digest([self.key, _without_columns(case), sizes])

    def case_key(self, case: Case) -> str | None:
        """Return a checksum of the run, the case's description and the content of its files."""
        try:
            inputs = [_describe_input(path) for path in files_of(case)]
        except OSError:
            return None  # Loading will say what is wrong.
        return self.key and _digest([self.key, _without_columns(case), inputs])

    def finished(self, name: str, key: str | None) -> dict[str, object] | None:
        """Return the case's notes, if it was finished under ``key`` and its outputs are as they were written."""
        receipt = Receipt(self.output_dir, name)
        is_kept = key and receipt.key == key and all(_is_unchanged(*output) for output in receipt.checksums.items())
        return json.loads(receipt.entries) if is_kept and receipt.entries else None

    def finish(self, name: str, key: str | None, written: Mapping[Path, str], notes: dict[str, object]) -> None:
        """Record the case, and remove its earlier outputs that were not written again."""
        # A run that writes nothing for a case leaves the folder's results alone.
        if written or self.stores_every_case:
            receipt = Receipt(self.output_dir, name)
            for path in self._earlier_outputs(receipt, keep=written):
                path.unlink()
            # As text, since strict JSON has no NaN or infinity.
            text = plain_json(notes)
            receipt.save({path: [sha256] for path, sha256 in written.items()}, key=text and key, entries=text)

    def set_aside(self, name: str) -> None:
        """Rename the outputs that a failed case has from earlier runs.

        Those must not pass for this run's, but a mistaken setting that fails every case must not destroy them.
        """
        receipt = Receipt(self.output_dir, name)
        targets = {path: path.with_name(path.name + _SET_ASIDE) for path in self._earlier_outputs(receipt, keep=())}
        moves = {
            path: target
            for path, target in targets.items()
            if path.suffix != _SET_ASIDE and (target in targets or not os.path.lexists(target))
        }
        if not moves:
            return
        try:
            # Entered first: files that no receipt lists would outlive the next good run.
            receipt.save(receipt.checksums | {target: receipt.checksums[path] for path, target in moves.items()})
            for path, target in moves.items():
                path.replace(target)
            receipt.save({path: sums for path, sums in receipt.checksums.items() if path not in moves})
        except (OSError, InputError) as error:
            logger.warning("%s: its earlier outputs cannot be set aside (%s). Do not use them.", name, error)

    def _earlier_outputs(self, receipt: Receipt, keep: Collection[Path]) -> Iterator[Path]:
        """Yield those that are still as we wrote them, and that this run does not read."""
        for path, checksums in receipt.checksums.items():
            if path in keep or not path.exists() or is_input(path):
                continue
            if path.resolve().is_relative_to(self.output_dir.resolve()) and _is_unchanged(path, checksums):
                yield path
            else:
                logger.warning("%s: is not from this run, but stays, since it was edited or lies elsewhere.", path)


def files_of(case: Case) -> list[Path]:
    """Return the files and folders that a case is read from."""
    return list(named_paths([case.images, case.labels, case.landmarks, case.predictions, case.extras]))


def named_paths(content: object) -> Iterator[Path]:
    """Yield the files and folders that nested settings name."""
    if isinstance(content, str | os.PathLike):
        if os.fspath(content) and os.path.exists(content):  # noqa: PTH110 - Path.exists raises on a long text.
            yield Path(content).absolute()
    elif isinstance(content, Mapping | list | tuple):
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from named_paths(part)


def _without_columns(case: Case) -> dict[str, object]:
    """A list's own columns only pass through to the tables, so that to correct one costs no prediction."""
    return dict(replace(case, columns={}))


def _is_unchanged(path: Path, checksums: list[str]) -> bool:
    try:
        return checksum(path) in checksums
    except OSError:
        return False


def _digest(content: object) -> str | None:
    text = plain_json(content)
    return text and hashlib.sha256(text.encode()).hexdigest()


def _describe_input(path: Path) -> object:
    if path.is_dir():
        return [(file, checksum(file)) for file in sorted(path.rglob("*")) if file.is_file()]
    if path.suffix.lower() in DETACHED_HEADERS:
        beside = sorted(path.parent.iterdir())
    else:
        beside = series_files(path) if is_dicom_file(path) else []
    beside = [*beside, *label_tables_of(path)]
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in beside if file.is_file()]
    return path, checksum(path), stamps
