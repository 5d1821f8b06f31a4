"""Compiles CUDA C twice: with the real NVRTC, which needs no device, and for the host against shim.h."""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
KERNEL = re.compile(r"^extern \"C\" __global__ .*?(\w+)\(([^()]*)\) \{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_CHECKS = "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow,bounds,alignment"


def missing_for_host():
    """Why kernels can't run on this host, if they can't."""
    return None if sys.platform == "linux" and shutil.which("g++") else "the CUDA shim needs g++ on Linux"


@cache
def nvrtc():
    """The library from the package nvidia-cuda-nvrtc, or None."""
    for root in sys.path:
        for path in Path(root).glob("nvidia/cu[0-9]*/lib/libnvrtc.so.*"):
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))  # NVRTC opens it by name
            return ctypes.CDLL(str(path))
    return None


def compile_for_device(source, options, product="PTX"):
    """`product` is "PTX", "ProgramLog" or, if the options name a real architecture, "CUBIN"."""
    library, program = nvrtc(), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    assert library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"stage.cu", 0, None, None) == 0
    try:
        words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if library.nvrtcCompileProgram(program, len(options), words):
            raise RuntimeError(f"NVRTC refused a kernel:\n{fetch('ProgramLog').decode()}\n{source}")
        return fetch(product)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def spilled_bytes(source, options, architecture):
    """Of registers, over all the functions in the assembler's report."""
    report = compile_for_device(source, (*options, f"-arch={architecture}", "--ptxas-options=-v"), "ProgramLog")
    spills = re.findall(rb"(\d+) bytes spill stores", report)
    assert spills, report
    return sum(map(int, spills))


def _shared_object(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.so")
        command = ["g++", "-xc++", "-", "-std=c++17", "-shared", "-fPIC", "-pipe", "-o", path, *flags]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"g++ refused a kernel:\n{done.stderr}")
        return path.read_bytes()


def load(code, mode=ctypes.RTLD_LOCAL):
    """Calls into it hold the GIL, since the shim runs one grid at a time."""
    with tempfile.NamedTemporaryFile(prefix=f"shim{len(_LOADED)}-", suffix=".so") as file:
        file.write(code)
        file.flush()
        _LOADED.append(ctypes.PyDLL(file.name, mode))
    return _LOADED[-1]


_LOADED = []


@cache
def grid_runner():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    launch = load(_shared_object((HERE / "shim.cpp").read_text(), "-O1", "-fno-exceptions"), ctypes.RTLD_GLOBAL).launch
    launch.restype, launch.argtypes = ctypes.c_char_p, [ctypes.c_void_p] * 2 + [ctypes.c_bool] + [ctypes.c_uint] * 5
    return launch


def compile_for_host(source):
    """Each kernel gains an entry that takes pointers to its arguments, as CUDA's launch does, and a description."""
    extras = []
    for name, parameters, body in KERNEL.findall(source):
        types = [each.rpartition(" ")[0].replace("__restrict__", "").replace(" ", "") for each in parameters.split(",")]
        values = ", ".join(f"*({each.replace('const', '')}*)a[{at}]" for at, each in enumerate(types))
        needs_fibers = int(any(word in body for word in ("__syncthreads", "atomicCAS", " step_")))
        extras.append(f'extern "C" void enter_{name}(void** a) {{ {name}({values}); }}')
        extras.append(f'const char* about_{name} = "{needs_fibers} {" ".join(types)}";')
    text = "\n".join([(HERE / "shim.h").read_text(), source.replace("extern __shared__", 'extern "C"'), *extras])
    flags = "-O0 -w -ffp-contract=off -fno-builtin -fno-exceptions -fno-asynchronous-unwind-tables -nostdlib"
    return _shared_object(text, _CHECKS, *flags.split())
