"""`jvp` by forward mode: the orders that it uses, its masks, and when it transposes a backward pass instead."""

import numpy as np
import pytest
from extras import needs
from harness import all_modes, assert_close, backends, compiled_modes, hit, leaf, normal, on_hits

import stagejit as sj
from stagejit.errors import DerivativeOrderError, GradientError
from stagejit.func import grad, jacfwd, jet, jvp, vmap

X, V = np.array([0.3, -1.2, 2.0]), np.array([1.0, -2.0, 0.5])


def along(fn, direction=V):
    return lambda x: jvp(fn, (x,), (direction,))[1]


def wave(x):
    return np.sin(x) * x


def wave_derivative(x, order):
    return x * np.sin(x + order * np.pi / 2) + order * np.sin(x + (order - 1) * np.pi / 2)


@backends
@pytest.mark.parametrize("order", [1, 2, 3])
def test_each_jvp_uses_one_order(backend, order):
    fn = on_hits(wave, backend, nderivs=order)
    for _ in range(order):
        fn = along(fn)
    assert_close(fn(X), wave_derivative(X, order) * V**order)
    with pytest.raises(DerivativeOrderError, match=f"nderivs={order}, and is being differentiated {order + 1} time"):
        along(fn)(X)


@backends
def test_a_forward_stage_is_compiled_and_listed(backend):
    compiled = sj.compile(wave, nderivs=1, backend=backend)
    along(compiled)(X)
    before = sj.counters().native_calls
    with hit(compiled):
        along(compiled)(X)
    assert sj.counters().native_calls == before + 2
    assert "stage 1 (tangents of inputs [0], for outputs [0])" in str(compiled.jit_debug_info())


@compiled_modes
def test_a_tangent_is_differentiated_by_the_primal_the_direction_and_a_weight(jit):
    x, v, w = leaf(X), leaf(V), leaf(1.5)
    fn = jit(lambda x, w: np.sin(w * x), nderivs=2)
    by_x, by_v, by_w = sj.grad(along(lambda x: fn(x, w), v)(x).sum(), [x, v, w])
    assert_close(by_x, -(1.5**2) * np.sin(1.5 * X) * V)
    assert_close(by_v, 1.5 * np.cos(1.5 * X))
    assert_close(by_w, np.sum(V * (np.cos(1.5 * X) - 1.5 * X * np.sin(1.5 * X))))


@compiled_modes
def test_forward_over_reverse_uses_two_orders(jit):
    fn = jit(lambda x: wave(x).sum(), nderivs=2)
    assert_close(along(grad(fn))(X), wave_derivative(X, 2) * V)


@backends
def test_a_value_that_is_saved_only_for_a_comparison_needs_no_tangent(backend):
    """The first stage saves `sinh(x)` for the condition, and nothing from which its tangent could be computed."""
    fn = sj.compile(lambda x, y: np.where(np.sinh(x) > y, x * x * x, 0), backend=backend)
    expected = np.where(np.sinh(X) > normal(5, 3), 6 * X * V * V, 0)
    assert_close(along(along(lambda x: fn(x, normal(5, 3))))(X), expected)


@backends
def test_a_forward_stage_is_batched(backend):
    fn = sj.compile(wave, nderivs=1, backend=backend)
    xs, vs = normal(4, 3), normal(4, 3, seed=1)
    assert_close(vmap(lambda x, v: along(fn, v)(x))(xs, vs), wave_derivative(xs, 1) * vs)
    assert_close(vmap(lambda v: along(fn, v)(X))(vs), wave_derivative(X, 1) * vs)
    assert_close(along(vmap(fn), vs)(xs), wave_derivative(xs, 1) * vs)
    assert_close(jacfwd(fn)(X), np.diag(wave_derivative(X, 1)))
    assert "under vmap" in str(fn.jit_debug_info())


@backends
def test_a_forward_stage_serves_every_size(backend):
    fn = sj.compile(lambda x: wave(x).mean(), nderivs=1, backend=backend)
    for size in range(2, 7):
        x, v = normal(size), normal(size, seed=1)
        assert_close(along(fn, v)(x), np.mean(wave_derivative(x, 1) * v))
    assert fn.misses < 5


# Each is the identity where x is positive, and 0 elsewhere.
SELECTIONS = {
    "maximum": lambda x: np.maximum(x, 0),
    "minimum": lambda x: -np.minimum(-x, 0),
    "where": lambda x: np.where(x > 0, x, 0),
    "clip": lambda x: np.clip(x, 0, 100),
    "max": lambda x: np.stack([np.maximum(x, 0), np.maximum(x, 0) / 2]).max(0),
    "moved": lambda x: np.maximum(x, 0)[::-1][[2, 1, 0]][:, None].sum(1),
    "scaled": lambda x: np.maximum(x, 0) * np.ones(3),
}


