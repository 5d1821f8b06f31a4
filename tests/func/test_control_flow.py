"""`scan`, `while_loop`, `fori_loop`, `cond` and `checkpoint`. The property tests generate many more programs."""

import io
import math
import re
import tracemalloc
import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from harness import (
    all_modes,
    array,
    as_tensors,
    assert_close,
    assert_same,
    assert_towers_close,
    compiled_modes,
    derivatives,
    gradient_tower,
    hit,
    leaf,
    normal,
    on_hits,
    operations,
)

import stagejit as sj
from stagejit.func import checkpoint, cond, fori_loop, grad, jet, scan, vmap, while_loop


def doubled_until(limit, x):
    return while_loop(lambda value: value < limit, lambda value: value * x, x)


def newton_root(a):
    return while_loop(lambda x: abs(x * x - a) > 1e-14 * a, lambda x: (x + a / x) / 2, a + 1)


@all_modes
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_carries_trees_and_stacks_rows(jit, reverse):
    def step(carry, row):
        total = carry["total"] + row[0] * row[1]
        return {"count": carry["count"] + 1, "none": None, "total": total}, (total, carry["count"])

    x, order = normal(5, 2), -1 if reverse else 1
    run = jit(
        lambda x: scan(step, {"total": np.zeros(2), "none": None, "count": 0}, (x, np.arange(5)), reverse=reverse)
    )
    last, (totals, counts) = run(x)
    expected = np.cumsum((x * np.arange(5)[:, None])[::order], 0)
    assert_same(
        [last["total"], last["count"], totals, counts], [expected[-1], 5, expected[::order], np.arange(5)[::order]]
    )
    assert last["none"] is None


@all_modes
def test_a_while_loop_has_reverse_derivatives_with_one_trace_for_every_count(jit):
    power = jit(lambda x: doubled_until(100, x))
    for value, n in [(3.0, 5), (200.0, 1), (1.002, 2305), (11.0, 2)]:  # the third outgrows the first storage
        x = leaf(value)
        expected = [math.perm(n, order) * value ** (n - order) for order in (1, 2, 3)]
        assert derivatives(power(x) + x**4, x, 3) == pytest.approx(
            np.add(expected, [4 * value**3, 12 * value**2, 24 * value])
        )
    assert getattr(power, "compiled", None) is None or power.compiled.misses == 1


def test_a_step_with_loops_and_their_derivatives_is_one_native_call():
    step = on_hits(grad(grad(lambda a: fori_loop(0, 3, lambda _, x: newton_root(x), a))), "cpu")
    for a in (2.0, 1e6):
        step(np.array(a))
        before = sj.counters().native_calls
        assert step(np.array(a)).item() == pytest.approx(-7 / 64 * a ** (-15 / 8))
        assert sj.counters().native_calls == before + 1


def test_the_graph_of_a_derivative_does_not_grow_with_the_length():
    def listing(length):
        f = sj.compile(grad(grad(lambda x: scan(lambda c, _: (np.sin(c * x), None), x, length=length)[0])))
        return operations(f.graph_for(np.array(1.5)))

    assert listing(10) == listing(100_000)


@compiled_modes
@pytest.mark.parametrize("options", [{}, {"checkpoint": True, "reverse": True}], ids=["plain", "checkpoint"])
def test_a_length_may_be_a_symbolic_size(jit, options):
    def f(x):
        last, ys = scan(lambda c, row: (np.sin(c + row), c * row), x[0], x, **options)
        return fori_loop(1, x.shape[0], lambda i, c: c * np.cos(x[i]), last).sum() + (ys**2).sum()

    slope = jit(grad(f))
    for length in (5, 6, 7, 37, 3):
        assert_close(slope(normal(length, 2)), grad(f)(normal(length, 2)))
    assert slope.compiled.misses == 2


@all_modes
def test_a_bound_may_be_a_number_that_varies(jit):
    total = jit(lambda x, n: fori_loop(2, n, lambda i, c: c + i * x, x))
    for n in range(12):
        assert total(np.array(1.0), n) == 1 + sum(range(2, n))
    assert getattr(total, "compiled", None) is None or total.compiled.misses == 3


