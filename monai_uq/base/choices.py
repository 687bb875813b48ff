"""The values that options take. The command line lists them without importing torch."""

from typing import Literal

SOURCES = ("dropout", "augmentation", "ensemble")

Score = Literal[
    "pairwise_dice",
    "variance_per_boundary",
    "variance_per_foreground",
    "entropy_per_boundary",
    "entropy_per_foreground",
]
