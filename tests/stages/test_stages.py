"""Derived stages and null edges."""

import math

import numpy as np
import pytest
import quick_xla
from harness import (
    all_modes,
    assert_close,
    backends,
    compiled_modes,
    derivatives,
    field,
    hit,
    leaf,
    normal,
    operations,
    stages,
)

import stagejit as sj


@all_modes
def test_every_stage_replays_to_depth_five(jit):
    f = jit(lambda x: np.exp(x) * np.sin(x), nderivs=5)
    for point in (0.3, -1.1):
        x = leaf(point)
        expected = [2 ** (n / 2) * math.exp(point) * math.sin(point + n * math.pi / 4) for n in range(1, 6)]
        assert_close(derivatives(f(x), x, 5), expected)


@compiled_modes
def test_each_stage_runs_on_the_back_end_and_the_sixth_raises(jit):
    f, x = jit(np.sin, nderivs=5), leaf(0.3)
    y = f(x)
    for _ in range(5):
        before = sj.counters().native_calls
        (y,) = sj.grad(y, x, create_graph=True)
        assert sj.counters().native_calls > before
    assert_close(y, math.cos(0.3))
    with pytest.raises(RuntimeError, match="nderivs=6"):
        sj.grad(y, x)


@compiled_modes
@pytest.mark.parametrize(
    ("fn", "expected"),
    [(lambda x, y: (x * y, x + y), [4, -3]), (lambda x, bias: (np.maximum(x + bias, 0),), [1, 0])],
    ids=["product_and_sum", "relu"],
)
def test_stage_one_returns_only_needed_gradients(fn, expected, jit):
    f, x, y = jit(fn), leaf([1.0, 2.0]), sj.tensor([3.0, -4.0])
    assert_close(sj.grad([out.sum() for out in f(x, y)], x)[0], expected)
    assert len(field(stages(f.compiled.graph_for(x, y))[1], "outputs")) == 1


@compiled_modes
def test_an_output_without_gradient_takes_no_cotangent(jit):
    f, x, y = jit(lambda x, y: (x * y, y + y)), leaf(2.0), sj.tensor(3.0)
    product, double = f(x, y)
    assert (product.requires_grad, double.requires_grad) == (True, False)
    assert len(field(stages(f.compiled.graph_for(x, y))[1], "inputs")) == 1
    assert (sj.grad(product, x)[0].item(), double.item()) == (3, 6)


@all_modes
def test_an_unused_input_gets_none(jit):
    f, x, unused = jit(lambda x, unused: x * x), leaf(3.0), leaf(1.0)
    used, absent = sj.grad(f(x, unused), [x, unused], allow_unused=True)
    f(x, unused).backward()
    assert (used.item(), absent, x.grad.item(), unused.grad) == (6, None, 6, None)
    with pytest.raises(RuntimeError, match="allow_unused"):
        sj.grad(f(x, unused), unused)


@all_modes
def test_integers_and_constant_outputs_make_no_edge(jit):
    table, tokens, hidden = leaf(normal(3, 2)), sj.tensor([2, 0, 2]), sj.tensor([1.0, 2.0])
    embedded, state, best = jit(lambda t, i, h: (t[i], h.copy(), t.argmax()))(table, tokens, hidden)
    assert (embedded.requires_grad, state.requires_grad, best.requires_grad) == (True, False, False)
    embedded.sum().backward()
    assert_close(table.grad, [[1, 1], [0, 0], [2, 2]])
    assert (tokens.grad, hidden.grad, state.tolist()) == (None, None, [1, 2])


@all_modes
def test_an_input_returned_unchanged_keeps_its_gradient(jit):
    x = leaf(3.0)
    same, square = jit(lambda x: (x, x * x))(x)
    assert derivatives(same * square, x, 3) == [27, 18, 6]


