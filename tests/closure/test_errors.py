"""Mistakes raise a clear error, and leave the compiled function usable."""

import numpy as np
import pytest
from harness import all_modes, assert_close, backends, compiled_modes, derivatives, leaf

import stagejit as sj


@compiled_modes
@pytest.mark.parametrize("nderivs", [0, 1, 2])
def test_going_past_nderivs_says_what_to_pass(nderivs, jit):
    f, x = jit(lambda x: x**5, nderivs=nderivs), leaf(1.0)
    with pytest.raises(RuntimeError, match=f"Pass nderivs={nderivs + 1}"):
        derivatives(f(x), x, nderivs + 1)
    assert derivatives(f(x), x, nderivs) == [5, 20][:nderivs]


@all_modes
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ((np.ones(4), np.array([0])), ValueError, "broadcast"),
        ((np.ones(3), np.array([3])), IndexError, "out of (bounds|range)"),
        ((np.ones(3), np.array([0.0])), IndexError, "integer"),
        ((np.ones(3, np.float16), np.array([0])), TypeError, "float16"),
        ((np.array(["a", "b", "c"]), np.array([0])), TypeError, "not supported"),
        ((np.ones(3, object), np.array([0])), TypeError, "object"),
    ],
)
def test_bad_arguments(bad, error, message, jit):
    f, x = jit(lambda x, y, i: (x * y)[i]), leaf([1.0, 2.0, 3.0])
    for _ in range(2):
        with pytest.raises(error, match=message):
            f(x, *bad)
        y = f(x, np.full(3, 2.0), np.array([1]))
        assert y.tolist() == [4]
        assert_close(sj.grad(y, x)[0], [0, 2, 0])


@all_modes
def test_a_negative_integer_exponent_is_refused_on_a_hit(jit):
    f = jit(lambda x, y: x**y)
    with pytest.raises(ValueError, match="negative"):
        f(sj.tensor([2]), sj.tensor([-1]))
    assert f(sj.tensor([2]), sj.tensor([5])).tolist() == [32]


@all_modes
def test_a_second_backward_through_a_freed_graph(jit):
    f, x = jit(lambda x: x**3), leaf(2.0)
    y = f(x)
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()
    f(x).backward()
    assert x.grad.item() == 36


@backends
@pytest.mark.parametrize("needs_array", [np.asarray, sj.Tensor.numpy])
def test_asking_for_a_traced_array_raises_and_leaves_no_state(needs_array, backend):
    def fn(x):
        return needs_array(x * 2)

    x = leaf(2.0)
    with pytest.raises(RuntimeError, match=rf"test_errors\.py:{fn.__code__.co_firstlineno + 1}: .*traced"):
        sj.compile(fn, backend=backend)(x)
    assert derivatives(x**3, x, 1) == [12]


def test_a_traced_tensor_that_escapes_raises_when_used():
    escaped = []
    sj.compile(lambda x: escaped.append(x * 2))(leaf(1.0))
    with pytest.raises(RuntimeError, match="escaped"):
        escaped[0] + 1


@pytest.mark.parametrize(
    ("options", "error"), [({"nderivs": -1}, ValueError), ({"nderivs": 1.5}, TypeError), ({"backend": "x"}, ValueError)]
)
def test_bad_options(options, error):
    with pytest.raises(error, match=r"nderivs|back end"):
        sj.compile(np.sin, **options)
