"""`stagejit.numpy` gives what NumPy does, as tensors."""

import copy
import io
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy
import pytest
import scipy
from harness import as_tensors, assert_close, assert_same, hit, leaf, normal
from oracles import assert_derivatives_match_jax, assert_matches_in_every_mode, assert_values, table
from scipy import linalg, special, stats

import stagejit as sj
import stagejit.numpy as np
from stagejit.errors import TracingError, UnsupportedError
from stagejit.func import grad, vmap

ARRAYS = [numpy.array(0.7), numpy.array(-1.3), normal(4), normal(2, 4)]


def tables(expressions, *modules):
    names = {"plain": numpy.arange(8.0).reshape(2, 4), "nan": numpy.nan, "inf": numpy.inf}
    return [table(expressions, {"np": module, **names}, "a, b, x, m") for module in modules]


AS_IN_JAX = [
    "np.array([[a, 0], [b, a * b]])",
    "np.asarray((x, m[0], [1, a, 2, b]))",
    "np.r_[a, x, 1.0]",
    "np.c_[x, x**2]",
    "np.stack([a, 1.0])",
    "np.full((2, 3), a)",
    "np.full_like(plain, b)",
    "np.linspace(a, b, 5)",
    "np.polymul(x, m[0])",
    "np.polydiv(x, m[0, :2])[0]",
    "np.polyint(x, 2, m[0, :2])",
    "np.nanmedian(np.where(plain == 2, nan, m), 1)",
    "np.nanpercentile(np.where(plain == 2, nan, m), np.array([20.0, 70.0]), axis=1, keepdims=True)",
    "np.histogram(plain[0], np.array([0.0, 0.5, 3.0]), weights=x)[0]",
    "np.apply_over_axes(np.sum, m**2, [0])",
]
BEYOND_JAX = [
    "np.array([a, 2], np.float32, ndmin=2)",
    "np.sum([a, b])",
    "np.pad(plain, 1, constant_values=a)",
    "np.poly(x)",
    "np.mean([x, m[1]], axis=0)",
    "np.sin([a, 1])",
    "np.add([a, 1], 2)",
    "np.multiply.outer([a, b], plain[0])",
    "np.add.reduce([a, b])",
    "np.dot(plain, [a, b, 0, 1])",
    "np.diag([a, b])",
    "np.where([True, False], [a, b], 0)",
    "np.linalg.norm([a, b])",
    "np.linalg.solve([[a, 1], [0, b]], [1, 2])",
    "np.concatenate([[a], [1, b], plain[0]])",
    "np.vstack([[a, 1], [2, b]])",
    "np.block([[a, 1], [2, b]])",
    "np.select([x > 0], [[a, b, 1, 2]], 0.0)",
    "np.polyval([a, b, 1], plain)",
    "np.take(plain, np.argsort(x))",
    "np.clip(plain, a, 4)",
    "np.interp(0.5, [0, 1], [a, b])",
    "np.r_[x.astype(np.float32), 1.0, 2]",
    "np.r_[0:3, a:b:4j, [a, 1]]",
    "np.r_['0,2', x, m]",
    "np.r_['1,2,0', x, x]",
    "np.r_['-1', m, m]",
    "np.c_[m, [a, b]]",
    "np.c_[a, b]",
    "np.mgrid[a:b:3j, 0:2]",
    "np.ogrid[a:b:3j, 0:2][1] * a",
    "np.logspace(a, 1, 3)",
    "np.ascontiguousarray(a)",
    "np.asfortranarray(m)",
    "np.asarray_chkfinite([a, b])",
    "np.fromiter((each**2 for each in x), float)",
    "np.fromfunction(lambda i, j: a * i + j, (2, 3))",
    "np.lexsort((x, np.sign(m[0])))",
    "np.histogram(m, 3)[0]",
    "np.histogram(m, 3, (-1, 1), density=True)[0]",
    "np.histogram_bin_edges(x, 4)",
    "np.nanquantile(np.where(plain > 2, nan, m), 0.4, 1, method='higher')",
    "np.nanmedian(np.r_[a, b, inf, nan, 5.0, inf])",
    "np.ravel_multi_index((np.argsort(x), np.argsort(m[0]) - 1), (4, 3), ('raise', 'wrap'), 'F')",
    "m.flat[::3]",
]
BY_VALUE = [
    "np.union1d(x, [a, x[0]])",
    "np.intersect1d(np.r_[x, x], [x[2], 9, x[0]], return_indices=True)",
    "np.setdiff1d(x, x[1:3])",
    "np.setxor1d(x[:3], x[1:])",
    "np.unique_all(np.round(m))",
    "np.unique_counts(np.round(m)).counts",
    "np.unique_inverse(np.round(m)).inverse_indices",
    "np.sort(np.unique_values(np.round(m)))",
    "np.trim_zeros(np.r_[0, a, 0, b, 0])",
    "np.trim_zeros(np.r_[0, a, 0], 'b')",
    "np.trim_zeros(0 * x)",
    "np.polydiv(x, m[0, :3])[1]",
    "np.array([np.array_equiv(x, [x, x]), np.array_equiv(x, x[:2]), a in np.r_[x, a], 9 in m])",
    "x[np.arange(4) % 2 == 0]",
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_are_numpys():
    expressions = AS_IN_JAX + BEYOND_JAX
    assert_matches_in_every_mode(expressions, *tables(expressions, np, numpy), ARRAYS)


def test_functions_that_pick_by_value():
    assert_matches_in_every_mode(BY_VALUE, *tables(BY_VALUE, np, numpy), ARRAYS, mapped=False)


def test_derivatives_are_jaxs():
    assert_derivatives_match_jax(*tables(AS_IN_JAX, np, pytest.importorskip("jax.numpy")), ARRAYS)


def test_every_name_is_offered():
    for ours, theirs in ((np, numpy), (np.linalg, numpy.linalg), (np.fft, numpy.fft), (np.random, numpy.random)):
        assert all(hasattr(ours, name) for name in theirs.__all__ if name in vars(theirs))
    assert np.float32 is numpy.float32 and np.pi == numpy.pi and np.polynomial is numpy.polynomial
    assert np.abs is np.absolute and np.add.nin == 2 and np.sum.__doc__ == numpy.sum.__doc__
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (np.sin, np.zeros, np.linalg.norm, np.add.at))
    assert sj.tensor(1.0).__array_namespace__() is np
    with pytest.raises(AttributeError, match="float64"):
        np.float_  # noqa: B018


