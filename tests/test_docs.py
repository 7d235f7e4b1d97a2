"""The examples in the docs run. Those that need a download are fenced as `py`."""

import re
from pathlib import Path

import pytest

import moekern as mk

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code):
    exec(code, names := {})
    result = names["y" if "y" in names else "weights"]
    assert abs(result).min() > 0


def test_every_activation_is_listed_with_its_number():
    page = (ROOT / "docs/layer.md").read_text(encoding="utf-8")
    assert [a for a in mk.ActivationType if f"| `{a.name}` | {a.value} |" not in page] == []
