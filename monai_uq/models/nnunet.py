"""An nnU-Net v2 as a model. Its own package preprocesses each scan.

By default its predictor makes the label too, and we watch its folds and mirrors. That predictor finishes one fold
before the next, so for fewer passes, or for a scan that is too large for all its classes, we run the windows ourselves.
"""

import copy
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import cast

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.processes import default_device
from monai_uq.base.settings import MODEL, CalibrationKey, digest
from monai_uq.cases.case import Case
from monai_uq.cases.finder import LabelledData, find_labelled_cases
from monai_uq.inferers.certainty import checked_tolerance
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
from monai_uq.models.nnunet_passes import WindowSampler, spread_passes
from monai_uq.models.nnunet_pooling import DensePool, TopClassPool
from monai_uq.models.nnunet_postprocessing import postprocess, read_postprocessing
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.from_top_classes import TopClassPrediction
from monai_uq.prediction.maps import INVERTED_KEY
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES, VARIANCES, Prediction
from monai_uq.prediction.sampled import ONE_SAMPLE, SampledMaps
from monai_uq.prediction.top_class_maps import TopClassMaps, label_from_scores
from monai_uq.prediction.unpacking import sampled_maps
from monai_uq.prediction.way_back import WayBackByBox
from monai_uq.training.splits import select_cases
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.top_classes import keeps_top_classes
from monai_uq.upstream.nnunet import watching_windows
from monai_uq.upstream.torch_internals import uncompiled

logger = logging.getLogger(__name__)

# Voxels times classes. Up to here, nnU-Net's own predictor and all the probabilities fit in about 8 GB.
MAX_VALUES_FOR_ITS_LABEL = 1 << 29


