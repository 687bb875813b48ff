"""How weights remember which cases were in which section, without naming anybody.

A member is the text ``scan:SALT:HASH``, of the scan's voxels. A case that has no readable scan is known by its name,
which is stored as ``name:SALT:HASH``. Weights of format 1 hold the names themselves.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from unicodedata import normalize

from monai_uq.cases.case import Case
from monai_uq.cases.patients import fingerprint_of

Members = Mapping[str, Sequence[str]]

# A case that is in several sections, as in an ensemble, counts for the one that has seen most of it.
_PRECEDENCE = ("training", "validation", "calibration")
_HASHED = re.compile(r"(scan|name):([0-9a-f]{16}):[0-9a-f]{32}")
# Names can be guessed, so each guess is made to cost something.
_NAME_ROUNDS = 10_000


def as_members(split: Mapping[str, Sequence[Case | str]]) -> dict[str, list[str]]:
    """Return each section's cases as members. Texts stay as they are."""
    scans = sorted(
        fingerprint_of(Case.of_item(case)) or ""
        for cases in split.values()
        for case in cases
        if not isinstance(case, str)
    )
    # From the scans themselves, so that a repeated training writes the same file.
    salt = hashlib.sha256("".join(scans).encode()).hexdigest()[:16]

    def member(case: Case | str) -> str:
        if isinstance(case, str):
            return case
        case = Case.of_item(case)
        scan = fingerprint_of(case)
        return _hashed("scan", salt, scan) if scan else case.name

    return {section: list(map(member, cases)) for section, cases in split.items()}


def without_names(split: Members) -> dict[str, list[str]]:
    """Return the split for storing. The members are sorted, since their order would be that of the names."""
    salt = secrets.token_hex(8)
    return {
        section: sorted(member if _HASHED.fullmatch(member) else _hashed("name", salt, member) for member in members)
        for section, members in split.items()
    }


def memberships(cases: Sequence[Case], split: Members) -> list[set[str]]:
    """Return, for each case, the texts that would stand for it in ``split``."""
    matches = (_HASHED.fullmatch(member) for members in split.values() for member in members)
    salts = {match.groups() for match in matches if match}
    found = []
    for case in cases:
        secret = {"name": case.name, "scan": any(kind == "scan" for kind, _ in salts) and fingerprint_of(case)}
        found.append({_plain(case.name), *(_hashed(kind, salt, secret[kind]) for kind, salt in salts if secret[kind])})
    return found


def cases_in(cases: Sequence[Case], split: Members) -> dict[str, list[Case]]:
    """Return, for each section, those of ``cases`` that it lists."""
    texts, sections = memberships(cases, split), {name: set(map(_plain, members)) for name, members in split.items()}
    return {
        name: [case for case, own in zip(cases, texts, strict=True) if own & members]
        for name, members in sections.items()
    }


def lists_exactly(split: Members, sections: Mapping[str, Sequence[Case]]) -> bool:
    """Return whether each section of ``split`` has just the cases that ``sections`` gives it."""
    listed = cases_in(list({case.name: case for cases in sections.values() for case in cases}.values()), split)
    return all(
        {case.name for case in listed.get(name, ())} == {case.name for case in sections.get(name, ())}
        and len(split.get(name, ())) == len(sections.get(name, ()))
        for name in {*split, *sections}
    )


def section_by_name(cases: Sequence[Case], split: Members) -> dict[str, str]:
    """Return the section of each of ``cases`` that ``split`` knows, by the case's name."""
    listed, sections = cases_in(cases, split), dict[str, str]()
    for section in by_precedence(split):
        for case in listed[section]:
            sections.setdefault(case.name, section)
    return sections


def by_precedence(sections: Iterable[str]) -> list[str]:
    return sorted(sections, key=lambda name: _PRECEDENCE.index(name) if name in _PRECEDENCE else len(_PRECEDENCE))


def moved_to(section: str, cases: Sequence[Case], split: Members) -> dict[str, list[str]]:
    """Return ``split`` with these cases in ``section``, and in no other."""
    leaving = set().union(*memberships(cases, split))
    rest = {name: [member for member in members if _plain(member) not in leaving] for name, members in split.items()}
    return rest | {section: [*rest.get(section, ()), *as_members({section: cases})[section]]}


def _plain(name: str) -> str:
    """A copy from macOS stores its accents in another way, and is still the same case."""
    return normalize("NFC", name)


@lru_cache(maxsize=100_000)
def _hashed(kind: str, salt: str, secret: str) -> str:
    rounds = _NAME_ROUNDS if kind == "name" else 1
    digest = hashlib.pbkdf2_hmac("sha256", _plain(secret).encode(errors="replace"), salt.encode(), rounds)
    return f"{kind}:{salt}:{digest.hex()[:32]}"
