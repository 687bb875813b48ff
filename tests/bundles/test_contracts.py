"""What MONAI's own tools ask of every bundle."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import config_files
from monai.bundle import ConfigWorkflow, ckpt_export, verify_metadata, verify_net_in_out
from monai.data import load_net_with_metadata

import monai_uq

BUNDLES = monai_uq.list_bundles()


@pytest.fixture(params=BUNDLES)
def bundle(request):
    """A bundle's name, and the overrides that give it data and weights."""
    name = request.param
    kinds = {"stroke_lesion_uq": "picture", "cardiac_contour_ppca": "heart", "lung_nodule_uq": "picture"}
    data = f"{kinds.get(name, 'organ')}_data"
    checkpoint = monai_uq.bundle_path(name) / "models" / "model.pt"
    return name, str(request.getfixturevalue(data)), str(checkpoint)


@pytest.mark.parametrize(
    ("kind", "configs"), [("train", ["train"]), ("infer", ["inference"]), ("infer", ["inference", "evaluate"])]
)
def test_check_properties(bundle, kind, configs, tmp_path):
    name, data, checkpoint = bundle
    options = {"dataset_dir": data, "output_dir": str(tmp_path), "checkpoint": checkpoint, "section": "all"}
    workflow = ConfigWorkflow(config_files(name, *configs), workflow_type=kind, **options)
    workflow.initialize()
    assert workflow.check_properties() == []


@pytest.mark.parametrize("name", BUNDLES)
def test_verify_metadata(name, real_data, caplog):
    verify_metadata(config_files(name, "metadata")[0], str(real_data / "meta_schema_20240725.json"), create_dir=False)
    assert (monai_uq.bundle_path(name) / "LICENSE").is_file()
    assert "not a medical device" in (monai_uq.bundle_path(name) / "docs" / "README.md").read_text(encoding="utf-8")


def test_verify_net_in_out_and_ckpt_export(bundle, tmp_path):
    name, _, checkpoint = bundle
    metadata, config = config_files(name, "metadata", "inference")
    options = {"net_id": "network_def", "meta_file": metadata, "config_file": config, "checkpoint": checkpoint}
    verify_net_in_out(device="cpu", **options)
    ckpt_export(filepath=str(tmp_path / "model.ts"), ckpt_file=checkpoint, **options)
    exported = load_net_with_metadata(str(tmp_path / "model.ts"))[0]
    workflow = ConfigWorkflow(config, workflow_type="infer", checkpoint=checkpoint)
    workflow.initialize()
    network = monai_uq.load_weights(workflow.network_def, checkpoint)
    size = (40, 44) if name in ("cardiac_contour_ppca", "lung_nodule_uq", "stroke_lesion_uq") else (7, 8, 6)
    image = torch.randn(1, len(monai_uq.read_spec(checkpoint).channels), *size)
    if name.endswith("_ppca"):
        torch.testing.assert_close(exported.eval()(image), network.eval()(image), atol=1e-3, rtol=1e-3)
    else:
        # TorchScript draws independent masks.
        inferer = monai_uq.MCDropoutInferer(2, lambda image, net: net(image), "sigmoid", seed=0, stratified=False)
        torch.testing.assert_close(inferer.predict(image, exported).mean, inferer.predict(image, network).mean)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_has_what_the_model_zoo_asks_for(name):
    metadata, train = (json.loads(Path(file).read_bytes()) for file in config_files(name, "metadata", "train"))
    assert metadata["required_packages_version"]["monai_uq"] == monai_uq.__version__
    assert metadata["version"] in metadata["changelog"]
    for section, engine in ((train["train"], "trainer"), (train["validate"], "evaluator")):
        assert {engine, "dataset", "handlers"} <= section.keys()
        assert "preprocessing" in section or "transform" not in section["dataset"]


@pytest.mark.parametrize("name", BUNDLES)
def test_shipped_weights_are_small(name):
    assert sum(path.stat().st_size for path in monai_uq.bundle_path(name).glob("models/*")) <= 10e6


@pytest.mark.parametrize("name", BUNDLES)
def test_an_inference_config_is_short_and_holds_no_logic(name):
    text = Path(config_files(name, "inference")[0]).read_text(encoding="utf-8")
    assert len(text.splitlines()) <= 60
    assert not re.search(r" if | for |lambda|str2bool|_disabled_", text)


def test_the_command_lines_false_is_false(organ_data, tmp_path):
    off = dict.fromkeys(["entropy", "lesions", "report_names", "resume", "amp"], "false")
    workflow = ConfigWorkflow(config_files("hippocampus_uq", "inference"), dataset_dir=str(organ_data), **off)
    workflow.initialize()
    evaluator = workflow.parser.get_parsed_content("evaluator")
    model, review = evaluator.task.model, evaluator.task.review
    assert not any([model.inferer.entropy, model.options.lesions, review.report_names, evaluator.resume])
