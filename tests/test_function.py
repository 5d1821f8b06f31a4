"""`sj.Function`, on the tape and as an opaque node of a compiled function."""

import numpy as np
import pytest
from harness import all_modes, assert_close, assert_gradients_match_differences, derivatives, leaf, normal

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
