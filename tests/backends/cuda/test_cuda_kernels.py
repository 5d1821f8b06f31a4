"""The "cupy" back end's schedules and instructions against NumPy, on a real device if CuPy has one."""

import itertools

import fake_cupy
import numpy as np
import pytest
import scipy.special
from fake_cupy import counting
from harness import as_tensors, assert_close, assert_same, hit, normal, on_hits

import stagejit as sj
from stagejit.eager.tape import record
from stagejit.eager.tensor import operand, wrap
from stagejit.ir.types import DTYPES
from stagejit.ops.indexing import scatter_add, scatter_max

cupy = fake_cupy.needed()
ALL_DTYPES = sorted(DTYPES, key=str)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, -1e30, np.inf, -np.inf, np.nan]


@pytest.fixture(params=["1", "0"], ids=["tiles", "no tiles"])
def both_schedules(request, monkeypatch):
    monkeypatch.setenv("STAGEJIT_CUDA_TILES", request.param)


@pytest.fixture
def without_tiles(monkeypatch):
    monkeypatch.setenv("STAGEJIT_CUDA_TILES", "0")


def check(fn, *arrays):
    with np.errstate(all="ignore"):
        expected = fn(*arrays)
    assert_same(on_hits(fn, "cupy")(*arrays), expected)


def on_device(*arrays):
    return [sj.tensor(x, device="cuda") for x in arrays]


def extremes(dtype):
    if dtype.kind in "fb":
        return np.array(SPECIAL).astype(dtype)
    limits = np.iinfo(dtype)
    return np.concatenate([np.array([limits.min, limits.max, limits.max - 1], dtype), np.arange(-3, 4).astype(dtype)])


