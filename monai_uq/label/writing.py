"""Writing an app's folder, and reading its ``app.json``. This needs no MONAI Label."""

import contextlib
import io
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from typing_extensions import Unpack

from monai_uq.base.errors import InputError
from monai_uq.calibration.calibration import Calibration, open_calibration
from monai_uq.cases.descriptions import description_in
from monai_uq.label.prediction import BANDS
from monai_uq.label.served import ServedBundle, ServedFolder, ServedModel
from monai_uq.models.bundle_configs import BundleConfigs, is_bundle
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.keywords import OpeningOptions, parse_labels
from monai_uq.models.model import Model
from monai_uq.models.saved_members import described_structures
from monai_uq.overlay.writing import write_overlay
from monai_uq.prediction.options import GivenOptions
from monai_uq.training.weights import load_weights

_MAIN = '''"""MONAI Label starts the app that it finds here. app.json names the model and its labels."""

from monai_uq.label.app import UncertaintyApp

__all__ = ["UncertaintyApp"]
'''
# Slicer leaves the first three out of a submission.
_RESERVED = ("background", "foreground_scribbles", "background_scribbles", *BANDS)
_WEIGHT_ENDINGS = (".pt", ".pth", ".ts")
FORMAT_VERSION = 2
SETTINGS = "app.json"


class _ServingOptions(GivenOptions, total=False):
    identity: str | None
    folds: Sequence[int | str] | None
    mirror: bool | None
    num_samples: int | None
    tolerance: float | None


def write_app(
    folder: Path,
    model: str = "hippocampus_uq",
    checkpoint: Path | Sequence[Path] | None = None,
    untrained: bool = False,
    labels: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
    overlay: Path | None = None,
    calibration: Path | None = None,
    **given: Unpack[_ServingOptions],
) -> ServedModel:
    """Write an app for ``model``, which is one of our names or a folder. The arguments are the command's.

    Args:
        given: options of ``open_model``, as JSON values. None is not given.
    """
    folder = folder.expanduser().resolve()
    source = bundle_path(model) if model in list_bundles() else Path(model).expanduser().resolve()
    if not source.is_dir():
        raise InputError(f"{model}: is neither a model's folder nor one of {', '.join(list_bundles())}.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already, and may hold trained weights. Choose a new or empty folder.")
    if folder.is_relative_to(source) or "#" in f"{folder}{source.name}":
        raise InputError(f"{folder}: lies inside the model, or has a # that MONAI would misread. Choose another.")
    checkpoints = [checkpoint] if isinstance(checkpoint, Path) else list(checkpoint or ())
    options = cast(OpeningOptions, {name: value for name, value in given.items() if value is not None})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        app = Path(scratch) / "app"
        app.mkdir()
        served: ServedModel
        if is_bundle(source) and (untrained or _has_one_weights_file(source, checkpoints)):
            served = ServedBundle(app, source.name, {}, None, options=options)
            served = _copy_bundle(served, source, next(iter(checkpoints), None), untrained, labels, channels, overlay)
        elif untrained or channels or overlay:
            raise InputError(
                f"{source}: is served as it is, and not trained. Leave out --untrained, --channels and --overlay."
            )
        else:
            served = _refer_to(ServedFolder(app, source.name, {}, source, options=options), checkpoints, labels)
        if calibration:
            _read_calibration(served, calibration).write(served.given_calibration)
        write_settings(served)
        (app / "main.py").write_text(_MAIN, encoding="utf-8")
        if folder.exists():
            folder.rmdir()
        app.rename(folder)
    return replace(served, folder=folder)


