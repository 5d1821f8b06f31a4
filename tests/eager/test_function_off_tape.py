"""A higher derivative through a `Function`'s backward is right, or warns and names the `Function`."""

import io
import math
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from harness import all_modes, derivatives, hit, leaf
from scipy.optimize import brentq

import stagejit as sj
from stagejit.func import grad, hessian, jvp, vmap

pytestmark = pytest.mark.filterwarnings("error")


def function(forward, backward, is_traceable=False):
    made = type("CubeRoot", (sj.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})
    return (sj.traceable(made) if is_traceable else made).apply


def solved(a):
    return brentq(lambda u: u**3 - a.item(), 0, 10)


def keeping(make, returned=lambda kept: kept):
    def forward(ctx, a):
        ctx.u = make(a)
        return returned(ctx.u)

    return forward


def saving(make, returned=lambda kept: kept):
    def forward(ctx, a):
        ctx.save_for_backward(kept := make(a))
        return returned(kept)

    return forward


def from_attribute(ctx, g):
    return g / (3 * ctx.u**2)


def from_saved(ctx, g):
    return g / (3 * ctx.saved_tensors[0] ** 2)


def closure(value):
    return lambda: value


@dataclass(slots=True)
class Slotted:
    root: sj.Tensor


def as_tensor(a):
    return sj.tensor(solved(a))


INCOMPLETE = {
    "float": (function(keeping(solved), from_attribute), "ctx.u"),
    "ndarray": (function(keeping(lambda a: np.cbrt(a.numpy())), from_attribute), "ctx.u"),
    "tensor": (function(keeping(np.cbrt, np.copy), from_attribute), "ctx.u"),
    "traceable": (function(keeping(np.cbrt, np.copy), from_attribute, is_traceable=True), "ctx.u"),
    "nested": (function(keeping(lambda a: [solved(a)], min), lambda ctx, g: g / (3 * ctx.u[0] ** 2)), "ctx.u"),
    "closure": (
        function(keeping(lambda a: solved(a).__mul__, lambda times: times(1)), lambda ctx, g: g / (3 * ctx.u(1) ** 2)),
        "ctx.u",
    ),
    "tensor_in_closure": (
        function(keeping(lambda a: closure(np.cbrt(a)), lambda get: +get()), lambda ctx, g: g / (3 * ctx.u() ** 2)),
        "ctx.u",
    ),
    "tensor_in_object": (
        function(
            keeping(lambda a: SimpleNamespace(root=np.cbrt(a)), lambda kept: +kept.root),
            lambda ctx, g: g / (3 * ctx.u.root**2),
        ),
        "ctx.u",
    ),
    "tensor_in_slot": (
        function(
            keeping(lambda a: Slotted(np.cbrt(a)), lambda kept: +kept.root), lambda ctx, g: g / (3 * ctx.u.root**2)
        ),
        "ctx.u",
    ),
    "tensor_in_deque": (
        function(keeping(lambda a: deque([np.cbrt(a)]), lambda kept: +kept[0]), lambda ctx, g: g / (3 * ctx.u[0] ** 2)),
        "ctx.u",
    ),
    "tensor_of_number": (function(keeping(lambda a: 1.0 * as_tensor(a), np.copy), from_attribute), "ctx.u"),
    "inner_function": (
        function(keeping(function(lambda _, a: solved(a), from_saved), np.copy), from_attribute),
        "ctx.u",
    ),
    "inner_compiled": (function(keeping(sj.compile(np.cbrt), np.copy), from_attribute), "ctx.u"),
    "saved": (function(saving(np.cbrt, np.copy), from_saved), "an intermediate value"),
    "item": (function(saving(as_tensor), lambda ctx, g: g / (3 * ctx.saved_tensors[0].item() ** 2)), "a tensor as a"),
    "input": (
        function(keeping(lambda a: a, np.cbrt), lambda ctx, g: g / (3 * np.cbrt(ctx.u.numpy()) ** 2)),
        "a tensor as a",
    ),
    "detached": (
        function(saving(as_tensor), lambda ctx, g: g / (3 * ctx.saved_tensors[0].detach().numpy() ** 2)),
        "a tensor as a",
    ),
}
COMPLETE = {
    "saved": function(saving(as_tensor), from_saved),
    "kept": function(keeping(as_tensor), from_attribute),
    "kept_traceable": function(keeping(np.cbrt), from_attribute, is_traceable=True),
}
SECOND_DERIVATIVES = {
    "grad": lambda f: grad(grad(f))(8.0),
    "hessian": lambda f: hessian(f)(8.0),
    "grad_of_jvp": lambda f: grad(lambda a: jvp(f, (a,), (1.0,))[1])(8.0),
    "tape": lambda f: derivatives(f(a := leaf(8.0)), a, 2)[1],
    "compiled_forward": lambda f: derivatives(sj.compile(f)(a := leaf(8.0)), a, 2)[1],
    "compiled_gradient": lambda f: derivatives(sj.compile(grad(f))(a := leaf(8.0)), a, 1)[0],
    "compiled_whole": lambda f: sj.compile(grad(grad(f)))(np.array(8.0)).item(),
    "vmap_outside": lambda f: vmap(grad(grad(f)))(np.full(2, 8.0))[0],
    "vmap_between": lambda f: grad(lambda a: vmap(grad(f))(a).sum())(np.full(2, 8.0))[0],
    "vmap_inside": lambda f: hessian(lambda a: vmap(f)(a).sum())(np.full(2, 8.0))[0, 0],
}


