"""On clean, degraded and foreign test scans: the expected Dice, the familiarity, the decision and the intervals.

python benchmarks/decisions.py hippocampus_uq DATA/Task04_Hippocampus --others DATA
"""

import argparse
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from degrade import UNSEEN_FAULTS
from foreign_scans import foreign_scans
from measuring import print_table
from scipy.stats import spearmanr

import monai_uq
from monai_uq.assessment.scores import score
from monai_uq.cases.patients import patient_of
from monai_uq.prediction.evidence import Evidence

MIN_DICE, FAILED_BELOW, LEVEL = 0.75, 0.7, 0.9
COPIES_A_CASE, MAX_SEVERITY, NUM_FOREIGN = 2, 2, 8


def scans_of(cases, others):
    """The kind, case, image, label and affine of each scan. A foreign one may have no label."""
    rng, faults = np.random.default_rng(0), list(UNSEEN_FAULTS.items())
    for number, case in enumerate(cases):
        file = nib.load(case.images[0])
        image, label = file.get_fdata(), nib.load(case.labels[0]).get_fdata().round()
        # ACDC has its voxel size in pixdim alone.
        affine = file.affine.copy()
        affine[:3, :3] *= file.header.get_zooms()[:3] / nib.affines.voxel_sizes(affine)
        yield "clean", case, image, label, affine
        for copy in range(COPIES_A_CASE):
            name, fault = faults[(COPIES_A_CASE * number + copy) % len(faults)]
            yield name, case, fault(image, rng.uniform(0, MAX_SEVERITY), rng), label, affine
        if number % math.ceil(len(cases) / NUM_FOREIGN) == 0:
            for kind, *scan in foreign_scans(image, label, affine, others, rng):
                yield kind, case, *scan


def measure(assess, case):
    result = assess(case)
    scan = result.row | {"void": result.verdict.is_void, "soft_dice": Evidence.of(result.prediction).soft_dice}
    scan |= {"patient": patient_of(case), "volumes": {}} | (score(result).row if case.labels else {})
    for own in result.regions if case.labels else ():
        size, truth = own.size, np.mean(result.comparison.true_sizes(own.region))
        volume = {"error": abs(size.value - truth), "spread": size.spread, "size": size.value}
        scan["volumes"][own.region.id] = volume | {"holds": size.holds(truth), "width": size.high - size.low}
    return scan


def predict_all(assess, cases, others, folder):
    for kind, case, image, label, affine in scans_of(cases, others):
        image_path, label_path = (folder / f"{kind}_{case.name}_{name}.nii" for name in ("image", "label"))
        nib.save(nib.Nifti1Image(image.astype(np.float32), affine), image_path)
        if label is not None:
            nib.save(nib.Nifti1Image(label.astype(np.uint8), affine), label_path)
        changed = replace(case, images=(image_path,), labels=() if label is None else (label_path,))
        yield {"kind": kind} | measure(assess, changed)


def column(scans, name):
    return np.array([scan.get(name, math.nan) for scan in scans], dtype=float)


def share(flags):
    return f"{np.mean(flags):.0%} of {len(flags)}" if len(flags) else ""


def dice_rows(mixed):
    """Only the scans that get an expected Dice count, for every rival too."""
    mixed = [scan for scan in mixed if math.isfinite(scan["expected_dice"])]
    dices, is_clean = column(mixed, "verdict_dice"), np.array([scan["kind"] == "clean" for scan in mixed])
    estimates = {
        f"Expected Dice, of {len(mixed)}": "expected_dice",
        "Soft Dice": "soft_dice",
        "Pairwise Dice": "confidence",
    }
    for title, name in estimates.items():
        estimate = np.nan_to_num(column(mixed, name))
        ranks = [spearmanr(estimate[part], dices[part])[0] for part in (slice(None), is_clean)]
        yield [title, f"{np.abs(estimate - dices).mean():.3f}", *(f"{rank:.2f}" for rank in ranks)]
    # A surface has no entropy, but its variance stands for that.
    doubt = column(mixed, "entropy_per_foreground" if "entropy_per_foreground" in mixed[0] else "aleatoric")
    certainty = np.nan_to_num(-doubt, nan=-np.inf)
    yield ["Entropy", "", *(f"{spearmanr(certainty[part], dices[part])[0]:.2f}" for part in (slice(None), is_clean))]
    yield ["The median Dice", f"{np.abs(dices - np.median(dices)).mean():.3f}", "", ""]


