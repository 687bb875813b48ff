"""What a structure's name says of its anatomy, in the words of TotalSegmentator, FreeSurfer and the common data sets.

A name that is not known here says nothing.
"""

import re

from monai_uq.io.structure_names import name_key, side_and_rest

# These are matched with the whole of a name, without its side, so that "liver tumour" is not taken for the liver.
_ONE_PIECE = re.compile(
    r"liver|spleen|gallbladder|stomach|pancreas|duodenum|rectum|(urinary)?bladder|prostate(gland)?|uterus|heart"
    r"|trachea|aorta|(superior|inferior)venacava|spinalcord|sacrum|mandible|brain|brainstem|cerebellum"
    r"|vertebrae?[ctls]\d+"
)
_ONE_PIECE_A_SIDE = re.compile(
    r"kidneys?|adrenal(gland)?|lungs?|lung(upper|middle|lower)lobe|parotid(gland)?|eye(ball)?"
    r"|femur|femoralhead|hip|humerus|scapula|clavic(le|ula)|rib\d+|gluteus(maximus|medius|minimus)|iliopsoas"
    r"|hippocampus|amygdala|thalamus(proper)?|caudate|putamen|pallidum|accumbens(area)?|ventraldc"
    r"|cerebralwhitematter|cerebellumcortex"
)
_HEART_PART = re.compile(
    r"(heart)?(ventric(le|ular)|[lr]v)?(cavity|bloodpool|blood|myo|myocardium|endocardium|epicardium)?|[lr]vc|[lr]vm|mlv"
)
# The sides of these are named after the heart or the liver, and need not be the patient's.
_OWN_SIDES = re.compile(r"heart|(?<!lateral)ventric|atri|coronary|cusp|cavity|myocard|hepatic|portal|liver")
_SCATTERED = re.compile(
    r"lesion|tumor|cancer|metasta|nodule|node|cyst|mass$|infarct|stroke|scar|edema|bleed|hemorrh|plaque|calcif"
    r"|intensit|wmh|effusion|polyp|cell|nuclei|vessel"
)
_ON_THE_MIDLINE = re.compile(r"vertebrae?([ctls]\d+)?|spinalcord|sacrum|sternum|brainstem|(3rd|4th)ventricle")
_VERTEBRAE = [f"{part}{n}" for part, count in (("c", 7), ("t", 12), ("l", 5), ("s", 1)) for n in range(1, count + 1)]


def usual_pieces(name: str) -> int | None:
    """Return of how many separate pieces a structure consists at most, or None if its name does not say."""
    side, rest = _side_and_rest(name)
    if _ONE_PIECE.fullmatch(rest) or is_heart_part(name):
        return 1
    return (1 if side else 2) if _ONE_PIECE_A_SIDE.fullmatch(rest) else None


def is_heart_part(name: str) -> bool:
    """Return whether it is a ventricle of the heart or its wall, as a short-axis stack shows them."""
    side, rest = _side_and_rest(name)
    # The "ventricle" with no side is the brain's.
    return bool(rest and _HEART_PART.fullmatch(rest)) and (rest != "ventricle" or bool(side))


def is_scattered(name: str) -> bool:
    """Return whether it names lesions, cells or vessels, of which a scan may hold none or many."""
    return bool(_SCATTERED.search(_side_and_rest(name)[1]))


def is_on_the_midline(name: str) -> bool:
    return bool(_ON_THE_MIDLINE.fullmatch(name_key(name)))


def side_and_pair(name: str) -> tuple[str, str] | None:
    """Return the patient's side on which it lies, and a key that it shares with its counterpart on the other side."""
    side, rest = _side_and_rest(name)
    if not side and rest in ("liver", "spleen"):
        return "right" if rest == "liver" else "left", "liver and spleen"
    return (side, rest) if side in ("left", "right") and not _OWN_SIDES.search(rest) else None


def place_in_series(name: str) -> tuple[str, int] | None:
    """Return the series to which a vertebra or a rib belongs, and its number there from the head downwards."""
    side, rest = _side_and_rest(name)
    if (found := re.fullmatch(r"vertebrae?(\w+)", rest)) and found[1] in _VERTEBRAE:
        return "vertebrae", _VERTEBRAE.index(found[1])
    found = re.fullmatch(r"rib(\d+)", rest)
    return (f"{side} ribs", int(found[1])) if found else None


def _side_and_rest(name: str) -> tuple[str, str]:
    """FreeSurfer calls the hemispheres "lh" and "rh"."""
    side, rest = side_and_rest(re.sub(r"(?<![A-Za-z])([lr])h(?![A-Za-z])", r"\1", name))
    return side, name_key(rest)
