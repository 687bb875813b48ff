"""Void scans and the reader's marks in a study."""

import shutil

import numpy as np
import pytest
from helpers import load, read_table, save
from scipy import stats
from studies import AFFINE, VOXEL_ML, label_of, write_members, write_study

import monai_uq
from monai_uq import InputError
from monai_uq.io.tables import write_csv
from monai_uq.studies.inference import estimate_mean
from monai_uq.viewer.session import Session

pytestmark = pytest.mark.usefixtures("without_page")
UNLIKE = "The scan is unlike those of the calibration in its contrast."


def equal_arms(**changes):
    """Four of the drug's 15 scans have the ``changes``."""
    sizes = np.tile(np.linspace(90, 110, 15), 2)
    rows = [{"size": size, "group": "drug" if number < 15 else "placebo"} for number, size in enumerate(sizes)]
    return [row | changes if number in (1, 5, 9, 13) else row for number, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("changes", "is_left_out"),
    [
        ({"size": 0, "familiarity": 0.048}, True),
        ({"size": 0, "familiarity": 0.09, "reason": f"Nothing was found. {UNLIKE}"}, True),
        ({"size": 300, "reason": "The model shows far less doubt than on any scan of the calibration."}, True),
        ({"size": 0, "familiarity": np.nan}, True),
        ({"size": 0, "reason": "Nothing was found."}, False),
    ],
)
def test_void_scans_are_left_out_but_a_familiar_empty_one_is_a_true_0(write_run, tmp_path, changes, is_left_out):
    rows = equal_arms(**changes)
    found = monai_uq.study(write_run(rows), tmp_path / "study")
    drug, difference = found.groups.iloc[0], found.differences.iloc[0]
    sizes = np.reshape([row["size"] for row in rows], (2, 15))
    of_all = sizes[0].mean(), stats.ttest_ind(*sizes, equal_var=False).pvalue
    assert (drug["mean_of_all"], difference["p_of_all"]) == pytest.approx(of_all, rel=1e-4)
    assert (drug["mean"], difference["p"]) == pytest.approx((100, 1) if is_left_out else of_all, rel=1e-4)
    assert (drug["n"], drug["n_left_out"], difference["n_left_out"]) == ((11, 4, 4) if is_left_out else (15, 0, 0))
    assert found.monitoring["n_left_out"][0] == 4 * is_left_out
    assert any("In 4 scan(s)" in note for note in found.notes) == is_left_out
    assert not is_left_out or not {"c001", "c005", "c009", "c013"} & set(found.to_label["case"])


def test_a_group_of_void_scans_has_no_mean_but_the_one_beside(write_run, tmp_path):
    rows = [row | {"familiarity": 0.02} if row["group"] == "drug" else row for row in equal_arms()]
    found = monai_uq.study(write_run(rows), tmp_path / "study", width="10%")
    assert found.groups["mean"].isna().tolist() == [True, False]
    assert found.groups["mean_of_all"].tolist() == pytest.approx([100, 100])
    assert found.differences[["mean", "p"]].isna().all(axis=None)
    assert "left out" in found.differences["reason"][0]


def test_a_void_visit_is_in_no_mean_change(write_run, tmp_path):
    rows = [{"patient": f"p{n}", "visit": visit, "size": 100 + n - visit} for n in range(6) for visit in (1, 2)]
    rows[1] |= {"size": 0, "familiarity": 0.02}
    found = monai_uq.study(write_run(rows), tmp_path / "study")
    (row,) = found.group_changes.itertuples()
    assert (row.n, row.n_left_out, row.mean, row.mean_of_all) == pytest.approx((5, 1, -1, -104 / 6))
    assert found.changes["left_out"].tolist() == [True] + [False] * 5


