"""Sphinx's settings. `make docs` turns every warning into an error."""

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
# Callers do not construct enums, reports, or classes that list only their attributes.
numpydoc_validation_exclude = {r"(ActivationType|Layout|\.Report)$"}
numpydoc_validation_overrides = {"PR01": [r"\A(?![\s\S]*Parameters\n)[\s\S]*Attributes\n"]}
