import pytest
from audits import short_training, write_cohort

import monai_uq


@pytest.mark.slow
def test_an_audit_trains_and_judges_on_the_gpu(tmp_path, layers_seen):
    write_cohort(tmp_path, range(10))
    with short_training(6):
        run = monai_uq.audit(tmp_path / "data", tmp_path / "out", device="cuda")
    assert run.table("structures")["agreement"].notna().all()
    assert {str(device) for device, _ in layers_seen} == {"cuda"}
