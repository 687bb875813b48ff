"""Every path that a batch will write, checked before the first prediction."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, folded
from monai_uq.cases.patients import fingerprint_of
from monai_uq.io.fingerprints import report_id_of
from monai_uq.io.origins import Origin
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import require_free
from monai_uq.runs.record import RUN_RECORD
from monai_uq.workflow.tables import Table


@runtime_checkable
class Planner(Protocol):
    """Anything that writes files of a case, and can say beforehand which."""

    def planned_files(self, case: str) -> list[Path]: ...


def require_free_outputs(
    output_dir: Path,
    cases: Sequence[str],
    tables: Sequence[Table],
    savers: Sequence[Planner],
    own: Collection[str] | None = None,
) -> None:
    """Refuse if a file of the ``tables``, or one that a saver plans for a case, may not be written.

    Args:
        own: the only cases whose files are looked at, since others may be being written.
    """
    table_paths = [output_dir / RUN_RECORD, *(path for table in tables for path in table.planned_tables(cases))]
    require_free(table_paths)
    taken = {folded(str(path.absolute())) for path in table_paths}
    for case in cases if own is None else own:
        files = [path for saver in savers for path in saver.planned_files(case)]
        for folder in {path.parent for path in files}:
            if folded(str(folder.absolute())) in taken:
                raise InputError(f"{folder}: would be both a table and the folder of the case {case}. Rename the case.")
        require_free(files, Receipt(output_dir, case))


def origin_of(case: Case) -> Origin | None:
    """Return the scan of a case, or None if its image is not a file."""
    return Origin(case.images[0], case.patient or "") if case.images else None


def require_own_names(output_dir: Path, cases: Sequence[Case]) -> None:
    """Refuse if ``output_dir`` holds the results of another scan under the name of one of the cases."""
    for case in cases:
        origin, receipt = origin_of(case), Receipt(output_dir, case.name)
        if origin:
            origin.require_own_outputs(receipt)
            if not receipt.scan and receipt.has_files and _has_other_report_id(case, receipt):
                raise origin.name_is_taken(receipt)


def _has_other_report_id(case: Case, receipt: Receipt) -> bool:
    """Compare the voxels with a receipt of version 0.2.0, which knows its scan only by the id in the report."""
    stored = re.search(r'"report_id": (\d+)', receipt.entries or "")
    # The id of a phase is that of its whole file, unless one of our bundles has loaded it.
    scans = (fingerprint_of(form) for form in (case, replace(case, phase=None)))
    return stored is not None and all(scan and str(report_id_of(scan)) != stored[1] for scan in scans)
