"""Verdicts through the workflow."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch
from browser import chromium
from helpers import load, read_table, refusal, same_row, save
from scipy import ndimage
from scipy.special import softmax
from studies import AFFINE, label_of, logits_of, write_members, write_study

import monai_uq
from monai_uq.calibration.order import review_order
from monai_uq.cli import main
from monai_uq.label.ranking import ScoreBook
from monai_uq.label.served import ServedBundle

HEART = "cardiac_contour_ppca"


class Smoothing(torch.nn.Module):
    """Gives each voxel the class that is nearest to its neighbourhood's brightness."""

    def __init__(self, offset):
        super().__init__()
        self.classes = torch.nn.Parameter(torch.tensor([0, 1, 1.8]).view(1, 3, 1, 1, 1) + offset)

    def forward(self, image):
        smooth = (image + torch.nn.functional.avg_pool3d(image, 3, 1, 1)) / 2
        return -8 * (smooth - self.classes) ** 2


def model(**options):
    return monai_uq.open_model([Smoothing(-0.05), Smoothing(0.05)], labels=["kidney", "spleen"], **options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), range(20))


@pytest.fixture(scope="module")
def calibration(study, tmp_path_factory):
    return monai_uq.calibrate(model(), study, tmp_path_factory.mktemp("fit")).calibration


@pytest.fixture(scope="module")
def run(study, calibration, tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("scans"), load(study / "images" / "case00.nii.gz")
    scans = {
        "usual": (image, AFFINE),
        "noisy": (image + np.random.default_rng(0).normal(0, 1, image.shape), AFFINE),
        "mirrored": (image[::-1], AFFINE),
        "thin": (image, AFFINE @ np.diag([1, 1, 0.4, 1])),
        "dark": (0.1 * image, AFFINE),
        "one_organ": (image.clip(max=1.1), AFFINE),
    }
    for name, (values, affine) in scans.items():
        save(folder / "in" / f"{name}.nii.gz", values.astype(np.float32), affine)
    return monai_uq.predict(model(min_dice=0.5), folder / "in", folder / "out", calibration, report_names=True)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("noisy", "unlike those of the calibration"),
        ("thin", "unlike those of the calibration"),
        ("dark", "Nothing was found."),
        ("one_organ", "Every scan should hold spleen"),
    ],
)
def test_no_promise_is_made_for_a_strange_or_failed_case(run, case, words):
    (row,) = [row for row in read_table(run.output_dir / "cases.csv") if row["case"] == case]
    assert words in row["reason"]
    assert (row["decision"], row["calibrated"]) == ("review", "False")
    assert {row[name] for name in ("volume_ml_1_low", "volume_ml_2_high", "expected_dice_low", "accepted_up_to")} == {
        ""
    }
    structures = [row for row in read_table(run.output_dir / "structures.csv") if row["case"] == case]
    assert {(row["calibrated"], row["volume_ml_high"]) for row in structures} == {("False", "")}


def test_an_unusual_structure_loses_its_promises_alone(run):
    (case,) = [row for row in run.rows if row["case"] == "mirrored"]
    unusual, usual = (
        run.table("structures").query("case == 'mirrored'").sort_values("decision").to_dict("records")[::-1]
    )
    assert (case["decision"], case["void"], case["unfamiliar_in"]) == ("review", False, "")
    assert case["reason"] == f"Review {unusual['structure']}. {unusual['reason']}"
    assert unusual["reason"] == f"The size, shape or place of {unusual['structure']} is unusual."
    assert np.isnan([unusual["volume_ml_low"], unusual["expected_dice_low"], case["accepted_up_to"]]).all()
    assert np.isnan(case["expected_dice_low"])
    assert (unusual["void"], usual["void"], usual["decision"], usual["volume_ml_low"] > 0) == (
        True,
        False,
        "accept",
        True,
    )


def test_a_usual_case_is_accepted_and_comes_last_on_the_page(run):
    rows = {row["case"]: row for row in run.rows}
    usual = rows["usual"]
    assert (usual["decision"], usual["reason"], usual["calibrated"]) == ("accept", "", True)
    assert min(usual["accepted_up_to"], usual["expected_dice_low"]) >= 0.5
    assert max(usual["accepted_up_to"], usual["expected_dice_low"]) <= usual["expected_dice"]
    assert rows["dark"]["expected_dice"] == 0
    # A scan that is merely strange must not be called bad.
    assert rows["thin"]["expected_dice"] == pytest.approx(usual["expected_dice"], abs=1e-3)
    assert rows["noisy"]["expected_dice"] < usual["expected_dice"] - 0.05
    with chromium() as page:
        page.get((run.output_dir / "report.html").as_uri())
        names = [cell.text for cell in page.find_elements("css selector", ".case th")]
        assert (names[0], names[-1]) == ("dark", "usual")
        assert "Nothing was found." in page.find_element("css selector", ".verdict").text


