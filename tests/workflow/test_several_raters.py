"""Several labels a case, from the files to the tables."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from helpers import TINY_HIPPOCAMPUS, load, read_table, refusal, run_bundle, same_row, save
from scipy import ndimage
from scipy.special import softmax
from studies import AFFINE, VOXEL_ML, label_of, logits_of, write_members, write_study

import monai_uq
from monai_uq.cases.finder import find_labelled_cases
from monai_uq.metrics.raters import outlines_against_raters

RATERS = (1, 2, 3)


def opinion(case, rater):
    """The last rater sees nothing in the first case."""
    return label_of(case, 10 + rater) * ((case, rater) != (0, 3))


def write_rated(root, cases=range(2), folder="rater_{}"):
    shutil.rmtree(write_study(root, cases) / "labels")
    for case in cases:
        for rater in RATERS:
            save(root / folder.format(rater) / f"case{case:02}.nii.gz", opinion(case, rater), AFFINE)
    return root


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def probabilities(case, member):
        return softmax(logits_of(case, member), axis=3).astype(np.float32)

    return write_members(tmp_path_factory.mktemp("saved"), 2, range(4), probabilities)


def labels_found(data):
    return [[np.atleast_1d(case["label"]).tolist()] for case in find_labelled_cases(data)]


@pytest.mark.parametrize("folder", ["Reader {}", "labels/rater{}", "labels_{}", "masks-annotator{}"])
def test_a_folder_for_each_rater(tmp_path, folder):
    cases = find_labelled_cases(write_rated(tmp_path, folder=folder))
    assert cases[1]["label"] == [str(tmp_path / folder.format(rater) / "case01.nii.gz") for rater in RATERS]
    assert monai_uq.read_decathlon(tmp_path).cases == cases


def test_lists_and_descriptions_give_the_same_cases(tmp_path):
    expected = labels_found(write_rated(tmp_path))
    files = {f"images/case0{case}.nii.gz": [f"rater_{k}/case0{case}.nii.gz" for k in RATERS] for case in range(2)}
    wide = [",".join([image, *labels]) for image, labels in files.items()]
    long = [f"{image},{label},{label[6]}" for image, labels in files.items() for label in labels]
    for headings, rows in (
        ("image,Rater 1,Rater 2,Rater 3", wide),
        ("image,label,label_2,label_3", wide),
        ("image,label,Reader ID", long),
    ):
        (tmp_path / "list.csv").write_text("\n".join([headings, *rows]))
        assert labels_found(tmp_path / "list.csv") == expected
    entries = [{"image": image, "label": labels} for image, labels in files.items()]
    description = {"modality": {"0": "MR"}, "labels": {"1": "a", "2": "b"}, "training": entries}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    assert labels_found(tmp_path) == expected


def test_a_consensus_is_no_rater_and_a_rater_is_no_sequence(tmp_path, lesion_data):
    assert isinstance(find_labelled_cases(write_study(write_rated(tmp_path / "both"), range(2)))[0]["label"], str)
    for label in shutil.copytree(lesion_data, tmp_path / "lesions").glob("*/lesions.nii.gz"):
        shutil.copy(label.rename(label.with_name("rater_1.nii.gz")), label.with_name("rater_2.nii.gz"))
    found = monai_uq.read_lesion_cases(tmp_path / "lesions")
    assert (found.channels, len(found.cases[0]["label"])) == (["dwi", "flair", "t1", "t2"], 2)


def test_a_missing_rater_is_left_out_and_not_taken_for_empty(tmp_path, saved, caplog):
    (write_rated(tmp_path / "data") / "rater_2" / "case01.nii.gz").unlink()
    monai_uq.evaluate(saved, tmp_path / "data", tmp_path / "out")
    assert [row["raters"] for row in read_table(tmp_path / "out" / "scores.csv")] == ["3", "2"]
    assert "such as case01, lack a rater" in caplog.text
    (tmp_path / "data" / "list.csv").write_text("image,rater_1,rater_2\nimages/case01.nii.gz,rater_1/case01.nii.gz,\n")
    assert labels_found(tmp_path / "data" / "list.csv") == [[[str(tmp_path / "data/rater_1/case01.nii.gz")]]]


def test_scores_are_those_of_the_written_files(tmp_path, saved):
    monai_uq.evaluate(saved, write_rated(tmp_path / "data"), tmp_path / "out", num_outlines=4)
    row, folder = read_table(tmp_path / "out" / "scores.csv")[0], tmp_path / "out" / "case00"
    raters, seg = np.array([opinion(0, rater) for rater in RATERS]), load(folder / "case00_seg.nii.gz")

    def dice(first, second):
        sizes = {value: (first == value).sum() + (second == value).sum() for value in (1, 2)}
        return np.mean([2 * ((first == value) & (second == value)).sum() / size for value, size in sizes.items()])

    outlines = [load(folder / f"case00_outline_{number}.nii.gz") for number in range(1, 5)]
    indices = ([{k: np.flatnonzero(one == k) for k in (1, 2)} for one in labels] for labels in (outlines, raters))
    near = ndimage.distance_transform_edt((seg == 0) & (raters == 0).all(axis=0)) <= 2
    between, aleatoric = np.eye(3)[raters].var(axis=0, ddof=1).sum(axis=3), load(folder / "case00_aleatoric.nii.gz")
    expected = outlines_against_raters(*indices) | {
        "mean_dice": np.mean([dice(seg, rater) for rater in raters]),
        "rater_dice": dice(raters[0], raters[1]) / 3,
        "aleatoric_rater_correlation": np.corrcoef(aleatoric[near], between[near])[0, 1],
        "aleatoric_sum": aleatoric[near].sum(),
        "rater_variance_sum": between[near].sum(),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_rater_may_be_turned_but_not_on_another_grid(tmp_path, saved):
    path = write_rated(tmp_path / "data") / "rater_2" / "case01.nii.gz"
    expected = monai_uq.evaluate(saved, tmp_path / "data", tmp_path / "plain").summary
    nib.save(nib.load(path).as_reoriented([[1, -1], [0, 1], [2, 1]]), path)
    assert monai_uq.evaluate(saved, tmp_path / "data", tmp_path / "turned").summary == same_row(expected)
    save(path, opinion(1, 2)[:-2], AFFINE)
    message = refusal(monai_uq.evaluate, saved, tmp_path / "data", tmp_path / "cut")
    assert "rater_2/case01.nii.gz: the label's grid" in message


def test_an_interval_holds_every_rater_of_a_patient_who_may_not_be_missed(tmp_path):
    masks = write_members(tmp_path / "saved", 1, range(4)) / "member0"
    data = write_rated(tmp_path / "data", range(1, 4))
    calibration = monai_uq.calibrate(masks, data, tmp_path / "fit", level=0.75, confidence=0.5).calibration
    row = monai_uq.predict(masks, data / "images", tmp_path / "out", calibration).rows[0]
    errors = [int((opinion(k, r) == 1).sum()) - (label_of(k, 0) == 1).sum() for k in range(1, 4) for r in RATERS]
    assert row["volume_ml_1_high"] - row["volume_ml_1"] == pytest.approx(np.abs(errors).max() * VOXEL_ML)


def test_a_volume_bundle_trains_on_every_rater_and_is_scored_on_all(tmp_path):
    data = write_rated(tmp_path / "data", range(1, 5))
    assert len(monai_uq.one_per_rater(monai_uq.read_decathlon(data).cases)) == 12
    run_bundle("hippocampus_uq", "train", dataset_dir=data, output_dir=tmp_path, max_epochs=1, **TINY_HIPPOCAMPUS)
    options = {"checkpoint": tmp_path / "model.pt", "section": "validation", "num_samples": 2, "roi_size": 16}
    run_bundle("hippocampus_uq", "inference", "evaluate", dataset_dir=data, output_dir=tmp_path / "out", **options)
    assert read_table(tmp_path / "out" / "scores.csv")[0]["raters"] == "3"
    assert "one_per_rater" in refusal(monai_uq.LoadCased(["MR"], (0, 1, 2)), monai_uq.read_decathlon(data).cases[0])


def test_contours_are_scored_on_every_rater(heart_data, tmp_path):
    case = monai_uq.read_short_axis_cases(heart_data)[0]
    label = nib.load(case["label"])
    other = save(tmp_path / "other.nii.gz", np.roll(load(case["label"]), 2, axis=0), label.affine)
    dices = []
    for number, labels in enumerate([[case["label"]], [other], [case["label"], other]]):
        headings = ",".join(f"rater_{rater}" for rater in range(len(labels)))
        (tmp_path / "list.csv").write_text(f"image,{headings}\n{case['image']},{','.join(map(str, labels))}")
        run = monai_uq.evaluate("cardiac_contour_ppca", tmp_path / "list.csv", tmp_path / str(number), num_samples=2)
        dices.append(run.summary["mean_dice"])
    assert dices[2] == pytest.approx(np.mean(dices[:2]))
    assert dices[0] != dices[1]
    assert 0 < run.summary["energy_distance"] < 2
