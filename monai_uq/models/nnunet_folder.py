"""The files of a trained nnU-Net v2, and opening them without running their pickles."""

import contextlib
import io
import json
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from monai.utils import version_geq

from monai_uq.base.errors import InputError, describe_error
from monai_uq.cases.descriptions import DESCRIPTION, Description, read_description, region_values
from monai_uq.training.weights import only_weights_loaded
from monai_uq.upstream.untyped import Checkpoint

if TYPE_CHECKING:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

PLANS = "plans.json"
SPLITS = "splits_final.json"
FINAL = "checkpoint_final.pth"
# The predictor of an earlier one cannot be watched at work.
_OLDEST_VERSION = "2.5.2"


def is_nnunet(folder: Path) -> bool:
    return any(path.is_dir() for path in folder.glob("fold_*")) and (folder / PLANS).is_file()


@dataclass(frozen=True)
class NnUNetFolder:
    """``TRAINER__PLANS__CONFIGURATION``, with the folds that are used.

    Attributes:
        folds: their folders' endings, such as "0" or "all".
        checkpoint: the name of the weights in each.
    """

    path: Path
    folds: list[str]
    checkpoint: str
    description: Description

    @classmethod
    def open(
        cls, path: Path, folds: Sequence[int | str] | None = None, checkpoint: str | None = None
    ) -> "NnUNetFolder":
        """Open the folds that are given, or else every numbered one that has finished, or else "all"."""
        checkpoint = checkpoint or FINAL
        if not (path / DESCRIPTION).is_file():
            raise InputError(
                f"{path}: has no dataset.json, which nnU-Net's training puts there. Copy the whole folder."
            )
        finished = sorted(
            file.parent.name.removeprefix("fold_") for file in path.glob("fold_*/*") if file.name == checkpoint
        )
        chosen = [fold for fold in finished if fold != "all"] or finished if folds is None else list(map(str, folds))
        missing = [fold for fold in chosen if fold not in finished]
        if missing or not chosen:
            raise InputError(
                f"{path / f'fold_{missing[0]}' if missing else path}: holds no {checkpoint}. Finish the training, "
                "choose among its folds with --folds, or pass --checkpoint checkpoint_best.pth."
            )
        return cls(path, list(dict.fromkeys(chosen)), checkpoint, read_description(path))

    @property
    def checkpoints(self) -> list[Path]:
        return [self.path / f"fold_{fold}" / self.checkpoint for fold in self.folds]

    def load_predictor(self, device: torch.device, mirror: bool) -> "nnUNetPredictor":
        """Return nnU-Net's own predictor, as its command makes it."""
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
            except ImportError as error:
                raise InputError(
                    f"{self.path}: is an nnU-Net, whose package cannot be imported ({error}). "
                    "Install the extra: pip install '.[nnunet]'."
                ) from error
            if not version_geq(installed := version("nnunetv2"), _OLDEST_VERSION):
                raise InputError(
                    f"{self.path}: needs nnU-Net {_OLDEST_VERSION} or later, but {installed} is installed. Run pip "
                    "install --upgrade nnunetv2, which opens the models of its earlier versions too."
                )
            predictor = nnUNetPredictor(use_mirroring=mirror, device=device, allow_tqdm=False)
            self._refuse_cascade([_read_plainly(file) for file in self.checkpoints][-1])
            try:
                with only_weights_loaded(), _numpy_numbers_allowed():
                    predictor.initialize_from_trained_model_folder(str(self.path), self.folds, self.checkpoint)
            except Exception as error:  # Its plans and its trainer's code may raise anything.
                raise InputError(
                    f"{self.path}: cannot be opened by nnU-Net ({describe_error(error)}). Check that nnUNetv2_predict "
                    "runs with it, and that its trainer is installed."
                ) from error
        return predictor

    def _refuse_cascade(self, checkpoint: Checkpoint) -> None:
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        try:
            plans = PlansManager(str(self.path / PLANS))
            previous_stage = plans.get_configuration(checkpoint["init_args"]["configuration"]).previous_stage_name
        except Exception as error:  # Anything may be missing from either.
            raise InputError(
                f"{self.path}: its plans and weights are not those of nnU-Net v2 ({error!r}). Copy the whole folder."
            ) from error
        if previous_stage:
            raise InputError(
                f"{self.path}: is the second stage of a cascade. Its folds all get one label from {previous_stage}, so "
                "their disagreement would leave out that stage's doubt. Use 3d_fullres, or give what nnUNetv2_predict "
                "saves for each fold as saved predictions."
            )

    def read_splits(self) -> dict[str, tuple[set[str], set[str]]]:
        """Return the names of each fold's training and validation cases, or nothing if they are not to be found.

        nnU-Net keeps them with its preprocessed data. A copy beside the plans comes first.
        """
        paths = [self.path / SPLITS]
        if preprocessed := os.environ.get("nnUNet_preprocessed"):  # noqa: SIM112
            dataset = json.loads((self.path / PLANS).read_bytes()).get("dataset_name", "")
            paths.append(Path(preprocessed) / dataset / SPLITS)
        for path in filter(Path.is_file, paths):
            try:
                splits = json.loads(path.read_bytes())
                return {str(fold): (set(split["train"]), set(split["val"])) for fold, split in enumerate(splits)}
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f'{path}: is not a list of folds with their "train" and "val" cases. Copy it again.'
                ) from error
        return {}

    def true_counts(self, fold: str) -> dict[str, list[int]]:
        """Return the number of true voxels in each structure, for each case that the fold has validated on."""
        try:
            summary = json.loads((self.path / f"fold_{fold}" / "validation" / "summary.json").read_bytes())
            return {
                Path(case["prediction_file"].replace("\\", "/")).name: [
                    score["n_ref"] for score in case["metrics"].values()
                ]
                for case in summary["metric_per_case"]
            }
        except (OSError, ValueError, KeyError, TypeError):
            return {}


