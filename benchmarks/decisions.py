"""On test cases: whether confidence ranks clean and degraded scans, and whether volume intervals hold."""

import argparse
import contextlib
import sys
import tempfile
from collections import defaultdict

import numpy as np
import torch
from degrade import FAULTS
from measuring import print_table
from monai.data import list_data_collate
from monai.transforms import Compose
from scipy.stats import norm
from workloads import open_bundle

import monai_uq
from monai_uq.base.grid import voxel_ml
from monai_uq.calibration.ejection import ejection_fractions
from monai_uq.inferers.dropout_switch import dropout_on
from monai_uq.metrics.ranking import summarize_ranking
from monai_uq.uncertainty.conformal import conformal_factor
from monai_uq.workflow.runner import CaseRunner

SEVERITIES = {"clean": None, "moderate": (0, 1), "severe": (1, 2)}
SCORES = ("variance_per_boundary", "variance_per_foreground", "entropy_per_boundary", "entropy_per_foreground")
INTERVAL_COLUMNS = ("Size", "Interval", "Holds", "Width")
LEVEL, REPEATS = 0.9, 1000


def predict_hippocampus(part):
    """For each severity, a list of the scans made of each case. The faults come between loading and the rest."""
    load, *rest = part("preprocessing").transforms
    rng, scans = np.random.default_rng(0), defaultdict(list)
    for case in map(load, part("cases")):
        for name, severities in SEVERITIES.items():
            scans[name].append([])
            for fault in FAULTS.values() if severities else [None]:
                image = case["image"].clone()
                if fault:
                    image[0] = torch.from_numpy(fault(image[0].numpy(), rng.uniform(*severities), rng))
                scans[name][-1].append(
                    measure_scan(part, Compose(rest)(case | {"image": image}), with_samples=not fault)
                )
    return scans


@torch.no_grad()
def measure_scan(part, item, with_samples):
    network, windows = part("network").eval(), part("windows")
    image = list_data_collate([item["image"]]).to(part("device"))
    result = CaseRunner(part("model"), part("model").calibration, None).run(item)
    truths = result.comparison.true_sizes
    volumes = {value: (size, *result.intervals[value], truths[value]) for value, size in result.sizes.items()}
    scan = result.row | {"dice": result.comparison.mean_dice, "volumes": volumes, "spreads": result.spreads}
    scan["entropy"] = torch.special.entr(windows(image, network).softmax(dim=1)).sum(dim=1).mean().item()
    if with_samples:
        # Whole samples, which the inferer never holds.
        with dropout_on([network]):
            labels = [windows(image, network).max(dim=1).indices for _ in range(part("num_samples"))]
        counts = [np.bincount(it.flatten().cpu(), minlength=len(volumes) + 1) for it in labels]
        scan["sample_std"] = np.std(counts, axis=0, ddof=1) * voxel_ml(image.affine[0].numpy())
    return scan


def with_interval(statistic, groups, digits=2):
    """Of the rows of all groups, with its 95% interval when whole groups are drawn again."""
    rng = np.random.default_rng(0)
    draws = [rng.integers(len(groups), size=len(groups)) for _ in range(REPEATS)]
    values = np.array([statistic(np.concatenate([groups[i] for i in draw])) for draw in [range(len(groups)), *draws]])
    columns = zip(values[0], *np.nanpercentile(values[1:], [2.5, 97.5], axis=0), strict=True)
    return [f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})" for value, low, high in columns]


def ranking_rows(scans):
    def figures(rows):
        summary = summarize_ranking(rows[:, 0], 1 - rows[:, 1])
        return summary["spearman"], summary["aurc_gap_closed"]

    for names in (["clean"], ["clean", "moderate"], ["clean", "moderate", "severe"]):
        cases = [[scan for part in parts for scan in part] for parts in zip(*map(scans.get, names), strict=True)]
        dices = [scan["dice"] for case in cases for scan in case]
        title = f"{' + '.join(names)}: {len(dices)} scans, Dice {np.mean(dices):.2f}"
        for score in ("confidence", *SCORES, "entropy"):
            sign = 1 if score == "confidence" else -1
            groups = [np.array([[sign * scan[score], scan["dice"]] for scan in case]) for case in cases]
            yield [title * (score == "confidence"), score, *with_interval(figures, groups)]


