"""The docs' examples. Blocks marked "bash" run on phantoms with tiny settings; those marked "sh" install things."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from foreign_bundles import write_bundle
from helpers import (
    TINY_HIPPOCAMPUS,
    TINY_PICTURES,
    TINY_STROKE,
    TINY_SURFACE,
    dropout_net,
    load,
    made_lenient,
    noise,
    refusal,
    save,
)
from manual import CHECKOUT, blocks, commands_of
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer
from monai.transforms import AsDiscreted, Compose, LoadImaged, NormalizeIntensityd, SaveImaged
from stroke_trees import SPES, write_isles_2015, write_stroke_slices
from studies import write_members, write_study

import monai_uq
from monai_uq.cli import main

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *sorted(CHECKOUT.glob("bundles/*/docs/*.md"))]
# What is added to a command that holds the text on the left. The last of two equal options counts.
SHRINK = {
    "hippocampus_uq/configs/train": TINY_HIPPOCAMPUS | {"max_epochs": 1},
    "lung_nodule_uq/configs/train": TINY_PICTURES | {"max_epochs": 1, "steps_per_epoch": 40, "learning_rate": 0.03},
    "stroke_lesion_uq/configs/train": TINY_STROKE | {"max_epochs": 1},
    "stroke_lesion_uq/configs/paper": {"spatial_size": [16, 16, 16]},
    "/SOOP --output_dir": {"spatial_size": [16, 16], "patch_size": [16, 16]},
    "_ppca/configs/train": TINY_SURFACE,
    "surface_ppca/configs/train": {"subdivisions": 1},
    "configs/inference": {"num_samples": 2, "figures": False},
    # Barely trained weights find no ventricle by themselves.
    "runs/heart/calibrated": {"locate": False},
    "/calibrate.json": {"level": 0.5, "confidence": 0.5},
    "overlap.py": {"num_samples": 2},
    "sources.py": {"num_samples": 2},
    "surface_table.py": {"methods": "direct", "fields": "small_field", "steps_per_epoch": 1},
}
NUMBER = r"\d+(?:[.,]\d+)*"
NOTEBOOKS_CLAIMS = """
assert result.aleatoric[0, 1, :, 16:].sum() > 1.5 * result.aleatoric[0, 1, :, :16].sum()
assert result.epistemic[0].sum() < result.aleatoric[0].sum()
missed = test_masks[1] & (result.mean[1, 1] < 0.5)
assert missed.sum() > 20 and result.total[1, 1][missed].median() < 0.1
is_faint = gaussian.mean[..., 1] > 16
assert half_axes[is_faint].mean() > 1.2 * half_axes[~is_faint].mean()
"""


def pages_with(language):
    """test_installed.py follows the tutorial from a wheel, and the nnU-Net's guide runs beside the tests' nnU-Nets."""
    pages = [page for page in PAGES if blocks(page, language) and page.name not in ("tutorial.md", "nnunet.md")]
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(CHECKOUT)) for page in pages])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    monai_uq.write_organ_phantoms(root / "Task04_Hippocampus", num_cases=13)
    monai_uq.write_heart_phantoms(root / "ACDC", num_patients=5)
    monai_uq.write_picture_phantoms(root / "LIDC", num_cases=13)
    lesions = monai_uq.write_lesion_phantoms(root / "ms_lesions", num_cases=3)
    (lesions / "phantom_002").rename(lesions / "patient26")
    write_bundle(root / "my_bundle", "no_activation")
    write_study(root / "labelled", range(2))
    write_study(root / "test", range(2, 4))
    shutil.copytree(root / "test" / "images", root / "scans")
    write_members(root / "saved", 2, range(10))
    write_study(root / "cohort", range(10))
    shutil.copytree(root / "saved" / "member0", root / "masks")
    write_stroke_slices(root / "SOOP", 15)
    write_isles_2015(root / "SISS")
    write_isles_2015(root / "SPES", SPES)
    return root


@pages_with("python")
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert " in code
    exec(compile(code, str(page), "exec"), {"__name__": "example"})


def test_the_readmes_drop_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preprocessing = Compose([LoadImaged("image", ensure_channel_first=True), NormalizeIntensityd("image")])
    yours = {
        "device": "cpu",
        "loader": DataLoader(Dataset([{"image": save(tmp_path / "scan.nii", noise(9, 8, 7))}], preprocessing)),
        "network": dropout_net(),
        "inferer": SlidingWindowInferer(8),
        "preprocessing": preprocessing,
        "postprocessing": Compose([AsDiscreted("pred", argmax=True), SaveImaged("pred", output_dir="labels")]),
    }
    exec(blocks(PAGES[0], "py")[0], {"monai_uq": monai_uq, "SupervisedEvaluator": SupervisedEvaluator} | yours)
    assert load("maps/scan/scan_epistemic.nii.gz").max() > 0
    assert Path("maps/report.html").exists()
    assert (load("maps/scan/scan_prob.nii.gz").argmax(axis=3) == load("labels/scan/scan_trans.nii.gz")).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Flipping axis", "ignore:The values all lie")
@pages_with("bash")
def test_shell_examples(page, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bundles", "benchmarks"):
        Path(name).symlink_to(CHECKOUT / name)
    # The guides name their data as folders in the working directory, and the evidence pages as folders in $DATA.
    for folder in data.iterdir():
        is_audited = folder.name == "scans" and page.name == "saved-predictions.md"
        Path(folder.name).symlink_to(data / "cohort" / "images" if is_audited else folder)
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    for program, *arguments in commands_of(page, DATA=data):
        for text, options in SHRINK.items():
            if text in " ".join(arguments) and program == "python":
                arguments += [part for name, value in options.items() for part in (f"--{name}", str(value))]
        if program == "monai-uq":
            if arguments[0] in ("predict", "calibrate", "evaluate") and not arguments[1].startswith(("saved", "masks")):
                arguments += ["--num_samples", "2"]
            if "--min_dice" in arguments and "--calibration" in arguments:
                # Two patients calibrate, which is too few for a decision.
                assert "needs 19" in refusal(main, arguments, kind=SystemExit)
                arguments = arguments[: arguments.index("--min_dice")] + arguments[arguments.index("--min_dice") + 2 :]
            if arguments[0] == "audit":
                arguments += ["--training_minutes", "0.02"]
            if arguments[0] == "cross-validate":
                tiny = SHRINK[f"{arguments[1]}/configs/train"] | {"num_folds": 2, "num_copies": 0}
                arguments += [part for name, value in tiny.items() for part in (f"--{name}", str(value))]
            if arguments[0] in ("calibrate", "cross-validate"):
                arguments += ["--level", "0.5", "--confidence", "0.5"]
            main(arguments)
        elif arguments[0] == "-m":
            monkeypatch.setattr(sys, "argv", arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__")
            if "hippocampus_uq/configs/train" in " ".join(arguments):
                weights = Path(arguments[arguments.index("--output_dir") + 1]) / "model.pt"
                made_lenient(weights).replace(weights)
        else:
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
    assert any(Path("runs").glob("**/*.*"))


@pytest.mark.slow
def test_the_notebook_draws_what_it_says(tmp_path):
    notebook = nbformat.read(CHECKOUT / "docs" / "uncertainty.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(NOTEBOOKS_CLAIMS))
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3


def section_of(page, anchor):
    """The text under the second-level heading with this anchor, or the whole page without one."""
    text = page.read_text(encoding="utf-8")
    sections = {part.partition("\n")[0].lower().replace(" ", "-"): part for part in text.split("\n## ")}
    return sections[anchor] if anchor else text


def test_the_readmes_figures_are_those_of_the_pages_that_it_cites():
    table = section_of(CHECKOUT / "README.md", "how-well-it-works")
    rows = re.findall(r"^\| \[.+\]\(([^#]+)#?(.*?)\) \|(.+)\|(.+)\|$", table, re.MULTILINE)
    assert len(rows) == table.count("\n|") - 2
    for page, anchor, *cells in rows:
        source = set(re.findall(NUMBER, section_of(CHECKOUT / page, anchor)))
        figures = set(re.findall(NUMBER, " ".join(cells)))
        assert figures
        assert figures <= source, f"{page}#{anchor}"


def test_the_manual_stays_short():
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 25_000


def test_the_pages_that_messages_and_bundles_name_exist():
    files = [*CHECKOUT.glob("monai_uq/**/*.py"), *CHECKOUT.glob("bundles/*/docs/*.md")]
    named = {page for file in files for page in re.findall(r"docs/[a-z-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [page for page in named if not (CHECKOUT / page).exists()] == []


def test_the_reference_is_current():
    writer = runpy.run_path(str(CHECKOUT / "docs" / "write_reference.py"))
    for page, text in writer["render"]().items():
        assert page.read_text(encoding="utf-8") == text, "Run python docs/write_reference.py."
