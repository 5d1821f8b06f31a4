"""Scans, sorting, order statistics, searching and interpolation."""

import itertools
import math

import numpy as np
import pytest
from harness import (
    all_modes,
    as_tensors,
    assert_close,
    assert_gradients_match_differences,
    assert_same,
    assert_towers_close,
    compiled_modes,
    gradient_tower,
    hit,
    leaf,
    normal,
    on_hits,
)
from numpy.polynomial import Polynomial

import stagejit as sj
from stagejit.errors import UnsupportedError

AWKWARD = np.array([0.0, np.nan, -0.0, 2, -np.inf, 0.0, 2, -np.nan, np.inf, -1, 5e-324, -0.0])
METHODS = ("linear", "midpoint", "lower", "higher", "nearest")


def check_values(jit, fn, arrays):
    with np.errstate(invalid="ignore"):
        assert_same(jit(fn)(*map(sj.tensor, arrays)), fn(*arrays))


def of_each_dtype(x):
    return [(3 * x).astype(dtype) for dtype in (np.float64, np.float32, np.int8)] + [x > 0, (x > 0).astype(np.uint8)]


@all_modes
def test_scans_match_numpy(jit):
    def scans(x):
        return [
            [np.cumsum(x), np.cumsum(x, 1), np.cumprod(x[::-1], 0), np.cumprod(x, -1, np.float32)],
            [np.add.accumulate(x), np.multiply.accumulate(x, axis=2), np.cumsum(x[0, 0, 0]), np.cumsum(x[:, :0], 1)],
            [np.cumulative_sum(x, axis=-2, include_initial=True), np.cumulative_prod(x[0, 0], include_initial=True)],
        ]

    check_values(jit, lambda *each: [scans(x) for x in each], of_each_dtype(normal(2, 3, 4)))


@all_modes
def test_sorting_is_stable_and_puts_nan_last(jit):
    def sorts(*each):
        return [[np.sort(x, axis), np.argsort(x, axis, kind="stable")] for x in each for axis in (0, -1, None)]

    extremes = [np.array([2**64 - 1, 0, 2**63, 1], np.uint64), np.array([2**63 - 1, -(2**63), 0, -1])]
    lengths = [np.round(normal(length)) for length in (0, 1, 2, 3, 16, 17, 1000)]
    check_values(jit, sorts, [AWKWARD, AWKWARD.astype(np.float32), *extremes, *lengths, *of_each_dtype(normal(5, 7))])


def test_partitions_have_the_kth_element_in_place():
    x = normal(3, 9)
    assert_same(np.partition(sj.tensor(x), 4)[:, 4], np.partition(x, 4)[:, 4])
    assert_same(np.argpartition(sj.tensor(x), [0, -1], axis=0)[-1], x.argmax(0))


@all_modes
def test_order_statistics_match_numpy(jit):
    def statistics(x):
        return [
            [np.median(x), np.median(x, 1), np.median(x, (2, 0), keepdims=True)],
            [np.quantile(x, 0.3), np.quantile(x, [0, 0.45, 1], axis=(0, 1), keepdims=True), np.percentile(x, 80, -1)],
        ]

    def everything(*each):
        methods = [np.quantile(each[0], [[0.1, 0.5], [0.7, 1]], axis=2, method=method) for method in METHODS]
        return [*map(statistics, each), methods]

    with_nan = np.where(normal(2, 3, 4) > 1.5, np.nan, normal(2, 3, 4, seed=1))
    assert np.isnan(with_nan).any()
    check_values(jit, everything, [*of_each_dtype(normal(2, 3, 4))[:3], with_nan])


@all_modes
def test_searches_match_numpy(jit):
    def searches(table, keys, whole):
        bins = np.array([-1.0, 0, 0, 2])
        return [
            [np.searchsorted(table[:n], keys, side) for n in (0, 1, 2, 7, 12) for side in ("left", "right")],
            [np.searchsorted(whole, 1.5), np.searchsorted(bins, whole), np.searchsorted(table, keys[:0])],
            np.searchsorted(table[::-1], keys, sorter=np.arange(12)[::-1]),
            [np.digitize(keys, each, right) for each in (bins, bins[::-1], whole) for right in (False, True)],
        ]

    check_values(jit, searches, [np.sort(AWKWARD), AWKWARD.reshape(3, 4), np.arange(4, dtype=np.int32)])


@all_modes
def test_interp_matches_numpy(jit):
    def interpolations(x, xp, fp):
        return [
            [np.interp(x, xp, fp), np.interp(x, xp, fp, -7, 9.5), np.interp(x[1:-3], xp, fp, period=-2.25)],
            [
                np.interp(x[:-1], xp[:1], fp[:1], right=3),
                np.interp(0.25, xp, fp),
                np.interp(x[:, None], [0, 1], [3, 5]),
            ],
            [np.interp(x, [0, 0, 1, 1, 2, 2], np.arange(6) ** 2), np.interp(x, xp, [-np.inf, 1, np.inf, np.inf])],
        ]

    x = np.array([-1, 0, 0.25, 0.5, 1, 1.5, 2, 3, np.inf, -np.inf, np.nan])
    check_values(jit, interpolations, [x, np.array([0, 0.5, 1, 2], np.float32), normal(4)])


