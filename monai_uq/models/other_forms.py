"""Models in forms that are not opened. Each is recognised, so that the message can say what to do with it."""

import zipfile
from pathlib import Path, PurePosixPath

from monai_uq.base.errors import InputError
from monai_uq.models.nnunet_folder import PLANS

_SAVE_THEM = "and give the folder of what it saves as the model"
_IN_PYTHON = "give that to monai_uq.open_model in Python, with its preprocessing"


def refuse_other_form(path: Path) -> None:
    """Raise an :class:`InputError` if a file or folder is a model that has to be unpacked or run first."""
    cause = _describe_file(path) if path.is_file() else _describe_folder(path)
    if cause:
        raise InputError(f"{path}: {cause}")


def _describe_file(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return f"is an ONNX model. Wrap its session in a function, and {_IN_PYTHON}."
    if not zipfile.is_zipfile(path):
        return ""
    with zipfile.ZipFile(path) as archive:
        members = list(map(PurePosixPath, archive.namelist()))
    if plans := [member for member in members if member.name == PLANS and len(member.parts) > 1]:
        return f"is the archive of an exported nnU-Net. Unzip it, and give its folder {plans[0].parent}."
    if any(member.name == "plans.pkl" for member in members):
        return f"is an archive of nnU-Net v1, and only v2 is opened. Run nnUNet_predict, {_SAVE_THEM}."
    if configs := [member for member in members if member.match("configs/inference.*")]:
        return f"is the archive of a bundle. Unzip it, and give its folder {configs[0].parents[1]}."
    return ""


def _describe_folder(path: Path) -> str:
    if any(path.glob("fold_*/*.model")) or any(path.glob("*/fold_*/*.model")) or any(path.glob("all/*.model")):
        return f"is a model of nnU-Net v1, and only v2 is opened. Run nnUNet_predict for each fold, {_SAVE_THEM}."
    if any(path.glob("configs/hyper_parameters.yaml")) or any(path.glob("*/configs/hyper_parameters.yaml")):
        return (
            "is a model of Auto3DSeg, which predicts through scripts of its own. Run each algorithm's scripts/infer.py "
            f"into a subfolder of one folder, {_SAVE_THEM}."
        )
    return ""