def verdict_rows(groups):
    for kind, scans in groups.items():
        dices = column(scans, "verdict_dice")
        accepted = np.array([scan["decision"] == "accept" for scan in scans])
        offered = [volume for scan in scans for volume in scan["volumes"].values() if math.isfinite(volume["width"])]
        bounds = column(scans, "dice_bound_coverage")
        yield [
            kind,
            len(scans),
            f"{dices.mean():.2f}" if np.isfinite(dices).all() else "",
            *(f"{np.mean(flags):.1%}" for flags in (column(scans, "void"), accepted, accepted & ~(dices >= MIN_DICE))),
            share([volume["holds"] for volume in offered]),
            share(bounds[np.isfinite(bounds)]),
        ]


def interval_rows(clean, mixed):
    """At equal coverage: the factor and the constant width are those that hold the level on these very scans."""
    for value in clean[0]["volumes"]:
        of_clean, of_mixed = ([scan["volumes"][value] for scan in scans] for scans in (clean, mixed))
        offered = [volume for volume in of_clean if math.isfinite(volume["width"])]
        row = [value, share(column(offered, "holds")), f"{column(offered, 'width').mean():.3g}"]
        for name in ("width", "size"):
            # First those that are offered, then all in which the structure was found.
            volumes = [volume for volume in of_mixed if volume[name] > 0]
            errors, spreads = column(volumes, "error"), column(volumes, "spread")
            ours, constant = np.quantile(errors / spreads, LEVEL) * spreads.mean(), np.quantile(errors, LEVEL)
            row.append(f"{2 * ours:.3g} against {2 * constant:.3g}")
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", help="its test cases")
    parser.add_argument("--calibration")
    parser.add_argument("--others", type=Path, help="the folder of ACDC, ms_lesions and sunnybrook, for foreign scans")
    options = parser.parse_args()
    assignment = monai_uq.open_model(options.model, min_dice=MIN_DICE).cases_to_score(options.data, "test")
    model = assignment.model
    assess = partial(monai_uq.assess, model, calibration=options.calibration)
    with tempfile.TemporaryDirectory() as folder:
        scans = list(predict_all(assess, assignment.cases, options.others, Path(folder)))
    kinds = dict.fromkeys(scan["kind"] for scan in scans)
    groups = {kind: [scan for scan in scans if scan["kind"] == kind] for kind in kinds}
    degraded = [scan for kind in UNSEEN_FAULTS for scan in groups.pop(kind, ())]
    mixed = groups["clean"] + degraded
    failed = [scan for scan in mixed if scan["verdict_dice"] < FAILED_BELOW]
    groups = {"clean": groups["clean"], "degraded": degraded, f"of both, Dice under {FAILED_BELOW}": failed} | groups
    if options.others and options.model == "cardiac_contour_ppca":
        other_site = model.cases_to_score(options.others / "sunnybrook", "all").cases
        groups["sunnybrook"] = [measure(assess, case) for case in other_site]
        shown = ("verdict_dice", "expected_dice", "familiarity")
        rows = [[*(f"{scan[name]:.2f}" for name in shown), scan["reason"]] for scan in groups["sunnybrook"]]
        print_table([*shown, "reason"], rows)
    print_table(["Estimate", "Mean error", "Spearman", "Clean alone"], dice_rows(mixed))
    head = ["Scans", "Number", "Dice", "Flagged", "Accepted", "Wrongly", "Intervals hold", "Dice bounds hold"]
    print_table(head, verdict_rows({kind: scans for kind, scans in groups.items() if scans}))
    print_table(["Label", "Holds", "Width", "Mixed, offered", "Mixed, all"], interval_rows(groups["clean"], mixed))


if __name__ == "__main__":
    main()
