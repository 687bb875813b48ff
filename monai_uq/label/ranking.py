"""Scoring unlabelled cases, and ordering them for review."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from monai_uq.base.errors import describe_error
from monai_uq.base.files import read_versioned, store_json
from monai_uq.calibration.order import review_order
from monai_uq.label.files import file_stamp
from monai_uq.label.prediction import Scores, ServedCase
from monai_uq.label.served import ServedModel
from monai_uq.models.model import Assignment

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
# What each strategy serves first.
STRATEGIES = {
    "least_confident": "An order for review: unfamiliar and failed cases, then those that are likely to be worst",
    "most_epistemic": "An order for review: the highest epistemic score first",
}


@dataclass(frozen=True)
class Outcome:
    """The ``scores`` that one version of the model has given an image, or the ``error`` with which it has failed."""

    image: str = ""
    stamp: list[int] | None = None
    model_version: str | None = None
    scores: Scores = field(default_factory=dict)
    error: str = ""


class ScoreBook:
    """Each case's scores, in a file of its own under ``scores`` in the app.

    They are not kept in the datastore: the scoring process would rewrite its whole index over the server's changes.
    """

    def __init__(self, served: ServedModel) -> None:
        self.served = served

    def read(self, case: str) -> Outcome:
        """Return what is stored of a case, or an empty outcome if its image has changed."""
        stored = read_versioned(self._path(case), _FORMAT_VERSION, Outcome)
        return stored if stored and stored.stamp == file_stamp(stored.image) else Outcome()

    def write(self, case: str, image: str, version: str | None, scores: Scores | None = None, error: str = "") -> None:
        outcome = Outcome(image, file_stamp(image), version, scores or {}, error)
        store_json({"format_version": _FORMAT_VERSION, "case": case, **vars(outcome)}, self._path(case))

    def outdated(self, cases: list[str]) -> list[str]:
        """Return the cases that the served weights have not seen, those without any score first."""
        version = self.served.version()
        if version is None:
            return []
        versions = {case: self.read(case).model_version for case in cases}
        return sorted((case for case in cases if versions[case] != version), key=lambda case: bool(versions[case]))

    def renew(self, list_cases: Callable[[], list[str]], find_image: Callable[[str], str]) -> dict[str, object]:
        """Score the outdated cases, and try the failed ones again. Starts over if the weights change meanwhile."""
        outcomes: dict[str, str | None] = {}
        version = None
        while version != self.served.version():
            version = self.served.version()
            failed = [case for case in list_cases() if self.read(case).error]
            due = dict.fromkeys([*self.outdated(list_cases()), *failed])
            together = self.served.assign_together(map(find_image, due))
            for case in due:
                # The version of saved predictions looks at every file, so it is taken again only after the last case.
                if not together and self.served.version() != version:
                    break
                outcomes[case] = self._score(case, find_image, version, together)
        errors = {case: error for case, error in outcomes.items() if error}
        return {"model_version": version, "scored": len(outcomes) - len(errors), "failed": errors}

    def choose(self, last_served: Mapping[str, float], strategy: str) -> str | None:
        """Return the next of the cases, each given with the time when it was last served, or 0.

        None is served again while another has waited longer, and an unreadable one only if no other is left. Among
        those never served, the scored come first, then the unscored in a shuffled order, since neighbouring names are
        often one patient, then the unreadable.
        """

        def rank(case: str) -> tuple[bool, float, int, tuple[float, ...], float]:
            outcome = self.read(case)
            urgency = _urgency(outcome.scores, strategy)
            group = 2 if outcome.error else int(not urgency)
            is_known_to_fail = bool(outcome.error) and last_served[case] > 0
            return is_known_to_fail, last_served[case], group, urgency, shuffled_place(f"order of {case}")

        return min(last_served, key=rank, default=None)

    def _score(
        self, case: str, find_image: Callable[[str], str], version: str | None, assigned: Mapping[str, Assignment]
    ) -> str | None:
        """Score one case and store its outcome. Return the error with which it has failed, if any."""
        image = ""
        try:
            image = find_image(case)
            self.write(case, image, version, scores=ServedCase(self.served, image, version, assigned.get(image)).scores)
        except Exception as error:  # A bundle's own loader may raise anything.
            message = describe_error(error)
            logger.warning("%s cannot be scored: %s", case, message)
            self.write(case, image, version, error=message)
            return message
        logger.info("Scored %s.", case)
        return None

    def _path(self, case: str) -> Path:
        return self.served.folder / "scores" / f"{hashlib.sha256(case.encode()).hexdigest()[:24]}.json"


def _urgency(scores: Scores, strategy: str) -> tuple[float, ...]:
    """Return a key that is lowest for the case to review first, and empty for a case without the score."""
    if strategy == "least_confident":
        return () if scores.get("confidence") is None else review_order(scores)
    return (-epistemic,) if isinstance(epistemic := scores.get("epistemic"), int | float) else ()


def shuffled_place(name: str) -> float:
    """Return a number from 0 to 1 that looks random, and that the name fixes."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "big") / 2**32
