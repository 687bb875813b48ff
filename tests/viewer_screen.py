"""The viewer's page in a real browser."""

import io

import numpy as np
from browser import resize
from PIL import Image
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.support.wait import WebDriverWait

TOWARDS = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}


def axes_on_screen(pane, affine):
    """From the affine alone: the voxel axes that run towards the right edge's letter and the bottom's, with signs."""
    _, right, _, bottom = (letter.text for letter in pane.find_elements("css selector", "b"))
    cosines = np.array([TOWARDS[right], TOWARDS[bottom]]) @ affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    axes = np.abs(cosines).argmax(axis=1)
    return axes, np.sign(cosines[[0, 1], axes])


class Screen:
    def __init__(self, browser, address, width=1280, height=800):
        self.browser = browser
        browser.get("about:blank")
        browser.get_log("browser")
        resize(browser, width, height)
        browser.get(address)
        self.wait(lambda: self.all("#rows a"))

    def wait(self, condition):
        # The list may be drawn anew while it is being read.
        WebDriverWait(self.browser, 30, 0.05, [StaleElementReferenceException]).until(lambda _: condition())

    def all(self, selector):
        return [found for found in self.browser.find_elements("css selector", selector) if found.is_displayed()]

    def text(self, selector):
        return self.browser.execute_script("return document.querySelector(arguments[0]).textContent", selector)

    def open(self, case):
        self.browser.execute_script("[...document.links].find(link => link.text === arguments[0]).click()", case)
        self.wait(lambda: self.text("#case-name") == case)
        self.press()
        return self

    def press(self, *keys):
        for key in ("", *keys):
            ActionChains(self.browser).send_keys(key).perform()
            self.settle()

    def settle(self):
        self.wait(lambda: self.browser.execute_script("return document.querySelector('#panes').ariaBusy") == "false")

    def hold(self, modifier, *keys):
        for key in keys:
            ActionChains(self.browser).key_down(modifier).send_keys(key).key_up(modifier).perform()
            self.settle()

    def drag(self, pane, *points):
        """Press the mouse at the first column and row of the pane, and release it at the last."""
        actions = ActionBuilder(self.browser, duration=0)
        for number, point in enumerate(points):
            actions.pointer_action.move_to_location(*np.add(point, (pane.rect["x"], pane.rect["y"])).round().tolist())
            if not number:
                actions.pointer_action.pointer_down()
        actions.pointer_action.pointer_up()
        actions.perform()
        self.settle()

    def pixels(self, pane):
        return np.asarray(Image.open(io.BytesIO(pane.screenshot_as_png)).convert("RGB")).astype(int)

    def crosshair(self, pane):
        """Column and row on the pane."""
        start = pane.find_element("css selector", ".crosshair").get_attribute("d")
        return np.array(start[1 : start.index("m")].split(), dtype=float)

    def under_crosshair(self, pane):
        column, row = self.crosshair(pane).astype(int)
        return self.pixels(pane)[row, column]

    def box_of(self, pane, selector):
        """Left, top, right and bottom of a line on the pane, without its width."""
        script = """const [pane, line] = arguments, {x, y, width, height} = line.getBBox(), matrix = line.getCTM();
            return [[x, y], [x + width, y + height]].map(point => new DOMPoint(...point).matrixTransform(matrix))
                .flatMap(({x, y}) => [x, y])"""
        return np.array(self.browser.execute_script(script, pane, pane.find_element("css selector", selector)))
