import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import refusal

import monai_uq
from monai_uq.training.recipes import kind_of_early_settings

RELEASED = Path(__file__).parents[1] / "released"
KINDS = {
    "hippocampus_uq": "volume",
    "lung_nodule_uq": "picture",
    "stroke_lesion_uq": "lesion",
    "hippocampus_surface_ppca": "mesh",
    "cardiac_contour_ppca": "contour",
}
SHIPPED = [path for bundle in KINDS for path in monai_uq.bundle_path(bundle).glob("models/model.pt")]


@pytest.mark.parametrize("bundle", KINDS)
def test_a_config_that_states_no_kind_gets_that_of_its_bundle(bundle):
    spec = json.loads((monai_uq.bundle_path(bundle) / "configs" / "train.json").read_text())["spec"]
    assert kind_of_early_settings(spec["settings"]) == KINDS[bundle]
    assert spec["kind"] in (KINDS[bundle], "$'lesion_picture' if @pictures else 'lesion'")


@pytest.mark.parametrize(
    "path", [*SHIPPED, *sorted(RELEASED.rglob("*.pt"))], ids=lambda path: "/".join(path.parts[-3:])
)
def test_released_weights_get_their_kind_and_keep_it(path, tmp_path):
    spec = monai_uq.read_spec(path)
    assert spec.kind == (KINDS | {"stroke_lesion_uq": "lesion_picture"} if path in SHIPPED else KINDS)[spec.bundle]
    monai_uq.save_weights(monai_uq.load_weights(monai_uq.build_network(spec), path), spec, tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt", weights_only=True)._metadata["monai_uq.spec"]["kind"] == spec.kind
    assert monai_uq.read_spec(tmp_path / "model.pt").recipe == spec.recipe


def test_a_renamed_bundle_finds_its_cases_as_its_kind_says(heart_data):
    shipped = monai_uq.open_model("cardiac_contour_ppca")
    parts = shipped.network, shipped.preprocessing, shipped.inferer
    renamed = monai_uq.SurfaceModel(replace(shipped.spec, bundle="our_heart"), *parts)
    assert [case.patient for case in renamed.find(heart_data)] == [f"patient00{number}" for number in range(1, 6)]


def test_a_spec_that_cannot_build_a_network_says_why():
    arguments = "mine", ["T1"], {0: "background", 1: "organ"}, {"dropout": 0.1}
    assert "of the kind 'custom'" in refusal(monai_uq.build_network, monai_uq.ModelSpec(*arguments))
    assert "lacks the setting 'features'" in refusal(
        monai_uq.build_network, monai_uq.ModelSpec(*arguments, kind="volume")
    )
    assert "must be one of: volume" in refusal(lambda: monai_uq.ModelSpec(*arguments, kind="organ"))
