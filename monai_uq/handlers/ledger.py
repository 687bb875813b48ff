"""What the handlers of an evaluator have noted of each case, kept in one place so that it can be stored and merged."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine, Events

from monai_uq.io.writer import require_free
from monai_uq.transforms.measures import measured_last

# For each case: each handler's entry, or under ERROR why the case failed. All of it is JSON.
Ledger = dict[str, dict[str, Any]]
ERROR = "error"


def ledger_of(evaluator: Engine) -> Ledger:
    return vars(evaluator.state).setdefault("ledger", {})


class CaseHandler:
    """Notes an entry of each decollated case, and at the end writes those of all processes, from the first."""

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.STARTED, self._start)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._note_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._finish)

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        """The files that it writes at the end of a run of these cases."""
        return []

    def _start(self, evaluator: Any) -> None:
        require_free(self.planned_tables([]))
        ledger_of(evaluator).clear()

    def _note(self, item: dict[str, Any]) -> Any:
        """The entry of one case, in plain values."""
        raise NotImplementedError

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        """Given the entry of each case that succeeded, and the message of each that failed. Either may be empty."""
        raise NotImplementedError

    def _note_batch(self, evaluator: Any) -> None:
        for batch, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            item = measured_last({**batch, **output})
            ledger_of(evaluator).setdefault(item["case"], {})[type(self).__name__] = self._note(item)

    def _finish(self, evaluator: Any) -> None:
        ledger = ledger_of(evaluator)
        if dist.is_available() and dist.is_initialized():
            parts: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(parts, ledger)
            if dist.get_rank():
                return
            ledger = {case: record for part in parts for case, record in part.items()}
        ledger = dict(sorted(ledger.items()))
        errors = {case: record[ERROR] for case, record in ledger.items() if ERROR in record}
        entries = {case: record[type(self).__name__] for case, record in ledger.items() if case not in errors}
        self._write(entries, errors, evaluator)
