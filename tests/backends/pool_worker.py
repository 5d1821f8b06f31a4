"""Run by test_sharding.py, since functions of `__main__` pickle in a way of their own."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import numpy as np

import stagejit as sj


@sj.compile(nderivs=2)
def cube(x):
    return x**3


def slope_at_two(fn):
    """Also whether the second call was a native hit."""
    x = sj.tensor(2.0, requires_grad=True)
    fn(x)
    hits, calls = fn.hits, sj.counters().native_calls
    slope = sj.grad(fn(x), x)[0].item()
    return slope, fn.hits == hits + 1 and sj.counters().native_calls == calls + 2 and "cpu" in fn.jit_debug_info()


def unpickled_slope(data):
    return slope_at_two(pickle.loads(data))


def scaled_by(factor):
    return sj.compile(lambda x: factor * x**3)


if __name__ == "__main__":
    # A spawned process defines nothing below, as a notebook's or Dask's workers define nothing at all.
    WEIGHT = sj.tensor(5.0)

    @sj.compile
    def power(x, count=3):
        return x * power(x, count - 1) if count else WEIGHT

    class Cube(sj.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = sj.nn.Parameter(np.array(scale))

        def forward(self, x):
            return self.scale * cube(x)

    @sj.compile
    class CompiledCube(Cube):
        pass

    by_value = [cube, scaled_by(2), scaled_by(np.array(3.0)), sj.compile(Cube(4.0)), power, CompiledCube(6.0)]
    assert unpickled_slope(pickle.dumps(cube)) == (12, True) and pickle.loads(pickle.dumps(cube)) is cube
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(slope_at_two, cube).result() == (12, True)
        found = list(pool.map(unpickled_slope, map(cloudpickle.dumps, by_value)))
    assert found == [(12 * factor, True) for factor in range(1, 7)], found
    print("agreed")
