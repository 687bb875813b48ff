import numpy as np
import pandas as pd
import pytest
from helpers import save

import monai_uq


def square(side):
    mask = np.zeros((12, 12, 2), dtype=np.uint8)
    mask[1 : 1 + side, 1 : 1 + side] = 1
    return mask


@pytest.mark.slow
def test_a_lone_missed_lesion_is_not_foretold_to_be_all_that_is_accepted(tmp_path):
    """Half of 28 patients have a lesion. The model misses one, which so few patients allow no accepted case to do."""
    for number in range(28):
        side, name = (5 + number % 3) * (number % 2), f"case{number:02}.nii"
        save(tmp_path / "data/images" / name, np.random.default_rng(number).random((12, 12, 2), dtype=np.float32))
        save(tmp_path / "data/labels" / name, square(side and side + 2))
        for member in range(3):
            save(tmp_path / f"saved/member{member}" / name, square(side + member - 1 if side and number > 1 else 0))
    fit = monai_uq.calibrate(tmp_path / "saved", tmp_path / "data", tmp_path / "fit")
    run = monai_uq.predict(
        tmp_path / "saved", tmp_path / "data/images", tmp_path / "out", fit.calibration, min_dice=0.5
    )
    assert (run.table("cases")["decision"] == "review").all()
    prices = pd.read_csv(tmp_path / "fit/calibration_decisions.csv")
    assert (prices["share_to_review"] == 1).all()
    assert prices["share_wrong_among_accepted"].isna().all()