def test_integers_wrap_and_bools_saturate():
    def arithmetic(x):
        y = x[:, None]
        common = [x + y, x * y, np.maximum(x, y), np.minimum(x, y), abs(x), ~x, x ^ y, x < y]
        return common if x.dtype == bool else [*common, x - y, -x, x // y, x % y, x << y, x >> y]

    check(lambda *xs: [arithmetic(x) for x in xs], *[extremes(x) for x in ALL_DTYPES if x.kind != "f"])


def test_floats_keep_their_special_values():
    def functions(x):
        y = x[:, None]
        exact = [x * y, x / y, np.maximum(x, y), np.minimum(x, y), np.fmod(x, y), np.nextafter(x, y), x > 0, np.rint(x)]
        return exact, [np.signbit(-abs(x)), scipy.special.expit(30 * x), np.tanh(x), x**y, np.arctan2(x, y)]

    arrays = [extremes(np.dtype(x)) for x in "fd"]
    with np.errstate(all="ignore"):
        expected = [functions(x) for x in arrays]
    for results, (exact, rounded) in zip(on_hits(lambda *xs: list(map(functions, xs)), "cupy")(*arrays), expected):
        assert_same(results[1], rounded)
        for result, wanted in zip(results[0], exact):
            np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


def test_every_cast():
    """NumPy defines the cast of a float only where the integer can hold it. The others must still be harmless."""
    inside = [np.array([0, -0.5, 1.9, 100.5, 127], x) if x.kind == "f" else extremes(x) for x in ALL_DTYPES]
    casts = on_hits(lambda *xs: [x.astype(dtype) for x in xs for dtype in ALL_DTYPES], "cupy")
    assert_same(casts(*inside), [x.astype(dtype) for x in inside for dtype in ALL_DTYPES])
    large = np.array([2.0**63, 2.0**64 - 2048, 4e9, -3, np.nan, np.inf, -1e30])
    u8, u4, i1 = on_hits(lambda x: [x.astype(each) for each in ("u8", "u4", "i1")], "cupy")(large)
    assert (u8.tolist()[:3], u4.tolist()[2], i1.tolist()[3]) == ([2**63, 2**64 - 2048, 4 * 10**9], 4 * 10**9, -3)


def test_no_multiplication_is_fused_with_an_addition():
    x = np.float32(1) + np.arange(1, 40, dtype=np.float32) / 4096 / 3
    assert not on_hits(lambda x, y, z: x * y - z, "cupy")(x, x.copy(), x * x).numpy().any()


@pytest.mark.parametrize(
    ("shape", "axes", "launches"),
    [
        ((1000,), (0,), 1),
        ((70_001,), (0,), 2),
        ((300, 7), (1,), 1),
        ((3, 20_001), (1,), 2),
        ((9, 700), (0,), 1),
        ((5000, 3), (0,), 2),
        ((700, 45), (0,), 2),
        ((5, 33, 6), (0, 2), 1),
        ((5, 33, 6), (1,), 1),
    ],
)
def test_reductions_share_one_sweep(shape, axes, launches):
    def several(x):
        y = 1 + x / 1000
        return y, y.sum(axes), y.max(axes), y.prod(axes), (y > 1).any(axes)

    x = normal(*shape)
    compiled, (tensor,) = on_hits(several, "cupy"), on_device(x)
    with counting(launches=launches, downloads=0):
        results = compiled(tensor)
    for result, expected in zip(results, several(x)):
        assert_close(result, expected, 1e-11)


def test_a_long_float32_sum_is_accurate_and_nan_wins_a_maximum():
    x = np.full((200_000, 2), 0.1, np.float32)
    x[77_777, 1] = np.nan
    total, largest = on_hits(lambda x: (x.sum(0), x.max(0)), "cupy")(x)
    np.testing.assert_allclose(total.numpy(), [20_000, np.nan], rtol=1e-6)
    assert_same(largest, x.max(0))


def scattering(primitive, rows):
    return lambda index, *xs: [wrap(record(primitive, operand(x), operand(index), rows=rows)) for x in xs]


@pytest.mark.parametrize(("primitive", "ufunc"), [(scatter_add, np.add), (scatter_max, np.maximum)], ids=str)
def test_threads_that_scatter_to_one_element_lose_nothing(primitive, ufunc, both_schedules):
    rng = np.random.default_rng(0)
    index = rng.integers(-5, 4, 100)
    updates = [rng.integers(-200, 200, (100, 3)).astype(dtype) for dtype in ALL_DTYPES]
    expected = []
    for x in updates:
        x[7, 1] = np.nan if x.dtype.kind == "f" else 0
        expected.append(np.zeros((5, 3), x.dtype))
        with np.errstate(all="ignore"):
            ufunc.at(expected[-1], index, x)
    assert_same(on_hits(scattering(primitive, 5), "cupy")(index, *updates), expected)


@pytest.mark.parametrize("bad", [4, -5, 2**32, np.iinfo(np.int64).min])
def test_an_index_out_of_range_touches_nothing_and_raises(bad, both_schedules):
    for fn in (lambda index, x: x[index], scattering(scatter_add, 4), scattering(scatter_max, 4)):
        compiled = on_hits(fn, "cupy")
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            compiled(*on_device(np.array([0, bad, 1, 2]), normal(4, 3)))
        result = compiled(*on_device(np.arange(4), abs(normal(4, 3))))
        assert_close(result[0] if isinstance(result, list) else result, abs(normal(4, 3)))


def test_only_a_stage_that_can_fail_waits_for_the_device():
    x, index = on_device(normal(4, 3), np.array([3, 0]))
    fixed, given = on_hits(lambda x: x[[3, -4, 1]].sum(), "cupy"), on_hits(lambda x, i: x[i].sum() + x[i + 0], "cupy")
    fixed(x)
    with counting(downloads=0, uploads=0):
        assert fixed(x).shape == ()
    with counting(downloads=1):
        assert given(x, index).shape == (2, 3)
    with pytest.raises(ValueError, match="negative integer powers"):
        on_hits(lambda n: n ** (n - 1), "cupy")(index)


def test_products_of_any_layout(both_schedules):
    def products(a, b, stack):
        lefts = a, a[::-1], b.T, a[:, ::-1], np.broadcast_to(a[0], a.shape), a[:1], stack[1, :, ::2], stack[:, :, 2:6]
        rights = b, a.T, b[:, 1:4], b[:, :1], b[:, ::2], stack[::-1, :4]
        return [x @ y for x, y in itertools.product(lefts, rights)], a @ b + (a @ b[::-1]).T + b.T @ b

    arrays = normal(5, 4), normal(4, 5), normal(3, 6, 8)
    check(products, *arrays)
    check(products, *[(100 * x).astype(np.int8) for x in arrays])


def test_cublas_reads_transposes_where_they_lie_and_adds_products_up(without_tiles):
    arrays = normal(5, 4), normal(4, 5)
    compiled, (a, b) = on_hits(lambda a, b: a.T @ b.T + b @ a, "cupy"), on_device(*[x.astype("f") for x in arrays[:2]])
    with counting(products=2, launches=0):
        result = compiled(a, b)
    assert_close(result, arrays[0].T @ arrays[1].T + arrays[1] @ arrays[0], 1e-5)


def test_a_long_integer_product_accumulates_in_two_passes(without_tiles):
    a = np.arange(60_000).reshape(2, -1)
    check(lambda a, b: a @ b + a[::-1] @ b, a, a.T % 7)


def test_views_on_the_device_are_read_where_they_lie(both_schedules):
    def fn(x):
        return x + 1, x.sum(0), x.reshape(-1), x @ x.T, np.cumsum(x, 1), x[np.array([1, 0])]

    host = normal(6, 8)
    (whole,), compiled = on_device(host), on_hits(fn, "cupy")
    for view in (lambda x: x[:3, :4], lambda x: x[::-2, ::2], lambda x: np.broadcast_to(x[2, 4:], (3, 4))):
        assert_same(compiled(view(whole)), fn(view(host)))
    tripled = on_hits(lambda x: 3 * x, "cupy")
    with counting(launches=1):
        assert_same(tripled(whole.T), 3 * host.T)


def test_a_new_batch_size_needs_no_new_kernel(both_schedules):
    def loss(x, w):
        return (np.tanh(x[1:] @ w) ** 2).sum(1).mean() + x[2:].sum()

    def step(fn, rows):
        x, w = as_tensors([normal(rows, 3), normal(3, 5)])
        return (value := fn(x, w)), *sj.grad(value, [x, w])

    compiled = sj.compile(loss, backend="cupy")
    for rows in (20, 21):
        step(compiled, rows)
    before = sj.counters().kernels_compiled
    for rows in (4, 5, 6, 300):
        with hit(compiled):
            results = step(compiled, rows)
        for result, expected in zip(results, step(loss, rows)):
            assert_close(result, expected)
    assert sj.counters().kernels_compiled == before
    assert_same(step(compiled, 2), step(loss, 2))


def test_wide_indices_and_small_grids_give_the_same_results(monkeypatch, without_tiles):
    monkeypatch.setattr("stagejit.backends.cupy.loop_schedule._NARROW_LIMIT", 0)
    monkeypatch.setattr("stagejit.backends.cupy.loop_schedule._MOST_BLOCKS", 2)
    x = np.arange(7 * 130 * 3.0).reshape(7, 130, 3)
    check(lambda x, i: (x[::-1].T * 2, x.sum(2), x.max(0), x[i]), x, np.array([-1, 2]))


def test_library_routines():
    def routines(a, keys, small):
        positive, table = a @ a.mT + np.eye(3, dtype=a.dtype), np.sort(keys)
        matrices = np.linalg.solve(a, a.mT), np.linalg.inv(a[0]), np.linalg.det(a), *np.linalg.slogdet(a)
        symmetric = np.linalg.cholesky(positive), np.linalg.eigvalsh(positive), abs(np.linalg.eigh(positive)[1])
        searches = [np.searchsorted(table, keys, side) for side in ("left", "right")]
        scans = np.cumsum(a, 1), np.cumprod(a, 2), np.cumsum(small, dtype=small.dtype)
        return *matrices, *symmetric, *searches, *scans, table, np.argsort(keys, kind="stable")

    arrays = normal(2, 3, 3), np.array([*SPECIAL, 1.0, np.nan]), np.array([100, 100, 3], np.int8)
    for result, expected in zip(on_hits(routines, "cupy")(*arrays), routines(*arrays), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected, 1e-10)


def test_a_singular_matrix_has_a_determinant_with_a_gradient_but_no_solution():
    a = sj.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True, device="cuda")
    assert_close(sj.grad(on_hits(np.linalg.det, "cupy")(a), [a])[0], [[4, -2], [-2, 1]])
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        on_hits(np.linalg.inv, "cupy")(a)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        on_hits(lambda a: np.linalg.cholesky(-a), "cupy")(a)


def test_a_profile_counts_each_launch(without_tiles):
    x, w = on_device(normal(6, 4), normal(4, 5))
    rows = sj.compile(lambda x, w: np.tanh(x @ w), nderivs=0).profile(x, w).kernels
    assert {(row.name, row.flops, row.is_product) for row in rows} == {
        ("matmul 6x5x4", 240, True),
        ("tanh 6x5", 30, False),
    }
    assert all(row.seconds > 0 for row in rows)
