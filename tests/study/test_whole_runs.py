"""From lists of cases, through real runs, to a study and a comparison."""

import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load, read_table, save
from scipy import stats
from scipy.special import softmax
from studies import AFFINE, VOXEL_ML, label_of, logits_of, write_members, write_study

import monai_uq
from monai_uq import InputError
from monai_uq.cli import main
from monai_uq.studies.rescans import rescanned

RELEASED = Path(__file__).parents[1] / "released"
UNION = {"both": [1, 2]}


def probabilities(case, member):
    return softmax(3 * logits_of(case, member), axis=3).astype(np.float32)


def write_list(root, count, labelled, name="list.csv"):
    lines = ["Image,Mask,Patient ID,Visit,Group,reason"]
    for case in range(count):
        label = f"labels/case{case:02}.nii.gz" if case < labelled else ""
        lines.append(f"images/case{case:02}.nii.gz,{label},p{case // 2},{case % 2 + 1},00{case // 2 % 2},=Ann Brown")
    (root / name).write_text("\n".join(lines))
    return root / name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_study(tmp_path_factory.mktemp("study"), range(20))
    write_members(root / "saved", 2, range(20), probabilities)
    return root


@pytest.fixture(scope="module")
def calibration(root):
    return monai_uq.calibrate(root / "saved", write_list(root, 20, 20, "all.csv"), root / "fit", 0.8).calibration


def test_the_tables_carry_the_list_its_labels_and_a_union(root, tmp_path):
    listed, out = write_list(root, 3, 2), tmp_path / "out"
    main(["predict", str(root / "saved"), str(listed), "--output_dir", str(out), "--unions", "both=1+2", "--lesions"])
    for name in ("cases", "structures", "lesions"):
        row = read_table(out / f"{name}.csv")[-1]
        assert (row["case"], row["patient"], row["Visit"], row["Group"]) == ("case02", "p1", "1", "001")
    assert read_table(out / "cases.csv")[0]["list_reason"] == "'=Ann Brown"
    rows = {(row["case"], row["label"]): row for row in read_table(out / "structures.csv")}
    size, true = (np.count_nonzero(label) * VOXEL_ML for label in (load(out / "case00/case00_seg.nii.gz"), label_of(0)))
    union = rows["case00", "1+2"]
    assert union["structure"] == "both"
    assert [float(union[name]) for name in ("volume_ml", "true_volume_ml", "signed_error")] == pytest.approx(
        [size, true, size - true], abs=1e-5
    )
    assert rows["case02", "1"]["true_volume_ml"] == ""
    assert "Ann Brown" not in (out / "report.html").read_text(encoding="utf-8")
    with pytest.raises(InputError, match=r"line 4 has no label.* use monai-uq predict"):
        monai_uq.evaluate(root / "saved", listed, tmp_path / "scored")


@pytest.mark.parametrize(
    ("union", "cause"),
    [
        ("1+2", "needs a name"),
        ("both=1", "two or more"),
        ("both=1+liver", "holds 'liver'"),
        ("Anterior=1+2", "name of a"),
    ],
)
def test_a_faulty_union_is_refused(root, tmp_path, union, cause):
    with pytest.raises(InputError, match=cause):
        monai_uq.predict(root / "saved", write_list(root, 1, 0), tmp_path, labels=["Anterior", "b"], unions=[union])


