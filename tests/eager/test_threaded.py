"""Eager operations on large arrays, which threads share. NumPy on one thread is the oracle."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import stagejit as sj
from stagejit.backends.cpu import blas_threads
from stagejit.backends.cpu.numpy_loops import LoopCall, inner_loop
from stagejit.backends.cpu.threads import POOL
from stagejit.eager import threaded

needs_openblas = pytest.mark.skipif(not blas_threads.thread_setting(), reason="products are left to any other BLAS")


@pytest.fixture(autouse=True)
def parts(monkeypatch):
    """Starts three threads at once, and lists the number of parts of each call that reaches them."""
    monkeypatch.setattr(threaded, "_ELEMENTS_BEFORE_STARTING", 0)
    monkeypatch.setattr(threaded, "_ELEMENTS_BEFORE_PLANNING", 0)
    monkeypatch.setattr(POOL, "size", 3)
    monkeypatch.setattr(POOL, "chosen", 3)
    seen, run = [], LoopCall.run
    monkeypatch.setattr(LoopCall, "run", lambda self, *arrays: seen.append(self._workers + 1) or run(self, *arrays))
    return seen


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(found.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ufunc", [np.negative, np.tanh, np.exp, np.sin, np.square, np.subtract, np.maximum, np.less])
def test_a_ufunc_gives_numpys_bits(ufunc, dtype, parts):
    arrays = [normal(50_001, dtype=dtype), normal(50_001, 1, dtype=dtype)[::-1, 0].copy()][: ufunc.nin]
    assert_same(ufunc(*map(sj.tensor, arrays)), ufunc(*arrays))
    assert parts == [3]


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x / 3.0,
        lambda x: 1 - x,
        lambda x: x + x[0],  # a bias
        lambda x: x * x[:, :1],
        lambda x: x[:, :1] - x[:1],
        lambda x: x[:, 1:4] / x[:, :1],  # rows so short that the loop runs down the columns
        lambda x: np.tanh(x[:, 5:]),
        lambda x: x.T - x.T[0],
        lambda x: x.reshape(7, -1, 20) - x[:7, None],
        lambda x: x * np.arange(20.0),
    ],
)
def test_operands_may_have_any_strides(compute, parts):
    x = normal(17_003 // 7 * 7, 20)
    assert_same(compute(sj.tensor(x, requires_grad=True)), compute(x))
    assert parts == [3]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9001, 20), 0), ((20, 9001), 0), ((9001, 3), 1), ((301, 200), 1), ((31, 41, 50), 1), ((31, 401, 5), (0, 2))],
)
def test_a_sum_adds_in_numpys_order(shape, axis, parts):
    x = normal(*shape, dtype=np.float32)
    assert_same(sj.tensor(x).sum(axis), x.sum(axis))
    assert len(parts) == 1


@pytest.mark.skipif(not threaded._ADDS_IN_ONE_PIECE, reason="this NumPy adds a long array in pieces")
@pytest.mark.parametrize(("shape", "threads", "used"), [((70_013,), 3, 2), ((70_013,), 4, 2), ((64, 1001), 5, 4)])
def test_the_sum_of_all_elements_has_numpys_bits(shape, threads, used, parts, monkeypatch):
    monkeypatch.setattr(POOL, "size", threads)
    x = normal(*shape, dtype=np.float32)
    assert_same(sj.tensor(x).sum(), np.asarray(x.sum()))
    assert parts == [used]


def test_a_sum_that_overflows_in_a_part_and_between_parts_warns_once(monkeypatch):
    monkeypatch.setattr(POOL, "size", 4)
    x = np.zeros((4, 1 << 14))
    x[0, :2] = x[2:, 0] = np.finfo(float).max
    with pytest.warns(RuntimeWarning, match="overflow") as caught:
        assert sj.tensor(x).sum().item() == np.inf
    assert len(caught) == 1


def test_the_sigmoid_shares_each_of_its_steps_and_does_not_warn(parts):
    x = normal(40_000) * 400
    with np.errstate(all="raise"):
        found = scipy.special.expit(sj.tensor(x))
    np.testing.assert_allclose(found.numpy(), scipy.special.expit(x), rtol=1e-15, atol=1e-300)
    assert parts == [3] * 4


def test_what_has_no_plan_is_left_to_numpy(parts):
    x, integers = normal(40_000), np.arange(40_000)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1)
    assert_same(sj.tensor(integers) * 3, integers * 3)
    assert_same(sj.tensor(x)[::-1] + 1, x[::-1] + 1)
    assert_same(sj.tensor(x) * unaligned, x * x)
    assert_same(scipy.special.erf(sj.tensor(x)), scipy.special.erf(x))
    with pytest.raises(ValueError, match="could not be broadcast"):
        sj.tensor(x) + sj.tensor(x[1:])
    assert not parts


def test_the_loops_of_another_major_release_of_numpy_are_not_read(monkeypatch):
    dtypes = (np.dtype(float),) * 3
    assert inner_loop.__wrapped__(np.add, dtypes)
    monkeypatch.setattr(np, "__version__", "3.0.0")
    assert inner_loop.__wrapped__(np.add, dtypes) is None


def test_a_threaded_result_refuses_keywords_that_it_would_ignore():
    x = np.ones(4)
    with pytest.raises(AssertionError, match="only plain calls"):
        np.negative(x, out=np.zeros(4).view(threaded.Threaded), where=x < 0)


@pytest.mark.parametrize("position", [0, 30_000, -1])
def test_floating_point_errors_come_from_every_part(position, parts):
    x = np.ones(60_000)
    x[position] = 0
    t = sj.tensor(x)
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log") as caught:
        np.log(t)
    assert len(caught) == 1
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError, match="invalid value encountered in divide"):
        t / t
    with warnings.catch_warnings(action="error"):
        with np.errstate(all="ignore"):
            1 / t
        t + 1  # and no thread remembers an earlier error
    assert parts == [3] * 4


@needs_openblas
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        ((5001, 20), (20, 21)),
        ((50, 200), (200, 301)),
        ((21, 5001), (5001, 20)),
        ((15, 60, 50), (15, 50, 61)),
        ((2, 10, 9001), (2, 9001, 11)),
        ((9001, 40), (40, 1)),
    ],
)
def test_a_product_is_divided_along_any_axis(shapes, is_transposed, parts):
    x, y = (np.round(normal(*shape) * 9) for shape in shapes)  # whole numbers, so that any order of terms is exact
    left = sj.tensor(x.mT).mT if is_transposed else sj.tensor(x)
    assert_same(left @ sj.tensor(y), (x.astype(int) @ y.astype(int)).astype(float))
    assert parts == [3]


@needs_openblas
def test_few_enough_threads_call_openblas_at_once():
    form = threaded._form_of(np.broadcast_to(np.empty((300, 300)), (256, 300, 300)))
    assert 2 <= threaded._product_plan(256, form, form).call._workers + 1 <= 25


@needs_openblas
@pytest.mark.parametrize("inner", [1100, 4000, 9000])
def test_partial_sums_take_less_memory_than_the_operands(inner):
    x = np.empty((256, inner))
    plan = threaded._product_plan(64, threaded._form_of(x), threaded._form_of(x.T))
    assert plan.partial_sums * 256 * 256 < x.size
    assert plan.call._workers + 1 >= 16


def test_a_gram_matrix_is_exactly_symmetric():
    x = sj.tensor(normal(203, 301, dtype=np.float32))
    for gram in (x @ x.T, x.T @ x):
        assert_same(gram.T, gram.numpy())


@needs_openblas
def test_openblas_gets_its_threads_back_after_an_interrupt():
    get_count, set_count = blas_threads.thread_setting()
    usual, inside = get_count(), []

    def interrupted():
        blas_threads.without_blas_threads(list)  # as if another thread's product ended meanwhile
        inside.append(get_count())
        raise KeyboardInterrupt

    try:
        set_count(2)
        with pytest.raises(KeyboardInterrupt):
            blas_threads.without_blas_threads(interrupted)
        assert (inside, get_count()) == ([1], 2)
    finally:
        set_count(usual)


def penalty_gradients(x, w, b):
    x, w, b = (sj.tensor(each, requires_grad=True) for each in (x, w, b))
    (slope,) = sj.grad(np.tanh(x @ w + b).sum(), [x], create_graph=True)
    return [each.numpy() for each in sj.grad((slope * slope).sum(), [w, b])]


def test_second_derivatives_are_right_and_repeat_in_any_thread(parts):
    x, w, b = normal(4001, 24), normal(24, 30) / 5, normal(30)
    h = np.tanh(x @ w + b)
    by_slope = 2 * (1 - h * h) @ w.T
    by_sum = by_slope @ w * -2 * h * (1 - h * h)
    by_w, by_b = penalty_gradients(x, w, b)
    np.testing.assert_allclose(by_w, by_slope.T @ (1 - h * h) + x.T @ by_sum, rtol=1e-9)
    np.testing.assert_allclose(by_b, by_sum.sum(0), rtol=1e-9)
    assert 3 in parts
    with ThreadPoolExecutor(3) as pool:
        for again in pool.map(lambda _: penalty_gradients(x, w, b), range(9)):
            assert np.array_equal(again[0], by_w) and np.array_equal(again[1], by_b)


def test_one_thread_and_verify_stay_out_of_the_pool(parts):
    x = sj.tensor(normal(300, 200), requires_grad=True)
    sj.verify(sj.compile(lambda x: (x * x).sum(), nderivs=1, backend="numpy"), [x])
    sj.set_num_threads(1)
    np.tanh(x @ x[:200] + 1).sum(0)
    assert not parts


PROGRAM = """
import os, numpy as np, stagejit as sj
from stagejit.backends.cpu.threads import POOL
sj.set_num_threads(2)
x = np.linspace(0, 1, 1 << 20)
t, before = sj.tensor(x), sj.counters()
np.exp(t * t)
assert POOL.workers == 0, "a few operations start nothing"
for size in range(1 << 19, (1 << 19) + 50):
    t[:size] * 2
assert POOL.workers == 1 and sj.counters() == before
if not (child := os.fork()):
    os._exit(not (np.array_equal((t * t).numpy(), x * x) and POOL.workers == 1))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_start_only_after_enough_work_and_again_after_a_fork():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=60)
