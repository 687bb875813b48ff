"""The findings that a cohort shows."""

import numpy as np
import pytest
from abdomens import AFFINE, NAMES, abdomen, kinds, survey, write_cohort
from nibabel.affines import from_matvec
from scipy import ndimage

from monai_uq.auditing.api import audit
from monai_uq.calibration.usual import findings_in_cohort
from monai_uq.calibration.usual_range import UsualRange

UNNAMED = {value: f"label {value}" for value in NAMES}


@pytest.fixture(scope="module")
def clean():
    return {f"clean{seed}": survey(*abdomen(seed), UNNAMED) for seed in range(14)}


def spoiled(fault, seed=100):
    image, label = abdomen(seed)
    spleen = label == 4
    if fault == "exchanged":
        label = np.array([0, 1, 3, 2, 4], np.uint8)[label]
    elif fault in ("absent", "shifted", "small"):
        label[spleen] = 0
        label[{"absent": False, "shifted": np.roll(spleen, 9, 1), "small": ndimage.binary_erosion(spleen)}[fault]] = 4
        image = np.where(np.roll(spleen, 9, 1), np.roll(image, 9, 1), image) if fault == "shifted" else image
    elif fault == "stray":
        label[20:23, 2:5, 2:5] = 4
    elif fault == "unfinished":
        label[..., 12:][label[..., 12:] == 3] = 0
    elif fault == "bright":
        image[spleen] *= 1.6
    return image, label


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", {}),
        ("exchanged", {2: ["wrong_side"], 3: ["wrong_side"]}),
        ("absent", {4: ["absent"]}),
        ("shifted", {4: ["misplaced"]}),
        ("small", {4: ["size"]}),
        ("stray", {4: ["fragments"]}),
        ("bright", {4: ["brightness"]}),
    ],
)
def test_a_fault_is_named_without_any_names_although_three_scans_share_it(clean, fault, expected):
    faulty = dict.fromkeys("abc", survey(*spoiled(fault), UNNAMED))
    findings = {case: kinds(own) for case, own in findings_in_cohort(clean | faulty).items()}
    assert findings == {case: {} for case in clean} | dict.fromkeys(faulty, expected)


@pytest.mark.parametrize(
    ("radius", "hollow", "expected"), [(4.3, 6, {1: ["size"]}), (4.3, 4.3, {}), (0, 6, {1: ["absent"]})]
)
def test_a_small_cavity_is_outlying_only_if_it_has_left_its_wall(radius, hollow, expected):
    """The cohort's cavities vary threefold, as hearts do."""
    distance = np.linalg.norm(np.indices((26, 26, 26)) - 12.5, axis=0)

    def hollow_organ(radius, hollow, seed):
        image = np.random.default_rng(seed).normal(np.where(distance < hollow, 300, 100), 10)
        label = np.select([distance < radius, distance < hollow, distance < 11], [1, 0, 2], 0)
        return survey(image, label, {1: "label 1", 2: "label 2"})

    scans = {seed: hollow_organ(own, own, seed) for seed, own in enumerate(np.geomspace(4.5, 7.5, 20))}
    findings = findings_in_cohort(scans | {"small": hollow_organ(radius, hollow, 20)})
    assert {case: kinds(own) for case, own in findings.items() if kinds(own)} == (
        {"small": expected} if expected else {}
    )


def test_an_outline_that_stops_half_way_is_led_to_however_the_file_is_stored(clean):
    image, label = spoiled("unfinished")
    flipped = survey(image[..., ::-1], label[..., ::-1], UNNAMED, AFFINE * [1, 1, -1, 1])
    findings = findings_in_cohort(clean | {"plain": survey(image, label, UNNAMED), "flipped": flipped})
    assert [case for case, own in findings.items() if kinds(own)] == ["plain", "flipped"]
    for case, at in (("plain", 11), ("flipped", 28)):
        finding = findings[case][3][0]
        assert (finding.kind, finding.index[2]) == ("missing_slice", at)
        assert f"ends abruptly at slice {at} of axis 2" in str(finding)


