"""Keeps the tests out of the user's kernel cache."""

import tempfile

import pytest


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="stagejit-tests-")
    patch = pytest.MonkeyPatch()
    patch.setenv("STAGEJIT_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