def test_the_label_strategy_serves_the_cases_to_review_first(run, tmp_path):
    book = ScoreBook(ServedBundle(tmp_path, "bundle", {}, None))
    for row in run.rows:
        book.write(row["case"], "", "version", scores=row | ({"confidence": 0.0} if row["case"] == "usual" else {}))
    waiting, served = dict.fromkeys((row["case"] for row in run.rows), 0.0), []
    while waiting:
        served.append(book.choose(waiting, "least_confident"))
        del waiting[served[-1]]
    assert served == [row["case"] for row in sorted(run.rows, key=review_order)]
    assert served[-1] == "usual"


def test_everything_is_to_review_without_a_calibration_or_a_min_dice(study, calibration, tmp_path):
    def row(calibration, **options):
        return monai_uq.predict(model(**options), study / "images" / "case00.nii.gz", tmp_path, calibration).rows[0]

    rows = [row(None, min_dice=0.5), row(calibration), row(calibration, min_dice=0.999)]
    assert {row["decision"] for row in rows} == {"review"}
    for found, words in zip(rows, ("no calibration", "No min_dice", "below 0.999"), strict=True):
        assert words in found["reason"]
    assert np.isnan([rows[0]["expected_dice"], rows[0]["familiarity"]]).all()
    assert "such as 0.75" in refusal(model, min_dice=75)


def test_an_evaluation_shows_the_price_and_how_near_the_estimate_is(calibration, tmp_path):
    run = monai_uq.evaluate(model(min_dice=0.8), write_study(tmp_path / "new", range(20, 30)), tmp_path, calibration)
    dices = np.array([float(row["mean_dice"]) for row in read_table(tmp_path / "scores.csv")])
    accepted, expected = np.array([[row["decision"] == "accept", row["expected_dice"]] for row in run.rows]).T
    assert run.summary["expected_dice_error"] == pytest.approx(np.abs(expected - dices).mean(), abs=1e-5)
    assert run.summary["expected_dice_error"] < 0.05
    (price,) = [row for row in read_table(tmp_path / "decisions.csv") if row["min_dice"] == "0.8"]
    assert float(price["share_to_review"]) == pytest.approx(1 - accepted.mean())
    assert float(price["share_wrongly_accepted"]) == pytest.approx(np.mean(accepted * (dices < 0.8)))
    shares = [float(row["share_to_review"]) for row in read_table(calibration.with_name("calibration_decisions.csv"))]
    assert shares == sorted(shares)
    assert shares[0] < 0.2


def test_a_fault_in_the_second_channel_is_named(tmp_path):
    for case in range(6):
        image = load(write_study(tmp_path, [case]) / "images" / f"case{case:02}.nii.gz")
        save(tmp_path / "images" / f"case{case:02}.nii.gz", np.stack([image, image], axis=3), AFFINE)
    networks = [lambda image, member=member: member(image[:, :1]) for member in (Smoothing(-0.05), Smoothing(0.05))]
    two_channels = monai_uq.open_model(networks, inferer=monai_uq.EnsembleInferer())
    calibration = monai_uq.calibrate(two_channels, tmp_path, tmp_path / "fit", 0.75).calibration
    inverted = save(tmp_path / "inverted.nii.gz", np.stack([image, -image], axis=3), AFFINE)
    assert "in channel 2" in monai_uq.predict(two_channels, inverted, tmp_path / "out", calibration).rows[0]["reason"]


def test_a_calibration_holds_too_little_to_rebuild_a_scan(calibration):
    familiarity = json.loads(calibration.read_bytes())["verdicts"]["familiarity"]
    assert set(familiarity) == {"groups", "distances", "weights", "limit"}
    assert sum(len(group["centre"]) for group in familiarity["groups"].values()) < 100


