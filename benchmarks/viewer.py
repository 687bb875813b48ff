"""How long the viewer takes to show a list of 2,000 cases, and a CT of 512 x 512 x 300 voxels with 100 structures.

Both are timed in headless Chromium without a graphics card, from the request until the last pixel is drawn.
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
    for value in range(1, num_structures + 1):
        box = tuple(slice(start, start + 2 * radius) for start in rng.integers(0, np.subtract(shape, 2 * radius)))
        label[box][distances < radius - 1] = value
        edges[box] |= np.abs(distances - radius + 1) < 1
    save(folder / "case_0" / "case_0_seg.nii.gz", label)
    for name in ("aleatoric", "epistemic"):
        noise = rng.random(shape[::-1], np.float32).T
        save(folder / "case_0" / f"case_0_{name}.nii.gz", noise * np.where(edges, np.float32(0.25), np.float32(1e-4)))
    save(folder / "ct.nii.gz", rng.integers(-1020, -980, shape[::-1], np.int16).T + np.int16(1040) * (label > 0))
    write_inputs({"case_0": Case("case_0", folder / "ct.nii.gz")}, {"case_0": {}}, folder)


@contextmanager
def review(folder: Path) -> Iterator[str]:
    """The command in a process of its own, and its address."""
    command = [sys.executable, "-m", "monai_uq", "review", str(folder), "--browser", "false"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def processor_seconds() -> float:
    """Of the server and the browser together."""
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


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
        start, spent = time.perf_counter(), processor_seconds()

        def report(step: str) -> None:
            nonlocal start, spent
            print(f"{step}: {time.perf_counter() - start:.2f} s, with {processor_seconds() - spent:.2f} s of processor")
            start, spent = time.perf_counter(), processor_seconds()

        with review(folder) as address:
            report("The command prints its address")
            browser.get(address)
            browser.execute_script(WAIT % LISTED)
            report("The list opens")
            browser.execute_script(f"{LISTED}.click(); {WAIT % DRAWN}")
            report("The CT opens")
            for step, key in [*[("The next slice", "ArrowUp")] * 3, ("The next place", "d"), ("The next window", "w")]:
                browser.execute_script(f"{PRESS % key}; {WAIT % DRAWN}")
                report(step)


if __name__ == "__main__":
    main()
