import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import load, oblique_affine, read_table, refusal, run_module, save
from lesion_cohorts import write_cohort
from monai.transforms import Compose, LoadImaged, Orientationd, Spacingd
from nibabel.affines import apply_affine
from PIL import Image
from scipy.special import logit
from sklearn.metrics import roc_auc_score

import monai_uq
from monai_uq.calibration.lesion_order import lesion_order
from monai_uq.cli import main


class Stated(monai_uq.Model):
    """Gives the same probabilities (S, *spatial) of every scan."""

    identity = "stated"

    def __init__(self, probabilities):
        self.probabilities = probabilities

    def predict(self, scan):
        return monai_uq.Prediction.from_probabilities(scan.image, [self.probabilities], "sigmoid")


def ring_and_candidate():
    """A hollow piece with a faint rim, a speck, a patch below the threshold, and one too faint to list."""
    probability = np.zeros((24, 20, 8), dtype=np.float32)
    probability[1:12, 1:12, 1:5] = 0.3
    probability[2:11, 2:11, 2:4] = 0.9
    probability[4:9, 4:9] = 0
    probability[20, 3, 6], probability[16:20, 14:18, 2:6], probability[2:5, 16:19] = 0.7, 0.4, 0.05
    return probability


def assert_places_lie_inside(table, numbers):
    assert sorted(table["lesion"]) == list(np.unique(numbers)[1:])
    for row in table.itertuples():
        assert row.lesion in np.atleast_1d(np.atleast_3d(numbers)[row.i, row.j, row.k])
        assert (numbers == row.lesion).sum() == row.voxels


def test_pieces_and_candidates_are_numbered_and_placed_and_have_no_chance_without_a_calibration(tmp_path):
    probability = ring_and_candidate()
    image = save(tmp_path / "a.nii", probability, oblique_affine())
    run = monai_uq.predict(Stated(probability[None]), image, tmp_path / "out", lesions=True)
    table, numbers = run.table("lesions"), load(tmp_path / "out/a/a_lesions.nii.gz")
    assert table[["lesion", "found", "voxels"]].to_numpy().tolist() == [[1, True, 112], [2, True, 1], [3, False, 64]]
    assert list(table["mean_probability"]) == pytest.approx([0.9, 0.7, 0.4])
    assert table["p_true"].isna().all()
    assert "is_true" not in table
    assert_places_lie_inside(table, numbers)
    places = apply_affine(oblique_affine(), table[["i", "j", "k"]].to_numpy())
    np.testing.assert_allclose(table[["r_mm", "a_mm", "s_mm"]], places, atol=1e-3)
    assert (np.isin(numbers, [1, 2]) == load(tmp_path / "out/a/a_seg.nii.gz")).all()
    (structure,) = read_table(tmp_path / "out/structures.csv")
    assert [structure[name] for name in ("lesion_count", "lesion_count_low", "p_missed")] == ["2", "", ""]
    assert [row["lesion"] for row in sorted(table.to_dict("records"), key=lesion_order)] == [3, 2, 1]


def test_candidates_come_back_from_a_turned_and_resampled_grid(tmp_path):
    probability = np.kron(ring_and_candidate(), np.ones((2, 2, 2), dtype=np.float32))
    image = save(tmp_path / "a.nii", logit(probability.clip(1e-3, 1)), np.diag([-1.0, 1, -1, 1]))
    steps = [
        LoadImaged("image", ensure_channel_first=True),
        Orientationd("image", "ASR"),
        Spacingd("image", 0.7, mode="nearest"),
    ]
    options = {"preprocessing": Compose(steps), "activation": "sigmoid", "source": "augmentation", "flip_axes": [0]}
    network = torch.nn.Identity()
    table = monai_uq.predict(network, image, tmp_path / "out", lesions=True, **options).table("lesions")
    numbers = load(tmp_path / "out/a/a_lesions.nii.gz")
    assert_places_lie_inside(table, numbers)
    assert list(table["found"]) == [True, True, False]
    assert ((numbers == 3) == (probability == np.float32(0.4))).all()


