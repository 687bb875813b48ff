import pytest
from label_apps import organ_cases, small_app


@pytest.fixture
def served(organ_weights, tmp_path):
    return small_app(tmp_path / "app", checkpoint=organ_weights)


@pytest.fixture
def cases(organ_data, tmp_path):
    return organ_cases(organ_data, tmp_path, 3)
