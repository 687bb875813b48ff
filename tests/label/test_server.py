"""The whole loop against a real server, with MONAI Label's own client and the parameters that Slicer sends."""

import os
import shlex
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
from helpers import load, run_bundle, save
from label_apps import (
    SLICER,
    TINY_TRAINING,
    ask,
    balance_classes,
    finished,
    free_port,
    organ_cases,
    read_as_slicer_does,
    running_server,
    slicer_options,
    slicer_segments,
    update_json,
    wait_for,
)

from monai_uq.cli import main
from monai_uq.label.prediction import BANDS
from monai_uq.label.writing import describe_start, read_app

monailabel = pytest.importorskip("monailabel.client")
pytestmark = pytest.mark.slow
Refusal = monailabel.client.MONAILabelClientException


def test_the_whole_loop(organ_data, organ_weights, tmp_path, capsys):
    cases = {case["case"]: case for case in organ_cases(organ_data, tmp_path, 4)}
    app, studies = tmp_path / "my app", tmp_path / "studies"
    (studies / "broken.nii.gz").write_bytes(b"not an image")
    options = ["--checkpoint", organ_weights, "--studies", studies, "--port", free_port()]
    main(list(map(str, ["label-app", app, *options])))
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    update_json(app / "train.json", TINY_TRAINING["hippocampus_uq"])
    update_json(app / "inference.json", {"num_samples": 2})
    balance_classes(served := read_app(app), cases["phantom_000"]["image"])

    with running_server(command, tmp_path) as client:
        info = client.info()
        assert info["labels"] == ["anterior", "posterior"]
        assert list(info["models"]["uncertainty"]["labels"]) == list(BANDS)
        assert next(iter(info["strategies"])) == "least_confident"

        # The server scores by itself.
        assert finished(client, "scoring", 1) == "DONE"
        offered = [client.next_sample("least_confident", {}) for _ in range(6)]
        assert {it["id"] for it in offered[:4]} == set(cases)
        assert [it["id"] for it in offered[4:]] == ["broken", offered[0]["id"]]
        assert "broken.nii.gz" in offered[4]["error"]
        confidences = [it["scores"]["confidence"] for it in offered[:4]]
        assert confidences == sorted(set(confidences))

        name, waiting = offered[0]["id"], offered[1]["id"]
        alone = save(
            tmp_path / "alone" / f"{name}.nii.gz", load(cases[name]["image"]), nib.load(cases[name]["image"]).affine
        )
        run = {"checkpoint": served.weights, "num_samples": 2, "output_dir": tmp_path / "run"}
        run_bundle("hippocampus_uq", "inference", dataset_dir=alone.parent, **run)
        file, before = client.infer("segmentation", name, slicer_options(info, "models", "segmentation") | SLICER)
        label, points = read_as_slicer_does(file)
        assert label.dtype == np.uint8
        assert np.unique(label).tolist() == [0, 1, 2]
        np.testing.assert_array_equal(label, load(tmp_path / "run" / name / f"{name}_seg.nii.gz"))
        np.testing.assert_allclose(points, read_as_slicer_does(cases[name]["image"])[1], atol=1e-3)
        assert before["scores"]["confidence"] == pytest.approx(confidences[0], abs=1e-4)

        bands_file, _ = client.infer("uncertainty", name, slicer_options(info, "models", "uncertainty") | SLICER)
        bands, band_points = read_as_slicer_does(bands_file)
        assert {0} != set(np.unique(bands)) <= {0, 1, 2, 3}
        np.testing.assert_allclose(band_points, points)

        epistemic = nib.load(client.download_label(name, "uq_epistemic"))
        assert ask(client, "GET", before["maps"]["epistemic"]).content == Path(epistemic.get_filename()).read_bytes()
        expected = nib.load(tmp_path / "run" / name / f"{name}_epistemic.nii.gz")
        assert epistemic.get_data_dtype() == np.float32
        assert 0 < epistemic.get_fdata().max() < 1
        np.testing.assert_allclose(epistemic.get_fdata(), expected.get_fdata(), atol=1e-5)
        np.testing.assert_allclose(epistemic.affine, nib.load(cases[name]["image"]).affine)

        uploaded = client.infer("segmentation", "", dict(SLICER), file=cases[name]["image"])
        np.testing.assert_array_equal(read_as_slicer_does(uploaded[0])[0], label)
        for model, case, cause in [
            ("segmentation", "broken", "cannot be read"),
            ("segmentation", "absent", "no image"),
            ("liver", name, "no model"),
        ]:
            with pytest.raises(Refusal, match=cause):
                client.infer(model, case, dict(SLICER))

        truth = nib.load(cases[name]["label"])
        mixed = save(tmp_path / "mixed.nii.gz", np.where(bands, bands + 2, truth.dataobj), truth.affine)
        segments = slicer_segments("anterior", "posterior", *BANDS)
        with pytest.raises(Refusal, match="Remove the uncertainty segments"):
            client.save_label(name, str(mixed), params=segments)
        with pytest.raises(Refusal, match="bands, not anatomy"):
            client.save_label(name, bands_file)
        assert client.info()["datastore"]["completed"] == 0
        # With its segments in another order, and the bands emptied.
        swapped = save(tmp_path / "swapped.nii.gz", np.uint8([0, 2, 1])[load(truth.get_filename())], truth.affine)
        client.save_label(name, str(swapped), params=slicer_segments("posterior", "anterior", *BANDS))
        np.testing.assert_array_equal(load(client.download_label(name, "final")), truth.dataobj)

        client.train_start("segmentation", slicer_options(info, "trainers", "segmentation") | {"max_epochs": 2})
        assert finished(client, "train", 1) == "DONE"
        stats = client.info()["train_stats"]["segmentation"]
        assert (stats["epoch"], stats["total_epochs"], stats["training_cases"]) == (2, 2, [name])
        assert (stats["validation_cases"], "best_metric" in stats) == ([], False)
        _, after = client.infer("segmentation", name, dict(SLICER))
        assert before["model_version"] != after["model_version"] == stats["model_version"]
        assert not np.allclose(load(client.download_label(name, "uq_epistemic")), expected.dataobj, atol=1e-6)
        assert finished(client, "scoring", 2) == "DONE"

    with running_server(command, tmp_path) as client:
        resumed = client.next_sample("most_epistemic", {})
        assert (resumed["id"], resumed["model_version"]) == (waiting, after["model_version"])
        assert resumed["scores"] != offered[1]["scores"]
        assert ask(client, "GET", "/scoring/").status_code == 404
        summary = ask(client, "POST", "/scoring/uncertainty?run_sync=true").json()
        assert (summary["scored"], list(summary["failed"])) == (0, ["broken"])


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_server(served, cases, tmp_path, number):
    shutil.copytree(tmp_path / "truth", tmp_path / "studies" / "labels" / "final")
    command = shlex.split(describe_start(served, str(tmp_path / "studies"), free_port()).splitlines()[-1])
    with running_server(command, tmp_path) as client:
        # The second waits in the queue, and must not start once the first is stopped.
        for _ in range(2):
            assert ask(client, "POST", "/train/segmentation?enqueue=true", json={"max_epochs": 10**6}).ok
        (server,) = (child for child in psutil.Process().children() if str(served.folder) in child.cmdline())
        wait_for(server.children)
        if number == signal.SIGKILL:
            wait_for(lambda: client.info()["train_stats"]["segmentation"].get("epoch"))
        server.send_signal(number)

        def in_its_group():
            for process in filter(is_alive, psutil.process_iter()):
                with suppress(ProcessLookupError):
                    if os.getpgid(process.pid) == server.pid:
                        yield process

        wait_for(lambda: not any(in_its_group()), seconds=30)
