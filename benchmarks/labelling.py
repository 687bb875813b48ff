"""Simulated labelling of hippocampus scans: Dice against the number of labels, for the app's order and a random one."""

import argparse
import json
import logging
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from measuring import print_table
from monai.metrics import compute_dice
from monai.networks import one_hot

import monai_uq
from monai_uq.io.images import read_image
from monai_uq.label.prediction import ServedCase
from monai_uq.label.ranking import ScoreBook
from monai_uq.label.served import ServedBundle
from monai_uq.label.training import Training
from monai_uq.label.writing import write_app

ORDERS = ("least_confident", "random")
SMALL_NETWORK = {"features": [8, 16, 32], "patch_size": [24, 32, 24], "learning_rate": 0.01, "val_interval": 1}


def mean_dice(served, cases):
    scores = []
    for case in cases:
        labels = ServedCase(served, case["image"]).label(), read_image(case["label"]).round()
        scores.append(compute_dice(*(one_hot(it[None], len(served.labels)) for it in labels), False).mean().item())
    return np.mean(scores)


def choose_cases(served, order, waiting, count):
    """``waiting`` is shuffled already."""
    if order == "random":
        return waiting[:count]
    book, unserved = ScoreBook(served), {case["case"]: case for case in waiting}
    assert not book.renew(lambda: list(unserved), lambda name: unserved[name]["image"])["failed"]
    return [unserved.pop(book.choose(dict.fromkeys(unserved, 0), order)) for _ in range(count)]


def simulate(folder, source, seed, options):
    """Yield the order, the number of labels and the Dice. Both orders go on from one first model."""
    split = monai_uq.split_cases(source.cases, max_test_cases=40)
    pool = list(np.random.default_rng(seed).permutation(split["training"])[: options.pool])
    first = write_app(folder / "first", untrained=True)
    for name, overlay in {
        "train": SMALL_NETWORK | {"seed": seed, "steps_per_epoch": options.steps},
        "inference": {"num_samples": options.num_samples},
    }.items():
        (first.folder / f"{name}.json").write_text(json.dumps(overlay), encoding="utf-8")
    # One epoch and no validation cases: every label trains, and the last weights are served.
    Training(first)(pool[: options.batch], max_epochs=1, val_split=0)
    first_dice = mean_dice(first, split["test"])
    for order in ORDERS:
        served, labelled = ServedBundle.of_app(shutil.copytree(first.folder, folder / order)), pool[: options.batch]
        yield order, len(labelled), first_dice
        for _ in range(options.rounds):
            labelled += choose_cases(served, order, [case for case in pool if case not in labelled], options.batch)
            Training(served)(labelled, max_epochs=1, val_split=0)
            yield order, len(labelled), mean_dice(served, split["test"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--pool", type=int, default=60, help="unlabelled cases, drawn from the training cases")
    parser.add_argument("--batch", type=int, default=3, help="cases labelled before each training")
    parser.add_argument("--rounds", type=int, default=3, help="after the first batch, which is random")
    parser.add_argument("--steps", type=int, default=200, help="of each training")
    parser.add_argument("--num_samples", type=int, default=4)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    source, dice = monai_uq.read_decathlon(options.dataset_dir), defaultdict(lambda: defaultdict(list))
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            for order, count, score in simulate(Path(folder), source, seed, options):
                dice[count][order].append(score)
                print(f"seed {seed}, {order}, {count}: {score:.4f}, {time.process_time():.0f} s", file=sys.stderr)
    logging.disable(logging.NOTSET)
    rows = []
    for count, scores in dice.items():
        cells = [f"{np.mean(it):.3f} ({', '.join(f'{one:.3f}' for one in it)})" for it in scores.values()]
        rows.append([str(count), *cells])
    print_table(["Cases labelled", *ORDERS], rows)


if __name__ == "__main__":
    main()