def interval_rows(title, patients, num_calibration):
    """Each patient has rows of error, the spread that we calibrate, the raw standard deviation and our half-width."""

    def held(rows, reach):
        return np.mean(rows[:, 0] <= reach), np.mean(2 * reach)

    rng, ours, constant = np.random.default_rng(0), [], []
    for _ in range(REPEATS):
        order = np.split(rng.permutation(len(patients)), [min(num_calibration, len(patients) // 2)])
        fit, rest = (np.concatenate([patients[index] for index in part]) for part in order)
        with contextlib.suppress(monai_uq.InputError):
            ours.append(held(rest, conformal_factor(fit[:, 0] / fit[:, 1], LEVEL) * rest[:, 1]))
            constant.append(held(rest, conformal_factor(fit[:, 0], LEVEL)))
    for method, splits in (("ours, over splits", ours), ("constant width, over splits", constant)):
        columns = (
            zip(np.mean(splits, axis=0), *np.percentile(splits, [2.5, 97.5], axis=0), strict=True) if splits else ()
        )
        yield [title * (splits is ours), method, *("{:.2f} ({:.2f} to {:.2f})".format(*it) for it in columns)]
    yield ["", "ours, as shipped", *with_interval(lambda rows: held(rows, rows[:, 3]), patients)]
    yield ["", "raw spread", *with_interval(lambda rows: held(rows, norm.ppf(0.5 + LEVEL / 2) * rows[:, 2]), patients)]


def hippocampus_intervals(scans):
    def rows(case, value):
        table = []
        for scan in case:
            volume, _, high, truth = scan["volumes"][value]
            std = scan["sample_std"][value] if "sample_std" in scan else np.nan
            table.append([abs(volume - truth), scan["spreads"][value], std, high - volume])
        return np.array(table)

    for value in scans["clean"][0][0]["volumes"]:
        yield from interval_rows(f"hippocampus_uq, label {value}", [rows(it, value) for it in scans["clean"]], 19)
    for name in ("moderate", "severe"):
        cases = [np.concatenate([rows(case, value) for value in case[0]["volumes"]]) for case in scans[name]]
        figures = with_interval(lambda it: (np.mean(it[:, 0] <= it[:, 3]), np.mean(2 * it[:, 3])), cases)
        yield [f"hippocampus_uq, {name} faults", "ours, as shipped", *figures]


def surface_intervals(name, part):
    part("evaluator").run()
    notes = {case: record["scores"] for case, record in part("evaluator").batch.ledger.items()}
    calibration, sizes = part("model").calibration.fit, defaultdict(lambda: defaultdict(list))
    for case, note in notes.items():
        for size, rows in note["errors"]["sizes"].items():
            if size.startswith("volume"):
                sizes[size][note["phase"][0] or case] += rows
    for patient, row in ejection_fractions(note["phase"] for note in notes.values()).items():
        sizes["ejection_fraction"][patient] = [row]
    for size, patients in sizes.items():
        factors = [1, calibration.variance_scale**-0.5, calibration.interval_factors[size]]
        tables = [
            np.array([[abs(it - true), *np.multiply(std, factors)] for it, std, true in rows])
            for rows in patients.values()
        ]
        yield from interval_rows(f"{name}, {size}", tables, 19)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hippocampus_dir")
    parser.add_argument("heart_dir", nargs="?", help="adds the two surface bundles")
    parser.add_argument("--num_samples", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(sys.stderr):
            settings = {"dataset_dir": options.hippocampus_dir, "num_samples": options.num_samples}
            scans = predict_hippocampus(open_bundle("hippocampus_uq", "evaluate", output_dir=folder, **settings))
        print_table(["Cases", "Score", "Spearman", "AURC gap closed"], ranking_rows(scans))
        print_table(INTERVAL_COLUMNS, hippocampus_intervals(scans))
        surfaces = {"hippocampus_surface_ppca": options.hippocampus_dir, "cardiac_contour_ppca": options.heart_dir}
        for name, data in surfaces.items() if options.heart_dir else ():
            with contextlib.redirect_stdout(sys.stderr):
                part = open_bundle(name, "evaluate", output_dir=f"{folder}/{name}", dataset_dir=data, figures=False)
                rows = list(surface_intervals(name, part))
            print_table(INTERVAL_COLUMNS, rows)


if __name__ == "__main__":
    main()
