"""Compiles LLVM assembly to object code, and loads that into the process."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import llvmlite.binding as llvm

from stagejit.backends.counters import TOTALS
from stagejit.backends.cpu import disk_cache
from stagejit.backends.cpu.assembly import Function, module_source
from stagejit.backends.cpu.target import Target, host

_T = TypeVar("_T")

_lock = threading.RLock()
_addresses: dict[str, int] = {}
_batches: set[str] = set()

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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _link(batch: str, code: bytes) -> None:
    if batch not in _batches:
        forever(llvm.JITLibraryBuilder().add_object_img(code).add_current_process().link(_linker(), batch))
        _batches.add(batch)


def _find(key: str, batch: str) -> None:
    _addresses[key] = forever(_linker().lookup(batch, f"stagejit_{key}"))[f"stagejit_{key}"]


def _find_on_disk(key: str) -> bool:
    """A function's entry names the batch that it was compiled in, whose own entry has the code."""
    batch = (disk_cache.read(key) or b"").decode()
    if batch and batch not in _batches and (code := disk_cache.read(batch)):
        _link(batch, code)
    if batch in _batches:
        _find(key, batch)
    return batch in _batches


def load_all(functions: Sequence[Function]) -> list[int]:
    """Their addresses. Those that neither this process nor the disk cache has are compiled, in one batch.

    Setting LLVM up for a module takes as long as compiling a small kernel does.
    """
    keys = [_digest(f"{llvm.llvm_version_info}{host()}{function}") for function in functions]
    with _lock:
        missing = {key: fn for key, fn in zip(keys, functions) if key not in _addresses and not _find_on_disk(key)}
        if missing:
            source = module_source({f"stagejit_{key}": function for key, function in missing.items()})
            batch, code = _digest(source), _machine(host()).emit_object(_prepare(source, host()))
            TOTALS.kernels_compiled += len(missing)
            disk_cache.write(batch, code)
            _link(batch, code)
            for key in missing:
                disk_cache.write(key, batch.encode())
                _find(key, batch)
        return [_addresses[key] for key in keys]


def load(function: Function) -> int:
    return load_all([function])[0]


@cache
def python_api(name: str) -> int:
    """The address of a function of CPython's C API."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
