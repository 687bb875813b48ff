"""Each target of the audit, beside its simplest rival.

python benchmarks/audit.py DATA OUT
python benchmarks/audit.py DATA OUT --parts masks verdicts --sets hippocampi

The cohorts and their audits stay in OUT, and are resumed. A time counts only from the first run.

The weak tool is a MONAI U-Net that has seen 8 heart stacks or 2 hippocampi, and the audit's settings were chosen with
two other such tools. For the verdicts, its masks are calibrated with the labels of 20 patients, and scored on 100 other
scans.

A tenth of the spoiled labels are shifted by 4 voxels, thickened by 3 or exchanged for another scan's, or they lose a
slice or a structure, or have two classes swapped. cleanlab's score is its "softmin" on the second opinion's
probabilities. The drawn CTs have 100 ellipsoids of 2 to 1,000 ml in a noisy body.
"""

import argparse
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from audit_cohorts import (
    SPOILS,
    hearts,
    hippocampi,
    read,
    save_like,
    spoiled,
    synthetic_ct,
    write_list,
    write_weak_masks,
)
from measuring import print_table
from scipy.special import softmax
from scipy.stats import mannwhitneyu, spearmanr

import monai_uq
from monai_uq.base.findings import has_fault
from monai_uq.cases.patients import patient_of

# The finder of a set's cases, and its weak tool's number of training scans, dimensions and steps.
SETS = {"hearts": (hearts, 8, 2, 1200), "hippocampi": (hippocampi, 2, 3, 250)}
SHARE_SPOILED, NUM_LABELLED, NUM_EVALUATED, MANY_PIXELS = 0.1, 20, 100, 20
# Two structures that are exchanged, one that is missing, and one that lacks its upper half.
PLANTED = (("ct0", 12), ("ct0", 13), ("ct1", 30), ("ct2", 50))


def audited(options, data, folder, **keywords):
    return monai_uq.audit(data, folder / "audit", training_minutes=options.training_minutes, **keywords)


def auroc(scores, is_wrong):
    scores, is_wrong = np.asarray(scores, dtype=float), np.asarray(is_wrong)
    return mannwhitneyu(scores[is_wrong], scores[~is_wrong]).statistic / is_wrong.sum() / (~is_wrong).sum()


def cleanlab_score(run, case):
    """Return cleanlab's "softmin" label quality, at its temperature of 0.1, with the second opinion's probabilities."""
    quality = 1 - read(run.path_of(case, "disagreement.nii.gz")).astype(float).ravel()
    return quality @ softmax((1 - quality) / 0.1)


def size_outlyingness(structures):
    """Return how far each structure's size lies from its median, as a factor's logarithm."""
    sizes = np.log(structures["volume_ml"] + 1e-3)
    return (sizes - sizes.groupby(structures["label"]).transform("median")).abs()


def weak_cohort(name, options):
    """Return the folder of a weak tool's masks, and the cases that it was not trained on."""
    find, num_seen, dims, steps = SETS[name]
    found, folder = list(find(options.data).items()), options.output / f"weak_{name}"
    cases = dict(found[num_seen:][: options.max_cases])
    if not (folder / "cases.csv").exists():
        write_weak_masks([files for _, files in found[:num_seen]], cases, dims, folder / "masks", "instance", steps)
        write_list(cases, folder / "cases.csv")
    return folder, cases


def true_dice(mask, label, value):
    return 2 * np.sum((mask == value) & (label == value)) / (np.sum(mask == value) + np.sum(label == value))


def rank_masks(options):
    rows = []
    for name in options.sets:
        folder, cases = weak_cohort(name, options)
        start = time.process_time()
        run = audited(options, folder / "cases.csv", folder, masks=folder / "masks")
        minutes, table = (time.process_time() - start) / 60, run.table("structures")
        labels = {case: (read(folder / "masks" / f"{case}.nii.gz"), read(label)) for case, (_, label) in cases.items()}
        table["dice"] = [true_dice(*labels[row.case], int(row.label)) for row in table.itertuples()]
        table["usual_size"] = -size_outlyingness(table)
        ours, rival = (
            [spearmanr(own[score], own["dice"]).statistic for _, own in table.groupby("label")]
            for score in ("agreement", "usual_size")
        )
        of_cases = table.groupby("case").agg({"dice": "mean", "agreement": "mean", "suspicion": "max"})
        rows.append(
            [
                f"{len(cases)} {name}",
                f"{table['dice'].mean():.2f} ± {table['dice'].std():.2f}",
                f"{np.mean(ours):.2f} ({', '.join(f'{one:.2f}' for one in ours)})",
                f"{np.mean(rival):.2f}",
                f"{spearmanr(of_cases['agreement'], of_cases['dice']).statistic:.2f}",
                f"{spearmanr(-of_cases['suspicion'], of_cases['dice']).statistic:.2f}",
                f"{minutes:.1f}",
            ]
        )
    head = ["Masks", "True Dice", "Spearman of agreement", "Of a usual size", "Cases: mean agreement", "Suspicion"]
    print_table([*head, "Processor minutes"], rows)