def test_patients_are_the_unit_and_a_decision_needs_nineteen(study, tmp_path, capsys):
    saved = write_members(tmp_path / "saved", 2, range(20))

    def listed(patient_of):
        lines = [
            f"{study}/images/case{n:02}.nii.gz,{study}/labels/case{n:02}.nii.gz,p{patient_of(n)}" for n in range(20)
        ]
        (tmp_path / "list.csv").write_text("\n".join(["image,label,patient", *lines]))
        return tmp_path / "list.csv"

    main(["calibrate", str(saved), str(listed(lambda n: n // 2)), "--output_dir", str(tmp_path / "few")])
    assert "but there are 10. Add 6, or pass a --level of at most 0.85" in capsys.readouterr().err
    row = monai_uq.assess(saved, study / "images" / "case00.nii.gz", tmp_path / "few").row
    assert np.isnan([row["volume_ml_1_low"], row["expected_dice_low"], row["accepted_up_to"]]).all()
    assert (row["expected_dice"] > 0.5, row["familiarity"] > 0, row["calibrated"]) == (True, True, False)
    main(["calibrate", str(saved), str(listed(lambda n: n % 16)), "--output_dir", str(tmp_path / "fit")])
    assert "They probably hold 83 to 100%" in capsys.readouterr().err
    arguments = monai_uq.predict, saved, study / "images", tmp_path / "out", tmp_path / "fit"
    assert "needs 19. Calibrate with 3 more" in refusal(*arguments, min_dice=0.5)


@pytest.mark.parametrize("form", ["one mask", "masks", "probabilities"])
def test_saved_predictions_get_what_they_allow_in_any_orientation_and_unit(form, study, tmp_path):
    def content(case, member):
        return (
            softmax(logits_of(case, member), axis=3).astype(np.float32)
            if form == "probabilities"
            else label_of(case, member)
        )

    saved = write_members(tmp_path / "saved", 1 + 2 * (form == "masks"), range(20), content)
    calibration = monai_uq.calibrate(saved, study, tmp_path / "fit").calibration
    image = nib.load(study / "images" / "case00.nii.gz")
    turned = image.as_reoriented(np.array([[2, 1], [0, -1], [1, -1]]))
    save(tmp_path / "turned" / "case00.nii.gz", 1000 * turned.get_fdata(), turned.affine)
    save(tmp_path / "blurred" / "case00.nii.gz", ndimage.gaussian_filter(image.get_fdata(), 2), AFFINE)
    usual, other, blurred = (
        monai_uq.predict(
            saved, folder / "case00.nii.gz", tmp_path / "out" / folder.name, calibration, min_dice=0.3
        ).rows[0]
        for folder in (study / "images", tmp_path / "turned", tmp_path / "blurred")
    )
    assert other | {"report_id": 0} == same_row(usual | {"report_id": 0}, rel=1e-3)
    assert (usual["calibrated"], blurred["calibrated"]) == (True, False)
    assert np.isnan(blurred["expected_dice_low"])
    assert np.isnan(usual["expected_dice"]) == ("One hard mask" in usual["reason"]) == (form == "one mask")


def test_copies_of_one_member_are_not_taken_for_certainty(study, tmp_path):
    calibration = monai_uq.calibrate(
        write_members(tmp_path / "saved", 3, range(20)), study, tmp_path / "fit", identity="tool"
    ).calibration
    copies = write_members(tmp_path / "copies", 3, [0], lambda case, _: label_of(case, 0))
    (row,) = monai_uq.predict(
        copies, study / "images" / "case00.nii.gz", tmp_path / "out", calibration, min_dice=0.5, identity="tool"
    ).rows
    assert (row["calibrated"], row["decision"], "far less doubt" in row["reason"]) == (False, "review", True)


def test_the_shipped_hippocampus_knows_a_scan_that_is_upside_down_or_a_mask(real_data, tmp_path):
    folder, name = real_data / "Task04_Hippocampus", "hippocampus_299.nii.gz"
    image = load(folder / "imagesTr" / name)
    for case, values in {"a": image, "b": image[..., ::-1], "c": load(folder / "labelsTr" / name) > 0}.items():
        save(tmp_path / "in" / f"{case}.nii", values.astype(np.float32))
    rows = monai_uq.predict("hippocampus_uq", tmp_path / "in", tmp_path / "out", min_dice=0.7).rows
    assert [(row["calibrated"], row["decision"]) for row in rows] == [(True, "accept"), *[(False, "review")] * 2]


def test_finer_voxels_than_the_networks_are_no_stranger_but_a_wrong_size_is(real_data, tmp_path):
    image = load(real_data / "Task04_Hippocampus" / "imagesTr" / "hippocampus_299.nii.gz").astype(np.float32)
    fine = image.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    for case, values in {"fine": fine, "shrunk": image}.items():
        save(tmp_path / "in" / f"{case}.nii", values, np.diag([0.5, 0.5, 0.5, 1]))
    rows = monai_uq.predict("hippocampus_uq", tmp_path / "in", tmp_path / "out").rows
    assert {row["case"]: row["calibrated"] for row in rows} == {"fine": True, "shrunk": False}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["lost thickness", "unreadable"])
def test_a_failed_stack_takes_its_patients_ejection_fraction_with_it(fault, real_data, tmp_path):
    paths = sorted((real_data / "ACDC" / "training" / "patient005").glob("*frame??.nii.gz"))
    for path in paths:
        (tmp_path / path.name).symlink_to(path)
    third, image = tmp_path / "patient005_frame20.nii.gz", nib.load(paths[0])
    if fault == "unreadable":
        third.write_bytes(paths[0].read_bytes()[:9000])
        refusal(monai_uq.predict, HEART, tmp_path, tmp_path / "out")
    else:
        save(third, image.get_fdata() + 1, np.diag([*image.header.get_zooms()[:2], 1, 1]))
        monai_uq.predict(HEART, tmp_path, tmp_path / "out")
    first, _, failed = read_table(tmp_path / "out" / "cases.csv")
    assert (first["calibrated"], "ejection_fraction_percent" in first) == ("True", False)
    assert "no ejection fraction" in first["reason"]
    assert failed["volume_ml_3_high"] == ""
