from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from foreign_bundles import write_bundle
from helpers import load, refusal
from label_apps import bundle_cases, small_app, update_json
from monai.bundle import run
from scipy.ndimage import binary_dilation, binary_erosion

from monai_uq.label.prediction import EDGES, ServedCase, find_bands, plain_scores
from monai_uq.label.writing import write_app


def assert_bands_follow_the_probabilities(prediction):
    prob = load(prediction.maps["prob"])
    variance = prob * (1 - prob)
    expected = np.digitize(variance if prob.ndim == 3 else variance.sum(axis=3) / 2, EDGES["total"])
    assert expected.any()
    # Resampling the variance differs a little from resampling the probability.
    assert (find_bands(prediction, "total") != expected).mean() < 0.05


@pytest.mark.parametrize("reduction", ["summary", "diagonal"])
def test_bands_of_a_softmax(served, cases, reduction):
    update_json(served.folder / "inference.json", {"reduction": reduction})
    prediction = ServedCase(served, cases[0]["image"])
    assert_bands_follow_the_probabilities(prediction)
    assert "must be one of" in refusal(find_bands, prediction, "aleatoric")


@pytest.mark.slow
def test_bands_of_a_sigmoid(request, tmp_path):
    cases, weights = bundle_cases("stroke_lesion_uq", request, tmp_path)
    served = small_app(tmp_path / "app", "stroke_lesion_uq", checkpoint=weights)
    update_json(served.folder / "inference.json", {"overlap": 0, "num_samples": 2})
    assert_bands_follow_the_probabilities(ServedCase(served, cases[0]["image"]))


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["cardiac_contour_ppca", "hippocampus_surface_ppca"])
def test_a_surfaces_bands_lie_along_its_mask(bundle, real_data, request, tmp_path):
    case = bundle_cases(bundle, request, tmp_path)[0][0]
    prediction = ServedCase(small_app(tmp_path / "app", bundle), case["image"])
    label, truth = prediction.label(), nib.load(case["label"])
    np.testing.assert_allclose(label.affine, truth.affine, atol=1e-4)
    mask, true_mask = label.numpy()[0] > 0, truth.get_fdata() > (bundle == "cardiac_contour_ppca")
    assert (mask & true_mask).sum() > 0.6 * (mask | true_mask).sum()
    outline = binary_dilation(mask, iterations=2) & ~binary_erosion(
        label.numpy()[0] == label.max().item(), iterations=2
    )
    assert outline[find_bands(prediction, "total") == 3].mean() > 0.7
    assert {"confidence", "epistemic"} <= prediction.scores.keys()


@pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:inverse has been called")
@pytest.mark.parametrize(("pipeline", "names"), [("no_activation", ["organ", "tumour"]), ("slices", ["organ"])])
def test_someone_elses_bundle_is_served_the_label_that_it_saves(pipeline, names, tmp_path):
    labels = dict(enumerate(["background", *names]))
    root = write_bundle(tmp_path / "theirs", pipeline, {"network_def::out_channels": len(labels)}, labels=labels)
    served = write_app(tmp_path / "app", str(root))
    update_json(served.folder / "inference.json", {"uq_num_samples": 2})
    prediction = ServedCase(served, str(root / "data" / "scan.nii.gz"))
    assert not (served.root / "eval").exists()
    run_id = "evaluating" if pipeline == "slices" else "run"
    run(run_id, config_file=list(map(str, served.config_files("inference"))), bundle_root=str(root))
    saved = root / "eval" / "scan"
    assert len(np.unique(load(saved / "scan_seg.nii.gz"))) > 1
    np.testing.assert_array_equal(prediction.label()[0], load(saved / "scan_seg.nii.gz"))
    np.testing.assert_allclose(load(prediction.maps["epistemic"]), load(saved / "scan_epistemic.nii.gz"), atol=1e-6)
    assert 0 < prediction.scores["confidence"] <= 1
    assert_bands_follow_the_probabilities(prediction)
    prediction.served = replace(served, labels={0: "background", 7: "other"})
    assert "a viewer needs one channel of [0, 7]" in refusal(prediction.label)


def test_weights_of_other_labels_are_refused(served, cases):
    other = replace(served, labels={0: "background", 1: "liver", 2: "tumour"})
    assert "Write another app" in refusal(ServedCase, other, cases[0]["image"])


def test_scores_fit_in_json():
    assert plain_scores({"a": float("nan"), "b": float("inf"), "c": 0.5}) == {"a": None, "b": None, "c": 0.5}
