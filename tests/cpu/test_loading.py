"""Loading kernels into a process whose address space is fragmented."""

import subprocess
import sys

_FAR_APART = """
import mmap
import numpy as np
import stagejit as sj

gaps = []
for repeats in range(1, 25):
    def fn(x):
        for _ in range(repeats):
            x = np.tanh(x) if repeats % 3 else x * x
        return x
    np.testing.assert_allclose(sj.compile(fn)(np.full(8, 0.9)).numpy(), fn(np.full(8, 0.9)), rtol=1e-6)
    gaps += [mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0) for size in [4096] * 200 + [3 << 30]]
print("loaded")
"""


def test_code_and_its_constants_stay_within_reach_of_each_other():
    done = subprocess.run([sys.executable, "-c", _FAR_APART], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "loaded\n"), done.stderr
