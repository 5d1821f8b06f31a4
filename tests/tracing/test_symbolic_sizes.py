"""After a second size, one trace serves all sizes; a number that keeps changing becomes an input."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import stagejit as sj
from stagejit.ir.sizes import UndecidedError, exact_quotient, substitute, symbol
from stagejit.testing.gradients import repeated_gradients

W = np.random.default_rng(0).normal(size=(3, 20))

GENERAL = {
    "mean": lambda x: np.tanh(x @ W).mean(),
    "shape arithmetic": lambda x: (x**3).sum(0) / x.shape[0] + np.sqrt(x.shape[0] * 2 + 1) * x.size**0.5,
    "differences": lambda x: (x[1:] - x[:-1]) ** 3,
    "ends": lambda x: x[0] * x[-1] ** 2 + x[x.shape[0] - 2],
    "reversed and strided": lambda x: (x[::-1] * x)[::2] ** 2,
    "second half": lambda x: np.sin(x[x.shape[0] // 2 :]),
    "reshaped": lambda x: (x.reshape(-1) ** 3).reshape(x.shape[0], 1, -1),
    "transposed": lambda x: np.sin(x.T.reshape(-1)),
    "pairs": lambda x: np.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum(1),
    "attention": lambda x: np.tanh(x @ x.T) @ (x @ W),
    "joined": lambda x: np.concatenate([x, x[1:] ** 2, np.ones_like(x)]) ** 3,
    "stacked": lambda x: np.stack([x, x**2], 1).std(0),
    "extremum": lambda x: np.max(x**3, axis=0),
}


def derivatives(fn, array):
    def loss(found):
        (y,) = found[-1]
        return (y * np.cos(np.arange(y.size)).reshape(y.shape)).sum()

    x = sj.tensor(array, requires_grad=True)
    y = fn(x)
    return [y.numpy(), *(g.numpy() for (g,) in repeated_gradients([y], [x], 2, loss))]


def assert_same_as_eager(compiled, plain, array):
    calls = sj.counters().native_calls
    for got, expected in zip(derivatives(compiled, array), derivatives(plain, array), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9, strict=True)
    assert sj.counters().native_calls > calls


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("name", GENERAL)
def test_one_trace_serves_all_sizes(name, backend):
    rng, compiled = np.random.default_rng(1), sj.compile(GENERAL[name], backend=backend)
    sizes = [5, 6, 7, 4, 20, 31, 17, 300, 257]
    for rows in sizes:
        assert_same_as_eager(compiled, GENERAL[name], rng.normal(size=(rows, 3)))
    assert (compiled.misses, compiled.hits) == (2, len(sizes) - 2)
    for rows in [2, 3]:  # where a slice has one element or none, a guard asks for another trace
        assert_same_as_eager(compiled, GENERAL[name], rng.normal(size=(rows, 3)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x**3 / len(x),
        lambda x: x**3 * np.arange(x.shape[0])[:, None],
        lambda x: sum(x[i] ** 3 for i in range(x.shape[0])),
        lambda x: np.prod(x, axis=0) ** 2,
        lambda x: x**3 + np.zeros(x.shape),
        lambda x: x**3 * {4: 1.0}.get(x.shape[0], 2.0),
    ],
)
def test_a_size_that_python_needs_stays_fixed(fn):
    rng, compiled = np.random.default_rng(2), sj.compile(fn)
    for rows in [3, 4, 5, 3, 4, 5]:
        assert_same_as_eager(compiled, fn, rng.normal(size=(rows, 3)))
    assert (compiled.misses, compiled.hits) == (3, 3)


def test_a_branch_on_a_size_is_guarded():
    def fn(x):
        return x**3 if x.shape[0] > 10 and x.shape[0] != 13 else np.sin(x)

    compiled = sj.compile(fn)
    for rows in [*range(2, 20), 5, 13, 12]:
        assert_same_as_eager(compiled, fn, np.linspace(0, 1, rows))
    assert compiled.misses == 4
    assert "test_symbolic_sizes.py" in compiled.jit_debug_info()


def test_sizes_that_were_equal_by_chance_come_apart():
    compiled = sj.compile(lambda x, y: x.sum() * y)
    for rows, columns in [(2, 2), (3, 3), (4, 5), (6, 6), (7, 9)]:
        assert compiled(np.ones(rows), np.ones(columns)).tolist() == [rows] * columns
    assert (compiled.misses, compiled.hits) == (3, 2)


def test_sizes_that_must_agree_are_checked():
    compiled = sj.compile(lambda x, y: x * y)
    for rows in (2, 3, 4):
        compiled(np.ones(rows), np.ones(rows))
    with pytest.raises(ValueError, match=r"\(5,\) \(6,\)"):
        compiled(np.ones(5), np.ones(6))
    assert compiled(np.ones(1), np.full(3, 2.0)).tolist() == [2, 2, 2]
    assert compiled(np.ones(0), np.ones(0)).shape == (0,)
    assert compiled(np.ones(9), np.ones(9)).tolist() == [1] * 9
    assert compiled.hits == 2


def test_ever_changing_scalars_and_sizes():
    compiled = sj.compile(lambda x, lr: lr * np.sum(x**3))
    traces = sj.counters().traces
    for rows in range(1, 501):
        x, lr = sj.tensor(np.full(rows, 2.0), requires_grad=True), 1 / rows
        loss = compiled(x, lr)
        assert loss.item() == pytest.approx(8)
        np.testing.assert_allclose(sj.grad(loss, [x])[0].numpy(), 12 * lr)
    assert sj.counters().traces - traces <= 5
    assert compiled.hits >= 495


def test_a_changing_number_stays_weak_and_computes_in_python():
    def fn(x, lr, step):
        assert isinstance(lr, float)
        return x * (lr / (1 - 0.9**step)) if lr > 0 else -x, step + 1

    compiled, x = sj.compile(fn), sj.tensor([1.0, 3.0], np.float32)
    for step, lr in enumerate([0.1, 0.2, 0.3, 0.4, 0.5, -1.0, -2.0, 0.6], 1):
        (got, count), (expected, _) = compiled(x, lr, step), fn(x, lr, step)
        np.testing.assert_array_equal(got.numpy(), expected.numpy(), strict=True)
        assert (type(count), count) == (int, step + 1)
    assert (compiled.misses, compiled.hits) == (4, 4)


def test_molecules_of_changing_sizes():
    def energy(w, positions, first, second):
        r = np.sqrt(((positions[first] - positions[second]) ** 2).sum(1))[:, None]
        return np.tanh(np.exp(-((r - np.linspace(0, 3, 16)) ** 2)) @ w).sum() / positions.shape[0]

    def gradient(fn, w, positions, *edges):
        w, positions = (sj.tensor(x, requires_grad=True) for x in (w, positions))
        (slope,) = sj.grad(fn(w, positions, *edges), [positions], create_graph=True)
        return sj.grad((slope**2).mean(), [w])[0].numpy()

    rng, compiled = np.random.default_rng(3), sj.compile(energy, nderivs=2)
    w = rng.normal(size=(16, 8))
    for atoms, count in zip(rng.integers(2, 40, 40), rng.integers(2, 3000, 40)):
        first = rng.integers(0, atoms, count)
        call = w, rng.normal(size=(atoms, 3)), first, (first + rng.integers(1, atoms, count)) % atoms
        np.testing.assert_allclose(gradient(compiled, *call), gradient(energy, *call), rtol=1e-8, atol=1e-10)
    assert compiled.misses <= 4
    assert compiled.hits >= 36
    assert "n0" in compiled.graph_for(
        sj.tensor(w, requires_grad=True), sj.tensor(call[1], requires_grad=True), *call[2:]
    )


def test_retracing_for_sizes_ends_and_the_cache_is_bounded():
    compiled = sj.compile(lambda x: x / len(x), backend="numpy")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in range(1, 300):
            np.testing.assert_allclose(compiled(np.ones(rows)).numpy(), 1 / rows)
    assert len(caught) == 1
    assert compiled.misses <= 110
    assert compiled.jit_debug_info().count("signature") <= 64


def test_sizes_compute_as_integers_do():
    n, m = symbol(0), symbol(1)
    formulas = [lambda a, b: (a - 1) * (b + 2) * 3, lambda a, b: (2 * a + b + 5) // 2, lambda a, b: (a * b + 1) % 3]
    for formula in formulas:
        assert all(substitute(formula(n, m), [a, b]) == formula(a, b) for a in range(2, 9) for b in range(2, 9))
    assert exact_quotient((n - 1) * m * 6, (n - 1) * 2) == 3 * m
    assert exact_quotient(n * m + 1, n) is None
    assert n + m > n
    with pytest.raises(UndecidedError):
        _ = n > m


def _scaled_by_a_function(x, k):
    class Scale(sj.Function):
        forward = staticmethod(lambda ctx, x: x * k)

    return Scale.apply(x)


def _guarded_division(x, k):
    try:
        return x * (1 / k)
    except ZeroDivisionError:
        return -x


@pytest.mark.parametrize(
    "fn",
    [
        _scaled_by_a_function,
        _guarded_division,
        lambda x, k: x * 2**k,
        lambda x, k: x * (2 if type(k) is int else 1),
        lambda x, k: x * len(repr(k)),
        lambda x, k: x.astype(np.int8) < k,
    ],
)
def test_a_changing_number_behaves_as_the_number_does(fn):
    compiled, x = sj.compile(fn, backend="numpy"), sj.tensor(3.0)
    for k in (1, 2, 3, 4, 0, 5, -1, 300):
        assert compiled(x, k).item() == fn(x, k).item()


def test_a_slice_from_the_end_by_a_size():
    def fn(x):
        return x[x.shape[0] - 5 :] ** 3

    compiled = sj.compile(fn)
    for rows in (8, 10, 6, 5, 4, 3, 2):
        assert_same_as_eager(compiled, fn, np.linspace(1, 2, rows))


def test_views_that_depend_on_the_size_or_the_strides_are_as_in_numpy():
    def write_through_reshape(x):
        y = x * 1
        y[:, ::2].reshape(-1)[0] = 99
        return y

    def write_to_argument(x):
        x.reshape(-1)[0] = 99

    compiled, ends = sj.compile(write_through_reshape), sj.compile(lambda x: ((y := x * 1)[:3], y[-3:]))
    for width in (8, 10, 12, 7, 4):
        assert compiled(np.ones((2, width))).tolist() == write_through_reshape(np.ones((2, width))).tolist()
        head, tail = ends(np.zeros(width))
        head += 1
        assert tail.sum().item() == max(0, 6 - width)
    base = sj.tensor(np.zeros((2, 3)))
    sj.compile(write_to_argument)(base.T)
    flat = sj.compile(lambda x: x.reshape(-1))(base.T)
    flat += 1
    assert base.sum().item() == 0


SHRINKING = {
    "window means": lambda u: sliding_window_view(u**3, (3, 3)).mean((2, 3)),
    "interior": lambda u: np.sin(u[1:-1, 1:-1]) * u[2:, :-2],
    "flattened interior": lambda u: np.sin(np.sin(u[1:-1, 1:-1]).reshape(-1)),
    "second halves": lambda u: (
        np.sin(np.sin(u[u.shape[0] // 2 :, u.shape[1] // 2 :]).sum(0)) + np.cos(u[::2, ::2]).sum()
    ),
}


@pytest.mark.parametrize("name", SHRINKING)
def test_a_product_of_shortened_sizes_may_shrink_to_one_element(name):
    rng, compiled = np.random.default_rng(4), sj.compile(SHRINKING[name], backend="cpu")
    for shape in [(8, 8), (6, 6), (7, 7), (4, 4), (3, 3)]:
        assert_same_as_eager(compiled, SHRINKING[name], rng.normal(size=shape))
    assert compiled.hits >= 1


def test_the_bounds_of_a_size_hold_and_are_exact_for_a_product_of_shortened_sizes():
    n, m = symbol(0, 4, 7), symbol(1, 8, 15)
    formulas = [
        lambda n, m: (n - 2) * (m - 5),
        lambda n, m: (n - 3) * (n - 3) * (m - 2),
        lambda n, m: (n - 6) * (9 - m) + n,
        lambda n, m: (n - n // 2) * (n - n // 2) - (m - 9) // 3 * n,
    ]
    for position, formula in enumerate(formulas):
        values = list(itertools.starmap(formula, itertools.product(range(4, 8), range(8, 16))))
        size = formula(n, m)
        assert size.low <= min(values) <= max(values) <= size.high
        assert position > 1 or (size.low, size.high) == (min(values), max(values))


def test_a_draw_whose_size_shrinks_to_one_has_an_axis_of_one():
    rng = sj.random.default_rng(0)
    compiled = sj.compile(lambda x: rng.normal(size=x.size - 2).squeeze(), backend="numpy")
    assert [compiled(np.ones(size)).shape for size in (9, 8, 7, 3, 2)] == [(7,), (6,), (5,), (), (0,)]
    assert compiled.hits == 1