BAD_CALLS = [
    lambda x: np.cumsum(x, 2),
    lambda x: np.cumulative_sum(x),
    lambda x: np.add.accumulate(x[0, 0]),
    lambda x: np.sort(x[0, 0]),
    lambda x: np.sort(x, kind="bogus"),
    lambda x: np.partition(x, 3),
    lambda x: np.quantile(x, 1.5),
    lambda x: np.percentile(x, [-1]),
    lambda x: np.searchsorted(x, 1),
    lambda x: np.searchsorted(x[0], 1, "middle"),
    lambda x: np.digitize(x, [0, 2, 1]),
    lambda x: np.interp(x, [0, 1], [1]),
    lambda x: np.interp(x, [], []),
    lambda x: np.interp(x, [0, 1], [1, 2], period=0),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_calls_raise_as_in_numpy(call):
    with pytest.raises((ValueError, TypeError)) as expected:
        call(normal(2, 3))
    with pytest.raises(expected.type):
        call(sj.tensor(normal(2, 3)))


def test_what_is_not_supported_is_refused():
    for options in ({"method": "hazen"}, {"weights": np.ones(3)}):
        with pytest.raises(UnsupportedError, match=next(iter(options))):
            np.quantile(sj.tensor(normal(3)), 0.5, **options)


def everything(x, xp, fp):
    return [
        *(np.cumsum(x, 0), np.cumprod(x, 1), np.sort(x, 0) * np.sort(x), np.median(x, 1), np.quantile(x, xp[1:3] ** 2)),
        *(np.interp(x, xp, fp, left=2 * fp[1]), np.interp(x, xp, fp, period=2.5)),
    ]


ARRAYS = [normal(2, 6), np.array([-1, -0.3, 0.4, 1.1]), normal(4)]


def test_derivatives_match_differences_to_third_order():
    assert_gradients_match_differences(everything, ARRAYS)


@compiled_modes
def test_compiled_derivatives_match_eager(jit):
    assert_towers_close(*(gradient_tower(fn, as_tensors(ARRAYS), 3) for fn in (jit(everything), everything)))


@all_modes
def test_derivatives_of_cumprod_are_right_with_zeros(jit):
    rows = np.array(list(itertools.product([0, 1], repeat=5))) * normal(5)
    direction, weights, t = normal(5, seed=1), normal(5, seed=2), leaf(np.zeros((len(rows), 1)))
    factors = [[Polynomial(pair) for pair in zip(row, direction)] for row in rows]
    exact = [sum(weight * math.prod(each[: i + 1]) for i, weight in enumerate(weights)) for each in factors]
    y = jit(lambda x: np.cumprod(x, 1))(rows + t * direction) * weights
    for order in range(1, 5):
        (y,) = sj.grad(y.sum(), [t], create_graph=True)
        assert_close(y.ravel(), [each.deriv(order)(0) for each in exact])


@all_modes
def test_gradients_at_ties_and_knots(jit):
    x = leaf([2.0, 1, 2, 1])
    assert_close(sj.grad((jit(np.sort)(x) * np.arange(4)).sum(), [x])[0], [2, 0, 3, 1])
    x, fp = leaf([-np.inf, 0, 1, 3, 4]), leaf([0.0, 2, 3])
    by_x, by_fp = sj.grad(jit(lambda x, fp: np.interp(x, [0, 1, 3], fp))(x, fp).sum(), [x, fp])
    assert_close(by_x, [0, 2, 0.5, 0.5, 0])
    assert_close(by_fp, [2, 1, 2])


def rows_and_columns(x):
    return [
        np.cumsum(np.sort(np.tanh(x)) * 2, 1).sum(0),
        np.cumsum(x, 0),
        np.interp(x[:, 0], np.sort(x[:, 1]), x[:, 2]),
    ]


def test_sizes_are_symbolic():
    compiled = sj.compile(rows_and_columns)
    for rows in (5, 6):
        compiled(normal(rows, 3))
    for rows in (7, 100):
        with hit(compiled):
            assert_same(compiled(normal(rows, 3)), rows_and_columns(normal(rows, 3)))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(20_001, 3), (301, 200)])
def test_rows_are_shared_among_tiles_and_threads(shape, threads):
    before, x = sj.get_num_threads(), normal(*shape)
    sj.set_num_threads(threads)
    try:
        for pair in zip(on_hits(rows_and_columns, "cpu")(x), rows_and_columns(x)):
            assert_close(*pair, 1e-10)
    finally:
        sj.set_num_threads(before)


def test_a_mapped_search_may_share_its_table():
    tables, keys = np.sort(normal(3, 5)), normal(3, 4)
    for table, axis in ((tables, 0), (tables[0], None)):
        mapped = sj.func.vmap(np.searchsorted, in_dims=(axis, 0))
        expected = np.array([np.searchsorted(*pair) for pair in zip(np.broadcast_to(table, (3, 5)), keys)])
        assert_same([mapped(table, keys), on_hits(mapped, "cpu")(table, keys)], [expected, expected])


@all_modes
def test_a_descending_sort_is_stable_and_puts_nan_last(jit):
    """The methods take `descending` with every release of NumPy, so the oracle is Python's stable sort."""

    def sorts(x):
        in_place = x.copy()
        in_place.sort(descending=True)
        return x.argsort(descending=True), in_place

    extremes = [np.array([2**64 - 1, 0, 2**63, 0], np.uint64), np.array([0, -(2**63), 2**63 - 1, 0])]
    for x in (AWKWARD[:-2], *extremes, np.array([False, True, False, True])):
        values = x.tolist()
        order = sorted(range(len(x)), key=lambda i: (1, 0) if math.isnan(values[i]) else (0, -values[i]))
        assert_same(jit(sorts)(sj.tensor(x)), [np.array(order), x[order]])


def test_the_cross_product_of_plane_vectors_works_with_every_release_of_numpy():
    assert np.cross(sj.tensor([1.0, 2.0]), [3.0, 5.0]).item() == 1 * 5 - 2 * 3
