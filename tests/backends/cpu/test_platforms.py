"""The whole runtime, assembled for each operating system, names only what that system's C library has."""

import ctypes
import platform
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from cpu_workload import arrays, output_of, start, step

import stagejit as sj
from stagejit.backends.cpu import driver, jit, linker, loop_driver, pool_kernels, program, target, timing
from stagejit.backends.cpu.assembly import F32, F64, PTR, Function, module_source
from stagejit.backends.cpu.instructions import OPERATIONS
from stagejit.backends.cpu.vecmath import FUNCTIONS

OLDEST_X86 = target.Target("", "x86-64", "", 16, 16, False)  # it leaves the most to the C library
ELF, MACH_O, COFF = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86"
MATH = {
    name + suffix
    for name in ["sin", "cos", "tan", "pow", "exp", "log", "fmod", "floor", "ceil", "trunc", "rint"]
    for suffix in ("", "f")
}
POSIX = {"sched_yield", "clock_gettime"}
WIN32 = {"SwitchToThread", "QueryPerformanceCounter", "QueryPerformanceFrequency", "__chkstk"}

# The target, how its objects start, what it has beside C99's mathematics, and the instruction that a worker spins on.
PLATFORMS = {
    "Linux on ARM": (target.NEON, ELF, POSIX, "isb"),
    "macOS on ARM": (replace(target.NEON, triple="arm64-apple-darwin23.0.0", cpu="apple-m1"), MACH_O, POSIX, "isb"),
    "macOS on x86": (replace(OLDEST_X86, triple="x86_64-apple-darwin23.0.0"), MACH_O, POSIX, "pause"),
    "Windows, COFF": (replace(OLDEST_X86, triple="x86_64-pc-windows-msvc"), COFF, WIN32, "pause"),
    "Windows, as loaded": (replace(OLDEST_X86, triple="x86_64-pc-windows-msvc-elf"), ELF, WIN32, "pause"),
}


def routines(a):
    found = np.linalg.solve(a, a), np.linalg.det(a), *np.linalg.slogdet(a), np.linalg.cholesky(a), *np.linalg.eigh(a)
    return *found, np.cumsum(a, 0), np.argsort(a), np.searchsorted(a[0], a[1])


@pytest.fixture(scope="module")
def specs():
    """Some of every kind of kernel."""
    found, load = [], program.load_kernels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "load_kernels", lambda specs: found.extend(specs) or load(specs))
        sj.compile(step)(*map(sj.tensor, arrays()))
        sj.compile(routines)(np.eye(3))
    kinds = {(type(spec).__name__, getattr(spec, "name", "")): spec for spec in found}
    assert {kind for kind, _ in kinds} == {"LoopSpec", "ProductSpec", "PackSpec", "RoutineSpec"}
    return list(kinds.values())


def every_function(ty):
    fn = Function(PTR)
    (address,) = fn.parameters
    x = address.load(ty)
    for index, name in enumerate([*FUNCTIONS, "floor", "ceil", "trunc", "rint", "sqrt", "rem"]):
        operands = (x, x + 1) if name in ("pow", "atan2", "hypot", "rem") else (x,)
        address.offset(index, 64).store(OPERATIONS[name](*operands))
    return fn.finish()


def with_a_large_frame():
    fn = Function(PTR)
    fn.call(fn.parameters[0], None, fn.allocate("[20000 x i8]"))
    return fn.finish()


def undefined_symbols(listing):
    named = re.findall(r"^\s+(?:bl|callq|movabsq)\s+\$?([A-Za-z_]\w*)|\b(\w+)@GOT", listing, re.MULTILINE)
    return {"".join(groups) for groups in named} - set(re.findall(r"^(\w+):", listing, re.MULTILINE))


@pytest.mark.parametrize("name", PLATFORMS)
def test_the_runtime_assembles_and_names_only_what_the_platform_has(name, specs, monkeypatch):
    other, magic, system, pause = PLATFORMS[name]
    for module in [x for key, x in sys.modules.items() if key.startswith("stagejit.backends.cpu")]:
        if hasattr(module, "host"):
            monkeypatch.setattr(module, "host", lambda: other)
    functions = [
        *(pool_kernels.caller_function(), pool_kernels.worker_function(), pool_kernels.team_member_function()),
        *(driver.program_function(), driver.part_function(), timing.stopwatch_function(), with_a_large_frame()),
        loop_driver.loop_function(),
        *(every_function(F32.times(4)), every_function(F64.times(2)), *(spec.render() for spec in specs)),
    ]
    source = module_source({f"function{index}": function for index, function in enumerate(functions)})
    assert not re.search(r'asm [a-z ]*"[^"]', source), "LLVM aborts at an inline instruction: it has no parser for it"
    assert jit.object_code(source, other).startswith(magic)

    listing = jit.machine_code_listing(source, other)
    assert re.search(rf"^\s+{pause}\b", listing, re.MULTILINE)
    symbols = {symbol.removeprefix("_" if magic == MACH_O else "") for symbol in undefined_symbols(listing)}
    assert {"sin", "fmodf", "log", *system} <= symbols <= MATH | system | {"memcpy"}
    if magic == MACH_O:
        assert not re.search(r"^\s+(bl?|callq|jmp)\s+_", listing, re.MULTILINE), "the linker aborts if that is far away"
    if other.is_windows:
        assert symbols <= {symbol for names in linker.WINDOWS_SYMBOLS.values() for symbol in names}


def test_a_comparison_with_a_constant_in_memory_links_and_runs():
    """The instruction has a byte after the constant's address, so its relocation has a negative addend."""
    fn = Function(PTR)
    x = fn.parameters[0].load(F64)
    fn.parameters[0].store((x < 1.25).select(x, -x))
    value = ctypes.c_double(1.5)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(jit.load(fn.finish()))(ctypes.addressof(value))
    assert value.value == -1.5


def test_a_function_with_a_large_frame_links_and_runs():
    seen = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
    ctypes.CFUNCTYPE(ctypes.c_int64, type(callback))(jit.load(with_a_large_frame()))(callback)
    assert len(seen) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="borrows Linux's C library")
def test_mach_o_objects_link_and_run():
    """macOS passes our arguments as Linux does, so its code runs here once the symbols have its underscore."""
    processor = "x86_64" if platform.machine() == "x86_64" else "arm64"
    code = f"""
import ctypes, llvmlite.binding as llvm
llvm.get_process_triple = lambda: "{processor}-apple-darwin23.0.0"
for name in {MATH | POSIX}:
    llvm.add_symbol("_" + name, ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
sj.set_num_threads(2)
check(sj.compile(step), arrays())
x = np.linspace(1e15, 1e22, 100)
np.testing.assert_allclose(sj.compile(lambda x: np.sin(x) + x % 7)(x).numpy(), np.sin(x) + x % 7, rtol=1e-14)
from stagejit.backends.cpu.target import host
print(host().triple)
"""
    assert "apple" in output_of(start(code))
