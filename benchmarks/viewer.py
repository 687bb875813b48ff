"""How long the viewer takes to show a list of 2,000 cases, and a CT of 512 x 512 x 300 voxels with 100 structures.

Both are timed in headless Chromium without a graphics card, from the request until the last pixel is drawn. So are
corrections of the CT's first structure, which is as large as a liver: each is computed, saved and drawn in that time.
With --structures 3 or fewer the CT has probabilities, and otherwise a click has only the label to go by.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
from isal import igzip
from scipy.special import expit
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.remote.webdriver import WebDriver

from monai_uq.cases.case import Case
from monai_uq.io.tables import write_csv
from monai_uq.runs.inputs import write_inputs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import chromium, resize

# Until the page has drawn a frame in which a condition holds.
WAIT = """while (!(%s)) await new Promise(done => setTimeout(done, 20));
await new Promise(done => requestAnimationFrame(() => setTimeout(done)))"""
PRESS = "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: '%s', bubbles: true}))"
LISTED, DRAWN = "document.querySelector('#rows a')", "document.querySelector('#panes:not(.empty)[aria-busy=false]')"

PREPARED = "performance.getEntriesByType('resource').some(entry => entry.name.includes('prepare'))"
LINE = "document.querySelector('path.chosen').getAttribute('d')"
CHOOSE_LIVER = "location.hash = 'case=case_0&structure=organ 1'"
# The mouse goes to a share of the way from the middle of the liver's outline to its edge, and clicks or drags there.
AIM = """const {x, y, width, height} = document.querySelector('path.chosen').getBoundingClientRect();
return [x + width / 2 * (1 + arguments[0]), y + height / 2 * (1 + arguments[1])].map(Math.round)"""
CLICKS = [("i", 1.15, 0), ("o", -0.85, 0), ("i", 0, 1.15), ("o", 0, -0.85), ("i", 0.8, 0.8), ("o", -0.6, 0.6)]
MAX_STRUCTURES_WITH_PROBABILITIES = 3


def write_run(folder: Path, num_cases: int, num_structures: int, shape: tuple[int, ...]) -> None:
    """Tables of all cases, and the files of the worst. Its maps are noisy in every voxel, as a softmax's are."""
    rng, cases, structures = np.random.default_rng(0), [], []
    for number in range(num_cases):
        name, dice = f"case_{number}", 0.5 + 0.5 * number / num_cases
        row = {"case": name, "confidence": dice, "expected_dice": dice, "decision": "review", "calibrated": True}
        for value, size in enumerate(rng.uniform(5, 500, num_structures).tolist(), start=1):
            own = {
                "confidence": rng.random(),
                "volume_ml": size,
                "volume_ml_low": 0.9 * size,
                "volume_ml_high": 1.1 * size,
            }
            row |= {f"confidence_{value}": own["confidence"], f"volume_ml_{value}": size}
            row |= {f"volume_ml_{value}_{end}": own[f"volume_ml_{end}"] for end in ("low", "high")}
            figures = {
                "calibrated": True,
                "interval_level": 0.9,
                "expected_dice": rng.random(),
                "expected_dice_low": 0.1,
            }
            structures.append({"case": name, "label": value, "structure": f"organ {value}", **own, **figures})
        cases.append(row)
    write_csv(cases, folder / "cases.csv")
    write_csv(structures, folder / "structures.csv")

    def save(path: Path, values: np.ndarray) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(igzip.compress(nib.Nifti1Image(values, np.diag([-0.8, 0.8, 1.5, 1])).to_bytes(), 1))

    label, edges = np.zeros(shape, np.uint8, order="F"), np.zeros(shape, bool, order="F")
    radius = min(shape) // 10
    distances = np.linalg.norm(np.indices([2 * radius] * 3) - radius, axis=0)
    for value in range(2, num_structures + 1):
        box = tuple(slice(start, start + 2 * radius) for start in rng.integers(0, np.subtract(shape, 2 * radius)))
        label[box][distances < radius - 1] = value
        edges[box] |= np.abs(distances - radius + 1) < 1
    # An ellipsoid of 1.6 litres, in the default shape.
    axes = [
        np.linspace(-1, 1, size, dtype=np.float32) / share for size, share in zip(shape, (0.4, 0.32, 0.32), strict=True)
    ]
    depth = 1 - np.sqrt(sum(along**2 for along in np.ix_(*axes[::-1]))).T
    label[depth > 0], edges[np.abs(depth) < 0.02] = 1, True
    save(folder / "case_0" / "case_0_seg.nii.gz", label)
    if num_structures <= MAX_STRUCTURES_WITH_PROBABILITIES:
        liver, others = expit(40 * depth), [label == value for value in range(2, num_structures + 1)]
        channels = [(1 - liver) * (label < 2), liver * (label < 2), *others]
        save(folder / "case_0" / "case_0_prob.nii.gz", np.stack([channel.T for channel in channels]).T)
    for name in ("aleatoric", "epistemic"):
        noise = rng.random(shape[::-1], np.float32).T
        save(folder / "case_0" / f"case_0_{name}.nii.gz", noise * np.where(edges, np.float32(0.25), np.float32(1e-4)))
    save(folder / "ct.nii.gz", rng.integers(-1020, -980, shape[::-1], np.int16).T + np.int16(1040) * (label > 0))
    write_inputs({"case_0": Case("case_0", folder / "ct.nii.gz")}, {"case_0": {}}, folder)


