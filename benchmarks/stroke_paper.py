"""The experiment of Kwon et al. (2018) on SOOP, and a test of its claim about more data.

python benchmarks/stroke_paper.py DATA/SOOP OUT --parts folds --epochs 8
python benchmarks/stroke_paper.py DATA/SOOP OUT --parts sizes

"folds" cross-validates their method and Kendall and Gal's, and writes their figures and tables to OUT/folds/analysis.
"sizes" trains on more and more patients, and writes OUT/sizes/variances.csv and .png. Trainings are resumed.

In "folds", each method is trained in five folds, for 800 steps of 8 slices with the plain likelihood, flips and dropout
0.1. Each of the 1,005 patients who are not for testing is predicted with 5 samples by the fold that never saw them.

In "sizes", each of three seeds trains for 1,200 steps, so a larger set is passed through fewer times, and a further 100
patients choose the epoch. The figures are means over the 300 test patients at the network's resolution. Dropout draws
10 samples from each network, and the ensemble is the three seeds. The intervals resample the test patients and, for
dropout, the seeds, but not the choice of training patients.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
from measuring import print_table
from monai.data import MetaTensor
from stroke_sizes import compare_sizes
from stroke_training import Trainings, interval, resampled

import monai_uq
from monai_uq.io.labels import read_label
from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.report.variance_statistics import compute_mean_uncertainty, compute_uncertainty_by_band

# The overlays and overrides of each.
METHODS = {
    "Kwon": ((), {}),
    "Kendall-Gal": (("baseline",), {"estimator": "log_mean_exp"}),
    "Kendall-Gal, one draw": (("baseline",), {"estimator": "one_draw"}),
}
PAPER_SAMPLES = 5


def held_out_maps(trainings, folder, method, num_folds):
    """Return the maps of every patient but the test patients, each from the fold that never saw them, and scores."""
    (overlays, overrides), maps, scores = METHODS[method], [], []
    for fold in range(num_folds):
        split, run = monai_uq.split_lesion_cases(trainings.source.cases, fold, num_folds, 0.05), folder / f"fold_{fold}"
        trainings.train(run, split, *overlays, seed=fold, **overrides)
        model = monai_uq.open_model("stroke_lesion_uq", checkpoint=run / "model.pt", num_samples=PAPER_SAMPLES)
        for case in split["calibration"]:
            result = monai_uq.assess(model, monai_uq.Case(case.name, case.images), lesions=False)
            truth = read_label(case.labels[0], model.labels).clamp(max=1)
            # The analyses take a picture as a volume of one slice.
            label, aleatoric, epistemic, probability = (
                MetaTensor(result.map(name).as_tensor()[..., None], truth.affine)
                for name in ("seg", "aleatoric", "epistemic", "prob")
            )
            unit = "logit" if overlays else "probability"
            maps.append(monai_uq.CaseMaps(case.name, label, aleatoric, epistemic, case.images[0], truth, unit))
            scores.append(
                score(*(part.numpy().squeeze() for part in (label, truth, aleatoric + epistemic, probability)))
            )
    return maps, np.array(scores)


def score(label, truth, variance, probability):
    """Return twice the overlap, the two areas' sum, and the error AUROC of the variance and of the probability."""
    aurocs = [compute_error_auroc(doubt, label, truth) for doubt in (variance, probability * (1 - probability))]
    return 2 * np.sum(label * truth), label.sum() + truth.sum(), *aurocs


def compare_methods(trainings, folder, num_folds):
    """Print the paper's tables 2 and 3, and write its figures. The intervals resample patients."""
    runs, rows = {}, []
    for method in METHODS:
        runs[method], scores = held_out_maps(trainings, folder / method.replace(", ", "_"), method, num_folds)
        overlap, area, *aurocs = scores.T
        draws, means = resampled(len(scores)), compute_mean_uncertainty(runs[method])
        dice = interval(overlap.sum() / area.sum(), overlap[draws].sum(axis=1) / area[draws].sum(axis=1))
        of_errors = [interval(np.nanmean(auroc), np.nanmean(auroc[draws], axis=1)) for auroc in aurocs]
        rows.append([method, dice, f"{means.aleatoric:.2g}", f"{means.epistemic:.2g}", *of_errors])
    print_table(["Method", "Pooled Dice", "Aleatoric", "Epistemic", "Error AUROC: variance", "probability"], rows)
    bands = compute_uncertainty_by_band(runs["Kwon"])
    print_table([f"{low} to {high}" for low, high in bands], [[f"{own.epistemic:.2g}" for own in bands.values()]])
    # The figure shows a lesion that is chosen by its size alone.
    areas = {maps.name: float(maps.truth.sum()) for maps in runs["Kwon"]}
    by_size = sorted(filter(areas.get, areas), key=areas.get)
    monai_uq.write_analysis(runs, folder / "analysis", cases=[by_size[3 * len(by_size) // 4]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of images/ and masks/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["folds", "sizes"], default=["folds", "sizes"])
    parser.add_argument("--epochs", type=int, default=12, help="the validations of each training")
    parser.add_argument("--steps", type=int, default=100, help="the batches between two validations")
    parser.add_argument("--num_folds", type=int, default=5)
    parser.add_argument("--sizes", nargs="+", type=int, default=[30, 100, 300], help="numbers of patients, beside all")
    parser.add_argument("--num_seeds", type=int, default=3)
    parser.add_argument("--cpu_bfloat16", action="store_true", help="for a processor with bfloat16 instructions")
    options = parser.parse_args()
    logging.getLogger("monai_uq").setLevel(logging.WARNING)
    trainings = Trainings(options.data, options.epochs, options.steps, options.cpu_bfloat16)
    if "folds" in options.parts:
        compare_methods(trainings, options.output / "folds", options.num_folds)
    if "sizes" in options.parts:
        compare_sizes(trainings, options.output / "sizes", options.sizes, options.num_seeds)


if __name__ == "__main__":
    main()
