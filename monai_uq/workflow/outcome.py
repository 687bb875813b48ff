"""What a batch says of itself: its progress, its failures, and the end of its record."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from monai_uq.base.errors import InputError
from monai_uq.base.processes import rank
from monai_uq.cases.case import Case
from monai_uq.io.receipts import cases_with_files
from monai_uq.runs.reader import Run
from monai_uq.runs.record import RUN_RECORD
from monai_uq.workflow.ledger import Ledger, errors_in
from monai_uq.workflow.record import RunRecord

logger = logging.getLogger(__name__)

_SHOWN = 5


class FailedCasesError(InputError):
    """Error after a run in which some cases failed. Its ``run`` has the others.

    Attributes:
        run: with the results of the others.
        errors: why each has failed, by its name.

    Example:
        >>> with open("broken.nii.gz", "w") as file:
        ...     file.write("no image")
        >>> try:
        ...     predict(model, ["data/imagesTr/phantom_000.nii.gz", "broken.nii.gz"], "partly")
        ... except FailedCasesError as error:
        ...     assert len(error.run.rows) == 1 and list(error.errors) == ["broken"]
    """

    run: Run
    errors: dict[str, str]


def failure_of(errors: dict[str, str], num_cases: int, output_dir: Path) -> FailedCasesError:
    """Return the error that ends a run, with a line for each of the first few distinct messages."""
    cases_of: dict[str, list[str]] = {}
    for name, message in errors.items():
        cases_of.setdefault(message, []).append(name)
    lines = [
        f"  {first}{f' and {len(others)} more' if others else ''}: {message}"
        for message, (first, *others) in cases_of.items()
    ]
    shown = "\n".join(lines[:_SHOWN] + ["  ..."] * (len(lines) > _SHOWN))
    error = FailedCasesError(f"{len(errors)} of {num_cases} case(s) failed:\n{shown}\nSee {output_dir / RUN_RECORD}.")
    error.run, error.errors = Run(output_dir), errors
    return error


@contextmanager
def progress_bar(total: int) -> Iterator[tqdm]:
    """Show progress on a terminal, in the first process. The log's lines go above it."""
    with tqdm(total=total, unit="case", disable=True if rank() else None) as bar:
        loggers = [logging.getLogger(name) for name in ("", "monai_uq")]
        with nullcontext() if bar.disable else logging_redirect_tqdm([one for one in loggers if one.handlers]):
            yield bar


def end_record(
    record: RunRecord, cases: Sequence[Case], ledger: Ledger, num_kept: int, written: Mapping[Path, str]
) -> None:
    """Complete the record, and name what only earlier runs have left in its folder."""
    output_dir = record.path.parent
    outputs = {os.path.relpath(path, output_dir): sha256 for path, sha256 in written.items()}
    ours = {case.name for case in cases} | outputs.keys()
    earlier = {*record.left_over, *cases_with_files(output_dir)} - ours
    left_over = sorted(name for name in earlier if (output_dir / name).exists())
    if left_over:
        shown = ", ".join(left_over[:_SHOWN]) + (", ..." if left_over[_SHOWN:] else "")
        logger.warning("%s: also holds outputs of earlier runs, not of this one: %s", output_dir, shown)
    errors, num_pending = errors_in(ledger), len(cases) - len(ledger)
    counts = {"all": len(cases), "kept": num_kept, "failed": len(errors)}
    status = "failed" if errors else "finished"
    if num_pending:
        counts["pending"], status = num_pending, "unfinished"
        logger.info("%d case(s) are left to the other shards. The last to end completes the tables.", num_pending)
    record.end(status, cases=counts, errors=errors, outputs=outputs, left_over=left_over)