@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
@pytest.mark.parametrize("kind", INCOMPLETE)
def test_a_second_derivative_that_lacks_terms_warns(kind, way):
    root, what = INCOMPLETE[kind]
    what = "" if way == "vmap_inside" else what  # the batched call saves each tensor that is on the context
    with pytest.warns(RuntimeWarning, match=rf"CubeRoot\.backward uses {what}"):
        SECOND_DERIVATIVES[way](root)


@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
@pytest.mark.parametrize("kind", COMPLETE)
def test_an_output_that_is_saved_or_kept_as_a_tensor_has_its_gradient(kind, way):
    assert SECOND_DERIVATIVES[way](COMPLETE[kind]) == pytest.approx(-1 / 144)


@all_modes
@pytest.mark.parametrize("kind", INCOMPLETE)
def test_first_derivatives_are_right_and_silent_even_if_they_are_recorded(kind, jit):
    root, a = jit(INCOMPLETE[kind][0]), leaf(8.0)
    assert derivatives(root(a), a, 1) == [pytest.approx(1 / 12)]
    assert jvp(root, (a,), (6.0,))[1].item() == pytest.approx(0.5)


def test_a_gradient_by_what_only_the_cotangent_depends_on_is_silent():
    a, w = leaf(8.0), leaf(3.0)
    (slope,) = sj.grad(w * INCOMPLETE["float"][0](a), [a], create_graph=True)
    assert sj.grad(slope, [w])[0].item() == pytest.approx(1 / 12)


@all_modes
def test_arguments_literals_masks_and_unread_values_on_the_context_are_silent(jit):
    class Rectified(sj.Function):
        @staticmethod
        def forward(ctx, x, scale, weights):
            ctx.x, ctx.scale, ctx.weights, ctx.three = x, scale, weights, 3.0
            ctx.mask, ctx.shape, ctx.logged = x.numpy() > 0, x.shape, x.item() / 7
            return scale * weights * ctx.mask * x**3

        @staticmethod
        def backward(ctx, g):
            return (g * ctx.three * ctx.scale * ctx.weights * ctx.mask * ctx.x**2).reshape(ctx.shape), None, None

    x, weights = leaf(2.0), np.array(4.0)
    assert derivatives(jit(lambda x: Rectified.apply(x, 0.25, weights))(x), x, 3) == [12, 12, 6]


THREE = sj.tensor(3.0)
THREES = {
    "made": lambda x: sj.tensor(3.0),
    "filled": lambda x: 3 * np.ones_like(x),
    "float_mask": lambda x: (x > 0).astype(x.dtype) * 3,
    "where": lambda x: np.where(x > 0, 3.0, 0.1),
    "sign": lambda x: np.sign(x) + 2,
}


@pytest.mark.parametrize("is_traceable", [False, True])
@pytest.mark.parametrize("way", ["grad", "compiled_forward", "compiled_whole", "vmap_inside"])
@pytest.mark.parametrize("kind", THREES)
def test_a_float_tensor_that_the_forward_made_from_constants_is_silent(kind, way, is_traceable):
    def forward(ctx, x):
        ctx.x, ctx.three = x, THREES[kind](x)
        return x**3

    cube = function(forward, lambda ctx, g: g * ctx.three * ctx.x**2, is_traceable)
    assert SECOND_DERIVATIVES[way](cube) == 48


def test_a_constant_stays_one_when_it_moves_to_a_device():
    pytest.importorskip("jax")

    def forward(ctx, x):
        ctx.x, ctx.three = x, THREES["filled"](x)
        return x**3

    cube = function(forward, lambda ctx, g: g * ctx.three * ctx.x**2)
    assert grad(grad(cube))(sj.tensor(8.0, np.float32, device="jax")).item() == 48


def test_what_existed_before_a_forward_in_numpy_is_silent():
    half, settings = np.array(0.5), SimpleNamespace(two=2.0)

    def forward(ctx, x, given):
        ctx.x, ctx.factors, ctx.square = x, (THREE, half, given.two), lambda x: x * x
        return x.numpy() ** 3

    cube = function(forward, lambda ctx, g: (g * math.prod(ctx.factors) * ctx.square(ctx.x), None))
    assert grad(grad(lambda x: cube(x, settings)))(8.0) == 48


