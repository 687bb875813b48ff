"""Whether a calibration holds for a prediction."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

logger = logging.getLogger(__name__)

# The part of a key that says whose predictions they are. The other parts are settings.
MODEL = "model"


def differences(calibrated: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """In words, each part of the key that both know, and in which they differ."""
    found = []
    for name in calibrated:
        if name in current and calibrated[name] != current[name]:
            is_short = all(len(str(key[name])) < 30 for key in (calibrated, current))
            found.append(f"{name} {calibrated[name]}, not {current[name]}" if is_short else f"other {name}")
    return found


def fits(calibrated: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Whether nothing differs. Otherwise the log says what does."""
    found = differences(calibrated, current)
    if found:
        _warn_once("; ".join(found))
    return not found


@lru_cache(maxsize=1)
def _warn_once(difference: str) -> None:
    logger.warning("The calibration was made with %s, so it is left out. Calibrate with these settings.", difference)
