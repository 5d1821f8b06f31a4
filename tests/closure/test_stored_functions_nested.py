"""Loaded and traced functions inside `sj.compile`, `sj.trace`, `vmap`, the transforms, `verify` and `to_jax`.

The oracles are mathematics, and the original Python function run eagerly.
"""

import collections
import io

import numpy as np
import pytest
from harness import assert_close, assert_towers_close, backends, derivatives, gradient_tower, hit, leaf, normal

import stagejit as sj
from stagejit import func


def reloaded(fn):
    sj.save(fn, buffer := io.BytesIO())
    return sj.load(io.BytesIO(buffer.getvalue()))


def loaded_from(fn, *calls):
    compiled = sj.compile(fn, backend="numpy")
    for args in calls:
        compiled(*args)
    return reloaded(compiled)


def traced_from(fn, args):
    return sj.trace(fn, args, nderivs=None)[0]


def outer(fn, backend="numpy"):
    return sj.compile(fn, backend=backend)


stored_kinds = pytest.mark.parametrize("store", [loaded_from, traced_from])


def layer(x, w):
    return np.tanh(x @ w) * x.sum()


def stored_layer(store, dtype=float):
    """The layer with its weights captured, and those weights."""
    w = leaf(normal(3, 2), dtype)
    stored = store(lambda x: layer(x, w), [sj.tensor(normal(3), dtype)])
    return stored, getattr(stored, "captured", [w])[0]


@backends
@stored_kinds
def test_gradients_of_every_order_reach_arguments_and_captured_tensors(store, backend):
    (stored, w), x = stored_layer(store), leaf(normal(3))
    compiled = outer(lambda x: stored(np.sin(x)) ** 2, backend)
    compiled(x)
    with hit(compiled):
        tower = gradient_tower(lambda x, _: compiled(x), [x, w], 3)
    assert_towers_close(tower, gradient_tower(lambda x, w: layer(np.sin(x), w) ** 2, [x, w], 3))


@stored_kinds
def test_an_update_of_a_captured_tensor_is_seen_by_the_next_hit(store):
    (stored, w), x = stored_layer(store), normal(3)
    compiled = outer(lambda x: 2 * stored(x))
    compiled(x)
    with sj.no_grad():
        w *= 3
    with hit(compiled):
        assert_close(compiled(x), 2 * layer(x, 3 * normal(3, 2)))


def test_a_compiled_step_trains_a_loaded_function():
    (loaded, w), x = stored_layer(loaded_from), normal(3)
    twin = leaf(w.numpy())

    def step(model, optimiser):
        optimiser.zero_grad()
        (model(x) ** 2).sum().backward()
        optimiser.step()

    compiled, own, other = outer(step), sj.optim.SGD(loaded.captured, lr=0.1), sj.optim.SGD([twin], lr=0.1)
    for _ in range(4):
        compiled(loaded, own)
        step(lambda x: layer(x, twin), other)
    assert compiled.hits >= 2
    assert_close(w, twin)


@stored_kinds
def test_a_stored_function_can_be_compiled_traced_and_saved_again(store):
    (stored, w), x = stored_layer(store), leaf(normal(3))
    compiled = outer(stored)
    compiled(x)
    expected = gradient_tower(layer, [x, w], 2)
    for fn in compiled, traced_from(lambda x: stored(x), [x]):
        assert_towers_close(gradient_tower(lambda x, _, fn=fn: fn(x), [x, w], 2), expected)
        again = reloaded(fn)
        assert_towers_close(gradient_tower(lambda x, _, fn=again: fn(x), [x, *again.captured], 2), expected)


@stored_kinds
def test_no_grad_inside_the_outer_function_cuts_the_gradient(store):
    stored = store(lambda x: x**2, [leaf(1.0)])

    def fn(x):
        with sj.no_grad():
            square = stored(x)
        return square * x

    x = leaf(3.0)
    assert sj.grad(outer(fn)(x), [x])[0].item() == 9


@stored_kinds
def test_vmap_batches_the_compiled_stage(store):
    (stored, w), xs = stored_layer(store), leaf(normal(4, 3))
    hits = stored.hits
    tower = gradient_tower(lambda xs, _: func.vmap(stored)(xs), [xs, w], 2)
    assert stored.hits == hits + 1
    assert_towers_close(tower, gradient_tower(lambda xs, w: np.stack([layer(x, w) for x in xs]), [xs, w], 2))