class NnUNetModel(Model):
    """Each fold under each mirror is a sample. The label comes from the mean of their logits, as in nnU-Net.

    Args:
        folds: by default all that have finished.
        checkpoint: the name of the weights in each fold.
        mirror: False is nnU-Net's ``--disable_tta``.
        seed: of the outlines. Nothing else is random.
        postprocessing: the ``postprocessing.json`` to apply to the label. ``nnUNetv2_predict`` applies none.
        num_samples: the passes through each fold, each under a different mirror; by default all mirrors.
        tolerance: ends a window's passes once they agree, as :class:`Agreement` describes.
        amp: False keeps the passes that we run ourselves in float32.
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
        num_samples: int | None = None,
        tolerance: float | None = None,
        amp: bool = True,
    ) -> None:
        self.tolerance, self.amp = checked_tolerance(tolerance) or None, amp
        self.postprocessing = read_postprocessing(postprocessing) if postprocessing else []
        self.folder = NnUNetFolder.open(folder, folds, checkpoint)
        self.device = torch.device(device or default_device())
        self.predictor = self.folder.load_predictor(self.device, mirror)
        # nnU-Net would move it at the first case, in inference mode, after which its weights serve nothing else.
        self.predictor.network.to(self.device)
        self.mixed_precision, self.seed = amp and self.device.type == "cuda", seed
        names, self.regions = nnunet_structures(self.folder.description)
        self.labels, self.channels = {0: "background", **names}, self.folder.description.channels
        self.num_channels = len(self.channels)
        self.activation: Activation = "sigmoid" if self.regions else "softmax"
        self.maps = VARIANCES if len(self.labels) > MAX_SAVED_CLASSES else ("prob", *VARIANCES)
        self.maps += ("samples_spent",) if self.tolerance else ()
        self._mirror_axes = tuple(self.predictor.allowed_mirroring_axes or ()) if mirror else ()
        self._num_mirrors = 2 ** len(self._mirror_axes)
        num_samples = self._num_mirrors if num_samples is None else num_samples
        if type(num_samples) is not int or not 1 <= num_samples <= self._num_mirrors:
            raise InputError(
                f"{folder}: num_samples is {num_samples!r}, but counts the passes through each fold, and this nnU-Net "
                f"has {self._num_mirrors} mirror(s) in use. Give a whole number up to that, or leave it out."
            )
        self.choose_passes(num_samples)
        if self.tolerance and self.num_samples == 1:
            raise InputError(f"{folder}: makes one pass a window, so a tolerance has none to save. Leave it out.")

    def choose_passes(self, passes_a_fold: int) -> None:
        """Set the passes over a window, and from them the number of samples, their source and the description."""
        num_folds = len(self.folder.folds)
        self.passes = spread_passes(num_folds, self._mirror_axes)[: num_folds * passes_a_fold]
        self.num_samples, self.passes_a_fold = len(self.passes), passes_a_fold
        num_mirrors = len({step.flips for step in self.passes})
        sources = [name for name, count in (("mirrors", num_mirrors), ("folds", num_folds)) if count > 1]
        self.source = "+".join(sources) or ONE_SAMPLE
        count = f"{'up to ' if self.tolerance else ''}{self.num_samples} sample(s)"
        self.description = f"nnU-Net: {count} from {num_folds} fold(s) and {passes_a_fold} mirror(s) for each"
        if self.num_samples == 1:
            self.description += ", so there is no epistemic map"

    def of_one_fold(self, fold: str) -> Self:
        """Return the model of one of its folds. The two share their weights.

        It stands in for all the folds in a calibration, so it takes as many passes as they do, if it has the mirrors.
        """
        single = copy.copy(self)
        single.folder, single.predictor = replace(self.folder, folds=[fold]), copy.copy(self.predictor)
        single.predictor.list_of_parameters = [self.predictor.list_of_parameters[self.folder.folds.index(fold)]]
        for cached in ("_checksum", "_fold_networks"):
            vars(single).pop(cached, None)
        single.tolerance = self.tolerance if self._mirror_axes else None
        single.choose_passes(min(self.num_samples, self._num_mirrors))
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
        num_voxels = max(scan.item["data"][0].numel(), scan.image[0].numel())
        is_large = self._keeps_top_classes(num_voxels)
        prediction = self._predict_top_classes(scan) if is_large else self._predict_every_class(scan)
        prediction.image_is_as_stored = True
        return prediction

    def _keeps_top_classes(self, num_voxels: int) -> bool:
        """Return whether a scan is too large for every class. nnU-Net's own label is worth more memory."""
        if self.regions or not keeps_top_classes(num_voxels, len(self.labels)):
            return False
        return not self._uses_its_predictor or num_voxels * len(self.labels) > MAX_VALUES_FOR_ITS_LABEL

    @property
    def _uses_its_predictor(self) -> bool:
        """Whether the options ask for just what ``nnUNetv2_predict`` does, which on a GPU is in mixed precision."""
        return self._takes_all_passes and (self.amp or self.device.type != "cuda")

    @property
    def _takes_all_passes(self) -> bool:
        return self.passes_a_fold == self._num_mirrors and not self.tolerance

    def _predict_every_class(self, scan: Scan) -> SampledPrediction:
        from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape

        predictor, image, data = self.predictor, scan.image, scan.item["data"]
        check_memory_for_classes(source_of(image), data[0].numel(), len(self.labels), "nnU-Net makes its label of them")
        pool = DensePool(data.shape[1:], self._window_weight(), self.num_samples, bool(self.tolerance), self.activation)
        with torch.inference_mode():
            if self._uses_its_predictor:
                with watching_windows(predictor, pool.add):
                    logits = predictor.predict_logits_from_preprocessed_data(data)
            else:
                for window, samples in self._window_sampler().sample_image(predictor, data):
                    pool.add(window, samples, with_logits=True)
                logits = pool.mean_logits()
        managers = predictor.plans_manager, predictor.configuration_manager, predictor.label_manager
        values = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *managers, scan.item["properties"], num_threads_torch=torch.get_num_threads()
        )
        del logits
        as_read = torch.from_numpy(affine_of(self._as_read(image)))
        label = turn_like(MetaTensor(torch.from_numpy(values.T.astype(np.int32))[None], affine=as_read), image.affine)

        affine = torch.from_numpy(self._network_affine(scan))
        with torch.inference_mode():
            result = pool.result()
        result = result.apply(lambda map_: turn_like(MetaTensor(map_.clone(), affine=affine), image.affine))
        frame = MetaTensor(result.aleatoric.as_tensor(), meta=image.meta | {"affine": result.aleatoric.affine})  # type: ignore[attr-defined]
        result = replace(result.apply(MetaTensor.as_tensor), source=self.source)  # type: ignore[arg-type]
        sampled = replace(sampled_maps(result, frame, "summary", {}), way_back=_way_back(frame, image))
        final = self._final_label(label.as_tensor()[0].numpy(), sampled, image)
        return SampledPrediction(image, sampled, final, self.labels, key=self.calibration_key())

    @torch.no_grad()
    def _predict_top_classes(self, scan: Scan) -> TopClassPrediction:
        image, data, affine = scan.image, scan.item["data"], self._network_affine(scan)
        if self._uses_its_predictor:
            logger.warning(
                "%s: is too large to hold all %d classes, so its label may differ from that of nnUNetv2_predict at a "
                "few voxels on the edges of structures.",
                source_of(image),
                len(self.labels),
            )
        shape, turn = data.shape[1:], io_orientation(np.linalg.solve(affine_of(image), affine))
        pool = TopClassPool(
            shape, self._window_weight(), self.num_samples, bool(self.tolerance), len(self.labels), turn
        )
        for window, samples in self._window_sampler().sample_image(self.predictor, data, order=pool.place_of):
            pool.add(window, samples)
        result, scores = pool.result(self.source)
        turned_affine = torch.from_numpy(affine @ inv_ornt_aff(turn, shape))
        way_back = _way_back(MetaTensor(result.maps["epistemic"], meta=image.meta | {"affine": turned_affine}), image)
        values = label_from_scores(result.top, scores, way_back).numpy().reshape(image.shape[1:])
        del pool, scores
        sampled = TopClassMaps.of(result, way_back, {})
        final = self._final_label(values, sampled, image)
        return TopClassPrediction(image, sampled, final, self.labels, key=self.calibration_key())

    def _final_label(self, values: np.ndarray, sampled: SampledMaps, image: MetaTensor) -> FinalLabel:
        """Return the label of these ``values`` (X, Y, Z) on the file's grid, after any postprocessing."""
        processed = torch.from_numpy(postprocess(values, self.postprocessing))
        label = MetaTensor(processed[None], meta=image.meta | {INVERTED_KEY: True})
        return FinalLabel(label, sampled, structure_values=list(self.labels)[1:], regions=self.regions)

    def _window_weight(self) -> torch.Tensor:
        from nnunetv2.inference.sliding_window_prediction import compute_gaussian

        patch_size = tuple(self.predictor.configuration_manager.patch_size)
        return compute_gaussian(patch_size, 1 / 8, 10, device=torch.device("cpu"))

    def _window_sampler(self) -> WindowSampler:
        """Return the sampler of one scan. The default is not rounded on a CPU, so that it stays near nnU-Net's."""
        may_round = self.amp and (self.device.type == "cuda" or not self._uses_its_predictor)
        return WindowSampler(self._fold_networks, self.passes, self.activation, self.tolerance, self.device, may_round)

    @cached_property
    def _fold_networks(self) -> list[torch.nn.Module]:
        """One network for each fold, since the folds take turns. On the CPU they share the predictor's weights."""
        networks = []
        with torch.inference_mode(False):
            for weights in self.predictor.list_of_parameters:
                network = copy.deepcopy(cast(torch.nn.Module, uncompiled(self.predictor.network)))
                network.load_state_dict(weights, assign=True)
                networks.append(network.to(self.device).eval())
        return networks

    def changed(self, scan: Scan, change: Callable[[MetaTensor], MetaTensor]) -> Scan:
        return replace(scan, item={**scan.item, "data": change(scan.item["data"])})

    def calibration_key(self) -> CalibrationKey:
        count: int | str = self.num_samples
        if not self._takes_all_passes:
            # Only the parts that two keys both have are compared, and released keys have none for a tolerance.
            count = f"{self.passes_a_fold} per fold" + (f", tolerance {self.tolerance:g}" if self.tolerance else "")
        steps = digest(self.postprocessing) if self.postprocessing else "none"
        return {MODEL: self._checksum, "source": self.source, "num_samples": count, "postprocessing": steps}

    def settings(self) -> dict[str, object]:
        return super().settings() | {"nnunetv2": version("nnunetv2"), "folds": self.folder.folds, "amp": self.amp}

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

    def _network_affine(self, scan: Scan) -> np.ndarray:
        """Return the 4 x 4 matrix from the network's voxels to the world."""
        box, shape = scan.item["properties"]["bbox_used_for_cropping"], scan.item["data"].shape[1:]
        matrix = np.diag([0.0, 0.0, 0.0, 1.0])
        boxes = zip(self.predictor.plans_manager.transpose_forward, box, strict=True)
        for axis, (reversed_axis, (start, stop)) in enumerate(boxes):
            step = (stop - start) / shape[axis]
            matrix[2 - reversed_axis, [axis, 3]] = step, start + (step - 1) / 2
        return affine_of(self._as_read(scan.image)) @ matrix


def _way_back(frame: MetaTensor, image: MetaTensor) -> WayBackByBox:
    """Return the way from the network's grid, with its axes in the file's order, to the file's."""
    from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis

    to_file = np.linalg.solve(affine_of(image), affine_of(frame))
    start, stop = apply_affine(to_file, [np.zeros(3) - 0.5, np.array(frame.shape[1:]) - 0.5]) + 0.5
    box = tuple(slice(math.floor(first + 0.5), math.floor(last + 0.5)) for first, last in zip(start, stop, strict=True))
    _, thick_axis = determine_do_sep_z_and_axis(None, voxel_sizes(affine_of(frame)), voxel_sizes(affine_of(image)))
    return WayBackByBox(frame, box, thick_axis)
