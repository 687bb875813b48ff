"""Training a second opinion on a cohort's own masks, in two halves of its patients."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq._version import __version__
from monai_uq.auditing.patches import Example
from monai_uq.auditing.planning import Glance, Schedule, make_plan
from monai_uq.auditing.training import Pace, train_network
from monai_uq.base.errors import InputError
from monai_uq.base.plain import to_plain
from monai_uq.base.regions import Voxels
from monai_uq.base.settings import digest
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient, patient_of
from monai_uq.io.segments import as_label_values
from monai_uq.models.opinion.plan import OpinionPlan
from monai_uq.models.opinion.second_opinion import (
    BUNDLE,
    NUM_FOLDS,
    PATIENTS,
    Fold,
    FoldSettings,
    fold_paths,
    scan_sign,
)
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_forms import read_masks
from monai_uq.training.weights import ModelSpec, save_weights
from monai_uq.workflow.case_store import CaseStore

logger = logging.getLogger(__name__)

MIN_PATIENTS = 10
_MIN_SCANS, _MAX_NAMED = 3, 5
# The plan is made from so many scans, or from fewer if they are large.
_NUM_GLANCES, _MAX_GLANCED_VOXELS = 6, 150 * 10**6
# Judging a scan and writing its files takes about this many times as long as reading it.
_JUDGING_OVER_READING = 8
# A network learns from no more than this. Its schedule is too short to gain from more, and the voxels take 1 GB.
_MAX_EXAMPLES, _MAX_VOXELS = 300, 250 * 10**6
# Of a bounded time, what the first look at the cohort may take, and what the reading of a network's scans may.
_GLANCING_SHARE, _READING_SHARE = 0.1, 0.4
# A class that lies in a structure by less than this share only touches it.
_MIN_SHARE = 0.05


class TooFewPatientsError(InputError):
    """The cohort cannot train a second opinion. The message says why."""


@dataclass
class _Lesson:
    """What one network learns from.

    Attributes:
        overlaps: (structures, classes), the voxels of each class that lie in each structure.
    """

    overlaps: np.ndarray
    examples: list[Example] = field(default_factory=list)
    scans: list[str] = field(default_factory=list)

    @property
    def shares(self) -> list[dict[int, float]]:
        """For each structure, the share of each class that lies in it."""
        sizes = np.pad(self.overlaps.diagonal(1), (1, 0), constant_values=1).clip(min=1)
        return [
            {int(index): float(row[index]) for index in np.flatnonzero(row > _MIN_SHARE)}
            for row in self.overlaps / sizes
        ]


class Learner:
    """Writes the weights of a second opinion to ``output_dir``. A case that cannot be read is passed over.

    Args:
        saved: the model of the masks, and ``cases`` the cohort with its masks as predictions.
    """

    def __init__(
        self, saved: SavedPredictions, cases: Sequence[Case], output_dir: Path, device: torch.device, seed: int
    ) -> None:
        self.saved, self.output_dir, self.device, self.seed = saved, output_dir, device, seed
        self.cases, self.names = [case for case in cases if not case.fault], dict(saved.structures.names)
        self._passed_over = set[str]()
        for case in (case for case in cases if case.fault):
            self._pass_over(case, str(case.fault))

    def learn(self, minutes: float | None = None, resume: bool = True) -> None:
        """Train each network that an equal audit has not finished, all within so many ``minutes``."""
        start, seconds = time.monotonic(), 60 * (minutes or math.inf)
        halves, cohort = self._halves(), self._checksum(minutes)
        seen, planned = set[str](), None
        for number, (path, cases) in enumerate(zip(fold_paths(self.output_dir), halves, strict=True)):
            if kept := resume and _finished(path, cohort):
                logger.info("Network %d of %d is kept from an earlier run.", number + 1, NUM_FOLDS)
                seen.update(kept.settings.scans)
                continue
            planned = planned or self._plan(halves, start + _GLANCING_SHARE * seconds)
            (plan, schedule), now, num_left = planned, time.monotonic(), NUM_FOLDS - number
            allowed = (start + seconds - now) / num_left
            lesson = self._read(cases, plan, cohort, seen, now + _READING_SHARE * allowed)
            text = "Network %d of %d learns from %d scans, in %dD."
            logger.info(text, number + 1, NUM_FOLDS, len(lesson.examples), plan.spatial_dims)
            pace = Pace(schedule.steps, now + allowed, num_left)
            network = train_network(
                lesson.examples, plan, schedule, len(self.names), pace, self.device, self.seed + number
            )
            settings = to_plain(FoldSettings(plan, cohort, sorted(lesson.scans), lesson.shares, pace.share_taken))
            assert isinstance(settings, dict)
            patients = {PATIENTS: sorted(set(map(patient_of, cases)))}
            save_weights(network, ModelSpec(BUNDLE, [], self.names, settings, patients, kind="custom"), path)

    def _halves(self) -> list[list[Case]]:
        """Deal out the patients at random. Each half lists one scan of every patient before anyone's second."""
        patients = group_by_patient(self.cases, reads_scans=False)
        if len(patients) < MIN_PATIENTS:
            raise TooFewPatientsError(
                f"A second opinion needs the masks of {MIN_PATIENTS} patients, and this cohort has {len(patients)}."
            )
        drawn = [patients[index] for index in np.random.default_rng(self.seed).permutation(len(patients))]
        return [_in_turns(drawn[number::NUM_FOLDS]) for number in range(NUM_FOLDS)]

    def _checksum(self, minutes: float | None) -> str:
        store = CaseStore(self.output_dir)
        store.key = digest([__version__, self.names, self.seed, minutes])
        return digest([store.case_key(case) for case in self.cases])

    def _readable(self, cases: Sequence[Case]) -> Iterator[tuple[MetaTensor, Voxels]]:
        for case in cases:
            try:
                image = case.read_image()
                first = MetaTensor(image.as_tensor()[:1], meta=image.meta)
                masks = read_masks(case.predictions[0], self.saved.forms[0], first, self.saved.structures)
            except (InputError, OSError) as error:
                self._pass_over(case, str(error))
            else:
                yield image, masks

    def _pass_over(self, case: Case, cause: str) -> None:
        """Name the first few bad cases now, and not only in their rows after the training."""
        if case.name not in self._passed_over and len(self._passed_over) < _MAX_NAMED:
            logger.warning("The training goes on without %s. %s", case.name, cause)
        self._passed_over.add(case.name)

    def _plan(self, halves: Sequence[Sequence[Case]], deadline: float) -> tuple[OpinionPlan, Schedule]:
        glances, start = [], time.monotonic()
        for image, masks in islice(self._readable(_in_turns(halves)), _NUM_GLANCES):
            glances.append(Glance.of(image, masks))
            if time.monotonic() > deadline or sum(glance.shape.prod() for glance in glances) > _MAX_GLANCED_VOXELS:
                break
        if not glances:
            raise TooFewPatientsError("There is no second opinion, since no scan and its mask could be read.")
        minutes = (time.monotonic() - start) / len(glances) * len(self.cases) / 60
        text = "Reading the %d scans will take about %d minute(s), and judging them after the training about %d."
        logger.info(text, len(self.cases), math.ceil(minutes), math.ceil(_JUDGING_OVER_READING * minutes))
        return make_plan(glances, len(self.names))

    def _read(self, cases: Sequence[Case], plan: OpinionPlan, cohort: str, seen: set[str], deadline: float) -> _Lesson:
        """Read a network's scans. One that is ``seen`` already, under any name, is left to the network that has it."""
        count = len(self.names)
        lesson, num_voxels = _Lesson(np.zeros((count, count + 1))), 0
        for image, masks in self._readable(cases):
            sign = scan_sign(image, cohort)
            if sign in seen:
                continue
            try:
                grid, slices = plan.prepare(image)
            except InputError:
                continue
            by_class = {index: masks[value] for index, value in enumerate(self.names, start=1) if value in masks}
            classes = as_label_values(by_class, image.shape[1:])
            for index, voxels in by_class.items():
                lesson.overlaps[index - 1] += np.bincount(classes.ravel()[voxels], minlength=count + 1)
            lesson.examples.append(Example(slices.half(), torch.from_numpy(grid.take_label(classes)).short()))
            lesson.scans.append(sign)
            num_voxels += slices.numel()
            is_enough = len(lesson.scans) >= _MAX_EXAMPLES or num_voxels > _MAX_VOXELS or time.monotonic() > deadline
            if is_enough and len(set(lesson.scans)) >= _MIN_SCANS:
                break
        if len(set(lesson.scans)) < _MIN_SCANS:
            raise TooFewPatientsError(
                f"A second opinion needs the masks of {MIN_PATIENTS} patients, and too few of this cohort's scans "
                "could be read, or differ from each other."
            )
        seen.update(lesson.scans)
        return lesson


def _finished(path: Path, cohort: str) -> Fold | None:
    """Return the network in a file, if it was trained on this cohort."""
    with suppress(InputError):
        fold = Fold.read(path)
        return fold if fold.settings.cohort == cohort else None
    return None


def _in_turns(groups: Sequence[Sequence[Case]]) -> list[Case]:
    """Return the first case of each group, then the second of each, and so on."""
    return [case for case in chain(*zip_longest(*groups)) if case is not None]