@all_modes
def test_loops_without_iterations(jit):
    def f(x):
        last, ys = scan(lambda c, row: (c + row, (c * row).astype(np.float32)), x, np.zeros((0, 3)))
        return last, ys, fori_loop(3, 1, lambda _, c: 2 * c, x), while_loop(lambda c: c[0] > 9, np.exp, x)

    x = normal(3)
    assert_same(jit(f)(x), [x, np.zeros((0, 3), np.float32), x, x])


@all_modes
def test_python_numbers_take_the_dtype_of_the_arrays_beside_them(jit):
    def f(x):
        (h, t, total), _ = scan(lambda c, row: ((c[0] * c[1], c[1] + 0.5, c[2] + row), None), (x[0], 1.0, 0), x)
        return h, t, total, cond(t > 0, lambda x: 0.0, np.sum, x), fori_loop(0, 2, lambda _, c: 7, x[0])

    x = np.array([1, 2, 3], np.float32)
    assert_same(jit(f)(x), [*np.float32([3, 2.5]), 6.0, *np.float32([0, 7])])


@all_modes
def test_a_dataclass_may_be_the_carry(jit):
    @dataclass
    class State:
        x: object
        steps: int = 0
        name: str = "newton"

    def f(x):
        last = while_loop(lambda s: s.x < 20, lambda s: State(2 * s.x, s.steps + 1), State(x))
        return last.x, last.steps

    assert_same(jit(f)(np.array(3.0)), [24.0, 3])


@all_modes
def test_a_body_takes_gradients_by_its_carry_on_the_tape(jit):
    """The first carry doesn't require grad, and the later ones do. A step multiplies x by `1 - k / 10`."""

    def descend(k):
        def step(_, x):
            x = x if x.requires_grad else x.detach().requires_grad_()
            return x - 0.1 * sj.grad(k * x * x / 2, [x], create_graph=True)[0]

        return fori_loop(0, 4, step, 3.0)

    k = leaf(2.0)
    assert derivatives(jit(descend)(k), k, 3) == pytest.approx([-1.2 * 0.8**3, 0.36 * 0.8**2, -0.072 * 0.8])


@all_modes
def test_a_body_may_use_a_backward_pass_that_was_set_up_outside(jit):
    def f(x):
        _, pull_back = sj.func.vjp(lambda x: x**3, x)
        return fori_loop(0, 2, lambda _, v: pull_back(v)[0], np.array(1.0))  # (3 x²)²

    x = leaf(1.5)
    assert derivatives(jit(f)(x), x, 2) == pytest.approx([36 * 1.5**3, 108 * 1.5**2])


@all_modes
def test_only_results_that_depend_on_a_leaf_require_grad(jit):
    x, time = jit(lambda x: fori_loop(0, 3, lambda _, c: (c[0] * c[1], c[1] + 1), (x, 1.0)))(leaf(1.0))
    assert (x.requires_grad, time.requires_grad) == (True, False)


@all_modes
def test_a_branch_that_is_not_taken_neither_fails_nor_spoils_a_gradient(jit):
    table = sj.tensor([1.0, 2.0, 3.0])

    def f(x, w):
        return cond(x > 0, lambda: (np.sqrt(x)[None, None] @ w[None, None]).sum() * table[x.astype(int)], lambda: x * w)

    x, w = leaf([1.0, -50.0, 0.0, 2.25]), leaf(2.0)
    by_x, by_w = sj.grad(jit(vmap(f, (0, None)))(x, w).sum(), [x, w])
    assert_same([by_x, by_w], [np.array([2.0, 2.0, 2.0, 2.0]), np.array(2 - 50 + 4.5)])
    assert sj.grad(jit(f)(x[1], w), [w])[0].item() == -50


@all_modes
def test_masks_pass_into_and_out_of_a_loop(jit):
    def with_loop(repeat, x):
        root = np.sqrt(x)
        inner = repeat(lambda _, c: c * np.where(x > 0, root, 1.0), x)
        return inner + np.where(x > 0, repeat(lambda _, c: np.sqrt(c) + x * x, x), 0)

    def twice(body, x):
        return body(1, body(0, x))

    x = [np.array([0.7, -0.4, 0.3])]
    with np.errstate(invalid="ignore"):
        expected = gradient_tower(lambda x: with_loop(twice, x), as_tensors(x), 3)
        actual = gradient_tower(jit(lambda x: with_loop(lambda f, c: fori_loop(0, 2, f, c), x)), as_tensors(x), 3)
    assert np.isfinite(expected[-1][1]).all()
    assert_towers_close(actual, expected)


