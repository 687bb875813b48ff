"""The models of our own bundles, whose weights say what they were trained for."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import torch
from monai.config import PathLike
from monai.transforms import apply_transform
from typing_extensions import Self, Unpack

from monai_uq.base.choices import Score
from monai_uq.base.errors import InputError
from monai_uq.base.settings import CalibrationKey, digest, is_on, settings_of
from monai_uq.calibration.calibration import Calibration
from monai_uq.cases.case import Case, one_per_rater
from monai_uq.cases.finder import Images
from monai_uq.cases.study_columns import with_study_columns
from monai_uq.inferers.network_state import Networks, as_members, modules_of
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.inferers.short_axis import ShortAxisInferer
from monai_uq.inferers.surface import SurfaceInferer
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.folds import share_samples
from monai_uq.models.model import Scan
from monai_uq.models.pipeline import NetworkModel
from monai_uq.models.precision import full_precision, with_amp
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.from_top_classes import TopClassPrediction
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.sampled import SampledMaps
from monai_uq.prediction.surface import SurfacePrediction
from monai_uq.prediction.top_class_maps import TopClassMaps
from monai_uq.prediction.truth import truth_from_classes
from monai_uq.prediction.unpacking import unpack
from monai_uq.prediction.way_back import WayBack, steps_of
from monai_uq.training.ensembles import Checkpoints, checkpoint_files, find_checkpoints
from monai_uq.training.weights import Folds, ModelSpec
from monai_uq.uncertainty.result import Reduction
from monai_uq.uncertainty.top_classes import TopClassResult
from monai_uq.upstream.untyped import Item, Made


class _BundleOptions(TypedDict, total=False):
    min_dice: float | None
    num_outlines: int
    margins: bool
    diameter: bool
    device: torch.device | str | None
    amp: bool


class BundledModel(NetworkModel):
    """A model of one of our bundles, whose spec gives its labels, split, calibration and the layout of its data."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Networks,
        preprocessing: Callable,
        inferer: Callable,
        min_dice: float | None = None,
        num_outlines: int = 0,
        margins: bool = False,
        diameter: bool = False,
        device: torch.device | str | None = None,
        amp: bool = False,
    ) -> None:
        self._inferer_of_one = with_amp(inferer, amp)
        if isinstance(network, Folds):
            network, inferer = share_samples(network, inferer)
        super().__init__(network, preprocessing, inferer, device, amp)
        self.options = Options(min_dice=min_dice, num_outlines=num_outlines, margins=margins, diameter=diameter)
        self.spec, self.labels, self.split = spec, spec.labels, spec.split
        self.channels, self.num_channels = spec.channels, len(spec.channels)
        self.layout, self.label_name = spec.recipe.layout, spec.recipe.label_name
        self.calibration_section = spec.recipe.calibration_section

    @cached_property
    def calibration(self) -> Calibration | None:  # type: ignore[override]
        """Return the one in the weights. That of a cross-validation was made by single folds, and serves them all."""
        carried = Calibration.of_weights(self.spec.calibration)
        if not (carried and carried.predictions == "cross-validation" and isinstance(self.network, Folds)):
            return carried
        of_one, own = self.first_fold().calibration_key(), self.calibration_key()
        shared = {name: own[name] for name in own.keys() & carried.key.keys() if carried.key[name] == of_one.get(name)}
        return replace(carried, key=carried.key | shared)

    def first_fold(self) -> Self:
        """Return it as MONAI's own loaders see it, with the first fold alone, which then draws all the samples."""
        if not isinstance(self.network, Folds):
            return self
        first = copy.copy(self)
        first.network, first.inferer = self.network[0], self._inferer_of_one
        first.look_again()
        vars(first).pop("calibration", None)
        return first

    def load(self, case: Case) -> Scan:
        self._require_kind_of_image(case)
        return super().load(case)

    def predict(self, scan: Scan) -> Prediction:
        # A config's own dataset may have loaded it.
        self._require_kind_of_image(scan.case)
        with nullcontext() if self.mixed_precision else full_precision():
            return super().predict(scan)

    def _require_kind_of_image(self, case: Case) -> None:
        """A medical file may store its slice in any direction, which weights that learnt from pictures cannot tell."""
        if self.spec.kind == "lesion_picture" and not case.fault and not case.is_picture:
            raise InputError(
                f"{case.sources[0]}: is a volume or a slice of one, but these weights take 2D pictures. Save a slice "
                "as a PNG like those that they learnt from, or pass weights for volumes as --checkpoint. The shipped "
                "ones know an axial FLAIR slice through the ventricles, of 157 x 189 pixels, with the front at the top."
            )

    def find(self, images: Images) -> list[Case]:
        """Return the cases to predict, with their list's own columns."""
        return with_study_columns(self.cases_to_predict(images).cases, images, self.channels)

    def find_labelled(self, data: PathLike, section: str) -> list[Case]:
        """Return the cases of one section of the split, with their list's own columns."""
        return with_study_columns(self.cases_to_score(data, section).cases, data, self.channels)

    def truth_of_case(self, case: Case, prediction: Prediction) -> Truth:
        return self.truth(self.load(case), prediction)

    def check(self, case: Case) -> None:
        for of_one_rater in one_per_rater([case]):
            self.load(of_one_rater)


