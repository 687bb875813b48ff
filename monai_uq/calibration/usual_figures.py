"""A cohort's surveys as arrays, with a row for each case and a column for each structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monai_uq.base.findings import Kind
from monai_uq.calibration.usual_range import median_of_known
from monai_uq.prediction.findings import Findings
from monai_uq.prediction.intensities import Look
from monai_uq.prediction.survey import ScanSurvey, StructureSurvey

_NUM_NEIGHBOURS = 8


@dataclass(frozen=True)
class CohortFigures:
    """The measurements (cases, structures) of some scans. They are NaN where a structure was not found.

    Attributes:
        findings: those that each scan gives by itself.
    """

    scans: Sequence[ScanSurvey]
    findings: Sequence[Findings]

    @cached_property
    def names(self) -> dict[int, str]:
        """The name of each structure by label value, in the order of the columns."""
        return dict(sorted({value: name for scan in self.scans for value, name in scan.names.items()}.items()))

    @cached_property
    def values(self) -> list[int]:
        return list(self.names)

    def table(self, figure: Callable[[StructureSurvey], float | None]) -> np.ndarray:
        """Return one figure of every structure."""
        rows = [
            [figure(scan.found[value]) if value in scan.found else None for value in self.values] for scan in self.scans
        ]
        return np.array(rows, dtype=float)

    def looks(self, figure: Callable[[Look], float]) -> np.ndarray:
        """Return one figure of every structure whose intensities could be measured."""
        return self.table(lambda own: figure(own.look) if own.look else None)

    def has(self, *kinds: Kind) -> np.ndarray:
        """Return which structures have a finding of one of these kinds so far."""
        return np.array(
            [[any(own.kind in kinds for own in case.get(value, ())) for value in self.values] for case in self.findings]
        )

    @cached_property
    def is_found(self) -> np.ndarray:
        return np.isfinite(self.table(lambda own: own.size))

    @cached_property
    def log_sizes(self) -> np.ndarray:
        """The logarithms of the sizes of whole structures."""
        return np.where(self.has("cut_off"), np.nan, np.log(self.table(lambda own: own.size or None)))

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The logarithms of the structures' brightness over that of their surroundings."""
        return np.log(self.looks(lambda look: look.inside / look.around))

    @cached_property
    def borders(self) -> np.ndarray:
        """The shares of the structures' outlines beyond which another structure lies."""
        return self.looks(lambda look: look.bordered)

    @cached_property
    def centres(self) -> np.ndarray:
        """(cases, structures, 3) in the world. They are NaN along an axis on which the field of view cuts."""
        centres, is_cut = np.full((*self.is_found.shape, 3), np.nan), self.has("cut_off")
        for case, column in np.argwhere(self.is_found):
            scan = self.scans[case]
            own = scan.found[self.values[column]]
            centres[case, column] = own.centre
            for contact in own.contacts if is_cut[case, column] else ():
                centres[case, column, np.abs(np.array(scan.affine)[:3, contact.axis]).argmax()] = np.nan
        return centres

    @cached_property
    def neighbours(self) -> np.ndarray:
        """The columns (structures, up to 8) of the others that usually lie nearest to each."""
        known = np.array(
            [
                [scan.found[value].centre if value in scan.found else [np.nan] * 3 for value in self.values]
                for scan in self.scans[:: 1 + len(self.scans) // 100]
            ]
        )
        distances = median_of_known(np.linalg.norm(known[:, :, None] - known[:, None], axis=-1))
        distances = np.where(np.eye(len(distances), dtype=bool), np.inf, np.nan_to_num(distances, nan=1e9))
        return np.argsort(distances, axis=1, kind="stable")[:, : min(_NUM_NEIGHBOURS, len(distances) - 1)]