def test_overlapping_pieces_hide_nothing_of_each_other(tmp_path):
    outer, inner = np.zeros((2, 12, 12, 6), dtype=np.float32)
    outer[1:11, 1:11, 1:5], inner[2:5, 2:5, 2:4], inner[7:9, 7:9, 2:4] = 0.9, 0.8, 0.3
    image = save(tmp_path / "a.nii", outer)
    table = monai_uq.predict(Stated(np.stack([outer, inner])), image, tmp_path / "out", lesions=True).table("lesions")
    assert table[["label", "found", "voxels"]].to_numpy().tolist() == [
        ["1", True, 400],
        ["2", True, 18],
        ["2", False, 8],
    ]
    assert_places_lie_inside(table, load(tmp_path / "out/a/a_lesions.nii.gz"))


def test_a_picture_with_more_pieces_than_a_byte_can_number(tmp_path):
    mask = np.zeros((30, 50), dtype=np.uint8)
    mask[::2, ::2] = 255
    for folder in ("masks", "images"):
        (tmp_path / folder).mkdir()
        Image.fromarray(mask).save(tmp_path / folder / "a.png")
    table = monai_uq.predict(tmp_path / "masks", tmp_path / "images", tmp_path / "out", lesions=True).table("lesions")
    assert len(table) == 375
    assert (np.array(Image.open(tmp_path / "out/a/a_seg.png"))[table["j"], table["i"]] > 0).all()
    assert_places_lie_inside(table, load(tmp_path / "out/a/a_lesions.nii.gz"))


def test_each_rater_has_a_say_in_whether_a_piece_is_true(tmp_path):
    probability = ring_and_candidate()
    marked = [probability > 0.5, probability > 0.8, probability == np.float32(0.4)]
    labels = [save(tmp_path / f"rater{number}.nii", mask.astype(np.uint8)) for number, mask in enumerate(marked)]
    case = monai_uq.Case("a", save(tmp_path / "a.nii", probability), labels)
    result = monai_uq.assess(Stated(probability[None]), case, lesions=True)
    table = result.table("lesions")
    assert list(table["is_true"]) == [True, False, False]
    assert list(table["rater_share"]) == pytest.approx([2 / 3, 1 / 3, 1 / 3])
    assert result.table("scores")["lesion_recall_1"][0] == pytest.approx(2 / 3)
    assert result.table("structures")["true_lesion_count"][0] == pytest.approx(4 / 3)
    assert "2 lesion(s)" in repr(result)


def test_a_size_that_no_true_lesion_has_gets_a_precision_alone(tmp_path):
    probability = ring_and_candidate()
    label = save(tmp_path / "label.nii", (probability > 0.8).astype(np.uint8))
    case = monai_uq.Case("a", save(tmp_path / "a.nii", probability), label)
    monai_uq.evaluate(Stated(probability[None]), [case], tmp_path / "out", lesions=True)
    scores = pd.read_csv(tmp_path / "out/lesion_scores.csv")[["true_lesions", "precision", "recall", "f1", "dice"]]
    expected = [[1, 1 / 2, 1, 2 / 3, 1 / 2], [0, 0, np.nan, np.nan, np.nan], [1, 1, 1, 1, 1]]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_false_share_is_refused_if_it_is_no_share_or_has_no_calibration(tmp_path):
    model, image = Stated(ring_and_candidate()[None]), save(tmp_path / "a.nii", ring_and_candidate())
    assert "between 0 and 1" in refusal(monai_uq.assess, model, image, max_false_share=20)
    assert "monai-uq calibrate" in refusal(monai_uq.assess, model, image, max_false_share=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["masks", "probabilities"])
