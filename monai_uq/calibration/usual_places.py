"""Structures that are exchanged, out of place or absent, by where a cohort has them beside their neighbours."""

from collections.abc import Iterator

import numpy as np
from nibabel.affines import apply_affine

from monai_uq.base.findings import Finding
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import (
    MIN_BORDER_SCALE,
    MIN_BRIGHTNESS_SCALE,
    MIN_SIZE_SCALE,
    UsualRange,
    median_of_known,
)
from monai_uq.io.anatomy import is_scattered
from monai_uq.prediction.findings import DIRECTIONS

# In standard deviations. No figure counts for more, so that one wild figure does not hide the others.
_FAR = 5.0
# By how much an exchange of two labels must lower their summed squared scores.
_MIN_GAIN = 20.0
# The least standard deviation of the logarithm of a structure's radius over the cube root of its size.
_MIN_SHAPE_SCALE = 0.03
# Of the scans that have a structure's place in view, so many must hold it for its absence to be a finding.
_USUALLY_PRESENT, _MIN_PRESENT = 0.75, 3


class Arrangement:
    """Where each structure usually lies from its neighbours, and how it usually looks."""

    def __init__(self, cohort: CohortFigures) -> None:
        self.cohort, self._centres = cohort, cohort.centres
        # The short axes of hearts are turned any way in their files, so that only distances compare.
        self._has_directions = np.array([scan.stack_axis is None for scan in cohort.scans])
        self._radii = median_of_known(cohort.table(lambda own: own.radius))
        shapes = np.log(cohort.table(lambda own: own.radius)) - cohort.log_sizes / 3
        brightness = np.log(cohort.looks(lambda look: look.inside / look.scan))
        self._traits = np.stack([cohort.log_sizes, shapes, brightness, cohort.contrasts, cohort.borders], axis=-1)
        least = [MIN_SIZE_SCALE, _MIN_SHAPE_SCALE, MIN_BRIGHTNESS_SCALE, MIN_BRIGHTNESS_SCALE, MIN_BORDER_SCALE]
        self._usual_traits = UsualRange.of(self._traits, np.array(least))
        self._offsets = self._centres[:, :, None] - self._centres[:, cohort.neighbours]
        relations = self._relations(self._offsets, self._has_directions[:, None, None, None])
        min_scales = (self._radii[:, None] + self._radii[cohort.neighbours])[..., None] / 20
        self._usual_relations = UsualRange.of(relations, min_scales)
        # Three scans show where a structure belongs, though not yet how much that varies.
        self._usual_offsets = UsualRange.of(self._offsets, min_scales, _MIN_PRESENT)
        self._scores = self._usual_relations.scores(relations)

    def exchanged(self) -> Iterator[tuple[int, int, Finding]]:
        """Yield the structures that would be usual if they had each other's labels."""
        values, names = self.cohort.values, self.cohort.names
        for case in range(len(self.cohort.scans)):
            order = np.arange(len(values))
            while pair := self._best_exchange(case, order):
                order[list(pair)] = order[list(pair[::-1])]
                for own, other in (pair, pair[::-1]):
                    if self.cohort.is_found[case, own]:
                        detail = f"it lies where {names[values[other]]} belongs, so the labels may be exchanged"
                        yield case, values[own], Finding("wrong_side", detail)

    def misplaced(self) -> Iterator[tuple[int, int, Finding]]:
        """Yield the structures that lie unusually from most of their neighbours."""
        cohort, is_explained = self.cohort, self.cohort.has("wrong_side", "fragments")
        distances = np.fmax.reduce(np.abs(self._scores), axis=-1, initial=np.nan)
        distances[is_explained[:, cohort.neighbours] | is_explained[..., None]] = np.nan
        is_far = (distances > _FAR).sum(axis=-1) > np.isfinite(distances).sum(axis=-1) / 2
        for case, column in np.argwhere(is_far).tolist():
            offsets, usual = self._offsets[case, column], self._usual_offsets.centre[column]
            shift, nearest = median_of_known(offsets - usual), np.nanargmax(distances[case, column] > _FAR)
            beside = cohort.names[cohort.values[cohort.neighbours[column, nearest]]]
            is_steady = np.abs(usual[:, 0]) > 3 * self._usual_offsets.scale[column, :, 0]
            is_crossed = is_steady & (offsets[:, 0] * usual[:, 0] < 0) & self._has_directions[case]
            if is_crossed.any():
                beside = cohort.names[cohort.values[cohort.neighbours[column, is_crossed.argmax()]]]
                finding = Finding("wrong_side", f"the other scans have it on the other side of {beside}")
            elif self._has_directions[case] and cohort.scans[case].is_oriented and not cohort.scans[case].is_flat:
                axis = np.nanargmax(np.abs(shift))
                direction = DIRECTIONS[axis][int(shift[axis] > 0)]
                finding = Finding(
                    "misplaced",
                    f"it lies {abs(shift[axis]):.0f} mm further to the {direction} than is usual beside {beside}",
                )
            else:
                finding = Finding("misplaced", f"it does not lie beside {beside} as in the other scans")
            yield case, cohort.values[column], finding

    def mirrored(self) -> Iterator[tuple[int, int, Finding]]:
        """Yield a cohort's only structure where it lies on the other side of the field of view than it usually does."""
        cohort = self.cohort
        middles = [apply_affine(scan.affine, np.mean(scan.view, axis=1))[0] for scan in cohort.scans]
        if len(cohort.values) == 1 and not is_scattered(cohort.names[cohort.values[0]]):
            across = np.where(self._has_directions, self._centres[:, 0, 0] - middles, np.nan)
            usual = UsualRange.of(across, self._radii[0] / 10)
            is_mirrored = (np.abs(usual.scores(across)) > _FAR) & (np.abs(usual.scores(-across)) < _FAR / 2)
            for case in np.flatnonzero(is_mirrored).tolist():
                yield case, cohort.values[0], Finding("wrong_side", "the other scans have it in their other half")

    def absent(self) -> Iterator[tuple[int, int, Finding]]:
        """Yield the structures that are lacking although their place is in view, where the cohort seldom lacks them."""
        cohort, is_unsound = self.cohort, self.cohort.has("wrong_side", "misplaced")
        for column, (value, name) in enumerate(cohort.names.items()):
            num_found = cohort.is_found[:, column].sum()
            if num_found < _MIN_PRESENT or is_scattered(name):
                continue
            lacking = [
                case
                for case in np.flatnonzero(~cohort.is_found[:, column]).tolist()
                if value in cohort.scans[case].names
            ]
            reasons = {
                case: reason for case in lacking if (reason := self._why_expected(case, column, is_unsound[case]))
            }
            if num_found >= _USUALLY_PRESENT * (num_found + len(reasons) - 1):
                yield from ((case, value, Finding("absent", reason)) for case, reason in reasons.items())

    @staticmethod
    def _relations(offsets: np.ndarray, has_directions: np.ndarray) -> np.ndarray:
        """Return offsets (..., 3) between centres where directions compare, and then their lengths where not."""
        lengths = np.linalg.norm(offsets, axis=-1, keepdims=True)
        return np.concatenate(
            [np.where(has_directions, offsets, np.nan), np.where(has_directions, np.nan, lengths)], -1
        )

    def _strangeness(self, case: int, orders: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the summed squared scores (N,) of one structure in each of N orders (N, structures) of the labels."""
        rows = np.arange(len(orders))
        own, near = orders[rows, columns], orders[rows[:, None], self.cohort.neighbours[columns]]
        offsets = self._centres[case, own][:, None] - self._centres[case, near]
        relations = self._usual_relations.at(columns).scores(self._relations(offsets, self._has_directions[case]))
        traits = self._usual_traits.at(columns).scores(self._traits[case, own])
        of_neighbours = np.nansum(np.minimum(relations**2, _FAR**2), axis=-1)
        counts = np.isfinite(relations).any(axis=-1).sum(axis=-1).clip(min=1)
        return of_neighbours.sum(axis=-1) / counts + np.nansum(np.minimum(traits**2, _FAR**2), axis=-1)

    def _best_exchange(self, case: int, order: np.ndarray) -> tuple[int, int] | None:
        """Return the two columns, still in place in this ``order``, whose exchange explains most, if that is much."""
        columns = np.arange(len(order))
        before = self._strangeness(case, np.tile(order, (len(order), 1)), columns)
        is_free, is_strange = order == columns, before > _MIN_GAIN / 2
        are_candidates = np.triu(np.outer(is_free, is_free) & (is_strange[:, None] | is_strange), 1)
        if not are_candidates.any():
            return None
        firsts, seconds = np.nonzero(are_candidates)
        orders, rows = np.tile(order, (len(firsts), 1)), np.arange(len(firsts))
        orders[rows, firsts], orders[rows, seconds] = seconds, firsts
        after = self._strangeness(case, orders, firsts) + self._strangeness(case, orders, seconds)
        gains = before[firsts] + before[seconds] - after
        # Of a structure that the cohort hardly knows, nothing is strange.
        is_known = np.isfinite(self._usual_traits.centre[:, 0])
        gains[(gains < after) | ~(is_known[firsts] & is_known[seconds])] = 0
        best = gains.argmax()
        return (int(firsts[best]), int(seconds[best])) if gains[best] > _MIN_GAIN else None

    def _why_expected(self, case: int, column: int, is_unsound: np.ndarray) -> str:
        """Say what shows that a scan should hold a structure, or nothing if its place may be out of view."""
        cohort, scan, near = self.cohort, self.cohort.scans[case], self.cohort.neighbours[column]
        if not scan.found or scan.stack_axis is not None:
            fields = [
                np.sort(own.field_mm)
                for own, is_found in zip(cohort.scans, cohort.is_found[:, column], strict=True)
                if is_found
            ]
            is_as_large = (np.sort(scan.field_mm) >= 0.9 * np.percentile(fields, 10, axis=0)).all()
            return "the other scans with such a field of view hold it" if is_as_large or scan.found else ""
        usual = self._usual_offsets.at(column)
        places = np.where(is_unsound[near, None], np.nan, self._centres[case, near] + usual.centre)
        scales = np.where(np.isfinite(places), usual.scale, np.inf)
        if not np.isfinite(places).any(axis=0).all():
            return ""
        # Some of it would show even if its centre lay a little outside.
        margins = (3 * scales.min(axis=0) - self._radii[column] / 2).clip(min=0)
        place = np.average(np.nan_to_num(places), axis=0, weights=scales**-2)
        witness = cohort.names[cohort.values[near[np.isfinite(places).sum(axis=1).argmax()]]]
        return f"its usual place beside {witness} is in view" if scan.holds(place, margins) else ""
