import shutil

import pytest
from browser import chromium
from viewer_runs import evaluate_volumes, serving, write_volumes


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory):
    root = tmp_path_factory.mktemp("viewer")
    write_volumes(root)
    return evaluate_volumes(root)


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def out(evaluated, tmp_path):
    """A copy of the run with its data, to be marked and spoilt."""
    return shutil.copytree(evaluated.parent, tmp_path / "study") / "out"


@pytest.fixture
def client(out):
    with serving(out) as client:
        yield client
