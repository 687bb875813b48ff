"""Cases with several labels, one from each rater."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from monai_uq.cases.case import Case, as_cases

logger = logging.getLogger(__name__)

_PERSON = "rater|reader|annotator|observer|expert|radiologist"
_LABEL = r"(?:label|mask|segmentation|seg|gt)s?(?:tr)?"
_OF_A_PERSON = re.compile(rf"(?:{_LABEL})?(?:{_PERSON})[^\W_]+")
_NUMBERED = re.compile(rf"({_LABEL})\d+")


def rater_names(names: Iterable[str], plain_label: str | None = None) -> list[str]:
    """Those of the folders, files or columns that are raters' labels, such as "rater_1", "Reader B" or "label_2".

    Args:
        plain_label: the one among them that is simply "label" or the like. It is a rater beside "label_2", but beside
            "rater_1" it is their consensus, and then there are no raters.
    """
    bare = {name: re.sub(r"[\W_]+", "", name.lower()) for name in names}
    stems = {name: match[1] for name, word in bare.items() if (match := _NUMBERED.fullmatch(word))}
    if plain_label is not None:
        others = [name for name, stem in stems.items() if stem == bare[plain_label] and not bare[name].endswith("1")]
        return [plain_label, *sorted(others)] if others and len(others) == len(stems) else []
    return sorted(name for name, word in bare.items() if _OF_A_PERSON.fullmatch(word)) or sorted(stems)


def one_per_rater(cases: Sequence[Case]) -> list[Case]:
    """Each case once with each of its labels, so that a training which draws among them draws among the raters."""
    return [
        one for case in as_cases(cases) for one in [replace(case, labels=(label,)) for label in case.labels] or [case]
    ]


def log_raters(source: Path, names: Sequence[str], cases: Sequence[Case]) -> None:
    logger.info("%s: each of these is taken as one rater's labels: %s.", source, ", ".join(names))
    lacking = [case.name for case in cases if len(case.labels) < len(names)]
    if lacking:
        logger.warning(
            "%d case(s), such as %s, lack a rater, and go by the others. A rater who saw nothing needs an empty mask.",
            len(lacking),
            lacking[0],
        )
