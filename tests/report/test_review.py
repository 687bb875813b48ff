import io

import numpy as np
import pytest
from browser import chromium, overflows, resize
from helpers import read_table
from known_maps import blob_logits, result_of_samples
from PIL import Image
from viewer_runs import GREEN, predict_picture

import monai_uq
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
    for name, noise, radius in zip(NAMES, (0.5, 1.5, 1), (3, 4, 5), strict=True):
        logits = blob_logits([(9, 10, 8)], noise=noise, radius=radius)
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
