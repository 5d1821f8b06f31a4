"""`sj.func`'s derivatives and their compositions, against mathematics and JAX."""

import math
import tracemalloc
import warnings

import numpy as np
import pytest
import quick_xla
from extras import optional
from harness import all_modes, array, assert_close, assert_same, compiled_modes, hit, leaf, normal, on_hits

import stagejit as sj
from stagejit import func
from stagejit.errors import DerivativeOrderError, GradientError, TracingError
from stagejit.trees import flatten

jax = optional("jax")
jnp = optional("jax.numpy")


class Jax:
    """JAX's transforms under our names."""

    def __getattr__(self, name):
        return getattr(jax, name)

    @staticmethod
    def hvp(fn):
        return lambda x, v, *args: jax.jvp(lambda at: jax.grad(fn)(at, *args), (x,), (v,))[1]


def network(xp):
    return lambda p, x: xp.tanh(x @ p["a"] + p["b"][0]) ** 2 @ p["b"][1]


def compositions(t, net, p, xs):
    """Keys are in sorted order, which is how JAX gives them back."""
    x = xs[0]

    def loss(p, x):
        return (net(p, x) ** 2).sum()

    def adapted(p, x):
        step = t.grad(loss)(p, x)
        return loss({"a": p["a"] - 0.1 * step["a"], "b": p["b"]}, 2 * x)

    value, pull_back = t.vjp(net, p, x)
    return [
        t.value_and_grad(loss, argnums=(1, 0))(p, x),
        t.value_and_grad(lambda x: (loss(p, x), net(p, x)), has_aux=True)(x),
        pull_back(value),
        t.vmap(pull_back)(xs[:, :2]),
        t.jvp(net, (p, x), (p, xs[1])),
        t.jacobian(lambda p, x: (net(p, x), {"s": loss(p, x)}), argnums=(0, 1))(p, x),
        t.hessian(loss)(p, x),
        t.hvp(loss)(p, p, x),
        t.vmap(t.grad(loss), (None, 0))(p, xs),
        t.vmap(t.hessian(net, 1), (None, 0))(p, xs),
        t.grad(lambda p: t.vmap(adapted, (None, 0))(p, xs).sum())(p),
        t.grad(lambda p: (t.vmap(t.hessian(loss, 1), (None, 0))(p, xs) ** 2).sum())(p),
        t.vmap(lambda x: t.vmap(lambda v: t.jvp(lambda z: net(p, z), (x,), (v,))[1])(xs))(xs),
        t.jacobian(lambda x: t.jvp(t.grad(lambda z: loss(p, z)), (x,), (x,))[1])(x),
    ]


PARAMETERS = {"a": 0.5 * normal(3, 4), "b": [normal(4), normal(4, 2)]}
POINTS = normal(5, 3)


@pytest.fixture(scope="module")
def by_jax():
    with jax.enable_x64():
        everything = jax.jit(lambda *args: compositions(Jax(), network(jnp), *args), compiler_options=quick_xla.OPTIONS)
        return jax.tree.map(np.asarray, everything(PARAMETERS, POINTS))


def assert_trees_close(actual, expected):
    (leaves, tree), (wanted, wanted_tree) = flatten(actual), flatten(expected)
    assert tree == wanted_tree
    for pair in zip(leaves, wanted):
        assert_close(*pair, 1e-11)


@all_modes
def test_compositions_equal_jax(jit, by_jax):
    assert_trees_close(jit(lambda *args: compositions(func, network(np), *args))(PARAMETERS, POINTS), by_jax)


@compiled_modes
def test_compositions_of_a_compiled_function_equal_jax(jit, by_jax):
    net = jit(network(np)).compiled
    compositions(func, net, PARAMETERS, POINTS)
    hits, misses, calls = net.hits, net.misses, sj.counters().native_calls
    assert_trees_close(compositions(func, net, PARAMETERS, POINTS), by_jax)
    assert (net.hits - hits, net.misses - misses) == (16, 0)
    assert sj.counters().native_calls > calls + 32
    assert "fallback" not in net.jit_debug_info()