def judge_with_few_labels(options):
    rows = []
    for name in options.sets:
        folder, cases = weak_cohort(name, options)
        audited(options, folder / "cases.csv", folder, masks=folder / "masks")
        patients = {case: patient_of(monai_uq.Case(case, (image,))) for case, (image, _) in cases.items()}
        drawn = np.random.default_rng(0).permutation(sorted(set(patients.values())))[:NUM_LABELLED]
        labelled = {case: files for case, files in cases.items() if patients[case] in drawn}
        others = dict([(case, files) for case, files in cases.items() if case not in labelled][:NUM_EVALUATED])
        lists = write_list(labelled, folder / "labelled.csv"), write_list(others, folder / "others.csv")
        model = monai_uq.open_model(folder / "masks", second_opinion=folder / "audit")
        fit = monai_uq.calibrate(model, lists[0], folder / "fit")
        run = monai_uq.evaluate(model, lists[1], folder / "scored", fit.calibration)
        constant = monai_uq.Calibration.read(fit.calibration).verdicts.rivals.constant
        table = run.table("scores").set_index("case")["mean_dice"]
        errors = (run.table("cases").set_index("case")["expected_dice"] - table).abs().dropna()
        of_constant = (constant - table[errors.index]).abs().mean()
        coverage = np.mean([share for key, share in run.summary.items() if key.endswith("_interval_coverage")])
        figures = [f"{errors.mean():.3f}", f"{of_constant:.3f}", f"{errors.mean() / of_constant:.2f}"]
        rows.append([f"{len(errors)} of {len(others)} {name}", *figures, f"{coverage:.0%}"])
    print_table(["Scans", "Error of the expected Dice", "Of a constant", "Ratio", "Held by the 90% intervals"], rows)


def spoiled_cohort(name, options):
    """Return the folder of a set whose labels are partly spoiled, and how each of those was spoiled."""
    cases = dict(list(SETS[name][0](options.data).items())[: options.max_cases])
    names, rng, folder = list(cases), np.random.default_rng(options.seed), options.output / f"spoiled_{name}"
    drawn = rng.permutation(len(names))[: round(SHARE_SPOILED * len(names))]
    ways = {names[index]: SPOILS[turn % len(SPOILS)] for turn, index in enumerate(drawn)}
    listed = dict(cases)
    for index, (case, how) in zip(drawn, ways.items(), strict=True):
        (image, label), path = cases[case], folder / "labels" / f"{case}.nii.gz"
        wrong = spoiled(read(label), how, read(cases[names[index ^ 1]][1]), rng)
        if not path.exists():
            save_like(wrong, label, path)
        listed[case] = image, path
    write_list(listed, folder / "cases.csv")
    return folder, ways


def rank_spoiled_labels(options):
    for name in options.sets:
        folder, ways = spoiled_cohort(name, options)
        run = audited(options, folder / "cases.csv", folder)
        cases, structures = run.table("cases").set_index("case"), run.table("structures")
        by_case = structures["case"]
        scores = {
            "suspicion": cases["suspicion"],
            "lowest agreement": -structures["agreement"].groupby(by_case).min(),
            "cleanlab's score": pd.Series({case: -cleanlab_score(run, case) for case in cases.index}),
            "any finding": cases.apply(has_fault, axis=1),
            "outlying size": size_outlyingness(structures).groupby(by_case).max(),
        }
        rows, how = [], cases.index.map(ways)
        for kind in ["all", *dict.fromkeys(ways.values())]:
            counted = cases.index[how.isna() | (how == kind) | (kind == "all")]
            is_wrong = counted.isin(ways)
            rows.append([kind, is_wrong.sum(), *(f"{auroc(own[counted], is_wrong):.3f}" for own in scores.values())])
        print_table([f"AUROC among {len(cases)} {name}", "Spoiled", *scores], rows)


def rank_sunnybrook(options):
    labels = sorted(options.data.glob("sunnybrook/*_gt.nii.gz"))
    cases = {path.name[:10]: (path.with_name(path.name.replace("_gt", "")), path) for path in labels}
    folder, acdc = options.output / "sunnybrook", spoiled_cohort("hearts", options)[0]
    listed, rows = write_list(cases, folder / "cases.csv"), []
    opinions = {"findings alone": None, "ACDC's networks": audited(options, acdc / "cases.csv", acdc).output_dir}
    for number, (name, opinion) in enumerate(opinions.items()):
        run = monai_uq.audit(listed, folder / str(number), labels=["2=myocardium", "3=cavity"], second_opinion=opinion)
        ranked = run.table("cases").sort_values("suspicion", ascending=False)
        rows.append([name, ", ".join(f"{row.case} {row.suspicion:.1f}" for row in ranked.itertuples())])
    print_table(["Sunnybrook, where SCD0000501 is wrong", "By suspicion"], rows)


