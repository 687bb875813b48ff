import io
import re
from urllib.request import urlopen

import numpy as np
import pytest
from abdomens import NAMES as ORGANS
from abdomens import abdomen, write_cohort
from audits import short_training
from browser import chromium, overflows, resize
from helpers import noise, read_table, save
from known_maps import blob_logits, result_of_samples
from monai.data import MetaTensor
from PIL import Image
from viewer_runs import GREEN, predict_picture

import monai_uq
from monai_uq.assessment.judging import judge
from monai_uq.auditing.api import audit
from monai_uq.calibration.order import review_order
from monai_uq.prediction.from_opinion import OpinionPrediction, SparseProbability
from monai_uq.workflow.review_table import ReviewTable
from monai_uq.workflow.tables import Outcome, note_case, write_tables

NAMES = ['<img src=x onerror="document.title=1">', "=1+1", "Zoë & {{ 7 * 7 }} </script>"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    table, ledger = (
        ReviewTable(tmp_path, report_names=True, with_lesions=True),
        {"<b>bad</b>": Outcome(error="<i>bad.nii</i>: is damaged.")},
    )
    for name, wander, radius in zip(NAMES, (0.5, 1.5, 1), (3, 4, 5), strict=True):
        logits = blob_logits([(9, 10, 8)], noise=wander, radius=radius)
        # The patient's right, stored first, has a small bright spot that the model is unsure of.
        logits[:, 1, 1:3, 9:11, 7:10] = np.linspace(-3, 3, 12)[:, None, None, None]
        result = result_of_samples(logits, {1: "<u>organ</u>"}, affine=np.diag([-1.0, 2, 4, 1]), lesions=True)
        ledger[name] = note_case([table], result)
    write_tables([table], ledger)
    resize(browser, 1280, 2000)
    browser.get((tmp_path / "report.html").as_uri())
    return browser


def texts(page, selector):
    return [element.text for element in page.find_elements("css selector", selector)]


def test_the_least_trustworthy_come_first_and_headings_sort(page, tmp_path):
    confidences = [float(row["confidence"]) for row in read_table(tmp_path / "cases.csv")[:3]]
    assert texts(page, ".case th") == [NAMES[index] for index in np.argsort(confidences)] != NAMES
    volume = page.find_element("xpath", "//button[contains(., 'organ')]")
    volume.click()
    assert texts(page, ".case th") == NAMES
    volume.click()
    assert texts(page, ".case th") == NAMES[::-1]


def test_names_stay_text_and_the_page_needs_nothing_else(page, tmp_path):
    assert page.title == "Cases to review"
    assert texts(page, ".failed > *") == ["<b>bad</b>", "Failed: <i>bad.nii</i>: is damaged."]
    assert "uncalibrated" in texts(page, ".case")[0]
    assert page.execute_script("return [...document.images].every(it => it.src.startsWith('data:') && it.naturalWidth)")
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not page.get_log("browser")
    rows = read_table(tmp_path / "cases.csv")
    assert [row["case"] for row in rows] == [NAMES[0], "'=1+1", NAMES[2], "<b>bad</b>"]
    assert (rows[3]["confidence"], rows[3]["error"]) == ("", "<i>bad.nii</i>: is damaged.")
    assert {row["case"] for row in read_table(tmp_path / "lesions.csv")} == {row["case"] for row in rows[:3]}


def test_pictures_have_the_true_aspect_and_the_patients_right_on_the_left(page):
    figure = page.find_elements("css selector", ".case")[-1].find_element("css selector", "figure")
    assert texts(figure, "b") == list("RLAP")
    size = figure.find_element("css selector", ".panel").size
    assert size["height"] == pytest.approx(size["width"], rel=0.04)
    shot = Image.open(io.BytesIO(figure.find_elements("css selector", ".map img")[1].screenshot_as_png))
    brightest = np.asarray(shot.convert("L"))[20:].max(axis=0).argmax()
    assert brightest < shot.width / 3


def test_a_search_hides_the_other_cases_and_the_legend_explains_what_is_shown(page):
    assert texts(page, "dt") == [
        *("Verdict", "Confidence", "Size and interval", "Lesions", "Outline"),
        *("Aleatoric", "Epistemic", "Colour of the maps"),
    ]
    page.find_element("css selector", "input").send_keys("ZOË calibration")
    assert list(filter(None, texts(page, "tbody th"))) == [NAMES[2]]


# The second is A4 within its margins.
@pytest.mark.parametrize(("width", "media"), [(800, "screen"), (703, "print")])
def test_nothing_is_cut_off_on_a_narrow_screen_or_on_paper(page, width, media):
    resize(page, width)
    page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media})
    is_cut = overflows(page)
    page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert not is_cut