def describe_start(served: ServedModel, studies: str, port: int) -> str:
    """Return a text that ends in the command to start the app. ``studies`` is a folder or a store's address."""
    is_archive = studies.startswith(("http://", "https://"))
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", str(served.folder)]
    command += ["--studies", studies if is_archive else str(Path(studies).expanduser().resolve())]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    if is_archive:
        # By itself, MONAI Label takes only CT.
        command += ["--conf", "modality", "CT,MR,PT"]
    state = served.why_no_training if served.is_ready else "It has no weights yet: label a few cases, then train."
    summary = f"Wrote {served.folder}, which serves {served.name} with the segments {', '.join(served.segments)}."
    return (
        f"{summary} {state}".rstrip()
        + f"\nIt takes its images from {studies}. With MONAI Label installed, start it with:\n\n{shlex.join(command)}"
    )


def describe_bundle(
    served: ServedBundle, labels: Sequence[str] | None = None, channels: Sequence[str] | None = None
) -> ServedBundle:
    """Return ``served`` with its labels and channels: those of its weights, those given, or those of its metadata."""
    configs = BundleConfigs(served.root)
    if not configs.is_ours:
        if channels:
            raise InputError(f"{served.root}: its own config fixes its channels. Leave out --channels.")
        return replace(served, labels=_parse_labels(labels) if labels else _stated_labels(configs))
    if served.weights.exists():
        if labels or channels:
            raise InputError(f"{served.weights}: fixes the labels and channels. For others, add --untrained.")
        configs.set_value("checkpoint", served.weights)
        spec = configs.build_id("spec")
        return replace(served, labels=dict(spec.labels), channels=list(spec.channels))
    channels = channels or list(configs.tensor_format("inputs")["channel_def"].values())
    return replace(served, labels=_parse_labels(labels) if labels else _stated_labels(configs), channels=list(channels))


def _has_one_weights_file(bundle: Path, checkpoints: Sequence[Path]) -> bool:
    """Return whether ``models/model.pt`` can be all its weights, as a training needs."""
    if checkpoints:
        return len(checkpoints) == 1 and not checkpoints[0].is_dir()
    stored = [path.name for path in bundle.glob("models/*") if path.suffix in _WEIGHT_ENDINGS]
    return "model.pt" in stored or not stored


def _refer_to(served: ServedFolder, checkpoints: Sequence[Path], labels: Sequence[str] | None) -> ServedFolder:
    """Return ``served`` with its options and labels."""
    if checkpoints:
        served.options["checkpoint"] = [str(path.expanduser().absolute()) for path in checkpoints]
    if labels:
        served.options["labels"] = labels
    opened = served.open()
    if labels:
        return replace(served, labels=_parse_labels(labels))
    if isinstance(opened, Model):
        known = dict(opened.labels) or _stated_labels(BundleConfigs(served.path))
    else:
        # The viewer needs every structure at its start, and one case's predictions may lack some.
        described = [path for path in (served.path, *sorted(served.path.iterdir())) if description_in(path).is_file()]
        if not described:
            raise InputError(f"{served.path}: has no dataset.json to name its structures. Name them with --labels.")
        known = described_structures(described[0])[0]
    return replace(served, labels=_parse_labels([f"{value}={name}" for value, name in known.items() if value]))


def _read_calibration(served: ServedModel, path: Path) -> Calibration:
    """Refuse another model's."""
    if not served.is_ready:
        raise InputError(f"{path}: cannot be the calibration of a model without weights. Leave it out.")
    opened = served.open()
    if isinstance(opened, Model):
        return open_calibration(path, opened.calibration_key())
    # The members of saved predictions show only beside a case, so they are compared when one is served.
    calibration = Calibration.read(path)
    if calibration.key.get("source") != "saved":
        raise InputError(f"{path}: is not the calibration of saved predictions. Calibrate them, or leave it out.")
    return calibration


