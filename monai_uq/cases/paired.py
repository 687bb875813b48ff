"""A folder of images beside a folder of labels, or beside one for each rater."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import LABEL_NAMES, Case, log_raters
from monai_uq.cases.folders import scan_at
from monai_uq.cases.names import rater_names
from monai_uq.cases.series import labels_drawn_on, most_trusted, without_other_series
from monai_uq.io.dicom_files import dicom_label_at
from monai_uq.io.images import image_stem
from monai_uq.io.labels import is_label_file

logger = logging.getLogger(__name__)

_IMAGE_FOLDERS = ("images", "imagestr", "imagests")
_LABEL_ENDING = re.compile(rf"[-_ ](?:{'|'.join(LABEL_NAMES)})$", re.IGNORECASE)


@dataclass(frozen=True)
class PairedFolders:
    images: Path
    labels: list[Path]

    def labelled(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases with their labels: a file or a folder of masks of the same name, perhaps with "_mask".

        A DICOM Segmentation or RT Structure Set may have any name, since it refers to its series.
        """
        drawn = [labels_drawn_on(cases, folder) for folder in self.labels]
        of_raters = [
            _labels_by_case(folder) | {name: most_trusted(labels) for name, labels in own.items()}
            for folder, own in zip(self.labels, drawn, strict=True)
        ]
        labelled = []
        for case in without_other_series(cases, set().union(*of_raters)):
            own = [labels[case.name] for labels in of_raters if case.name in labels]
            if not own:
                raise InputError(
                    f"{self.labels[0]}: holds no label for {case.source}. Add one that is named {case.name}. "
                    "The folders of several raters need names like rater_1 or rater_anna."
                )
            for first, *others in own:
                if others:
                    raise InputError(f"{first} and {others[0]}: either could be the label of {case.name}. Keep one.")
            labelled.append(replace(case, labels=tuple(paths[0] for paths in own)))
        for folder, labels in zip(self.labels, of_raters, strict=True):
            if not any(case.name in labels for case in cases):
                raise InputError(
                    f"{folder}: none of its files is named as a case, such as {cases[0].name}. Rename them."
                )
        if len(self.labels) > 1:
            log_raters(self.labels[0].parent, [folder.name for folder in self.labels], labelled)
        unused = sorted(
            path.name for path in _subfolders(self.labels[0].parent).values() if path not in (self.images, *self.labels)
        )
        if unused:
            logger.info("%s: these folders are not used: %s.", self.labels[0].parent, ", ".join(unused[:10]))
        return labelled


def paired_folders(root: Path) -> PairedFolders | None:
    folders = _subfolders(root)
    for images in filter(folders.__contains__, _IMAGE_FOLDERS):
        usual = (images.replace("images", "labels"), "masks", "segmentations")
        plain = next(filter(folders.__contains__, usual), None)
        labels = [folders[name] for name in rater_names(folders, plain)]
        if plain and not labels:
            labels = _rater_folders_in(folders[plain]) or [folders[plain]]
        if labels:
            return PairedFolders(folders[images], labels)
    return None


def _subfolders(root: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in root.glob("*") if path.is_dir() and not path.name.startswith(".")}


def _rater_folders_in(folder: Path) -> list[Path]:
    inner = _subfolders(folder)
    return [inner[name] for name in rater_names(inner)]


def _labels_by_case(folder: Path) -> dict[str, list[Path]]:
    labels = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.is_dir() or is_label_file(path):
            labels[scan_at(path).name].append(path)
        elif dicom_label_at(path):
            labels[image_stem(path)].append(path)
    without_ending = {_LABEL_ENDING.sub("", name): paths for name, paths in labels.items()}
    return without_ending | {f"{name}_0000": paths for name, paths in labels.items()} | labels
