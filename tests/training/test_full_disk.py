import errno
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY_HIPPOCAMPUS, config_files, refusal, run_bundle

import monai_uq


@pytest.mark.slow
def test_a_disk_that_fills_in_the_first_epoch_gives_one_line_and_no_run_to_resume(organ_data, organ_weights, tmp_path):
    resource = pytest.importorskip("resource")
    # model.pt would fit, and last.pt does not.
    limit = organ_weights.stat().st_size + 1000
    options = {"dataset_dir": organ_data, "output_dir": tmp_path, "max_epochs": 1, **TINY_HIPPOCAMPUS}
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", *config_files("hippocampus_uq", "train")]
    ended = subprocess.run(
        [*command, *(part for name, value in options.items() for part in (f"--{name}", str(value)))],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "last.pt: cannot be written" in ended.stderr.splitlines()[-1]
    assert "Traceback" not in ended.stdout + ended.stderr
    run_bundle("hippocampus_uq", "train", **options)
    assert (tmp_path / "model.pt").is_file()


@pytest.mark.slow
def test_weights_that_did_not_fit_are_written_on_resuming(organ_data, tmp_path, monkeypatch):
    options, write = {"dataset_dir": organ_data, "output_dir": tmp_path, **TINY_HIPPOCAMPUS}, Path.write_bytes

    def full_at_the_weights(path, content):
        if path.name.endswith("model.pt"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", full_at_the_weights)
        assert "No space left" in refusal(run_bundle, "hippocampus_uq", "train", max_epochs=1, **options)
    assert "--resume true" in refusal(run_bundle, "hippocampus_uq", "train", max_epochs=1, **options)
    run_bundle("hippocampus_uq", "train", max_epochs=2, resume=True, **options)
    assert monai_uq.read_spec(tmp_path / "model_until_epoch_1.pt").bundle == "hippocampus_uq"
