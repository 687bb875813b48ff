"""The workflow's loop as MONAI evaluators, which fire Ignite's events for users' handlers and metrics."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.config import PathLike
from monai.data import DataLoader, Dataset
from monai.engines import IterationEvents
from monai.transforms import SaveImaged
from torch.utils.data import DistributedSampler

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.base.processes import gather, join_processes_on, require_joined
from monai_uq.base.settings import is_on
from monai_uq.cases.case import Case, as_cases
from monai_uq.models.identity import identity_key, is_unnamed, network_checksum
from monai_uq.models.model import Scan
from monai_uq.models.pipeline import NetworkModel
from monai_uq.models.precision import MixedPrecisionInferer
from monai_uq.prediction.prediction import MAPS
from monai_uq.prediction.way_back import steps_of
from monai_uq.runs.record import RUN_RECORD
from monai_uq.transforms.drop_in import SaveUncertaintyd
from monai_uq.transforms.items import RESULT_KEY
from monai_uq.upstream.engines import OpenEvaluator, handlers_of
from monai_uq.upstream.launch import find_launch
from monai_uq.upstream.untyped import HandedOn, Made
from monai_uq.workflow.batch import Batch
from monai_uq.workflow.case_store import named_paths, run_key
from monai_uq.workflow.plan import Planner
from monai_uq.workflow.record import RunRecord, resolved_settings
from monai_uq.workflow.tasks import Task

logger = logging.getLogger(__name__)


class BatchEvaluator(OpenEvaluator):
    """``SupervisedEvaluator`` that survives failed cases, resumes, and runs in several processes.

    Cases are taken one at a time. If any has failed, ``run`` ends with an :class:`InputError`, after the tables have
    been written. The record is ``output_dir/run.json``.

    Args:
        val_data_loader: of a MONAI ``Dataset`` whose items have a name under "case", or get one from a
            :class:`SaveUncertaintyd` in the postprocessing.
        output_dir: that of the postprocessing.
        resume: keep the cases that an equal run has finished. That needs ``monai.bundle run``, where every setting
            can be seen, and no metric, handler or saver but ours, since others would miss the cases that are kept.
        amp: mixed precision for the network, on a GPU.
        options: those of ``SupervisedEvaluator``.

    Attributes:
        batch: the loop of its latest run.
    """

    batch: Batch

    def __init__(
        self,
        device: torch.device | str,
        val_data_loader: torch.utils.data.DataLoader,
        network: Made,
        output_dir: PathLike,
        resume: bool = True,
        amp: bool = True,
        **options: HandedOn,
    ) -> None:
        super().__init__(torch.device(device), val_data_loader, network, **options)
        self.output_dir, self.resume = Path(str(output_dir)), is_on(resume)
        self.mixed_precision = is_on(amp) and self.state.device.type == "cuda"
        if self.mixed_precision:
            self.inferer = MixedPrecisionInferer(self.inferer, **self.amp_kwargs)
        self._steps: list[object] = list(steps_of(options.get("postprocessing")))
        self._drop_in = next((step for step in self._steps if isinstance(step, SaveUncertaintyd)), None)
        if self._drop_in:
            self._drop_in.keeps_notes = False
        self._launch, self._has_run = find_launch(), False
        # Last of the handlers, so that a run which one of them refuses leaves the folder's record alone.
        self.add_event_handler(Events.STARTED, self._start)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        if self._drop_in:
            join_processes_on(self.state.device)
        require_joined("multi_gpu_inference.json")
        self.batch = self._new_batch()
        if self._launch:
            self.batch.inputs += named_paths(resolved_settings(self._launch))
        self.state.epoch, self.state.max_epochs, self.state.iteration = global_epoch - 1, max(global_epoch, 1), 0
        # One step more, in which the loop ends. A process without cases must still meet the others.
        self.state.epoch_length = len(self.batch.own_cases) + 1
        loader: Made = self.data_loader
        self._case_steps = self.batch.steps_in_this_process(loader.num_workers)
        with self.batch.running(), closing(self._case_steps):
            Engine.run(self, range(self.state.epoch_length), self.state.max_epochs)

    def step(self, batch: int) -> Made:
        next(self._case_steps, None)
        return self.state.output

    def on_event(self, event: object, *args: object, **kwargs: object) -> None:
        if event == Events.COMPLETED:
            self.batch.finish(lambda: self._complete(*args, **kwargs))
        elif event == Events.EPOCH_COMPLETED and self.state.key_metric_name and not all(gather(self.batch.num_done)):
            # A MONAI metric that has seen no case raises, or leaves the other processes waiting for its values.
            logger.warning("The evaluator's metrics are not computed, since a process has finished no case.")
        # _work fires these, so that handlers see only real predictions, and their errors are the case's.
        elif event not in (Events.ITERATION_STARTED, Events.ITERATION_COMPLETED):
            self.call_handlers(event, *args, **kwargs)

    def _new_batch(self) -> Batch:
        loader: Made = self.data_loader
        cases = self._named_cases()
        chosen = range(len(cases)) if isinstance(loader.sampler, DistributedSampler) else sorted(set(loader.sampler))
        tables = [self._drop_in.table] if self._drop_in else []
        own_savers = self._drop_in.postprocessing.savers if self._drop_in else []
        # We cannot tell whether the files of MONAI's saver are still there.
        can_resume = (
            self._can_resume and not own_savers and not any(isinstance(step, SaveImaged) for step in self._steps)
        )
        index_of = {cases[index].name: index for index in chosen}
        return Batch(
            [cases[index] for index in chosen],
            lambda case: loader.collate_fn([loader.dataset[index_of[case.name]]]),
            self._work,
            self.output_dir,
            tables,
            [step for step in self._steps if isinstance(step, Planner)],
            can_resume,
        )

    def _named_cases(self) -> list[Case]:
        cases = list(getattr(getattr(self.data_loader, "dataset", None), "data", ()))
        if self._drop_in and all(isinstance(case, Mapping) for case in cases):
            cases = [
                {"image": item.get(self._drop_in.orig_key), **item, "case": self._drop_in.name_of(item)}
                for item in cases
            ]
        if not cases or not all(
            isinstance(item, Mapping) and isinstance(item.get("case"), str) and item["case"] for item in cases
        ):
            raise InputError('The data loader needs a MONAI Dataset of one or more dictionaries, each named by "case".')
        return as_cases(cases)

    @property
    def _can_resume(self) -> bool:
        """Any handler or metric of the user's would miss the cases that are kept."""
        return self.resume and not handlers_of(self, Events.ITERATION_COMPLETED)

    def _start(self) -> None:
        facts = {"network_sha256": network_checksum(self.network), "mixed_precision": self.mixed_precision}
        record, key = RunRecord(self.output_dir / RUN_RECORD, self._launch, self.state.device, None, **facts), None
        # Outside the runner, or after a first run, code may have changed what the config made.
        if self._launch and self._launch.config_files and not self._has_run:
            made = self._launch.workflow.parser.ref_resolver.resolved_content
            own_ids, identity = [name for name in made if made[name] is self], identity_key(self.network)
            key = None if is_unnamed(identity) else run_key(record, own_ids, identity)
        self._has_run = True
        self.batch.start(record, key)

    def _work(self, scan: Made) -> CaseResult | None:
        self.state.batch = scan.item if isinstance(scan, Scan) else scan
        try:
            self.call_handlers(Events.ITERATION_STARTED)
            result = self._predict(scan)
            self.call_handlers(Events.ITERATION_COMPLETED)
        except Exception:
            self.state.batch = self.state.output = None
            raise
        return result

    def _predict(self, batch: Made) -> CaseResult | None:
        self.supervised_step(batch)
        return self._drop_in.last_result if self._drop_in else None

    def _complete(self, *args: object, **kwargs: object) -> None:
        self.state.metrics.update(self.batch.figures)
        self.call_handlers(Events.COMPLETED, *args, **kwargs)