class SegmentationModel(BundledModel):
    """The model of a bundle of ours that labels voxels.

    Args:
        spec: of the weights.
        network: with those weights, or an ensemble.
        preprocessing: begins with ``LoadCased``.
        inferer: a sampling inferer.
        postprocessing: dictionary transforms that change "seg", the label on the input's grid. They also get "prob".
        reduction: form of the variances, as in ``UnpackUncertaintyd``.
        score: what the confidence is made of.
        lesions: also list and judge each separate piece.
        max_false_share: also keep only the likeliest pieces, as in ``Options``.
        options: ``min_dice``, ``num_outlines``, ``margins``, ``diameter``, ``device`` and ``amp`` of ``open_model``.
    """

    inferer: SamplingInferer

    def __init__(
        self,
        spec: ModelSpec,
        network: Networks,
        preprocessing: Callable,
        inferer: SamplingInferer,
        postprocessing: Callable | None = None,
        reduction: Reduction = "summary",
        score: Score | None = None,
        lesions: bool = False,
        max_false_share: float | None = None,
        **options: Unpack[_BundleOptions],
    ) -> None:
        super().__init__(spec, network, preprocessing, inferer, **options)
        self.postprocessing, self.reduction, self.seed = postprocessing, reduction, inferer.seed
        self.num_classes = len(spec.labels) - (inferer.activation == "sigmoid")
        of_every_scan = [value for value in spec.labels if value] if inferer.activation == "softmax" else []
        always_present = of_every_scan if spec.recipe.always_present is None else spec.recipe.always_present
        self.options = replace(
            self.options, score=score, lesions=lesions, max_false_share=max_false_share, always_present=always_present
        )

    @property
    def description(self) -> str:  # type: ignore[override]
        source = str(self._sampling["source"]).replace("+", " and ")
        return f"{self.spec.bundle}: {self._sampling['num_samples']} samples from {source}"

    @property
    def _sampling(self) -> dict[str, object]:
        return self.inferer.sampling(len(as_members(self.network)))

    def prediction_of(self, item: Item) -> Prediction:
        sampled = unpack(item["pred"], self.reduction)[1]
        sampled = replace(sampled, way_back=WayBack(self.preprocessing, item))
        return self._with_label(SampledPrediction, item, sampled)

    def _obstacle_to_top_classes(self) -> str:
        if self.reduction == "diagonal":
            return 'the reduction is "diagonal"'
        if any("prob" in getattr(step, "keys", ["prob"]) for step in steps_of(self.postprocessing)):
            return 'the postprocessing may read "prob"'
        return self.inferer.obstacle_to_top_classes()

    def _prediction_of_top_classes(self, scan: Scan, result: TopClassResult) -> Prediction:
        return self._with_label(
            TopClassPrediction, scan.item, TopClassMaps.of(result, WayBack(self.preprocessing, scan.item), {})
        )

    def _with_label(self, kind: type[SampledPrediction], item: Item, sampled: SampledMaps) -> Prediction:
        prediction = kind(item["image"], sampled, labels=self.labels, key=self.calibration_key())
        if self.postprocessing is None:
            return prediction
        probabilities = prediction.map("prob")
        maps = {} if probabilities is None else {"prob": probabilities}
        given = {"seg": prediction.map("seg")} | {name: map_.clone() for name, map_ in maps.items()}
        changed: Made = apply_transform(self.postprocessing, {**item, **given})
        label = FinalLabel(changed["seg"], sampled, is_inverted=True, structure_values=list(self.labels)[1:])
        return kind(item["image"], sampled, label, self.labels, maps=maps, key=prediction.key)

    def truth(self, scan: Scan, prediction: Prediction) -> Truth:
        return Truth(truth_from_classes(scan.item["label"], prediction, scan.case.name))

    def settings(self) -> dict[str, object]:
        return super().settings() | {"reduction": self.reduction}

    @cached_property
    def _key(self) -> CalibrationKey:
        return super()._key | self._sampling | {"postprocessing": digest(settings_of(steps_of(self.postprocessing)))}


