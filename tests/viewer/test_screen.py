"""What a real browser draws, read from screenshots."""

import csv

import numpy as np
import pytest
from browser import overflows
from helpers import read_table, save
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.select import Select
from viewer_runs import AFFINES, GREEN, LIVER, SECOND, SHAPE, SPOT, label, predict_picture, serving
from viewer_screen import Screen, axes_on_screen

pytestmark = pytest.mark.slow


def white_square(pixels, middle):
    """Left, top, right and bottom of the white rectangle around a point, off the crosshair's lines."""
    column, row = middle.astype(int)
    is_white = (pixels > 250).all(axis=2)
    sides = [
        (~line).argmax()
        for at, line in ((column, is_white[row + 3]), (row, is_white[:, column + 3]))
        for line in (line[at + 3 :: -1], line[at + 3 :])
    ]
    return np.array([column + 4 - sides[0], row + 4 - sides[2], column + 3 + sides[1], row + 3 + sides[3]])


@pytest.mark.parametrize("case", ["las", "oblique"])
def test_the_known_voxel_lies_under_the_crosshair_with_true_sides_and_lines_around_it(browser, client, case):
    screen, affine = Screen(browser, client.address).open(case), AFFINES[case]
    assert screen.text("#readout").startswith("Voxel 6, 19, 8 ")
    assert "liver · value 1000 · aleatoric 0.370 · epistemic 0.125" in screen.text("#readout")
    world = (affine @ [*SPOT, 1])[:3]
    assert f"{abs(world[0]):.1f} {'LR'[int(world[0] > 0)]}" in screen.text("#readout")
    screen.press("2", "3", "w", "+", "+", "+")
    assert len(screen.all(".pane")) == 3
    for pane in screen.all(".pane"):
        letters, middle = [letter.text for letter in pane.find_elements("css selector", "b")], screen.crosshair(pane)
        assert "".join(letters) in ("RLAP", "RLSI", "APSI")
        square = white_square(screen.pixels(pane), middle)
        np.testing.assert_allclose((square[:2] + square[2:]) / 2, middle, atol=1.5)
        axes, signs = axes_on_screen(pane, affine)
        spacing = np.linalg.norm(affine[:3, axes], axis=0)
        edges = np.sort(
            [
                [(LIVER[axis].start - 0.5 - SPOT[axis]) * sign, (LIVER[axis].stop - 0.5 - SPOT[axis]) * sign]
                for axis, sign in zip(axes, signs, strict=True)
            ]
        ).T
        outline = screen.box_of(pane, "path.outline").reshape(2, 2)
        voxel = (outline[1] - outline[0]) / (edges[1] - edges[0])
        np.testing.assert_allclose(outline, middle + edges * voxel, atol=0.5)
        np.testing.assert_allclose(square[2:] - square[:2], voxel, atol=1.5)
        assert voxel[0] / voxel[1] == pytest.approx(spacing[0] / spacing[1], rel=0.01)


def test_layers_windows_places_scrolling_and_clicks(browser, client, out):
    for side, values in (("inner", np.pad(np.ones((3, 3, 1)), [(5, 22), (18, 5), (8, 3)])), ("outer", label() == 1)):
        save(out / "las" / f"las_{side}_1.nii.gz", values.astype(np.uint8), AFFINES["las"])
    screen = Screen(browser, client.address).open("las")
    axial = screen.all(".pane")[0]
    with_both = screen.under_crosshair(axial)
    screen.press("2")
    with_one = screen.under_crosshair(axial)
    screen.press("3")
    # Yellow for much doubt, orange for less, and the white of the scan for none.
    assert with_both[1] > with_one[1] + 10
    assert max(with_both[2], with_one[2]) < 220 < min(screen.under_crosshair(axial))

    def drawn():
        return {line.get_attribute("class") for line in axial.find_elements("css selector", "g path")}

    assert drawn() == {"outline", "truth"}
    # The true liver reaches further to the patient's left, which is the screen's right.
    assert np.sign(np.round(screen.box_of(axial, ".truth") - screen.box_of(axial, ".outline"))).tolist() == [0, 0, 1, 0]
    screen.press("1", "7", "4", "5")
    assert drawn() == {"inner", "outer", "outlines"}
    screen.press("h", "d")
    assert (drawn(), screen.text("#readout").startswith("Voxel 23, 6, 3 ")) == (set(), True)
    screen.press("w")
    assert screen.under_crosshair(axial) == pytest.approx([255 * 100 / 1000] * 3, abs=2)
    screen.press("w")
    assert screen.under_crosshair(axial) == pytest.approx([255 * (100 + 160) / 400] * 3, abs=2)
    ActionChains(browser).scroll_from_origin(ScrollOrigin.from_element(axial), 0, -100).perform()
    screen.wait(lambda: screen.text("#readout").startswith("Voxel 23, 6, 4 "))
    assert screen.under_crosshair(axial) == pytest.approx([255 * (120 + 160) / 400] * 3, abs=2)
    screen.press("0")
    ActionChains(browser).move_to_element_with_offset(axial, 4, -4).click().perform()
    screen.wait(lambda: screen.text("#readout").startswith(f"Voxel {SHAPE[0] // 2}, {SHAPE[1] // 2}, 4 "))
    screen.press("s", "s")
    assert screen.text("#readout").startswith(f"Voxel {', '.join(map(str, SECOND))} ")

    addresses = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert all(address.startswith(client.address) for address in addresses)
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_marks_from_the_keyboard_reach_the_file_a_second_tab_and_stay_text(browser, client, out):
    case, note = "=1+1 <img src=x>", "<i>a</i> far; =2"
    screen = Screen(browser, client.address, 800)
    assert not overflows(browser)
    first_tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    second_tab = browser.current_window_handle
    browser.get(client.address)
    browser.switch_to.window(first_tab)
    screen.open(case).press("r", "n", note, Keys.ENTER, "s", "s", "f")
    screen.wait(lambda: screen.text("#mark-state").startswith("flagged"))
    assert not overflows(browser)
    assert screen.text("#target") == "<b>kidney</b>"
    rows = [(row["structure"], row["mark"], row["note"]) for row in read_table(out / "review.csv")]
    assert rows == [("", "rejected", "<i>a</i> far;' =2"), ("<b>kidney</b>", "flagged", "")]
    browser.switch_to.window(second_tab)
    screen.wait(lambda: f"rejected{note}<b>kidney</b>: flagged" in screen.text("#rows"))
    assert not browser.find_elements("css selector", "img, i, #rows b")
    browser.close()
    browser.switch_to.window(first_tab)

    save(out / case / f"{case}_seg.nii.gz", (label() == 1).astype(np.uint8))
    ActionChains(browser).send_keys("a").perform()
    screen.wait(lambda: "stale (was rejected)" in screen.text("#structures"))
    assert "Not saved" in screen.text("#alert")
    assert "accepted" not in (out / "review.csv").read_text(encoding="utf-8")


