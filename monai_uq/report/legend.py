"""What each map, score and interval means, in the words that the report and the viewer show."""

from monai_uq.calibration.order import SUSPECT_FROM

# By name: a title, and its meaning.
LEGEND = {
    "decision": (
        "Verdict",
        "Accept means that the case may be skipped: of all scans like those of the calibration, at most 5% are "
        "accepted although their Dice is below the one asked for. Review means that somebody must look, for the "
        "reason given. A case is accepted only if each of its structures is.",
    ),
    "expected_dice": (
        "Expected Dice",
        "An estimate of how well the outline overlaps the true one, from 0 (not at all) to 1 (exactly). The figure "
        "after “at least” is a lower bound, which holds for the same share of scans as the intervals. An unfamiliar "
        "scan gets no bound, and its estimate is rougher. Where nothing was found, it is the chance that nothing is "
        "there.",
    ),
    "confidence": (
        "Confidence",
        "How well the model agrees with itself, from 0 to 1. It only ranks the cases: a model can be sure and wrong.",
    ),
    "familiarity": (
        "Familiarity",
        "The share of the calibration's scans that look at least as strange as this one. At about 0.05 or less, the "
        "scan or one of its structures is unfamiliar, and nothing is promised for that.",
    ),
    "findings": (
        "Findings",
        "What is plainly amiss with an outline, such as fragments or a wrong side. Disease and surgery can cause them "
        "too. A structure that is cut off may be outlined rightly, but its size is only a lower bound.",
    ),
    "suspicion": (
        "Suspicion",
        "How strongly the findings and the second opinion speak against a mask. About 1 is ordinary in this "
        f"cohort, and from {SUSPECT_FROM} on a mask deserves a look. It only ranks the cases, and is no probability.",
    ),
    "agreement": (
        "Agreement",
        "The Dice between the mask and the second opinion, which is a network that has learnt from the other masks.",
    ),
    "disagreement": (
        "Disagreement",
        "How far the second opinion's probability is from the mask, from 0 (dark) to 1 (bright). Above 0.5 it would "
        "label the voxel otherwise.",
    ),
    "raters": (
        "Raters",
        "Several raters have labelled these scans. A Dice or a true size is the mean over them, and an empty outline "
        "has Dice 1 against a rater who marked nothing. Each rater's outline is dashed in a colour of its own.",
    ),
    "p_true": (
        "Chance of a true lesion",
        "The calibrated chance that a piece is a real lesion. A candidate is not in the outline, and may have been "
        "missed.",
    ),
    "dice": ("Dice", "The measured overlap with the true outline, from 0 (none) to 1 (exact)."),
    "size": (
        "Size and interval",
        "The outlined volume or area, and the range in which the true one probably lies. A calibrated interval holds "
        "it for the stated share of scans like those of the calibration, and says nothing of any one patient. It "
        "allows for the model's bias, so a size that the model usually gets too large or too small can lie outside it. "
        "Without a calibration there is only the spread of the model's own sizes, which is no interval.",
    ),
    "ejection_fraction": (
        "Ejection fraction",
        "The share of its largest volume that the left cavity loses in a beat, from the patient's two stacks.",
    ),
    "lesions": ("Lesions", "The number of separate pieces in the outline."),
    "outline": (
        "Outline",
        "The model's result, or your correction of it. A structure has the same colour in every case.",
    ),
    "overview": (
        "Outline",
        "The mask as it was made, without any correction. A structure has one colour in every case.",
    ),
    "close_up": ("Outline", "Each picture outlines only the structure that is named above it, at its worst place."),
    "aleatoric": (
        "Aleatoric",
        "Doubt that lies in the image, as at a blurred or faint edge. More training would not remove it.",
    ),
    "epistemic": (
        "Epistemic",
        "Doubt that lies in the model: its samples disagree here. More training cases like this one may reduce it.",
    ),
    "variance": (
        "Colour of the maps",
        "The variance, on one scale for all maps and cases. The brighter, the more doubtful.",
    ),
    "margins": (
        "Margins",
        "For most scans like those of the calibration, nearly all of the true edge lies between the dotted inner and "
        "the dashed outer line.",
    ),
    "outlines": (
        "Plausible outlines",
        "Other outlines that the model finds possible. Where they fan out it is unsure. They carry no guarantee.",
    ),
    "ellipses": (
        "Ellipses",
        "Once calibrated, each holds the true place of its point of the contour 95 times in 100. On a mesh they are "
        "lines across the surface.",
    ),
    "truth": ("Truth", "The label that the case was scored against, in dashed red."),
    "risk": (
        "Risk and coverage",
        "The mean error of the cases that are left when the least confident are set aside. The nearer to the perfect "
        "order, the better the confidence ranks. AURC is the area under it, and lower is better.",
    ),
    "reliability": (
        "Reliability",
        "How often a stated probability or level comes true. Honest ones lie on the diagonal, and ECE is their mean "
        "distance from it.",
    ),
}
