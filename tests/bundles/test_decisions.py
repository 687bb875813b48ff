"""Confidence, calibration and the review page, through the bundle runner."""

import json

import monai
import nibabel as nib
import numpy as np
import pytest
from browser import chromium
from helpers import config_files, load, read_table, refusal, run_bundle, save
from monai.bundle import ConfigWorkflow

import monai_uq

ORGAN, HEART = "hippocampus_uq", "cardiac_contour_ppca"


@pytest.mark.slow
def test_one_command_calibrates_and_the_intervals_hold_on_its_cases(lenient_weights, tmp_path):
    data = monai_uq.write_organ_phantoms(tmp_path / "data", num_cases=14)
    options = {"dataset_dir": data, "checkpoint": lenient_weights, "num_samples": 2, "output_dir": tmp_path}
    calibrate = (run_bundle, ORGAN, "inference", "calibrate")
    assert "is a training case" in refusal(*calibrate, section="all", **options)
    run_bundle(*calibrate[1:], section="test", level=0.75, confidence=0.5, **options)
    spec = monai_uq.read_spec(tmp_path / "model.pt")
    assert (len(spec.split["calibration"]), spec.split["test"]) == (9, [])
    options |= {"checkpoint": tmp_path / "model.pt", "section": "calibration", "output_dir": tmp_path / "out"}
    run_bundle(ORGAN, "inference", "evaluate", **options)
    for row in read_table(tmp_path / "out" / "cases.csv"):
        assert (row["calibrated"], row["interval_level"]) == ("True", "0.75")
        seg = nib.load(tmp_path / "out" / row["case"] / f"{row['case']}_seg.nii.gz")
        volume = (seg.get_fdata() == 1).sum() * np.prod(seg.header.get_zooms()) / 1000
        assert float(row["volume_ml_1"]) == pytest.approx(volume, rel=1e-4)
    sizes = monai_uq.Run(tmp_path / "out").table("structures").query("label == '2'")
    assert sizes["true_volume_ml"].between(sizes["volume_ml_low"], sizes["volume_ml_high"]).sum() >= 7
    # The plain rule fits nothing to these cases, so the eighth of their nine errors is its factor.
    errors = sorted(sizes["signed_error"].abs() / sizes["volume_ml_spread"])
    assert monai_uq.Calibration.read(tmp_path).sizes.plain_factors["2"] == pytest.approx(errors[7], rel=1e-3)
    assert json.loads((tmp_path / "out" / "summary.json").read_bytes())["volume_2_interval_coverage"] is None


def test_metric_handlers_agree_with_the_summary(lenient_weights, tmp_path):
    metrics = {
        "brier": monai_uq.BrierScoreMetric(margin=2),
        "nll": monai_uq.NegativeLogLikelihoodMetric(margin=2),
        "error_auroc": monai_uq.ErrorDetectionMetric(),
        "aurc": monai_uq.RiskCoverageMetric("aurc"),
        "coverage": monai_uq.IntervalCoverageMetric(),
        "width": monai_uq.IntervalWidthMetric(),
        "filtered": monai_uq.FilteredDiceMetric(),
    }
    if hasattr(monai.metrics, "CalibrationErrorMetric"):
        from monai.metrics import CalibrationErrorMetric

        metrics["monai"] = CalibrationErrorMetric()
    options = {"checkpoint": str(lenient_weights)}
    others = monai_uq.write_organ_phantoms(tmp_path / "others", num_cases=8, seed=1)
    first, second = (tmp_path / f"{name}.csv" for name in ("first", "second"))
    for listed, numbers in ((first, range(4)), (second, range(4, 8))):
        lines = [f"{others}/imagesTr/phantom_00{n}.nii.gz,{others}/labelsTr/phantom_00{n}.nii.gz" for n in numbers]
        listed.write_text("\n".join(["image,label", *lines]))
    fit = monai_uq.calibrate(ORGAN, first, tmp_path / "fit", 0.5, checkpoint=lenient_weights, num_samples=2).calibration
    options |= {"dataset_dir": str(second), "calibration": str(fit), "output_dir": str(tmp_path / "out")}
    workflow = ConfigWorkflow(config_files(ORGAN, "inference", "evaluate"), num_samples=2, **options)
    workflow.initialize()
    evaluator = workflow.parser.get_parsed_content("evaluator")
    for name, metric in metrics.items():
        monai_uq.UncertaintyMetric(metric).attach(evaluator, f"handled_{name}")
    evaluator.run()
    figures = evaluator.state.metrics
    for name in ("coverage", "width"):
        figures[name] = np.nanmean([figures[f"volume_{value}_interval_{name}"] for value in (1, 2)])
    for name in metrics:
        if name in figures:
            assert figures[f"handled_{name}"] == pytest.approx(figures[name]), name
        else:
            assert 0 < figures[f"handled_{name}"] < 1, name