@pytest.mark.slow
def test_a_union_and_a_change_are_calibrated_as_wholes(root, calibration, tmp_path):
    monai_uq.evaluate(root / "saved", root / "all.csv", tmp_path / "out", calibration, unions=UNION)
    unions = [row for row in read_table(tmp_path / "out" / "structures.csv") if row["label"] == "1+2"]
    # With 10 patients, the plain rule's bound at 80% is the union's own largest error or the next.
    errors = sorted(abs(float(row["signed_error"])) / float(row["volume_ml_spread"]) for row in unions)
    plain = monai_uq.Calibration.read(calibration).sizes.plain_factors["1+2"]
    assert plain in (pytest.approx(errors[-count], rel=1e-4) for count in (1, 2))
    unions = [row for row in unions if row["calibrated"] == "True"]
    held = [
        float(row["volume_ml_low"]) <= float(row["true_volume_ml"]) <= float(row["volume_ml_high"]) for row in unions
    ]
    assert sum(held) >= 0.8 * len(errors)
    assert all(float(row["expected_dice_low"]) <= float(row["expected_dice"]) and row["decision"] for row in unions)
    monai_uq.predict(root / "saved", write_list(root, 4, 0), tmp_path / "new", calibration, unions=UNION)
    changes = (
        monai_uq.study(tmp_path / "new", tmp_path / "study").changes.query("structure == 'both'").dropna(subset="low")
    )
    factor = json.loads(calibration.read_text())["changes"]["factors"]["1+2"]
    assert len(changes)
    assert list(changes["high"] - changes["low"]) == pytest.approx(
        list(factor * (changes["before"] + changes["after"]))
    )


@pytest.mark.slow
def test_a_heart_has_unions_and_true_volumes_too(real_data, tmp_path):
    folder = real_data / "ACDC" / "training" / "patient005"
    monai_uq.evaluate("cardiac_contour_ppca", folder, tmp_path, unions=["ventricle=myocardium+left cavity"])
    wall, cavity, whole = read_table(tmp_path / "structures.csv")[:3]
    for column in ("volume_ml", "true_volume_ml"):
        assert float(whole[column]) == pytest.approx(float(wall[column]) + float(cavity[column]), rel=1e-4)
    assert float(whole["dice"]) > float(wall["dice"])


@pytest.mark.slow
def test_a_temperature_alone_makes_no_model_better(root, calibration, tmp_path, monkeypatch):
    saved = {}
    monkeypatch.setattr("monai_uq.studies.compare.save_figure", lambda figure, path: saved.update({path.name: figure}))
    for name, fit in (("plain", None), ("tempered", calibration)):
        monai_uq.evaluate(root / "saved", root / "all.csv", tmp_path / name, fit)
    eces = [[float(row["ece"]) for row in read_table(tmp_path / name / "scores.csv")] for name in ("plain", "tempered")]
    assert eces[0] != pytest.approx(eces[1], rel=0.01)
    compared = monai_uq.compare([tmp_path / "plain", tmp_path / "tempered"], tmp_path / "compared")
    scores = compared.differences.set_index("score")
    assert not {"ece", "interval_coverage"} & set(scores.index)
    assert scores.loc["untempered_ece", ["difference", "p_holm"]].tolist() == [0, 1]
    assert "Only tempered has a temperature" in compared.notes[0]
    assert (compared.outlines["dice"] == 1).all()
    for name, title in (("reliability.png", "without a temperature"), ("risk_coverage.png", "Risk and coverage")):
        ax = saved[name].axes[0]
        plain, tempered = (line.get_xydata() for line in ax.lines[-2:])
        assert title in ax.get_title()
        assert len(plain) > 1
        assert plain[-1] == pytest.approx(tempered[-1], rel=1e-4)


@pytest.fixture(scope="module")
def two_runs(root):
    """The second model's label values are swapped, and it loses half of a structure in case03."""

    def other(case, member):
        label = label_of(case, member + 2)
        label[:5] *= case != 3
        return np.array([0, 2, 1], dtype=np.uint8)[label]

    listed = write_list(root, 6, 6, "six.csv")
    (root / "dataset.json").write_text('{"labels": {"1": "left", "2": "right"}}')
    for name, content, labels in (("a", label_of, ["left", "right"]), ("b", other, ["right", "left"])):
        monai_uq.evaluate(
            write_members(root / f"saved_{name}", 1, range(6), content), listed, root / name, labels=labels
        )
    (root / "dataset.json").unlink()
    return [root / "a", root / "b"]


