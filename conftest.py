"""Keeps the tests out of the user's kernel cache, and stands in for CuPy where it is absent."""

import os
import tempfile

import fake_cupy
import pytest


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="stagejit-tests-")
    patch = pytest.MonkeyPatch()
    patch.setenv("STAGEJIT_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    backends = os.environ.get("STAGEJIT_TEST_BACKENDS", "")
    if (reason := fake_cupy.install()) and "cupy" in backends:
        raise pytest.UsageError(reason)
    if "jax" in backends:
        patch.setenv("JAX_ENABLE_X64", "1")
