"""Each of these fails when its library changes what we lean on. tests/models/test_nnunet.py does so for nnU-Net."""

import json

import torch
from ignite.engine import Events
from monai.bundle import ckpt_export, run

from monai_uq.upstream import torch_internals
from monai_uq.upstream.engines import OpenEvaluator, handlers_of

LAUNCH = ["$import monai_uq.upstream.launch as launch"]


def test_a_config_sees_its_runner(tmp_path):
    config = {"imports": LAUNCH, "size": 1, "run": ["$(launch.find_launch(), launch.find_config_folder())"]}
    (tmp_path / "a.json").write_text(json.dumps(config | {"run": ["$@seen.append(" + config["run"][0][1:] + ")"]}))
    seen = type("Seen", (), {"items": [], "append": lambda self, item: self.items.append(item)})()
    run(config_file=str(tmp_path / "a.json"), size=2, seen=seen)
    ((launch, folder),) = seen.items
    assert (launch.config_files, launch.overrides["size"], folder) == ([str(tmp_path / "a.json")], 2, tmp_path)


def test_a_config_sees_its_folder_in_monais_tools(tmp_path):
    network = f"$torch.nn.Identity() if str(launch.find_config_folder()) == {str(tmp_path)!r} else None"
    (tmp_path / "a.json").write_text(json.dumps({"imports": LAUNCH, "network_def": network}))
    (tmp_path / "meta.json").write_text("{}")
    torch.save({}, tmp_path / "model.pt")
    files = {"config_file": "a.json", "meta_file": "meta.json", "ckpt_file": "model.pt", "filepath": "model.ts"}
    ckpt_export("network_def", **{name: str(tmp_path / file) for name, file in files.items()})
    assert torch.jit.load(tmp_path / "model.ts").original_name == "Identity"


def test_an_evaluators_steps_and_events_can_be_taken_over():
    seen = []

    class Watched(OpenEvaluator):
        def step(self, batch):
            seen.append("step")
            return super().step(batch)

        def on_event(self, event, *args, **kwargs):
            seen.append(event)
            super().on_event(event, *args, **kwargs)

    evaluator = Watched("cpu", [{"image": torch.ones(1, 2)}], torch.nn.Identity())
    assert handlers_of(evaluator, Events.ITERATION_COMPLETED) == []
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, seen.copy)
    evaluator.run()
    assert handlers_of(evaluator, Events.ITERATION_COMPLETED) == [seen]
    assert seen.index(Events.STARTED) < seen.index("step") < seen.index(Events.COMPLETED)
    assert evaluator.state.output[0]["pred"].tolist() == [1, 1]


def test_compiled_networks_are_known():
    plain, in_place = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    wrapped = torch.compile(plain)
    in_place.compile()
    assert list(map(torch_internals.is_compiled, (plain, wrapped, in_place))) == [False, True, True]
    assert torch_internals.uncompiled(wrapped) is plain


def test_a_state_dictionarys_metadata_is_saved(tmp_path):
    state = torch.nn.Linear(1, 1).state_dict()
    torch_internals.metadata_of(state)["ours"] = {"a": 1}
    torch.save(state, tmp_path / "model.pt")
    assert torch_internals.metadata_of(torch.load(tmp_path / "model.pt", weights_only=True))["ours"] == {"a": 1}


def test_tensors_are_found_in_nested_outputs():
    doubled = torch_internals.tree_map_only(torch.Tensor, lambda tensor: 2 * tensor, {"a": (torch.ones(()), 5)})
    assert torch_internals.tree_leaves(doubled) == [2, 5]


def test_changes_in_place_and_hooks_are_seen():
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    before = torch_internals.version_of(layer.weight)
    assert torch_internals.version_of(layer.weight.mul_(2)) > before
    assert not torch_internals.has_forward_hooks(layer)
    layer.register_forward_hook(print)
    assert torch_internals.has_forward_hooks(layer)
