"""Scoring unlabelled cases, and ordering them for review."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from monai_uq.base.errors import describe_error
from monai_uq.base.files import atomic_path
from monai_uq.calibration.order import review_order
from monai_uq.label.files import file_stamp
from monai_uq.label.prediction import ServedCase
from monai_uq.label.served import ServedModel

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
# What each strategy serves first.
STRATEGIES = {
    "least_confident": "An order for review: unfamiliar and failed cases, then those that are likely to be worst",
    "most_epistemic": "An order for review: the highest epistemic score first",
}


class ScoreBook:
    """Each case's scores, in a file of its own under ``scores`` in the app.

    They are not kept in the datastore: the scoring process would rewrite its whole index over the server's changes.
    """

    def __init__(self, served: ServedModel) -> None:
        self.served = served

    def read(self, case: str) -> dict[str, Any]:
        """Return the case's "scores" or "error" with their "model_version", or nothing if the image has changed."""
        try:
            record = json.loads(self._path(case).read_bytes())
            return record if record["stamp"] == file_stamp(record["image"]) else {}
        except (OSError, ValueError, KeyError):
            return {}

    def write(self, case: str, image: str, version: str | None, **outcome: object) -> None:
        record = {"format_version": _FORMAT_VERSION, "case": case, "image": image, "stamp": file_stamp(image)}
        with atomic_path(self._path(case)) as partial:
            partial.write_text(json.dumps(record | {"model_version": version} | outcome, indent=1), encoding="utf-8")

    def outdated(self, cases: list[str]) -> list[str]:
        """Return the cases that the served weights have not seen, those without any score first."""
        version = self.served.version()
        if version is None:
            return []
        versions = {case: self.read(case).get("model_version") for case in cases}
        return sorted((case for case in cases if versions[case] != version), key=lambda case: bool(versions[case]))

    def renew(self, list_cases: Callable[[], list[str]], find_image: Callable[[str], str]) -> dict[str, object]:
        """Score the outdated cases, and try the failed ones again. Starts over if the weights change meanwhile."""
        outcomes: dict[str, str | None] = {}
        version = None
        while version != self.served.version():
            version = self.served.version()
            failed = [case for case in list_cases() if "error" in self.read(case)]
            for case in dict.fromkeys([*self.outdated(list_cases()), *failed]):
                if self.served.version() != version:
                    break
                outcomes[case] = self._score(case, find_image, version)
        errors = {case: error for case, error in outcomes.items() if error}
        return {"model_version": version, "scored": len(outcomes) - len(errors), "failed": errors}

    def choose(self, last_served: Mapping[str, float], strategy: str) -> str | None:
        """Return the next of the cases, each given with the time when it was last served, or 0.

        None is served again while another has waited longer, and an unreadable one only if no other is left. Among
        those never served, the scored come first, then the unscored in a shuffled order, since neighbouring names are
        often one patient, then the unreadable.
        """

        def rank(case: str) -> tuple[bool, float, int, tuple[float, ...], float]:
            record = self.read(case)
            urgency = _urgency(record["scores"], strategy) if "scores" in record else ()
            group = 2 if "error" in record else int(not urgency)
            is_known_to_fail = "error" in record and last_served[case] > 0
            return is_known_to_fail, last_served[case], group, urgency, shuffled_place(f"order of {case}")

        return min(last_served, key=rank, default=None)

    def _score(self, case: str, find_image: Callable[[str], str], version: str | None) -> str | None:
        image = ""
        try:
            image = find_image(case)
            self.write(case, image, version, scores=ServedCase(self.served, image).scores)
        except Exception as error:  # A bundle's own loader may raise anything.
            message = describe_error(error)
            logger.warning("%s cannot be scored: %s", case, message)
            self.write(case, image, version, error=message)
            return message
        logger.info("Scored %s.", case)
        return None

    def _path(self, case: str) -> Path:
        return self.served.folder / "scores" / f"{hashlib.sha256(case.encode()).hexdigest()[:24]}.json"


def _urgency(scores: Mapping[str, Any], strategy: str) -> tuple[float, ...]:
    """Return a key that is lowest for the case to review first, and empty for a case without the score."""
    if strategy == "least_confident":
        return () if scores.get("confidence") is None else review_order(scores)
    return () if scores.get("epistemic") is None else (-scores["epistemic"],)


def shuffled_place(name: str) -> float:
    """Return a number from 0 to 1 that looks random, and that the name fixes."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) / 2**32