@all_modes
@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("compiled_part", ["selection", "root", "both", "all"])
def test_an_infinite_slope_after_a_selection_gives_no_nan(jit, select, compiled_part):
    x = np.array([4.0, -1.0, 1.0])
    first = jit(select) if compiled_part in ("selection", "both") else select
    second = jit(lambda x: np.sqrt(x)) if compiled_part in ("root", "both") else np.sqrt

    def fn(x):
        return second(first(x))

    def derivatives(x):
        by_jet = jet(fn, (x,), ([V, 0 * V],))[1]
        return along(fn)(x), by_jet[0], along(along(fn))(x), by_jet[1], grad(lambda x: along(fn)(x).sum())(x) * V

    found = (jit(derivatives) if compiled_part == "all" else derivatives)(x)
    for value, expected in zip(found, [[0.25, 0, 0.25]] * 2 + [[-1 / 32, 0, -1 / 16]] * 3, strict=True):
        assert_close(value, expected)


@all_modes
@np.errstate(invalid="ignore")
def test_a_nan_in_the_unselected_branch_stays_out_and_a_selected_one_stays_in(jit):
    fn, x = jit(lambda x: np.where(x > -2, np.sqrt(x), 0)), np.array([4.0, -3.0, -1.0])
    assert_close(along(fn)(x), [0.25, 0, np.nan])
    assert_close(along(along(fn))(x), [-1 / 32, 0, np.nan])


@all_modes
def test_a_step_function_and_a_detached_value_have_no_tangent(jit):
    fn = jit(lambda x: np.sqrt(np.floor(abs(x))) + x.detach())
    assert_close(along(fn)(X), np.zeros(3))
    with pytest.raises(GradientError, match="strict"):
        jvp(fn, (X,), (V,), strict=True)


@compiled_modes
def test_eigenvalues_use_one_order(jit):
    fn = jit(lambda x: np.linalg.eigvalsh(np.diag(x)), nderivs=1)
    assert_close(along(fn)(X), V[[1, 0, 2]])


@needs("jax")
def test_tangents_follow_their_values_from_device_to_device():
    x, v = (sj.tensor(each, np.float32) for each in (X, V))
    root = sj.compile(lambda x: np.sqrt(np.maximum(x, 0)), nderivs=2)
    _, found = jet(lambda x: root(x.to("jax")), (x,), ([v, 0 * v],))
    assert [term.device for term in found] == ["jax", "jax"]
    assert_close(found[0].to("cpu"), np.where(X > 0, V / 2 / abs(X) ** 0.5, 0), 1e-5)
    assert_close(found[1].to("cpu"), np.where(X > 0, -V * V / 4 / abs(X) ** 1.5, 0), 1e-5)
    assert_close(jacfwd(lambda x: root(x.to("jax")).to("cpu"))(x) @ v, found[0].to("cpu"), 1e-5)


def cube_function(decorate):
    @decorate
    class Cube(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return g * 3 * ctx.saved_tensors[0] ** 2

    return lambda x: Cube.apply(x)


@compiled_modes
def test_a_traceable_function_in_compiled_code_uses_one_order(jit):
    assert_close(along(jit(cube_function(sj.traceable), nderivs=1))(X), 3 * X**2 * V)


@backends
def test_an_opaque_function_is_transposed_and_the_report_says_so(backend):
    cube = cube_function(lambda cls: cls)
    fn = sj.compile(cube, backend=backend)
    assert_close(along(fn)(X), 3 * X**2 * V)
    assert "has no forward mode, so its backward was transposed: the backward of Cube" in str(fn.jit_debug_info())
    with pytest.raises(DerivativeOrderError):
        along(sj.compile(cube, nderivs=1, backend=backend))(X)


@compiled_modes
def test_a_function_that_the_tangent_does_not_pass_costs_no_order(jit):
    cube, w = cube_function(lambda cls: cls), leaf(2.0)
    fn = jit(lambda x, w: x * cube(w), nderivs=1)
    assert_close(along(lambda x: fn(x, cube(w)))(X), 512 * V)


@all_modes
def test_values_that_a_backward_pass_has_freed_are_refused(jit):
    square = jit(lambda x: x * x)

    def fn(x):
        sj.grad((y := square(x)).sum(), [x])
        return y

    with pytest.raises(GradientError, match="freed"):
        along(fn)(X)


@all_modes
def test_a_backward_that_detaches_its_cotangent_is_refused(jit):
    @sj.traceable
    class Cube(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return 3 * ctx.saved_tensors[0] ** 2 * g.detach()

    fn = jit(lambda x: Cube.apply(x) + x)
    assert_close(grad(lambda x: fn(x).sum())(X), 3 * X**2 + 1)
    with pytest.raises(GradientError, match=r"jvp needs .*Cube"):
        along(fn)(X)