def _copy_bundle(
    served: ServedBundle,
    source: Path,
    checkpoint: Path | None,
    untrained: bool,
    labels: Sequence[str] | None,
    channels: Sequence[str] | None,
    overlay: Path | None,
) -> ServedBundle:
    missing = [path for path in (checkpoint, overlay) if path and not path.is_file()]
    if missing:
        raise InputError(f"{missing[0]}: no such file. Check the path.")
    of_nnunet = sorted(served.options.keys() & {"folds", "mirror"})
    if of_nnunet:
        raise InputError(f"{source}: is a bundle, for which {of_nnunet[0]} has no meaning. Leave it out.")
    ignore = shutil.ignore_patterns(".*", "__pycache__", *(["model.pt"] if untrained else []))
    shutil.copytree(source, served.root, ignore=ignore, copy_function=shutil.copyfile)
    served.weights.parent.mkdir(exist_ok=True)
    if checkpoint:
        shutil.copyfile(checkpoint, served.weights)
    try:
        return _complete(served, labels, channels, overlay)
    except InputError as error:
        message = str(error).replace(str(served.weights), str(checkpoint or served.weights))
        raise InputError(message.replace(str(served.root), str(source))) from error


def _complete(
    served: ServedBundle, labels: Sequence[str] | None, channels: Sequence[str] | None, overlay: Path | None
) -> ServedBundle:
    served = describe_bundle(served, labels, channels)
    if not served.weights.exists() and not served.config_files("train"):
        raise InputError(f"{served.root}: has neither models/model.pt nor a training config. Pass --checkpoint.")
    inference = served.folder / "inference.json"
    if overlay:
        shutil.copyfile(overlay, inference)
    elif served.is_ours:
        inference.write_text("{}\n", encoding="utf-8")
    else:
        with contextlib.redirect_stdout(io.StringIO()) as findings:
            write_overlay(served.root, inference)
        print(findings.getvalue().partition("\nWrote ")[0].replace(str(served.root), served.name), end="\n\n")
    parser = served.parser("inference")
    if not served.is_ours and "uq_inferer" not in parser:
        raise InputError(f"{overlay}: adds no uncertainty to {served.root}. Write it with monai-uq overlay.")
    if not served.is_ours and served.weights.exists():
        load_weights(BundleConfigs(served.root).build("network"), served.weights)
    (served.folder / "train.json").write_text("{}\n", encoding="utf-8")
    return served


def _parse_labels(entries: Sequence[str]) -> dict[int, str]:
    return parse_labels(entries, _RESERVED)


def _stated_labels(configs: BundleConfigs) -> dict[int, str]:
    names = {str(key): str(name) for key, name in configs.tensor_format("outputs").get("channel_def", {}).items()}
    if list(names) == ["0"] and names["0"].casefold() != "background":
        return _parse_labels([names["0"]])
    if names.pop("0", "background").casefold() != "background" or not names or not all(map(str.isdecimal, names)):
        raise InputError(
            f"{configs.root}: its metadata does not name the label values. Name them, as in --labels liver tumour, "
            "or --labels 1=necrosis 2=oedema 4=enhancing."
        )
    return _parse_labels([f"{value}={name}" for value, name in names.items()])


def read_app(folder: Path) -> ServedModel:
    """Return the model that the app in ``folder`` serves."""
    path, folder = folder / SETTINGS, folder.resolve()
    try:
        settings = json.loads(path.read_bytes())
        version = settings["format_version"]
        if version <= FORMAT_VERSION:
            labels = dict(sorted((int(value), name) for value, name in settings["labels"].items()))
            options = settings.get("options", {})
            if "bundle" in settings:
                return ServedBundle(folder, settings["bundle"], labels, settings["channels"], options=options)
            model = folder / settings["model"]
            return ServedFolder(folder, model.name, labels, model, options=options)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: cannot be read ({error!r}). Write the app with monai-uq label-app.") from error
    raise InputError(f"{path}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")


def write_settings(served: ServedModel) -> None:
    settings: dict[str, object] = {"format_version": FORMAT_VERSION}
    if isinstance(served, ServedBundle):
        settings |= {"bundle": served.name, "channels": served.channels}
    elif isinstance(served, ServedFolder):
        settings["model"] = str(served.path)
    settings |= {"labels": served.labels, "options": served.options}
    (served.folder / SETTINGS).write_text(json.dumps(settings, indent=4) + "\n", encoding="utf-8")
