"""The colour of a structure, which is the same in every case and wherever it is shown."""

from collections.abc import Sequence

# Bright on a grey image, and unlike the red of a truth, the yellow of ellipses and the colours of a variance.
_COLOURS = (
    *("#00e5ff", "#7cff4f", "#ff9df5", "#9fa8ff", "#ffffff", "#00c896"),
    *("#3d8bff", "#d7ffb0", "#c77dff", "#a6f0ff", "#5fae3a", "#ffd0c2"),
)
# Where one structure is meant, it alone keeps its colour, since nobody can tell a hundred apart.
DIMMED = "#9a9a9a"
TRUTH = "#ff3b3b"
# Of a lesion that may have been missed.
CANDIDATE = "#ffee58"
_RATER_COLOURS = (TRUTH, "#ffa726", "#ff4fa3", "#f4e04d", "#b9770e", "#ff8a75")


def colour_of(label_value: int) -> str:
    """Return the colour of a label value as "#rrggbb"."""
    return _COLOURS[(label_value - 1) % len(_COLOURS)]


def distinct_colours(label_values: Sequence[int]) -> dict[int, str]:
    """Return each label value's colour or, if an earlier value has taken that, a free one while there are any."""
    colours: dict[int, str] = {}
    for value in label_values:
        own = colour_of(value)
        colours[value] = next((colour for colour in (own, *_COLOURS) if colour not in colours.values()), own)
    return colours


def rgb_of(label_value: int) -> tuple[int, ...]:
    """Return the same colour as red, green and blue from 0 to 255."""
    return tuple(bytes.fromhex(colour_of(label_value).removeprefix("#")))


def rater_colour(number: int) -> str:
    """Return the colour of a rater's outline as "#rrggbb". The raters count from 0, and no structure has it."""
    return _RATER_COLOURS[number % len(_RATER_COLOURS)]