def test_fields_of_view_may_differ_and_only_what_is_in_view_is_absent(clean):
    scans = dict(clean)
    for name, first, last in [("upper", 20, 40), ("lower", 0, 20), ("middle", 12, 29), ("lacking", 0, 20)]:
        image, label = (values[..., first:last] for values in abdomen(first + last))
        label = np.where(label == 2, 0, label) if name == "lacking" else label
        # Each scanner has an origin of its own.
        scans[name] = survey(image, label, UNNAMED, AFFINE @ from_matvec(np.eye(3), [30, -7, 3 * first]))
    findings = {case: kinds(own) for case, own in findings_in_cohort(scans).items() if kinds(own)}
    assert findings == {"middle": {value: ["cut_off"] for value in NAMES}, "lacking": {2: ["absent"]}}


def test_what_many_scans_have_is_no_finding(clean):
    """Such as an organ of one sex, or a contrast agent."""
    for fault in ("absent", "bright", "stray"):
        scans = clean | {seed: survey(*spoiled(fault, seed), UNNAMED) for seed in range(100, 108)}
        assert not any(map(kinds, findings_in_cohort(scans).values()))


def test_headers_that_are_all_mirrored_are_named_once(caplog):
    scans = {seed: survey(*abdomen(seed), NAMES, AFFINE * [-1, 1, 1, 1]) for seed in range(8)}
    scans["exchanged"] = survey(*spoiled("exchanged"), NAMES, AFFINE * [-1, 1, 1, 1])
    assert [case for case, own in findings_in_cohort(scans).items() if kinds(own)] == ["exchanged"]
    assert caplog.text.count("mirrored") == 1


def test_a_lone_structure_is_found_on_the_wrong_side_or_absent():
    scans = {seed: abdomen(seed) for seed in range(10)}
    scans[0], scans[1] = [values[::-1] for values in scans[0]], (scans[1][0], 0 * scans[1][1])
    findings = findings_in_cohort(
        {seed: survey(image, (label == 4).astype(int), {1: "organ"}) for seed, (image, label) in scans.items()}
    )
    assert [kinds(own) for own in findings.values()] == [{1: ["wrong_side"]}, {1: ["absent"]}, *[{}] * 8]


def test_odd_cohorts_give_no_finding_and_no_error():
    image, label = abdomen(0)
    empty, blank = survey(image, 0 * label), survey(np.full(label.shape, np.nan), label)
    for scans in ([], [empty] * 6, [blank] * 6, [survey(0 * image, label)], [survey(image, label)] * 6):
        assert not any(map(kinds, findings_in_cohort(dict(enumerate(scans))).values()))


def test_the_usual_range_of_normal_figures_withstands_outliers():
    figures = np.random.default_rng(0).normal(5, 2, (20, 4000))
    # Were the deviation known, 1.2% would lie beyond 2.5.
    new = UsualRange.of(figures[1:], 0).scores(figures[0])
    assert np.mean(np.abs(new) > 2.5) == pytest.approx(0.012, abs=0.01)
    figures[:3] = 100
    usual = UsualRange.of(figures, 0)
    assert (usual.scale.mean(), usual.centre.mean()) == pytest.approx((2, 5), abs=0.5)


def test_an_audit_of_five_scans_writes_what_they_show(tmp_path):
    scans = {f"clean{seed}": abdomen(seed) for seed in range(3)} | {
        fault: spoiled(fault) for fault in ("absent", "stray")
    }
    masks, images = write_cohort(tmp_path, scans)
    cases = audit(images, tmp_path / "out", masks).table("cases").set_index("case")["findings"].dropna()
    assert cases[cases != ""].to_dict() == {"absent": "Absent: label 4.", "stray": "In fragments: label 4."}