PLAIN = [
    *("np.zeros(3)", "np.ones((2, 1), int)", "np.eye(2, k=1)", "np.arange(0, 1, 0.25)", "np.linspace(0, 1, 3)"),
    *("np.array([1, 2])", "np.asarray(plain)", "np.zeros_like(plain)", "np.r_[1:3, 5]", "np.mgrid[:2, :3]"),
    *("np.hanning(4)", "np.indices((2, 2))", "np.sin(plain)", "np.diag([1, 2])", "np.fft.fftfreq(4)"),
    *("np.triu_indices(3)[1]", "np.meshgrid([1, 2], [3])[0]", "np.linalg.eigh(np.eye(2)).eigenvalues"),
    *("np.random.default_rng(1).choice(np.arange(5), 3)", "np.random.RandomState(1).permutation(np.eye(3))"),
    # Tensors have no implementation of these, or of these options.
    *("np.histogram2d(x, m[0], 2)[0]", "np.pad(x, 1, 'mean')", "np.packbits(x > 0)", "np.maximum.accumulate(x)"),
]


def test_without_a_gradient_numpy_computes_and_the_arrays_are_tensors():
    ours, theirs = tables(PLAIN, np, numpy)
    found = ours(*map(sj.tensor, ARRAYS))
    assert all(type(x) is sj.Tensor for x in found)
    assert_values(PLAIN, found, theirs(*ARRAYS))
    compiled = sj.compile(ours, backend="numpy")
    compiled(*ARRAYS)
    with hit(compiled):
        assert_values(PLAIN, compiled(*ARRAYS), theirs(*ARRAYS))
    changed = [-x for x in ARRAYS]
    assert_values(PLAIN, compiled(*changed), theirs(*changed))


@pytest.mark.parametrize("expression", [*PLAIN[-4:-2], "np.random.normal(a)", "np.array([a, b], object)"])
def test_with_a_gradient_at_stake_it_raises(expression):
    (fn,) = tables([expression], np)
    for run in (fn, sj.compile(fn)):
        with pytest.raises(UnsupportedError):
            run(*as_tensors(ARRAYS))


