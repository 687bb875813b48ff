"""The headings of a list's columns, as people write them."""

import re
from collections.abc import Iterable

# Otherwise all whose patient is "n/a" would be one person.
EMPTY_CELLS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "unknown")
# In their plain form, the likeliest first.
VISIT_HEADINGS = ("visit", "visitnumber", "visitno", "timepoint", "session", "ses")
DATE_HEADINGS = ("date", "scandate", "dateofscan", "acquisitiondate", "studydate", "examdate", "visitdate")
GROUP_HEADINGS = ("group", "arm", "treatmentarm", "studyarm", "treatmentgroup", "treatment", "trt", "cohort")
PART_HEADINGS = ("side", "hemisphere", "laterality")


def plain_heading(heading: str) -> str:
    """Return one form for "patient", "Patient ID" and "patient_name", or for "Image path" and "image"."""
    return re.sub(r"(?<=.)(id|name|path|file|filename|filepath)$", "", re.sub(r"[\W_]+", "", heading.lower()))


def find_heading(headings: Iterable[str], wanted: Iterable[str]) -> str | None:
    """Return the heading that is the first of the ``wanted``, exactly or else in its plain form."""
    listed = list(headings)
    for name in wanted:
        alike = [heading for heading in listed if plain_heading(heading) == plain_heading(name)]
        if alike:
            return name if name in alike else alike[0]
    return None
