"""An nnU-Net v2. Its own package preprocesses, predicts and makes the label, and we watch its folds and mirrors."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.processes import default_device
from monai_uq.base.settings import MODEL, CalibrationKey, digest
from monai_uq.cases.case import Case
from monai_uq.cases.finder import LabelledData, find_labelled_cases
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.io.formats import is_nifti
from monai_uq.io.images import VIEWER_AFFINE_KEY, open_image, source_of, turn_like
from monai_uq.io.input_grid import affine_of
from monai_uq.io.limits import check_memory_for_classes
from monai_uq.io.nifti import read_nifti_header
from monai_uq.models.cross_validation import held_out_folds
from monai_uq.models.held_out import HeldOutModel
from monai_uq.models.identity import update_with_tensors
from monai_uq.models.model import Assignment, Model, Scan, require_channels
from monai_uq.models.nnunet_folder import NnUNetFolder, nnunet_structures
from monai_uq.models.nnunet_postprocessing import postprocess, read_postprocessing
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import INVERTED_KEY
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES, VARIANCES, Prediction
from monai_uq.prediction.sampled import ONE_SAMPLE
from monai_uq.prediction.unpacking import sampled_maps
from monai_uq.prediction.way_back import WayBackByBox
from monai_uq.training.splits import select_cases
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import decompose
from monai_uq.uncertainty.result import UncertaintyResult, reduce_variance
from monai_uq.upstream.nnunet import Window, watching_windows


class PooledWindows:
    """Running sums on the CPU. Each sample counts with the weight that nnU-Net gives its window.

    Args:
        weight: (*window).
    """

    def __init__(self, activation: Activation, weight: torch.Tensor) -> None:
        self.activation: Activation = activation
        self.weight = weight.float().cpu()
        self.sums: dict[str, torch.Tensor] = {}

    def add(self, size: tuple[int, ...], window: Window, samples: Sequence[torch.Tensor]) -> None:
        """Add the logits (1, K, *window) of one fold's mirrored passes over a window, in an image of ``size``."""
        with torch.autocast(samples[0].device.type, enabled=False):
            tally = SampleStatistics(self.activation, True, False, "summary", torch.Size(size).numel())
            for logits in samples:
                tally.update(logits)
            moments = tally.statistics()
            squares = moments["epistemic"] + self._summary(moments["mean"].square())
        parts = {
            "mean": moments["mean"],
            "squares": squares,
            "votes": moments["votes"],
            "weight": squares.new_ones(squares.shape),
        }
        # Whatever can run out of memory comes first, so that a window is never added in part.
        parts = {name: part[0].cpu() for name, part in parts.items()}
        self.sums = self.sums or {name: torch.zeros(len(part), *size) for name, part in parts.items()}
        for name, part in parts.items():
            self.sums[name][(slice(None), *window)].addcmul_(part, self.weight)

    def result(self, shape: Sequence[int], num_samples: int) -> UncertaintyResult:
        """Return the maps (C, *shape), without the padding that nnU-Net has put evenly around a small image."""
        padded = self.sums["weight"].shape[1:]
        inside = [
            slice((whole - size) // 2, (whole - size) // 2 + size) for whole, size in zip(padded, shape, strict=True)
        ]
        weight = self.sums.pop("weight")[(slice(None), *inside)]
        mean, squares, votes = (
            self.sums.pop(name)[(None, slice(None), *inside)].div_(weight) for name in ("mean", "squares", "votes")
        )
        epistemic = (squares - self._summary(mean.square())).clamp_(min=0)
        result = decompose(self.activation, mean, epistemic, reduction="summary")
        result = replace(result, votes=votes, disagreement=self._disagreement(votes, num_samples))
        return result.apply(lambda map_: map_[0])

    def _summary(self, by_class: torch.Tensor) -> torch.Tensor:
        return reduce_variance(by_class, self.activation, "summary", dim=1)

    def _disagreement(self, votes: torch.Tensor, num_samples: int) -> torch.Tensor:
        """Return the share of the pairs of different samples whose labels differ."""
        variances, correction = (votes * (1 - votes)).clamp_(min=0), num_samples / max(num_samples - 1, 1)
        if self.activation == "sigmoid":
            return 2 * correction * variances
        foreground = votes.sum(dim=1, keepdim=True).clamp(max=1)
        return correction * (variances.sum(dim=1, keepdim=True) + foreground * (1 - foreground))


class NnUNetModel(Model):
    """Each fold under each mirror is a sample. The label is nnU-Net's own, from the mean of their logits.

    Args:
        folds: by default all that have finished.
        checkpoint: the name of the weights in each fold.
        mirror: False is nnU-Net's ``--disable_tta``.
        seed: of the outlines. Nothing else is random.
        postprocessing: the ``postprocessing.json`` to apply to the label. ``nnUNetv2_predict`` applies none.
    """

    def __init__(
        self,
        folder: Path,
        folds: Sequence[int | str] | None = None,
        checkpoint: str | None = None,
        mirror: bool = True,
        device: torch.device | str | None = None,
        seed: int = 0,
        postprocessing: Path | None = None,
    ) -> None:
        self.postprocessing = read_postprocessing(postprocessing) if postprocessing else []
        self.folder = NnUNetFolder.open(folder, folds, checkpoint)
        self.device = torch.device(device or default_device())
        self.predictor = self.folder.load_predictor(self.device, mirror)
        # nnU-Net would move it at the first case, in inference mode, after which its weights serve nothing else.
        self.predictor.network.to(self.device)
        self.mixed_precision, self.seed = self.device.type == "cuda", seed
        names, self.regions = nnunet_structures(self.folder.description)
        self.labels, self.channels = {0: "background", **names}, self.folder.description.channels
        self.num_channels = len(self.channels)
        self.activation: Activation = "sigmoid" if self.regions else "softmax"
        self.maps = VARIANCES if len(self.labels) > MAX_SAVED_CLASSES else ("prob", *VARIANCES)
        self.count_samples()

    def count_samples(self) -> None:
        """Set the number of samples, their source and the description, from the folds and mirrors in use."""
        predictor, num_folds = self.predictor, len(self.folder.folds)
        num_mirrors = 2 ** len(predictor.allowed_mirroring_axes or ()) if predictor.use_mirroring else 1
        self.num_samples = num_folds * num_mirrors
        sources = [name for name, count in (("mirrors", num_mirrors), ("folds", num_folds)) if count > 1]
        self.source = "+".join(sources) or ONE_SAMPLE
        self.description = f"nnU-Net: {self.num_samples} sample(s) from {num_folds} fold(s) and {num_mirrors} mirror(s)"
        if self.num_samples == 1:
            self.description += ", so there is no epistemic map"

    def of_one_fold(self, fold: str) -> Self:
        """Return the model of one of its folds, with its mirrors. The two share their weights."""
        single = copy.copy(self)
        single.folder, single.predictor = replace(self.folder, folds=[fold]), copy.copy(self.predictor)
        single.predictor.list_of_parameters = [self.predictor.list_of_parameters[self.folder.folds.index(fold)]]
        vars(single).pop("_checksum", None)
        single.count_samples()
        return single

    def load(self, case: Case) -> Scan:
        paths, predictor = case.sources, self.predictor
        image = case.read_image()
        require_channels(paths, len(image), self.num_channels)
        self._check_format(case)
        as_read = self._as_read(image)
        # Its arrays have the file's axes in reverse.
        array = as_read.numpy().transpose(0, 3, 2, 1).copy()
        preprocessor = predictor.configuration_manager.preprocessor_class(verbose=False)
        settings = predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json
        # It notes the crop in these properties. Only its later versions also return them.
        properties = {"spacing": self._spacing(image, as_read)}
        data, *_ = preprocessor.run_case_npy(array, None, properties, *settings)
        return Scan(case, image, {"data": torch.from_numpy(data).float().contiguous(), "properties": properties})

    def predict(self, scan: Scan) -> Prediction:
        from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
        from nnunetv2.inference.sliding_window_prediction import compute_gaussian

        predictor, image, properties = self.predictor, scan.image, scan.item["properties"]
        num_voxels = scan.item["data"][0].numel()
        check_memory_for_classes(source_of(image), num_voxels, len(self.labels), "nnU-Net makes its label of them")
        patch_size = tuple(predictor.configuration_manager.patch_size)
        pooled = PooledWindows(self.activation, compute_gaussian(patch_size, 1 / 8, 10, device=torch.device("cpu")))
        with watching_windows(predictor, pooled.add):
            logits = predictor.predict_logits_from_preprocessed_data(scan.item["data"])
        managers = predictor.plans_manager, predictor.configuration_manager, predictor.label_manager
        values = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, properties, num_threads_torch=torch.get_num_threads()
        )
        values, as_read = postprocess(values, self.postprocessing), affine_of(self._as_read(image))
        label = turn_like(
            MetaTensor(torch.from_numpy(values.T.astype(np.int32))[None], affine=torch.from_numpy(as_read)),
            image.affine,
        )
        label = MetaTensor(label.as_tensor(), meta=image.meta | {INVERTED_KEY: True})

        affine = torch.from_numpy(
            as_read @ self._to_read_indices(properties["bbox_used_for_cropping"], logits.shape[1:])
        )
        with torch.inference_mode():
            result = pooled.result(logits.shape[1:], self.num_samples)
        result = result.apply(lambda map_: turn_like(MetaTensor(map_.clone(), affine=affine), image.affine))
        frame = MetaTensor(result.aleatoric.as_tensor(), meta=image.meta | {"affine": result.aleatoric.affine})  # type: ignore[attr-defined]
        result = replace(result.apply(MetaTensor.as_tensor), source=self.source)  # type: ignore[arg-type]
        sampled = replace(sampled_maps(result, frame, "summary", {}), way_back=_way_back(frame, image))
        final = FinalLabel(label, sampled, structure_values=list(self.labels)[1:], regions=self.regions)
        prediction = SampledPrediction(image, sampled, final, self.labels, key=self.calibration_key())
        prediction.image_is_as_stored = True
        return prediction

    def changed(self, scan: Scan, change: Callable[[MetaTensor], MetaTensor]) -> Scan:
        return replace(scan, item={**scan.item, "data": change(scan.item["data"])})

    def calibration_key(self) -> CalibrationKey:
        steps = {"postprocessing": digest(self.postprocessing)} if self.postprocessing else {}
        return {MODEL: self._checksum, "source": self.source, "num_samples": self.num_samples} | steps

    def settings(self) -> dict[str, object]:
        return super().settings() | {"nnunetv2": version("nnunetv2"), "folds": self.folder.folds}

    def truth_of_case(self, case: Case, prediction: Prediction) -> Truth:
        """Return a case's ground truth. Labels that no dataset.json describes have the model's own ignore label."""
        if case.ignored_value is None and not case.label_names:
            case = replace(case, ignored_value=self.folder.description.ignored_value)
        return super().truth_of_case(case, prediction)

    def cases_to_score(self, data: LabelledData, section: str) -> Assignment:
        """Its own training cases are each predicted by the fold that held it out, unless the section is "all"."""
        cases = find_labelled_cases(data, self.channels, self._numbered_files)
        fold_of = {} if section == "all" else held_out_folds(self.folder, cases)
        if not fold_of:
            return Assignment(self, select_cases(cases, {}, section))
        folds = {fold: self.of_one_fold(fold) for fold in set(fold_of.values())}
        held_out = HeldOutModel(self, {name: folds[fold] for name, fold in fold_of.items()})
        return Assignment(held_out, [case for case in cases if case.name in fold_of])

    def cases_to_calibrate(self, data: LabelledData, section: str | None) -> Assignment:
        """Return the cases that calibrate it. No fold predicts its own training cases, whatever the section."""
        return self.cases_to_score(data, "calibration")

    def check(self, case: Case) -> None:
        super().check(case)
        self._check_format(case)
        case.read_image()

    @property
    def _numbered_files(self) -> int:
        return self.num_channels

    @property
    def _reader(self) -> str:
        return self.predictor.plans_manager.plans["image_reader_writer"]

    @cached_property
    def _checksum(self) -> str:
        total = hashlib.sha256()
        for weights in self.predictor.list_of_parameters:
            update_with_tensors(total, weights)
        plans = self.predictor.plans_manager
        return digest([total.hexdigest(), self.predictor.configuration_manager.configuration, plans.transpose_forward])

    def _check_format(self, case: Case) -> None:
        source, takes_pictures = case.sources[0], self._reader == "NaturalImage2DIO"
        header = open_image(source)
        if case.is_picture != takes_pictures or not (takes_pictures or header.grid.measured_axes):
            cause = "is no picture. Give a PNG file." if takes_pictures else header.unmeasured
            raise InputError(f"{source}: {cause} This nnU-Net reads with {self._reader}.")

    def _as_read(self, image: MetaTensor) -> MetaTensor:
        """Return the image with the axes that the model's reader gives a file, before it reverses them."""
        return turn_like(image, np.eye(4)) if self._reader.endswith("WithReorient") else image

    def _spacing(self, image: MetaTensor, as_read: MetaTensor) -> list[float]:
        """Return the voxel size to the last digit of nnU-Net's readers, since that can decide how a size is rounded."""
        source, spacing = source_of(image), voxel_sizes(affine_of(image))
        if is_nifti(source):
            stored = read_nifti_header(source)["pixdim"][1:4].astype(float)
            if np.allclose(stored, spacing, rtol=1e-3) or self._reader.startswith("Nibabel"):
                spacing = stored
        # Only an image with a slice thickness has that key.
        if VIEWER_AFFINE_KEY not in image.meta:
            spacing[2] = 999 * spacing[:2].max()
        file_axes = np.abs(np.linalg.solve(affine_of(image), affine_of(as_read))[:3, :3]).argmax(axis=0)
        return spacing[file_axes][::-1].tolist()

    def _to_read_indices(self, box: Sequence[Sequence[int]], shape: Sequence[int]) -> np.ndarray:
        """Return the 4 x 4 matrix from the network's voxels to those of the image as it was read."""
        matrix = np.diag([0.0, 0.0, 0.0, 1.0])
        boxes = zip(self.predictor.plans_manager.transpose_forward, box, strict=True)
        for axis, (reversed_axis, (start, stop)) in enumerate(boxes):
            step = (stop - start) / shape[axis]
            matrix[2 - reversed_axis, [axis, 3]] = step, start + (step - 1) / 2
        return matrix


def _way_back(frame: MetaTensor, image: MetaTensor) -> WayBackByBox:
    """Return the way from the network's grid, with its axes in the file's order, to the file's."""
    from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

    to_file = np.linalg.solve(affine_of(image), affine_of(frame))
    start, stop = apply_affine(to_file, [np.zeros(3) - 0.5, np.array(frame.shape[1:]) - 0.5]) + 0.5
    box = tuple(slice(math.floor(first + 0.5), math.floor(last + 0.5)) for first, last in zip(start, stop, strict=True))
    _, thick_axis = determine_do_sep_z_and_axis(None, voxel_sizes(affine_of(frame)), voxel_sizes(affine_of(image)))
    return WayBackByBox(frame, box, thick_axis)
