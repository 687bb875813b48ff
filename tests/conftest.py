import os
from pathlib import Path

import pytest
import torch
from helpers import TINY_HIPPOCAMPUS, TINY_STROKE, made_lenient, run_bundle

import monai_uq

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker ends alone."""
    items.sort(key=lambda item: item.path.name not in ("test_nnunet.py", "test_installed.py", "test_docs.py"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MONAI_UQ_DATA"):
        pytest.skip("MONAI_UQ_DATA does not name the folder of the real data")
    return Path(os.environ["MONAI_UQ_DATA"])


@pytest.fixture(scope="session")
def organ_data(tmp_path_factory):
    return monai_uq.write_organ_phantoms(tmp_path_factory.mktemp("organs"), num_cases=6)


@pytest.fixture(scope="session")
def organ_weights(organ_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("organ_training")
    run_bundle("hippocampus_uq", "train", dataset_dir=organ_data, output_dir=folder, max_epochs=2, **TINY_HIPPOCAMPUS)
    return folder / "model.pt"


@pytest.fixture(scope="session")
def lenient_weights(organ_weights):
    return made_lenient(organ_weights)


@pytest.fixture(scope="session")
def lesion_data(tmp_path_factory):
    return monai_uq.write_lesion_phantoms(tmp_path_factory.mktemp("lesions"), num_cases=4)


@pytest.fixture(scope="session")
def lesion_weights(lesion_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lesion_training")
    run_bundle("stroke_lesion_uq", "train", dataset_dir=lesion_data, output_dir=folder, max_epochs=1, **TINY_STROKE)
    return folder / "model.pt"


@pytest.fixture(scope="session")
def heart_data(tmp_path_factory):
    return monai_uq.write_heart_phantoms(tmp_path_factory.mktemp("hearts"), num_patients=5)


@pytest.fixture(scope="session")
def picture_data(tmp_path_factory):
    return monai_uq.write_picture_phantoms(tmp_path_factory.mktemp("pictures"), num_cases=8)
