"""Correcting in a real browser, with assertions on the saved voxels."""

import numpy as np
import pytest
from helpers import read_table
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from viewer_runs import (
    AFFINES,
    CANDIDATE,
    DOUBTFUL,
    GREEN,
    KIDNEY,
    SECOND,
    SHAPE,
    SPOT,
    label,
    predict_lesions,
    predict_picture,
    saved,
    serving,
)
from viewer_screen import Screen, axes_on_screen

pytestmark = pytest.mark.slow


def changed(out, case):
    values = saved(out, case)
    return set() if values is None else set(map(tuple, np.argwhere(values != label()).tolist()))


def pixels_of_voxels(screen, pane, affine):
    """Return where voxels lie on a pane, from the scan's affine, its bright voxel and the ruler alone."""
    axes, signs = axes_on_screen(pane, affine)
    ruler = pane.find_element("css selector", ".ruler")
    per_mm = float(ruler.value_of_css_property("width")[:-2]) / float(ruler.text.split()[0])
    middle, per_voxel = screen.crosshair(pane), signs * per_mm * np.linalg.norm(affine[:3, axes], axis=0)
    return axes, lambda voxel: middle + np.subtract(voxel, SPOT)[axes] * per_voxel


@pytest.mark.parametrize("case", ["las", "oblique"])
def test_the_mouse_changes_the_voxels_under_it_in_every_plane(browser, client, out, case):
    screen = Screen(browser, client.address, 1366, 768).open(case)
    screen.press("0", "e", *"[[[")
    for pane in screen.all(".pane"):
        axes, at = pixels_of_voxels(screen, pane, AFFINES[case])
        stroke = [tuple(np.add(SPOT, np.isin(range(3), axes[0]) * step).tolist()) for step in (2, 1, 0)]
        before = pane.find_element("css selector", ".outline").get_attribute("d")
        screen.drag(pane, at(stroke[0]), at(stroke[-1]))
        assert changed(out, case) == set(stroke)
        assert pane.find_element("css selector", ".outline").get_attribute("d") != before
        screen.hold(Keys.CONTROL, "z")
        assert saved(out, case) is None
        assert pane.find_element("css selector", ".outline").get_attribute("d") == before
        screen.press("d", "d")

    pane = screen.all(".pane")[0]
    axes, at = pixels_of_voxels(screen, pane, AFFINES[case])
    beyond = {0: (13, 19, 8), 1: (6, 12, 8), 2: (6, 19, 4)}[axes[0]]
    screen.press("i")
    screen.drag(pane, at(beyond))
    grown, across = changed(out, case), 3 - axes.sum()
    assert beyond in grown
    assert len({voxel[across] for voxel in grown}) > 1
    screen.press("o")
    screen.drag(pane, at(SPOT))
    assert [saved(out, case)[voxel] for voxel in (beyond, SPOT)] == [1, 0]
    assert (saved(out, case)[KIDNEY] == 2).all()
    assert [len(pane.find_elements("css selector", f"circle.{side}")) for side in ("inside", "outside")] == [1, 1]
    assert screen.text("#verdict").startswith("corrected")
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_every_tool_works_from_the_keyboard_and_a_second_tab_follows(browser, client, out):
    screen = Screen(browser, client.address, 800).open("las")
    first_tab = browser.current_window_handle
    browser.switch_to.new_window("tab")
    second_tab = browser.current_window_handle
    Screen(browser, client.address, 800).open("las")
    browser.switch_to.window(first_tab)

    # In an LAS scan, the first index grows towards the screen's right, and the second upwards.
    screen.press("e", *"[[[")
    screen.hold(Keys.SHIFT, Keys.RIGHT, Keys.RIGHT, Keys.UP)
    screen.press(Keys.ENTER)
    assert changed(out, "las") == {(8, 20, 8)}
    screen.press("]", Keys.ENTER)
    assert changed(out, "las") == {(7, 20, 8), (8, 20, 8), (9, 20, 8)}
    screen.press("b", "[", Keys.ENTER)
    assert changed(out, "las") == {(7, 20, 8), (9, 20, 8)}
    screen.press("z", "z", "y", "q")
    screen.hold(Keys.SHIFT, Keys.UP)
    screen.press("e", Keys.ENTER)
    assert changed(out, "las") == {(7, 20, 8), (8, 20, 8), (9, 20, 8), (8, 20, 9)}
    screen.press("m")
    assert saved(out, "las") is None
    screen.press("s")
    screen.hold(Keys.SHIFT, "x")
    screen.press("d", "d", Keys.ENTER, "c")
    np.testing.assert_array_equal(saved(out, "las"), label() > 0)
    screen.press("z", "x", Keys.ENTER)
    np.testing.assert_array_equal(saved(out, "las"), label() == 1)
    assert screen.text("#edit-state") == "Saved: all of <b>kidney</b> is removed, over 5 slices."

    browser.switch_to.window(second_tab)
    screen.wait(lambda: "removed" in screen.text("#structures"))
    screen.press("o", Keys.ENTER)
    assert (saved(out, "las")[SPOT], saved(out, "las")[SECOND]) == (0, 0)
    browser.close()
    browser.switch_to.window(first_tab)
    screen.wait(lambda: "Another tab" in screen.text("#edit-state"))

    screen.press("p", "p", "t", "a")
    taken = client.server.session.case(*client.source("las").values()).overlays.plausible_outlines[1].masks
    values = label() if saved(out, "las") is None else saved(out, "las")
    assert [(values[mask.box] == mask.value).sum() for mask in taken] == [mask.inside.sum() for mask in taken]
    assert client.listed(mark="accepted") == ["las"]
    # The next case opens with the tool that changes nothing.
    screen.press("j")
    screen.wait(lambda: screen.text("#case-name") == "oblique")
    screen.press(Keys.ENTER)
    assert (saved(out, "oblique"), screen.text("#target")) == (None, "liver")


