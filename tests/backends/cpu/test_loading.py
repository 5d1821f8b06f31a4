"""Loading kernels into a process whose address space is fragmented."""

import subprocess
import sys

import pytest

_FAR_APART = """
import ctypes
import mmap
import numpy as np
from stagejit.backends.cpu import jit
from stagejit.backends.cpu.assembly import F64, PTR, Function
from stagejit.backends.cpu.vecmath import FUNCTIONS

gaps = []
for count in range(150):
    fn = Function(PTR)
    (address,) = fn.parameters
    x = address.load(F64.times(4))
    for name in ["tanh", "sin", "log1p"][: 1 + count % 3]:
        x = FUNCTIONS[name](x)
    address.store(x + count)
    values = np.ones(4)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(jit.load(fn.finish()))(values.ctypes.data)
    assert count < values[0] < count + 1
    gaps += [mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0) for size in [4096] * 50 + [3 << 30]]
    if count % 7 == 0:
        gaps = gaps[1::2]
print("loaded")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="`mmap` can't reserve addresses there without committing memory")
def test_code_and_its_constants_stay_within_reach_of_each_other():
    done = subprocess.run([sys.executable, "-c", _FAR_APART], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "loaded\n"), done.stderr
