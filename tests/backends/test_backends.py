"""What every back end must do. Cases share compiled calls, since loading code costs more than running it."""

from contextlib import nullcontext
from random import Random

import fake_cupy
import numpy as np
import pytest
from harness import (
    BACKENDS,
    as_tensors,
    assert_close,
    assert_same,
    assert_towers_close,
    gradient_tower,
    hit,
    leaf,
    normal,
    on_hits,
)
from primitive_cases import CASES, SPECIAL, applying, differentiable, evaluated, integer_lists, operands_of
from quick_xla import compile_quickly

import stagejit as sj
from stagejit.ir.primitive import Family
from stagejit.testing.program import assert_agree, derivatives
from stagejit.testing.writers import small_program

FLOATS = (np.float32, np.float64)
FAMILIES = sorted({primitive.family for primitive, _ in CASES.values()}, key=str)
families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name.lower())


ALL_BACKENDS = ("numpy", "cpu", "jax", "cupy")
# test_primitives.py tries each primitive by itself on BACKENDS, in more dtypes and to a higher order.
other_backends = pytest.mark.parametrize("backend", [x for x in ALL_BACKENDS if x not in BACKENDS], indirect=True)


@pytest.fixture(params=ALL_BACKENDS)
def backend(request):
    if request.param == "cupy" and (reason := fake_cupy.install()):
        pytest.skip(reason)
    with pytest.importorskip("jax").enable_x64(True) if request.param == "jax" else nullcontext():
        yield request.param


@pytest.fixture
def jit(backend):
    return lambda fn, **options: on_hits(fn, backend, **options)


@pytest.fixture
def quick_xla(monkeypatch, backend):
    """The hard cases don't use it, nor does STAGEJIT_TEST_BACKENDS=jax."""
    if backend == "jax" and "jax" not in BACKENDS:
        compile_quickly(monkeypatch)


def cases_of(family):
    return {name: case for name, case in CASES.items() if case[0].family is family}


def check_values(jit, calls, **options):
    """A call is a case's name and its operands."""
    functions = [applying(*CASES[name]) for name, _ in calls]
    results = jit(lambda lists: [fn(*each) for fn, each in zip(functions, lists)], **options)([x for _, x in calls])
    pairs, failures = [], []
    for (name, arrays), result in zip(calls, results, strict=True):
        pairs.append((result.numpy(), evaluated(*CASES[name], arrays)))
        try:
            assert_same(*pairs[-1])
        except AssertionError as error:
            failures.append(f"{name} on {arrays[0].dtype}: {error}")
    assert not failures, "\n".join(failures)
    return pairs


@families
@other_backends
def test_primitives_match_numpy_in_every_dtype(jit, family, quick_xla):
    calls = []
    for name, (primitive, example) in cases_of(family).items():
        lists = [operands_of(example, dtype) for dtype in FLOATS]
        lists += integer_lists(primitive, example) if example is primitive.examples[-1] else []
        calls += [(name, arrays) for arrays in lists]
    check_values(jit, calls)


def test_elementwise_primitives_match_numpy_on_special_values(jit, quick_xla):
    calls = [
        (name, [x.ravel().astype(dtype) for x in np.meshgrid(*[SPECIAL] * len(example.operands))])
        for name, (_, example) in cases_of(Family.ELEMENTWISE).items()
        for dtype in FLOATS
        if all(type(x) is tuple for x in example.operands)
    ]
    for (name, _), (result, expected) in zip(calls, check_values(jit, calls)):
        if CASES[name][0].evaluate not in (np.maximum, np.minimum):  # NumPy leaves their zeros' sign open
            assert (np.signbit(result) == np.signbit(expected))[expected == 0].all(), name


@families
@other_backends
def test_gradients_of_primitives_match_the_tape_to_second_order(jit, family, quick_xla):
    cases = [case for case in cases_of(family).values() if differentiable(*case)]
    lists = [operands_of(example, np.float64) for _, example in cases]
    functions = [(applying(*case), len(arrays)) for case, arrays in zip(cases, lists)]

    def fn(*tensors):
        given = iter(tensors)
        return [each(*[next(given) for _ in range(count)]) for each, count in functions]

    arrays = [x for each in lists for x in each]
    assert_towers_close(gradient_tower(jit(fn), as_tensors(arrays), 2), gradient_tower(fn, as_tensors(arrays), 2))