def test_a_picture_is_corrected_at_the_pixel_under_the_mouse(browser, tmp_path):
    out = predict_picture(tmp_path)
    model = np.asarray(Image.open(out / "eye" / "eye_seg.png"))
    with serving(out) as client:
        screen = Screen(browser, client.address, 1366, 768).open("eye")
        screen.press("h", "0")
        (pane,) = screen.all(".pane")
        red = np.argwhere(np.abs(screen.pixels(pane) - (150, 30, 30)).max(axis=2) < 3)[:, ::-1]

        def at(column, row):
            return red.min(axis=0) + np.add((column, row), 0.5) * np.ptp(red, axis=0) / (64, 40)

        def picture():
            values = np.asarray(Image.open(out / "eye" / "eye_corrected.png"))
            np.testing.assert_array_equal(values, saved(out, "eye").reshape(64, 40).T)
            return values

        screen.press("b", *"[[[")
        screen.drag(pane, at(2, 37), at(6, 37), at(6, 35))
        expected = model.copy()
        expected[37, 2:7] = expected[35:37, 6] = 1
        np.testing.assert_array_equal(picture(), expected)
        screen.press("x")
        screen.drag(pane, at(4, 37))
        assert saved(out, "eye") is None
        screen.press("i")
        screen.drag(pane, at(58, 20))
        screen.press("o")
        screen.drag(pane, at(*GREEN))
        assert (picture()[20, 56:59].all(), picture()[GREEN[::-1]], picture()[20, 20]) == (True, 0, 1)


def test_the_reader_is_led_to_each_lesion_and_takes_or_rejects_it(browser, tmp_path):
    out = predict_lesions(tmp_path)
    with serving(out) as client:
        screen = Screen(browser, client.address, 1366, 768).open("ms")
        for piece, name, key in ((DOUBTFUL, "lesion 2", "r"), (CANDIDATE, "candidate 3", "a")):
            screen.press("l")
            voxel = tuple(map(int, screen.text("#readout").split(" · ")[0].removeprefix("Voxel ").split(",")))
            is_in_piece = np.zeros(SHAPE, bool)
            is_in_piece[piece] = True
            assert (screen.text("#target"), is_in_piece[voxel]) == (name, True)
            assert len(screen.all("path.candidates")) == (3 if key == "a" else 0)
            screen.press(key)
            assert (saved(out, "ms")[piece] == (key == "a")).all()
        assert not screen.all("path.candidates")
        assert [row["mark"] for row in read_table(out / "review.csv")] == ["rejected", "accepted"]
        browser.refresh()
        screen.wait(lambda: screen.text("#target") == "candidate 3" and "accepted" in screen.text("#mark-state"))
        ActionChains(browser).send_keys(Keys.ESCAPE).perform()
        screen.wait(lambda: screen.all("#rows a"))
        Select(browser.find_element("name", "by")).select_by_value("lesion")
        screen.wait(lambda: [cell.text for cell in screen.all("td.lesion")] == ["Lesion 2", "Candidate 3", "Lesion 1"])
        screen.all("td.lesion")[2].click()
        screen.wait(lambda: screen.text("#chosen").startswith("Lesion 1"))
        browser.execute_script("sessionStorage.clear()")
