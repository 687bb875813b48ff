import numpy as np
import pytest

from monai_uq.io.tables import write_csv


@pytest.fixture
def write_run(tmp_path):
    """Writes the tables of a calibrated run with one structure, from each case's "size", any "true" and its columns."""

    def write(rows, name="run"):
        cases, structures = [], []
        for number, given in enumerate(rows):
            own = {"case": f"c{number:03}", "familiarity": 0.5, "confidence": 0.9} | given
            size, true = float(own.pop("size")), float(own.pop("true", np.nan))
            low = 0.8 * size if own["familiarity"] > 0.05 else np.nan
            ours = {"volume_ml_1": size, "expected_dice": 0.9, "decision": "review", "report_id": 10**8 + number}
            cases.append({key: own.pop(key) for key in ("case", "confidence", "familiarity")} | ours | own)
            sizes = {"volume_ml": size, "volume_ml_low": low, "calibrated": low > 0, "true_volume_ml": true}
            structures.append({"case": cases[-1]["case"], "label": 1, "structure": "liver", **sizes})
        write_csv(cases, tmp_path / name / "cases.csv")
        write_csv(structures, tmp_path / name / "structures.csv")
        return tmp_path / name

    return write


@pytest.fixture
def without_page(monkeypatch):
    """Its plots take most of the time."""
    monkeypatch.setattr("monai_uq.studies.study.write_page", lambda *_: None)