@compiled_modes
def test_an_infinite_slope_in_the_first_or_the_last_iteration_is_not_used(jit):
    def falling(repeat, k):  # from rest, where the drag has an infinite slope
        return repeat(lambda _, v: v + 0.1 * (np.array([1.0, -9.8]) - k * np.sqrt((v * v).sum()) * v), np.zeros(2))[1]

    def unused_root(x):  # the last is that of zero
        return while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.sqrt((2 - s[0]) * x), s[2] + s[1]), (0, x, x))[2]

    def curvature(repeat, mode):
        return mode(grad(lambda k: falling(repeat, k)))

    expected = curvature(lambda f, v: f(2, f(1, f(0, v))), grad)(0.3)
    for mode in (grad, sj.func.jacfwd):
        assert_close(jit(curvature(lambda f, v: fori_loop(0, 3, f, v), mode))(np.array(0.3)), expected)
    assert_close(jit(grad(unused_root))(np.array(2.0)), 2.5 + 8**-0.5)


@all_modes
def test_an_iteration_that_sees_a_carry_without_grad_may_do_something_else(jit):
    def f(w):
        def step(c):
            return c * w if c.requires_grad else 2 * c * w

        last, ys = scan(lambda c, x: (step(c), c * x), 1.0, np.arange(3.0), reverse=True)
        return last, ys, while_loop(lambda c: c < 30, step, 1.0)

    w = leaf(3.0)
    last, ys, grown = jit(f)(w)
    assert_same([last, ys, grown, *sj.grad(last + grown, [w])], [54.0, np.array([0.0, 6, 2]), 54.0, 108.0])


@compiled_modes
def test_a_first_iteration_may_read_another_number_argument(jit):
    def f(w, a, b):
        return sj.grad(fori_loop(0, 3, lambda _, c: c * w * (b if c.is_leaf else a), sj.tensor(1.0)), [w])[0]

    compiled = jit(f)
    for a, b in [(2.0, 5.0), (2.5, 5.5), (1.5, 5.1)]:
        assert_close(compiled(leaf(3.0), a, b), 27 * a * a * b)


@compiled_modes
def test_a_carry_that_is_overwritten_has_a_gradient_only_in_the_last_iteration(jit):
    def root_of_next(x):
        return fori_loop(0, 2, lambda _, s: (s[0] + 1, np.sqrt(s[0])), (x, x))[1]

    assert_close(jit(lambda x: [grad(root_of_next)(x), grad(grad(root_of_next))(x)])(np.array(0.0)), [0.5, -0.25])


def test_an_overwritten_carry_has_no_gradient_in_the_earlier_chunks_of_a_checkpointed_loop():
    def delayed_root(x):
        return fori_loop(0, 3, lambda _, s: (s[0] + 1, np.sqrt(s[0]), s[1]), (x, x, x), checkpoint=True)[2]

    assert_close(sj.compile(grad(delayed_root))(np.array(0.0)), 0.5)


@compiled_modes
def test_a_loop_may_fill_a_cache_and_a_checkpoint_may_keep_a_log(jit):
    def f(x):
        cache, log = {}, []
        x = fori_loop(0, 3, lambda _, c: cache.setdefault("matrix", 2 * np.eye(2)) @ c, x)
        return checkpoint(lambda y: log.append(y.shape) or y + 1)(x) * len(log)

    assert_close(jit(f)(np.ones(2)), np.full(2, 9.0))


@compiled_modes
def test_a_write_at_the_index_saves_nothing_as_large_as_the_array(jit):
    def powers(x, last):
        def body(i, out):
            out[i] = out[i + 1] * x
            return out

        return fori_loop(0, 11, lambda i, out: body(last - i, out), np.ones(12))[0]

    slope = jit(grad(powers))
    assert_close(slope(np.array(2.0), np.array(-2)), 11 * 2.0**10)
    with pytest.raises(IndexError):
        slope(np.array(2.0), np.array(-3))
    assert "[11, 12]" not in str(sj.compile(grad(powers)).graph_for(np.array(2.0), np.array(-2)))