def test_runs_are_compared_by_patient_and_by_the_structures_names(two_runs, tmp_path):
    compared = monai_uq.compare(two_runs, tmp_path, names=["a|b", "50%_c"])
    first, second = (
        np.reshape([float(row[column]) for row in read_table(run / "scores.csv")], (3, 2)).mean(axis=1)
        for run, column in zip(two_runs, ("dice_1", "dice_2"), strict=True)
    )
    row = compared.differences.query("score == 'dice' and structure == 'left'").iloc[0]
    assert (row["n"], row["difference"]) == (3, pytest.approx(np.mean(second - first)))
    assert row["p"] == pytest.approx(stats.ttest_rel(second, first).pvalue)
    assert (row["low"], row["high"]) == pytest.approx(tuple(stats.ttest_rel(second, first).confidence_interval()))
    worst = compared.outlines.iloc[0]
    masks = [load(run / "case03/case03_seg.nii.gz") == value for run, value in zip(two_runs, (1, 2), strict=True)]
    assert (worst["case"], worst["structure"]) == ("case03", "left")
    assert worst["dice"] == pytest.approx(2 * np.sum(masks[0] & masks[1]) / np.sum(masks))
    assert r"| 50%\_c | a\|b |" in (tmp_path / "comparison.md").read_text()
    assert r"& 50\%\_c & a\textbar{}b &" in (tmp_path / "comparison.tex").read_text()


def test_runs_that_share_no_case_are_refused(two_runs, tmp_path):
    with pytest.raises(SystemExit, match=r"shares no case .* named like a, and theirs like case00"):
        main(["compare", str(two_runs[0]), str(RELEASED / "out"), "--output_dir", str(tmp_path)])
    with pytest.raises(InputError, match="two or more runs"):
        monai_uq.compare(two_runs[:1] * 2, tmp_path)


def test_a_run_of_the_first_release_is_studied_and_compared(tmp_path):
    copy = shutil.copytree(RELEASED / "out", tmp_path / "again" / "out")
    compared = monai_uq.compare([RELEASED / "out", copy], tmp_path / "compared")
    assert set(compared.differences["run"]) == {"again/out"}
    assert compared.differences.query("score == 'dice'")["mean"].tolist() == [0, 0.5]
    assert monai_uq.study(copy, tmp_path / "study").groups["mean"].tolist() == [0, 0.70875]


def test_a_simulated_rescan_moves_a_ball_and_keeps_its_volume_and_thick_slices():
    places = np.indices((40, 30, 24)) * np.reshape([1, 1.5, 2], (3, 1, 1, 1))
    ball = 1 + 9.0 * (np.linalg.norm(places - 21, axis=0) < 12)[None]
    copy = rescanned(ball, np.array([1, 1.5, 2]), np.random.default_rng(0))
    assert np.sum(copy > 5.5) == pytest.approx(np.sum(ball > 5.5), rel=0.02)
    assert np.any((copy > 5.5) != (ball > 5.5))
    stack = np.zeros((1, 20, 20, 5))
    stack[0, 5:15, 5:15, 2] = 1
    assert not np.delete(rescanned(stack, np.array([1, 1, 8]), np.random.default_rng(0)), 2, axis=3).any()


def test_simulated_rescans_are_listed_with_their_patients(tmp_path):
    for number, name in enumerate(("P1_left", "P1_right")):
        save(tmp_path / "scans" / f"{name}.nii.gz", logits_of(number)[..., 1].astype(np.float32), AFFINE)
    main(["rescan", str(tmp_path / "scans"), "--num_rescans", "1", "--output_dir", str(tmp_path / "simulated")])
    rows = read_table(tmp_path / "simulated" / "rescans.csv")
    assert [(row["patient"], row["visit"], row["simulated_from"]) for row in rows[1:3]] == [
        ("P1", "1", "P1_left"),
        ("P1", "0", "P1_right"),
    ]
    for case in monai_uq.find_images(tmp_path / "simulated" / "rescans.csv"):
        np.testing.assert_allclose(nib.load(case["image"]).affine, AFFINE)
