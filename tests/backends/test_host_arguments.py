"""Arguments in host memory: a new size reuses the kernels, and another device's array is never converted silently."""

import numpy as np
import pytest
from harness import assert_close, normal

import stagejit as sj


def test_a_new_size_compiles_no_kernel():
    f = sj.compile(lambda x, y, z: x * y * z)
    f(*(normal(4, 8, seed=seed) for seed in range(3)))
    before, arrays = sj.counters(), [normal(6, 8, seed=seed) for seed in range(3)]
    assert_close(f(*arrays), arrays[0] * arrays[1] * arrays[2])
    with pytest.raises(ValueError, match="could not be broadcast"):
        f(normal(4, 8), normal(3, 8), normal(4, 8))
    after = sj.counters()
    assert (after.kernels_compiled, after.native_calls) == (before.kernels_compiled, before.native_calls + 1)
    arrays = [normal(4, 8), normal(1, 8), normal(4, 1)]
    assert_close(f(*arrays), arrays[0] * arrays[1] * arrays[2])


def test_host_data_stays_on_the_host_and_mixes_with_no_other():
    class OnAnotherDevice:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("implicit conversion to a NumPy array is not allowed")

    f = sj.compile(lambda x, y: x + y)
    assert f(sj.tensor([1.0]), np.ones(1)).device == "cpu"
    with pytest.raises(TypeError, match="implicit conversion"):
        f(sj.tensor([1.0]), OnAnotherDevice())