@pytest.mark.slow
def test_the_lesion_bundle_lists_lesions(lesion_data, lesion_weights, tmp_path):
    run_bundle(
        "stroke_lesion_uq",
        "inference",
        dataset_dir=lesion_data,
        checkpoint=lesion_weights,
        output_dir=tmp_path,
        num_samples=2,
    )
    found = [lesion for lesion in read_table(tmp_path / "lesions.csv") if lesion["found"] == "True"]
    for row in read_table(tmp_path / "cases.csv"):
        voxels = sum(int(lesion["voxels"]) for lesion in found if lesion["case"] == row["case"])
        assert voxels == load(tmp_path / row["case"] / f"{row['case']}_seg.nii.gz").sum()
        assert row["calibrated"] == "False"
    assert found


def test_the_shipped_hippocampus_is_calibrated_and_heeds_noise_but_not_padding(real_data, tmp_path):
    image = nib.load(real_data / "Task04_Hippocampus" / "imagesTr" / "hippocampus_244.nii.gz").get_fdata()
    save(tmp_path / "a_plain.nii.gz", image)
    save(tmp_path / "b_padded.nii.gz", np.pad(image, 12))
    save(tmp_path / "c_noisy.nii.gz", image + np.random.default_rng(0).normal(0, 2 * image.std(), image.shape))
    run_bundle(ORGAN, "inference", dataset_dir=tmp_path, output_dir=tmp_path / "out", num_samples=4)
    plain, padded, noisy = read_table(tmp_path / "out" / "cases.csv")
    assert padded | {"case": "a_plain"} == plain
    assert float(noisy["confidence"]) < float(plain["confidence"]) - 0.02
    assert plain["calibrated"] == "False"
    (row,) = monai_uq.predict(ORGAN, tmp_path / "a_plain.nii.gz", tmp_path / "usual").rows
    assert (row["calibrated"], row["interval_level"]) == (True, 0.9)


@pytest.mark.slow
def test_two_phases_give_an_ejection_fraction_and_a_page_of_ellipses(real_data, tmp_path):
    for path in (real_data / "ACDC" / "training" / "patient001").glob("*frame*"):
        (tmp_path / path.name).symlink_to(path)
    options = {"dataset_dir": tmp_path, "output_dir": tmp_path / "out", "figures": False}
    run_bundle(HEART, "inference", "evaluate", section="all", **options)
    diastole, systole = read_table(tmp_path / "out" / "cases.csv")
    low, fraction, high = (float(systole[f"ejection_fraction_percent{end}"]) for end in ("_low", "", "_high"))
    assert fraction == pytest.approx(
        100 - 100 * float(systole["volume_ml_3"]) / float(diastole["volume_ml_3"]), abs=0.01
    )
    volumes = [(load(path) == 3).sum() for path in sorted(tmp_path.glob("*_gt.nii.gz"))]
    assert low < 100 - 100 * volumes[1] / volumes[0] < high
    assert diastole["ejection_fraction_calibrated"] == "True"
    with chromium() as page:
        page.get((tmp_path / "out" / "report.html").as_uri())
        plots = page.find_elements("css selector", ".plots img")
        assert [plot.get_attribute("alt") for plot in plots] == ["Risk and coverage", "Reliability"]
        assert len(page.find_elements("css selector", "path.ellipses")) == 4
        assert "Ejection fraction" in page.find_element("css selector", "thead").text
