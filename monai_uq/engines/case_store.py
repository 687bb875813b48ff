"""What each case of a batch has written, and from what, so that an equal run can keep it and no other does."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum, remove_partial_files, watching_writes
from monai_uq.cases.case import Case
from monai_uq.io.dicom_files import is_dicom_file
from monai_uq.io.tables import write_json
from monai_uq.run_record import FORMAT_VERSION, RunRecord, plain_json, read_record

logger = logging.getLogger(__name__)

# Ids that cannot change a case's result. The case's own files stand for the two that say where it is.
_WITHOUT_EFFECT = ("output_dir", "num_workers", "resume", "finalize", "dataset_dir")
_SET_ASIDE = ".earlier"
_JOINING = "$monai_uq.join_processes(@device)"
# These headers can name any file as their voxels.
_DETACHED_HEADERS = (".mhd", ".nhdr", ".hdr", ".img")


def run_key(record: RunRecord, *more: Any) -> str | None:
    """A checksum of all that decides the results, apart from the cases. None if some of it cannot be seen."""
    content = record.content
    settings, config = (
        {name: value for name, value in content[part].items() if name not in _WITHOUT_EFFECT}
        for part in ("settings", "config")
    )
    if isinstance(config.get("initialize"), list):
        config["initialize"] = [step for step in config["initialize"] if step != _JOINING]
    named_files = [checksum(path) for path in _paths(settings) if path.is_file()]
    origin = [content[part] for part in ("versions", "scripts", "device", "seed", "checkpoints", "network_sha256")]
    return _digest([origin, sorted(settings.items()), sorted(config.items()), named_files, more])


class CaseStore:
    """A record for each case in ``output_dir/.records``: its key, its outputs' checksums, and its ledger entries.

    Args:
        key: from :func:`run_key`. With None, nothing that is stored will be reused.
    """

    def __init__(self, output_dir: Path, key: str | None) -> None:
        self.output_dir = output_dir.absolute()
        self.key = key
        self._folder = self.output_dir / ".records"

    def remove_partial_records(self) -> None:
        remove_partial_files(self._folder)

    def names(self) -> set[str]:
        """The cases that have outputs here, from any run."""
        names = (path.stem for path in self._folder.glob("*.json"))
        return {name for name in names if any((self.output_dir / it).exists() for it in self._read(name)[1])}

    def case_key(self, case: Case) -> str | None:
        """A checksum of the run, the case's description and the content of its files."""
        try:
            inputs = [_describe_input(path) for path in _paths({**case, "case": None, "patient": None})]
        except OSError:
            return None  # Loading will say what is wrong.
        return self.key and _digest([self.key, case, inputs])

    def finished(self, name: str, key: str | None) -> dict[str, Any] | None:
        """The case's ledger entries, if it was finished under ``key`` and its outputs are as they were written."""
        record, outputs = self._read(name)
        if key and record.get("key") == key and all(self._unchanged(*output) for output in outputs.items()):
            return json.loads(record["entries"])
        return None

    @contextmanager
    def writing(self, name: str) -> Iterator[dict[str, str]]:
        """Yield the checksum of each file that the block writes, by its path.

        Each is recorded before it appears, so that a later run knows the outputs of a case that was killed.
        An earlier output that someone has edited is renamed, not overwritten.
        """
        earlier, written = self._read(name)[1], {}

        def note(path: Path, sha256: str) -> None:
            path = path.absolute()
            inside = path.is_relative_to(self.output_dir)
            output = (path.relative_to(self.output_dir) if inside else path).as_posix()
            if output in earlier and path.is_file() and (now := checksum(path)) not in earlier[output]:
                edited = path.replace(path.with_name(f"{path.name}.edited_{now[:8]}"))
                logger.warning("%s: had been changed since it was written, and is now %s.", path, edited.name)
            written[output] = sha256
            earlier[output] = [*earlier.get(output, ()), sha256]
            self._write(name, earlier)

        for folder in {(self.output_dir / output).parent for output in earlier} | {self.output_dir / name}:
            if folder != self.output_dir:
                remove_partial_files(folder)
        with watching_writes(note):
            yield written

    def finish(self, name: str, key: str | None, written: Mapping[str, str], entries: dict[str, Any]) -> None:
        """Record the case, and remove its earlier outputs that were not written again."""
        # A run that writes nothing for a case leaves the folder's results alone.
        if written:
            for output in self._stale_outputs(name, keep=written):
                (self.output_dir / output).unlink()
            # As text, since strict JSON has no NaN or infinity.
            text = plain_json(entries)
            self._write(name, {output: [sha256] for output, sha256 in written.items()}, key=text and key, entries=text)

    def discard(self, name: str, written: Mapping[str, str]) -> None:
        """Remove what a case has ``written`` before it failed, and rename its outputs of earlier runs.

        Those must not pass for this run's, but a mistaken setting that fails every case must not destroy them.
        """
        record, outputs = self._read(name)
        aside: dict[str, list[str]] = {}
        try:
            for output in self._stale_outputs(name, keep={}):
                if output in written:
                    (self.output_dir / output).unlink()
                else:
                    renamed = output.removesuffix(_SET_ASIDE) + _SET_ASIDE
                    (self.output_dir / output).replace(self.output_dir / renamed)
                    aside.setdefault(renamed, []).extend(outputs[output])
            if record:
                self._write(name, aside)
        except (OSError, InputError) as error:
            logger.warning("%s: its earlier outputs cannot be set aside (%s). Do not use them.", name, error)
        with suppress(OSError):
            (self.output_dir / name).rmdir()

    def _stale_outputs(self, name: str, keep: Mapping[str, str]) -> Iterator[str]:
        """Those that are still as we wrote them."""
        for output, checksums in self._read(name)[1].items():
            path = self.output_dir / output
            if output in keep or not path.exists():
                continue
            if path.resolve().is_relative_to(self.output_dir.resolve()) and self._unchanged(output, checksums):
                yield output
            else:
                logger.warning("%s: is not from this run, but stays, since it was edited or lies elsewhere.", path)

    def _unchanged(self, output: str, checksums: list[str]) -> bool:
        try:
            return checksum(self.output_dir / output) in checksums
        except OSError:
            return False

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _read(self, name: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
        record = read_record(self._path(name))
        return (record, record["outputs"]) if isinstance(record.get("outputs"), dict) else ({}, {})

    def _write(self, name: str, outputs: Mapping[str, list[str]], **more: Any) -> None:
        write_json({"format_version": FORMAT_VERSION, "outputs": outputs, **more}, self._path(name))


def _digest(content: Any) -> str | None:
    text = plain_json(content)
    return text and hashlib.sha256(text.encode()).hexdigest()


def _paths(content: Any) -> Iterator[Path]:
    """The files and folders that it names."""
    if isinstance(content, str | os.PathLike):
        if os.fspath(content) and os.path.exists(content):  # noqa: PTH110 - Path.exists raises on a long text.
            yield Path(content).absolute()
    elif isinstance(content, Mapping | list | tuple):
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from _paths(part)


def _describe_input(path: Path) -> Any:
    if path.is_dir():
        return [(file, checksum(file)) for file in sorted(path.rglob("*")) if file.is_file()]
    has_more = path.suffix.lower() in _DETACHED_HEADERS or is_dicom_file(path)
    beside = sorted(path.parent.iterdir()) if has_more else []
    stamps = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in beside if file.is_file()]
    return path, checksum(path), stamps
