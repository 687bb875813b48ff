"""What the log, the pages and a study make of an unfamiliar batch, and of one structure that has failed."""

import csv
import logging
import shutil

import numpy as np
import pytest
from browser import chromium, overflows, resize
from helpers import load, read_table, save
from selenium.webdriver.support.wait import WebDriverWait
from studies import AFFINE, label_of, write_members, write_study
from viewer_runs import serving

import monai_uq
from monai_uq.cases.finder import find_labelled_cases
from monai_uq.io.tables import write_csv
from monai_uq.workflow.to_label import write_to_label

pytestmark = pytest.mark.slow
FITTED, USUAL, NEW = range(24), range(24, 30), range(30, 48)
LABELS = ["head", "tail"]


def listed(root, name, cases, **columns):
    rows = [{"image": f"images/case{case:02}.nii.gz", "patient": f"p{case}"} for case in cases]
    write_csv(
        [
            row | {key: text.format(case) for key, text in columns.items()}
            for row, case in zip(rows, cases, strict=True)
        ],
        root / name,
    )
    return root / name


def too_large(case, member):
    """The head is always too large. Of one usual case's tail only a slice is found."""
    label = label_of(case, member)
    label[2:4, 1:7, 1:9] = 1
    is_lost = (label == 2) & (np.arange(len(label)) != 12)[:, None, None] & (case == USUAL[0])
    return np.where(is_lost, 0, label).astype(np.uint8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The new site's scans have thrice the noise."""
    root, cases = tmp_path_factory.mktemp("sites"), range(NEW.stop)
    write_members(write_study(root, cases) / "saved", 3, cases, too_large)
    for case in NEW:
        path = root / "images" / f"case{case:02}.nii.gz"
        save(path, load(path) + np.random.default_rng(case).normal(0, 2, load(path).shape).astype(np.float32), AFFINE)
    data = listed(root, "fit.csv", FITTED, label="labels/case{:02}.nii.gz")
    monai_uq.calibrate(root / "saved", data, root / "fit", labels=LABELS)
    return root


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def predict(root, cases, out):
    options = {"labels": LABELS, "min_dice": 0.1, "report_names": True}
    return monai_uq.predict(
        root / "saved", listed(root, f"{out.name}.csv", cases), out, root / "fit" / "calibration.json", **options
    )


def texts(browser, selector):
    """Read in one step, since the viewer may redraw its lists between two."""
    shown = "[...document.querySelectorAll(arguments[0])].map(one => one.checkVisibility() ? one.innerText.trim() : '')"
    return browser.execute_script(f"return {shown}", selector)


def test_a_new_site_is_told_once_and_its_drawn_patients_calibrate(root, tmp_path, caplog, browser):
    out, cases = tmp_path / "new", [USUAL[1], *NEW]
    with caplog.at_level(logging.WARNING):
        table = predict(root, cases, out).table("cases")
    cause = table["unfamiliar_in"].mode()[0]
    (told,) = [record.getMessage() for record in caplog.records]
    assert told.startswith(f"{len(NEW)} of the {len(cases)} scans are unlike")
    assert all(words in told for words in (cause, "to_label.csv", "16 give 90% intervals", "19 give decisions"))

    browser.get((out / "report.html").as_uri())
    assert texts(browser, "body")[0].count(cause) == 1
    to_review = table[table["decision"] == "review"].set_index("case")["expected_dice"]
    assert to_review[texts(browser, ".case th")[: len(to_review)]].is_monotonic_increasing
    with serving(out) as client:
        browser.get(client.address)
        WebDriverWait(browser, 30).until(lambda _: texts(browser, "#rows a"))
        assert texts(browser, "#worklist")[0].count(cause) == 1

    drawn = read_table(out / "to_label.csv")
    assert {row["patient"] for row in drawn} == {f"p{case}" for case in cases}
    with (out / "to_label.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(drawn[0]))
        writer.writeheader()
        writer.writerows(row | {"label": root / "labels" / f"{row['case']}.nii.gz"} for row in drawn)
    filled = (out / "to_label.csv").read_bytes()
    predict(root, cases, out)
    assert (out / "to_label.csv").read_bytes() == filled
    fitted = monai_uq.calibrate(root / "saved", out / "to_label.csv", tmp_path / "fit", labels=LABELS).calibration
    assert monai_uq.Calibration.read(fitted).verdicts.num_patients == len(cases)


def test_the_draw_takes_whole_patients_by_their_names_alone(root, tmp_path):
    """Each patient has two visits of two sequences."""
    scan, path = root / "images" / "case00.nii.gz", tmp_path / "to_label.csv"
    files = [shutil.copy(scan, tmp_path / f"{number}.nii.gz") for number in range(160)]
    cases = [monai_uq.Case(f"c{number}", files[2 * number : 2 * number + 2]) for number in range(80)]
    columns, draws = {case.name: {"patient": f"p{number // 2}"} for number, case in enumerate(cases)}, []
    for given, channels in ((cases, ["T1", "T2"]), (cases[::-1], [])):
        write_to_label(given, columns, channels, path)
        draws.append([row["patient"] for row in read_table(path)])
        write_csv([row | {"label": str(scan)} for row in read_table(path)], tmp_path / "filled.csv")
        found = find_labelled_cases(tmp_path / "filled.csv", channels)
        assert all(case.images == cases[int(case.name[1:])].images for case in found)
    assert draws[0] == draws[1] != sorted(draws[0])
    assert (len(draws[0]), len(set(draws[0]))) == (60, 30)


def test_the_pages_name_the_structure_to_review_and_say_why_a_size_is_outside(root, tmp_path, browser):
    out, failed = tmp_path / "usual", f"case{USUAL[0]}"
    structures = predict(root, USUAL, out).table("structures").set_index(["structure", "case"])
    assert not (out / "to_label.csv").exists()
    reason, head = structures["reason"]["tail", failed], structures.loc["head", failed]
    assert head["volume_ml_high"] < head["volume_ml"]

    resize(browser, 800)
    browser.get((out / "report.html").as_uri())
    cells = browser.find_element("xpath", f"//tr[th='{failed}']").find_elements("css selector", "td")
    assert "bias removed" in cells[-2].text
    assert (f"review: {reason}" in cells[-1].text, reason in cells[-2].text, overflows(browser)) == (True, False, False)
    with serving(out) as client:
        rows = client.get("worklist", by="structure", decision="review", search=failed)["rows"]
        assert [(row["structure"], row["reason"]) for row in rows] == [("tail", reason)]
        browser.get(f"{client.address}#case={failed}")
        WebDriverWait(browser, 30).until(lambda _: texts(browser, "#structures button"))
        _, first, second = texts(browser, "#structures button")
    assert (f"review: {reason}" in first, "review" in second, "bias removed" in second) == (True, False, True)


def test_a_study_leaves_a_void_structure_out_of_its_own_figures_alone(root, tmp_path):
    run = predict(root, USUAL, tmp_path / "usual")
    structures = run.table("structures")
    groups = monai_uq.study(run.output_dir, tmp_path / "study").groups.set_index("structure")
    assert groups["n_left_out"]["tail"] > groups["n_left_out"]["head"]
    for name, own in structures[~structures["void"]].groupby("structure"):
        assert (groups["n"][name], groups["mean"][name]) == pytest.approx((len(own), own["volume_ml"].mean()))
