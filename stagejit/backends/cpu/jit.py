"""Compiles LLVM assembly to object code, and finds what has been compiled before."""

import ctypes
import hashlib
import mmap
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar
from weakref import WeakValueDictionary

import llvmlite.binding as llvm

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import disk_cache
from stagejit.backends.cpu.assembly import Function, module_source
from stagejit.backends.cpu.background import interruptibly
from stagejit.backends.cpu.linker import Library, new_machine
from stagejit.backends.cpu.target import Target, host
from stagejit.locks import Lock

_T = TypeVar("_T")

_NAME = re.compile(rb"stagejit_[0-9a-f]{64}")
_HEADROOM_BYTES, _HEADROOM_PER_CHARACTER, _HEADROOM_MAPPINGS = 16 << 20, 64, 8

_lock = Lock()
_libraries: WeakValueDictionary[str, Library] = WeakValueDictionary()  # loaded code, by a function's key
_batches: WeakValueDictionary[str, Library] = WeakValueDictionary()  # loaded code, by a whole batch's key

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A loaded function. Whoever keeps its address must keep this too, or the code is unloaded."""

    address: int
    library: Library


_machine = cache(new_machine)


def forever(value: _T) -> _T:
    """Keeps `value` from ever being freed, since a worker may still be spinning in generated code at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _prepare(source: str, target: Target) -> llvm.ModuleRef:
    """Parses and verifies a module.

    It runs no LLVM pass, since kernels are generated vectorised, hoisted and in SSA.
    """
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    return module


def machine_code_listing(function: Function | str, target: Target) -> str:
    """The assembly that a function or a module's source becomes, for any target."""
    with _lock:
        return _machine(target).emit_assembly(_prepare(str(function), target))


def object_code(source: str, target: Target) -> bytes:
    with _lock:
        return _machine(target).emit_object(_prepare(source, target))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _check_headroom(characters: int) -> None:
    """Raises `MemoryError` if memory or mappings are short, since LLVM would abort the process on running out."""
    nbytes = _HEADROOM_BYTES + _HEADROOM_PER_CHARACTER * characters
    try:
        trial = [mmap.mmap(-1, nbytes // _HEADROOM_MAPPINGS) for _ in range(_HEADROOM_MAPPINGS)]
    except OSError as error:
        raise MemoryError(f"unable to allocate the {nbytes >> 20} MiB that compiling a stage may need") from error
    trial.clear()


def _link(batch: str, code: bytes) -> Library:
    library = _batches[batch] = Library(code, {name.decode() for name in _NAME.findall(code)})
    return library


def _from_disk(key: str) -> Library | None:
    """Loads a function from the disk cache. Its entry names the batch it was compiled in, whose entry has the code."""
    batch = (disk_cache.read(key) or b"").decode()
    library = _batches.get(batch)
    if batch and not library and (code := disk_cache.read(batch)):
        library = _link(batch, code)
    return library


def _compile(functions: Mapping[str, Function]) -> Library:
    source = module_source({f"stagejit_{key}": function for key, function in functions.items()})
    _check_headroom(len(source))
    batch, code = _digest(source), object_code(source, host())
    TOTALS.kernels_compiled += len(functions)
    disk_cache.write(batch, code)
    for key in functions:
        disk_cache.write(key, batch.encode())
    return _link(batch, code)


def _libraries_of(functions: Mapping[str, Function]) -> dict[str, Library]:
    with _lock:
        _check_headroom(0)
        found = {key: x for key in functions if (x := _libraries.get(key) or _from_disk(key))}
        if missing := {key: function for key, function in functions.items() if key not in found}:
            found |= dict.fromkeys(missing, _compile(missing))
        _libraries.update(found)
        return found


def load_all(functions: Sequence[Function]) -> list[Kernel]:
    """Loads the functions. Those that neither this process nor the disk cache has are compiled in one batch.

    Setting LLVM up for a module takes as long as compiling a small kernel does.
    """
    if not functions:
        return []
    keys = [_digest(f"{llvm.llvm_version_info}{host()}{function}") for function in functions]
    libraries = interruptibly(lambda: _libraries_of(dict(zip(keys, functions))))
    return [Kernel(libraries[key].addresses[f"stagejit_{key}"], libraries[key]) for key in keys]


def load_forever(functions: Sequence[Function]) -> list[int]:
    """The addresses of functions that are never unloaded."""
    return [forever(kernel).address for kernel in load_all(functions)]


def load(function: Function) -> int:
    """Like `load_forever`, for one function."""
    return load_forever([function])[0]


@cache
def python_api(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