def test_a_picture_is_upright_large_in_colour_and_without_directions(browser, tmp_path):
    resize(browser, 1280, 2000)
    browser.get((predict_picture(tmp_path, scale=8) / "report.html").as_uri())
    picture = browser.find_element("css selector", ".panel img")
    assert (texts(browser, ".panel b"), picture.get_property("naturalWidth") >= 46 * 8) == ([], True)
    pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot_as_png)).convert("RGB")).astype(int)
    green = np.argwhere((pixels[..., 1] > 200) & (pixels[..., [0, 2]] < 70).all(axis=2)).mean(axis=0)[::-1]
    # From the middle of the mask, in a square that is 1.4 times as wide.
    np.testing.assert_allclose((green / len(pixels) - 0.5) * 46 * 1.4, np.add(GREEN, 0.5) - (33, 19), atol=0.5)


def colours(element, selector, style):
    script = "return arguments[0].map(part => getComputedStyle(part, arguments[1])[arguments[2]])"
    parts = element.find_elements("css selector", selector)
    return element.parent.execute_script(script, parts, "::before" if selector == ".key" else None, style)


def shown_at(panel, x_share=0.5, y_share=0.5):
    """The grey value of a panel's scan at a place."""
    picture = Image.open(urlopen(panel.find_element("css selector", "img").get_attribute("src"))).convert("L")
    return picture.getpixel((int(x_share * picture.width), int(y_share * picture.height)))


def mark_of(panel):
    return [
        float(share) / 100
        for share in re.findall(r"([\d.]+)%", panel.find_element("css selector", ".mark").get_attribute("style"))
    ]


def test_of_many_structures_each_listed_one_has_its_own_picture_and_colour(browser, tmp_path):
    """The three worst would share a colour, lie in different slices, and alone are bright."""
    truth, image, worst = np.zeros((60, 60, 26), np.uint8), noise(60, 60, 26), [13, 1, 37]
    boxes = [
        tuple(slice(3 + step * at, 9 + step * at) for at, step in zip(place, (11, 11, 12), strict=True))
        for place in np.ndindex(5, 4, 2)
    ]
    for value, box in enumerate(np.array(boxes)[np.random.default_rng(0).permutation(40)], start=1):
        truth[tuple(box)] = value
    label = truth.copy()
    for value, kept in zip(worst, (3, 4, 5), strict=True):
        image[truth == value] = 1000
        label[(truth == value) & (np.indices(truth.shape)[0] >= np.nonzero(truth == value)[0].min() + kept)] = 0
    for folder, values in (("images", image), ("labels", truth), ("saved", label)):
        save(tmp_path / folder / "a.nii", values)
    names = [f"{value}=a_very_long_name_of_a_muscle_{value}" for value in range(1, 41)]
    monai_uq.evaluate(tmp_path / "saved", tmp_path, tmp_path / "out", labels=names)
    resize(browser, 800, 2000)
    browser.get((tmp_path / "out" / "report.html").as_uri())
    listed = browser.find_element("css selector", ".worst")
    assert [int(name.split("_")[-1]) for name in texts(listed, ".key")[:3]] == worst
    keys = colours(listed, ".key", "backgroundColor")
    assert colours(browser.find_element("css selector", ".case"), ".outline", "stroke") == keys
    assert len(set(keys)) == 5
    assert [shown_at(panel) > 240 for panel in listed.find_elements("css selector", ".panel")[:3]] == [True] * 3
    key = listed.find_element("css selector", ".key")
    assert (key.find_element("css selector", "span").location["y"], overflows(browser)) == (key.location["y"], False)


def test_several_raters_are_drawn_and_their_mean_is_called_one(browser, tmp_path):
    nodule = np.zeros((40, 40), np.uint8)
    nodule[5:12, 20:30] = 255
    masks = {"saved": 0 * nodule, "1": 0 * nodule, "2": nodule, "3": 0 * nodule, "4": np.roll(nodule, 3, 0)}
    for folder, pixels in (masks | {"images": noise(40, 40).astype(np.uint8)}).items():
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / "a.png")
    case = monai_uq.Case("a", tmp_path / "images" / "a.png", [tmp_path / rater / "a.png" for rater in "1234"])
    monai_uq.evaluate(tmp_path / "saved", [case], tmp_path / "out", labels=["1=nodule"])
    browser.get((tmp_path / "out" / "report.html").as_uri())
    case = browser.find_element("css selector", ".case")
    assert "0.500\nmean of 4 raters" in case.text
    assert texts(case, ".raters .key")[:2] == ["Rater 1 marked nothing: Dice 1.00", "Rater 2: Dice 0.00"]
    keys = colours(case.find_element("css selector", ".raters"), ".key", "backgroundColor")
    assert (colours(case, ".truth", "stroke"), len(set(keys))) == (keys[1::2], 4)


