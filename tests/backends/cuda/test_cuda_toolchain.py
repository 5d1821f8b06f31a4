"""What NVRTC makes of the kernels, and that the shim notices the faults that it is there to notice."""

import re

import fake_cupy
import numpy as np
import pytest
import toolchain

from stagejit.backends.cupy.instructions import PRELUDE
from stagejit.backends.cupy.loop_schedule import schedule_loop
from stagejit.fuse.launches import launches
from stagejit.ir.graph import GraphBuilder
from stagejit.ir.types import DTYPES, INT64, Type
from stagejit.ops.arithmetic import add, mul
from stagejit.ops.indexing import gather, scatter_add, scatter_max
from stagejit.ops.shaping import sum_

cupy = fake_cupy.needed()
needs_nvrtc = pytest.mark.skipif(not toolchain.nvrtc(), reason="the package nvidia-cuda-nvrtc is not installed")
needs_shim = pytest.mark.skipif(not fake_cupy.is_installed(), reason="the real CuPy is in use")
FLOAT32 = np.dtype(np.float32)


def steps_of(fn, *types):
    builder = GraphBuilder()
    graph = builder.finish(fn(builder, *map(builder.input, types)))
    return [step for launch in launches(graph, fuse=True) for step in schedule_loop(launch)]


def for_device(steps, product):
    from stagejit.backends.cupy.runtime import OPTIONS, module_source

    source = module_source(dict.fromkeys(step.kernel for step in steps))
    return toolchain.compile_for_device(source, (*OPTIONS, "-arch=sm_90"), product)


@needs_nvrtc
def test_the_device_code_rounds_each_operation_and_keeps_subnormals():
    ptx = for_device(steps_of(lambda b, x: [b(add, b(mul, x, x), x)], Type(FLOAT32, (9,))), "PTX").decode()
    assert set(re.findall(r"\b(?:mul|add|fma)\S*\.f32", ptx)) == {"mul.rn.f32", "add.rn.f32"}


@needs_nvrtc
def test_the_largest_group_and_every_atomic_assemble_for_a_real_device():
    def many_sums(b, x):
        return [b(sum_, b(add, x, float(n)), axes=(0,)) for n in range(40)]

    def scatters(b, index, *xs):
        return [b(primitive, x, index, rows=4) for x in xs for primitive in (scatter_add, scatter_max)]

    steps = steps_of(many_sums, Type(FLOAT32, (10**6,)))
    steps += steps_of(scatters, Type(INT64, (9,)), *[Type(dtype, (9,)) for dtype in sorted(DTYPES, key=str)])
    assert for_device(steps, "CUBIN").startswith(b"\x7fELF")


def test_indices_have_64_bits_only_where_they_need_them():
    def index_type(rows, taken):
        types = Type(FLOAT32, (rows, 1024)), Type(INT64, (taken,))
        (step,) = steps_of(lambda b, table, index: [b(gather, table, index)], *types)
        return {type(x) for (name, _), x in zip(step.kernel.numbers, step.numbers) if name == "outputs"}

    assert index_type(1000, 1000) == {np.uint32}
    assert index_type(2**21 + 1, 2) == index_type(2, 2**22) == {np.uint64}


FAULTY = {
    "divergent": "if (threadIdx.x) __syncthreads();",
    "overflows": "a[threadIdx.x] = 2147483600 + (i32)threadIdx.x;",
    "overruns": "a[threadIdx.x + 1] = 0;",
    "racy": "__shared__ i32 s[64]; s[threadIdx.x] = 1; a[threadIdx.x] = s[63 - threadIdx.x];",
    "sound": "__shared__ i32 s[64]; s[threadIdx.x] = 1; __syncthreads(); a[threadIdx.x] = s[63 - threadIdx.x];",
}


@needs_shim
def test_the_shim_notices_faulty_kernels():
    kernels = [f'extern "C" __global__ void {name}(i32* a) {{\n{body}\n}}' for name, body in FAULTY.items()]
    module = cupy.cuda.Module()
    module.load(toolchain.compile_for_host("\n".join([PRELUDE, *kernels])))

    def run(name, array):
        module.get_function(name)((1, 1), (64, 1), (array.data,))
        return array.get()

    array = cupy.ndarray((64,), np.int32)
    assert run("sound", array).all() and not run("racy", array).all()
    for name, complaint in [("divergent", "barrier"), ("overflows", "add_overflow"), ("overruns", "beside")]:
        with pytest.raises(AssertionError, match=complaint):
            run(name, array)
    array.data.mem.bytes[:] = 0xFF  # or a later test would be told of it
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(array)
