"""How much labels that began as the model's outline flatter it, on the hippocampus's test patients.

python benchmarks/reviewed_labels.py DATA OUT

A simulated reader corrects each structure towards the data set's label, with clicks in the middle of the largest error.
The model is then scored against those corrected outlines, and against the data set's own labels.
"""

import argparse
from pathlib import Path

import numpy as np
from clicks import NUM_CLICKS, Outline, middle_of_largest_error

import monai_uq
from monai_uq.runs.corrections import save_correction
from monai_uq.runs.masks import as_label, masks_of
from monai_uq.runs.volumes import read_volume


def corrected(label, probabilities, truth):
    """Return the label (X, Y, Z) after NUM_CLICKS clicks on each structure. Its voxels are cubes."""
    label, spacing = label.copy(), np.ones(3)
    for value in range(1, probabilities.shape[3]):
        mask, clicks = label == value, []
        outline = Outline(probabilities[..., value], truth == value, (label > 0) & ~mask, spacing)
        while len(clicks) < NUM_CLICKS and (click := middle_of_largest_error(mask, outline)):
            clicks.append(click)
            mask = monai_uq.correct_outline(outline.probability, clicks, spacing, blocked=outline.neighbours)
        label[label == value] = 0
        label[mask] = value
    return label


def scores(label, truth):
    """Return each structure's Dice, and its volume's absolute error in percent."""
    pairs = [(label == value, truth == value) for value in np.unique(truth[truth > 0])]
    return [(2 * (a & b).sum() / (a.sum() + b.sum()), 100 * abs(a.sum() / b.sum() - 1)) for a, b in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("out", type=Path, help="the folder of the run, which is left corrected")
    options = parser.parse_args()
    model = monai_uq.open_model("hippocampus_uq")
    cases = model.cases_to_score(options.data / "Task04_Hippocampus", "test").cases
    monai_uq.predict(model, [case.images[0] for case in cases], options.out)
    run, against = monai_uq.Run(options.out), {"The corrected outlines": [], "The data set's labels": []}
    for case in cases:
        outline, truth = run.model_outline_of(case.name), read_volume(case.labels[0]).values[..., 0]
        label = as_label(outline.read(), outline.grid.shape)
        reviewed = corrected(label, read_volume(run.path_of(case.name, "prob.nii.gz")).values, truth)
        save_correction(run, case.name, masks_of(reviewed[..., None]), run.outline_of(case.name).checksum)
        for rows, reference in zip(against.values(), (reviewed, truth), strict=True):
            rows += scores(label, reference)
    print(f"| {len(cases)} scans against | Mean Dice | Volume's error, mean | 90th percentile |")
    for name, rows in against.items():
        dices, errors = np.transpose(rows)
        print(f"| {name} | {dices.mean():.3f} | {errors.mean():.1f}% | {np.percentile(errors, 90):.1f}% |")


if __name__ == "__main__":
    main()