def test_a_search_finds_a_case_of_which_one_unlisted_structure_is_unfamiliar(browser, tmp_path):
    table = ReviewTable(tmp_path, report_names=True)
    result = result_of_samples(
        blob_logits([(5 + 3 * at, 10, 8) for at in range(7)], 2, radius=2),
        {value: f"ball {value}" for value in range(1, 8)},
    )
    ledger = {name: note_case([table], result) for name in ("odd", "usual")}
    rows = ledger["odd"].notes["review"]["entry"]["structures"]
    max(rows, key=lambda row: row["confidence"])["unfamiliar_in"] = "its shape"
    write_tables([table], ledger)
    browser.get((tmp_path / "report.html").as_uri())
    browser.find_element("css selector", "input").send_keys("unfamiliar")
    assert list(filter(None, texts(browser, "tbody th"))) == ["odd"]


def test_lesions_are_listed_most_doubtful_first_and_pictured_where_they_lie(browser, tmp_path):
    image, probability = noise(80, 40, 30), np.zeros((80, 40, 30), np.float32)
    chances = [0.9, 0.55, 0.99, 0.4, 0.7, 0.8, 0.85, 0.95, 0.97, 0.75]
    for number, chance in enumerate(chances):
        box = np.s_[4 + 7 * number : 7 + 7 * number, 10:13, 2 + 2 * number : 5 + 2 * number]
        image[box], probability[box] = 1000, chance
    save(tmp_path / "saved" / "a.nii", probability)
    run = monai_uq.predict(tmp_path / "saved", save(tmp_path / "a.nii", image), tmp_path / "out", lesions=True)
    resize(browser, 800, 2000)
    browser.get((run.output_dir / "report.html").as_uri())
    browser.find_element("css selector", ".others summary").click()
    listed, rows = texts(browser, ".lesions li, .more li"), run.table("lesions").set_index("lesion")
    stated = [float(re.search(r"probability ([\d.]+),", text)[1]) for text in listed]
    assert stated == [0.55, 0.4, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 0.97, 0.99]
    for text in listed:
        row = rows.loc[int(re.search(r"\d+", text)[0])]
        assert f"at ({row.i}, {row.j}, {row.k})" in text
        assert text.startswith("Lesion" if row.found else "Candidate")
    assert [shown_at(panel) > 240 for panel in browser.find_elements("css selector", ".lesions .panel")] == [True] * 8
    assert "9\nand 1 candidate(s)" in texts(browser, ".case")[0]
    assert not overflows(browser)


def test_findings_come_first_and_their_pictures_lead_to_them(browser, tmp_path):
    scans = {name: abdomen(seed) for seed, name in enumerate(["clean", "cut", "stray"])}
    scans["cut"] = tuple(values[..., :26] for values in scans["cut"])
    image, label = scans["stray"]
    image[40:44, 4:8, 3:6], label[40:44, 4:8, 3:6] = 3000, 4
    run = monai_uq.predict(*write_cohort(tmp_path, scans), tmp_path / "out", labels=ORGANS, report_names=True)
    resize(browser, 1366, 2000)
    browser.get((run.output_dir / "report.html").as_uri())
    assert texts(browser, ".case th") == ["stray", "cut", "clean"]
    stray, cut, clean = (
        case.find_element("css selector", ".worst li") for case in browser.find_elements("css selector", ".case")
    )
    assert ("spleen" in stray.text, "In fragments" in stray.text) == (True, True)
    assert shown_at(stray, *mark_of(stray)) > 240
    # Only a slice that stands upright shows where the scan ends.
    assert (texts(cut, "b"), "≥" in cut.text, "≥" in clean.text) == (list("RLSI"), True, False)
    browser.find_element("css selector", "input").send_keys("cut off")
    assert list(filter(None, texts(browser, "tbody th"))) == ["cut"]


