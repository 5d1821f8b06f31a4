"""`sj.Function`, on the tape as an opaque node, and traced through."""

import io

import numpy as np
import pytest
from harness import (
    all_modes,
    assert_close,
    assert_gradients_match_differences,
    backends,
    compiled_modes,
    derivatives,
    hit,
    leaf,
    normal,
    operations,
)

import stagejit as sj


class Cube(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.numpy() ** 3

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * g * x * x


class Exp(sj.Function):
    @staticmethod
    def forward(ctx, x):
        y = np.exp(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class ProductAndSine(sj.Function):
    @staticmethod
    def forward(ctx, x, scale, y):
        ctx.scale = scale
        ctx.save_for_backward(x, y)
        return scale * x * y, np.sin(x)

    @staticmethod
    def backward(ctx, product, sine):
        x, y = ctx.saved_tensors
        return product * ctx.scale * y + sine * np.cos(x), None, product * ctx.scale * x


def function_with(backward, forward=lambda ctx, x: x * 1):
    return type("Custom", (sj.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


@all_modes
def test_a_saved_input_differentiates_to_third_order(jit):
    f = jit(lambda x: Cube.apply(2 * x) * x)  # 8 x⁴
    for point in (1.0, 2.0):
        x = leaf(point)
        assert derivatives(f(x), x, 3) == [32 * point**3, 96 * point**2, 192 * point]


@all_modes
def test_a_saved_output_differentiates_to_third_order(jit):
    x = leaf(0.5)
    assert_close(derivatives(jit(lambda x: Exp.apply(2 * x))(x), x, 3), np.e * np.array([2, 4, 8]))


@all_modes
@pytest.mark.parametrize("used", [slice(0, 2), slice(0, 1), slice(1, 2)])
def test_several_inputs_and_outputs(used, jit):
    f = jit(lambda x, y: ProductAndSine.apply(np.tanh(x), 1.5, y))
    assert_gradients_match_differences(lambda x, y: f(x, y)[used], [normal(2, 3), normal(3)])


@all_modes
def test_the_users_backward_replaces_the_true_one(jit):
    straight_through, x = function_with(lambda ctx, g: g, lambda ctx, x: np.floor(x)), leaf(2.5)
    y = jit(lambda x: straight_through.apply(x) ** 2)(x)
    assert [y.item(), *derivatives(y, x, 2)] == [4, 4, 2]


@all_modes
def test_an_inner_gradient_passes_through_it(jit):
    x = leaf(2.0)
    slope = jit(lambda x: sj.grad(Cube.apply(x), x, create_graph=True)[0])(x)
    assert [slope.item(), *derivatives(slope, x, 2)] == [12, 12, 6]


@all_modes
def test_it_runs_on_every_call_and_is_never_merged(jit):
    calls = []
    counted = function_with(lambda ctx, g: g, lambda ctx, x: calls.append(x.item()) or x * 1)
    f = jit(lambda x: counted.apply(x) + counted.apply(x))
    f(leaf(1.0))
    calls.clear()
    f(leaf(2.0)).backward()
    assert calls == [2, 2]


@all_modes
def test_none_is_an_absent_gradient(jit):
    blocked, x = function_with(lambda ctx, g: None), leaf(2.0)
    assert sj.grad(jit(lambda x: blocked.apply(x) * x)(x), x)[0].item() == 2


@all_modes
@pytest.mark.parametrize(
    ("backward", "message"), [(lambda ctx, g: (g, g), "2 gradients for 1"), (lambda ctx, g: g[:2], "shape")]
)
def test_a_malformed_backward_is_named(backward, message, jit):
    custom = function_with(backward)
    with pytest.raises(RuntimeError, match=f"Custom.backward returned.*{message}"):
        jit(lambda x: custom.apply(x))(leaf(np.ones(3))).sum().backward()


@all_modes
def test_an_error_in_forward_leaves_the_function_usable(jit):
    root = function_with(lambda ctx, g: g, lambda ctx, x: 1 / x.item())
    f = jit(lambda x: root.apply(x) * 2)
    assert f(leaf(1.0)).item() == 2
    with pytest.raises(ZeroDivisionError):
        f(leaf(0.0))
    assert f(leaf(4.0)).item() == 0.5


def test_methods_must_be_static():
    class Bound(sj.Function):
        def forward(self, x):
            return x

    with pytest.raises(TypeError, match=r"Bound\.forward"):
        Bound.apply(leaf(1.0))
    with pytest.raises(TypeError, match=r"Bound\.forward"):
        sj.traceable(Bound)


def traceable_with(backward, forward=lambda ctx, x: x * 1):
    return sj.traceable(function_with(backward, forward))


TracedExp = sj.traceable(type("TracedExp", (Exp,), {}))
TracedProductAndSine = sj.traceable(type("TracedProductAndSine", (ProductAndSine,), {}))
StraightThrough = traceable_with(lambda ctx, g: g, lambda ctx, x: np.floor(x))
Reversal = traceable_with(lambda ctx, g: -g, lambda ctx, x: x)
# The value of x², with the slope of x³.
Steeper = traceable_with(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2, lambda ctx, x: ctx.save_for_backward(x) or x * x
)


@all_modes
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: TracedExp.apply(2 * x), np.exp(5) * np.array([1, 2, 4, 8])),
        (lambda x: StraightThrough.apply(x) ** 3, [8, 12, 12, 6]),
        (lambda x: Reversal.apply(x) ** 3, [15.625, -18.75, 15, -6]),
        (lambda x: Steeper.apply(x), [6.25, 18.75, 15, 6]),
        (lambda x: Steeper.apply(x.detach()) * x, [15.625, 6.25, 0, 0]),
        (lambda x: sj.grad(Steeper.apply(x), x, create_graph=True)[0], [18.75, 15, 6, 0]),
        (lambda x: sj.grad(Steeper.apply(x), x)[0] * x, [46.875, 18.75, 0, 0]),
        (lambda x: sj.grad(TracedExp.apply(x), x, create_graph=True)[0], [np.exp(2.5)] * 4),
        (lambda x: sj.grad(StraightThrough.apply(x) ** 3, x, create_graph=True)[0], [12, 12, 6, 0]),
    ],
)
def test_a_traceable_backward_defines_every_order(fn, expected, jit):
    x = leaf(2.5)
    y = jit(fn)(x)
    assert_close([y.item(), *derivatives(y, x, 3)], expected)


@all_modes
@pytest.mark.parametrize("used", [slice(0, 2), slice(0, 1), slice(1, 2)])
def test_a_traceable_function_with_several_inputs_and_outputs(used, jit):
    f = jit(lambda x, y: TracedProductAndSine.apply(np.tanh(x), 1.5, y))
    assert_gradients_match_differences(lambda x, y: f(x, y)[used], [normal(2, 3), normal(3)])


@compiled_modes
def test_a_traceable_function_runs_no_python_in_any_stage(jit):
    calls = []
    counted = traceable_with(lambda ctx, g: calls.append("backward") or 2 * g, lambda ctx, x: calls.append("") or x)
    f, x = jit(lambda x: counted.apply(x) ** 3, nderivs=3), leaf(1.0)
    assert not {"opaque", "custom_gradient"} & set(operations(f.compiled.graph_for(x)))
    traced = len(calls)
    assert derivatives(f(x), x, 3) == [6, 24, 48]
    assert len(calls) == traced == 2


@all_modes
def test_a_traceable_backward_may_apply_its_own_function(jit):
    @sj.traceable
    class Negated(sj.Function):
        @staticmethod
        def forward(ctx, x):
            return -x

        @staticmethod
        def backward(ctx, g):
            return Negated.apply(g)

    x = leaf(1.0)
    assert_close(derivatives(jit(lambda x: np.exp(Negated.apply(x)))(x), x, 6), np.array([-1, 1] * 3) / np.e)


@backends
def test_a_traceable_function_serves_every_size(backend):
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    total = traceable_with(lambda ctx, g: np.broadcast_to(g, ctx.shape) / ctx.shape[0], forward)
    f = sj.compile(lambda x: total.apply(x) ** 2, backend=backend)
    f(leaf(np.ones(2))), f(leaf(np.ones(3)))
    for size in (4, 9):
        x = leaf(np.ones(size))
        with hit(f):
            (slope,) = sj.grad(f(x), x, create_graph=True)
        assert_close(slope, np.full(size, 2.0))
        assert_close(sj.grad(slope.sum(), x)[0], np.full(size, 2 / size))


@backends
def test_what_a_traceable_backward_captures_is_never_stale(backend):
    weight, factor, x = leaf(2.0), [1.0], leaf(1.0)
    scaled = traceable_with(lambda ctx, g: g * weight * factor[0])
    f = sj.compile(lambda x: scaled.apply(x), backend=backend)
    for value, factor[0] in [(2.0, 1.0), (3.0, 1.0), (3.0, 5.0)]:
        with sj.no_grad():
            weight[...] = value
        f(x)
        with hit(f):
            (slope,) = sj.grad(f(x), x, create_graph=True)
        assert (slope.item(), sj.grad(slope, weight)[0].item()) == (value * factor[0], factor[0])


def test_a_branch_beside_a_traceable_function_is_guarded():
    f = sj.compile(lambda x: Steeper.apply(x) if x > 0 else -x)
    f(leaf(1.0))
    with hit(f):
        x = leaf(2.0)
        assert derivatives(f(x), x, 1) == [12]


def test_verify_judges_a_traceable_backward():
    assert "2" in str(sj.verify(lambda x: TracedExp.apply(x) * x, (leaf(normal(3)),)))
    with pytest.raises(sj.VerificationError):
        sj.verify(lambda x: Steeper.apply(x), (leaf(normal(3)),))


def test_a_backward_that_cannot_be_traced_is_named():
    seen = sj.tensor(0.0)
    branching = traceable_with(lambda ctx, g: g if g > 0 else -g)
    writing = traceable_with(lambda ctx, g: seen.__iadd__(g.detach()) * g)
    for custom, message in [(branching, "reads a cotangent"), (writing, "updates a tensor")]:
        with pytest.raises(RuntimeError, match=f"Custom.backward {message}"):
            sj.compile(lambda x, custom=custom: custom.apply(x))(leaf(1.0))
    assert seen.item() == 0


class ExpInPlace(Exp):
    @staticmethod
    def forward(ctx, x):
        x[...] = np.exp(x)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x


def exp_of_the_first(function):
    def fn(x):
        y = x * np.array([2.0, 3.0])
        function.apply(y[:1])
        return y.sum()

    return fn


def test_a_dirty_input_becomes_the_output():
    x = leaf(0.5)
    y = 2 * x
    assert ExpInPlace.apply(y) is y
    assert_close(derivatives(y, x, 3), np.e * np.array([2, 4, 8]))
    with pytest.raises(RuntimeError, match="leaf tensor"):
        ExpInPlace.apply(x)


@all_modes
def test_a_traceable_function_may_write_to_a_view(jit):
    x, function = leaf(0.5), sj.traceable(type("Traced", (ExpInPlace,), {}))
    assert_close(derivatives(jit(exp_of_the_first(function))(x), x, 3), [2 * np.e + 3, 4 * np.e, 8 * np.e])


def test_an_opaque_write_is_refused_even_if_its_result_is_unused():
    with pytest.raises(NotImplementedError, match="inplace ExpInPlace not supported"):
        sj.compile(exp_of_the_first(ExpInPlace))(leaf(0.5))


def test_a_write_must_be_declared_and_returned():
    with pytest.raises(NotImplementedError, match=r"inplace Custom not supported.*mark_dirty"):
        function_with(lambda ctx, g: g, lambda ctx, x: x.__iadd__(1)).apply(leaf(1.0) * 1)
    with pytest.raises(RuntimeError, match=r"Custom\.forward may mark as dirty only"):
        function_with(lambda ctx, g: g, lambda ctx, x: ctx.mark_dirty(x) or x * 1).apply(leaf(1.0) * 1)


def test_a_traceable_function_is_saved_with_its_backward():
    f, buffer, x = sj.compile(lambda x: Steeper.apply(x)), io.BytesIO(), leaf(2.5)
    f(leaf(1.0))
    sj.save(f, buffer)
    loaded = sj.load(io.BytesIO(buffer.getvalue()))
    with hit(loaded):
        assert derivatives(loaded(x), x, 3) == [18.75, 15, 6]


def keeps_its_input_as_an_attribute(ctx, x):
    ctx.kept = x
    return x * x


def keeps_a_constant(ctx, x):
    ctx.kept = 1 * x  # made under `no_grad`, so the gradient has no slope of its own
    return x * x


def differentiates_again(ctx, g):
    return sj.grad(ctx.kept**2, ctx.kept, g, create_graph=True)


@all_modes
@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (keeps_its_input_as_an_attribute, lambda ctx, g: 2 * g * ctx.kept, [6, 2, 0]),
        (keeps_its_input_as_an_attribute, differentiates_again, [6, 2, 0]),
        (keeps_its_input_as_an_attribute, lambda ctx, g: g * Cube.apply(ctx.kept), [27, 27, 18]),
        pytest.param(
            keeps_a_constant,
            lambda ctx, g: 2 * g * ctx.kept,
            [6, 0, 0],
            marks=pytest.mark.filterwarnings("ignore:.*uses ctx.kept"),
        ),
        (keeps_a_constant, lambda ctx, g: np.clip(g, -0.5, 0.5), [0.5, 0, 0]),
    ],
)
def test_the_ways_of_writing_a_traceable_backward(forward, backward, expected, jit):
    custom, x = traceable_with(backward, forward), leaf(3.0)
    assert derivatives(jit(lambda x: custom.apply(x))(x), x, 3) == expected
