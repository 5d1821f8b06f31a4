"""Python that asks for a traced value: the answer becomes a guard, and a failed guard bails out."""

import warnings

import numpy as np
import pytest
from harness import assert_close, backends, derivatives, hit, leaf

import stagejit as sj


def value_and_derivatives(fn, at):
    x = leaf(at)
    y = fn(x)
    return [y.item(), *derivatives(y, x, 2)]


@backends
def test_each_path_is_traced_once_and_cached(backend):
    f = sj.compile(lambda x: x**3 if x > 0 else -(x**2), backend=backend)
    assert value_and_derivatives(f, 2.0) == [8, 12, 12]
    assert value_and_derivatives(f, -2.0) == [-4, 4, -2]
    with hit(f, 2):
        assert value_and_derivatives(f, 3.0) == [27, 27, 18]
        assert value_and_derivatives(f, -3.0) == [-9, 6, -2]
    assert "test_branches.py" in f.jit_debug_info().split("retrace:")[1]


@backends
@pytest.mark.parametrize("failing", range(3))
def test_each_guard_can_fail_with_no_effect_made_twice(failing, backend):
    def fn(x, count, w):
        count += 1
        (w * x).sum().backward()
        for element in x:
            count += 10 if element > 0 else 100
        return x * count

    f, count, w = sj.compile(fn, backend=backend), sj.tensor(0.0), leaf(1.0)
    f(sj.tensor(np.ones(3)), count, w)
    x = np.where(np.arange(3) == failing, -1.0, 1.0)
    for call in (1, 2, 3):
        assert_close(f(sj.tensor(x), count, w), x * (31 + 121 * call))
        assert (count.item(), w.grad.item()) == (31 + 121 * call, 3 + call)
    assert f.hits == 2


@backends
def test_a_loop_runs_as_often_as_the_data_say(backend):
    def square_past_100(x):
        while x < 100:
            x = x * x
        return x

    f = sj.compile(square_past_100, backend=backend)
    expected = {4.0: [256, 256, 192], 20.0: [400, 40, 2], 5.0: [625, 500, 300], 11.0: [121, 22, 2]}
    assert {at: value_and_derivatives(f, at) for at in expected} == expected
    assert (f.misses, f.hits) == (2, 2)


def test_int_guards_only_the_whole_number():
    f = sj.compile(lambda x: x ** int(x))
    f(leaf(2.25))
    with hit(f):
        assert value_and_derivatives(f, 2.5) == [6.25, 5, 2]
    assert value_and_derivatives(f, 3.0) == [27, 27, 18]
    with pytest.raises(ValueError, match="NaN"):
        f(leaf(np.nan))


def test_a_path_that_would_fail_on_other_data_bails_out():
    f = sj.compile(lambda x, i: x[i] if i < 3 else x.sum())
    x = np.array([1.0, 2, 4])
    assert [f(x, np.array(i)).item() for i in (1, 7, 2, 9)] == [2, 7, 4, 7]
    assert f.hits == 2
    with pytest.raises(IndexError):
        f(x, np.array(-4))


def test_a_size_that_depends_on_data_is_guarded():
    f = sj.compile(lambda x: (x[x > 0] ** 2).mean())
    for values, slopes in [([1.0, -1, 3], [1, 0, 3]), ([2.0, -5, 4], [2, 0, 4]), ([-2.0, -5, 4], [0, 0, 8])]:
        x = leaf(values)
        assert_close(sj.grad(f(x), [x])[0], slopes)
    assert (f.misses, f.hits) == (2, 1)


def test_a_value_that_keeps_changing_warns_once_and_runs_eagerly():
    def fn(x):
        return x**2 * x.item()

    f = sj.compile(fn, backend="numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for at in range(1, 200):
            assert value_and_derivatives(f, float(at)) == [at**3, 2 * at**2, 2 * at]
    (warning,) = caught
    assert f"test_branches.py:{fn.__code__.co_firstlineno + 1}" in str(warning.message)
    assert f.misses <= 10
    assert "fallback to eager" in f.jit_debug_info()


def test_a_branch_beside_an_opaque_function_runs_eagerly():
    calls = []

    class Counted(sj.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(None)
            return 2 * x

    f = sj.compile(lambda x: Counted.apply(x) + (1 if x > 0 else -1))
    f(sj.tensor(1.0))
    calls.clear()
    assert [f(sj.tensor(at)).item() for at in (2.0, -2.0)] == [5, -5]
    assert len(calls) == 2
    assert "opaque Function" in f.jit_debug_info()