def nnunet_structures(description: Description) -> tuple[dict[int, str], dict[int, tuple[int, ...]]]:
    """Return each structure's name by its value, in the order of the channels, and the values in each region."""
    regions = {name: values for name, values in region_values(description.written_labels).items() if any(values)}
    if all(len(values) == 1 for values in regions.values()):
        return dict(sorted((values[0], name) for name, values in regions.items())), {}
    order, parts = description.painting_order, list(map(tuple, regions.values()))
    own_values, places = values_to_paint(parts), list(range(1, len(parts) + 1))
    if order and not paints_regions(order, parts):
        fix = "List each region before those within it, and give it a value that none of those holds."
        raise InputError(
            f"{description.path}: a label that is painted by its regions_class_order, {order}, does not have the "
            f"regions {regions}. " + (f"Set that to {own_values}." if paints_regions(own_values, parts) else fix)
        )
    # A region is known by the value that it is painted with, if each has its own.
    numbers = order or (places if paints_regions(places, parts) else own_values)
    numbers = numbers if len(set(numbers)) == len(parts) else places
    return dict(zip(numbers, regions, strict=True)), dict(zip(numbers, parts, strict=True))


def values_to_paint(regions: Sequence[tuple[int, ...]]) -> list[int]:
    """Return, for each region, that one of its values which lies in the fewest other regions."""
    return [min(own, key=lambda value: sum(value in other for other in regions)) for own in regions]


def paints_regions(order: Sequence[int], regions: Sequence[tuple[int, ...]]) -> bool:
    """Return whether perfect masks of the regions, painted over each other with these values, give them again."""
    if len(order) != len(regions):
        return False
    painted = {value: paint for paint, own in zip(order, regions, strict=True) for value in own}
    return all((value in own) == (paint in own) for value, paint in painted.items() for own in regions)


def _read_plainly(file: Path) -> Checkpoint:
    """Read a checkpoint without running its pickles. Its tensors stay on the disk."""
    try:
        with _numpy_numbers_allowed():
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file}: holds more than tensors and numbers, and loading it could run code. If you trust it, save its "
            "network_weights, trainer_name, init_args and inference_allowed_mirroring_axes alone."
        ) from error
    except Exception as error:  # Each kind of damage has an error of its own.
        raise InputError(f"{file}: is damaged ({type(error).__name__}). Copy it again.") from error


def _numpy_numbers_allowed() -> contextlib.AbstractContextManager:
    """nnU-Net's training log, which is stored with the weights, holds NumPy scalars."""
    scalar = np.float64().__reduce__()[0]
    types = [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return torch.serialization.safe_globals([np.dtype, *set(types), *names])  # type: ignore[list-item]
