"""Array functions on tensors: values against NumPy, and derivatives against finite differences."""

import re

import numpy as np
import pytest
from array_function_cases import ALL, ERRORS
from expressions import ARRAYS, each_of, function_of, smooth
from harness import (
    all_modes,
    as_tensors,
    assert_close,
    assert_same,
    assert_towers_close,
    backends,
    derivatives,
    gradient_tower,
    hit,
    leaf,
    normal,
    on_hits,
    operations,
)

import stagejit as sj
from stagejit.errors import AliasError, ConversionError, TracingError

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def batches(expressions, size):
    groups = ["; ".join(expressions[start : start + size]) for start in range(0, len(expressions), size)]
    return pytest.mark.parametrize("expressions", groups, ids=lambda group: group.split(";")[0])


@pytest.mark.parametrize("expression", ALL)
def test_eager_value_matches_numpy(expression):
    fn, arrays = function_of(expression)
    (result,) = fn(*as_tensors(arrays))
    assert isinstance(result, sj.Tensor)
    assert_same(result, fn(*arrays)[0])


@backends
@batches(ALL, 40)
def test_compiled_values_match_numpy(expressions, backend):
    fn, arrays = function_of(expressions)
    assert_same(on_hits(fn, backend)(*arrays), fn(*arrays))


def along_line(expressions):
    """A scalar function of the distance that every float array has moved in a fixed direction."""
    fn, arrays = function_of(expressions)
    directions, weights = (
        [normal(*x.shape, seed=5) for x in arrays],
        normal(sum(map(np.size, function_of(expressions)[0](*arrays)))),
    )

    def scalar(t):
        moved = [x + t * direction if x.dtype.kind == "f" else x for x, direction in zip(arrays, directions)]
        return np.sin(np.concatenate([x.ravel() for x in fn(*moved)])) @ weights

    return scalar


@batches([x for x in ALL if smooth(x) and not re.search(r"ptp\(z|z\.m[ai]|nonzero|unwrap\(z", x)], 40)
def test_three_derivatives_match_finite_differences_and_compile(expressions):
    def tower(fn, distance, order):
        t = leaf(distance)
        y = fn(t)
        return np.array([y.item(), *derivatives(y, t, order)])

    scalar, step = along_line(expressions), 1e-6
    found = tower(scalar, 0.0, 3)
    assert_close(found[1:], (tower(scalar, step, 2) - tower(scalar, -step, 2)) / (2 * step), 1e-5)
    assert_close(tower(on_hits(scalar, "numpy"), 0.0, 2), found[:3], 1e-9)


@pytest.mark.parametrize("expression", each_of(ERRORS))
def test_errors_are_of_numpys_class(expression):
    fn, arrays = function_of(expression)
    with pytest.raises((TypeError, ValueError, IndexError, ArithmeticError)) as expected:
        fn(*arrays)
    builtin = next(kind for kind in expected.type.__mro__ if kind.__module__ == "builtins")
    for each in (fn, sj.compile(fn, backend="numpy")):
        with pytest.raises(builtin):
            each(*as_tensors(arrays))


# `m` has as many rows as `v` has elements, and that number changes.
ANY_SIZE = """
np.einsum('ni,nj,n->ij', m, m, v); np.einsum('ni,mi->nm', m, m); np.einsum('nn', m @ m.T); np.tensordot(m, v, (0, 0))
np.roll(m, 2, 0); np.roll(v, -1); np.tile(v, 2); np.tile(m[0], (v.size, 1)); np.repeat(m, 2, 0); np.kron(v, m[0])
np.cross(m, m[0]); np.pad(m, 1); np.pad(v, 2, constant_values=1); np.pad(v, 2, 'reflect'); np.pad(m, 1, 'wrap')
np.pad(v, 1, 'edge'); np.delete(v, 1); np.diag(v); np.diag(v, 1); np.diagonal(np.outer(v, v), -1); np.diagonal(m)
after(np.fill_diagonal, np.outer(v, v), v); m.ravel('F'); np.diff(v, 2); np.gradient(v); np.trapezoid(m, v, axis=0)
np.convolve(v, m[0], 'same'); windows(v, 2); np.meshgrid(v, v)[0]; np.cov(m.T); m.std(0, ddof=1)
np.average(m, 0, v * v); np.nanmean(m, 0); np.polyval(m[0], v); np.vander(v, 3); np.block([[m], [m]])
np.tril(np.outer(v, v)); np.take_along_axis(m, m.argmax(1, keepdims=True), 1); v[v.argmin()]; np.eye(v.size, like=v)
after(np.add.at, v, (v > 0) * 1, v); after(np.put_along_axis, m, m.argmin(1)[:, None], 0, 1)
m[np.arange(v.size, like=v), 0]
"""


@backends
@batches(each_of(ANY_SIZE), 20)
def test_one_trace_serves_changing_sizes(expressions, backend):
    fn, _ = function_of(expressions)
    compiled = sj.compile(fn, backend=backend)
    for size in (5, 6):
        compiled.graph_for(*as_tensors([normal(size, 3), normal(size)]))
    arrays = [normal(7, 3), normal(7)]
    with hit(compiled):
        assert_same(compiled(*as_tensors(arrays)), fn(*arrays))
    assert_towers_close(gradient_tower(compiled, as_tensors(arrays), 1), gradient_tower(fn, as_tensors(arrays), 1))
    if backend == "numpy":  # small sizes fail a guard, and are traced again
        for size in (4, 3):
            arrays = [normal(size, 3), normal(size)]
            assert_same(compiled(*as_tensors(arrays)), fn(*arrays))


