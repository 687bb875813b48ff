"""Short-axis stacks as ACDC lays them out: ``NAME.nii.gz`` beside ``NAME_gt.nii.gz``, in any folders."""

import logging
import re
from pathlib import Path

from monai.config import PathLike

from monai_uq.data.cases import Case, check_unique_names, existing_folder
from monai_uq.data.images import IMAGE_ENDINGS, image_stem, walk_images
from monai_uq.data.markups import MARKUPS_ENDING
from monai_uq.errors import InputError

logger = logging.getLogger(__name__)


def read_short_axis_cases(dataset_dir: PathLike | None) -> list[Case]:
    """The labelled stacks under ``dataset_dir``, or under its ``training`` folder if it has one.

    A stack has a "label", ``NAME_gt.nii.gz``; or "landmarks", which are 3D Slicer's closed curves
    in ``NAME_gt.mrk.json`` or in a folder ``NAME_gt``. Its patient is NAME without any ``_frameNN``.
    """
    cases = _find_stacks(existing_folder(dataset_dir), "training")
    for case in cases:
        truth = Path(case["image"]).with_name(f"{case['case']}_gt")
        endings = {"label": IMAGE_ENDINGS, "landmarks": (MARKUPS_ENDING, "")}
        found = [(key, f"{truth}{end}") for key in endings for end in endings[key] if Path(f"{truth}{end}").exists()]
        if not found:
            raise InputError(f"{case['image']}: has no label {truth.name}.nii.gz beside it. Add it, or move the image.")
        if len(found) > 1:
            raise InputError(f"{found[0][1]} and {found[1][1]}: either could be the truth of the case. Keep one.")
        case.update(found)
        if ("label" in case) != ("label" in cases[0]):
            raise InputError(
                f"{cases[0]['image']} and {case['image']}: one has a label and one has landmarks, whose vertices "
                "would not correspond. Give all cases the same kind."
            )
    return cases


def find_short_axis_images(dataset_dir: PathLike | None) -> list[Case]:
    """The stacks under ``dataset_dir``; of ACDC's root, those in ``testing`` or, if it has none, ``training``."""
    return _find_stacks(existing_folder(dataset_dir), "testing", "training")


def _find_stacks(root: Path, *preferred: str) -> list[Case]:
    folder = next((root / name for name in preferred if (root / name).is_dir()), root)
    stacks = [(image_stem(path), path) for path in walk_images(folder)]
    cases = [
        {"case": name, "patient": re.sub(r"_frame\d+$", "", name), "image": str(path)}
        for name, path in stacks
        if not name.endswith(("_gt", "_4d"))
    ]
    if not cases:
        raise InputError(
            f"{folder}: holds no images ({', '.join(IMAGE_ENDINGS)}) other than *_gt and *_4d. "
            "Give a folder of stacks at one phase each with --dataset_dir."
        )
    logger.info("Found %d stack(s) in %s.", len(cases), folder)
    return check_unique_names(sorted(cases, key=lambda case: case["case"]))