@stored_kinds
def test_nested_vmaps_inside_a_compiled_function(store):
    (stored, w), xs = stored_layer(store), leaf(normal(2, 4, 3))
    expected = gradient_tower(lambda xs, w: np.tanh(xs @ w) * xs.sum(-1, keepdims=True), [xs, w], 2)
    twice = func.vmap(func.vmap(stored))
    assert_towers_close(gradient_tower(lambda xs, _: twice(xs), [xs, w], 2), expected)
    compiled = outer(twice)
    compiled(xs)
    with hit(compiled):
        assert_towers_close(gradient_tower(lambda xs, _: compiled(xs), [xs, w], 2), expected)


@stored_kinds
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_transforms(store, is_compiled):
    cubes, x = store(lambda x: (x**3).sum(), [sj.tensor(normal(3))]), normal(3)
    for transformed, expected in [
        (func.grad(cubes), 3 * x**2),
        (func.jacobian(cubes), 3 * x**2),
        (func.hessian(cubes), np.diag(6 * x)),
        (lambda x: func.jvp(cubes, (x,), (x,))[1], 3 * (x**3).sum()),
        (lambda x: func.vmap(func.grad(cubes))(np.stack([x, 2 * x])), np.stack([3 * x**2, 12 * x**2])),
    ]:
        if is_compiled:
            (transformed := outer(transformed))(x)
            with hit(transformed):
                assert_close(transformed(x), expected)
        else:
            assert_close(transformed(x), expected)


@stored_kinds
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_verify_checks_a_function_that_calls_one(store, dtype):
    stored, _ = stored_layer(store, dtype)
    sj.verify(outer(lambda x: stored(x * x)), [leaf(normal(3), dtype)])


@stored_kinds
def test_to_jax(store):
    jax = pytest.importorskip("jax")
    cubes, x = store(lambda x: (x**3).sum(), [sj.tensor(normal(3))]), normal(3)
    with jax.enable_x64(True):
        assert_close(jax.hessian(sj.interop.to_jax(cubes))(x), np.diag(6 * x))


# Sizes, numbers and signatures


def scaled_mean_step(x, rate):
    return rate**2 * (x[1:] - x[:-1]).sum() / x.shape[0], x.shape[0] * rate


def test_symbolic_sizes_and_run_time_numbers_stay_so_in_the_outer_trace():
    loaded = loaded_from(scaled_mean_step, *[(normal(n), 1 / n) for n in (3, 4, 5, 6)])

    def fn(inner, x, rate):
        mean, count = inner(np.concatenate([x, x[1:]]) ** 2, 2 * rate)
        return mean + count

    compiled = outer(lambda x, rate: fn(loaded, x, rate))
    for n in range(4, 12):
        assert_close(compiled(normal(n), 0.1 * n), fn(scaled_mean_step, normal(n), 0.1 * n))
    assert (compiled.misses, compiled.hits) == (3, 5)
    assert_close(reloaded(compiled)(normal(50), 0.7), fn(scaled_mean_step, normal(50), 0.7))


def test_the_outer_trace_guards_the_comparisons_of_the_inner_one():
    def fn(x):
        return x.sum() if x.shape[0] < 6 else -x.sum()

    loaded = loaded_from(fn, *[[np.ones(n)] for n in (2, 3, 8)])
    compiled = outer(lambda x: loaded(x))
    assert [compiled(np.ones(n)).item() for n in (3, 4, 5, 9, 10, 4)] == [3, 4, 5, -9, -10, 4]
    assert compiled.hits == 3


def test_a_trace_for_fixed_sizes_and_numbers_fixes_them_in_the_outer_trace():
    loaded = loaded_from(lambda x, k: x.sum() * len(x) * len(range(k)), *[(np.ones(n), n) for n in (2, 3, 4)])
    compiled = outer(lambda x, k: loaded(x, k))
    assert [compiled(np.ones(n), n).item() for n in (2, 3, 4, 3)] == [8, 27, 64, 27]
    assert compiled.hits == 1
    for args in (np.ones(5), 5), (np.ones(4), 3):
        with pytest.raises(ValueError, match="has no trace for"):
            compiled(*args)


