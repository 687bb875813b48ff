import graphlib
import re
from collections import defaultdict
from pathlib import Path

import monai_uq

PACKAGE = Path(monai_uq.__file__).parent


def test_imports_between_the_packages_point_one_way():
    imports = defaultdict(set)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imports[own] |= set(re.findall(r"^\s*from monai_uq\.(\w+)", path.read_text(encoding="utf-8"), re.M)) - {own}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("uncertainty") < order.index("inferers") < order.index("transforms") < order.index("handlers")
