"""The rules for this folder that docs/development.md states."""

import re

import pytest
from command import ROOT

pytestmark = pytest.mark.quick
TESTS = sorted((ROOT / "tests").rglob("test_*.py"))
MODULES = [*sorted(path.name for path in (ROOT / "src").iterdir()), "cli", "python"]


@pytest.mark.parametrize("module", MODULES)
def test_make_check_reaches_every_module(module):
    folder = ROOT / "tests" / module
    marked = [path for path in folder.rglob("test_*.py") if "mark.quick" in path.read_text()]
    assert marked or list(folder.rglob("test_*.c"))


def test_no_test_imports_another():
    imports = re.compile(r"(?m)^\s*(from|import) (test_|conftest)")
    assert not [path for path in TESTS if imports.search(path.read_text())]
