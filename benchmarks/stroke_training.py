"""Many short trainings of stroke_lesion_uq on SOOP, through its own config, for stroke_paper.py."""

from collections import UserDict

import numpy as np
from monai.bundle import ConfigParser

import monai_uq
from monai_uq.runs.record import read_record

CONFIGS = monai_uq.bundle_path("stroke_lesion_uq") / "configs"
# As in the paper: the plain likelihood, and no augmentation but flips. 0.65 is the share of slices with a lesion.
SETTINGS = {
    "dice_weight": 0,
    "flip_probability": 0.5,
    "augmentation": [{"_target_": "RandFlipd", "keys": ["image", "label"], "prob": 0.5, "spatial_axis": 0}],
    "lesion_fraction": 0.65,
    "learning_rate": 0.005,
    "patience": None,
    "stratified": False,
}
NUM_DRAWS = 2000


class Trainings:
    """Trains for ``epochs`` of ``steps`` batches each, whatever the number of patients. Each picture is read once."""

    def __init__(self, data, epochs, steps, cpu_bfloat16):
        self.source = monai_uq.read_lesion_cases(data)
        self.settings = SETTINGS | {
            "max_epochs": epochs,
            "patches_per_case": f"${steps} * @batch_size / len(@split['training'])",
            "cpu_bfloat16": cpu_bfloat16,
        }
        self._prepare, self._prepared = None, {}

    def train(self, folder, split, *overlays, **overrides):
        """Train into ``folder``, unless an earlier call has. It gets the best ``model.pt`` and the ``last.pt``."""
        parser = ConfigParser()
        parser.read_config([str(CONFIGS / f"{name}.json") for name in ("train", *overlays)])
        parser.update(self.settings | overrides)
        # A parser does not look into a UserDict.
        parser.update({"source": self.source, "split": UserDict(split), "bundle_root": str(CONFIGS.parent)})
        parser.update({"output_dir": str(folder), "resume": (folder / "last.pt").exists()})
        self._prepare = self._prepare or parser.get_parsed_content("case_preprocessing")
        parser["case_preprocessing"] = lambda case: self.prepared(case)
        if read_record(folder / "training_run.json").get("status") != "finished":
            parser.get_parsed_content("initialize")
            parser.get_parsed_content("run")

    def prepared(self, case):
        """Return a case's "image" and "label" as the network is trained on them."""
        name = monai_uq.Case.of_item(case).name
        if name not in self._prepared:
            self._prepared[name] = self._prepare(case)
        return self._prepared[name]


def resampled(count, seed=0):
    """Return the indices (draws, count) of a bootstrap."""
    return np.random.default_rng(seed).integers(count, size=(NUM_DRAWS, count))


def limits(draws):
    return np.nanpercentile(draws, [2.5, 97.5])


def interval(value, draws):
    """Return a figure with its 95% interval as text."""
    return "{:#.3g} ({:#.3g} to {:#.3g})".format(value, *limits(draws))