@pytest.mark.parametrize("make", [np.zeros, lambda shape: sj.tensor(np.zeros(shape))], ids=["ndarray", "tensor"])
def test_a_buffer_that_the_forward_fills_is_no_constant(make):
    buffer = make(())

    def forward(ctx, a):
        buffer[...] = solved(a)
        ctx.u = buffer
        return as_tensor(a)

    with pytest.warns(RuntimeWarning, match="ctx.u"):
        grad(grad(function(forward, from_attribute)))(8.0)


SOLVES = {
    "sets_a_number": lambda solver, a: setattr(solver, "root", solved(a)),
    "sets_a_tensor": lambda solver, a: setattr(solver, "root", np.cbrt(a)),
    "fills_an_array": lambda solver, a: solver.root.fill(solved(a)),
}


@pytest.mark.parametrize("kind", SOLVES)
def test_an_argument_in_which_the_forward_leaves_its_solution_is_no_constant(kind):
    def forward(ctx, a, solver):
        SOLVES[kind](solver, a)
        ctx.solver = solver
        return np.cbrt(a)

    root = function(forward, lambda ctx, g: (g / (3 * ctx.solver.root**2), None))
    with pytest.warns(RuntimeWarning, match="ctx.solver"):
        grad(grad(lambda a: root(a, SimpleNamespace(root=np.zeros(())))))(8.0)


def test_an_outer_dict_in_which_the_forward_leaves_its_solution_is_no_constant():
    cache = {}

    def forward(ctx, a):
        cache["root"], ctx.cache = np.cbrt(a), cache
        return np.cbrt(a)

    with pytest.warns(RuntimeWarning, match="ctx.cache"):
        grad(grad(function(forward, lambda ctx, g: g / (3 * ctx.cache["root"] ** 2))))(8.0)


def test_a_solution_that_an_earlier_call_cached_is_no_constant():
    cache = {}

    def forward(ctx, a):
        ctx.u = cache.setdefault(a.item(), solved(a))
        return ctx.u

    root = function(forward, from_attribute)
    root(sj.tensor(8.0))
    with pytest.warns(RuntimeWarning, match="ctx.u"):
        grad(grad(root))(8.0)


def test_an_argument_that_only_counts_its_calls_is_silent():
    def forward(ctx, x, solver):
        solver.calls += 1
        ctx.x, ctx.solver = x, solver
        return x.numpy() ** 3

    solver = SimpleNamespace(calls=0, weights=np.full(1000, 3.0), one=sj.tensor(1.0), options={"two": 2.0})
    cube = function(forward, lambda ctx, g: (g * ctx.solver.weights[0] * ctx.solver.one * ctx.x**2, None))
    assert grad(grad(lambda x: cube(x, solver)))(8.0) == 48


def test_a_tensor_that_an_earlier_vmap_left_in_a_variable_or_a_log_does_no_harm():
    last, log = None, []

    def forward(ctx, x):
        nonlocal last
        log.append(last := x**3)
        ctx.x, ctx.log = x, log
        return x**3

    cube = function(forward, lambda ctx, g: 3 * g * ctx.x**2, is_traceable=True)
    vmap(cube)(np.ones(2))
    assert grad(grad(cube))(8.0) == 48


def test_an_input_is_not_taken_for_a_constant_because_it_is_also_given_detached():
    def forward(ctx, a, _):
        ctx.u = np.cbrt(a)
        return +ctx.u

    root = function(forward, lambda ctx, g: (from_attribute(ctx, g), None))
    with pytest.warns(RuntimeWarning, match="ctx.u"):
        grad(grad(lambda a: root(a, a.detach())))(8.0)


def test_a_backward_that_stores_into_an_ndarray_takes_a_batch_of_cotangents_one_by_one():
    def backward(ctx, g):
        gradient = np.zeros(2)
        gradient[0], gradient[1] = 2 * ctx.u[0] * g[0], 2 * ctx.u[1] * g[1]
        return gradient

    square = function(keeping(lambda x: x, np.square), backward)
    assert sj.func.jacobian(square)(np.array([1.0, 2.0])).tolist() == [[2, 0], [0, 4]]


def test_a_loaded_function_warns_too():
    compiled, a = sj.compile(INCOMPLETE["traceable"][0]), leaf(8.0)
    compiled(a)
    sj.save(compiled, buffer := io.BytesIO())
    loaded = sj.load(io.BytesIO(buffer.getvalue()))
    with hit(loaded), pytest.warns(RuntimeWarning, match="CubeRoot"):
        derivatives(loaded(a), a, 2)