@pytest.mark.parametrize("optimize", [True, False])
def test_seeded_programs_match_the_tape(jit, optimize, quick_xla):
    programs = [small_program(Random(seed)) for seed in (range(6) if optimize else range(10, 12))]

    def everything(leaves):
        return [derivatives(program, program.function, own) for program, own in zip(programs, leaves)]

    leaves = [program.tensors() for program in programs]
    for program, *pair in zip(programs, jit(everything, optimize=optimize)(leaves), everything(leaves)):
        assert_agree(program, *pair)


def test_one_trace_serves_every_size_in_every_stage(backend, quick_xla):
    def fn(x, w):
        h = np.tanh(np.concatenate([x[1:] - x[:-1], x[:1]]) @ w)
        return h[::2].mean(0) + (h / len(x.T) / x.shape[0]).max()

    compiled, w = sj.compile(fn, backend=backend), normal(3, 2)
    for rows in (5, 7):
        compiled.graph_for(*as_tensors([normal(rows, 3), w]))
    for rows, order in [(9, 3), (71, 1)]:
        with hit(compiled):
            tower = gradient_tower(compiled, as_tensors([normal(rows, 3), w]), order)
        assert_towers_close(tower, gradient_tower(fn, as_tensors([normal(rows, 3), w]), order))


def test_any_strides_are_read_and_no_result_shares_an_input(jit):
    unaligned = np.zeros(49, np.uint8)[1:].view(float).reshape(3, 2)
    unaligned[...] = normal(3, 2)
    fn = jit(lambda x: ((x**3).reshape(-1), x.copy()))
    views = [np.arange(6.0).reshape(2, 3).T[::-1], np.asfortranarray(normal(3, 2)), np.broadcast_to(2.0, (3, 2))]
    for x in [normal(3, 2), *views, unaligned]:
        cubes, same = fn(x)
        assert_same([cubes, same], [(x**3).reshape(-1), x])
        assert not np.shares_memory(same.numpy(), x)


def _added_to_its_reverse(x):
    x = x.copy()
    x += x[::-1]
    return x


