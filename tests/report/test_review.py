import io

import numpy as np
import pytest
from browser import chromium
from helpers import read_table
from known_maps import blob_logits, item_of
from PIL import Image

from monai_uq import MeasureCased
from monai_uq.report.review import write_review

NAMES = ['<img src=x onerror="document.title=1">', "=1+1", "Zoë & {{ 7 * 7 }} </script>"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    entries = {}
    for name, noise, radius in zip(NAMES, (0.5, 1.5, 1), (3, 4, 5), strict=True):
        logits = blob_logits([(9, 10, 8)], noise=noise, radius=radius)
        # The patient's right, stored first, has a small bright spot that the model is unsure of.
        logits[:, 1, 1:3, 9:11, 7:10] = np.linspace(-3, 3, 12)[:, None, None, None]
        item = MeasureCased(lesions=True)(item_of(logits, affine=np.diag([-1.0, 2, 4, 1])))
        item["case_result"].prediction.names = {1: "<u>organ</u>"}
        entries[name] = item["case_result"].review_entry()
    write_review(entries, {"<b>bad</b>": "<i>bad.nii</i>: is damaged."}, tmp_path, report_names=True)
    browser.get((tmp_path / "report.html").as_uri())
    return browser


def texts(page, selector):
    return [element.text for element in page.find_elements("css selector", selector)]


def test_the_least_trustworthy_come_first_and_headings_sort(page, tmp_path):
    confidences = [float(row["confidence"]) for row in read_table(tmp_path / "cases.csv")[:3]]
    assert texts(page, "#cases th") == [NAMES[index] for index in np.argsort(confidences)] != NAMES
    volume = page.find_element("xpath", "//button[contains(., 'organ')]")
    volume.click()
    assert texts(page, "#cases th") == NAMES
    volume.click()
    assert texts(page, "#cases th") == NAMES[::-1]


def test_names_stay_text_and_the_page_needs_nothing_else(page, tmp_path):
    assert page.title == "Cases to review"
    assert texts(page, ".failed > *") == ["<b>bad</b>", "Failed: <i>bad.nii</i>: is damaged."]
    assert "uncalibrated" in texts(page, "#cases tr")[0]
    assert page.execute_script("return [...document.images].every(it => it.src.startsWith('data:') && it.naturalWidth)")
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not page.get_log("browser")
    rows = read_table(tmp_path / "cases.csv")
    assert [row["case"] for row in rows] == [NAMES[0], "'=1+1", NAMES[2], "<b>bad</b>"]
    assert (rows[3]["confidence"], rows[3]["error"]) == ("", "<i>bad.nii</i>: is damaged.")
    assert {row["case"] for row in read_table(tmp_path / "lesions.csv")} == {row["case"] for row in rows[:3]}


def test_pictures_have_the_true_aspect_and_the_patients_right_on_the_left(page):
    figure = page.find_elements("css selector", "#cases tr")[-1].find_element("css selector", "figure")
    assert texts(figure, "b") == list("RLAP")
    assert figure.find_element("css selector", ".panel").size == pytest.approx({"width": 132, "height": 132}, abs=5)
    shot = Image.open(io.BytesIO(figure.find_elements("css selector", ".map img")[1].screenshot_as_png))
    brightest = np.asarray(shot.convert("L"))[20:].max(axis=0).argmax()
    assert brightest < shot.width / 3
