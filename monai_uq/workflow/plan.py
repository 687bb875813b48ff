"""Every path that a batch will write, checked before the first prediction."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.cases.case import folded
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import require_free

RUN_RECORD = "run.json"


def require_free_outputs(output_dir: Path, cases: Sequence[str], parts: Sequence[Any]) -> None:
    """Ask the transforms and handlers in ``parts`` for their files, and refuse if one may not be written."""
    tables = [output_dir / RUN_RECORD]
    for part in parts:
        if hasattr(type(part), "planned_tables"):
            tables += part.planned_tables(cases)
    require_free(tables)
    taken = {folded(str(path.absolute())) for path in tables}
    savers = [part for part in parts if hasattr(type(part), "planned_files")]
    for case in cases:
        files = [path for saver in savers for path in saver.planned_files(case)]
        for folder in {path.parent for path in files}:
            if folded(str(folder.absolute())) in taken:
                raise InputError(f"{folder}: would be both a table and the folder of the case {case}. Rename the case.")
        require_free(files, Receipt(output_dir, case))
