"""No model resumes another's run or takes its calibration, wherever it keeps its weights."""

import json
import shutil
import subprocess
import threading
from functools import partial

import numpy as np
import pytest
import torch
from helpers import refusal, save
from monai.networks import nets
from pipelines import AFFINE, block
from studies import write_members, write_study
from torch import nn

import monai_uq
from monai_uq.cli import main
from monai_uq.models.identity import identity_key, is_unnamed


def logits(image, level):
    return torch.cat([torch.zeros_like(image), 20 * (image - level)], dim=1)


class Session:
    """Like an ONNX session, it keeps a part that is written in C."""

    def __init__(self, level):
        self._native, self._level = threading.Lock(), level

    def run(self, image):
        with self._native:
            return logits(image, self._level)


def over_a_session(level):
    session = Session(level)
    return lambda image: session.run(image)


class Holder(nn.Module):
    """It has a weight in its state dictionary, and gets its level from elsewhere."""

    def __init__(self, source):
        super().__init__()
        self.scale, self._kept, self.calls = nn.Parameter(torch.ones(())), source, 0

    def forward(self, image):
        self.calls += 1
        return logits(self.scale * image, self._level())

    def _level(self):
        return self._kept


class Slotted:
    __slots__ = ("level",)

    def __init__(self, level):
        self.level = level


def with_buffer(level):
    network = nn.Conv3d(1, 2, 1)
    network.register_buffer("level", torch.tensor(level), persistent=False)
    return network


def with_bias(level):
    network = nn.Conv3d(1, 1, 1)
    nn.init.constant_(network.weight, 1), nn.init.constant_(network.bias, level)
    return network.eval()


def in_a_global(level):
    names = {"TABLE": np.array([level])}
    exec(
        "def helper(image): return [image - TABLE[0] for _ in 'a'][0]\ndef network(image): return helper(image)", names
    )
    return names["network"]


SEEN = {
    "a whole number": Holder,
    "a tensor": lambda level: Holder(torch.tensor(level)),
    "an array": lambda level: Holder({"level": np.array([level])}),
    "an unregistered layer": lambda level: Holder([with_bias(level)]),
    "slots": lambda level: Holder(Slotted(level)),
    "a closure": lambda level: Holder(lambda: level),
    "a buffer that is not saved": with_buffer,
    "a helper's global": in_a_global,
    "a frozen script": lambda level: torch.jit.freeze(torch.jit.script(with_bias(level))),
}


@pytest.mark.parametrize("make", SEEN.values(), ids=SEEN)
def test_what_lies_outside_the_state_dictionary_counts(make):
    first, again, other = (identity_key(make(level)) for level in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "network",
    [
        over_a_session(1),
        Session(1).run,
        partial(Session.run, Session(1)),
        Holder(Session(1)),
        Holder(lambda: np.load("level.npy")),
        [nn.Identity(), over_a_session(1)],
        lambda image: image - torch.load("level.pt"),
        lambda image: subprocess.run(["segment"], input=image),
    ],
)
def test_weights_that_cannot_be_seen_equal_no_others(network):
    assert is_unnamed(identity_key(network))
    assert identity_key(network) != identity_key(network)


def test_usual_networks_need_no_identity():
    unet = nets.UNet(3, 1, 2, (4, 8), (2,), num_res_units=1, dropout=0.1)
    usual = [
        unet,
        nets.SegResNet(init_filters=8),
        nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4] * 3, deep_supervision=True),
        nets.UNETR(1, 2, 32, hidden_size=12, mlp_dim=4, num_heads=2, feature_size=2, spatial_dims=2),
        nets.SwinUNETR(1, 2, feature_size=12, depths=(1,) * 4, spatial_dims=2),
    ]
    assert [identity_key(network) for network in usual] == [{}] * len(usual)
    for name in monai_uq.list_bundles():
        assert not is_unnamed(identity_key(monai_uq.open_model(name).network))
    assert not is_unnamed(identity_key(lambda image: unet(image)[:, :2]))
    counting = Holder(1)
    before = identity_key(counting)
    counting(torch.zeros(1, 1, 2))
    assert identity_key(counting) == before


@pytest.fixture
def data(tmp_path):
    for number in range(3):
        save(tmp_path / "images" / f"{number}.nii", block((16, 30, 12)) + number / 100, AFFINE)
        save(tmp_path / "labels" / f"{number}.nii", np.uint8(block((16, 30, 12)) > 0.5), AFFINE)
    return tmp_path


def run(network, data, *calibration, **options):
    """The volume, and the number of cases that were kept."""
    (row,) = monai_uq.predict(network, data / "images" / "0.nii", data / "out", *calibration, **options).rows
    return row["volume_ml_1"], json.loads((data / "out" / "run.json").read_bytes())["cases"]["kept"]


def test_only_a_named_session_resumes(data):
    found = pytest.approx(0.768)
    assert [run(over_a_session(level), data, num_samples=2) for level in (0.5, 9, 9)] == [(found, 0), (0, 0), (0, 0)]
    named = [run(over_a_session(level), data, num_samples=2, identity=f"v{level}") for level in (0.5, 0.5, 9)]
    assert named == [(found, 0), (found, 1), (0, 0)]
    assert "--identity" in refusal(run, over_a_session(0.5), data, shard="0/2")


def test_a_sessions_calibration_is_for_the_opened_model_or_its_identity(data):
    model = monai_uq.open_model(over_a_session(0.5), num_samples=2)
    options = {"level": 0.5, "confidence": 0.5, "num_copies": 0}
    calibration = monai_uq.calibrate(model, data, data / "fit", **options).calibration
    assert monai_uq.predict(model, data / "images" / "0.nii", data / "out", calibration).rows[0]["calibrated"]
    assert "identity" in refusal(run, over_a_session(0.6), data, calibration, num_samples=2)
    monai_uq.calibrate(over_a_session(0.5), data, data / "fit", identity="v1", num_samples=2, **options)
    assert run(over_a_session(0.5), data, calibration, num_samples=2, identity="v1")[0] == pytest.approx(0.768)
    for other in ({}, {"identity": "v2"}):
        assert "v1" in refusal(run, over_a_session(0.6), data, calibration, num_samples=2, **other)


def test_an_opened_network_that_is_trained_further_resumes_nothing(data):
    network = Holder(0.5)
    model = monai_uq.open_model(network, num_samples=2)
    assert [run(model, data)[1] for _ in range(2)] == [0, 1]
    network.scale.data.fill_(0.1)
    assert run(model, data) == (0, 0)


def test_saved_predictions_are_their_folder_unless_their_tool_is_named(tmp_path):
    data = write_study(tmp_path / "study", range(3))
    write_members(tmp_path / "first", 1, range(3))
    shutil.copytree(tmp_path / "first", tmp_path / "second")

    def command(name, folder, *options):
        last = ["--level", "0.5", "--confidence", "0.5"] if name == "calibrate" else ["--calibration", tmp_path / "fit"]
        out = tmp_path / ("fit" if name == "calibrate" else "out")
        main(list(map(str, [name, tmp_path / folder, data, "--output_dir", out, *last, *options])))

    command("calibrate", "first")
    command("predict", "first")
    assert "--identity" in refusal(command, "predict", "second", kind=SystemExit)
    command("calibrate", "first", "--identity", "tool 2")
    command("predict", "second", "--identity", "tool 2")
    assert "tool 2" in refusal(command, "predict", "second", "--identity", "tool 3", kind=SystemExit)