def test_sizes_that_the_inner_trace_takes_to_be_equal_are_guarded():
    loaded = loaded_from(lambda x, y: x @ y, *[(np.ones(n), np.ones(n)) for n in (2, 3)])
    compiled = outer(lambda x: loaded(x[1:], np.ones(4)))
    with pytest.raises(ValueError, match="has no trace for"):
        compiled(np.ones(4))
    assert compiled(np.ones(5)).item() == 4
    with pytest.raises(ValueError, match="has no trace for"):
        compiled(np.ones(6))


def test_each_call_finds_its_own_signature():
    point = collections.namedtuple("Point", "x y")
    calls = [point(np.ones(2), np.ones(2)), "sum"], [point(np.ones(3, np.float32), 2.0), "product"]
    loaded = loaded_from(lambda p, how: (p.x + p.y if how == "sum" else p.x * p.y).sum(), *calls)
    compiled = outer(lambda a, b: loaded(point(a, a), "sum") + loaded(point(b, 2.0), "product"))
    assert compiled(np.full(2, 5.0), np.full(3, 7, np.float32)).item() == 20 + 42


def test_vmap_with_symbolic_sizes_and_numbers():
    loaded = loaded_from(scaled_mean_step, *[(normal(n), 1 / n) for n in (3, 4, 5, 6)])
    mapped = func.vmap(lambda x: loaded(x, 0.3)[0])
    compiled = outer(mapped)
    for shape in (2, 7), (3, 8), (4, 9):
        xs = normal(*shape)
        for fn in mapped, compiled:
            assert_close(fn(xs), 0.09 * (xs[:, -1] - xs[:, 0]) / shape[1])
    assert compiled.hits == 1


# Effects


def slope(x, w):
    return sj.grad((w * x**3).sum(), [x], create_graph=True)[0]


@stored_kinds
def test_an_inner_gradient_can_be_differentiated_again(store):
    stored, x, w = store(slope, [leaf([1.0, 2.0]), leaf(1.0)]), leaf([2.0, 3.0]), leaf(5.0)
    compiled = outer(lambda x, w: sj.grad(stored(x, w).sum(), [x], create_graph=True)[0])
    compiled(x, w)
    with hit(compiled):
        curvature = compiled(x, w)
    assert curvature.tolist() == [60, 90]
    assert sj.grad(curvature.sum(), [w])[0].item() == 30
    assert func.vmap(stored, (0, None))(leaf([[1.0, 2.0], [3.0, 4.0]]), w).tolist() == [[15, 60], [135, 240]]


def test_an_inner_gradient_is_never_cut_at_the_outer_functions_operands():
    loaded, x = loaded_from(slope, [leaf(1.0), leaf(1.0)]), leaf(2.0)
    with pytest.raises(ValueError, match="through the history"):
        outer(lambda x: loaded(x, 2 * x))(x)
    compiled = outer(lambda x, w: loaded(x, 2 * w))
    assert compiled(x, leaf(1.0)).item() == 24
    for w in x, 2 * x:
        with pytest.raises(ValueError, match="through the history"):
            compiled(x, w)


def test_an_outer_trace_is_not_adapted_where_the_inner_one_could_not_be():
    def overwrite(y, x):
        y[...] = x

    loaded = loaded_from(overwrite, [sj.tensor(0.0), sj.tensor(1.0)])

    def fn(x):
        loaded(y := sj.tensor(0.0), x)
        return y

    with pytest.raises(ValueError, match="gradients that it was traced with"):
        traced_from(fn, [sj.tensor(1.0)])(leaf(1.0))


def test_an_ndarray_argument_of_the_outer_function_serves_for_an_ndarray():
    def derivative(x):
        return sj.grad((x.requires_grad_() ** 3).sum(), [x])[0]

    loaded = loaded_from(derivative, [np.ones(2)])
    assert outer(lambda x: loaded(x))(np.array([1.0, 2.0])).tolist() == [3, 12]
    assert func.vmap(loaded)(np.array([[1.0, 2.0]])).tolist() == [[3, 12]]


def test_making_an_argument_require_grad_is_replayed():
    loaded = loaded_from(lambda x: x.requires_grad_() ** 2, [sj.tensor(1.0)])
    compiled = outer(lambda x: 2 * loaded(x))
    for _ in range(2):
        compiled(x := sj.tensor(3.0)).backward()
        assert x.grad.item() == 12
    assert compiled.hits == 1