def test_agreement_leaves_out_void_scans_whose_labels_still_give_the_mean(write_run, tmp_path):
    rng = np.random.default_rng(0)
    true, errors = rng.normal(100, 10, 30), np.r_[[-60] * 3, rng.normal(0, 2, 27)]
    rows = [
        {"patient": f"p{n // 2}", "true": true[n], "size": true[n] + errors[n], "familiarity": 0.5 if n > 2 else 0.02}
        for n in range(30)
    ]
    found = monai_uq.study(write_run(rows), tmp_path / "study")
    of_patients, row = np.r_[errors[3], errors[4:].reshape(-1, 2).mean(axis=1)], found.agreement.iloc[0]
    expected = (of_patients.mean(), *stats.ttest_1samp(of_patients, 0).confidence_interval(), errors.mean(), 14, 3)
    columns = ["bias", "bias_low", "bias_high", "bias_of_all", "n", "n_left_out"]
    assert row[columns].tolist() == pytest.approx(expected, abs=1e-3)
    assert row["icc_of_all"] < 0.7 < 0.95 < row["icc"]
    (group,) = found.groups.itertuples()
    assert (group.mean, group.mean - group.uncorrected_mean) == pytest.approx((true.mean(), 0), abs=1.5)
    assert (group.n, group.mean) == pytest.approx((15, true.mean()), abs=1e-3)


@pytest.mark.parametrize(
    ("spread", "rate", "factor", "count"), [(0.1, 0.1, 0.5, 100), (0.1, 0.05, 2, 400), (0.3, 0.1, 0.5, 400)]
)
def test_a_corrected_mean_holds_although_ten_labels_often_show_no_failure(spread, rate, factor, count):
    rng, holds, patients = np.random.default_rng(0), [], np.arange(count)
    for _ in range(200):
        true = rng.normal(5, 5 * spread, count)
        predicted = true * np.where(rng.random(count) < rate, factor, 1) + rng.normal(0, 0.1, count)
        low, high = estimate_mean(predicted, np.where(patients < 10, true, np.nan), patients, count).interval
        holds.append(low <= 5 <= high)
    assert np.mean(holds) >= 0.93


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    """Of five cases, the last is empty."""
    root = write_study(tmp_path_factory.mktemp("marked"), range(5))
    write_members(root / "saved", 1, range(5), lambda case, _: label_of(case) * (case < 4))
    options = {"labels": ["left", "right"], "unions": {"both": [1, 2]}}
    return monai_uq.predict(root / "saved", root / "images", root / "out", **options).output_dir


@pytest.fixture
def out(predicted, tmp_path):
    return shutil.copytree(predicted, tmp_path / "out")


def mark(out, case, word, structure=""):
    viewer = Session(out)
    viewer.mark(case, viewer.layout(case)["version"], structure, word, None)


def means(out):
    return monai_uq.study(out, out.parent / "study").groups.set_index("structure")["mean"].to_dict()


def mean_size(cases, values):
    return pytest.approx(np.mean([np.isin(label_of(n), values).sum() * (n < 4) for n in cases]) * VOXEL_ML, rel=1e-5)


def test_a_rejected_case_and_a_rejected_structure_with_its_union_are_left_out(out):
    mark(out, "case00", "accepted", "left")
    mark(out, "case00", "rejected")
    mark(out, "case01", "rejected", "right")
    mark(out, "case02", "flagged")
    expected = {"left": mean_size([1, 2, 3], 1), "right": mean_size([2, 3], 2), "both": mean_size([2, 3], [1, 2])}
    assert means(out) == expected
    # Tables that are passed on come without the outlines.
    for folder in out.glob("case0?"):
        shutil.rmtree(folder)
    assert means(out) == expected


def test_an_accepted_void_scan_counts_and_so_does_the_new_size_of_a_corrected_outline(out):
    mark(out, "case04", "accepted")
    mark(out, "case00", "rejected")
    save(out / "case00" / "case00_seg.nii.gz", load(out / "case03" / "case03_seg.nii.gz").astype(np.uint8), AFFINE)
    assert means(out)["both"] == mean_size([3, 1, 2, 3, 4], [1, 2])


def test_a_corrected_outline_does_not_flatter_the_models_agreement(predicted, tmp_path):
    root = predicted.parent
    out = monai_uq.evaluate(root / "saved", root, tmp_path / "out").output_dir
    before = monai_uq.study(out, tmp_path / "before").agreement
    save(out / "case00" / "case00_seg.nii.gz", load(out / "case03" / "case03_seg.nii.gz").astype(np.uint8), AFFINE)
    after = monai_uq.study(out, tmp_path / "after")
    assert "1 scan(s) have a corrected outline" in " ".join(after.notes)
    assert after.agreement["bias_of_all"].tolist() == before["bias_of_all"].tolist() != []