@contextmanager
def review(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    """The address of the command, and its process."""
    command = [sys.executable, "-m", "monai_uq", "review", str(folder), "--browser", "false"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], process
        finally:
            process.terminate()


class Timer:
    """Prints the time of each step by the clock, and in the processor time of the server and of the browser."""

    def __init__(self, browser: WebDriver, server: psutil.Process) -> None:
        self.browser, self.server = browser, server

    @contextmanager
    def step(self, name: str, until: str = DRAWN) -> Iterator[None]:
        before = self._seconds()
        yield
        self.browser.execute_script(WAIT % until)
        clock, server, everything = self._seconds() - before
        print(
            f"{name}: {clock:.2f} s; processor: server {server:.2f} s, browser {everything - server:.2f} s", flush=True
        )

    def _seconds(self) -> np.ndarray:
        everything = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
        return np.array([time.perf_counter(), sum(self.server.cpu_times()[:2]), everything])


def mouse_through(browser: WebDriver, points: list[list[int]]) -> ActionBuilder:
    """Move the mouse to the first point, and return the actions that press it there and release it at the last."""
    aiming, actions = ActionBuilder(browser, duration=0), ActionBuilder(browser, duration=0)
    aiming.pointer_action.move_to_location(*points[0])
    aiming.perform()
    actions.pointer_action.pointer_down()
    for point in points[1:]:
        actions.pointer_action.move_to_location(*point)
    actions.pointer_action.pointer_up()
    return actions


def time_corrections(browser: WebDriver, timer: Timer) -> None:
    with timer.step("The liver is chosen", f"document.querySelector('path.chosen') && {DRAWN}"):
        browser.execute_script(CHOOSE_LIVER)
    with timer.step("The tool is ready", f"{PREPARED} && {DRAWN}"):
        browser.execute_script(f"performance.clearResourceTimings(); {PRESS % 'i'}")
    points = [browser.execute_script(AIM, right, down) for _, right, down in CLICKS]
    steps = [(f"Click {number}", key, [points[number - 1]]) for number, (key, *_) in enumerate(CLICKS, start=1)]
    for name, key, path in [*steps, ("A brush stroke", "b", points[:3])]:
        browser.execute_script(f"{PRESS % key}; {WAIT % DRAWN}")
        actions = mouse_through(browser, path)
        browser.execute_script(f"window.before = {LINE}")
        with timer.step(name, f"{LINE} !== window.before"):
            actions.perform()
        with timer.step("  and its other two planes"):
            pass
        assert "Saved" in browser.find_element("id", "edit-state").text
    for name, key in (("Undo", "z"), ("Back to the model's outline", "m")):
        with timer.step(name):
            browser.execute_script(PRESS % key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--structures", type=int, default=100)
    parser.add_argument("--shape", type=int, nargs=3, default=(512, 512, 300))
    parser.add_argument("--folder", type=Path, help="keeps the run, to be timed again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        folder = options.folder or Path(temporary)
        if not (folder / "ct.nii.gz").exists():
            write_run(folder, options.cases, options.structures, tuple(options.shape))
        resize(browser, 1280)
        browser.set_script_timeout(120)
        start = time.perf_counter()
        with review(folder) as (address, server):
            print(f"The command prints its address: {time.perf_counter() - start:.2f} s")
            timer = Timer(browser, server)
            with timer.step("The list opens", LISTED):
                browser.get(address)
            with timer.step("The CT opens"):
                browser.execute_script(f"{LISTED}.click()")
            for name, key in [*[("The next slice", "ArrowUp")] * 3, ("The next place", "d"), ("The next window", "w")]:
                with timer.step(name):
                    browser.execute_script(PRESS % key)
            time_corrections(browser, timer)


if __name__ == "__main__":
    main()