@all_modes
def test_perturbations_are_not_confused(jit):
    def cases(x):
        return [
            func.grad(lambda x: x * func.grad(lambda y: x + y)(1.0))(x),
            func.grad(lambda x: x * func.grad(lambda y: x * y)(x))(x),
            func.jvp(lambda x: x * func.jvp(lambda y: x + y, (x,), (1.0,))[1], (x,), (1.0,))[1],
            *func.grad(lambda a, b: a * b**2, (0, 1))(x, x),
            func.grad(lambda a: a * x)(x),
            func.grad(lambda a, b: a * b)(x, x**2),
            func.grad(func.grad(func.grad(lambda a: a**4)))(x),
            func.vmap(func.grad(lambda a, s: s * a * x), (None, 0))(x, np.ones(1))[0],
        ]

    for x in (sj.tensor(3.0), leaf(3.0)):
        assert [float(y) for y in jit(cases)(x)] == [1, 6, 1, 9, 18, 3, 9, 72, 3]


class Slope(sj.Function):
    """The derivative of `x**4`, with a backward that nests transforms on a saved argument."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 4 * x**3

    @staticmethod
    @sj.enable_grad()
    def backward(ctx, g):
        return g * func.hessian(lambda y: y**4)(*ctx.saved_tensors)


@sj.traceable
class Triple(sj.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)
    backward = staticmethod(lambda ctx, g: func.vjp(lambda y: 3 * y, 1.0)[1](g))


@all_modes
def test_a_backward_may_use_transforms(jit):
    found = jit(lambda x: (func.grad(Slope.apply)(x), func.jvp(Slope.apply, (x,), (x,))[1]))(np.array(2.0))
    assert_same(found, [48.0, 96.0])
    assert func.hessian(jit(lambda x: Triple.apply(x) ** 2))(1.0) == 18


def test_a_tensor_that_escaped_can_be_differentiated_by_again():
    kept = []
    func.grad(lambda x: kept.append(2 * x) or x)(1.0)
    assert func.hessian(lambda x: x**3)(kept[0]) == 12
    assert func.grad(lambda x: func.grad(lambda y: x * x * y)(1.0))(kept[0]) == 4


def test_a_trace_of_a_value_is_not_reused_for_its_gradient():
    trace, _ = sj.trace(lambda x: func.vjp(np.sin, x)[0] + x, (sj.tensor(0.0),), nderivs=1)
    with pytest.raises(ValueError, match="gradients that it was traced with"):
        trace(leaf(0.0))


def test_an_unseen_conversion_to_a_number_warns():
    with pytest.warns(UserWarning, match="cuts a gradient"):
        func.grad(lambda x: x * math.sin(x))(1.0)
    with warnings.catch_warnings(action="error"):
        assert func.grad(lambda x: x * x.item() * float(x.detach()))(3.0) == float(leaf(9.0))


def test_arrays_in_give_arrays_out():
    x, w = np.array([1.0, 2.0], np.float32), leaf(3.0)
    value, gradient = func.value_and_grad(lambda x: (x**2).sum())(x)
    assert_same([value, gradient], [np.float32(5), 2 * x])
    results = [
        func.grad(np.sin)(0.0),
        func.hessian(np.sum)(x),
        func.vmap(func.grad(np.sin))(x),
        func.hvp(lambda x: (x**3).sum())(x, x),
        *func.jvp(np.exp, (x,), (x,)),
        *func.vjp(np.exp, x)[1](x),
        func.grad(lambda x: (x * w.detach()).sum())(x),
        func.grad(lambda x: (x**2).sum() + w)(x),
    ]
    assert all(type(y) is np.ndarray and y.flags.writeable for y in [value, gradient, *results])
    assert not func.grad(np.sin)(sj.tensor(1.0)).requires_grad
    assert func.grad(lambda x: (x * w).sum())(x).requires_grad
    with sj.no_grad():
        assert_same(found := func.grad(lambda x: (x**2 * w).sum())(x), 6 * x)
    assert type(found) is np.ndarray


def test_unused_inputs_get_zeros_and_none_keeps_its_place():
    gradient, aux = func.grad(lambda p: (p[0] ** 2, {"n": 1, "y": p[0] + 1}), has_aux=True)([3.0, np.ones(2), None])
    assert (gradient[0], gradient[1].tolist(), gradient[2], aux) == (6, [0, 0], None, {"n": 1, "y": 4})
    assert func.grad(lambda x: 1.0)(2.0) == 0
    assert_same(func.jvp(lambda x: (np.ones(2), x), (1.0,), (5.0,))[1], [np.zeros(2), 5.0])
    assert func.jacobian(lambda x: x[:0])(np.ones(3)).shape == (0, 3)
    assert_same(func.vjp(lambda x: {"a": x, "b": 2 * x}, 1.0)[1]({"b": 1.0, "a": 10.0}), [12.0])


def test_an_output_without_a_cotangent_spreads_no_nan():
    assert func.jacobian(lambda x: (x**2, np.sqrt(x - 3)))(3.0)[0] == 6
    assert func.jvp(lambda x: np.sqrt(x)[0], (np.array([4.0, 0.0]),), (np.ones(2),))[1] == 0.25


@pytest.mark.parametrize("outside", [False, True])
def test_an_unselected_branch_spreads_no_nan(outside):
    def f(x):
        return np.where(abs(x) < 1e-4, 1 - x / 2 + x * x / 3, np.log1p(x) / x)

    g, x = sj.compile(f, backend="numpy") if outside else f, np.zeros(2)
    with np.errstate(all="ignore"):
        assert_close(func.vmap(func.grad(func.grad(g)))(x), [2 / 3] * 2)
        assert_close(func.grad(lambda x: func.vmap(func.grad(g))(x).sum())(x), [2 / 3] * 2)
        assert_close(func.hessian(lambda x: func.vmap(g)(x).sum())(x), np.eye(2) * 2 / 3)
        assert_close(func.jvp(func.grad(g), (0.0,), (1.0,))[1], 2 / 3)


@all_modes
def test_the_tape_goes_on_through_a_transform(jit):
    w, x = leaf(2.0), leaf([1.0, 3.0])
    slopes, values = jit(lambda x: func.vmap(func.value_and_grad(lambda t: w * t**3))(x)[::-1])(x)
    (slopes.sum() + values.sum()).backward()
    assert (w.grad.item(), x.grad.tolist()) == (30 + 28, [12 + 6, 36 + 54])


def test_the_tape_works_inside_a_transform():
    def slope(x):
        return sj.grad(x**4, x, create_graph=True)[0]

    assert func.grad(slope)(2.0) == 48
    assert func.vmap(lambda x: slope(x.requires_grad_()))(np.arange(3.0)).tolist() == [0, 4, 32]
    assert on_hits(func.vmap(lambda x: slope(x.requires_grad_())), "numpy")(np.arange(3.0)).tolist() == [0, 4, 32]
    x = leaf([1.0, 2.0])
    y = x**3
    rows = func.vmap(lambda v: sj.grad(y, x, v, create_graph=True)[0])(np.eye(2))
    assert sj.grad(rows.sum(), x)[0].tolist() == [6, 12]


def test_a_constant_cotangent_reaches_a_recorded_stage():
    x = leaf([1.5])
    y = sj.compile(lambda x: x * x, backend="numpy")(x)
    assert sj.grad(np.floor(y).sum(), [x], create_graph=True)[0].tolist() == [0]


def test_a_write_to_an_argument_stays_inside():
    def f(x):
        x[0] *= x[1]
        return x.sum()

    assert func.grad(f)(x := leaf([2.0, 3.0])).tolist() == [3, 3]
    assert x.tolist() == [2, 3]


def test_state_behind_a_transform_is_guarded():
    model, settings = sj.nn.Linear(2, 1, dtype=float), {"scale": 1.0}
    compiled = sj.compile(func.vmap(func.grad(lambda x: settings["scale"] * model(x).sum())), backend="numpy")
    x = np.ones((3, 2))
    compiled(x)
    model.weight = sj.nn.Parameter(np.array([[1.0, 2.0]]))
    with hit(compiled):
        assert compiled(x).tolist() == [[1, 2]] * 3
    settings["scale"] = 5.0
    assert compiled(x).tolist() == [[5, 10]] * 3


def test_verify_sees_through_the_transforms():
    w = leaf(normal(3, 3))

    def f(xs):
        def energy(x):
            return np.sin(x @ w).sum() * x.detach()[0]

        forward = func.jvp(energy, (xs[0],), (xs[1],))[1]
        return func.vmap(func.hessian(energy))(xs) * forward + func.vmap(func.grad(np.sin))(np.ones(3))

    assert sj.verify(sj.compile(f, backend="numpy"), (leaf(normal(2, 3)),))


def test_nderivs_counts_each_transform():
    f = sj.compile(lambda x: np.sin(x).sum(), nderivs=1, backend="numpy")
    assert_close(func.vmap(func.grad(f))(np.zeros((2, 1))), np.ones((2, 1)))
    with pytest.raises(DerivativeOrderError, match="nderivs=2"):
        func.hessian(f)(np.ones(2))
    with pytest.raises(DerivativeOrderError, match="nderivs=2"):
        func.grad(lambda x: func.vmap(func.grad(f))(x).sum())(np.ones((2, 1)))


def test_a_vjp_taken_outside_is_not_frozen_into_a_trace():
    x = leaf(3.0)
    pull_back = func.vjp(lambda x: x**3, x)[1]
    compiled = sj.compile(lambda v: pull_back(v)[0])
    assert sj.grad(compiled(sj.tensor(2.0)), x)[0].item() == 36
    assert "vjp" in compiled.jit_debug_info()
    escaped = func.vmap(lambda x: func.vjp(np.sin, x), out_dims=(0, None))(np.ones(2))[1]
    with pytest.raises(TracingError, match="vjp"):
        escaped(1.0)


def test_chunks_give_the_same_jacobian():
    x = normal(5)
    assert_close(array(func.jacobian(lambda x: x * x.sum(), chunk_size=2)(x)), np.eye(5) * x.sum() + x[:, None])


def test_chunks_bound_the_memory_of_a_tall_jacobian():
    t = normal(2000)
    tracemalloc.start()
    try:
        found = func.jacobian(lambda p: p[0] * t + p[1], chunk_size=50)(np.ones(2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(found, np.stack([t, np.ones_like(t)], 1))
    assert peak < t.size * t.nbytes / 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: func.grad(np.sin)(np.ones(2)), GradientError, r"one scalar, not shape \(2,\)"),
        (lambda: func.grad(lambda x: (x, x))(1.0), GradientError, "has_aux"),
        (lambda: func.grad(np.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: func.grad(np.sin)({"n": np.arange(2)}), TypeError, r"args\[0\]\['n'\] is int64"),
        (lambda: func.grad(lambda x: x > 0)(1.0), TypeError, "result is bool"),
        (lambda: func.grad(np.sin, 1)(1.0), ValueError, "argnums"),
        (lambda: func.grad(np.add, (0, -2))(1.0, 1.0), ValueError, "twice"),
        (lambda: func.grad(3), TypeError, "takes a function"),
        (lambda: func.vjp(np.sin, np.ones(2))[1](np.ones(3)), ValueError, "shape"),
        (lambda: func.jvp(np.sin, np.ones(1), np.ones(1)), TypeError, "tuple"),
        (lambda: func.jvp(np.sin, (1.0,), (1.0, 1.0)), ValueError, "1 items"),
        (lambda: func.jvp(lambda x: 1.0, (1.0,), (1.0,), strict=True), GradientError, "strict"),
        (lambda: func.hvp(lambda p: p["a"])({"a": 1.0}, {"b": 1.0}), ValueError, "keys"),
    ],
)
def test_bad_calls_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
