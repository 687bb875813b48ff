"""The verdicts on single lesions beside their simplest rivals, and the time that many pieces take.

python benchmarks/lesions.py DATA OUT [--parts stroke nuclei sclerosis speed]

Each part keeps its runs in OUT, and a repeated call resumes them.

Stroke is the shipped weights on SOOP's 300 test patients, without the unfamiliar ones. For their hard masks, each half
of those patients calibrates the other. The nuclei are found by a small U-Net, with 54 pictures to calibrate and 84 to
test. For multiple sclerosis, one patient is cut into 39 blocks, and each half of them calibrates the other.
"""

import argparse
import itertools
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from measuring import measure, print_table
from monai.bundle import run as run_bundle
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import monai_uq

MS_WEIGHTS = Path(__file__).parent / "weights" / "ms_lesions.pt"
MS_BLOCK = 30


def stroke(data, out):
    """The shipped weights with their own calibration, and then their hard masks alone."""
    run = monai_uq.evaluate("stroke_lesion_uq", data / "SOOP", out / "test", lesions=True)
    report("SOOP", [run])
    aurocs = monai_uq.open_model("stroke_lesion_uq").calibration.lesions.rules["1"].aurocs
    print("On the calibration's own patients, each left out: AUROC {p_true:.3f}, size {size:.3f}\n".format(**aurocs))
    print(pd.read_csv(run.output_dir / "lesion_scores.csv").round(2).to_string(index=False), end="\n\n")
    report("SOOP, hard masks", by_halves(run.output_dir, run.cases, out / "masks"))


def nuclei(data, out):
    """A small U-Net, with 35% of the pictures for the test."""
    weights = out / "training" / "model.pt"
    if not weights.exists():
        config = monai_uq.bundle_path("lung_nodule_uq") / "configs" / "train.json"
        options = {"features": [8, 16, 32], "max_epochs": 1, "calibration_fraction": 0.35, "test_fraction": 0.35}
        folders = {"dataset_dir": str(data / "nuclei"), "output_dir": str(weights.parent)}
        run_bundle("training", config_file=str(config), structure="nucleus", **folders, **options)
    model = monai_uq.open_model("lung_nodule_uq", checkpoint=weights, num_samples=4, lesions=True)
    fit = monai_uq.calibrate(model, data / "nuclei", out / "fit", num_copies=0)
    report("Nuclei", [monai_uq.evaluate(model, data / "nuclei", out / "test", fit.calibration)])


def sclerosis(data, out):
    """The one test patient as a whole, and then cut into blocks that stand in for patients."""
    folder = data / "ms_lesions" / "patient26"
    run = monai_uq.evaluate("stroke_lesion_uq", folder.parent, out / "test", checkpoint=MS_WEIGHTS, num_samples=4)
    print(pd.read_csv(run.output_dir / "lesion_scores.csv").round(2).to_string(index=False), end="\n\n")
    files = {"images": folder / "FLAIR.nii.gz", "labels": folder / "lesions.nii.gz"}
    files["probabilities"] = run.output_dir / "patient26" / "patient26_prob.nii.gz"
    volumes, cases = {name: nib.load(path).get_fdata(dtype=np.float32).squeeze() for name, path in files.items()}, []
    for corner in itertools.product(*(range(0, size - MS_BLOCK + 1, MS_BLOCK) for size in volumes["images"].shape)):
        box, case = tuple(slice(start, start + MS_BLOCK) for start in corner), "block" + "x".join(map(str, corner))
        if np.mean(volumes["images"][box] != 0) > 0.5:
            image, label, _ = (save(own[box], out / name / f"{case}.nii.gz") for name, own in volumes.items())
            cases.append(monai_uq.Case(case, image, label))
    report("Multiple sclerosis", by_halves(out / "probabilities", cases, out / "blocks"))


def speed(_, out):
    """Four samples of 256 x 256 x 128 voxels with balls of 33 voxels, judged by a calibration of smaller scans."""

    class Balls(monai_uq.Model):
        identity = "balls"

        def predict(self, scan):
            samples = [(scan.image * factor).clip(0, 1) for factor in (0.85, 0.95, 1.05, 1.15)]
            return monai_uq.Prediction.from_probabilities(scan.image, samples, "sigmoid")

    def case_of(name, shape, count):
        rng, image = np.random.default_rng([count, *name.encode()]), np.zeros(shape, dtype=np.float32)
        centres = np.argwhere(np.ones(np.array(shape) // 8))
        image[tuple((8 * rng.permutation(centres)[:count] + 4).T)] = rng.uniform(0.52, 1, count)
        image = ndimage.grey_dilation(image, footprint=np.square(np.indices((5, 5, 5)) - 2).sum(axis=0) <= 4)
        label = (image > 0.7).astype(np.uint8)
        return monai_uq.Case(name, save(image, out / f"{name}.nii.gz"), save(label, out / f"{name}_label.nii.gz"))

    cases = [case_of(f"small{number}", (32, 32, 32), 20) for number in range(20)]
    fitted = monai_uq.Calibration.read(monai_uq.calibrate(Balls(), cases, out / "fit", num_copies=0).calibration)
    # The whole calibration would call the large scans unfamiliar, and give no p_true.
    calibration, rows = monai_uq.Calibration(lesions=fitted.lesions), []
    monai_uq.predict(Balls(), cases[0].images[0], out / "warm_up", calibration, lesions=True, resume=False)
    for count in (50, 5000):
        image, row = case_of(f"large{count}", (256, 256, 128), count).images[0], [count]
        for lesions in (False, True):
            start, folder = time.process_time(), out / f"{count}_{lesions}"
            _, megabytes = measure(
                lambda _: monai_uq.predict(Balls(), image, folder, calibration, lesions=lesions, resume=False),  # noqa: B023
                torch.zeros(1),
            )
            row += [f"{time.process_time() - start:.1f} s, {megabytes:.0f} MB"]
        assert monai_uq.Run(folder).table("lesions")["p_true"].count() == count
        rows.append(row)
    print_table(["Pieces", "Processor time and memory of predict", "With --lesions"], rows)


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.eye(4)), path)
    return path


