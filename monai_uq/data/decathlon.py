"""The layout of the Medical Segmentation Decathlon, and plain folders of images."""

import json
import logging
from pathlib import Path
from typing import Any

from monai.config import PathLike

from monai_uq.data.cases import Case, LabelledCases, check_unique_names, existing_folder
from monai_uq.data.images import IMAGE_ENDINGS, image_stem, is_image_file
from monai_uq.errors import InputError

logger = logging.getLogger(__name__)

_EXAMPLE = (
    '{"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "organ"}, '
    '"training": [{"image": "imagesTr/a.nii.gz", "label": "labelsTr/a.nii.gz"}]}'
)


def read_decathlon(dataset_dir: PathLike | None) -> LabelledCases:
    """The labelled cases, channels and classes that ``dataset_dir/dataset.json`` lists."""
    root = existing_folder(dataset_dir)
    path = root / "dataset.json"
    if not path.is_file():
        raise InputError(f"{root}: has no dataset.json. Give the data set's root, or write one like {_EXAMPLE}")
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Mend it, and save it as UTF-8.") from error
    modalities, labels = (_numbered_names(path, description, key) for key in ("modality", "labels"))
    labels = {0: "background"} | labels
    if len(labels) < 2:
        raise InputError(f'{path}: "labels" names the background alone. Add a structure, as in {_EXAMPLE}')
    entries = description.get("training")
    if not entries or not isinstance(entries, list):
        raise InputError(f'{path}: "training" lists no cases. Write it as in {_EXAMPLE}')
    cases = sorted((_case(path, entry) for entry in entries), key=lambda case: case["case"])
    return LabelledCases(root, check_unique_names(cases), list(modalities.values()), labels)


def find_images(dataset_dir: PathLike | None) -> list[Case]:
    """The images in a folder; of a data set's root, those in ``imagesTs`` or, if it has none, ``imagesTr``."""
    root = existing_folder(dataset_dir)
    for folder in (root / "imagesTs", root / "imagesTr", root):
        if paths := sorted(filter(is_image_file, folder.glob("*"))):
            logger.info("Found %d image(s) in %s.", len(paths), folder)
            return check_unique_names([{"case": image_stem(path), "image": str(path)} for path in paths])
    raise InputError(f"{root}: holds no images ({', '.join(IMAGE_ENDINGS)}). Give their folder with --dataset_dir.")


def _numbered_names(path: Path, description: Any, key: str) -> dict[int, str]:
    entry = description.get(key) if isinstance(description, dict) else None
    if not entry or not isinstance(entry, dict) or not all(number.strip().isdecimal() for number in entry):
        raise InputError(f'{path}: "{key}" must map whole numbers to names, as in {_EXAMPLE}')
    return dict(sorted((int(number), str(name)) for number, name in entry.items()))


def _case(path: Path, entry: Any) -> Case:
    files = {}
    for key in ("image", "label"):
        if not isinstance(entry, dict) or not isinstance(entry.get(key), str):
            raise InputError(f'{path}: the "training" entry {entry} has no "{key}" path. Add one, or remove the entry.')
        file = path.parent / entry[key].replace("\\", "/")
        if not file.is_file():
            raise InputError(f"{file}: this {key} is listed in {path}, but missing. Restore it, or remove the entry.")
        files[key] = str(file)
    return {"case": image_stem(files["image"]), **files}
