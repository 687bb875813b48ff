"""Data sets with several sequences a case: ISLES 2015, ISLES 2022 (BIDS), and one folder a case."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.data.cases import Case, LabelledCases, check_unique_names, existing_folder
from monai_uq.data.images import IMAGE_ENDINGS, image_stem, walk_images
from monai_uq.errors import InputError

_ISLES_2015 = re.compile(r"(?:VSD|SMIR)\..*\.(?:MR_)?(?P<sequence>[^.]+)\.\d+", re.IGNORECASE)
_BIDS = re.compile(r"(?P<case>(?P<patient>sub-[^_]+)(?:_ses-[^_]+)?)_(?:.*_)?(?P<sequence>[^_]+)")
_LABEL_NAMES = ("ot", "msk", "lesion", "lesions", "label", "labels", "seg", "mask", "gt")
# Labels are drawn on these, so the first that is present gives the grid of the outputs.
_LEADING_SEQUENCES = ("dwi", "flair")


@dataclass
class _Scans:
    """The files of one case, by sequence name in lower case."""

    name: str
    patient: str
    location: Path
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def file(self, names: Sequence[str], what: str, fix: str) -> str:
        paths = [path for name in names for path in self.files.get(name, ())]
        if not paths:
            raise InputError(f"{self.location}: case {self.name} has no {what}, only {', '.join(self.files)}. {fix}")
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]}: either could be the {what} of case {self.name}. {fix}")
        return str(paths[0])

    def case(self, sequences: Sequence[str]) -> Case:
        fix = "Give each case one such file, or train with a list of --sequences that all cases have."
        image = [self.file([name], f"sequence {name!r}", fix) for name in sequences]
        return {"case": self.name, "patient": self.patient, "image": image}


def read_lesion_cases(
    dataset_dir: PathLike | None,
    sequences: str | Sequence[str] | None = None,
    label_name: str | None = None,
    label_value: int = 1,
) -> LabelledCases:
    """The labelled cases under ``dataset_dir``, each with one file a sequence.

    Args:
        sequences: names of the input sequences, in any capitals. Outputs lie on the first one's grid.
            By default every sequence found, led by DWI or FLAIR.
        label_name: name of the label's file, without its extension or the case's name. By default any of
            OT, msk, lesion(s), label(s), seg, mask and gt.
        label_value: the value of lesion voxels.
    """
    root = existing_folder(dataset_dir)
    scans = _find_scans(root)
    label_names = _LABEL_NAMES if label_name is None else (label_name.lower(),)
    if sequences is None:
        found = {name for scan in scans for name in scan.files}.difference(_LABEL_NAMES, label_names)
        channels = sorted(found, key=lambda name: (name not in _LEADING_SEQUENCES, name))
    else:
        channels = [str(name).lower() for name in ensure_tuple(sequences)]
    if not channels:
        raise InputError(f"{root}: holds labels, but no images. Give the folder that holds both with --dataset_dir.")
    fix = "Give a folder whose cases have one label each, and say what the file is called with --label_name."
    cases = [{**scan.case(channels), "label": scan.file(label_names, "label", fix)} for scan in scans]
    return LabelledCases(root, check_unique_names(cases), channels, {0: "background", label_value: "lesion"})


def find_lesion_images(dataset_dir: PathLike | None, sequences: Sequence[str]) -> list[Case]:
    """The cases under ``dataset_dir``, with these sequences in this order. Labels are not needed."""
    channels = [name.lower() for name in sequences]
    return check_unique_names([scan.case(channels) for scan in _find_scans(existing_folder(dataset_dir))])


def _find_scans(root: Path) -> list[_Scans]:
    root = Path(os.path.abspath(root))  # noqa: PTH100 (a link keeps the name that the user gave it)
    scans: dict[str | Path, _Scans] = {}
    for path in walk_images(root):
        stem, folder = image_stem(path), path.parent
        if bids := _BIDS.fullmatch(stem):
            scan = scans.setdefault(bids["case"], _Scans(bids["case"], bids["patient"], folder))
            sequence = bids["sequence"]
        else:
            if isles := _ISLES_2015.fullmatch(stem):
                sequence = isles["sequence"]
                folder = folder.parent if _ISLES_2015.fullmatch(folder.name) else folder
            else:
                sequence = re.sub(rf"^{re.escape(folder.name)}[-_. ]", "", stem, flags=re.IGNORECASE)
            scan = scans.setdefault(folder, _Scans(folder.name, folder.name, folder))
        scan.files[sequence.lower()].append(path)
    if not scans:
        raise InputError(f"{root}: holds no images ({', '.join(IMAGE_ENDINGS)}). Give their folder with --dataset_dir.")
    # Folders of one name, such as each patient's "baseline", are told apart by their parents.
    repeated = {name for name, count in Counter(scan.name for scan in scans.values()).items() if count > 1}
    parents = {scan.location.parent for scan in scans.values() if scan.name in repeated}
    for scan in scans.values():
        if scan.location.parent in parents and (parts := scan.location.relative_to(root).parts):
            scan.name = "_".join(parts)
            scan.patient = scan.name if scan.location.name.isdecimal() else "_".join(parts[:-1]) or scan.name
    return sorted(scans.values(), key=lambda scan: scan.name)