def test_updates_and_filled_grads_are_replayed():
    w = leaf(1.0)

    def step(x):
        (w * w * x).backward()
        with sj.no_grad():
            w[...] -= 0.25 * w.grad
        w.grad = None

    loaded = loaded_from(step, [sj.tensor(0.0)])
    compiled = outer(lambda x: [loaded(x), loaded(x)])
    for _ in range(3):
        compiled(sj.tensor(1.0))
    assert (loaded.captured[0].item(), compiled.hits) == (0.5**6, 2)
    with pytest.raises(ValueError, match="under vmap, it"):
        func.vmap(loaded)(np.ones(2))


def test_a_grad_accumulates_across_inlined_calls():
    w = leaf(1.0)
    original = sj.compile(lambda x: (w * x).backward())
    for _ in range(2):
        original(sj.tensor(1.0))
    w.grad = None
    loaded = reloaded(original)
    compiled = outer(lambda x: [loaded(x), loaded(2 * x)])
    for _ in range(3):
        compiled(sj.tensor(1.0))
    assert (loaded.captured[0].grad.item(), compiled.hits) == (9, 1)


def test_a_write_through_a_reshape_is_still_refused_for_a_strided_argument():
    def fn(x):
        x.reshape(-1)[0] = 7

    loaded = loaded_from(fn, [sj.tensor(np.zeros((2, 3)))])
    compiled = outer(lambda x: loaded(x))
    compiled(x := sj.tensor(np.zeros((2, 3))))
    assert x[0, 0].item() == 7
    with pytest.raises(ValueError, match="strided"):
        compiled(sj.tensor(np.zeros((3, 2))).T)


@stored_kinds
def test_a_returned_view_stays_one(store):
    stored = store(lambda x: x[1:], [sj.tensor(np.zeros(3))])

    def fn(x):
        stored(y := 2 * x)[...] = 0
        return y

    assert outer(fn)(np.ones(3)).tolist() == [2, 0, 0]


def test_a_branch_on_data_becomes_a_guard_of_the_outer_function():
    def fn(x):
        return x**2 if x > 1 else -x if x > -1 else x

    loaded = loaded_from(fn, [sj.tensor(2.0)], [sj.tensor(0.5)])
    compiled = outer(lambda x: loaded(x / 2))
    assert [compiled(sj.tensor(x)).item() for x in (6.0, 1.0, 8.0, -1.0)] == [9, -0.5, 16, 0.5]
    assert (compiled.misses, compiled.hits) == (2, 2)
    with pytest.raises(ValueError, match="value that Python asked for"):
        compiled(sj.tensor(-6.0))
    with pytest.raises(ValueError, match="under vmap, it reads a tensor's value"):
        func.vmap(loaded)(np.array([2.0, 0.5]))
    sj.verify(compiled, [leaf(6.0)])


def test_a_branch_sees_what_the_outer_function_has_written():
    gate = sj.tensor(1.0)
    original = sj.compile(lambda x: x if gate > 0 else -x)
    for _ in range(2):
        original(sj.tensor(1.0))
        gate *= -1
    loaded = reloaded(original)

    def fn(x):
        loaded.captured[0][...] *= -1
        return loaded(x)

    compiled = outer(fn)
    assert [compiled(sj.tensor(2.0)).item() for _ in range(4)] == [-2, 2, -2, 2]
    assert compiled.hits == 2


def test_a_traces_draws_are_made_afresh_on_each_hit():
    rng = sj.random.default_rng(0)
    trace = traced_from(lambda x: x + rng.normal(size=2), [np.zeros(2)])
    compiled, expected = outer(lambda x: 2 * trace(x)), 2 * np.random.default_rng(0).normal(size=(4, 2))[1:]
    assert_close(np.stack([compiled(np.zeros(2)) for _ in range(3)]), expected)
    assert compiled.hits == 2
    with pytest.raises(TypeError, match="under vmap, it draws random numbers"):
        func.vmap(trace)(np.zeros((3, 2)))


