"""`sj.save` and `sj.load`."""

import io
import os
from typing import Any, BinaryIO

from stagejit.backends import check_backend
from stagejit.eager.interception import is_intercepted
from stagejit.errors import TracingError
from stagejit.saving.collect import collect
from stagejit.saving.container import pack, unpack, write_atomically
from stagejit.saving.fields import within
from stagejit.saving.loaded import LoadedFunction
from stagejit.saving.reader import read_contents
from stagejit.saving.writer import write_contents

Location = str | os.PathLike[str] | BinaryIO


def _check_call(name: str, path: Any, method: str) -> None:
    if is_intercepted():
        raise TracingError(f"sj.{name} can't be called inside a compiled function")
    if not isinstance(path, str | os.PathLike) and (isinstance(path, io.TextIOBase) or not hasattr(path, method)):
        raise TypeError(f"{name} takes a path or a binary file such as io.BytesIO, not {type(path).__name__}")


def save(fn: Any, path: Location) -> None:
    """Writes the traces of `fn` that still hold, and the current values of the tensors that they capture.

    fn: a compiled function, method or module, a result of `sj.trace`, or a loaded function.
    path: a path, whose file is replaced atomically, or a binary buffer.
    """
    _check_call("save", path, "write")
    content = pack(*write_contents(collect(fn)))
    with within("can't save what could not be loaded"):
        read_contents(*unpack(io.BytesIO(content), len(content)), None)
    if isinstance(path, str | os.PathLike):
        write_atomically(os.fspath(path), content)
        return
    rest = memoryview(content)
    while rest:  # an unbuffered file may take only a part
        rest = rest[path.write(rest) or len(rest) :]


def load(path: Location, *, backend: str | None = None, max_bytes: int = 2**32) -> LoadedFunction:
    """Reads what `save` wrote. A damaged or invalid file raises a `ValueError` that names the cause.

    backend: the back end to run on, in place of the one that was saved.
    max_bytes: a larger file is refused before it is read.
    """
    _check_call("load", path, "read")
    check_backend(backend)
    if isinstance(path, str | os.PathLike):
        with open(path, "rb") as file:
            return _load(file, os.fspath(path), backend, max_bytes)
    return _load(path, "the buffer", backend, max_bytes)


def _load(file: BinaryIO, name: str, backend: str | None, max_bytes: int) -> LoadedFunction:
    with within(f"can't load {name}"):
        description, data = unpack(file, max_bytes)
        with within("its contents are invalid"):
            return LoadedFunction(*read_contents(description, data, backend))
