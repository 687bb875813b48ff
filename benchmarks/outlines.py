"""Whether outlines and margins hold the truth, how tight the margins are, and what sixteen outlines cost.

python benchmarks/outlines.py hippocampus_uq DATA/Task04_Hippocampus MODEL.pt
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import print_table

import monai_uq
from monai_uq.base.regions import Mask
from monai_uq.calibration.fit import MARGIN_SHARE
from monai_uq.cases.patients import patient_of
from monai_uq.io.map_files import write_map
from monai_uq.prediction.margins import Depths, needed_depth
from monai_uq.uncertainty.conformal import Guarantee

NUM_OUTLINES, NUM_SPLITS = 16, 200


def structures_of(result, patient):
    """For each structure and each kind of margin, the depth that it needs and the depths of all its voxels."""
    prediction, shape = result.uncalibrated, result.prediction.shape
    whole, probabilities = tuple(slice(0, size) for size in shape), prediction.map("prob").numpy()
    for region, probability in zip(prediction.regions, probabilities[1:], strict=True):
        mask, truth = (
            Mask.of_voxels(region.value, voxels, shape, whole)
            for voxels in (region.voxels, *result.comparison.true_voxels(region))
        )
        for kind, given in {"Ours": probability, "Uniform": None}.items():
            depths = Depths.of(mask, shape, prediction.grid.spacing, given)
            needed = needed_depth(mask.inside, truth.inside, shape, prediction.grid.spacing, given, MARGIN_SHARE)
            yield region.value, kind, patient, needed, np.sort(depths.depths, axis=None), len(region.voxels)


def margin_rows(structures, num_calibration):
    rng, patients = np.random.default_rng(0), sorted({row[2] for row in structures})
    splits = [rng.permutation(patients)[:num_calibration] for _ in range(NUM_SPLITS)]
    for name in dict.fromkeys(row[:2] for row in structures):
        owners, needed, depths, sizes = zip(*(row[2:] for row in structures if row[:2] == name), strict=True)
        owners, needed, shares = np.array(owners), np.array(needed), []
        for confidence in (0.8, 0.5):
            guarantee, masks = Guarantee(confidence=confidence), [np.isin(owners, split) for split in splits]
            held = [np.mean(needed[~fit] <= guarantee.bound(needed[fit], owners[fit].tolist())) for fit in masks]
            shares.append(f"{np.mean(held):.1%}")
        depth = np.quantile(needed, Guarantee().level, method="inverted_cdf")
        band = np.mean([np.searchsorted(own, depth, "right") / size for own, size in zip(depths, sizes, strict=True)])
        yield [*name, *shares, f"{band:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a calibrated bundle of ours that labels voxels")
    parser.add_argument("data")
    parser.add_argument("checkpoint", help="one calibrated network, since folds have no patients left to hold out")
    options = parser.parse_args()
    model = monai_uq.open_model(options.model, checkpoint=options.checkpoint, num_outlines=NUM_OUTLINES)
    structures, in_range, seconds = [], [], [0, 0]
    for section in ("calibration", "test"):
        for case in model.cases_to_score(options.data, section).cases:
            start = time.process_time()
            result = monai_uq.assess(model, case)
            structures += structures_of(result, patient_of(case))
            if section == "test":
                predicted = time.process_time()
                with tempfile.TemporaryDirectory() as folder:
                    drawn = list(result.outlines(NUM_OUTLINES))
                    for number, outline in enumerate(drawn):
                        write_map(outline, Path(folder), case.name, f"outline_{number}")
                seconds = np.add(seconds, [predicted - start, time.process_time() - predicted])
                outlines = np.array([outline.numpy() for outline in drawn])
                for value, voxels in result.comparison.truths[0].voxels.items():
                    sizes = (outlines == value).reshape(NUM_OUTLINES, -1).sum(axis=1)
                    in_range.append(sizes.min() <= len(voxels) <= sizes.max())
    length = model.calibration.probabilities.outline_length
    print_table(
        ["Length", "Range holds", "Time added"],
        [[length, f"{np.mean(in_range):.0%}", f"{seconds[1] / seconds[0]:.0%}"]],
    )
    head = ["Label", "Margins", "Hold, by default", "With confidence 0.5", "Band over size"]
    print_table(head, margin_rows(structures, model.calibration.verdicts.num_patients))


if __name__ == "__main__":
    main()