@backends
@pytest.mark.parametrize("aliased_first", [True, False])
def test_aliased_arguments_share_a_trace(aliased_first, backend):
    f, a, b = sj.compile(lambda p, q: p * p * q, backend=backend), leaf(2.0), leaf(5.0)
    f(a, a if aliased_first else b)
    with hit(f, calls=2):
        same, different = f(a, a), f(a, b)
    assert [same.item(), *derivatives(same, a, 2)] == [8, 12, 12]
    assert [different.item(), *(g.item() for g in sj.grad(different, [a, b]))] == [20, 20, 4]


@all_modes
def test_one_value_twice_and_one_cotangent_twice(jit):
    x, cotangent = leaf(2.0), leaf(5.0)
    outputs = jit(lambda x: (y := x**3, y, x * x))(x)
    (slope,) = sj.grad(outputs, x, [cotangent] * 3, create_graph=True)  # c (6 x² + 2 x)
    assert [slope.item(), *(g.item() for g in sj.grad(slope, [x, cotangent]))] == [140, 130, 28]


@backends
def test_a_cotangent_that_requires_grad_needs_no_retrace(backend):
    f, x, v = sj.compile(lambda x: x**3, backend=backend), leaf(2.0), leaf(5.0)
    sj.grad(f(x), x, sj.tensor(1.0), create_graph=True)
    traces = sj.counters().traces
    with hit(f):
        (slope,) = sj.grad(f(x), x, v * v, create_graph=True)  # 3 x² v²
        assert [g.item() for g in sj.grad(slope, [x, v])] == [300, 120]
    assert sj.counters().traces == traces


@compiled_modes
@pytest.mark.parametrize(("shape", "sums"), [((2, 3), 0), ((3,), 1), ((2, 1), 1)])
def test_only_a_broadcast_puts_a_sum_in_the_backward(shape, sums, jit):
    f, x, y = jit(lambda x, y: x * y), leaf(np.full((2, 3), 2.0)), leaf(np.ones(shape))
    assert_close(sj.grad(f(x, y).sum(), y)[0], np.full(shape, 12 / y.size))
    assert operations(stages(f.compiled.graph_for(x, y))[1]).count("sum") == sums


@all_modes
@pytest.mark.parametrize("kept", [3, 2, 1])
def test_a_second_order_check_that_mixes_stages(kept, jit):
    jax = pytest.importorskip("jax")

    def model(xp, x, y):
        hidden = xp.tanh(x * y)
        return hidden * x, xp.exp(hidden) + y, (x @ y) * hidden

    def weighted(values):
        return sum(math.log(i + 2) * value.sum() for i, value in enumerate(values))

    def first_loss(x, y):
        return weighted(model(jax.numpy, x, y)[:kept])

    def second_loss(x, y):
        return first_loss(x, y) * weighted(jax.grad(first_loss, (0, 1))(x, y))

    arrays = normal(3), normal(3, seed=1)
    with jax.enable_x64():
        expected = jax.jit(jax.grad(second_loss, (0, 1)), compiler_options=quick_xla.OPTIONS)(*arrays)
    inputs = list(map(leaf, arrays))
    loss = weighted(jit(lambda x, y: model(np, x, y), nderivs=2)(*inputs)[:kept])
    for pair in zip(sj.grad(loss * weighted(sj.grad(loss, inputs, create_graph=True)), inputs), expected):
        assert_close(*pair)


@all_modes
def test_a_saved_output_is_differentiable(jit):
    x = leaf(4.0)
    assert_close(derivatives(jit(np.sqrt)(x), x, 3), [1 / 4, -1 / 32, 3 / 256])


@all_modes
def test_create_graph_is_kept(jit):
    x, w = leaf(3.0), leaf(2.0)
    (slope,) = sj.grad(jit(lambda w, x: w * x)(w, x), x, create_graph=True)
    assert sj.grad((slope - 5) ** 2 + w, w)[0].item() == -5


def inner_gradient(x, u):
    return sj.grad(x * u, x)[0]


@all_modes
def test_inner_gradient_of_unrelated_and_of_identical_inputs(jit):
    f, x = jit(inner_gradient), leaf(2.0)
    assert [f(x, leaf(4.0)).item(), f(x, x).item(), f(x, leaf(7.0)).item()] == [4, 4, 7]


