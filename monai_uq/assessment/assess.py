"""From a model and a case to its result."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from typing_extensions import Unpack

from monai_uq.assessment.judging import judge
from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError, find_input_error
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.calibration import Calibration, open_calibration
from monai_uq.calibration.degrading import degrade
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.fit import Example, LabelledCase
from monai_uq.cases.case import Case, one_per_rater
from monai_uq.models.keywords import ModelOptions
from monai_uq.models.model import Model, Scan
from monai_uq.models.opening import Openable, open_model
from monai_uq.prediction.comparison import Comparison, Truth
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction


def assess(
    model: Openable,
    image: PathLike | torch.Tensor | np.ndarray | Case,
    calibration: Calibration | PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> CaseResult:
    """Predict one scan and return its :class:`CaseResult`, without writing any file.

    Args:
        model: an opened model, or anything that :func:`open_model` takes.
        image: a file, a DICOM series, or a ``MetaTensor`` (C, *spatial) as it was loaded. A :class:`Case` may also give
            several files as channels, and a label to score the result against.
        calibration: a ``calibration.json`` from :func:`calibrate`. By default any that the weights carry.
        options: any of :class:`Options`, such as ``min_dice``. They hold for this call alone.

    Example:
        >>> result = assess(model, "data/imagesTr/phantom_000.nii.gz", diameter=True)
        >>> print(result)
    """
    assignment = open_model(model, **options).cases_to_predict(image)
    if len(assignment.cases) != 1:
        first = assignment.cases[0]
        phase = "" if first.phase is None else f", phase={first.phase}"
        raise InputError(
            f"{image}: holds {len(assignment.cases)} cases. Give one of them, such as "
            f"Case({first.name!r}, {list(map(str, first.images))}{phase}), or take them all with predict."
        )
    assessor = Assessor.of(assignment.model, calibration)
    try:
        return assessor.assess(assessor.load(assignment.cases[0]))
    except RuntimeError as error:
        # MONAI's transforms bury the message.
        if cause := find_input_error(error):
            raise InputError(str(cause)) from error
        raise


@dataclass(frozen=True)
class Assessor:
    """A model, and the calibration that is applied to it or None. Every interface uses this."""

    model: Model
    calibration: Calibration | None

    @property
    def options(self) -> Options:
        return self.model.options

    @classmethod
    def of(cls, model: Model, calibration: Calibration | PathLike | None = None) -> "Assessor":
        """Take the calibration that is named, or else that of the weights. Refuse what the two cannot give."""
        key, carried = model.calibration_key(), model.calibration
        chosen = carried and carried.fitting(key) if calibration is None else open_calibration(calibration, key)
        asked, num_patients = model.options, chosen.verdicts.num_patients if chosen else 0
        if asked.num_outlines and not model.shows_doubt:
            raise InputError(
                "One hard mask does not say what else the outline might be. Give probabilities or several members, or "
                "leave out num_outlines."
            )
        if asked.margins and carried and not chosen:
            found = "; ".join(carried.differences(key))
            raise InputError(
                f"Margins need a calibration, and that of the weights was made with {found}. Use the settings that it "
                "was made with, calibrate with these, or leave out margins."
            )
        if asked.margins and not (chosen and chosen.margins.depths):
            raise InputError("Margins need a calibration that has them. Run monai-uq calibrate, or leave out margins.")
        if chosen and asked.min_dice is not None and 0 < num_patients < PATIENTS_NEEDED:
            raise InputError(
                f"{chosen.origin}: has {num_patients} patients, but the guarantee of min_dice needs {PATIENTS_NEEDED}. "
                f"Calibrate with {PATIENTS_NEEDED - num_patients} more, or leave out min_dice."
            )
        if chosen and asked.min_dices and chosen.verdicts.limits.by_soft_dice:
            raise InputError(
                f"{chosen.origin}: is of an earlier version, which decides for whole cases only. Calibrate again, or "
                "give min_dice as one number."
            )
        if asked.max_false_share is not None:
            _require_false_share(asked.max_false_share, chosen)
        return cls(model, chosen)

    def load(self, case: Case) -> Scan:
        """Read and preprocess a case. This may run in a loading process."""
        if case.fault:
            raise InputError(case.fault)
        scan = self.model.load(one_per_rater([case])[0])
        return replace(scan, case=case, stored_image=case.read_image() if self.options.measures else None)

    def assess(self, scan: Scan) -> CaseResult:
        prediction = self._predict(scan)
        truths = self._truths(scan, prediction)
        return judge(scan, prediction, self.calibration, self.options, truths, self.model.seed or 0)

    def degraded_examples(self, result: CaseResult, count: int) -> list[Example]:
        """Return what the model makes of so many degraded copies of a labelled scan, if it can take any."""
        # By the scan's voxels, so that neither its name nor the order of the cases changes a calibration.
        rng, examples = np.random.default_rng(result.prediction.report_id), []

        def degraded(image: MetaTensor) -> MetaTensor:
            changed = deepcopy(image)
            changed[...] = torch.from_numpy(degrade(image.cpu().numpy(), rng))
            return changed

        for _ in range(count if self.model.takes_changed_scans else 0):
            copy = self.model.changed(result.scan, degraded)
            prediction = self._predict(copy)
            # A truth is read for the structures of its prediction, and with some postprocessings those may vary.
            is_alike = prediction.values == result.prediction.values
            truths = result.comparison.truths if is_alike else self._truths(copy, prediction)
            examples.append(LabelledCase(result.case, Comparison(prediction, truths), self.options).as_example())
        return examples

    def _predict(self, scan: Scan) -> Prediction:
        prediction = self.model.predict(scan)
        prediction.key = self.model.calibration_key() | prediction.key
        return prediction

    def _truths(self, scan: Scan, prediction: Prediction) -> list[Truth]:
        first = [self.model.truth(scan, prediction)] if scan.case.is_labelled else []
        return first + [self.model.truth_of_case(case, prediction) for case in one_per_rater([scan.case])[1:]]


def _require_false_share(max_false_share: float, calibration: Calibration | None) -> None:
    """Refuse a share of false lesions that the calibration could hold only by keeping nothing of any structure."""
    rules = [own.keeping for own in calibration.lesions.rules.values() if own.keeping] if calibration else []
    if not (calibration and rules):
        raise InputError(
            f"max_false_share needs a calibration in which {MIN_PATIENTS} or more patients have a predicted lesion. "
            "Run monai-uq calibrate, or leave out max_false_share."
        )
    lowest = min(rule.false_shares[-1] for rule in rules)
    if max_false_share < lowest:
        raise InputError(
            f"{calibration.origin}: cannot hold the share of false lesions under {max_false_share:g}, unless it keeps "
            f"none. Give a max_false_share of {math.ceil(100 * lowest) / 100:g} or more, or calibrate on more patients."
        )