class TaskEvaluator(BatchEvaluator):
    """The evaluator of our bundles, which runs a :class:`PredictTask`, ``CalibrateTask`` or ``EvaluateTask``.

    Handlers see each case as one decollated item, with its "row", its maps and its label as "seg" and "pred".

    Args:
        dataset: of the cases, with the model's preprocessing.
        resume: as in :class:`BatchEvaluator`.
        options: those of ``SupervisedEvaluator``, such as ``val_handlers`` and ``key_val_metric``.
    """

    def __init__(
        self, task: Task, dataset: Dataset, resume: bool = True, num_workers: int = 0, **options: HandedOn
    ) -> None:
        self.task, model, loader = task, task.model, DataLoader(dataset, num_workers=num_workers)
        if not isinstance(model, NetworkModel):
            raise InputError(f"{type(model).__name__}: has no network for an evaluator. Give it to monai_uq.predict.")
        options |= {"inferer": model.inferer, "decollate": False}
        super().__init__(model.device, loader, model.network, task.output_dir, resume, amp=False, **options)
        self.mixed_precision = model.mixed_precision

    def _new_batch(self) -> Batch:
        loader: Made = self.data_loader
        cases = self._named_cases()
        index_of = {case.name: index for index, case in enumerate(cases)}

        def load(case: Case) -> Scan:
            # The preprocessing takes one label.
            if len(case.labels) > 1:
                return self.task.assessor.load(case)
            item = loader.dataset[index_of[case.name]]
            return Scan(case, item["image"], item)

        return self.task.batch(self.task.select(cases), load, self._work, self._can_resume)

    def _predict(self, batch: Scan) -> CaseResult:
        result = self.task.run(batch)
        item = {**batch.item, "row": result.row, RESULT_KEY: result}
        if handlers_of(self, Events.ITERATION_COMPLETED):
            maps = {name: result.map(name) for name in ("seg", *MAPS)}
            item |= {name: map_ for name, map_ in maps.items() if map_ is not None} | {"pred": maps["seg"]}
        self.state.batch, self.state.output = [batch.item], [item]
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return result
