"""The price of the decision's guarantee, as a table and in the log."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from monai_uq.io.tables import write_csv

logger = logging.getLogger(__name__)

_COLUMNS = (
    "min_dice",
    "share_to_review",
    "share_wrongly_accepted",
    "share_below_min_dice",
    "share_wrong_among_accepted",
)


def write_prices(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    """Write the share of cases to review at each ``min_dice``, and log them if any case can be accepted."""
    write_csv(rows, path, _COLUMNS)
    if any(row["share_to_review"] < 1 for row in rows):
        lines = []
        for row in rows:
            line = f"{row['min_dice']:8.2f} {row['share_to_review']:10.0%} {row['share_wrongly_accepted']:17.1%}"
            among_accepted = row["share_wrong_among_accepted"]
            lines.append(f"{line} {'too few' if math.isnan(among_accepted) else format(among_accepted, '.1%'):>16}")
        head = "min_dice  to review  wrongly accepted  of the accepted"
        logger.info("How these patients would fare at each --min_dice, as in %s:\n%s\n%s", path, head, "\n".join(lines))