_LONG = np.where(np.arange(10_000) == 77, np.nan, 1).astype(np.float32)
_TRAPS = np.array([-7, 7, 5, -(2**63)]), np.array([2, -2, 0, -1])
_SINGLES = [normal(50, seed=seed).astype(np.float32) for seed in range(3)]
EXACT = {
    "reading what is written": (_added_to_its_reverse, np.array([1.0, 2, 4])),
    "empty": (lambda x: [x.sum(0), x.prod(0), x.sum(0) / 0, x.T @ x, x[:, [0]]], np.zeros((0, 3))),
    "promotion": (lambda x, i: [x * 0.1, x * np.array(0.1), x * i], np.float32([3]), np.int32([7])),
    "NaN in a pair": (lambda x, y: [np.maximum(x, y), np.minimum(x, y)], np.array([np.nan, 1]), np.array([0, np.nan])),
    "NaN in an axis": (lambda x: [x.max(), x[76:79].max(), *(x.reshape(100, 100).min(i) for i in (0, 1))], _LONG),
    "integer traps": (lambda x, y: [x // y, x % y], *_TRAPS),
    "reassociation": (lambda s, m: [s + 1e20 * (1 - m), s + 1e20 - 1e20], np.float32([0.25]), np.float32([1])),
    "each rounding": (lambda a, b, c: [a * b + c, a / 3, a / b / c, a / c[:1], a * 0.1 * 0.3], *_SINGLES),
    "overflow on the way": (lambda x: [np.log(np.exp(x)), np.sqrt((x**5) * (x**5))], np.float32([1e4, 0])),
    "a mask times NaN": (lambda x: (x > 0) * x, np.array([np.nan, -np.inf, 2])),
    "casts": (lambda x: [x.astype(to) for to in (bool, np.int8, np.uint8, np.uint32)], np.array([-1.5, 0, 0.5, 300])),
    "powers of two": (lambda x: [np.log2(x), np.exp2(np.log2(x))], 2.0 ** np.arange(-40, 40)),
    "negative indices": (lambda x, i: x[i], np.arange(4.0), np.array([-1, -4, 3])),
}


def test_fused_code_keeps_numpys_results_exactly(jit):
    def fn(lists):
        return [each(*arrays) for (each, *_), arrays in zip(EXACT.values(), lists)]

    lists = [arrays for _, *arrays in EXACT.values()]
    with np.errstate(all="ignore"):
        for name, actual, expected in zip(EXACT, jit(fn)(lists), fn(lists)):
            for got, wanted in zip(*(x if isinstance(x, list) else [x] for x in (actual, expected)), strict=True):
                np.testing.assert_array_equal(got.numpy(), wanted, err_msg=name, strict=True)


def test_a_long_float32_sum_stays_accurate(jit):
    totals = jit(lambda x: [x.sum(), x.reshape(2, -1).sum(1).sum()])(np.full(2**22, 0.1, np.float32))
    assert [x.item() for x in totals] == pytest.approx([419430.406] * 2, rel=1e-6)


def test_an_empty_input_has_an_empty_gradient(jit):
    x = leaf(np.zeros((0, 3)))
    assert sj.grad(jit(lambda x: np.sin(x).sum())(x), x)[0].shape == (0, 3)


def test_a_recomputed_value_meets_the_mask_of_max(jit):
    def fn(xs):
        return sum(np.sin(x).max(-1).sum() + (x * (x + 0.1) + 0.3 * x).max(-1).sum() for x in xs)

    def slopes(function, xs):
        return sj.grad(function(xs), xs)

    xs = [leaf(normal(20, length), np.float32) for length in (3, 37)]
    for found in (slopes(jit(fn), xs), jit(lambda xs: slopes(fn, xs))(xs)):
        for actual, expected in zip(found, slopes(fn, xs)):
            assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("fn", "good", "bad", "error"),
    [
        (lambda i: sj.tensor([1.0, 2.0])[i], [-2], [2], IndexError),
        (lambda i: sj.tensor([1.0, 2.0])[i], [1], [2**32], IndexError),
        (lambda i: np.add.at(z := sj.tensor([1.0, 2.0]), i, 1.0) or z, [1], [-3], IndexError),
        (lambda i: 2**i, [3], [-1], ValueError),
        (lambda a: np.linalg.solve(a, a), [[2.0]], [[0.0]], np.linalg.LinAlgError),
        (np.linalg.cholesky, [[4.0]], [[-1.0]], np.linalg.LinAlgError),
    ],
)
def test_a_hit_raises_numpys_error(jit, fn, good, bad, error, quick_xla):
    compiled = jit(fn).compiled
    assert_same(compiled(sj.tensor(good)), fn(sj.tensor(good)))
    with pytest.raises(error):
        compiled(sj.tensor(bad))
    assert compiled.misses == 1


def test_a_profile_times_each_stage_and_counts_a_products_work(backend):
    compiled = sj.compile(lambda x, w: np.tanh(x @ w), backend=backend)
    profile = compiled.profile(leaf(normal(30, 20)), leaf(normal(20, 10)))
    assert {row.stage for row in profile.kernels} == {0, 1}
    assert profile.seconds > 0 and 3 * 12_000 <= profile.flops < 4 * 12_000
    assert f"backend: {backend}" in compiled.jit_debug_info()


@other_backends
@pytest.mark.usefixtures("quick_xla")
def test_loops_and_branches(jit):
    def f(x, w):
        last, ys = sj.func.scan(lambda c, row: (np.tanh(w @ c + row), c), x[0], x, reverse=True)
        grown = sj.func.while_loop(lambda c: (c * c).sum() < 9, lambda c: 1.5 * c + np.sin(w[0]) * c**2 / 9, last)
        return sj.func.cond(ys[0, 0] > 0, lambda: (grown * ys).sum(), lambda: grown.prod())

    compiled = jit(f)
    for sign in (1, -1):
        arrays = [sign * normal(4, 2), normal(2, 2)]
        assert_towers_close(gradient_tower(compiled, as_tensors(arrays), 1), gradient_tower(f, as_tensors(arrays), 1))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        jit(lambda x: sj.func.while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0))(np.ones(4))
