"""The docs' examples run, and their names exist. Those that need a download are fenced as `py`."""

import pkgutil
import re
from pathlib import Path

import pytest

import moekern as mk

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = [
    pytest.param(code, id=name, marks=[pytest.mark.cuda] * ("import cupy" in code))
    for name, text in PAGES.items()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
]
DOTTED_NAME = re.compile(r"(?<![\w./])(?:mk|moekern)((?:\.\w+)+)")
FILE_SUFFIXES = (".h", ".json")


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, names := {})
    result = names["y" if "y" in names else "weights"]
    assert abs(result).min() > 0


@pytest.mark.parametrize("page", PAGES)
def test_every_name_exists(page):
    def exists(path):
        try:
            pkgutil.resolve_name("moekern" + path)
        except AttributeError:
            return False
        return True

    paths = {path for path in DOTTED_NAME.findall(PAGES[page]) if not path.endswith(FILE_SUFFIXES)}
    assert [path for path in paths if not exists(path)] == []


def test_every_activation_is_listed_with_its_number():
    page = PAGES["layer.md"]
    assert [a for a in mk.ActivationType if f"| `{a.name}` | {a.value} |" not in page] == []
