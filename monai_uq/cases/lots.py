"""Drawing patients at random, by lots that depend on their names alone."""

import hashlib
from collections.abc import Iterable


def lot_of(name: str, seed: int = 0, of: str = "patient") -> int:
    """Return the random number of a "patient" or a "case". It is the same in every run, whoever else is in it."""
    return int(hashlib.sha256(f"{seed} {of} {name}".encode()).hexdigest()[:13], 16)


def draw_patients(patients: Iterable[str], count: int, seed: int = 0) -> list[str]:
    """Return up to ``count`` different patients. Those at the start of the list are a random sample too."""
    return sorted(set(patients), key=lambda patient: lot_of(patient, seed))[:count]
