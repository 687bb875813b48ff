"""The trained networks of a second opinion, and what they make of a scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from torch.nn import functional
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.base.processes import default_device
from monai_uq.base.settings import digest
from monai_uq.cases.case import Case
from monai_uq.cases.patients import patient_of
from monai_uq.io.fingerprints import FINGERPRINT_KEY
from monai_uq.models.identity import network_checksum
from monai_uq.models.opinion.network import HalfSizeUNet, from_blocks
from monai_uq.models.opinion.plan import OpinionPlan, places_along
from monai_uq.prediction.doubt import CERTAIN
from monai_uq.prediction.from_opinion import SparseProbability
from monai_uq.training.members import cases_in
from monai_uq.training.weights import ModelSpec, read_weights, spec_of

NUM_FOLDS = 2
BUNDLE = "second_opinion"
# The section of a fold's split that holds the IDs of its patients.
PATIENTS = "training_patients"
# The logits that are held at a time, and the classes of a voxel that are kept.
_MAX_LOGITS, _NUM_LIKELIEST = 2**24, 3


def fold_paths(folder: Path) -> list[Path]:
    return [folder / f"second_opinion_{number}.pt" for number in range(1, NUM_FOLDS + 1)]


def scan_sign(image: MetaTensor, cohort: str) -> str:
    """Return a hash of an image's voxels, which is the same in any format and names nobody."""
    return digest([cohort, image.meta[FINGERPRINT_KEY]])


@dataclass(frozen=True)
class FoldSettings:
    """What a fold's weights say of themselves.

    Attributes:
        cohort: a checksum of the scans and masks of its audit, by which that audit resumes.
        scans: the :func:`scan_sign` of each scan that it has learnt from.
        shares: for each structure, the share of each class's voxels that lie in it. A voxel has the class of its
            smallest structure, so one that holds others is made of several classes.
        share_trained: of the planned steps, if the time did not allow all.
    """

    plan: OpinionPlan
    cohort: str
    scans: list[str]
    shares: list[dict[int, float]]
    share_trained: float = 1.0


@dataclass(frozen=True)
class Fold:
    """One network, which has learnt from half of the patients."""

    network: HalfSizeUNet
    spec: ModelSpec
    settings: FoldSettings

    @classmethod
    def read(cls, path: Path) -> Self:
        weights = read_weights(path)
        spec = spec_of(weights, path, BUNDLE)
        settings = from_plain(spec.settings, FoldSettings)
        network = settings.plan.network(len(spec.labels))
        network.load_state_dict(weights)
        return cls(network.eval(), spec, settings)

    @torch.no_grad()
    def probabilities(self, image: MetaTensor, device: torch.device) -> dict[int, SparseProbability]:
        """Return the probability of each structure in an image (C, X, Y, Z), by its label value."""
        grid, slices = self.settings.plan.prepare(image)
        likelihoods, classes = self._likeliest_classes(slices, device)
        kept = np.flatnonzero(likelihoods > CERTAIN)
        voxels, likelihoods, classes = kept % likelihoods[0].size, likelihoods.ravel()[kept], classes.ravel()[kept]
        found = {}
        for value, shares in zip(self.spec.labels, self.settings.shares, strict=True):
            probability = np.zeros(grid.shape, dtype=np.float32)
            for index, share in shares.items():
                own = classes == index
                probability.ravel()[voxels[own]] += share * likelihoods[own]
            found[value] = SparseProbability(*grid.on_scan(probability.clip(max=1)))
        return found

    def _likeliest_classes(self, slices: torch.Tensor, device: torch.device) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities and the indices (3, slices, rows, columns) of each voxel's likeliest structures."""
        plan, network, shape = self.settings.plan, self.network.to(device), [len(slices), *slices.shape[2:]]
        even = [side + side % 2 * (axis > 0 or plan.spatial_dims == 3) for axis, side in enumerate(shape)]
        ends = (plan.num_neighbours, plan.num_neighbours + even[0] - shape[0])
        padded = functional.pad(slices, (0, even[2] - shape[2], 0, even[1] - shape[1], 0, 0, *ends))
        along = [places_along(torch.arange(padded_side), side) for padded_side, side in zip(even, shape, strict=True)]
        batch = plan.network_input(padded, torch.stack(torch.meshgrid(*along, indexing="ij"), dim=1))
        count, parts = min(_NUM_LIKELIEST, network.num_classes - 1), []
        features, places = network.block_features(batch.to(device))
        num_blocks = _MAX_LOGITS // network.of_voxels.out_features
        for some in zip(features.split(num_blocks), places.split(num_blocks), strict=True):
            # With the classes first, since a softmax over a short last axis is slow.
            top = network.logits(*some).T.contiguous().softmax(dim=0)[1:].topk(count, dim=0, sorted=False)
            parts.append((top.values.cpu(), top.indices.short().cpu() + 1))
        batch_shape, field = [len(batch), *batch.shape[2:]], tuple(map(slice, shape))
        likelihoods, classes = (
            np.stack([from_blocks(rank, batch_shape).view(even).numpy()[field] for rank in torch.cat(kind, dim=1)])
            for kind in zip(*parts, strict=True)
        )
        return likelihoods, classes


@dataclass(frozen=True)
class SecondOpinion:
    """Two networks, of which each scan gets one that has never seen its patient.

    A new scan gets one of them too, and not their mean, so that a calibration on audited scans holds for new ones.
    """

    folder: Path
    folds: list[Fold]
    device: torch.device

    @classmethod
    def read(cls, folder: PathLike, device: torch.device | str | None = None) -> Self:
        """Open the networks in an audit's output folder."""
        folder = Path(folder).expanduser()
        folds = [Fold.read(path) for path in fold_paths(folder) if path.is_file()]
        if len(folds) < NUM_FOLDS or len({fold.settings.cohort for fold in folds}) > 1:
            raise InputError(
                f"{folder}: holds no second opinion, or only a part of one. Give the output_dir of a monai-uq audit "
                "that has finished, and whose cohort was large enough to train one."
            )
        return cls(folder, folds, torch.device(device or default_device()))

    @property
    def names(self) -> Mapping[int, str]:
        """The structures that it has learnt, by label value."""
        return self.folds[0].spec.labels

    @property
    def share_trained(self) -> float:
        """The share of its planned steps that the less trained network has had."""
        return min(fold.settings.share_trained for fold in self.folds)

    @property
    def checksum(self) -> str:
        return digest([network_checksum(fold.network) for fold in self.folds])

    def fold_for(self, case: Case, image: MetaTensor) -> Fold:
        """Return the fold that knows neither a case's scan nor its patient. For a new patient, the scan draws lots."""
        patient = Case(patient_of(case))
        strangers = [fold for fold in self.folds if scan_sign(image, fold.settings.cohort) not in fold.settings.scans]
        strangers = [fold for fold in strangers if not cases_in([patient], fold.spec.split)[PATIENTS]] or strangers
        return strangers[int(image.meta[FINGERPRINT_KEY], 16) % len(strangers)]
