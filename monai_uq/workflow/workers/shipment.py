"""A run's work as a file in its output folder, from which each worker opens it once.

The file also tells a worker that it sees the right folder, and that the run has not ended.
"""

import hashlib
import io
import pickle
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import torch

from monai_uq.base.errors import describe_error
from monai_uq.base.files import atomic_path
from monai_uq.base.settings import digest
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.models.identity import is_unnamed
from monai_uq.models.model import Model
from monai_uq.workflow.case_work import CaseWork
from monai_uq.workflow.workers.workers import WorkerError


@dataclass(frozen=True)
class Shipment:
    """All that a worker needs beside the cases.

    Attributes:
        model: the one that ``work`` predicts with.
        inputs: the files that no output may replace.
        shard: the number of the run's shard, if it is one.
    """

    work: CaseWork
    model: Model
    inputs: Sequence[Path]
    shard: int | None

    def store(self, content: bytes) -> "Ticket":
        """Write what :meth:`packed` has returned, or nothing for workers that are copies of this process."""
        path = _folder_in(self.work.output_dir) / f"{_name_of(self.shard)}_{secrets.token_hex(8)}"
        with atomic_path(path) as partial:
            partial.write_bytes(content)
        return Ticket(path, hashlib.sha256(content).hexdigest())

    def packed(self) -> bytes:
        """Return it as a pickle. A model from a folder is left out, since each worker opens that on its own device."""
        content, model = io.BytesIO(), self.model
        try:
            cloudpickle.dump((model.reopen, model.options, _signature(model)), content)
            _Packer(content, model if model.reopen else None).dump(self)
        except Exception as error:  # An object's own way of pickling may raise anything.
            raise WorkerError(
                f"The model cannot be pickled for other processes ({describe_error(error)}). Give it as a folder, or "
                "let it make that part when it first predicts."
            ) from error
        return content.getvalue()


@dataclass(frozen=True)
class Ticket:
    """Where a stored :class:`Shipment` lies, with the checksum of its file."""

    path: Path
    sha256: str

    def require_valid(self) -> None:
        """Refuse in a worker that does not see the file, which is also the case once the run has ended."""
        if not self.path.exists():
            raise WorkerError(
                f"{self.path.parents[2]}: a worker on {socket.gethostname()} does not see this folder. Choose an "
                "output_dir that every worker reaches under the same path."
            )

    def unpack(self) -> Shipment:
        """Open the shipment in a worker, and refuse it unless its model is exactly the one that was sent."""
        content, host = self.path.read_bytes(), socket.gethostname()
        # A pickle is code, and others may be able to write in a shared folder.
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise WorkerError(f"{self.path}: has been changed while the run was using it. Repeat the run.")
        stream = io.BytesIO(content)
        try:
            reopen, options, signature = pickle.load(stream)
            model = reopen and reopen()
            if model:
                model.options = options
            shipment: Shipment = _Unpacker(stream, model).load()
            shipment.model.look_again()
            is_same = _signature(shipment.model) == signature
        except Exception as error:  # The model's own code may raise anything.
            raise WorkerError(
                f"A worker on {host} cannot open the model ({describe_error(error)}). Every worker needs the model's "
                "files, the modules that define it and, if it lies on a GPU, a GPU."
            ) from error
        if not is_same:
            raise WorkerError(
                f"A worker on {host} has opened other weights or settings than those of this run. Open the model "
                "again, and leave it and its files unchanged. Let a function hold its network, and not its module."
            )
        return shipment

    def withdraw(self) -> None:
        """Remove the file, after which no worker begins a case of this run or replaces its files."""
        with suppress(OSError):
            self.path.unlink()


def withdraw_earlier_shipments(output_dir: Path, shard: int | None) -> None:
    """Stop any workers of a killed run whose place this run has claimed. Those of other shards go on."""
    with suppress(OSError):
        for path in _folder_in(output_dir).iterdir():
            if shard is None or path.name.partition("_")[0] in (_name_of(shard), _name_of(None)):
                path.unlink()


def _folder_in(output_dir: Path) -> Path:
    return output_dir.absolute() / RECEIPTS_FOLDER / ".workers"


def _name_of(shard: int | None) -> str:
    return "all" if shard is None else str(shard)


def _signature(model: Model) -> str | None:
    """Return a checksum of what decides a model's results, or None if its weights cannot be seen."""
    key = model.calibration_key()
    # A worker gets the classes of the user's main script as code, and has no file of them to compare.
    settings = {name: value for name, value in model.settings().items() if name != "scripts"}
    return None if is_unnamed(key) else digest([key, settings])


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, left_out: Model | None) -> None:
        super().__init__(file)
        self.left_out = left_out

    def persistent_id(self, value: object) -> str | None:
        return "model" if value is not None and value is self.left_out else None

    def reducer_override(self, value: object) -> object:
        if isinstance(value, torch.jit.ScriptModule):
            content = io.BytesIO()
            torch.jit.save(value, content)
            return torch.jit.load, (io.BytesIO(content.getvalue()),)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, model: Model | None) -> None:
        super().__init__(file)
        self.model = model

    def persistent_load(self, _: object) -> Model | None:
        return self.model