def test_a_ct_shows_an_organ_in_the_window_of_its_tissue(browser, tmp_path):
    """From air to bone, the organ would be a twentieth brighter than the fat beside it."""
    image, label = np.full((40, 40, 8), -100, np.float32), np.zeros((40, 40, 8), np.uint8)
    image[:14], image[26:], image[17:23, 17:23, 2:6], label[17:23, 17:23, 2:6] = -1000, 1000, 40, 1
    save(tmp_path / "saved" / "a.nii", label)
    monai_uq.predict(tmp_path / "saved", save(tmp_path / "a.nii", image), tmp_path / "out")
    browser.get((tmp_path / "out" / "report.html").as_uri())
    panel = browser.find_element("css selector", ".panel")
    assert (shown_at(panel), shown_at(panel, 0.5, 0.1)) == pytest.approx((255 * 200 / 400, 255 * 60 / 400), abs=8)


def test_a_second_opinion_is_drawn_where_it_lies(browser, tmp_path):
    mask = np.zeros((30, 30, 5), bool)
    mask[5:10, 10:20, 2] = True
    theirs = np.flatnonzero(np.roll(mask, 6, 0))
    image = MetaTensor(noise(1, *mask.shape))
    opinions = {1: SparseProbability(theirs, np.ones(len(theirs), np.float32))}
    prediction = OpinionPrediction(image, {1: np.flatnonzero(mask)}, opinions, {1: "organ"}, True, {})
    table = ReviewTable(tmp_path)
    result = judge(monai_uq.Scan(monai_uq.Case("a"), image), prediction, None, monai_uq.Options())
    write_tables([table], {"a": note_case([table], result)})
    browser.get((tmp_path / "report.html").as_uri())
    boxes = [
        browser.execute_script(f"return document.querySelector('{line}').getBBox().x")
        for line in (".outline", ".opinion")
    ]
    # The first axis rises towards the patient's right, which is shown on the left.
    assert boxes[0] - boxes[1] == pytest.approx(6, abs=0.1)


def test_an_accepted_case_with_a_fault_is_not_left_to_the_end():
    rows = [
        {"decision": "review", "expected_dice": 0.99},
        {"decision": "accept", "expected_dice": 0.95, "findings": "On the wrong side: liver."},
        {"decision": "accept", "expected_dice": 0.9},
        {"decision": "accept", "expected_dice": 0.92, "findings": "Cut off: liver."},
    ]
    assert sorted([*rows[2:], rows[1], rows[0]], key=review_order) == rows


@pytest.mark.slow
def test_an_audit_is_ordered_by_suspicion_and_leads_to_the_disagreement(browser, tmp_path):
    scans = {f"scan{seed}": abdomen(seed) for seed in range(12)}
    scans["scan5"][1][...] = np.array([0, 1, 3, 2, 4])[scans["scan5"][1]]
    masks, images = write_cohort(tmp_path, scans)
    with short_training(20):
        run = audit(images, tmp_path / "out", masks, labels=ORGANS, report_names=True)
    resize(browser, 800, 2000)
    browser.get((run.output_dir / "report.html").as_uri())
    cases, structures = run.table("cases").set_index("case"), run.table("structures").set_index(["case", "structure"])
    names = texts(browser, ".case th")
    assert cases["suspicion"][names].is_monotonic_decreasing
    first = browser.find_element("css selector", ".worst li")
    row = structures.loc[names[0], texts(first, ".key")[0]]
    assert row["suspicion"] == cases["suspicion"].max()
    assert f"agreement {row['agreement']:.2f}" in first.text
    assert f"Slice {row['disagreement_k']:.0f} of axis 2" in first.text
    assert shown_at(first.find_element("css selector", ".map"), *mark_of(first)) > 200
    assert f"{(cases['suspicion'] >= 2).sum()} case(s) have a suspicion of 2" in texts(browser, "body")[0]
    assert ("calibration" in texts(browser, "body")[0], overflows(browser)) == (False, False)


@pytest.mark.slow
def test_the_crop_holds_the_widest_ellipses(browser, real_data, tmp_path):
    monai_uq.predict("cardiac_contour_ppca", next(real_data.glob("ACDC/**/patient005_frame13.nii.gz")), tmp_path)
    browser.get((tmp_path / "report.html").as_uri())
    shares = browser.execute_script(
        """return [...document.querySelectorAll(".ellipses")].flatMap(path => {
            const box = path.getBBox(), {width, height} = path.ownerSVGElement.viewBox.baseVal;
            return [box.x / width, box.y / height, (box.x + box.width) / width, (box.y + box.height) / height];
        })"""
    )
    assert 0 < min(shares) < 0.3 < 0.7 < max(shares) < 1