@backends
def test_sizes_that_depend_on_data_are_guarded(backend):
    def fn(v, i):
        return np.flatnonzero(v > 0), np.repeat(v, i), np.bincount(i, v), np.bincount(i, v, 4)

    compiled = sj.compile(fn, backend=backend)
    for v, i in [([1.0, -1, 2], [0, 1, 1]), ([-1.0, -1, 2], [0, 1, 1]), ([1.0, -1, 2], [5, 1, 0])]:
        v, i = np.array(v), np.array(i)
        compiled(v, i)
        with hit(compiled):
            assert_same(compiled(2 * v, i), fn(2 * v, i))


def test_inputs_are_checked_in_every_example_under_vmap():
    average = sj.func.vmap(lambda x, weights: np.average(x, weights=weights))
    x, weights = normal(2, 3), np.array([[1.0, 2, 3], [0, 1, 1]])
    assert_close(average(x, weights), np.average(x, 1, weights))
    with pytest.raises(ZeroDivisionError):
        average(x, weights * [1, 0, 0])


def test_tensors_can_be_written_out(tmp_path):
    x = leaf([0.5, 2.0])
    np.save(tmp_path / "x.npy", x)
    np.savetxt(tmp_path / "x.txt", x)
    assert_same([np.load(tmp_path / "x.npy"), np.loadtxt(tmp_path / "x.txt")], [x, x])
    assert np.array2string(x, precision=1) == "[0.5 2. ]"


def test_einsum_contracts_in_a_cheap_order_by_matrix_products():
    chain = sj.compile(lambda a, b, v: np.einsum("ij,jk,k->i", a, b, v), nderivs=0)
    listing = str(chain.graph_for(normal(30, 40), normal(40, 50), normal(50)))
    assert operations(listing).count("matmul") == 2
    assert "[30, 50]" not in listing and "[50, 30]" not in listing


@all_modes
def test_a_diagonal_and_windows_see_writes_but_take_none(jit):
    def fn(q):
        q = q * 1
        views = q.diagonal(), np.diag(q.T, 1), np.lib.stride_tricks.sliding_window_view(q, 2, 0)
        q += 1
        np.einsum("ii->i", q)[1:] *= 2
        return [x.copy() for x in views]

    assert_same(jit(fn)(sj.tensor(ARRAYS["q"])), fn(ARRAYS["q"]))
    q = sj.tensor(np.eye(2))
    returned = jit(lambda q: q.diagonal())(q)
    q += 1
    assert_close(returned, [2, 2])
    with pytest.raises(AliasError, match="read-only"):
        jit(lambda q: q.diagonal().fill(0))(sj.tensor(ARRAYS["q"]))


@pytest.mark.parametrize(
    "write",
    [
        lambda target, x: np.add.at(target, [0, 0], x),
        lambda target, x: np.put_along_axis(target, np.array([0, 1]), x, 0),
        lambda target, x: np.copyto(target, x),
        lambda target, x: np.sum(x[None], 0, out=target),
    ],
)
def test_a_write_to_an_ndarray_never_cuts_a_gradient(write):
    target, expected, x = np.ones(2), np.ones(2), leaf([2.0, 3.0])
    for each in (lambda x: write(target, x), sj.compile(lambda x: write(target, x))):
        with pytest.raises((ConversionError, TracingError)):
            each(x)
    assert_same(target, expected)
    write(target, x.detach())
    write(expected, x.numpy())
    assert_same(target, expected)


@all_modes
def test_ties_in_maximum_at_share_the_gradient(jit):
    def fn(old, new):
        old = old.copy()
        np.maximum.at(old, [0, 0, 0, 1], new)
        return old

    old, new = leaf([-5.0, -2.0, 1.0]), leaf([-1.0, -3.0, -1.0, -2.0])
    assert_same(sj.grad(jit(fn)(old, new).sum(), [old, new]), [np.array([0, 0.5, 1]), np.array([0.5, 0, 0.5, 0.5])])


@all_modes
def test_standardising_constant_data_has_a_finite_gradient(jit):
    x = leaf([2.0, 2.0])
    (gradient,) = sj.grad(jit(lambda x: (x - x.mean()) / (x.std() + 0.5))(x)[0], [x])
    assert_close(gradient, [1, -1])


@all_modes
def test_a_cast_to_the_same_value_refuses_to_change_one(jit):
    """The method takes this rule with every release of NumPy."""
    for good, bad, dtype in [
        ([1.0, -0.0], [1.5, 0.0], np.int64),
        ([2.0, 3.0], [2.0, np.nan], np.int32),
        ([0.5, np.nan], [0.1, np.nan], np.float32),
        ([0, 127], [0, -1], np.uint64),
        ([0, 2**53], [0, 2**53 + 1], np.float64),
    ]:
        cast = jit(lambda x, dtype=dtype: x.astype(dtype, casting="same_value"))
        assert_same(cast(sj.tensor(np.array(good))), np.array(good).astype(dtype))
        with pytest.raises(ValueError, match="same_value"):
            getattr(cast, "compiled", cast)(sj.tensor(np.array(bad)))
