"""In-place work: pure nodes inside a trace, and updates that are committed on every call."""

import copy
import pickle

import numpy as np
import pytest
from harness import all_modes, assert_close, backends, compiled_modes, derivatives, hit, leaf, normal, operations

import stagejit as sj


def test_local_updates_trace_as_pure_nodes():
    def fn(x):
        y = x.copy()
        y += 2
        y += 3
        out = np.zeros_like(x)
        out[...] = y
        return out

    x = leaf([1.0, 2.0])
    trace, result = sj.trace(fn, (x,), nderivs=1)
    assert operations(trace.graph)[:3] == ["copy", "add", "add"]
    assert (result.tolist(), x.tolist()) == ([6, 7], [1, 2])
    assert sj.grad(result.sum(), [x])[0].tolist() == [1, 1]


@all_modes
def test_an_update_is_seen_by_later_uses_only(jit):
    def fn(x):
        y = x * x
        before = y * y
        y *= x
        return before + y * y

    x = leaf(2.0)
    assert derivatives(jit(fn)(x), x, 2) == [4 * 8 + 6 * 32, 12 * 4 + 30 * 16]


@all_modes
def test_grad_and_requires_grad_are_assignable(jit):
    def fn(w, x):
        x.requires_grad = True
        w.grad[...] = 0
        (w * x**2).sum().backward()
        x.grad = x.grad * 10

    f, w = jit(fn), leaf([1.0, 2.0])
    w.grad = kept = sj.tensor([7.0, 7.0])
    for at in (3.0, 5.0):
        x = sj.tensor([at, 1.0])
        f(w, x)
        assert w.grad is kept
        assert (w.grad.tolist(), x.grad.tolist(), x.requires_grad) == ([at**2, 1], [20 * at, 40], True)


@backends
def test_a_whole_optimiser_step_compiles(backend):
    w, mean, square = leaf([1.0, -2.0]), sj.tensor(np.zeros(2)), sj.tensor(np.zeros(2))

    @sj.compile(backend=backend)
    def adam(x, lr, count):
        w.grad = None
        loss = ((w * x) ** 2).sum() / 2
        loss.backward()
        with sj.no_grad():
            mean[...] = 0.9 * mean + 0.1 * w.grad
            square[...] = 0.99 * square + 0.01 * w.grad**2
            w[...] -= lr * mean / (1 - 0.9**count) / np.sqrt(square / (1 - 0.99**count))
        return loss.detach()

    expected, first, second, calls = w.numpy().copy(), 0, 0, sj.counters().native_calls
    for count in range(1, 21):
        x, lr = normal(2, seed=count), 0.1 / count
        assert_close(adam(x, lr, count), ((expected * x) ** 2).sum() / 2)
        gradient = expected * x**2
        first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
        expected -= lr * first / (1 - 0.9**count) / np.sqrt(second / (1 - 0.99**count))
        assert_close(w, expected)
        assert_close(w.grad, gradient)
    assert (adam.hits, sj.counters().native_calls - calls) == (17, 20)
    assert w.is_leaf and w.requires_grad


@compiled_modes
def test_gradients_accumulate_over_calls(jit):
    f, w = jit(lambda w, x: (w * x).sum().backward()), leaf([1.0])
    for x in (2.0, 3.0, 4.0):
        f(w, np.array([x]))
    assert w.grad.tolist() == [9]


@compiled_modes
def test_an_ndarray_and_a_view_are_updated(jit):
    def bump(x):
        x[1:] += 1

    f, array, base = jit(bump), np.zeros(3), sj.tensor(np.zeros((2, 3)))
    for _ in range(2):
        f(array)
        f(base[1])
    assert (array.tolist(), base.tolist()) == ([0, 2, 2], [[0, 0, 0], [0, 2, 2]])


@all_modes
def test_a_recorded_update_of_an_argument_differentiates(jit):
    def square(a):
        a *= a

    x = leaf(2.0)
    y = x * x
    jit(square)(y)
    assert [y.item(), *derivatives(y, x, 2)] == [16, 32, 48]


def test_writing_to_a_leaf_raises_and_changes_nothing():
    def fn(count, a):
        a *= 2
        count += 1

    count, a = sj.tensor(0), leaf(2.0)
    with pytest.raises(RuntimeError, match="leaf"):
        sj.compile(fn)(count, a)
    assert (count.item(), a.item()) == (0, 2)


def test_updates_of_shared_inputs_give_eager_results():
    def fn(a, b):
        a += 1
        return b * 10

    f, x = sj.compile(fn), sj.tensor([0.0])
    f(sj.tensor([0.0]), x)
    with hit(f):
        assert f(sj.tensor([0.0]), x).tolist() == [0]
    assert (f(x, x).tolist(), f(x[:], x).tolist()) == ([10], [20])
    assert "shares its data" in f.jit_debug_info()


def test_an_inner_backward_reaches_leaves_beyond_an_input():
    f, x = sj.compile(lambda u: (u * u).sum().backward()), leaf([2.0])
    f(x * 3)
    assert x.grad.tolist() == [36]
    assert "fallback" in f.jit_debug_info()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_pickles_and_copies(duplicate):
    x = leaf([1.0, 2.0], np.float32)
    (x * x).sum().backward()
    y = duplicate(x)
    (y * 3).sum().backward()
    assert (y.dtype, y.tolist(), y.grad.tolist(), x.grad.tolist()) == (np.float32, [1, 2], [5, 7], [2, 4])


def test_a_view_that_requires_grad_is_updated():
    def square(a):
        a *= a

    x = leaf([2.0, 3.0])
    y = x * 1
    sj.compile(square)(y[::-1])
    assert sj.grad(y.sum(), [x])[0].tolist() == [4, 6]


def test_a_functional_step_returns_new_leaves():
    @sj.compile
    def step(w):
        (slope,) = sj.grad((w**2).sum(), [w])
        return (w - 0.25 * slope).detach().requires_grad_()

    w = step(leaf([8.0]))
    with hit(step, 2):
        w = step(step(w))
    assert (w.tolist(), w.requires_grad, w.is_leaf) == ([1], True, True)


def test_a_leaf_that_is_returned_with_its_graph_gets_its_gradient():
    def fn(x):
        z = x.detach().requires_grad_()
        return z, (z**3).sum()

    f = sj.compile(fn)
    z, loss = f(sj.tensor([2.0]))
    loss.backward()
    assert z.grad.tolist() == [12]
    assert "returns a leaf" in f.jit_debug_info()
