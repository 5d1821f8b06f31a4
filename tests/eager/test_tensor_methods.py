"""Methods whose arguments differ from those of the function of the same name, or that write in place."""

import numpy as np
import pytest
from harness import all_modes, assert_same

import stagejit as sj


def sorted_in_place(x):
    y = x.copy()
    y.sort()
    return y


def put(x):
    y = x.copy()
    y.put([0, 2], x[1])
    return y


@all_modes
@pytest.mark.parametrize(
    "fn", [sorted_in_place, put, lambda x: x.compress([1, 0, 1]), lambda x: (x > 1).astype(int).choose([x, -x])]
)
def test_a_method_does_what_an_ndarrays_does(fn, jit):
    x = np.array([3.0, 1.0, 2.0])
    assert_same(jit(fn)(sj.tensor(x)), fn(x))
