"""What any model makes of one scan, before it is judged."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.choices import Score
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Mask, Region, joined
from monai_uq.base.settings import CalibrationKey
from monai_uq.cases.case import Case
from monai_uq.cases.patients import fingerprint_of
from monai_uq.io.fingerprints import FINGERPRINT_KEY, fingerprint, report_id_of
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import input_grid
from monai_uq.prediction.outlines import BoxedProbability
from monai_uq.prediction.probabilities import Probabilities
from monai_uq.prediction.unions import Unions, resolve_unions
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.uncertainty.activation import Activation

VARIANCES = ("aleatoric", "epistemic")
ENTROPIES = ("predictive_entropy", "expected_entropy", "mutual_information")
MAPS = ("prob", *VARIANCES, *ENTROPIES, "samples_spent")
# With more classes, a scan's probabilities take gigabytes.
MAX_SAVED_CLASSES = 16


class Prediction(ABC):
    """Segmentation and maps of one scan, as a model returns them.

    It holds voxels or a surface, and all of its tensors lie on the CPU.

    A model of your own returns one from :meth:`from_probabilities`.

    Attributes:
        image: (C, *spatial), to show beneath it. It has the metadata of the input, and may lie on another grid.
        frame: any tensor (C, *spatial) on the grid of its maps and regions. That is usually the input's.
        regions: its structures, found or not, in the order of their label values.
        names: of those structures by label value, as far as they are known.
        voxel_size: of a voxel of the maps, in the unit of the regions' sizes.
        probabilities: the model's own, or None if it has none for each structure.
        surface: the Gaussian over a mesh or over contours, or None for a model that labels voxels.
        key: what decides its numbers. A calibration holds only for predictions with its own key.
        structures_overlap: whether a voxel can be in two structures.
        nested_values: the label values in each structure that spans several, as an nnU-Net's region does.
        has_fixed_structures: False if its structures are whichever label values this case's label holds.
        image_is_as_stored: whether the order of the image's axes is the file's, and means nothing to the model.
        default_score: what its confidence is made of, unless the user says.
    """

    image: MetaTensor
    frame: MetaTensor
    regions: list[Region]
    names: dict[int, str]
    voxel_size: float
    key: CalibrationKey
    probabilities: Probabilities | None = None
    surface: PlacedSurface | None = None
    structures_overlap = False
    nested_values: Mapping[int, tuple[int, ...]] = {}
    has_fixed_structures = True
    image_is_as_stored = False
    default_score: Score = "pairwise_dice"

    @staticmethod
    def from_probabilities(
        image: MetaTensor,
        samples: Iterable[np.ndarray | torch.Tensor],
        activation: Activation = "softmax",
        labels: Mapping[int, str] | None = None,
    ) -> "Prediction":
        """Return the prediction of one or more samples of probabilities, each (K, *spatial) on the grid of ``image``.

        Args:
            activation: "softmax" if the K classes exclude each other and begin with the background, or "sigmoid".
            labels: the name of each label value. Structure ``s`` has the ``s``-th smallest.
        """
        from monai_uq.prediction.from_samples import predict_from_probabilities

        return predict_from_probabilities(image, samples, activation, labels)

    def __repr__(self) -> str:
        found = [region.name for region in self.regions if region.is_found]
        return f"<Prediction on {' x '.join(map(str, self.shape))} voxels: {', '.join(found) or 'nothing found'}>"

    @cached_property
    def grid(self) -> Grid:
        """The input's shape, affine and units."""
        return input_grid(self.image)

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape of its maps."""
        return tuple(self.frame.shape[1:])

    @property
    def values(self) -> list[int]:
        """The label values of its structures."""
        return [region.value for region in self.regions]

    @cached_property
    def report_id(self) -> int:
        """Nine digits that follow from the scan's voxels. They name it on a page, and seed whatever is drawn of it."""
        image, stored = self.image, Case("", (Path(source_of(self.image)),))
        scan = image.meta.get(FINGERPRINT_KEY) or fingerprint_of(stored) or fingerprint(image)
        return report_id_of(scan)

    @property
    @abstractmethod
    def expected_by_default(self) -> Collection[int]:
        """The label values that every scan is taken to hold, if neither the user nor a calibration says."""

    @property
    @abstractmethod
    def can_draw(self) -> bool:
        """Whether it has plausible outlines."""

    def name_of(self, value: int) -> str:
        return self.names.get(value, f"label {value}")

    @property
    def structure_names(self) -> dict[int, str]:
        """The name of each structure that it predicts or only names, by label value."""
        return {value: self.name_of(value) for value in sorted({*self.names, *self.values} - {0})}

    def structures_of(self, values: Iterable[int]) -> list[Region]:
        """Return the structure of each label value. One that the model does not predict is an empty region."""
        own = {region.value: region for region in self.regions}
        return [own.get(value) or Region("structure", self.name_of(value), (value,), joined(())) for value in values]

    @abstractmethod
    def map(self, name: str) -> MetaTensor | None:
        """Return the map (C, *spatial) of this name, such as "seg", "prob" or "epistemic", or None if it has none."""

    @abstractmethod
    def mean_variances(self) -> dict[str, float]:
        """Return the aleatoric and the epistemic variance, each as one number for the case, or NaN."""

    def unions(self, asked: Unions) -> list[Region]:
        """Return a region for each of the named unions of its structures."""
        resolved = resolve_unions(asked, self.structure_names, self.has_fixed_structures)
        return [self.union(name, values) for name, values in resolved.items()]

    @abstractmethod
    def union(self, name: str, values: tuple[int, ...]) -> Region:
        """Return its structures of these label values as one. Doubt about the borders between them does not count."""

    def lesions(self) -> list[Region]:
        """Return the separate pieces of each structure, the largest first, and then the candidates."""
        return []

    def tempered(self, temperature: float, outline_length: float | None) -> Self:
        """Return it with calibrated probabilities, and with the length over which its outlines' errors are alike."""
        return self

    def boxed_probabilities(self) -> dict[int, BoxedProbability]:
        """Return the probabilities that its outlines are drawn from, by label value. A surface has none."""
        return dict(zip(self.values, self.probabilities.by_structure(), strict=True)) if self.probabilities else {}

    def with_vertices(self, calibration: SurfaceCalibration) -> Self:
        """Return it with the calibrated covariances and regions of a surface's vertices."""
        return self

    @abstractmethod
    def outlines(self, rng: np.random.Generator) -> Iterator[list[Mask]]:
        """Yield plausible outlines without end, each as the masks of its structures; or none, unless it can draw."""

    def as_label(self, masks: Sequence[Mask]) -> MetaTensor:
        """Return an outline in the form of the map "seg"."""
        seg, values = self.map("seg"), self.values
        assert seg is not None
        label = np.zeros(seg.shape, dtype=np.int32)
        # Where structures overlap in one channel, the smaller stays visible.
        for mask in sorted(masks, key=lambda mask: -int(mask.inside.sum())):
            if len(label) > 1:
                label[len(label) - len(values) + values.index(mask.value)][mask.box] = mask.inside
            else:
                label[0][mask.box][mask.inside] = mask.value
        if len(label) > max(len(values), 1):
            label[0] = ~label.any(axis=0)
        return MetaTensor(torch.from_numpy(label), meta=seg.meta)
