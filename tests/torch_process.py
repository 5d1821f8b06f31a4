"""New processes in which PyTorch is imported but unused, and stagejit is not imported.

Importing PyTorch and Dynamo takes seconds, so where it is possible they are forked from a server that did so once.
They get the environment variables that the server started with.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
if START_METHOD == "forkserver":
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo"])


def _run_as_main(arguments, folder, outputs):
    gc.freeze()  # a collection would walk, and so copy, all of the server's memory
    for descriptor in (1, 2):
        os.dup2(os.open(outputs / str(descriptor), os.O_WRONLY), descriptor)
    os.chdir(folder)
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


def output_of(script, *arguments, folder="."):
    """What a script prints, once it has succeeded."""
    with tempfile.TemporaryDirectory() as outputs:
        printed, errors = Path(outputs, "1"), Path(outputs, "2")
        printed.touch()
        errors.touch()
        process = multiprocessing.get_context(START_METHOD).Process(
            target=_run_as_main, args=([*map(str, (script, *arguments))], Path(folder).resolve(), Path(outputs))
        )
        process.start()
        try:
            process.join(300)
        finally:
            process.kill()
        assert process.exitcode == 0, printed.read_text() + errors.read_text()
        return printed.read_text()
