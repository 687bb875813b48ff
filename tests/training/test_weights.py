from dataclasses import replace

import pytest
import torch
from torch import nn

from monai_uq import InputError, ModelSpec, load_weights, read_spec, save_weights

SPEC = ModelSpec("bundle", ["T1"], {0: "background", 5: "organ"}, {"spacing": [1.0, 2.0]}, {"test": ["a"]})


@pytest.fixture
def path(tmp_path):
    save_weights(nn.Linear(2, 3), SPEC, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_the_file_is_a_plain_state_dictionary_that_knows_its_purpose(path):
    plain = torch.load(path, weights_only=True)
    assert list(plain) == ["weight", "bias"]
    assert torch.equal(load_weights(nn.Linear(2, 3), path).weight, plain["weight"])
    assert replace(read_spec(path, "bundle"), split=SPEC.split) == SPEC


def test_weights_that_do_not_fit_are_named(path):
    with pytest.raises(InputError, match=r"model\.pt.*weight has shape \(3, 2\), not \(4, 2\)"):
        load_weights(nn.Linear(2, 4), path)
    with pytest.raises(InputError, match="do not fit other"):
        read_spec(path, "other")


def test_a_pickled_object_is_not_loaded(tmp_path):
    torch.save(nn.Linear(2, 3), tmp_path / "model.pt")
    with pytest.raises(InputError, match="more than tensors and plain values"):
        load_weights(nn.Linear(2, 3), tmp_path / "model.pt")


def test_a_newer_format_is_refused(path):
    state = torch.load(path, weights_only=True)
    state._metadata["monai_uq.spec"]["format_version"] += 1
    torch.save(state, path)
    with pytest.raises(InputError, match="Upgrade monai_uq"):
        read_spec(path)
