"""Dropout, augmentation and an ensemble on the hippocampus test cases: Dice, calibration, error detection and cost.

bundles/hippocampus_uq/docs/README.md has the commands that train the three networks and run this.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from ignite.engine import Events
from monai.bundle import ConfigWorkflow
from monai.metrics import CalibrationErrorMetric
from monai.networks import one_hot

import monai_uq
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.metrics.error_detection import near_foreground
from monai_uq.training.ensembles import find_checkpoints

CONFIGS = monai_uq.bundle_path("hippocampus_uq") / "configs"
# The overlays of each row.
SOURCES = {"One pass": [], "Dropout": [], "Augmentation": ["augmentation"], "Ensemble": ["ensemble"]}


class OnePass(SamplingInferer):
    """The reference: the plain softmax, whose variance is all aleatoric."""

    def __init__(self, inferer):
        super().__init__(1, inferer, "softmax", None, False, None, None)

    def _refuse_identical_samples(self, members):
        """A single pass has no other to differ from."""


def measure(name, options, output_dir):
    files = [str(CONFIGS / f"{config}.json") for config in ("inference", "evaluate", *SOURCES[name])]
    task = "$monai_uq.EvaluateTask(@model, @output_dir)"
    if name != "Ensemble":
        options = options | {"network": "$monai_uq.load_weights(@network_def, @checkpoint)"}
    workflow = ConfigWorkflow(files, logging_file=False, output_dir=output_dir, task=task, **options)
    workflow.initialize()
    evaluator, figures = workflow.parser.get_parsed_content("evaluator"), defaultdict(list)
    model = evaluator.task.model
    evaluator.task.assessor = replace(evaluator.task.assessor, calibration=None)
    inferer = OnePass(model.inferer.inferer) if name == "One pass" else model.inferer
    # Dropout is compared as Kwon et al. sample it.
    inferer.stratified = False

    def timed(image, network):
        start = time.perf_counter()
        prediction = inferer(image, network)
        figures["seconds"].append(time.perf_counter() - start)
        return prediction

    @evaluator.on(Events.ITERATION_COMPLETED)
    def score_probabilities():
        item = evaluator.state.batch[0] | evaluator.state.output[0]
        near = torch.from_numpy(near_foreground(np.asarray((item["seg"][0] != 0) | (item["label"][0] != 0)), 2))
        p, y = (item[key].as_tensor()[None, :, near] for key in ("prob", "label"))
        figures["ece"].append(CalibrationErrorMetric(include_background=False)(p, one_hot(y, p.shape[1])).mean().item())
        figures["nll"].append(-p.gather(1, y.long()).clamp(min=1e-6).log().mean().item())
        epistemic = np.asarray(item["epistemic"][0])
        figures["auroc"].append(
            monai_uq.compute_error_auroc(epistemic, *(np.asarray(item[k][0]) for k in ("seg", "label")))
        )
        figures["share"].append(epistemic.sum() / (epistemic.sum() + item["aleatoric"].sum().item()))

    model.inferer, timed.sampling = timed, inferer.sampling
    evaluator.run()
    mean, metrics = {key: np.mean(values) for key, values in figures.items()}, evaluator.state.metrics
    cells = [metrics["mean_dice"], mean["ece"], mean["nll"], metrics["error_auroc"], mean["auroc"]]
    return [name, *(f"{cell:.3f}" for cell in cells), f"{mean['share']:.1%}", f"{mean['seconds']:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset_dir")
    parser.add_argument("checkpoints", nargs="?", help="a folder of runs; by default the shipped network alone")
    parser.add_argument("--num_samples", type=int, default=8)
    options = vars(parser.parse_args())
    options |= {"device": "cpu"}
    if options["checkpoints"]:
        options["checkpoint"] = str(find_checkpoints(options["checkpoints"])[0])
    with tempfile.TemporaryDirectory() as output_dir, contextlib.redirect_stdout(sys.stderr):
        rows = [measure(name, options, output_dir) for name in SOURCES if options["checkpoints"] or name != "Ensemble"]
    head = ["Source", "Dice", "ECE", "NLL", "AUROC, total", "AUROC, epistemic", "Epistemic share", "Seconds a case"]
    print("\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]))


if __name__ == "__main__":
    main()
