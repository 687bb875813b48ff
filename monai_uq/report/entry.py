"""What the page shows of one case, as plain values that can be stored until every case is done."""

from dataclasses import dataclass, field

from monai_uq.io.tables import Row


@dataclass(frozen=True)
class View:
    """One slice, with its pictures as data URIs and its lines as SVG paths.

    Attributes:
        letters: of its four sides, or "" if the file does not say where they are.
        is_measured: whether ``size_mm`` is truly in mm.
        is_flat: whether it is the whole of a 2D image.
        outlines, opinions: the mask's and any second opinion's, by label value.
        truths: those of each rater.
        mark: the place to look at, in mm to the right of the picture's corner and below it, or nothing.
    """

    axis: int
    slice: int
    size_mm: list[float]
    letters: str
    is_measured: bool
    is_flat: bool
    anatomy: str
    outlines: dict[int, str]
    opinions: dict[int, str]
    truths: list[str]
    ellipses: str
    maps: dict[str, str]
    mark: list[float]


@dataclass(frozen=True)
class Pictures:
    """The slices of one case.

    Attributes:
        overviews: with all of its structures, if those are few.
        of_structures: otherwise a close-up of each of the worst, by label value.
        of_lesions: a close-up of each of the most doubtful, by its number.
        scale: the kind of their maps, or "" if there are none.
    """

    overviews: list[View] = field(default_factory=list)
    of_structures: dict[int, View] = field(default_factory=dict)
    of_lesions: dict[int, View] = field(default_factory=dict)
    scale: str = ""


@dataclass(frozen=True)
class Rater:
    """One of several raters of a case: the Dice against their label, and whether that marks anything."""

    dice: float
    has_marked: bool


@dataclass(frozen=True)
class ReviewEntry:
    """One case of the page.

    Attributes:
        row: of ``cases.csv``.
        structures, unions: their rows of ``structures.csv``.
        lesions: their rows of ``lesions.csv``, or None if they were not asked for.
        min_dice: the one threshold of the case and of all its structures, or None.
        dice: against its label, or None if it has none.
        raters: if it has several.
        reliability: (S, 3, bins) of its probabilities or of its vertices' regions, or nothing.
    """

    report_id: int
    row: Row
    structures: list[Row]
    unions: list[Row]
    lesions: list[Row] | None
    pictures: Pictures
    is_surface: bool
    has_calibration: bool
    min_dice: float | None
    dice: float | None
    raters: list[Rater]
    reliability: list[list[list[float]]]

    @property
    def is_audited(self) -> bool:
        return "suspicion" in self.row

    @property
    def has_void_part(self) -> bool:
        """Whether no promise holds for the case, or for one of its structures."""
        return any(row["void"] for row in (self.row, *self.structures))
