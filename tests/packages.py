"""Other packages that the tests compare against."""

import importlib

import pytest


def module_or_skip(name):
    """Skips if the package is absent, but fails if a release of it has moved the module."""
    pytest.importorskip(name.partition(".")[0])
    return importlib.import_module(name)