def test_calibrate_and_evaluate_judge_count_and_keep_lesions(form, tmp_path, capsys):
    fit, test = write_cohort(tmp_path / "fit", range(30)), write_cohort(tmp_path / "test", range(30, 55))
    out = tmp_path / "out"
    main(["calibrate", str(fit / form), str(fit / "data"), "--identity", "x", "--output_dir", str(fit / "out")])
    command = ["evaluate", str(test / form), str(test / "data"), "--identity", "x", "--output_dir", str(out)]
    main([*command, "--calibration", str(fit / "out"), "--max_false_share", "0.25"])
    lesions, structures, true = (pd.read_csv(out / f"{name}.csv") for name in ("lesions", "structures", "true_lesions"))
    assert lesions["found"].all() == (form == "masks")

    judged = lesions[lesions["found"] & lesions["p_true"].notna()]
    assert set(judged["case"]) == set(lesions[lesions["found"]]["case"]) - set(structures[structures["void"]]["case"])
    summary = json.loads((out / "summary.json").read_text())
    assert summary["p_true_auroc_1"] == pytest.approx(roc_auc_score(judged["is_true"], judged["p_true"]), abs=1e-3)
    assert summary["p_true_auroc_1"] > summary["size_auroc_1"] + 0.2
    assert summary["p_true_sum_1"] == pytest.approx(judged["p_true"].sum(), rel=1e-4)
    assert summary["true_pieces_1"] == judged["is_true"].sum()
    assert summary["lesion_count_1_interval_coverage"] > 0.8

    for case, rows in lesions.groupby("case"):
        numbers, truth = load(out / case / f"{case}_lesions.nii.gz"), load(test / "data/labels" / f"{case}.nii")
        assert [truth[numbers == number].any() for number in rows["lesion"]] == list(rows["is_true"])
        assert (load(out / case / f"{case}_kept.nii.gz") == np.isin(numbers, rows["lesion"][rows["kept"]])).all()
    price = pd.read_csv(fit / "out/calibration_lesions.csv").set_index("max_false_share")
    assert price["share_missed"].is_monotonic_decreasing
    assert judged["p_true"][judged["kept"]].min() > judged["p_true"][~judged["kept"]].max()
    assert (~judged["is_true"][judged["kept"]]).mean() <= 0.25 < (~judged["is_true"]).mean()
    assert structures["expected_true_dropped"].sum() == pytest.approx(judged["p_true"][~judged["kept"]].sum(), rel=1e-4)

    log = "".join(capsys.readouterr())
    assert "Their size alone reaches" in log
    assert f"where all pieces miss {price['share_missed'][1]:.0%}" in log

    paid = pd.read_csv(out / "lesion_decisions.csv").set_index("max_false_share").loc[0.25]
    kept, of_judged = judged[judged["kept"]], ~structures["void"]
    assert paid["share_false"] == pytest.approx((~kept["is_true"]).mean(), abs=1e-5)
    detected = kept["is_true"].sum() / structures["true_lesion_count"][of_judged].sum()
    assert paid["share_missed"] == pytest.approx(1 - detected, abs=1e-5)

    everything, *by_size = pd.read_csv(out / "lesion_scores.csv").itertuples()
    assert everything.true_lesions == len(true) == structures["true_lesion_count"].sum()
    assert everything.recall == pytest.approx((true["pieces"] > 0).mean(), abs=1e-5)
    assert everything.precision == pytest.approx(lesions["is_true"][lesions["found"]].mean(), abs=1e-5)
    assert everything.f1_low < everything.f1 < everything.f1_high
    assert [row.size for row in by_size] == ["volume_ml from 0.001 to 0.01", "volume_ml from 0.01 to 0.1"]
    assert by_size[0].recall == pytest.approx((true["pieces"][true["volume_ml"] < 0.01] > 0).mean(), abs=1e-5)

    options = {"identity": "x", "max_false_share": 0.01}
    assert "cannot hold" in refusal(monai_uq.predict, test / form, test / "data/images", out, fit / "out", **options)
    again = monai_uq.predict(out, test / "data/images", tmp_path / "again", lesions=True).table("lesions")
    assert again["found"].sum() == lesions["found"].sum()


@pytest.mark.slow
def test_the_benchmark_judges_five_thousand_pieces(tmp_path):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    finished = run_module("lesions", tmp_path, tmp_path, "--parts", "speed", cwd=benchmarks)
    assert "| 5000 |" in finished.stdout, finished.stderr
    table = monai_uq.Run(tmp_path / "speed" / "5000_True").table("lesions")
    assert list(table["lesion"]) == list(range(1, 5001))
    assert table["p_true"].between(0, 1).all()