class SurfaceModel(BundledModel):
    """The model of a bundle of ours that predicts a mesh or contours.

    Args:
        spec: of the weights.
        network: with those weights, or an ensemble.
        preprocessing: begins with ``LoadCased``, and makes the true shapes of a labelled case.
        inferer: a ``SurfaceInferer`` or ``ShortAxisInferer``.
        figures: write a picture of each case.
        num_meshes: the sampled meshes to write beside a mesh.
        options: ``min_dice``, ``num_outlines``, ``margins``, ``diameter``, ``device`` and ``amp`` of ``open_model``.
    """

    inferer: SurfaceInferer | ShortAxisInferer
    predicts_surfaces = True

    def __init__(
        self,
        spec: ModelSpec,
        network: Networks,
        preprocessing: Callable,
        inferer: SurfaceInferer | ShortAxisInferer,
        figures: bool = True,
        num_meshes: int = 5,
        **options: Unpack[_BundleOptions],
    ) -> None:
        super().__init__(spec, network, preprocessing, inferer, **options)
        sampler, members = self._sampler, as_members(self.network)
        self.figures, self.num_meshes, self.seed, self.maps = is_on(figures), num_meshes, sampler.seed, ()
        self._cells: torch.Tensor = find_surface_head(modules_of(members)[0]).shape_model.cells

    @property
    def description(self) -> str:  # type: ignore[override]
        counts = {"dropout": self._sampler.num_samples, "ensemble": len(as_members(self.network))}
        source = " and ".join(name for name, count in counts.items() if count > 1) or "one plain pass"
        return f"{self.spec.bundle}: {self._num_members} samples from {source}"

    @property
    def _sampler(self) -> SurfaceInferer:
        return self.inferer.inferer if isinstance(self.inferer, ShortAxisInferer) else self.inferer

    @property
    def _num_members(self) -> int:
        return self._sampler.num_samples * len(as_members(self.network))

    def prediction_of(self, item: Item) -> Prediction:
        structures, key = self.spec.recipe.structures, self.calibration_key()
        return SurfacePrediction(item["image"], item["pred"], self._cells, structures, self.labels, key)

    def truth(self, scan: Scan, prediction: Prediction) -> Truth:
        assert isinstance(prediction, SurfacePrediction)
        return prediction.truth_of(scan.item["masks"], scan.item.get("vertices"))

    @cached_property
    def _key(self) -> CalibrationKey:
        search = {name: getattr(self.inferer, name) for name in ("locate", "roi_size") if hasattr(self.inferer, name)}
        return super()._key | search | {"num_members": self._num_members}


def open_our_bundle(
    configs: BundleConfigs,
    checkpoint: Checkpoints | None = None,
    source: Sequence[str] | str | None = None,
    device: torch.device | str | None = None,
    **overrides: object,
) -> BundledModel:
    """Return the model of a bundle of ours. ``overrides`` are plain values of its config, such as ``num_samples``."""
    refuse_first_version(configs.parser.get(), configs.root)
    sources = {source} if isinstance(source, str) else set(source or ())
    files = [] if checkpoint is None else checkpoint_files(checkpoint)
    if "ensemble" in sources and len(files) == 1 and any(files[0].parent.glob("fold_*/model.pt")):
        files = find_checkpoints(files[0].parent)
    if len(files) > 1:
        sources.add("ensemble")
    if "ensemble" in sources and len(files) < 2:
        raise InputError("An ensemble needs weights. Pass --checkpoint FOLDER, or two or more files.")
    for name in ("ensemble", "augmentation"):
        if name in sources:
            configs = configs.with_overlay(_overlay(configs, name, sources))
    if sources == {"ensemble"} and "num_samples" in overrides and "EnsembleInferer" in configs.text_of_id("inferer"):
        raise InputError("An ensemble has one sample from each member. Leave out num_samples.")
    for name, value in overrides.items():
        if name not in configs.parser:
            raise InputError(f"{configs.path}: has no setting {name!r}. Leave it out.")
        configs.set_value(name, value)
    if files:
        configs.set_value(*(("checkpoints", files) if len(files) > 1 else ("checkpoint", files[0])))
    configs.choose_device(device)
    model = configs.build_id("model")
    return model.first_fold() if sources == {"dropout"} else model


def refuse_first_version(config: object, root: Path) -> None:
    """Refuse the config of a copy of a 0.1.0 bundle, which predicts by steps that the package no longer has."""
    if "monai_uq.SaveMapsd" in str(config):
        raise InputError(
            f"{root}: its config saves with SaveMapsd, as those of monai_uq 0.1.0 did, and no longer runs. Copy the "
            f"bundle anew with monai-uq copy-bundle NAME FOLDER, and pass your weights, which still open, as in "
            f"--checkpoint {root / 'models' / 'model.pt'}."
        )


def _overlay(configs: BundleConfigs, name: str, sources: set[str]) -> Path:
    path = configs.path.with_name(f"{name}.json")
    if not path.is_file() or "dropout" in sources:
        raise InputError(f"{configs.root}: cannot sample from {' and '.join(sorted(sources))}. Leave out --source.")
    return path