def test_a_body_may_store_equal_values_again_and_hold_a_proxy():
    def f(x):
        held = Counter()
        state = SimpleNamespace(shape=(*x.shape, 2), proxy=weakref.proxy(held))

        def body(c):
            state.shape = (*c.shape, 2)
            return c + 1

        return while_loop(lambda c: c < 5, body, x)

    compiled = sj.compile(f)
    assert [array(compiled(sj.tensor(x))) for x in (1.0, 1.5)] == [5, 5.5]
    assert compiled.hits == 1


def test_a_body_that_reads_and_changes_outside_state_runs_eagerly():
    schedule = SimpleNamespace(steps=0)

    def body(_, c):
        schedule.steps += 1
        return c + (schedule.steps < 7)

    compiled = sj.compile(lambda x: fori_loop(0, 9, body, x))
    assert [compiled(sj.tensor(1.0)).item() for _ in range(2)] == [7, 1]
    assert schedule.steps == 18
    assert "schedule.steps" in compiled.jit_debug_info()


def test_a_checkpoints_results_are_copies():
    x = np.ones(3)
    checkpoint(lambda y: y[1:])(x)[...] = 0
    assert x.tolist() == [1, 1, 1]


def test_a_scan_without_iterations_draws_nothing():
    rng = sj.random.default_rng(0)
    assert scan(lambda c, _: (c, rng.normal(size=2)), 0.0, length=0)[1].shape == (0, 2)
    assert rng.random().item() == np.random.default_rng(0).random()


@compiled_modes
def test_a_checkpoint_passes_on_what_is_not_a_tensor(jit):
    def f(x):
        y, factor, name = checkpoint(lambda x: (np.sin(x), 2.0, "sine"))(x)
        return y * factor * len(name)

    assert_same(jit(f)(np.float32([1, 2])), 8 * np.sin(np.float32([1, 2])))


@compiled_modes
def test_a_body_may_count_its_calls_outside_the_compiled_function(jit):
    calls = 0

    def body(_, c):
        nonlocal calls
        calls += 1
        return 2 * c

    assert jit(lambda x: fori_loop(0, 10, body, x))(np.ones(())).item() == 1024
    assert calls == 2


@all_modes
def test_under_nested_vmaps_each_example_has_its_own_count(jit):
    table = sj.tensor([1.0, 2.0, 3.0])  # an example that went on past its count would index out of bounds

    def f(n, x):
        return fori_loop(0, n, lambda i, c: c * table[i] * x, x)

    n, x = np.array([0, 3, 1]), leaf([2.0, -1.0])
    result = jit(vmap(vmap(f, (None, 0)), (0, None)))(n, x)
    assert result.tolist() == [[2, -1], [96, 6], [4, 1]]
    assert sj.grad(result.sum(), [x])[0].tolist() == [1 + 192 + 4, 1 - 24 - 2]


@compiled_modes
def test_taylor_mode_goes_through_a_loop(jit):
    def series(x):
        return jet(lambda x: fori_loop(0, 2, lambda _, c: c * x, newton_root(x)), (x,), ([1.0, 0.0, 0.0],))[1]

    assert_close([x.item() for x in jit(series)(np.array(4.0))], [2.5 * 8, 3.75 * 2, 1.875 / 2], 1e-9)


