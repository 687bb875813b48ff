"""What a new user must find at a glance, in a real browser."""

from urllib.parse import urlsplit

import numpy as np
import pytest
from browser import overflows, resize
from helpers import read_table, save
from selenium.webdriver import ActionChains, Keys
from viewer_runs import label, predict_masks, saved, scan, serving
from viewer_screen import Screen

import monai_uq

pytestmark = pytest.mark.slow


def strokes(screen, selector):
    script = """const lines = document.querySelector('.pane').querySelectorAll(arguments[0]);
        return [...lines].map(line => line.getAttribute('stroke'))"""
    return screen.browser.execute_script(script, selector)


def is_in_sight(browser, selector):
    script = """const part = document.querySelector(arguments[0]), {x, y, width, height} = part.getBoundingClientRect();
        return part.contains(document.elementFromPoint(x + width / 2, y + height / 2))"""
    return browser.execute_script(script, selector)


def test_one_of_a_hundred_structures_stands_out_and_a_reload_keeps_it(browser, tmp_path):
    values = np.arange(1, 101, dtype=np.uint8).reshape(10, 10, 1).repeat(12, 0).repeat(12, 1).repeat(4, 2)
    with serving(predict_masks(tmp_path, {"ct": values})) as client:
        screen = Screen(browser, client.address, 1366, 650).open("ct")
        pane = screen.all(".pane")[0]
        before = np.ptp(screen.box_of(pane, "path.outline").reshape(2, 2), axis=0)
        screen.press("/", "label 77", Keys.ENTER)
        for _ in range(2):
            pane = screen.all(".pane")[0]
            assert (len(strokes(screen, ".chosen")), len(strokes(screen, ".dimmed"))) == (1, 99)
            assert len(set(strokes(screen, ".dimmed")) - set(strokes(screen, ".chosen"))) == 1
            box = screen.box_of(pane, ".chosen").reshape(2, 2)
            assert (np.ptp(box, axis=0) > 3 * before).all()
            np.testing.assert_allclose(
                box.mean(axis=0), np.divide([pane.rect["width"], pane.rect["height"]], 2), atol=2
            )
            assert (screen.text("#chosen"), "label 77" in screen.text("#readout")) == ("label 77", True)
            assert is_in_sight(browser, "#structures [aria-current=true]")
            assert is_in_sight(browser, "[name=outline]")
            browser.refresh()
            screen.wait(lambda: screen.all(".chosen"))
            screen.settle()
        pane = screen.all(".pane")[0]
        screen.drag(pane, screen.crosshair(pane) + np.ptp(box, axis=0) * (1, 0))
        ActionChains(browser).double_click().perform()
        screen.wait(lambda: screen.text("#target") == "label 87")
        resize(browser, 800)
        assert not overflows(browser)


def test_raters_and_plausible_outlines_are_counted_and_stepped_through(browser, tmp_path):
    save(tmp_path / "images" / "a.nii.gz", scan())
    for number, values in enumerate((label(), np.roll(label(), 1, 0), 0 * label()), start=1):
        save(tmp_path / f"rater_{number}" / "a.nii.gz", (values == 1).astype(np.uint8))
    save(tmp_path / "saved" / "a.nii.gz", (label() == 1).astype(np.uint8))
    out = monai_uq.evaluate(tmp_path / "saved", tmp_path, tmp_path / "out").output_dir
    for number, shift in enumerate((1, None, 2, None), start=1):
        values = np.roll(label() == 1, shift or 0, 1) * bool(shift)
        save(out / "a" / f"a_outline_{number}.nii.gz", values.astype(np.uint8))
    with serving(out) as client:
        screen = Screen(browser, client.address, 1366, 650).open("a")
        screen.press("5")
        assert is_in_sight(browser, "[name=truth]")
        for key, layer, count, numbers in (
            ("g", "truth", "3 raters, 1 of them empty", (1, 2)),
            ("p", "outlines", "4 plausible outlines, 2 of them empty", (1, 3)),
        ):
            assert screen.text(f"#alternatives .{layer} p").startswith(count)
            colours = dict(zip(numbers, strokes(screen, f".{layer}"), strict=True))
            assert len(set(colours.values())) == 2
            for number in range(1, int(count[0]) + 1):
                screen.press(key)
                assert strokes(screen, f".{layer}") == ([colours[number]] if number in colours else [])
                size = "0.405" if number in colours else "empty"
                assert f" {number} of {count[0]}: {size}" in screen.text(f"#alternatives .{layer} p")
            screen.press(key)
            assert len(strokes(screen, f".{layer}")) == 2


def test_a_note_waits_for_the_server_and_esc_discards_one(browser, client, out):
    screen = Screen(browser, client.address).open("las")
    screen.press("n", "never mind", Keys.ESCAPE)
    assert (screen.text("#case-name"), (out / "review.csv").exists()) == ("las", False)
    assert browser.find_element("id", "note").get_attribute("value") == ""

    browser.set_network_conditions(offline=True, latency=0, throughput=-1)
    try:
        screen.press("n", "too small", Keys.ENTER, "r")
        screen.wait(lambda: "too small" in screen.text("#unsent") and "Not saved" in screen.text("#alert"))
    finally:
        browser.delete_network_conditions()
    screen.press("f")
    screen.wait(lambda: not screen.all("#unsent") and screen.text("#mark-state").startswith("flagged"))
    assert [(row["mark"], row["note"]) for row in read_table(out / "review.csv")] == [("flagged", "too small")]


def test_a_note_outlasts_a_restart_of_the_viewer(browser, out):
    with serving(out) as client:
        screen = Screen(browser, client.address).open("las")
    screen.press("n", "too small", Keys.ENTER)
    screen.wait(lambda: "too small" in screen.text("#unsent"))
    with serving(out, port=urlsplit(client.address).port) as later:
        browser.get(later.address)
        screen.wait(lambda: "too small" in screen.text("#rows"))
    assert [(row["case"], row["note"]) for row in read_table(out / "review.csv")] == [("las", "too small")]


def test_a_slider_scrolls_and_an_error_ends_with_its_case(browser, client, out):
    screen = Screen(browser, client.address).open("las")
    pane = screen.all(".pane")[0]
    slider = pane.find_element("css selector", "input")
    assert (screen.text(".caption"), screen.text(".count")) == ("Axial 8", "12 slices")
    screen.press("e")
    left, middle = slider.rect["x"] - pane.rect["x"], slider.rect["y"] - pane.rect["y"] + slider.rect["height"] / 2
    screen.drag(pane, (left + slider.rect["width"] / 2, middle), (left, middle))
    screen.wait(lambda: screen.text("#readout").startswith("Voxel 6, 19, 0 "))
    assert (screen.text(".caption"), saved(out, "las")) == ("Axial 0", None)

    (out / "review.csv").write_text("not,ours\n")
    screen.press("a")
    assert screen.all("#alert")
    screen.press("j")
    screen.wait(lambda: screen.text("#case-name") == "oblique")
    assert not screen.all("#alert")
