"""Importing the package changes nothing in MONAI or in the interpreter, and neither does running a bundle."""

import json
import sys
from pathlib import Path

import fire
import pytest
from helpers import config_files, refusal, run_module
from monai.bundle import ConfigParser, create_workflow, run

import monai_uq

PROBE = """
import json, logging, os, signal, sys, threading, warnings
import monai, torch

def state():
    found = {
        "hooks": [sys.excepthook, sys.displayhook, threading.excepthook, warnings.showwarning, warnings.formatwarning],
        "meta_path": list(sys.meta_path), "path_hooks": list(sys.path_hooks), "path": list(sys.path),
        "filters": list(warnings.filters), "environment": dict(os.environ), "interrupt": signal.getsignal(2),
        "torch": [torch.get_default_dtype(), torch.get_num_threads(), torch.backends.cudnn.benchmark],
        "logging": [logging.getLoggerClass(), logging.root.manager.disable],
    }
    for name in ("", "monai", "monai_uq", "py.warnings"):
        logger = logging.getLogger(name)
        found["logger " + name] = [logger.level, logger.propagate, list(logger.handlers), list(logger.filters)]
    for module in MODULES:
        for name, value in vars(module).items():
            found[f"{module.__name__}.{name}"] = id(value)
            if isinstance(value, type) and value.__module__ == module.__name__:
                found[f"{module.__name__}.{name}'s"] = {key: id(member) for key, member in vars(value).items()}
    return found

MODULES = [module for name, module in sys.modules.items() if name.partition(".")[0] == "monai"]
before = state()
import monai_uq
for name in monai_uq.__all__:
    getattr(monai_uq, name)
after = state()
print(json.dumps({name: str(after.get(name))[:2000] for name in before if before[name] != after.get(name)}))
"""


def test_importing_every_public_name_changes_nothing(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    done = run_module("probe", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {}


def test_a_command_line_gets_the_message_alone_and_no_hook_is_left(tmp_path):
    hook, command = sys.excepthook, ["--config_file", *config_files("hippocampus_uq", "inference")]
    with pytest.raises(SystemExit, match=r"^error: --num_sample has no effect.*num_samples\?$"):
        fire.Fire(run, [*command, "--num_sample", "2"])
    with pytest.raises(SystemExit, match=r"^error: \S*nowhere: no such folder"):
        fire.Fire(run, [*command, "--dataset_dir", str(tmp_path / "nowhere")])
    assert sys.excepthook is hook


def test_a_copy_takes_its_own_weights_from_any_folder_or_says_that_it_cannot(tmp_path, monkeypatch):
    root = monai_uq.copy_bundle("lung_nodule_uq", tmp_path)
    monkeypatch.chdir(monai_uq.bundle_path("lung_nodule_uq"))
    config = str(root / "configs" / "inference.json")
    workflow = create_workflow(config_file=config, workflow_type="infer")
    assert Path(workflow.parser.get_parsed_content("checkpoint")) == root / "models" / "model.pt"
    parser = ConfigParser()
    parser.read_config(config)
    assert "Set bundle_root" in refusal(parser.get_parsed_content, "checkpoint")
    parser["bundle_root"] = str(root)
    assert Path(parser.get_parsed_content("checkpoint")) == root / "models" / "model.pt"