def by_halves(predictions, cases, out):
    """Calibrate saved predictions on every second case and evaluate them on the others, and the other way round."""
    runs = []
    for half in (0, 1):
        fit = monai_uq.calibrate(predictions, cases[half::2], out / f"fit{half}", identity="saved")
        test = cases[1 - half :: 2], out / f"test{half}", fit.calibration
        runs.append(monai_uq.evaluate(predictions, *test, identity="saved", lesions=True))
    return runs


def auroc(truth, scores):
    return roc_auc_score(truth.astype(bool), scores) if truth.nunique() == 2 and scores.notna().all() else np.nan


def gain_over_size(pieces):
    """The AUROC of p_true less that of size, with its 95% interval when patients are drawn again."""
    rows_of, rng = list(pieces.groupby("case").indices.values()), np.random.default_rng(0)
    draws = (np.concatenate([rows_of[case] for case in rng.choice(len(rows_of), len(rows_of))]) for _ in range(300))
    gain, *drawn = (
        auroc(own["is_true"], own["p_true"]) - auroc(own["is_true"], own["voxels"])
        for own in (pieces, *map(pieces.take, draws))
    )
    return "{:.3f} ({:.3f} to {:.3f})".format(gain, *np.nanpercentile(drawn, [2.5, 97.5]))


def report(name, runs):
    pieces, scans = (pd.concat([run.table(table) for run in runs]) for table in ("lesions", "structures"))
    print(f"## {name}: {len(scans)} scans, of which {scans['void'].sum()} are void\n")
    rows = []
    judged, columns = pieces.dropna(subset="p_true"), ("p_true", "voxels", "mean_probability", "confidence")
    kinds = {"found": judged[judged["found"]]}
    if not judged["found"].all():
        kinds |= {"candidates": judged[~judged["found"]], "both": judged}
    for kind, own in kinds.items():
        scores = (f"{auroc(own['is_true'], own[column]):.3f}" for column in columns)
        sums = len(own), own["is_true"].sum(), f"{own['p_true'].sum():.1f}"
        rows.append([kind, *sums, *scores, gain_over_size(own)])
    rivals = ["Size", "Mean probability", "Confidence"]
    print_table(["", "Pieces", "True", "Sum of p_true", "AUROC", *rivals, "Gain over size"], rows)

    scans = scans.dropna(subset="p_missed")
    has_missed, true = scans["missed_lesions"] > 0, scans["true_lesion_count"]
    row = [has_missed.sum(), f"{scans['p_missed'].sum():.1f}", f"{auroc(has_missed, scans['p_missed']):.2f}"]
    row.append(f"{auroc(has_missed, scans['lesion_count']):.2f}")
    print_table(["Scans with a missed lesion", "Sum of p_missed", "Its AUROC", "That of the count"], [row])

    low, high = scans["lesion_count_low"], scans["lesion_count_high"]
    errors, held = true - scans["lesion_count"], true.between(low, high)[low.notna()].mean()
    # The narrowest fixed range around the count that holds as many of these very scans.
    ordered, needed = np.sort(errors), max(round(np.nan_to_num(held) * len(errors)), 1)
    ranges = zip(ordered, ordered[needed - 1 :], strict=False)
    hindsight = min((scans["lesion_count"] + up - (scans["lesion_count"] + down).clip(0)).mean() for down, up in ranges)
    row = [f"{true.mean():.1f}", f"{held:.1%}", f"{(high - low).mean():.1f}", f"{hindsight:.1f}"]
    print_table(["Lesions a scan", "Interval holds", "Its width", "A fixed range, in hindsight"], [row])
    for run in runs:
        print(pd.read_csv(run.output_dir / "lesion_decisions.csv").round(3).to_string(index=False), end="\n\n")


def main():
    parts = {part.__name__: part for part in (stroke, nuclei, sclerosis, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.data, options.out / name)


if __name__ == "__main__":
    main()