@backends
@pytest.mark.parametrize("traced_before", [True, False])
def test_inner_gradient_of_related_inputs_falls_back_and_says_so(traced_before, backend):
    f, x = sj.compile(inner_gradient, backend=backend), leaf(2.0)
    if traced_before:
        assert f(x, leaf(4.0)).item() == 4
    assert f(x, x**2).item() == inner_gradient(x, x**2).item() == 12
    assert "fallback to eager" in f.jit_debug_info()
    assert f(x, x).item() == 4


@all_modes
def test_a_whole_training_step_is_one_call(jit):
    w = leaf(1.0)

    def step(points):
        x = points.detach().requires_grad_()
        (slope,) = sj.grad((w * x**2).sum(), x, create_graph=True)
        (gradient,) = sj.grad((slope**2).sum(), w)  # 8 w Σ x²
        with sj.no_grad():
            w[...] -= gradient / 80
        return gradient

    run = jit(step)
    assert [run(sj.tensor([1.0, 2.0])).item() for _ in range(3)] == [40, 20, 10]
    assert (w.item(), w.is_leaf) == (0.125, True)


@all_modes
def test_gradient_by_one_output_of_another(jit):
    h, y = jit(lambda x: (h := x**2, h**3))(leaf(2.0))
    assert derivatives(h + y, h, 2) == [49, 24]


@all_modes
def test_a_stop_survives_the_passes(jit):
    x = leaf(3.0)
    assert derivatives(jit(lambda x: x * x.detach() + x * x)(x), x, 2) == [9, 2]


@all_modes
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, y: np.concatenate([x, y])[:2] * 2, (1,)),
        (lambda x, y: 2 * x + y.sum(), (0,)),
        (lambda x, y: 2 * x + (y @ y.T)[0], (2, 0)),
    ],
    ids=["sliced_away", "empty_sum", "empty_product"],
)
def test_a_pass_keeps_an_edge_whose_gradient_is_zero(fn, shape, jit):
    x, y = leaf([1.0, 2.0]), leaf(np.ones(shape))
    by_x, by_y = sj.grad(jit(fn)(x, y).sum(), [x, y])
    assert_close(by_x, [2, 2])
    assert_close(by_y, np.zeros(shape))


@all_modes
def test_an_absent_cotangent_is_not_zeros(jit):
    x = leaf(3.0)
    square, _root = jit(lambda x: (x**2, np.sqrt(x - 3)))(x)
    assert derivatives(square, x, 2) == [6, 2]


@all_modes
def test_a_recomputed_value_meets_its_equality_mask(jit):
    arrays = [np.random.default_rng(n).uniform(-1, 1, n).astype(np.float32) for n in range(1, 41)]
    inputs = [leaf(x, np.float32) for x in arrays]
    gradients = sj.grad(jit(lambda xs: [np.max(np.sin(x)) for x in xs])(inputs), inputs)
    assert_close([(g.numpy() / np.cos(x)).sum() for g, x in zip(gradients, arrays)], np.ones(40), 1e-5)


@all_modes
def test_calls_share_no_buffer(jit):
    f, inputs = jit(lambda x: x**3), [leaf(x) for x in (1.0, 2.0, 3.0)]
    outputs = list(map(f, inputs))
    found = [[y.item(), *derivatives(y, x, 2)] for x, y in zip(inputs, outputs)]
    assert found == [[1, 3, 6], [8, 12, 12], [27, 27, 18]]


@all_modes
@pytest.mark.parametrize("captured", [False, True])
def test_a_source_array_may_change_before_backward(captured, jit):
    w, a = leaf(1.0), np.array([2.0])
    y = jit(lambda w: np.sum((w * a) ** 2))(w) if captured else jit(lambda w, a: np.sum((w * a) ** 2))(w, a)
    a[0] = 10
    assert sj.grad(y, w)[0].item() == 8
