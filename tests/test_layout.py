import ast
import re
from pathlib import Path

from helpers import run_module

import monai_uq

PACKAGE = Path(monai_uq.__file__).parent
# Each may import only from those after it.
LAYERS = [
    *(
        "__main__",
        "cli",
        "demo",
        "viewer",
        "studies",
        "auditing",
        "label",
        "overlay",
        "engines",
        "handlers",
        "transforms",
    ),
    *("workflow", "assessment", "models", "training", "report", "runs", "calibration", "prediction", "cases", "io"),
    *("inferers", "losses", "networks", "metrics", "shapes", "uncertainty", "base", "upstream", "_version"),
]
SOURCES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_point_down_the_layers():
    assert set(map(layer_of, SOURCES)) == set(LAYERS)
    for path in SOURCES:
        for name in re.findall(r"^\s*(?:from|import) monai_uq\.?(\w*)", path.read_text(encoding="utf-8"), re.MULTILINE):
            assert LAYERS.index(name) >= LAYERS.index(layer_of(path)), f"{path} imports {name}"


def test_stack_frames_and_others_private_names_are_used_in_one_layer():
    trees = {path: ast.parse(path.read_bytes()) for path in SOURCES if layer_of(path) != "upstream"}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
                assert not re.fullmatch(r"_[a-z]\w*|currentframe|f_back", node.attr), f"{path}: {ast.unparse(node)}"
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("monai_uq"):
                assert "._" not in node.module, f"{path}: {node.module}"


def test_only_what_others_hand_over_is_untyped():
    for path in (path for path in SOURCES if layer_of(path) != "upstream"):
        names = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.alias | ast.Attribute))
        assert "Any" not in {node.name if isinstance(node, ast.alias) else node.attr for node in names}, path


def test_help_and_usage_errors_import_no_torch(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import atexit, sys\nfrom monai_uq.cli import main\n"
        "atexit.register(lambda: print('heavy:', sorted({'torch', 'numpy', 'flask'} & set(sys.modules))))\nmain()"
    )
    for arguments in (["--help"], ["predict", "hippocampus_uq"]):
        assert "heavy: []" in run_module("probe", *arguments, cwd=tmp_path).stdout


def test_a_field_quotes_its_whole_type_or_none_of_it():
    """Python 3.10 does not resolve list["Name"], so a stored object with such a field could not be read there."""
    for path in SOURCES:
        classes = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ClassDef))
        for field in (node for own in classes for node in own.body if isinstance(node, ast.AnnAssign)):
            annotation = ast.unparse(field.annotation)
            assert not re.search(r"\b(dict|list|tuple|Mapping|Sequence)\[[^\[\]]*'", annotation), path
