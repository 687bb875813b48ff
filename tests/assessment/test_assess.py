"""One scan in Python: the result agrees with the tables of a run, and with sums that are made by hand."""

import json
import math

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import load, noise, refusal, save
from known_maps import blob_logits, ensemble_of
from monai.data import MetaTensor
from monai.transforms import LoadImage
from pandas.testing import assert_frame_equal
from scipy.special import softmax

import monai_uq

AFFINE = np.diag([1.0, 2, 1.5, 1])
LOGITS = blob_logits([(8, 10, 8), (18, 10, 8)])
LABEL = softmax(LOGITS, axis=1).mean(axis=0).argmax(axis=0)


class Known(monai_uq.Model):
    labels, identity = {1: "head", 2: "<b>tail</b>"}, "known"

    def __init__(self, samples=None):
        self.samples = softmax(LOGITS, axis=1) if samples is None else samples

    def predict(self, scan):
        return monai_uq.Prediction.from_probabilities(scan.image, self.samples, "softmax", self.labels)


@pytest.fixture
def case(tmp_path):
    image = save(tmp_path / "scan.nii", LOGITS[0, 1].astype(np.float32), AFFINE)
    return monai_uq.Case("scan", image, save(tmp_path / "truth.nii", np.roll(LABEL, 1, 0).astype(np.uint8), AFFINE))


def test_sizes_and_maps_are_those_of_the_samples_and_nothing_is_written(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = monai_uq.assess(Known(), case.images[0], unions={"both": [1, 2]}, lesions=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scan.nii", "truth.nii"]
    assert result["Head"] is result[1]
    assert (result[1].size.value, result[1].size.unit) == (pytest.approx(0.003 * np.sum(LABEL == 1)), "ml")
    assert result["both"].size.value == pytest.approx(0.003 * np.count_nonzero(LABEL))
    assert sum(own.size.value for own in result.of_kind("lesion")) == pytest.approx(result["both"].size.value)
    np.testing.assert_allclose(result.map("epistemic")[0], softmax(LOGITS, axis=1).var(axis=0).sum(axis=0), atol=1e-5)
    assert (result[1].size.has_interval, result.verdict.decision) == (False, "review")
    with pytest.raises(KeyError, match="1=head"):
        result["liver"]


def test_a_result_has_the_rows_and_the_outlines_that_a_run_writes(case, tmp_path):
    options = {"unions": {"both": [1, 2]}, "lesions": True, "diameter": True, "num_outlines": 1}
    result, run = (
        monai_uq.assess(Known(), case, **options),
        monai_uq.evaluate(Known(), [case], tmp_path / "out", **options),
    )
    for name in ("cases", "structures", "lesions", "scores"):
        numbers = result.table(name).select_dtypes("number")
        assert_frame_equal(numbers, run.table(name)[list(numbers)], check_dtype=False, rtol=1e-5)
    assert (next(result.outlines(1))[0].numpy() == load(tmp_path / "out/scan/scan_outline_1.nii.gz")).all()
    again = monai_uq.Run(tmp_path / "out")
    assert again.rows[0]["volume_ml_1"] == pytest.approx(run.rows[0]["volume_ml_1"], rel=1e-5)
    assert again.summary["mean_dice"] == run.summary["mean_dice"] == pytest.approx(result.comparison.mean_dice)


def test_a_tensor_gives_what_its_file_gives_and_without_an_affine_counts_pixels(case):
    _, members, inferer = ensemble_of(LOGITS, "softmax")
    model, values = monai_uq.open_model(members, inferer=inferer), torch.from_numpy(load(case.images[0]))[None]
    of_file, of_tensor = (monai_uq.assess(model, image) for image in (case.images[0], MetaTensor(values, AFFINE)))
    assert of_file.row == pytest.approx(of_tensor.row, nan_ok=True)
    assert str(monai_uq.assess(model, values.numpy())[1].size) == f"{np.sum(LABEL == 1)} pixels"


def test_options_hold_for_their_call_alone(case):
    model = monai_uq.open_model(Known(), diameter=True)
    assert not monai_uq.assess(model, case, diameter=False)[1].measures
    assert list(monai_uq.assess(model, case)[1].measures) == ["diameter_mm"]
    assert "Did you mean min_dice?" in refusal(monai_uq.assess, model, case, mindice=0.8)
    assert "Pass num_samples to open_model" in refusal(monai_uq.assess, model, case, num_samples=2)
    assert "structures are 1=head" in refusal(monai_uq.assess, model, case, unions={"both": [1, 3]})


def test_it_prints_and_draws_itself_and_names_stay_text(case):
    result = monai_uq.assess(Known(), case)
    assert f"head: {result[1].size.value:.4g} ml, confidence {result[1].confidence:.2f}" in repr(result)
    page = result._repr_html_()
    assert ("<b>" in page, "&lt;b&gt;tail" in page, "data:image/png" in page) == (False, True, True)
    figure = result.plot()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["head", "<b>tail</b>", "truth"]
    index = int(figure.axes[0].get_title().split()[1])
    shown = figure.axes[2].images[0].get_array().max()
    assert shown == pytest.approx(result.map("epistemic")[0, ..., index].max().item())


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (LOGITS, "no probabilities of a softmax"),
        (softmax(LOGITS, axis=1)[..., 1:], "on the image's grid"),
        (softmax(LOGITS, axis=1)[0], "on the image's grid"),
        (softmax(LOGITS[:, :2], axis=1), "1 structure(s)"),
        (np.full_like(LOGITS, math.nan), "no probabilities of a softmax"),
        ([], "no sample"),
    ],
)
def test_samples_that_are_no_probabilities_on_the_grid_are_refused(case, samples, cause):
    assert cause in refusal(monai_uq.assess, Known(samples), case)


