"""Sphinx's settings. `make docs` turns every warning into an error."""

import enum
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from sphinx.util import logging

import moekern

project = "moekern"
copyright = "The moekern authors"
release = moekern.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "code"

autodoc_default_options = {"members": True, "undoc-members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
# No docstring; a parameter that it lacks; one that the signature lacks; no Returns; no Yields.
numpydoc_validation_checks = {"GL08", "PR01", "PR02", "RT01", "YD01"}
# Callers do not construct enums, reports, or classes that list only their attributes. A function
# that is written in C++ has no signature to inspect.
numpydoc_validation_exclude = {r"(ActivationType|Layout|\.Report)$"}
_NATIVE = r"\A\w+\(.*\) -> "
numpydoc_validation_overrides = {
    "PR01": [r"\A(?![\s\S]*Parameters\n)[\s\S]*Attributes\n", _NATIVE],
    "PR02": [_NATIVE],
}


def _skip_fields(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """A class's own docstring describes them."""
    return skip or not (callable(member) or isinstance(member, property | enum.Enum))


def _public_modules() -> Iterator[ModuleType]:
    root = Path(moekern.__file__).parent
    for file in root.rglob("*.py"):
        if "\n__all__ = " in file.read_text(encoding="utf-8"):
            name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            yield importlib.import_module(name.removesuffix(".__init__"))


def _require_public_names(app: Any, environment: Any) -> None:
    """sphinx.ext.coverage would miss the functions that are written in C++."""
    modules = list(_public_modules())
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    domain = environment.domains["py"]
    listed = {public[name] for name in public.keys() & domain.objects.keys()}
    for name, value in public.items():
        if value not in listed:
            logging.getLogger(__name__).warning(f"{name} is public, but not in the reference")


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip_fields)
    app.connect("env-check-consistency", _require_public_names)