def rank_nuclei(options):
    images, folder = sorted(options.data.glob("nuclei/images/*.png")), options.output / "nuclei"
    cases = {path.stem: (path, path.parents[1] / "masks" / path.name) for path in images}
    run = audited(options, write_list(cases, folder / "cases.csv"), folder)
    changed = pd.read_csv(options.data / "nuclei_mended" / "changes.csv", dtype={"case": str}, index_col="case")
    pixels, rows = changed["pixels_changed"].sort_values(ascending=False), []
    scores = {
        "suspicion": {case: float(row["suspicion"]) for case, row in run.case_rows.items()},
        "agreement": {case: -float(own[0]["agreement"]) for case, own in run.structure_rows.items()},
        "cleanlab's score": {case: -cleanlab_score(run, case) for case in cases},
    }
    for name, by_case in scores.items():
        score = pd.Series(by_case)[pixels.index]
        ranks = ", ".join(f"{rank:.0f}" for rank in score.rank(ascending=False)[pixels >= MANY_PIXELS])
        rows.append([name, ranks, f"{auroc(score, pixels >= MANY_PIXELS):.2f}", f"{auroc(score, pixels > 0):.2f}"])
    print_table([f"{len(cases)} pictures of nuclei", "Ranks of the large corrections", "AUROC", "Of all"], rows)


def write_cts(patients, shape, folder):
    """Return a list of drawn CTs. The first three patients' labels are spoiled, as in PLANTED."""
    cases = {}
    for patient in patients:
        files = cases[f"ct{patient}"] = tuple(folder / f"ct{patient}_{kind}.nii" for kind in ("image", "label"))
        if not files[1].exists():
            image, label, affine = synthetic_ct(patient, shape)
            if patient == 0:
                label = np.where(np.isin(label, (12, 13)), 25 - label, label)
            elif patient == 1:
                label[label == 30] = 0
            elif patient == 2:
                label[(label == 50) & (np.arange(label.shape[2]) > np.nonzero(label == 50)[2].mean())] = 0
            folder.mkdir(parents=True, exist_ok=True)
            for values, path in zip((image, label), files, strict=True):
                nib.save(nib.Nifti1Image(values, affine), path)
    return write_list(cases, folder / "cases.csv")


def audit_cts(options):
    """Audit ten CTs with 100 structures, and then a large one with their networks. Each has a process of its own."""
    bound = ["--training_minutes", str(options.training_minutes)] if options.training_minutes else []
    runs = {
        "ten": (range(10), options.ct_shape, bound),
        "large": ([10], options.large_ct_shape, ["--second_opinion", options.output / "ct_ten" / "audit"]),
    }
    for name, (patients, shape, arguments) in runs.items():
        folder = options.output / f"ct_{name}"
        command = ["audit", write_cts(patients, shape, folder), "--output_dir", folder / "audit", *arguments]
        used = os.wait4(subprocess.Popen([sys.executable, "-m", "monai_uq", *command]).pid, 0)[2]
        table = monai_uq.Run(folder / "audit").table("structures").astype({"label": int})
        ranks = table.set_index(["case", "label"])["suspicion"].rank(ascending=False)
        row = {
            "CTs": f"{len(patients)} of {' x '.join(map(str, shape))}",
            "GiB": f"{used.ru_maxrss / 2**20:.1f}",
            "Processor minutes": f"{(used.ru_utime + used.ru_stime) / 60:.1f}",
            "Median agreement": f"{table['agreement'].median():.2f}",
            "Structures above 0.5": (table.groupby("label")["agreement"].median() > 0.5).sum(),
            "Ranks of the faults": ", ".join(f"{ranks[own]:.0f}" for own in PLANTED if own in ranks),
        }
        print_table(list(row), [row.values()])


PARTS = {
    "masks": rank_masks,
    "verdicts": judge_with_few_labels,
    "labels": rank_spoiled_labels,
    "sunnybrook": rank_sunnybrook,
    "nuclei": rank_nuclei,
    "ct": audit_cts,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--max_cases", type=int, default=200)
    parser.add_argument("--training_minutes", type=float)
    parser.add_argument("--ct_shape", nargs=3, type=int, default=[192, 192, 150])
    parser.add_argument("--large_ct_shape", nargs=3, type=int, default=[512, 512, 300])
    parser.add_argument("--seed", type=int, default=0, help="of the spoiling")
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.WARNING)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
