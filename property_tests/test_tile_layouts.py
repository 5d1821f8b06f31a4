"""Tiles that are stored by columns, and regions that repeat earlier work, give what NumPy gives."""

import math

import numpy as np
import pytest

import stagejit as sj
from property_tests.machine import Machine, running_on
from stagejit.backends.cpu import by_columns, plan, program, recomputation, target
from stagejit.backends.cpu.product_schedule import DotProduct
from stagejit.fuse.loop_ir import COLUMNS, Loop

AVX2 = target.Target("", "", "", vector_bytes=32, registers=16, has_fma=True)


def run_compiled(fn, machine, *arrays):
    """The results of a cache hit, and the tiled tasks that computed them."""
    compiled, tensors = sj.compile(fn), [sj.tensor(x) for x in arrays]
    with running_on(machine) as tasks:
        compiled(*tensors)
        before = sj.counters().native_calls
        results = [x.numpy() for x in compiled(*tensors)]
    assert (compiled.hits, sj.counters().native_calls) == (1, before + 1)
    return results, [task for task in tasks if task.rows != 1]


def small_integers(dtype, *shapes):
    """With these every sum is exact, whatever its order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def two_layers(x, first, bias, second):
    hidden = np.maximum(x @ first + bias, 0)
    out = np.minimum(hidden @ second.T, 3)
    return x.T @ out, hidden.T @ out, out.sum(0), out.sum(1)


@pytest.mark.parametrize(
    ("dtype", "widths", "rows", "vectors"),
    [
        ("float32", (2, 20, 20), 1003, target.AVX512),
        ("float64", (3, 7, 3), 777, target.AVX512),
        ("float32", (5, 11, 6), 531, AVX2),
        ("float64", (3, 5, 9), 640, target.NEON),
    ],
)
def test_a_tile_that_is_stored_by_columns(dtype, widths, rows, vectors, monkeypatch):
    monkeypatch.setattr(by_columns, "_MOST_COST", math.inf)
    inputs, hidden, outputs = widths
    arrays = small_integers(dtype, (rows, inputs), (inputs, hidden), (hidden,), (outputs, hidden))
    results, tasks = run_compiled(two_layers, Machine(2, cache_bytes=48 << 10, vectors_like=vectors), *arrays)
    assert sum(isinstance(launch, DotProduct) for task in tasks for launch, _ in task.members) == 2
    for actual, expected in zip(results, two_layers(*arrays), strict=True):
        assert np.array_equal(actual, expected)


def test_an_infinity_in_rows_that_two_vectors_cover_is_counted_once(monkeypatch):
    monkeypatch.setattr(by_columns, "_MOST_COST", math.inf)
    x, y = np.ones((2, 515, 5))
    x[511, 0] = y[511, 1] = np.inf
    (result,), (task,) = run_compiled(lambda x, y: [(x + 1).T @ (y + 1)], Machine(2), x, y)
    assert any(isinstance(launch, DotProduct) for launch, _ in task.members)
    expected = np.full((5, 5), 4.0 * 515)
    expected[0] = expected[:, 1] = np.inf
    assert np.array_equal(result, expected)


def around_a_sum(table, index, weights):
    """Every row is needed before the sum, and again after it."""
    x = table[index]
    square, shifted = x * x, np.abs(x - 1)
    total = (square @ weights + shifted @ weights).sum(0)
    return total, ((square - total) @ weights).max(1), ((shifted + total) @ weights).min(1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_later_region_repeats_cheap_work_on_its_rows(dtype, monkeypatch):
    monkeypatch.setattr(recomputation, "_CYCLES_PER_BYTE", 10)  # so that it pays with vectors of any width
    table, weights = small_integers(dtype, (9, 16), (16, 16))
    index = np.random.default_rng(1).integers(-9, 9, 1003)
    results, tasks = run_compiled(around_a_sum, Machine(2), table, index, weights)
    gathers = [any(isinstance(x, Loop) and x.can_fail for x, _ in task.members) for task in tasks]
    assert gathers == [True, True]
    for actual, expected in zip(results, around_a_sum(table, index, weights), strict=True):
        assert np.array_equal(actual, expected)

    index[500] = 9
    with running_on(Machine(2)), pytest.raises(IndexError):
        sj.compile(around_a_sum)(table, index, weights)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_chain_over_a_long_array(dtype):
    """It is prefetched, and it takes four vectors at a time."""

    def chain(x):
        y = np.tanh(np.exp(-x * x))
        return y, y.sum()

    x = np.linspace(-3, 3, 300_007).astype(dtype)
    machine = Machine(2, cache_bytes=1 << 19, vectors_like=target.AVX512)
    for actual, expected in zip(run_compiled(chain, machine, x)[0], chain(x.astype(float))):
        np.testing.assert_allclose(actual, expected, rtol=50 * np.finfo(dtype).eps)


def test_a_region_that_many_others_read_is_cut_only_a_few_times(monkeypatch):
    def one_after_another(x):
        parts = [np.sin(x - step) for step in range(20)]
        least = sum(part.sum(0) for part in parts)
        for part in parts:
            least = (part + least).min(0)
        return [least]

    monkeypatch.setattr(plan, "host", lambda: target.AVX512)  # the regions depend on the width of a vector
    cuts, cut = [], recomputation.minimum_cut
    monkeypatch.setattr(recomputation, "minimum_cut", lambda *args: cuts.append(args) or cut(*args))
    (x,) = small_integers("float64", (1003, 16))
    (result,), _ = run_compiled(one_after_another, Machine(2), x)
    assert 0 < len(cuts) <= recomputation._MOST_CUTS
    np.testing.assert_allclose(result, one_after_another(x)[0], rtol=1e-10)


@pytest.mark.parametrize(("columns", "is_prefetched"), [(32, False), (254, True)])
def test_a_few_columns_of_a_wide_matrix_are_not_prefetched(columns, is_prefetched):
    (x,) = small_integers("float64", (400, 256))
    machine = Machine(2, cache_bytes=64 << 10, vectors_like=AVX2)
    (result,), (task,) = run_compiled(lambda x: [x[:, :columns] * 2], machine, x)
    with running_on(machine):
        source, out = program.schedule(task, task.members[0], AVX2).spec.operands
    assert (source.is_prefetched, out.is_prefetched) == (is_prefetched, True)
    assert np.array_equal(result, x[:, :columns] * 2)


@pytest.mark.parametrize(("widths", "is_by_columns"), [((6, 6, 6), False), ((3, 20, 3), True)])
def test_a_tile_stays_in_rows_if_turning_its_result_back_costs_too_much(widths, is_by_columns, monkeypatch):
    monkeypatch.setattr(plan, "host", lambda: target.AVX512)  # the costs depend on the width of a vector

    def network(x, first, second):
        return [np.maximum(np.maximum(x @ first, 0) @ second, 0)]

    arrays = small_integers("float32", (1003, widths[0]), widths[:2], widths[1:])
    (result,), (task,) = run_compiled(network, Machine(2, vectors_like=target.AVX512), *arrays)
    assert any(axis == COLUMNS for _, axis in task.members) == is_by_columns
    assert np.array_equal(result, network(*arrays)[0])