def test_a_rejection_that_fits_no_case_stops_the_study(out):
    mark(out, "case00", "rejected")
    (out / "review.csv").write_text((out / "review.csv").read_text().replace("case00", "case 0"))
    with pytest.raises(InputError, match="that of 'case 0', fit no one case"):
        means(out)


def test_a_comparison_says_when_an_older_run_has_no_distance_for_its_misses(write_run, tmp_path):
    runs = [write_run([{"size": 1}] * 3, name) for name in ("old", "new")]
    for run, missed in zip(runs, ("", "90"), strict=True):
        (run / "scores.csv").write_text(f"case,dice_1,hd95_mm_1\nc000,0,{missed}\nc001,0.9,2\nc002,0.8,3\n")
    assert "The HD95 leaves out 1 case(s)" in " ".join(monai_uq.compare(runs, tmp_path / "compared").notes)


def test_a_comparison_counts_the_cases_for_which_only_one_run_has_a_distance(write_run, tmp_path):
    runs = [write_run([{"size": 1}] * 3, name) for name in ("right", "false_alarm")]
    for run, of_empty_case in zip(runs, ("1,", "0,90"), strict=True):
        (run / "scores.csv").write_text(f"case,dice_1,hd95_mm_1\nc000,{of_empty_case}\nc001,0.9,2\nc002,0.8,3\n")
    compared = monai_uq.compare(runs, tmp_path / "compared")
    assert compared.differences.set_index("score")["n"][["dice", "hd95_mm"]].tolist() == [3, 2]
    assert "1 case(s) are left out of hd95_mm, since only some runs" in " ".join(compared.notes)
    assert "older run" not in " ".join(compared.notes)


def test_a_run_whose_cases_are_links_to_another_disk_is_studied(out, tmp_path):
    before = means(out)
    (out / "case00").symlink_to((out / "case00").rename(tmp_path / "elsewhere"))
    assert means(out) == before


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_cut_off_structure_is_in_no_mean_whatever_its_label(write_run, tmp_path, has_labels):
    sizes = [100, 104, 40, 108, 112, 116]
    rows = [{"patient": f"p{n // 2}", "visit": n % 2, "size": size} for n, size in enumerate(sizes)]
    run = write_run([row | ({"true": row["size"]} if has_labels else {}) for row in rows])
    write_csv([row | {"cut_off": row["case"] == "c002"} for row in read_table(run / "structures.csv")], run / "cut.csv")
    (run / "cut.csv").replace(run / "structures.csv")
    found = monai_uq.study(run, tmp_path / "study")
    assert found.groups[["mean", "n_left_out", "mean_of_all"]].to_numpy().tolist() == [pytest.approx([108, 1, 580 / 6])]
    assert found.group_changes[["mean", "n"]].to_numpy().tolist() == [pytest.approx([4, 2])]
    assert "cut off" in found.changes["reason"][1]
    assert "cut off" in " ".join(found.notes)


def test_an_organ_that_leaves_the_scan_counts_once_the_reader_has_taken_it_off_the_edge(tmp_path):
    def liver(first):
        values = np.zeros((12, 9, 9), np.uint8)
        values[first:8, 2:7, 2:7] = 1
        return values

    for number, first in enumerate([2, 4, 0, 0]):
        save(tmp_path / f"images/p{number}.nii.gz", np.random.default_rng(number).random((12, 9, 9)), AFFINE)
        save(tmp_path / f"saved/p{number}.nii.gz", liver(first), AFFINE)
    out = monai_uq.predict(tmp_path / "saved", tmp_path / "images", tmp_path / "out", labels=["liver"]).output_dir

    def counted():
        row = monai_uq.study(out, tmp_path / "study").groups.iloc[0]
        return row["n_left_out"], row["mean"] / VOXEL_ML

    assert counted() == (2, pytest.approx(125))
    save(out / "p2/p2_corrected.nii.gz", liver(1), AFFINE)
    save(out / "p3/p3_corrected.nii.gz", np.roll(liver(0), 1, axis=1), AFFINE)
    assert counted() == (1, pytest.approx((150 + 100 + 175) / 3))
    assert monai_uq.Run(out).table("structures", reviewed=True)["cut_off"].iloc[3]
