"""Our bundles in MONAI Label's own monaibundle app."""

import importlib.metadata
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import config_files, refusal
from label_apps import (
    REAL_DATA,
    SLICER,
    TINY_TRAINING,
    bundle_cases,
    free_port,
    read_as_slicer_does,
    running_server,
    slicer_options,
    slicer_segments,
    update_json,
    wait_for,
)
from monai.bundle import run

import monai_uq
from monai_uq.label.prediction import ServedCase
from monai_uq.label.served import ServedBundle
from monai_uq.label.writing import describe_bundle
from monai_uq.training.members import section_by_name

BUNDLES = list(TINY_TRAINING)


def stock_app(folder):
    files = importlib.metadata.files("monailabel")
    (main,) = (path for path in files if path.parts[-2:] == ("monaibundle", "main.py"))
    folder.mkdir()
    shutil.copy(main.locate(), folder)
    # It imports two of torchvision's functions and never calls them, and torchvision has no build for every torch.
    (folder / "stand_in" / "torchvision").mkdir(parents=True)
    (folder / "stand_in" / "torchvision" / "__init__.py").touch()
    (folder / "stand_in" / "torchvision" / "utils.py").write_text("make_grid = save_image = None\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder / "stand_in"), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.slow
def test_every_bundle_loads_infers_and_trains(request, tmp_path):
    pytest.importorskip("monailabel")
    requests = pytest.importorskip("requests")
    app, cases = tmp_path / "app", {}
    environment = stock_app(app)
    for bundle in BUNDLES:
        root = monai_uq.copy_bundle(bundle, app / "model")
        cases[bundle], weights = bundle_cases(bundle, request, tmp_path)
        if weights:
            (root / "models").mkdir(exist_ok=True)
            shutil.copy(weights, root / "models" / "model.pt")
        update_json(root / "configs" / "train.json", TINY_TRAINING[bundle])
        # A calibration holds for the default number of samples alone.
        if bundle != "hippocampus_uq":
            update_json(root / "configs" / "inference.json", {"num_samples": 2})
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", app, "--studies", tmp_path / "studies"]
    command += ["--host", "127.0.0.1", "--port", free_port(), "--conf", "models", ",".join(BUNDLES)]
    # With these it looks nothing up online.
    command += ["--conf", "zoo_source", "ngc", "--conf", "sam2", "false"]

    with running_server(list(map(str, command)), tmp_path, **environment) as client, requests.Session() as session:
        session.trust_env = False
        # The server closes a connection after five idle seconds, which can be just as it is used again.
        session.headers["Connection"] = "close"
        info, url = client.info(), client.get_server_url()
        for bundle in BUNDLES:
            served, case = describe_bundle(ServedBundle(app, bundle, {}, None)), cases[bundle][0]
            names = sorted(info["models"][bundle]["labels"], key=info["models"][bundle]["labels"].get)
            assert names == [name.lower() for name in served.segments]

            def infer_and_compare(served=served, case=case):
                file, result = client.infer(
                    served.name, case["case"], slicer_options(info, "models", served.name) | SLICER
                )
                # Of several folds, that app loads the first.
                spec, first = monai_uq.read_spec(served.weights), tmp_path / "first.pt"
                monai_uq.save_weights(monai_uq.load_weights(monai_uq.build_network(spec), served.weights), spec, first)
                expected = ServedCase(replace(served, checkpoint=first), case["image"])
                label, points = read_as_slicer_does(file)
                assert label.any() or served.name == "stroke_lesion_uq" or not REAL_DATA
                assert (label != expected.label().numpy()[0]).mean() < 1e-3
                np.testing.assert_allclose(points, read_as_slicer_does(case["label"])[1], atol=1e-3)
                assert result["scores"] == {
                    name: pytest.approx(it, rel=1e-2, abs=1e-4) if isinstance(it, float) else it
                    for name, it in expected.scores.items()
                }
                return result["scores"]

            before, version = infer_and_compare(), served.version()
            assert bool(before.get("familiarity")) == (bundle == "hippocampus_uq")
            for it in cases[bundle]:
                client.save_label(it["case"], it["label"], params=slicer_segments(*list(served.labels.values())[1:]))
            options = slicer_options(info, "trainers", bundle) | {"max_epochs": 1, "val_split": 0}
            assert options["run_id"] == ""
            assert session.post(f"{url}/train/{bundle}?run_sync=true", json=options, timeout=300).ok
            assert [path.stem.rpartition("_")[2] for path in (app / "weights" / bundle).iterdir()] == [version]
            assert case["case"] in section_by_name([case], monai_uq.read_spec(served.weights).split)
            after = infer_and_compare()
            assert after != before
            assert not after["calibrated"]
            assert not after.get("familiarity")
            for it in cases[bundle]:
                assert session.delete(f"{url}/datastore/label?id={it['case']}&tag=final", timeout=60).ok
            wait_for(lambda: client.info()["datastore"]["completed"] == 0)
    assert not (tmp_path / "output").exists()


def test_its_training_on_several_gpus_is_refused(tmp_path):
    # That app starts torchrun on a copy of the config under this name, with no way back to its datastore.
    config = shutil.copy(config_files("hippocampus_uq", "train")[0], tmp_path / "monailabel_train.json")
    assert "Turn off multi_gpu" in refusal(run, config_file=[str(config)], output_dir=str(tmp_path))
