"""Writing an app's folder. This needs no MONAI Label."""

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

from monai_uq.base.errors import InputError
from monai_uq.label.bands import BANDS
from monai_uq.label.served import FORMAT_VERSION, SETTINGS, ServedBundle
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.bundled import PICTURES
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.opening import parse_labels
from monai_uq.overlay.writing import write_overlay
from monai_uq.training.weights import load_weights

_MAIN = '''"""MONAI Label starts the app that it finds here. app.json names the bundle and its labels."""

from monai_uq.label.app import UncertaintyApp

__all__ = ["UncertaintyApp"]
'''
# Slicer leaves the first three out of a submission.
_RESERVED = ("background", "foreground_scribbles", "background_scribbles", *BANDS)


def write_app(
    folder: Path,
    bundle: str = "hippocampus_uq",
    checkpoint: Path | None = None,
    untrained: bool = False,
    labels: Sequence[str] | None = None,
    channels: Sequence[str] | None = None,
    overlay: Path | None = None,
) -> ServedBundle:
    """Write an app with a copy of ``bundle``, which is one of our names or a folder. The options are the command's."""
    folder = folder.expanduser().resolve()
    source = bundle_path(bundle) if bundle in list_bundles() else Path(bundle).expanduser().resolve()
    if not source.is_dir():
        raise InputError(f"{bundle}: is neither a bundle's folder nor one of {', '.join(list_bundles())}.")
    missing = [path for path in (checkpoint, overlay) if path and not path.is_file()]
    if missing:
        raise InputError(f"{missing[0]}: no such file. Check the path.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already, and may hold trained weights. Choose a new or empty folder.")
    if folder.is_relative_to(source) or "#" in f"{folder}{source.name}":
        raise InputError(f"{folder}: lies inside the bundle, or has a # that MONAI would misread. Choose another.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        served = ServedBundle(Path(scratch) / "app", source.name, {}, None)
        ignore = shutil.ignore_patterns(".*", "__pycache__", *(["model.pt"] if untrained else []))
        shutil.copytree(source, served.root, ignore=ignore, copy_function=shutil.copyfile)
        served.weights.parent.mkdir(exist_ok=True)
        if checkpoint:
            shutil.copyfile(checkpoint, served.weights)
        try:
            served = _complete(served, labels, channels, overlay)
        except InputError as error:
            message = str(error).replace(str(served.weights), str(checkpoint or served.weights))
            raise InputError(message.replace(str(served.root), str(source))) from error
        if folder.exists():
            folder.rmdir()
        served.folder.rename(folder)
    return replace(served, folder=folder)


def describe_start(served: ServedBundle, studies: Path, port: int) -> str:
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", str(served.folder)]
    command += ["--studies", str(studies.expanduser().resolve()), "--host", "127.0.0.1", "--port", str(port)]
    state = "" if served.weights.exists() else " It has no weights yet: label a few cases, then train."
    return (
        f"Wrote {served.folder}, which serves {served.name} with the segments {', '.join(served.segments)}.{state}\n"
        f"Put your images in {studies}. With MONAI Label installed, start it with:\n\n{shlex.join(command)}"
    )


def describe_bundle(
    served: ServedBundle, labels: Sequence[str] | None = None, channels: Sequence[str] | None = None
) -> ServedBundle:
    """``served`` with its labels and channels: those of its weights, those given, or those of its metadata."""
    configs = BundleConfigs(served.root)
    if not configs.is_ours:
        if channels:
            raise InputError(f"{served.root}: its own config fixes its channels. Leave out --channels.")
        return replace(served, labels=_parse_labels(labels) if labels else _stated_labels(configs))
    if PICTURES in configs.text_of_id("spec"):
        raise InputError(f"{served.root}: takes 2D pictures, and the app serves volumes. Use monai-uq predict.")
    if served.weights.exists():
        if labels or channels:
            raise InputError(f"{served.weights}: fixes the labels and channels. For others, add --untrained.")
        configs.set_value("checkpoint", served.weights)
        spec = configs.build_id("spec")
        return replace(served, labels=dict(spec.labels), channels=list(spec.channels))
    channels = channels or list(configs.tensor_format("inputs")["channel_def"].values())
    return replace(served, labels=_parse_labels(labels) if labels else _stated_labels(configs), channels=list(channels))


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
    settings = {"bundle": served.name, "labels": served.labels, "channels": served.channels}
    text = json.dumps({"format_version": FORMAT_VERSION} | settings, indent=4)
    for name, content in {SETTINGS: f"{text}\n", "main.py": _MAIN, "train.json": "{}\n"}.items():
        (served.folder / name).write_text(content, encoding="utf-8")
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
