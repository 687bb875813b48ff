"""The overrides of a config that MONAI would ignore or garble."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from monai.bundle import ConfigParser, ReferenceResolver
from monai.bundle.utils import DEFAULT_MLFLOW_SETTINGS
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.upstream.launch import Launch

logger = logging.getLogger(__name__)

# Ids that MONAI, its experiment tracking and MONAI Label read or set, whatever the config does with them.
_TRACKING = ensure_tuple(DEFAULT_MLFLOW_SETTINGS["configs"])
_READ_FROM_OUTSIDE = {"_meta_", "imports", "bundle_root", "device", "displayable_configs", *_TRACKING}
_PATH_IDS = ("checkpoint", "calibration", "compare_with", "bundle_root")
_NEARLY_EQUAL, _SURELY_MEANT, _PERHAPS_MEANT = 0.9, 0.75, 0.5


def keep_paths_as_given(launch: Launch) -> None:
    """Undo what the runner does to a path: MONAI turns # into ::, and its parser reads 2024_01 or a#1 as Python."""
    parser = launch.workflow.parser
    config = _as_written(launch) | launch.overrides
    typed = launch.typed or {}
    for name, value in config.items():
        is_path = name.endswith("_dir") or name in _PATH_IDS
        text = typed.get(name, value) if is_path else value
        # A list of checkpoints, a quoted text and None are meant as Python.
        if not isinstance(text, str) or text == "None" or text.startswith(("$", "@", "%", "[", "(", "'", '"')):
            text = value
        parts = ensure_tuple(text)
        is_plain = all(isinstance(part, str) and not part.startswith(("$", "@", "%")) for part in parts)
        if is_plain and (text != value or any("#" in part for part in parts)) and name in parser.get():
            parser.ref_resolver.resolved_content[name] = text


def _as_written(launch: Launch) -> dict[str, object]:
    files = launch.config_files
    return ConfigParser.load_config_files(files[0] if len(files) == 1 else files)


def check_overrides(launch: Launch, our_configs: Iterable[Path]) -> None:
    """Refuse an id that nothing reads and that is nearly one that is read. Warn of any other that nothing reads.

    Args:
        our_configs: their ids are exempt unless overridden, since an overlay may leave those of its base unused.
    """
    workflow = launch.workflow
    config = workflow.parser.get()
    files = launch.config_files
    # The parser has replaced the macros by now, so they are looked for in what it was given.
    loaded = _as_written(launch)
    read = {*_references([config, loaded, launch.overrides]), workflow.init_id, workflow.run_id, workflow.final_id}
    ours: dict[str, set[str]] = {}
    for path in our_configs:
        for name in ConfigParser.load_config_file(path):
            ours.setdefault(name, set()).add(path.name)
    # An id that holds code can be run by its name.
    added = [name for name in config if name not in ours and not any(map(_is_code, _texts(config[name])))]
    for name in dict.fromkeys([*launch.overrides, *added]):
        id_, shown = ReferenceResolver.normalize_id(name), f"--{name}" if name in launch.overrides else repr(name)
        if _is_read(id_, read | _READ_FROM_OUTSIDE):
            if launch.overrides.get(name, "") is None and workflow.parser.get(id_) is not None:
                message = f"{shown} None has no effect, since MONAI drops it. Pass {shown} '$None'."
                # A program may pass None to mean the default.
                if launch.typed is not None:
                    raise InputError(message)
                logger.warning("%s", message)
            continue
        message = f"{shown} has no effect: nothing in these configs reads it."
        if name not in loaded and (unlisted := ours.get(name, set()) - {Path(file).name for file in files}):
            message += f" It belongs to {', '.join(sorted(unlisted))}."
        # A name of ours is seldom a slip, and neither is one beside the name that it resembles.
        unsure, sure = (_NEARLY_EQUAL, _NEARLY_EQUAL) if name in ours else (_PERHAPS_MEANT, _SURELY_MEANT)
        meant = difflib.get_close_matches(id_.casefold(), read - launch.overrides.keys(), 1, unsure)
        if meant and not (name in ours and name in loaded):
            message += f" Did you mean {meant[0].replace('::', '#')}?"
            if files and difflib.get_close_matches(id_.casefold(), meant, 1, sure):
                raise InputError(message)
        logger.warning("%s", message)


def _is_read(id_: str, read: set[str]) -> bool:
    """Return whether an id, a part of it or something that holds it is read."""
    return any(f"{id_}::".startswith(f"{other}::") or other.startswith(f"{id_}::") for other in read)


def _references(config: object) -> Iterator[str]:
    for text in _texts(config):
        yield from ReferenceResolver.match_refs_pattern(f"@{text[1:]}" if text.startswith("%") else text)


def _is_code(text: str) -> bool:
    return text == "_target_" or text.startswith(("$", "@"))


def _texts(config: object) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, Mapping | list | tuple):
        for part in config.items() if isinstance(config, Mapping) else config:
            yield from _texts(part)
