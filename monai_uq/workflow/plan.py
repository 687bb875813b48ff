"""Every path that a batch will write, checked before the first prediction."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.cases.case import folded
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import require_free

RUN_RECORD = "run.json"


def require_free_outputs(
    output_dir: Path,
    cases: Sequence[str],
    tables: Sequence[Any],
    savers: Sequence[Any],
    own: Collection[str] | None = None,
) -> None:
    """Refuse if a file of the ``tables``, or one that a saver plans for a case, may not be written.

    Args:
        savers: any objects; those with ``planned_files`` are asked.
        own: the only cases whose files are looked at, since others may be being written.
    """
    table_paths = [output_dir / RUN_RECORD, *(path for table in tables for path in table.planned_tables(cases))]
    require_free(table_paths)
    taken = {folded(str(path.absolute())) for path in table_paths}
    planners = [saver for saver in savers if hasattr(type(saver), "planned_files")]
    for case in cases if own is None else own:
        files = [path for planner in planners for path in planner.planned_files(case)]
        for folder in {path.parent for path in files}:
            if folded(str(folder.absolute())) in taken:
                raise InputError(f"{folder}: would be both a table and the folder of the case {case}. Rename the case.")
        require_free(files, Receipt(output_dir, case))
