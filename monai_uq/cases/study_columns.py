"""What a list says of its cases beyond their images: its own columns, and labels for some of them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monai_uq.cases.case import Case, existing_source
from monai_uq.cases.case_lists import ListedRow, is_case_list, read_listed_rows
from monai_uq.cases.descriptions import with_described_labels

logger = logging.getLogger(__name__)


def with_study_columns(
    cases: Sequence[Case], source: object, channels: Sequence[str] = (), with_labels: bool = False
) -> list[Case]:
    """Return the ``cases`` that were found in ``source``, with their columns if that is a list.

    Args:
        channels: the model's, which may head the list's columns.
        with_labels: also give a case its labels, if the list has one for it.
    """
    if not (isinstance(source, str | os.PathLike) and is_case_list(existing_source(source))):
        return list(cases)
    path = existing_source(source)
    rows_of: dict[str, list[ListedRow]] = {}
    for row in read_listed_rows(path, channels):
        for file in {*map(str, row.files)}:
            rows_of.setdefault(file, []).append(row)
    described = []
    for case in cases:
        rows = rows_of.get(str(case.images[0]), [])
        rows = [row for row in rows if row.case == case.name] or rows
        labels = (_labels(rows) if with_labels else ()) or case.labels
        described.append(replace(case, columns=_columns(rows), labels=labels))
    has_labels = with_labels and any(case.labels for case in described)
    return with_described_labels(described, path.parent) if has_labels else described


def _columns(rows: Sequence[ListedRow]) -> dict[str, str]:
    """Return the own columns of a case's rows. Those of several raters may differ, as in the day of their reading."""
    titles = rows[0].columns if rows else {}
    return {title: "; ".join(dict.fromkeys(filter(None, (row.columns[title] for row in rows)))) for title in titles}


def _labels(rows: Sequence[ListedRow]) -> tuple[Path, ...]:
    """Return the labels of a case's rows that exist. A list may name labels that nobody has drawn yet."""
    listed = list(dict.fromkeys(label for row in rows for label in row.labels))
    drawn = tuple(filter(Path.exists, listed))
    for label in listed:
        if label not in drawn:
            logger.warning("%s: does not exist, so its case goes without this label.", label)
    return drawn
