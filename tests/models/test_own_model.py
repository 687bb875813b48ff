"""A subclass of Model on public names alone."""

import numpy as np
import pytest
from helpers import load, refusal, save
from pipelines import AFFINE, block

import monai_uq


class Thresholds(monai_uq.Model):
    labels = {0: "background", 4: "block"}  # noqa: RUF012

    def __init__(self, identity=None):
        self.identity, self.calls = identity, 0

    def predict(self, scan):
        self.calls += 1
        inside = [1 / (1 + np.exp(20 * (edge - scan.image.numpy()[0]))) for edge in (0.45, 0.55)]
        samples = [np.stack([1 - share, share]) for share in inside]
        return monai_uq.Prediction.from_probabilities(scan.image, samples, labels=self.labels)


@pytest.fixture
def cases(tmp_path):
    return [
        monai_uq.Case(
            f"case{n}",
            save(tmp_path / f"image{n}.nii", block() + n / 100, AFFINE),
            save(tmp_path / f"label{n}.nii", 4 * np.uint8(np.roll(block(), n % 2, axis=0) > 0.5), AFFINE),
        )
        for n in range(4)
    ]


def test_its_identity_decides_which_runs_and_calibrations_are_its_own(cases, tmp_path):
    calibration = monai_uq.calibrate(Thresholds("one"), cases, tmp_path / "fit", level=0.5).calibration
    for expected_calls in (1, 0):
        model = Thresholds("one")
        (row,) = monai_uq.predict(model, cases[0].images, tmp_path / "out", calibration).rows
        assert (model.calls, row["calibrated"], row["volume_ml_4"]) == (expected_calls, True, pytest.approx(0.768))
    np.testing.assert_array_equal(load(tmp_path / "out/image0/image0_seg.nii.gz"), load(cases[0].labels[0]))
    for other in ("two", None):
        assert "identity" in refusal(monai_uq.predict, Thresholds(other), cases, tmp_path / "other", calibration)


def test_without_an_identity_nothing_is_resumed_or_calibrated(cases, tmp_path):
    model = Thresholds()
    for expected_calls in (1, 2):
        monai_uq.predict(model, cases[0], tmp_path / "out")
        assert model.calls == expected_calls
    assert "has no identity" in refusal(monai_uq.calibrate, model, cases, tmp_path / "fit", level=0.5)
