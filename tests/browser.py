"""Opening a page in headless Chromium, with no network but loopback."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver

FLAGS = ["--headless", "--disable-quic", "--disable-component-update", "--window-size=1500,1100"]
# WebGL without a graphics card.
FLAGS += ["--disable-gpu", "--enable-unsafe-swiftshader"]


@contextlib.contextmanager
def chromium():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's sandbox does not start under root.
    for flag in [
        *FLAGS,
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def resize(browser, width, height=800):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def overflows(browser):
    """Whether the page is wider than its window, or a cell's content than the cell."""
    return browser.execute_script(
        "return [document.documentElement, ...document.querySelectorAll('td, th')]"
        ".some(part => part.scrollWidth > part.clientWidth + 1)"
    )
