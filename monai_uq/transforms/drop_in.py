"""One transform that adds the maps to a pipeline that has a postprocessing of its own."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

from monai.config import PathLike
from monai.transforms import Transform
from monai.utils import ensure_tuple

from monai_uq.assessment.judging import judge
from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.base.processes import is_one_of_several
from monai_uq.base.settings import CalibrationKey
from monai_uq.calibration.calibration import Calibration, open_calibration
from monai_uq.cases.case import Case, folded
from monai_uq.inferers.network_state import Networks
from monai_uq.io.images import image_stem, source_of
from monai_uq.io.map_files import map_paths
from monai_uq.io.origins import Origin
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import protecting, require_free, writing_case
from monai_uq.models.keywords import parse_labels
from monai_uq.models.model import Scan
from monai_uq.models.pipeline import pipeline_key
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.options import Options
from monai_uq.prediction.own_postprocessing import OwnPostprocessing
from monai_uq.prediction.prediction import MAPS
from monai_uq.prediction.unpacking import find_way_back, follow_pipeline
from monai_uq.uncertainty.result import Reduction
from monai_uq.upstream.untyped import Item, Made
from monai_uq.workflow.case_writer import write_maps
from monai_uq.workflow.ledger import Outcome
from monai_uq.workflow.review_table import ReviewTable
from monai_uq.workflow.shares import Shard, SharedLedger
from monai_uq.workflow.tables import note_case, write_tables


class SaveUncertaintyd(Transform):
    """Transform that runs your postprocessing, and saves the uncertainty maps on the input's grid.

    It adds "row", the case's columns of ``cases.csv``, for the label that the postprocessing saves or returns. Call
    :meth:`write_report` at the end, in every process.

    Args:
        preprocessing: the same transform object that preprocessed the image.
        output_dir: the maps go to ``output_dir/CASE``. By default that of the postprocessing's ``SaveImaged``,
            whose ``data_root_dir`` is followed too.
        postprocessing: your transform of the decollated "pred". Its ``Invertd`` is run without undoing
            ``NormalizeIntensityd``, which would rescale the prediction.
        maps: the names of the maps to save. By default all, and "seg" if there is no postprocessing.
        reduction: how the classes' variances are combined, as in :class:`SoftmaxVarianceDecomposition`.
        orig_key: key of the preprocessed image.
        always_present: the label values whose absence counts as a failure.
        report_names: show the cases' names in ``report.html``.
        cases: the data set's items, so that a file in the way is refused before any prediction.
        labels: name of each label value.
        channel_names: the names of the network's structures, where ``labels`` lacks them.
        calibration: a ``calibration.json`` of this pipeline, which is checked against ``network``.
        min_dice: send a case to review if its Dice may be below this.
        identity: a name for weights that cannot be inspected, such as an ONNX session's.

    Example:
        >>> preprocessing = LoadImaged("image", ensure_channel_first=True)
        >>> loader = DataLoader(Dataset(find_images("data"), preprocessing))
        >>> save = SaveUncertaintyd(preprocessing, "maps")
        >>> SupervisedEvaluator("cpu", loader, network, inferer=inferer, postprocessing=save).run()
        >>> save.write_report()
    """

    def __init__(
        self,
        preprocessing: Callable | None,
        output_dir: PathLike | None = None,
        postprocessing: Callable | None = None,
        maps: Sequence[str] | None = None,
        reduction: Reduction = "summary",
        orig_key: Hashable = "image",
        always_present: Iterable[int] | None = None,
        report_names: bool = False,
        cases: Iterable[object] = (),
        labels: Mapping[int, str] | Sequence[str] | None = None,
        channel_names: Sequence[str] = (),
        calibration: Calibration | PathLike | None = None,
        network: Networks | None = None,
        min_dice: float | None = None,
        identity: str | None = None,
    ) -> None:
        self.preprocessing, self.orig_key, self.reduction = preprocessing, orig_key, reduction
        self.postprocessing = OwnPostprocessing(postprocessing, orig_key)
        self.labels, self.channel_names = parse_labels(labels) if labels else {}, list(channel_names)
        self.maps = ensure_tuple(maps) if maps is not None else (*MAPS, *([] if postprocessing else ["seg"]))
        self.output_dir = self._checked_output_dir(output_dir)
        expected = None if always_present is None else list(always_present)
        self.options = Options(always_present=expected, min_dice=min_dice)
        self.calibration_path, self.network, self.identity = calibration, network, identity
        if calibration is not None and network is None:
            raise InputError("A calibration holds for one network alone. Pass that as network, so that it is checked.")
        self.table = ReviewTable(self.output_dir, report_names)
        self.last_result: CaseResult | None = None
        self.keeps_notes = True
        self._ledger: dict[str, Outcome] = {}
        self._source_of: dict[str, str] = {}
        self._shared = None
        if is_one_of_several():
            self._shared = SharedLedger(self.output_dir, Shard(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
            self._shared.withdraw()
        with self._shared.turn() if self._shared else nullcontext():
            require_free(self.table.planned_tables([]))
        for name in filter(None, map(self.name_of, () if self._shared else cases)):
            require_free(self.planned_files(name), Receipt(self.output_dir, name))

    def __call__(self, data: Item) -> Made:
        if not isinstance(data, Mapping) or not {self.orig_key, "pred"} <= set(data):
            raise InputError(
                f"SaveUncertaintyd takes one case as a dictionary. Pass {{{self.orig_key!r}: the preprocessed image, "
                "'pred': the inferer's output}, both decollated. orig_key names another key for the image."
            )
        image = data[self.orig_key]
        way_back = find_way_back(data, self.preprocessing, self.postprocessing)
        name = self._claim_name(data)
        source = image.meta.get("filename_or_obj")
        scan = Origin(Path(str(source))).claim(self.output_dir, name) if source else []
        key, calibration = self._key_and_calibration
        sampled, label, output = follow_pipeline(data, way_back, self.postprocessing, self.reduction)
        prediction = SampledPrediction(image, sampled, label, self.labels, self.channel_names, key=key)
        if label is not None and "seg" in self.maps and (seg := prediction.map("seg")) is not None:
            # The table then counts the label in that file.
            label = FinalLabel(seg, sampled)
            prediction = SampledPrediction(image, sampled, label, self.labels, self.channel_names, key=key)
        result = self.last_result = judge(Scan(Case(name), image), prediction, calibration, self.options)
        with protecting([source_of(image)]), writing_case(self.output_dir, name, scan):
            write_maps(result.prediction, self.maps, (self.output_dir / name).parent, Path(name).name)
        if self.keeps_notes:
            self._ledger[name], self.last_result = note_case([self.table], result), None
        return {"row": result.row, **output} if isinstance(output, Mapping) else output

    def write_report(self) -> None:
        """Write ``cases.csv``, ``structures.csv`` and ``report.html`` of the cases so far to ``output_dir``."""
        if not self.keeps_notes:
            return
        with self._shared.turn() if self._shared else nullcontext():
            write_tables([self.table], self._shared.merge(self._ledger) if self._shared else self._ledger)

    def planned_files(self, case: str) -> list[Path]:
        return [
            path for name in self.maps for path in map_paths((self.output_dir / case).parent, Path(case).name, name)
        ]

    def name_of(self, item: object) -> str:
        """Return the folder of a case's maps within ``output_dir``, as the postprocessing's own saver names it.

        ``item`` may be loaded or not. The name is empty if neither its "case" nor its image's file is known.
        """
        if not isinstance(item, Mapping):
            return ""
        image = item.get(self.orig_key)
        first = image[0] if isinstance(image, list | tuple) and image else image
        meta = {"filename_or_obj": str(first)} if isinstance(first, str | os.PathLike) else getattr(image, "meta", {})
        if not (self.postprocessing.savers and "filename_or_obj" in meta):
            return str(item.get("case") or image_stem(str(meta.get("filename_or_obj", ""))))
        saver = self.postprocessing.savers[0]
        subject, root = saver.fname_formatter(meta, saver)["subject"], getattr(saver.folder_layout, "data_root_dir", "")
        folder = Path(os.path.relpath(Path(subject).parent, root) if root else "")
        return (folder / image_stem(str(subject))).as_posix()

    @cached_property
    def _key_and_calibration(self) -> tuple[CalibrationKey, Calibration | None]:
        """They are found at the first case, since a bundle loads its weights only when it runs."""
        if self.calibration_path is None or self.network is None:
            return {}, None
        key = pipeline_key(self.network, self.preprocessing, self.postprocessing, self.labels, self.identity)
        return key, open_calibration(self.calibration_path, key)

    def _claim_name(self, item: Item) -> str:
        name, source = self.name_of(item), source_of(item[self.orig_key])
        if Path(name).name in ("", "..") or ("/" in name and not self.postprocessing.savers):
            raise InputError(f'The maps cannot be saved as case {name!r}. Give each item a plain name under "case".')
        if self._source_of.setdefault(folded(name), source) != source:
            raise InputError(
                f"{source}: its maps would overwrite those of {self._source_of[folded(name)]}. Rename one file, or "
                'give each item a name of its own under "case".'
            )
        require_free(self.planned_files(name), Receipt(self.output_dir, name))
        return name

    def _checked_output_dir(self, output_dir: PathLike | None) -> Path:
        unknown = set(self.maps) - {"seg", *MAPS}
        if unknown:
            raise InputError(f"maps names {sorted(unknown)}, but must be among seg, {', '.join(MAPS)}.")
        layouts = [saver.folder_layout for saver in self.postprocessing.savers]
        taken = [postfix for layout in layouts if (postfix := getattr(layout, "postfix", None)) in self.maps]
        if taken:
            raise InputError(f"The postprocessing saves files that end in {taken[0]!r} too. Leave that out of maps.")
        if output_dir is None and not layouts:
            raise InputError("The postprocessing has no SaveImaged to put the maps beside. Pass output_dir.")
        if output_dir is None and (output_dir := getattr(layouts[0], "output_dir", None)) is None:
            raise InputError("The folder_layout of the postprocessing's SaveImaged names no folder. Pass output_dir.")
        folder = Path(str(output_dir))
        if "::" in str(folder):
            raise InputError(f"{folder}: MONAI's configs turn each # into ::. Choose an output_dir without.")
        return folder
