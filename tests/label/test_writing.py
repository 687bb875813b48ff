import json
import shlex
from pathlib import Path

import pytest
from foreign_bundles import write_bundle
from helpers import refusal

import monai_uq
from monai_uq.cli import main
from monai_uq.label.writing import read_app, write_app


def test_the_command_prints_how_to_start_on_loopback(tmp_path, capsys):
    main(["label-app", str(app := tmp_path / "it's $my app"), "--port", "8123"])
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    options = dict(zip(command[4::2], command[5::2], strict=True))
    assert options == {"--app": str(app), "--studies": str(app / "studies"), "--host": "127.0.0.1", "--port": "8123"}
    assert read_app(app).segments == {"Anterior": 1, "Posterior": 2}


@pytest.mark.parametrize("untrained", [False, True])
@pytest.mark.parametrize(
    ("bundle", "segments"),
    [
        ("cardiac_contour_ppca", {"right ventricle": 1, "myocardium": 2, "left cavity": 3}),
        ("hippocampus_surface_ppca", {"anterior + posterior": 1}),
    ],
)
def test_segments_of_surface_bundles(bundle, segments, untrained, tmp_path):
    served = write_app(tmp_path / "app", bundle, untrained=untrained)
    assert {name.lower(): value for name, value in served.segments.items()} == segments
    assert served.weights.exists() != untrained


def test_labels_and_channels_of_ones_own(tmp_path):
    write_app(tmp_path / "app", untrained=True, labels=["core", "4 = Ödem", "rim"], channels=["T1", "T2"])
    served = read_app(tmp_path / "app")
    assert (served.segments, served.channels) == ({"core": 1, "Ödem": 4, "rim": 5}, ["T1", "T2"])
    assert served.version() is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "hippocampus"}, "neither a model's folder"),
        ({"labels": ["liver"]}, "add --untrained"),
        ({"untrained": True, "labels": ["liver", "Liver"]}, "a repeat"),
        ({"untrained": True, "labels": ["uncertainty_low"]}, "reserved"),
        ({"checkpoint": monai_uq.bundle_path("cardiac_contour_ppca") / "models" / "model.pt"}, "do not fit"),
        ({"checkpoint": monai_uq.bundle_path("hippocampus_uq") / "absent.pt"}, "absent.pt: no such file"),
        ({"folds": ["0"]}, "folds has no meaning"),
        ({"untrained": True, "calibration": Path("calibration.json")}, "without weights"),
    ],
)
def test_a_refusal_leaves_nothing(options, cause, tmp_path):
    assert cause in refusal(write_app, tmp_path / "app", **options)
    assert not list(tmp_path.iterdir())


def test_an_app_is_never_written_over(served):
    version = served.version()
    assert "exists already" in refusal(write_app, served.folder)
    assert served.version() == version


def test_someone_elses_bundle_must_name_its_labels_and_fit_its_weights(organ_weights, tmp_path):
    root = str(write_bundle(tmp_path / "theirs", "no_activation"))
    assert f"{root}: its metadata does not name" in refusal(write_app, tmp_path / "app", root)
    assert "do not fit" in refusal(write_app, tmp_path / "app", root, organ_weights, labels=["a", "b"])


def test_an_ensemble_is_not_trained(served):
    assert not served.why_no_training
    overlay = monai_uq.bundle_path("hippocampus_uq") / "configs" / "ensemble.json"
    (served.folder / "inference.json").write_bytes(overlay.read_bytes())
    assert "ensemble" in served.why_no_training


def test_settings_that_cannot_be_used(served):
    path = served.folder / "app.json"
    settings = json.loads(path.read_bytes())
    for text, cause in [("{", "cannot be read"), (json.dumps(settings | {"format_version": 3}), "Upgrade")]:
        path.write_text(text)
        assert cause in refusal(read_app, served.folder)