@pytest.mark.parametrize("is_traceable", [False, True])
def test_a_custom_backward_is_kept(is_traceable):
    class Reversed(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, g):
            return -g

    store, function = (loaded_from, sj.traceable(Reversed)) if is_traceable else (traced_from, Reversed)
    stored, x = store(function.apply, [leaf(1.0)]), leaf(3.0)
    assert sj.grad(outer(lambda x: 2 * stored(x))(x), [x])[0].item() == -2
    inner = outer(lambda x: sj.grad(2 * stored(x), [x])[0])
    assert [inner(x).item(), inner(x).item(), inner.hits] == [-2, -2, 1]
    assert func.vmap(func.grad(stored))(np.ones(2)).tolist() == [-1, -1]


def test_a_trace_may_use_a_tensor_before_it_reads_it_as_a_grad():
    w = leaf(1.0)
    w.grad = grad = sj.tensor(3.0)
    trace, result = sj.trace(lambda x: x * grad + w.grad, [sj.tensor(2.0)])
    assert result.item() == outer(trace)(sj.tensor(2.0)).item() == 9


# The outer function's own guards


def test_the_outer_function_notices_another_loaded_function_but_not_other_calls_of_it():
    inner = [loaded_from(lambda x: 2 * x, [sj.tensor(1.0)])]
    compiled, x = outer(lambda x: inner[0](x) + len(inner[0].captured)), sj.tensor(5.0)
    compiled(x)
    inner[0](leaf(1.0))
    with hit(compiled):
        assert compiled(x).item() == 10
    inner[0] = loaded_from(lambda x: 3 * x, [x])
    assert compiled(x).item() == 15


def test_freezing_a_captured_tensor_is_noticed():
    (loaded, w), x = stored_layer(loaded_from), normal(3)
    compiled = outer(lambda x: loaded(x))
    assert compiled(x).requires_grad
    w.requires_grad_(False)
    assert not compiled(x).requires_grad


def test_a_loaded_module_serves_as_a_layer():
    class Head(sj.nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.scale = body, sj.nn.Parameter(np.array(2.0))

        def forward(self, x):
            return self.scale * self.body(x)

    original = sj.nn.Linear(3, 2)
    x = sj.tensor(normal(4, 3), original.weight.dtype)
    (compiled := sj.compile(original, backend="numpy"))(x)
    head = sj.compile(Head(reloaded(compiled)), backend="numpy")
    for fn in head, head:
        assert_close(fn(x), 2 * original(x), 1e-6)
    assert_close(reloaded(head)(x), 2 * original(x), 1e-6)


def test_a_mask_crosses_into_an_inlined_graph():
    root, x = loaded_from(np.sqrt, [leaf([1.0, 1.0])]), leaf([-1.0, 4.0])
    compiled = outer(lambda x: np.where(x > 0, root(x), 0).sum())
    assert sj.grad(compiled(x), [x])[0].tolist() == [0, 0.25]


@pytest.mark.parametrize("is_traceable", [False, True])
def test_a_custom_function_may_call_one(is_traceable):
    square, double = (loaded_from(fn, [leaf(1.0)]) for fn in (lambda x: x * x, lambda x: 2 * x))

    class Square(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return square(x)

        @staticmethod
        def backward(ctx, g):
            return g * double(ctx.saved_tensors[0])

    function, x = sj.traceable(Square) if is_traceable else Square, leaf(3.0)
    assert derivatives(outer(lambda x: x * function.apply(x))(x), x, 3) == [27, 18, 6]


def test_an_outer_trace_that_inlined_a_plain_graph_adapts_to_other_gradients():
    cube, x = loaded_from(lambda x: x**3, [sj.tensor(1.0)]), leaf(2.0)
    outer_trace = traced_from(lambda x: x * cube(x), [sj.tensor(1.0)])
    for fn in outer_trace, reloaded(outer_trace), outer(outer_trace):
        assert derivatives(fn(x), x, 3) == [32, 48, 48]


def test_a_stopped_gradient_stays_stopped_where_the_inner_trace_returns_its_input():
    stop, x = loaded_from(lambda x: (x.detach() * 1, x * 1), [sj.tensor(1.0)]), leaf(2.0)

    def fn(x):
        stopped, same = stop(x)
        return stopped * same

    for each in outer(fn), traced_from(fn, [sj.tensor(1.0)]):
        assert sj.grad(each(x), [x])[0].item() == 2
