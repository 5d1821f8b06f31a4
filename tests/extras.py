"""Imports of optional packages, for test files in which only some tests need them."""

import importlib
import importlib.util

import pytest


class _Absent:
    """Stands for a package that isn't installed, and skips whichever test or file uses it."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # pytest probes every global of a test file
            raise AttributeError(attribute)
        pytest.skip(f"{self._name} is not installed", allow_module_level=True)


def is_installed(name):
    return importlib.util.find_spec(name.partition(".")[0]) is not None


def optional(name):
    return importlib.import_module(name) if is_installed(name) else _Absent(name)


def needs(*names):
    """Marks a test that uses packages without naming them, as a script or a back end does."""
    absent = [name for name in names if not is_installed(name)]
    return pytest.mark.skipif(bool(absent), reason=f"{', '.join(absent)} is not installed")
