"""Saving maps so that they overlay their image exactly."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from monai.config import KeysCollection, PathLike
from monai.data import MetaTensor
from monai.transforms import MapTransform

from monai_uq.base.errors import InputError
from monai_uq.cases.case import folded
from monai_uq.io.images import image_stem, source_of
from monai_uq.io.map_files import map_paths, write_map
from monai_uq.io.writer import protecting, writing_case


class SaveMapsd(MapTransform):
    """Write each key to ``output_dir/CASE/CASE_KEY.nii.gz``: labels as integers, every other map as float32.

    CASE is the item's "case" if it has one, otherwise the image's file name without its extension.
    Several channels go along the fourth axis. A case's maps appear together, and replace only earlier outputs of ours.

    Args:
        keys: MetaTensors (K, *spatial), usually after :class:`InvertGeometryd`.
        output_dir: created if need be.
    """

    def __init__(self, keys: KeysCollection, output_dir: PathLike, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.output_dir = output_dir
        self._source_of: dict[str, str] = {}

    def planned_files(self, case: str) -> list[Path]:
        return [path for key in self.keys for path in map_paths(Path(str(self.output_dir)), case, str(key))]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        cases = {key: self._case_of(data, key) for key in self.key_iterator(data)}
        inputs = [source_of(value) for value in data.values() if isinstance(value, MetaTensor)]
        for case in set(cases.values()):
            with protecting(inputs), writing_case(Path(str(self.output_dir)), case):
                for key in (key for key in cases if cases[key] == case):
                    write_map(data[key], Path(str(self.output_dir)), case, str(key))
        return dict(data)

    def _case_of(self, data: Mapping[Hashable, Any], key: Hashable) -> str:
        source = str(getattr(data[key], "meta", {}).get("filename_or_obj", ""))
        case = str(data.get("case") or image_stem(source))
        if not isinstance(data[key], MetaTensor) or case in ("", ".", "..") or Path(case).name != case:
            raise InputError(
                f"{key!r} cannot be saved as case {case!r}: it must be a MetaTensor from a loaded image, "
                'or the item needs a plain name under "case".'
            )
        other = self._source_of.setdefault(folded(case), source)
        if other != source:
            raise InputError(
                f"{source}: its maps would overwrite those of {other}. Rename one file, or give each item "
                'a name of its own under "case".'
            )
        return case
