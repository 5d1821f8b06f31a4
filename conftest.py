"""Keeps the tests out of the user's kernel cache, stands in for CuPy where it is absent, and trims overheads."""

import compileall
import gc
import os
import tempfile
from functools import partial

import fake_cupy
import pytest


def prepare_children(config, patch):
    """xdist's workers and the tests' own processes all inherit this."""
    folder = tempfile.TemporaryDirectory(prefix="stagejit-tests-")
    config.add_cleanup(folder.cleanup)
    patch.setenv("STAGEJIT_CACHE_DIR", folder.name)
    paths = [os.environ.get("PYTHONPATH"), str(config.rootpath / "tests" / "startup")]
    patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    if config.getoption("numprocesses", None):  # idle threads would spin on the other workers' cores
        patch.setenv("OPENBLAS_NUM_THREADS", os.environ.get("OPENBLAS_NUM_THREADS", "1"))
        patch.setenv("OMP_WAIT_POLICY", os.environ.get("OMP_WAIT_POLICY", "PASSIVE"))
    # Under PYTHONDONTWRITEBYTECODE each of them would otherwise compile the whole package again.
    compileall.compile_dir(config.rootpath / "stagejit", quiet=2)


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if not hasattr(config, "workerinput"):
        prepare_children(config, patch)
    gc.set_threshold(250_000)  # a full collection walks all of JAX and PyTorch
    backends = os.environ.get("STAGEJIT_TEST_BACKENDS", "")
    if (reason := fake_cupy.install()) and "cupy" in backends:
        raise pytest.UsageError(reason)
    if "jax" in backends:
        patch.setenv("JAX_ENABLE_X64", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks what `make test-gpu` runs: the files that are about CUDA, and each other test's turn on "cupy"."""
    for item in items:
        if "cuda" in item.path.name or "cupy" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish():
    gc.freeze()


def call_with_stack_room(test, /, **fixtures):
    """CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that calls cross the end of the last.

    This function's frame is so large that it gets a chunk of 1 MiB, whose other half holds all of the test's frames.
    """
    return test(**fixtures)


call_with_stack_room.__code__ = call_with_stack_room.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", partial(call_with_stack_room, pyfuncitem.obj))
        return (yield)
