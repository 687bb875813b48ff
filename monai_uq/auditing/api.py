"""The audit of a tool's masks or of a data set's labels."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path

import torch
from monai.config import PathLike

from monai_uq.auditing.learning import Learner, TooFewPatientsError
from monai_uq.auditing.table import AuditTable
from monai_uq.base.errors import InputError
from monai_uq.base.files import claiming
from monai_uq.base.processes import default_device
from monai_uq.calibration.usual_range import MIN_CASES
from monai_uq.cases.case import Case, by_name
from monai_uq.cases.finder import Images, find_labelled_cases
from monai_uq.cases.patients import patient_of
from monai_uq.cases.series import pick_series
from monai_uq.cases.study_columns import with_study_columns
from monai_uq.io.writer import require_free
from monai_uq.models.keywords import parse_labels
from monai_uq.models.model import Assignment, Model
from monai_uq.models.opinion.judged_masks import JudgedMasks, require_one_member
from monai_uq.models.opinion.second_opinion import SecondOpinion, fold_paths
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_folder import SavedFolder
from monai_uq.models.saved_members import Member
from monai_uq.runs.reader import Run
from monai_uq.workflow.api import run_task
from monai_uq.workflow.plan import require_free_outputs, require_own_names
from monai_uq.workflow.tasks import PredictTask
from monai_uq.workflow.workers.choice import Scheduler, WorkerOptions

logger = logging.getLogger(__name__)


def audit(
    data: Images,
    output_dir: PathLike,
    masks: PathLike | None = None,
    *,
    labels: Mapping[int, str] | Sequence[str] | None = None,
    training_minutes: float | None = None,
    second_opinion: PathLike | None = None,
    report_names: bool = False,
    series: str | None = None,
    resume: bool = True,
    jobs: int | None = None,
    scheduler: "Scheduler | None" = None,
    num_workers: int = 0,
    dry_run: bool = False,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> Run:
    """Find the masks or training labels that are probably wrong, with no ground truth.

    No mask is changed.

    Two small networks learn from the masks, each from half of the patients, and judge the other half. Each case gets
    a ``suspicion`` and a map of the ``disagreement``, and each structure an ``agreement`` and its ``findings``.
    Fewer than 10 patients get the findings alone. A case that fails is treated as in :func:`predict`.

    Args:
        data: a labelled data set or a CSV list, whose labels are judged. With ``masks``, any images.
        masks: a folder with some tool's mask of each image, in any form of saved predictions.
        labels: the name of each label value, or names such as ``["liver", "4=tumour"]``. Only these are audited.
        training_minutes: the longest that the networks may take, with the reading of their scans.
        second_opinion: the ``output_dir`` of an earlier audit, whose networks are used instead of new ones.
        resume: keep the networks and the cases that an equal audit has finished in ``output_dir``.
        jobs, scheduler: share out the judging. The networks are trained in this process.
        seed: of the halves and of the training.

    The other arguments are those of :func:`predict`.

    Example:
        >>> run = audit("data", "audited", training_minutes=0.02)
        >>> print(run.table("cases").nlargest(3, "suspicion")[["case", "suspicion", "reason"]])
    """
    if training_minutes is not None and not training_minutes > 0:
        raise InputError(f"training_minutes is {training_minutes}, but must be above 0. Leave it out for no bound.")
    workers = WorkerOptions(jobs, scheduler, num_workers)
    folder, device = Path(output_dir).expanduser(), torch.device(device or default_device())
    if masks is not None and folder.resolve() == Path(masks).expanduser().resolve():
        raise InputError(f"{folder}: holds the masks, which the results would mingle with. Choose another output_dir.")
    names = {} if labels is None else parse_labels(labels)
    assignment = _labels_as_masks(data, names) if masks is None else _masks_of(data, Path(masks).expanduser(), names)
    saved, cases = assignment.model, pick_series(assignment.cases, series)
    assert isinstance(saved, SavedPredictions)
    require_one_member(saved)
    saved.structures = replace(saved.structures, are_chosen=bool(names))
    if dry_run:
        return run_task(AuditTask(saved, AuditTable(folder)), cases, dry_run=True)
    try:
        if second_opinion is None:
            _refuse_before_training(AuditTask(saved, AuditTable(folder)), cases)
            # A scheduler that does not answer is refused before the training.
            with workers.connected(), claiming(folder):
                Learner(saved, cases, folder, device, seed).learn(training_minutes, resume)
        judged = JudgedMasks(saved, SecondOpinion.read(second_opinion or folder, device), bool(names))
        lent = {} if second_opinion is None else _lenders_agreements(judged)
        task = AuditTask(judged, AuditTable(folder, report_names, "", lent, judged.opinion.share_trained))
    except TooFewPatientsError as error:
        logger.warning("%s The cases get their findings alone.", error)
        uncompared = f" Sizes and places are compared only among {MIN_CASES} or more." * (len(cases) < MIN_CASES)
        task = AuditTask(saved, AuditTable(folder, report_names, f"{error}{uncompared}"))
    return run_task(task, cases, resume, workers)


class AuditTask(PredictTask):
    """Predicts as ever, and ranks the cases by suspicion."""

    def __init__(self, model: Model, table: AuditTable) -> None:
        super().__init__(model, table.output_dir)
        self.review, self.tables = table, [table]


def _lenders_agreements(judged: JudgedMasks) -> dict[int, float]:
    """Return each structure's median agreement in the second opinion's own audit, if its tables are still there."""
    with suppress(InputError, KeyError):
        table = Run(judged.opinion.folder).table("structures")
        # A structure that is rightly absent has 1, which says nothing of the networks.
        medians = table[table["agreement"] < 1].groupby("label")["agreement"].median()
        return {value: float(medians[str(own)]) for value, own in judged.learnt_as.items() if str(own) in medians}
    logger.warning(
        "%s: lacks its audit's tables, so these masks are compared with each other alone.", judged.opinion.folder
    )
    return {}


def _refuse_before_training(task: AuditTask, cases: Sequence[Case]) -> None:
    """Refuse now what would otherwise be refused after minutes of training."""
    require_free(fold_paths(task.output_dir))
    require_free_outputs(task.output_dir, [case.name for case in cases], task.tables, task.writers)
    require_own_names(task.output_dir, cases)


def _masks_of(data: Images, masks: Path, names: Mapping[int, str]) -> Assignment:
    if not masks.is_dir():
        raise InputError(f"{masks}: is no folder. Give the folder that holds a mask of each image.")
    if isinstance(data, str | OsPathLike) and Path(data).expanduser().resolve() == masks.resolve():
        raise InputError(f"{masks}: is given as the images and as the masks. Give the scans first, and then --masks.")
    assignment = SavedFolder(masks, names).cases_to_predict(data)
    cases = [replace(case, labels=(), landmarks=None) for case in with_study_columns(assignment.cases, data)]
    return Assignment(assignment.model, cases)


def _labels_as_masks(data: Images, names: Mapping[int, str]) -> Assignment:
    """Return a data set's labels as saved predictions. With several raters, each one's label is a case."""
    try:
        labelled = with_study_columns(find_labelled_cases(data), data)  # type: ignore[arg-type]
    except InputError as error:
        cause = str(error).replace(" with --label_name", " in a CSV list")
        text = f"To audit a tool's masks, give their folder with --masks. Without it, the data needs labels. {cause}"
        raise InputError(text) from error
    cases = by_name([one for case in labelled for one in _of_each_rater(case)])
    paths = {case.name: case.labels[0] for case in cases if case.labels}
    if not paths:
        raise InputError(f"{data}: has no labels of voxels. Give a tool's masks with --masks.")
    source = Path(data if isinstance(data, str | OsPathLike) else next(iter(paths.values()))).expanduser()
    folder = SavedFolder(source, names or cases[0].label_names)
    return folder.assign_members([Member(source, paths)], [replace(case, labels=(), landmarks=None) for case in cases])


def _of_each_rater(case: Case) -> list[Case]:
    if len(case.labels) < 2:
        return [case]
    return [
        replace(case, name=f"{case.name}_rater_{number}", labels=(label,), patient=patient_of(case))
        for number, label in enumerate(case.labels, start=1)
    ]
