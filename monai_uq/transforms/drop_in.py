"""One transform that adds the maps to a pipeline that has a postprocessing of its own."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from monai.transforms import Transform
from monai.utils import ensure_tuple, str2bool

from monai_uq.base.errors import InputError
from monai_uq.io.images import image_stem
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.receipts import Receipt
from monai_uq.io.writer import require_free
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.maps import SOURCE_KEY, label_of
from monai_uq.prediction.own_postprocessing import OwnPostprocessing
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.way_back import HistoryError, WayBackByAffine
from monai_uq.report.review import review_entry, review_paths, write_review
from monai_uq.transforms.inverse import InvertGeometryd
from monai_uq.transforms.maps import UnpackUncertaintyd
from monai_uq.transforms.measures import MeasureCased
from monai_uq.transforms.saving import SaveMapsd
from monai_uq.uncertainty.result import Reduction

_MAPS = (
    "prob",
    "aleatoric",
    "epistemic",
    "predictive_entropy",
    "expected_entropy",
    "mutual_information",
    "samples_spent",
)


class SaveUncertaintyd(Transform):
    """Run the pipeline's own postprocessing on a decollated "pred", and save its maps on the input's grid.

    It adds "row" as :class:`MeasureCased` does, for the label that the postprocessing saves or returns. Call
    :meth:`write_report` at the end.

    Args:
        preprocessing: the very object that preprocessed the image.
        output_dir: the maps go to ``output_dir/CASE``. By default that of the postprocessing's ``SaveImaged``,
            whose ``data_root_dir`` is followed too.
        postprocessing: runs as it would without maps, except that its ``Invertd`` leaves ``NormalizeIntensityd``
            alone: undoing that rescales the prediction. It is not changed itself.
        maps: which to save. By default all that the inferer made, and "seg" if there is no postprocessing.
        reduction: as in :class:`UnpackUncertaintyd`.
        orig_key: key of the preprocessed image.
        always_present: the label values that every scan holds, whose confidence is 0 if they are not found.
        report_names: show the cases' names on the page, which is then no longer fit to pass on.
        cases: the data set's items. Given them, it refuses a file that is in the way before the first prediction.
    """

    def __init__(
        self,
        preprocessing: Callable | None,
        output_dir: PathLike | None = None,
        postprocessing: Callable | None = None,
        maps: Sequence[str] | None = None,
        reduction: Reduction = "summary",
        orig_key: Hashable = "image",
        always_present: Iterable[int] = (),
        report_names: bool = False,
        cases: Iterable[Any] = (),
    ) -> None:
        self.preprocessing, self.orig_key = preprocessing, orig_key
        self.postprocessing = OwnPostprocessing(postprocessing, orig_key)
        self.maps = ensure_tuple(maps) if maps is not None else (*_MAPS, *([] if postprocessing else ["seg"]))
        if unknown := set(self.maps) - {"seg", *_MAPS}:
            raise InputError(f"maps names {sorted(unknown)}, but must be among seg, {', '.join(_MAPS)}.")
        layouts = [saver.folder_layout for saver in self.postprocessing.savers]
        if taken := {getattr(layout, "postfix", None) for layout in layouts}.intersection(self.maps):
            raise InputError(f"The postprocessing saves files that end in {taken} too. Leave that out of maps.")
        if output_dir is None and not layouts:
            raise InputError("The postprocessing has no SaveImaged to put the maps beside. Pass output_dir.")
        self.output_dir = Path(str(layouts[0].output_dir if output_dir is None else output_dir))
        if "::" in str(self.output_dir):
            raise InputError(f"{self.output_dir}: MONAI's configs turn each # into ::. Choose an output_dir without.")
        self.data_root_dir = getattr(layouts[0], "data_root_dir", "") if layouts else ""
        self.unpack = UnpackUncertaintyd(reduction=reduction)
        inverted = [name for name in _MAPS if name in (*self.maps, "aleatoric", "epistemic")]
        self.invert = InvertGeometryd(inverted, preprocessing, orig_key, allow_missing_keys=True)  # type: ignore[arg-type]
        self.savers: dict[Path, SaveMapsd] = {}
        self.measure = MeasureCased(ignore_empty=True, always_present=always_present)
        self.report_names = str2bool(str(report_names))
        self.entries: dict[str, dict[str, Any]] = {}
        require_free(review_paths(self.output_dir))
        for case in cases:
            if isinstance(case, Mapping) and isinstance(ensure_tuple(case.get(orig_key))[0], str | os.PathLike):
                self._require_free(*self._place(case, {"filename_or_obj": str(ensure_tuple(case[orig_key])[0])}))

    def __call__(self, data: Mapping[Hashable, Any]) -> Any:
        unpacked = self.unpack(data)
        maps = self._inverted(unpacked)
        sampled = maps[SAMPLED_KEY]
        saver, case = self._place(data, data[self.orig_key].meta)
        self._require_free(saver, case)
        output, theirs = self.postprocessing({**data, "pred": unpacked["pred"]})
        if theirs is None:
            prob = maps["prob"] if "prob" in self.maps else sampled.way_back.move(maps["prob"], sampled.activation)
            theirs = label_of(prob)
        label = FinalLabel(theirs, sampled, self.postprocessing.inverts)
        if "seg" in self.maps:
            maps["seg"] = label.on_input_grid()
            maps["seg"].meta[SOURCE_KEY] = sampled.source
            label = FinalLabel(maps["seg"], sampled)
        measured = self.measure.of_label(label, maps)
        saver(maps | {"case": case})
        shown = sampled.way_back.resample(data[self.orig_key].as_tensor()[:1])
        name = (Path(saver.output_dir) / case).relative_to(self.output_dir).as_posix()
        self.entries[name] = review_entry(measured, shown, label.outlines())
        return {"row": measured["row"], **output} if isinstance(output, Mapping) else output

    def write_report(self) -> None:
        """Write ``cases.csv`` and ``report.html`` of the cases so far to ``output_dir``."""
        write_review(dict(sorted(self.entries.items())), {}, {}, self.output_dir, self.report_names)

    def _inverted(self, item: dict[Hashable, Any]) -> dict[Hashable, Any]:
        try:
            return self.invert(item)
        except HistoryError:
            image = item[self.orig_key]
            # Only a pipeline that places its own labels by the affine vouches for that affine.
            if not self.postprocessing.places_by_affine or np.allclose(affine_of(image), loaded_affine(image)):
                raise
            return self.invert.along(WayBackByAffine(None, item, self.orig_key), item)

    def _place(self, item: Mapping[Hashable, Any], meta: Mapping[str, Any]) -> tuple[SaveMapsd, str]:
        """What saves this case's maps, and its name there. Both follow the postprocessing's own saver."""
        folder, case = self.output_dir, item.get("case") or image_stem(str(meta.get("filename_or_obj", "")))
        if self.postprocessing.savers and "filename_or_obj" in meta:
            theirs = self.postprocessing.savers[0]
            subject = theirs.fname_formatter(meta, theirs)["subject"]
            case = image_stem(str(subject))
            if self.data_root_dir:
                folder /= os.path.relpath(Path(subject).parent, self.data_root_dir)
        return self.savers.setdefault(folder, SaveMapsd(self.maps, folder, allow_missing_keys=True)), str(case)

    def _require_free(self, saver: SaveMapsd, case: str) -> None:
        if case:
            require_free(saver.planned_files(case), Receipt(Path(saver.output_dir), case))
