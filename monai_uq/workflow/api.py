"""Predicting, calibrating and evaluating, with any model."""

from collections.abc import Sequence

from monai.config import PathLike
from typing_extensions import Unpack

from monai_uq.base.errors import InputError, describe_error
from monai_uq.base.processes import join_processes_on
from monai_uq.base.settings import MODEL
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.degrading import NUM_COPIES
from monai_uq.calibration.fit import MARGIN_SHARE
from monai_uq.cases.case import Case
from monai_uq.cases.finder import Images
from monai_uq.cases.series import pick_series
from monai_uq.cases.study_columns import with_study_columns
from monai_uq.models.keywords import ModelOptions
from monai_uq.models.opening import Openable, open_model
from monai_uq.runs.reader import Run
from monai_uq.runs.record import RUN_RECORD
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL
from monai_uq.workflow.case_store import run_key
from monai_uq.workflow.drawn_cases import labelled_data, require_no_gap
from monai_uq.workflow.outcome import FailedCasesError
from monai_uq.workflow.plan import require_free_outputs, require_own_names
from monai_uq.workflow.record import RunRecord
from monai_uq.workflow.shares import Shard
from monai_uq.workflow.tasks import CalibrateTask, EvaluateTask, PredictTask, Task
from monai_uq.workflow.workers.choice import Scheduler, WorkerOptions


def predict(
    model: Openable,
    images: Images,
    output_dir: PathLike,
    calibration: Calibration | PathLike | None = None,
    *,
    formats: str | Sequence[str] = "nifti",
    report_names: bool = False,
    series: str | None = None,
    resume: bool = True,
    jobs: int | None = None,
    scheduler: "Scheduler | None" = None,
    num_workers: int = 0,
    shard: str | None = None,
    dry_run: bool = False,
    **options: Unpack[ModelOptions],
) -> Run:
    """Write each scan's label and uncertainty maps, a table of verdicts and volumes, and a page to review them.

    A case that fails does not stop the others. It gets a row with its error, and the call ends with a
    :class:`FailedCasesError` once the tables are written. That error's ``run`` has the other cases' results.

    Args:
        model: from :func:`open_model`, or anything that it opens with ``options``.
        images: a folder, a CSV list of cases, one image, or several. A list's own columns reach the tables, and it
            may give labels for some cases.
        calibration: a ``calibration.json`` from :func:`calibrate`. By default the one that the weights carry, if any.
        formats: "dicom" adds a DICOM Segmentation and Parametric Maps of each series, and "slicer" a ``.seg.nrrd``.
            The NIfTI maps are always written.
        report_names: show the cases' names on the page, which is then no longer fit to pass on.
        series: of a DICOM study, take only the series with this text in their description.
        resume: keep the cases that an equal run has finished in ``output_dir``.
        jobs: how many cases are worked on side by side, each in a process of its own. By default the number that is
            fastest and fits the memory. That is one on a GPU, and with a measure, transform or function of your own.
        scheduler: runs the cases on a cluster. It is the address or the file of a Dask scheduler, a Dask ``Client``,
            or any ``concurrent.futures.Executor``. Its workers need the same packages, and the files at the same paths.
        num_workers: processes that load the next cases for one job, as a GPU may need.
        shard: "I/N" takes every N-th case, so that N jobs can share one ``output_dir``.
        dry_run: only find the cases and their problems. Nothing is predicted or written.
        options: any of :class:`Options`, such as ``min_dice``. They hold for this call alone.

    Example:
        >>> run = predict(model, "data/imagesTr", "out", calibration)
        >>> print(run.rows[0]["volume_ml_1"], run.rows[0]["decision"], run.rows[0]["reason"])
    """
    workers = WorkerOptions(jobs, scheduler, num_workers)
    assignment = open_model(model, **options).cases_to_predict(images)
    task = PredictTask(assignment.model, output_dir, calibration, report_names, formats)
    cases = with_study_columns(assignment.cases, images, assignment.model.channels, with_labels=True)
    return run_task(task, pick_series(cases, series), resume, workers, shard, dry_run)


