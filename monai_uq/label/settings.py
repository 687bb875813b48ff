"""``app.json``, which names an app's model and its labels."""

import json
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.label.served import ServedBundle
from monai_uq.label.served_folder import ServedFolder
from monai_uq.label.served_model import ServedModel

FORMAT_VERSION = 2
SETTINGS = "app.json"


def read_app(folder: Path) -> ServedModel:
    """The model that the app in ``folder`` serves."""
    path, folder = folder / SETTINGS, folder.resolve()
    try:
        settings = json.loads(path.read_bytes())
        version = settings["format_version"]
        if version <= FORMAT_VERSION:
            labels = dict(sorted((int(value), name) for value, name in settings["labels"].items()))
            options = dict(settings.get("options", {}))
            if "bundle" in settings:
                return ServedBundle(folder, settings["bundle"], labels, settings["channels"], options=options)
            model = folder / settings["model"]
            return ServedFolder(folder, model.name, labels, model, options=options)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: cannot be read ({error!r}). Write the app with monai-uq label-app.") from error
    raise InputError(f"{path}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")


def write_settings(served: ServedModel) -> None:
    settings: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if isinstance(served, ServedBundle):
        settings |= {"bundle": served.name, "channels": served.channels}
    elif isinstance(served, ServedFolder):
        settings["model"] = str(served.path)
    settings |= {"labels": served.labels, "options": served.options}
    (served.folder / SETTINGS).write_text(json.dumps(settings, indent=4) + "\n", encoding="utf-8")