def test_what_a_tensor_cannot_hold_stays_numpys():
    assert type(np.sqrt(2.0)) is numpy.float64 and type(np.array(["a"])) is type(np.zeros(2, object)) is numpy.ndarray
    plain = numpy.zeros(4)
    np.reshape(plain, (2, 2))[0] = 1
    assert np.add(plain, 1, out=plain) is plain and plain.tolist() == [2, 2, 1, 1]
    np.copyto(plain, np.ones(4))
    assert plain.tolist() == [1] * 4


def filled(x):
    out, grid = np.zeros(3), np.eye(2)
    out[0], out[1:] = x[0] ** 2, 3 * x
    grid[grid == 0] = x[1]
    grid += x[0]
    np.add.at(grid, (np.array([0, 0]), np.array([1, 1])), x)
    return out.sum() + grid.sum()


def test_a_constructed_array_can_be_filled(tmp_path):
    points = normal(3, 2)
    expected = numpy.stack([2 * points[:, 0] + 8, numpy.full(3, 6.0)], 1)
    compiled = sj.compile(vmap(grad(filled)))
    assert_close(compiled(points), expected)
    with hit(compiled):
        assert_close(compiled(points), expected)
    sj.save(compiled, tmp_path / "filled.sj")
    assert_close(sj.load(tmp_path / "filled.sj")(points), expected)
    filled(x := leaf(points[0])).backward()
    assert_close(x.grad, expected[0])


def test_filling_an_array_does_not_copy_it_for_each_element():
    history = np.zeros((100, 1000))
    history[0] = 1
    tracemalloc.start()
    for step in range(99):
        history[step + 1, 1:] = history[step, :-1] * 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < history.nbytes / 4 and history[3, :5].tolist() == [0, 0, 0, 8, 8]


def test_a_store_leaves_what_was_saved_from_the_array():
    x, w = np.ones(3), leaf([1.0, 1.0, 1.0])
    for keep in (lambda: w * x, lambda: w * x[::-1], lambda: sj.compile(np.multiply, backend="numpy")(w, x)):
        x[:] = 1
        product = keep()
        x[0] = 5
        assert sj.grad(product.sum(), [w])[0].tolist() == [1, 1, 1]
    for keep in (sj.tensor, sj.Tensor.copy, sj.Tensor.numpy, lambda x: +x):
        x[:] = 1
        kept = keep(x)
        x[0] = 5
        assert kept.tolist() == [1, 1, 1]
    view, twin = x[1:], x.detach()
    x[1] = 7
    x[2] = 8
    assert view.tolist() == twin[1:].tolist() == [7, 8]


SIZED = [
    *("np.arange(n)", "np.arange(1, n + 1, dtype=float)", "np.arange(n - 1, -1, -1)", "np.arange(0, 2 * n, 2)"),
    *("np.zeros(n)", "np.ones((n, 2))", "np.full(n, 2.5)", "np.eye(n)", "np.identity(n)", "np.tri(n)"),
    *("np.linspace(0, 1, n)", "np.linspace(x[0], n, n, endpoint=False)", "np.logspace(0, 1, n)", "np.r_[0:n, x]"),
    *("np.zeros_like(plain, shape=n)", "np.geomspace(1, 8, n)"),
]


def test_constructors_keep_a_symbolic_size():
    ours, theirs = (table(SIZED, {"np": x, "plain": numpy.ones(2)}, "x, n") for x in (np, numpy))
    compiled = sj.compile(lambda x: ours(x, x.shape[0]), backend="numpy")
    compiled(normal(5)), compiled(normal(6))
    for n in (3, 7, 40):
        with hit(compiled):
            assert_values(SIZED, compiled(normal(n)), theirs(normal(n), n))


def test_constructors_keep_a_run_time_number():
    compiled = sj.compile(lambda dt: np.array([[1, dt], [0, 1]]) + np.full(2, dt) + np.linspace(0, dt, 2))
    for dt in (0.5, 1.5, 2.5):
        compiled(dt)
    with hit(compiled):
        assert compiled(3.0).tolist() == [[4, 9], [3, 7]]


def test_constants_of_a_module_are_captured_like_ndarrays():
    nodes, order, table_ = np.linspace(0.5, 2, 3), np.array([2, 0, 1]), numpy.arange(3.0)

    @sj.compile(backend="numpy")
    def fn(x):
        return x[nodes > 1].sum() + x @ linalg.toeplitz(2 * nodes) @ (special.jv(0.5, nodes) * table_[order])

    for _ in range(2):
        plain = nodes.numpy()
        expected = (plain > 1) + linalg.toeplitz(2 * plain) @ (special.jv(0.5, plain) * [2, 0, 1])
        fn(x := leaf(normal(3)))
        with hit(fn):
            fn(x).backward()
        assert_close(x.grad, expected)
        nodes[0] = 1.5