def calibrate(
    model: Openable,
    data: PathLike,
    output_dir: PathLike,
    level: float = INTERVAL_LEVEL,
    *,
    confidence: float = CONFIDENCE,
    num_copies: int = NUM_COPIES,
    margin_share: float = MARGIN_SHARE,
    section: str | None = None,
    series: str | None = None,
    resume: bool = True,
    jobs: int | None = None,
    scheduler: "Scheduler | None" = None,
    num_workers: int = 0,
    shard: str | None = None,
    dry_run: bool = False,
    **options: Unpack[ModelOptions],
) -> Run:
    """Fit intervals, a temperature and verdicts on labelled cases that training never saw, in ``calibration.json``.

    Args:
        data: a labelled data set, a CSV list of cases, or a run whose random draw was reviewed.
        level: the share of true sizes that the intervals are to hold. 0.9 needs 16 patients, and 0.95 needs 32.
        confidence: with which this one calibration reaches the level. At 0.5, those levels need 9 and 19 patients.
        num_copies: the degraded copies of each scan that are also predicted, to shape the curve of the expected Dice.
        margin_share: of a structure's voxels that its margins are to hold.
        section: of the split that the weights of our bundles remember. By default their calibration cases, and
            those of patients whom they do not know.

    The other arguments are those of :func:`predict`.

    Example:
        >>> calibration = calibrate(model, "data", "fit", level=0.5).calibration  # 0.9 needs 16 patients
    """
    workers = WorkerOptions(jobs, scheduler, num_workers)
    assignment = open_model(model, **options).cases_to_calibrate(labelled_data(data, output_dir), section)
    require_no_gap(data, assignment.cases)
    task = CalibrateTask(
        assignment.model, output_dir, level, confidence=confidence, num_copies=num_copies, margin_share=margin_share
    )
    cases = with_study_columns(assignment.cases, data, assignment.model.channels)
    return run_task(task, pick_series(cases, series), resume, workers, shard, dry_run)


def evaluate(
    model: Openable,
    data: PathLike,
    output_dir: PathLike,
    calibration: Calibration | PathLike | None = None,
    *,
    section: str = "test",
    formats: str | Sequence[str] = "nifti",
    report_names: bool = False,
    series: str | None = None,
    resume: bool = True,
    jobs: int | None = None,
    scheduler: "Scheduler | None" = None,
    num_workers: int = 0,
    shard: str | None = None,
    dry_run: bool = False,
    **options: Unpack[ModelOptions],
) -> Run:
    """Predict labelled cases, and score their labels, probabilities, confidence and intervals.

    Args:
        data: a labelled data set, a CSV list of cases, or a run whose random draw was reviewed.
        section: of the split that the weights of our bundles remember, or "all". By default their test cases, and
            those of patients whom they do not know.

    The other arguments are those of :func:`predict`.

    Example:
        >>> summary = evaluate(model, "data", "scored").summary
        >>> assert summary["mean_dice_low"] <= summary["mean_dice"] <= summary["mean_dice_high"]
    """
    workers = WorkerOptions(jobs, scheduler, num_workers)
    assignment = open_model(model, **options).cases_to_score(labelled_data(data, output_dir), section)
    task = EvaluateTask(assignment.model, output_dir, calibration, report_names, formats=formats)
    cases = with_study_columns(assignment.cases, data, assignment.model.channels)
    return run_task(task, pick_series(cases, series), resume, workers, shard, dry_run)


def run_task(
    task: Task,
    found: Sequence[Case],
    resume: bool = True,
    workers: WorkerOptions | None = None,
    shard: str | None = None,
    dry_run: bool = False,
) -> Run:
    model, cases, share = task.model, task.select(found), None if shard is None else Shard.parse(shard)
    if dry_run:
        return _dry_run(task, cases[share.index :: share.count] if share else cases, cases)
    join_processes_on(model.device)
    batch = task.batch(cases, task.assessor.load, task.run, resume, share)
    settings = task.settings()
    facts = {
        "model": model.description,
        "network_sha256": settings.pop(MODEL),
        "mixed_precision": model.mixed_precision,
    }
    record = RunRecord(task.output_dir / RUN_RECORD, None, model.device, settings=settings, seed=model.seed, **facts)
    run = Run(task.output_dir, cases)
    try:
        batch.run(model, workers or WorkerOptions(), record, run_key(record, files_are_named=False))
    except FailedCasesError as error:
        error.run = run
        raise
    finally:
        run.rows, run.summary = task.review.rows if isinstance(task, PredictTask) else [], batch.figures
        run.calibration = task.fit.path if isinstance(task, CalibrateTask) else None
    return run


def _dry_run(task: Task, own: list[Case], cases: list[Case]) -> Run:
    problems = {"": task.shortcoming} if task.shortcoming else {}
    for case in own:
        try:
            if case.fault:
                raise InputError(case.fault)
            task.model.check(case)
        except Exception as error:  # A pipeline's own steps may raise anything.
            problems[case.name] = describe_error(error)
    try:
        require_free_outputs(task.output_dir, [case.name for case in cases], task.tables, task.writers)
        if task.writers:
            require_own_names(task.output_dir, cases)
        for table in task.tables:
            table.check(cases)
    except InputError as error:
        problems[""] = str(error)
    run = Run(task.output_dir, own, problems)
    run.rows, run.summary, run.calibration = [], {}, None
    return run