class Clipped(sj.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.0

    @staticmethod
    def backward(ctx, g):
        return np.clip(g, -2, 2)


@compiled_modes
@pytest.mark.parametrize("traceable", [True, False])
def test_a_function_in_a_body_keeps_its_backward(jit, traceable):
    function = sj.traceable(type("Clipped", (Clipped,), {})) if traceable else Clipped
    f, x, w = (
        jit(lambda x, w: fori_loop(0, 3, lambda _, c: function.apply(c) * function.apply(w), x)),
        leaf(1.0),
        leaf(3.0),
    )
    assert [g.item() for g in sj.grad(f(x, w), [x, w])] == [2, 2 + 2 + 2]
    assert ("runs as Python's own" in f.compiled.jit_debug_info()) != traceable


# Random draws


def numpy_walk(rng, x):
    for _ in range(4):
        x = x + rng.normal(size=2) * rng.integers(1, 5)
        if x[0] > 0:
            x = x * rng.random(dtype=np.float32)
    while x[1] < 3:
        x = x + rng.random()
    return x + rng.normal()


@all_modes
def test_draws_are_those_of_the_python_loop(jit):
    rng, oracle = sj.random.default_rng(3), np.random.default_rng(3)

    def step(_, x):
        x = x + rng.normal(size=2) * rng.integers(1, 5)
        return cond(x[0] > 0, lambda: x * rng.random(dtype=np.float32), lambda: x)

    walk = jit(
        lambda x: while_loop(lambda x: x[1] < 3, lambda x: x + rng.random(), fori_loop(0, 4, step, x)) + rng.normal()
    )
    for _ in range(3):
        assert_close(walk(np.zeros(2)), numpy_walk(oracle, np.zeros(2)))
    assert rng.random().item() == oracle.random()


@compiled_modes
@pytest.mark.parametrize("mixed", [False, True])
def test_a_scan_draws_beforehand_under_vmap_and_in_reverse(jit, mixed):
    rng = sj.random.default_rng(0)

    def step(x, _):
        x = x * rng.normal(1.0, 0.1, size=2)
        return (x + rng.integers(-5, 5) * rng.random(dtype=np.float32) if mixed else x), x

    def f(x):
        return scan(lambda c, _: scan(step, c, length=3), x, length=2, reverse=True)[1].sum()

    slopes, state = vmap(grad(f), randomness="different"), rng.get_state()
    expected = [slopes(normal(4, 2)), slopes(normal(4, 2))]
    rng.set_state(state)
    compiled = jit(slopes)
    assert_same([compiled(normal(4, 2)), compiled(normal(4, 2))], expected)
    assert "draw" not in operations(compiled.compiled.graph_for(normal(4, 2)))


@compiled_modes
def test_the_derivative_of_a_while_loop_sees_the_same_draws(jit):
    rng = sj.random.default_rng(0)
    x = leaf(1.0)
    y = jit(lambda x: while_loop(lambda c: c < 50, lambda c: c * (1 + rng.random()), x))(x)
    assert sj.grad(y, [x])[0].item() == pytest.approx(y.item())


# Checkpoints


def peak_bytes(fn, *arguments):
    fn(*arguments)
    tracemalloc.start()
    try:
        fn(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "repeat",
    [
        lambda f, x, **options: fori_loop(0, 400, lambda _, c: f(c), x, **options),
        lambda f, x, **options: while_loop(lambda c: c[0] < 400, lambda c: (c[0] + 1, f(c[1])), (0, x), **options)[1],
        lambda f, x, checkpoint: fori_loop(
            0,
            20,
            (sj.func.checkpoint if checkpoint else lambda g: g)(lambda _, c: fori_loop(0, 20, lambda _, c: f(c), c)),
            x,
        ),
    ],
    ids=["fori_loop", "while_loop", "nested"],
)
def test_a_checkpointed_loop_needs_memory_for_the_square_root_of_its_length(repeat):
    def slope(flag):
        return on_hits(grad(lambda x: repeat(np.sin, x, checkpoint=flag).sum()), "numpy")

    x = normal(2000)
    assert_close(slope(True)(x), slope(False)(x))
    assert peak_bytes(slope(True), x) < 6 * 40 * x.nbytes < 400 * x.nbytes < peak_bytes(slope(False), x)


def test_a_checkpoint_saves_only_its_arguments():
    def layers(x, depth):
        for _ in range(depth):
            x = np.tanh(x)
        return x

    x, compiled = leaf(normal(100)), on_hits(lambda x: checkpoint(layers, static_argnums=1)(x, 600), "numpy")
    assert_same(sj.grad(compiled(x).sum(), [x]), sj.grad(layers(x, 600).sum(), [x]))
    assert "saved bytes: 800\n" in compiled.compiled.jit_debug_info()


# verify, save and load


def solver(x, w):
    last, ys = scan(lambda c, row: (np.tanh(w @ c + row), c), x[0], x)
    return cond(last[0] > 0, lambda: newton_root(2 + ys.sum() ** 2), lambda: last.sum())


def test_loops_pass_verify_and_survive_a_file():
    def with_slope(x, w):
        return solver(x, w) + (grad(solver)(x, w) ** 2).sum()

    compiled, w = sj.compile(with_slope), leaf(normal(2, 2))
    for length in (3, 4):
        compiled(leaf(normal(length, 2)), w)
    sj.save(compiled, buffer := io.BytesIO())
    loaded = sj.load(io.BytesIO(buffer.getvalue()), backend="numpy")
    for seed in range(2):
        x = leaf(normal(6, 2, seed=seed))
        with hit(loaded):
            actual = gradient_tower(loaded, [x, w], 1)
        assert_towers_close(actual, gradient_tower(with_slope, [x, w], 1))
    sj.verify(sj.compile(solver, nderivs=1, backend="numpy"), [x, w])
    sj.verify(sj.compile(lambda x, w: loaded(x, w), nderivs=1, backend="numpy"), [x, w])


# Mistakes


@pytest.mark.parametrize("wrap", [lambda f: f, sj.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda c: {"a": c["a"], "b": (c["b"][0][:2],)}, r"carry\['b'\]\[0\] went from float64\[3\] to float64\[2\]"),
        (
            lambda c: {"a": c["a"].astype(np.float32), "b": c["b"]},
            r"carry\['a'\] went from float64\[3\] to float32\[3\]",
        ),
        (lambda c: {"a": c["a"]}, r"carry must be a dict with the keys \['a', 'b'\]"),
        (lambda c: {"a": None, "b": c["b"]}, r"carry\['a'\] went from an array to None"),
    ],
)
def test_a_carry_that_changes_raises_at_the_users_line(wrap, body, message):
    for loop in (
        lambda x: scan(lambda c, _: (body(c), None), {"a": x, "b": (x,)}, length=3),
        lambda x: while_loop(lambda c: c["a"][0] < 9, body, {"a": x, "b": (x,)}),
        lambda x: fori_loop(0, 3, lambda _, c: body(c), {"a": x, "b": (x,)}),
    ):
        line = re.escape(f"{__file__}:{loop.__code__.co_firstlineno}")
        with pytest.raises(TypeError, match=f"{line}: .*{message}"):
            wrap(loop)(np.ones(3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scan(lambda c, _: c, x, length=2), TypeError, "must return a pair"),
        (lambda x: scan(np.add, x), ValueError, "or else a length"),
        (lambda x: scan(np.add, x, (x, x[1:])), ValueError, r"xs\[0\] is 3, xs\[1\] is 2"),
        (lambda x: scan(np.add, x, x[0]), ValueError, "has no axes"),
        (lambda x: scan(np.add, x, length=-1), ValueError, "must not be negative"),
        (lambda x: scan(np.add, "text", x), TypeError, "carry must be an array or a number"),
        (lambda x: while_loop(lambda c: c > 0, np.sin, x), TypeError, r"one boolean, not bool\[3\]"),
        (lambda x: fori_loop(0, 2.5, np.add, x), TypeError, "must be one integer"),
        (lambda x: cond(x > 0, np.sin, np.cos, x), TypeError, "one boolean or number"),
        (lambda x: cond(x[0] > 0, np.sin, np.sum, x), TypeError, "branches of cond must give the same types"),
        (lambda x: checkpoint(np.sin, policy=np.any), NotImplementedError, "no policy"),
        (lambda x: fori_loop(0, 5, lambda i, c: c + x[i], x[0]), IndexError, "index 3 is out of bounds"),
        (lambda x: while_loop(lambda i: x[i] > 0, lambda i: i + 1, 0), IndexError, "index 3 is out of bounds"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        sj.compile(call)(np.ones(3))


def branches_in_python(x):
    return fori_loop(0, 3, lambda _, c: c * 2 if c < 3 else c + 1, x)


def counts_in_python(x):
    calls = 0

    def body(_, c):
        nonlocal calls
        calls += 1
        return c

    return fori_loop(0, 3, body, x) + calls + 1


def takes_from_an_iterator(x):
    factors = iter([1.0, 5.0, 1.0])
    return fori_loop(0, 3, lambda _, c: c * next(factors), x)


def takes_from_an_iterator_in_an_inner_loop(x):
    return fori_loop(0, 2, lambda i, c: takes_from_an_iterator(c / c), x)


def warms_up(x):
    steps = [0]

    def body(_, c):
        steps[0] += 1
        return c + (steps[0] < 5)

    return fori_loop(0, 9, body, x)


def warms_up_on_an_object(x):
    state = SimpleNamespace(seen=Counter())

    def body(_, c):
        state.seen["steps"] += 1
        return c + (state.seen["steps"] < 5)

    return fori_loop(0, 9, body, x)


class WarmUp:
    steps = 0

    def step(self, _, c):
        self.steps += 1
        return c + (self.steps < 5)


def warms_up_in_a_method(x):
    return fori_loop(0, 9, WarmUp().step, x)


def warms_up_in_a_partial(x):
    return fori_loop(0, 9, partial(WarmUp.step, WarmUp()), x)


def warms_up_by_a_generator(x):
    steps = (step for step in range(9))
    return fori_loop(0, 9, lambda _, c: c + (next(steps) < 4), x)


def differs_the_first_time(x):
    state = {"gain": 4}

    def body(_, c):
        gain, state["gain"] = state["gain"], 0
        return c + gain

    return fori_loop(0, 9, body, x)


def keeps_a_tensor(x):
    holder = SimpleNamespace(total=x)

    def body(_, c):
        holder.total = holder.total + c
        return c

    fori_loop(0, 4, body, x)
    return holder.total


def writes_outside(x):
    total = x * 2

    def body(_, c):
        total[...] += c
        return c

    fori_loop(0, 3, body, x)
    return total


def differentiates_through_earlier_iterations(x):
    w = x.detach().requires_grad_()
    return fori_loop(0, 3, lambda _, c: (c[0] * w, sj.grad(c[0] * w, [w], retain_graph=True)[0]), (x, x))[1] + 2


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (branches_in_python, "reads a tensor's value in Python"),
        (counts_in_python, "changes a Python variable"),
        (takes_from_an_iterator, "changes a Python variable"),
        (takes_from_an_iterator_in_an_inner_loop, "changes a Python variable"),
        (warms_up, "changes a Python variable"),
        (warms_up_on_an_object, "changes a Python variable"),
        (warms_up_in_a_method, "changes a Python variable"),
        (warms_up_in_a_partial, "changes a Python variable"),
        (warms_up_by_a_generator, "changes a Python variable"),
        (differs_the_first_time, "changes a Python variable"),
        (keeps_a_tensor, "(keeps a tensor that it made|changes a Python variable)"),
        (writes_outside, "writes to a tensor from outside"),
        (differentiates_through_earlier_iterations, "goes back through the earlier iterations"),
    ],
)
def test_a_body_that_no_graph_can_stand_for_runs_eagerly_and_says_so(f, reason):
    compiled = sj.compile(f)
    with pytest.warns(RuntimeWarning, match=f"runs eagerly: the body of the fori_loop at .*{reason}"):
        assert array(compiled(sj.tensor(1.0))) == 5
    assert re.search(reason, compiled.jit_debug_info())


@compiled_modes
def test_a_body_may_branch_in_python_on_what_is_the_same_in_every_iteration(jit):
    f = jit(lambda x, sign: fori_loop(0, 3, lambda _, c: c + 1 if sign > 0 else c - 1, x))
    assert [f(np.array(0.0), np.array(sign)).item() for sign in (1.0, -1.0, 2.0)] == [3, -3, 3]
    assert f.compiled.misses == 2


def test_the_retrace_warning_points_to_the_page_on_control_flow():
    @sj.compile(backend="numpy")
    def halved(x):
        while x > 1:
            x = x / 2
        return x

    with pytest.warns(RuntimeWarning, match=r"while_loop.*control-flow\.md"):
        for power in range(12):
            halved(np.array(2.0**power))