def test_only_a_constant_converts_in_a_trace():
    weights, state = leaf([1.0, 2.0]), np.ones(2)

    def written(x):
        state[0] = x[0]
        return linalg.toeplitz(state)

    for fn in (lambda x: linalg.toeplitz(weights), lambda x: linalg.toeplitz(state * x), written):
        with pytest.raises(TracingError, match=r"stagejit\.scipy"):
            sj.compile(fn)(numpy.ones(2))


def test_a_script_can_inspect_and_print_its_arrays():
    x = np.arange(3.0)
    assert isinstance(x, np.ndarray) and isinstance(numpy.ones(1), np.ndarray) and not isinstance([], np.ndarray)
    assert isinstance(x, np.ndarray | None) and np.ndarray[float, float] and np.isscalar(x[0]) and not np.isscalar(x)
    assert f"{x} {x.sum()} {x[1]:.2f}" == "[0. 1. 2.] 3.0 1.00" and "requires_grad" in str(leaf(1.0))
    np.savetxt(text := io.StringIO(), np.c_[x, x])
    assert_same(np.loadtxt(io.StringIO(text.getvalue()))[:, 1], x)


def test_generators_give_numpys_streams():
    ours, theirs = np.random.default_rng(3), numpy.random.default_rng(3)
    rows, plain = np.eye(4), numpy.eye(4)
    ours.shuffle(rows), theirs.shuffle(plain)
    assert_same(rows, plain)
    assert_same(copy.deepcopy(ours).normal(size=2), copy.deepcopy(theirs).normal(size=2))
    assert type(stats.norm.rvs(size=2, random_state=ours)) is numpy.ndarray


@pytest.mark.parametrize(
    "draw", ["np.random.rand(2)", "np.random.default_rng().random(2)", "rng.random(2)", "np.load(path)"]
)
def test_a_compiled_function_does_not_freeze_a_draw_or_a_file(draw, tmp_path):
    path = str(tmp_path / "data.npy")
    compiled = sj.compile(eval(f"lambda x: x + {draw}", {"np": np, "rng": np.random.default_rng(0), "path": path}))
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(3):
            numpy.save(path, [step, step])
            found.append(compiled(numpy.zeros(2))[0].item())
    assert len(set(found)) == 3 and caught


def test_matplotlib_takes_the_arrays():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    x = np.linspace(0, 1, 5)
    (line,) = axes.plot(x, np.sin(x))
    assert_same(line.get_xydata()[:, 1], numpy.sin(x.numpy()))
    assert axes.hist(x, bins=np.array([0, 0.3, 1]))[0].tolist() == [2, 3]
    assert [bar.get_width() for bar in axes.bar(x[:2], x[:2], x[1])] == [0.25, 0.25]
    assert axes.hist2d(x, x, 2)[0].tolist() == [[2, 0], [0, 3]]
    assert_same(axes.imshow(np.eye(2)).get_array().data, numpy.eye(2))


@pytest.mark.parametrize(
    "line", ["numpy.array([a, a])", "numpy.r_[a, 1]", "numpy.sum([a, a])", "numpy.ones(1).fill(a)"]
)
def test_plain_numpys_errors_point_here(line):
    with pytest.raises(TypeError, match=r"stagejit\.numpy"):
        grad(eval(f"lambda a: {line}"))(1.0)


@pytest.mark.skipif(numpy.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="older releases follow less of it")
def test_scipy_computes_with_tensors_by_the_array_api_standard():
    path = os.pathsep.join(sys.path)
    script = Path(__file__).with_name("array_api_script.py")
    subprocess.run([sys.executable, script], env={**os.environ, "SCIPY_ARRAY_API": "1", "PYTHONPATH": path}, check=True)


def test_a_copy_of_a_legacy_generator_continues_its_stream_in_tensors():
    original = np.random.RandomState(0)
    original.randn()  # it keeps the second number of a pair
    draws = pickle.loads(pickle.dumps(original)).randn(2)
    assert isinstance(draws, sj.Tensor)
    assert draws.tolist() == original.randn(2).tolist()