def test_a_failed_case_and_a_missing_scan_are_explained(browser, client, out):
    (out / ".records" / ".inputs.json").unlink()
    (out / "cases.csv").touch()
    screen = Screen(browser, client.address).open("broken")
    assert "broken.nii.gz: cannot be read" in screen.text("#verdict")
    ActionChains(browser).send_keys("j").perform()
    screen.wait(lambda: "does not record where this scan is" in screen.text("#notices") and screen.all("path.outline"))


@pytest.mark.parametrize("scale", [1, 40])
def test_a_picture_is_upright_in_colour_and_without_directions(browser, tmp_path, scale):
    with serving(predict_picture(tmp_path, scale)) as client:
        screen = Screen(browser, client.address).open("eye")
        screen.press("h", "0")
        (pane,) = screen.all(".pane")
        assert (screen.all(".pane b"), screen.text(".ruler").endswith("pixels")) == ([], True)
        pixels = screen.pixels(pane)
        red, green = (np.argwhere(np.abs(pixels - colour).max(axis=2) < 3) for colour in ((150, 30, 30), (0, 255, 0)))
        place = (green.mean(axis=0) - red.min(axis=0))[::-1] / np.ptp(red, axis=0)[::-1] * (64, 40)
        np.testing.assert_allclose(place, np.add(GREEN, 0.5), atol=0.2)
        assert screen.under_crosshair(pane).tolist() == [0, 255, 0]


@pytest.mark.parametrize("key", ["h", "1"])
def test_the_next_case_and_the_next_structure_open_with_their_outline(browser, client, key):
    screen = Screen(browser, client.address).open("las")
    for step in ("j", "s"):
        screen.press(key)
        assert not screen.all("path.outline")
        assert not browser.find_element("name", "outline").is_selected()
        screen.press(step)
        screen.wait(lambda: screen.text("#case-name") == "oblique" and screen.all("path.outline"))
        assert browser.find_element("name", "outline").is_selected()


def test_the_export_has_a_corrected_size_and_nothing_of_a_rejected_case(browser, client, out, tmp_path):
    save(out / "oblique" / "oblique_seg.nii.gz", (label() > 0).astype(np.uint8), AFFINES["oblique"])
    client.mark("oblique", structure="liver", mark="accepted")
    screen = Screen(browser, client.address).open("las")
    screen.press("s", "a", "s", "a", "c", "r")
    screen.wait(lambda: screen.text("#mark-state").startswith("rejected"))
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    screen.wait(lambda: screen.all("#rows a"))
    for name, value in (("by", "structure"), ("mark", "accepted")):
        Select(browser.find_element("name", name)).select_by_value(value)
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.find_element("id", "export").click()
    screen.wait((tmp_path / "worklist.csv").exists)
    (row,) = csv.DictReader((tmp_path / "worklist.csv").read_text(encoding="utf-8-sig").splitlines())
    size = np.count_nonzero(label()) * abs(np.linalg.det(AFFINES["oblique"])) / 1000
    assert (row["case"], float(row["volume_ml"])) == ("oblique", pytest.approx(size, rel=1e-5))
    browser.execute_script("sessionStorage.clear()")
