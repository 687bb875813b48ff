"""What the help of the commands and the generated reference pages promise."""

import re
import runpy
from pathlib import Path

import pytest

from monai_uq.cli import build_parser
from monai_uq.cli.options import with_underscores

CHECKOUT = Path(__file__).parents[1]
WRITER = runpy.run_path(str(CHECKOUT / "docs" / "write_reference.py"))


def test_the_wiring_page_lists_only_names_that_a_config_calls():
    configs = "".join(path.read_text(encoding="utf-8") for path in CHECKOUT.glob("bundles/*/configs/*.json"))
    called = set(re.findall(r"monai_uq\.(\w+)", configs))
    assert WRITER["wiring_names"]()
    assert set(WRITER["wiring_names"]()) - called == set()


@pytest.mark.parametrize("command", WRITER["commands"]().choices)
def test_each_option_that_may_be_left_out_states_its_default(command):
    optional = [action for action in WRITER["actions_of"](command) if not action.required]
    assert [action.dest for action in optional if not re.search(r"\S; default: \S", action.help)] == []


def test_an_option_may_be_spelt_with_hyphens_and_its_value_keeps_them():
    words = ["predict", "my-model", "a-b.nii", "--output-dir=out-1", "--num-samples", "4", "--series", "t1-mprage"]
    options = build_parser().parse_args(with_underscores(words))
    assert (options.model, options.output_dir, options.num_samples) == ("my-model", Path("out-1"), 4)
    assert options.series == "t1-mprage"


def test_signatures_show_their_defaults():
    assert WRITER["signature"]("copy_bundle") == '`copy_bundle(name, parent=".")`'
    assert "min_dices={}" in WRITER["signature"]("Options")
    assert 'calibration=None, *, formats="nifti"' in WRITER["signature"]("predict")


def test_no_row_of_a_table_breaks_across_lines():
    for text in WRITER["render"]().values():
        assert [line for line in text.splitlines() if line.startswith("|") != line.endswith("|")] == []


@pytest.mark.slow
def test_the_examples_that_only_help_shows(tmp_path, monkeypatch):
    """They follow on from the examples of the reference page."""
    monkeypatch.chdir(tmp_path)
    page = WRITER["render"]()[CHECKOUT / "docs" / "api.md"]
    others = ["Calibration", "study", "compare", "read_run", "InputError", "FailedCasesError"]
    examples = [WRITER["example_of"](name) for name in others]
    assert all(examples)
    exec("\n".join([*re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL), *examples]), {})
