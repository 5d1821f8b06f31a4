"""Compiles LLVM assembly to object code, and loads that into the process."""

import ctypes
import hashlib
import os
import threading
from functools import cache
from typing import TypeVar

import llvmlite.binding as llvm

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import disk_cache
from stagejit.backends.cpu.assembly import ENTRY, Function
from stagejit.backends.cpu.target import Target, host

_T = TypeVar("_T")

_lock = threading.RLock()
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _new_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


_machine = cache(_new_machine)


def forever(value: _T) -> _T:
    """Never freed, since a worker may still be spinning in generated code at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _linker() -> llvm.LLJIT:
    # JITLink allocates an object in one piece. LLVM's older linker may put a kernel's constants beyond
    # the 2 GiB that its code can reach, and then aborts the process.
    return forever(llvm.create_lljit_compiler(_new_machine(host()), use_jit_link=True))


def _prepare(source: str, target: Target) -> llvm.ModuleRef:
    """Kernels arrive vectorised and hoisted, so promoting variables is the only pass they need."""
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options(0)))
    return module


def machine_code_listing(function: Function, target: Target) -> str:
    """The assembly that `function` becomes, for any target."""
    with _lock:
        return _machine(target).emit_assembly(_prepare(str(function), target))


def load(function: Function) -> int:
    """The address of `function`, which is compiled unless this process or the disk cache has it."""
    source = str(function)
    key = hashlib.sha256(f"{llvm.llvm_version_info}{host()}{source}".encode()).hexdigest()
    with _lock:
        if key not in _addresses:
            name = f"stagejit_{key[:32]}"
            code = disk_cache.read(key)
            if code is None:
                code = _machine(host()).emit_object(_prepare(source.replace(ENTRY, name), host()))
                TOTALS.kernels_compiled += 1
                disk_cache.write(key, code)
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
            _addresses[key] = forever(library.link(_linker(), name))[name]
        return _addresses[key]


@cache
def python_api(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
