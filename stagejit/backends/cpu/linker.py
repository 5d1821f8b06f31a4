"""Loads object code into the process, and unloads it once nothing refers to it.

Each object gets an MCJIT engine of its own. Of LLVM's linkers, only that one exists on every platform, and
gives back all of its memory. Callers hold the lock of `jit.py`.
"""

import ctypes
import sys
import weakref
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from stagejit.backends.cpu.target import Target, host

# The external functions that generated code may call. Some stand in for instructions that a processor lacks.
_MATH = ("sin", "cos", "tan", "pow", "exp", "log", "fmod", "floor", "ceil", "trunc", "rint")
_C_LIBRARY = (*_MATH, *(f"{name}f" for name in _MATH))
WINDOWS_SYMBOLS = {
    "ucrtbase": (*_C_LIBRARY, "memcpy"),
    "kernel32": ("SwitchToThread", "QueryPerformanceCounter", "QueryPerformanceFrequency"),
    "ntdll": ("__chkstk",),  # a function with a large frame calls it
}


def new_machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel=target.code_model, jit=True
    )


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if sys.platform == "win32":
        # By default LLVM takes a symbol from the first library that has it, and the `sin` in `ntdll` is less accurate.
        for library, names in WINDOWS_SYMBOLS.items():
            for name in names:
                llvm.add_symbol(name, ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value)


class Library:
    """The functions of one object, whose `addresses` are valid for as long as this is referred to."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        _unload_dropped()
        placeholder = llvm.parse_assembly("", llvm.create_context())
        placeholder.triple = host().triple
        # llvmlite's memory manager allocates an object in one piece. LLVM's own may put a kernel's constants
        # beyond the reach of its code, and then aborts the process.
        engine = llvm.create_mcjit_compiler(placeholder, new_machine(host()), use_lmm=True)
        _engines[weakref.ref(self, _dropped.append)] = engine
        engine.remove_module(placeholder)  # or the engine would set up a code generator for it
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.addresses: dict[str, int] = {name: engine.get_function_address(name) for name in names}


# A finaliser could call LLVM from any thread at any moment, even during a fork. So the engine of a dropped library is
# kept until the next load, which frees it.
_engines: dict[weakref.ref[Library], llvm.ExecutionEngine] = {}
_dropped: list[weakref.ref[Library]] = []


def _unload_dropped() -> None:
    while _dropped:
        _engines.pop(_dropped.pop()).close()