def test_a_folder_of_several_cases_is_refused(case, tmp_path):
    assert "holds 2 cases" in refusal(monai_uq.assess, Known(), [case.images[0], case.labels[0]])


def test_what_does_not_say_what_it_is_gets_a_message(case, tmp_path):
    assert "MetaTensor(array.T[None])" in refusal(monai_uq.assess, Known(), np.zeros((1, 20, 20)))
    assert "ensure_channel_first" in refusal(
        monai_uq.assess, Known(), LoadImage()(save(tmp_path / "a.nii", noise(4, 9, 9)))
    )
    assert "is a Nifti1Image" in refusal(monai_uq.assess, Known(), nib.load(case.images[0]))
    assert "is a Run" in refusal(monai_uq.assess, Known(), case, monai_uq.Run(tmp_path))
    assert "is a class" in refusal(monai_uq.assess, Known, case)
    assert "no map 'inner_1'" in refusal(monai_uq.assess(Known(), dict(case)).map, "inner_1")


@pytest.mark.parametrize("folders", [("images", "labels"), ("imagesTr", "labelsTr")])
@pytest.mark.parametrize("labels", [{"whole": [1, 2], "core": [2]}, {"0": "background", "1": "rim", "2": "core"}])
def test_a_description_may_give_only_the_labels_or_the_regions(tmp_path, folders, labels):
    class Nested(monai_uq.Model):
        def predict(self, scan):
            masks = [LABEL > 0 if "whole" in labels else LABEL == 1, LABEL == 2]
            names = {1: "whole" if "whole" in labels else "rim", 2: "core"}
            return monai_uq.Prediction.from_probabilities(scan.image, [np.array(masks, float)], "sigmoid", names)

    for folder in folders:
        save(tmp_path / "data" / folder / "a.nii.gz", LABEL.astype(np.uint8), AFFINE)
    (tmp_path / "data" / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert monai_uq.evaluate(Nested(), tmp_path / "data", tmp_path / "out").summary["mean_dice"] == 1
    assert len(monai_uq.predict(Nested(), tmp_path / "data", tmp_path / "maps").rows) == 1


def test_the_error_of_a_failed_case_carries_the_run_of_the_others(case, tmp_path):
    (tmp_path / "broken.nii").write_text("no image")
    with pytest.raises(monai_uq.FailedCasesError) as caught:
        monai_uq.predict(Known(), [case.images[0], tmp_path / "broken.nii"], tmp_path / "out")
    run = caught.value.run
    assert ([row["case"] for row in run.rows], list(caught.value.errors)) == (["scan"], ["broken"])
    assert list(run.table("structures")["structure"]) == ["head", "<b>tail</b>"]
    assert "1 to review, 1 failed" in repr(run)
