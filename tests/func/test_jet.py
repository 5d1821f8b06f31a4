"""`jet`, against mpmath, JAX and nested `jvp`."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from extras import optional
from harness import all_modes, assert_close, assert_same, backends, compiled_modes, leaf, normal, operations
from primitive_cases import applying, cases, operands_of
from quick_xla import compile_quickly

import stagejit as sj
from stagejit.errors import DerivativeOrderError
from stagejit.func import grad, jet, jvp, vmap
from stagejit.trace import trace_function

mpmath = optional("mpmath")


def derivatives(fn, x, order):
    """The first `order` derivatives of a function of one variable."""
    return jet(fn, (x,), ([x * 0 + 1, *[x * 0] * (order - 1)],))[1]


FUNCTIONS = {
    "exp of sin": lambda m, x: m.exp(m.sin(x)),
    "quotient": lambda m, x: m.tanh(x) / (1 + x * x),
    "power": lambda m, x: x**x + x**2.5 + x**3,
    "roots": lambda m, x: m.sqrt(m.log(2 + x)) + m.cbrt(x),
    "angles": lambda m, x: m.atan2(x, m.cos(x)) + m.hypot(x, 2) + m.tan(x),
    "inverses": lambda m, x: m.asin(x) + m.atan(x) + m.asinh(x) + m.atanh(x) + m.acosh(x + 1),
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_twelve_derivatives_agree_with_mpmath(fn):
    with mpmath.workdps(40):
        expected = [float(x) for x in mpmath.diffs(lambda x: fn(mpmath, x), mpmath.mpf(0.4), 12)]
    np.testing.assert_allclose(derivatives(lambda x: fn(np, x), 0.4, 12), expected[1:], rtol=1e-9)


def has_tangents(primitive, example):
    return primitive.derivative is not None and any(x.dtype.kind == "f" for x in operands_of(example, float))


@cases(has_tangents)
def test_every_primitive_agrees_with_backward_passes(primitive, example):
    arrays, apply = operands_of(example, float), applying(primitive, example)
    floats = [at for at, x in enumerate(arrays) if x.dtype.kind == "f"]
    series = [[normal(*arrays[at].shape, seed=10 * at + k) for k in range(3)] for at in floats]

    def fn(*varied):
        result = apply(*(dict(enumerate(map(sj.tensor, arrays))) | dict(zip(floats, varied))).values())
        return (result * normal(*result.shape)).sum()

    def on_path(t):
        return fn(*[arrays[at] + t * (a + t * (b + t * c)) for at, (a, b, c) in zip(floats, series)])

    _, found = jet(fn, [arrays[at] for at in floats], series, factorial_scaled=False)
    for k, term in enumerate(found, 1):
        on_path = grad(on_path)
        assert_close(term * math.factorial(k), on_path(0.0), 1e-9)


@all_modes
@pytest.mark.parametrize("factorial_scaled", [True, False])
def test_a_network_agrees_with_jax(jit, factorial_scaled, monkeypatch):
    jax = pytest.importorskip("jax")
    theirs = pytest.importorskip("jax.experimental.jet")
    compile_quickly(monkeypatch)

    def network(xp, x, w):
        hidden = xp.tanh(x @ w)
        return {"a": hidden @ w.T / (2 + xp.sin(x)), "b": (xp.exp(hidden[0]).sum(), w)}

    primals = normal(2, 3), normal(3, 4)
    series = [[normal(*x.shape, seed=k + 1) for k in range(4)] for x in primals]
    with jax.enable_x64():
        expected = theirs.jet(lambda *args: network(jax.numpy, *args), primals, series, factorial_scaled)
    found = jit(lambda p, s: jet(lambda *args: network(np, *args), p, s, factorial_scaled))(primals, series)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert_close(*pair, 1e-10)


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_work_is_polynomial_in_the_order(fn):
    def size(order):
        traced = trace_function(lambda x: derivatives(lambda x: fn(np, x), x, order), (sj.tensor(0.4),), {})
        return len(operations(traced.graph))

    assert size(16) < 2**4 * size(8)


@compiled_modes
def test_a_compiled_function_uses_one_order_for_each_term(jit):
    x, fn = normal(3), jit(lambda x: np.exp(2 * x), nderivs=4)
    assert_same(derivatives(fn, x, 4), [2**k * np.exp(2 * x) for k in range(1, 5)])
    assert "stage 4 (series of order 4" in str(fn.compiled.jit_debug_info())
    assert_close(grad(lambda x: derivatives(fn, x, 3)[-1].sum())(x), 16 * np.exp(2 * x))
    with pytest.raises(DerivativeOrderError, match="Pass nderivs=5"):
        derivatives(fn, x, 5)


@backends
@pytest.mark.parametrize("compiles", [False, True])
def test_it_nests_with_the_other_transforms(backend, compiles):
    sine = sj.compile(lambda x: np.sin(x), backend=backend) if compiles else np.sin

    def third(x):
        return derivatives(sine, x, 3)[-1]

    xs = normal(4)
    assert_close(vmap(third)(xs), -np.cos(xs))
    assert_close(vmap(grad(third))(xs), np.sin(xs))
    assert_close(jvp(third, (xs,), (xs,))[1], np.sin(xs) * xs)
    assert_close(derivatives(third, xs, 2)[-1], np.cos(xs))
    assert_close(derivatives(vmap(grad(sine)), xs, 2)[-1], -np.cos(xs))


def test_the_results_require_grad_only_if_something_can_differentiate_them():
    x, v = sj.tensor(0.5), leaf(2.0)
    assert not any(term.requires_grad for term in derivatives(np.exp, x, 3))
    assert_close(sj.grad(jet(np.exp, (x,), ([v, 0.0],))[1][1], [v])[0], 4 * np.exp(0.5))
    with sj.no_grad():
        assert not jet(np.exp, (x,), ([v, 0.0],))[1][1].requires_grad


@all_modes
def test_a_function_in_python_is_differentiated_repeatedly_and_called_once(jit):
    calls = []

    class Exp(sj.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := np.exp(x))
            return result

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    fn, x = jit(lambda x: Exp.apply(x)), leaf(0.0)
    _, found = jet(lambda x: calls.append(x) or fn(x), (x,), ([1.0] * 4,))
    assert_same(found, [1.0, 2.0, 5.0, 15.0])  # the Bell numbers
    assert len(calls) == 1
    assert_close(sj.grad(found[-1], [x])[0], 15)
    assert_same(jet(fn, (0.0,), ([1.0] * 3,))[1], [1.0, 2.0, 5.0])
    assert_close(vmap(lambda x: derivatives(Exp.apply, x, 3)[-1])(normal(3)), np.exp(normal(3)))


@all_modes
def test_a_simple_eigenvalue_has_derivatives_beside_repeated_ones(jit):
    coupling = np.array([[0, 0, 1.0], [0, 0, 0], [1, 0, 0]])
    largest = jit(lambda t: np.linalg.eigvalsh(np.diag([0, 0, 2.0]) + t * coupling)[-1])  # 1 + sqrt(1 + t**2)
    assert_close(np.array(derivatives(largest, 0.0, 4)), [0, 1, 0, -3])


@dataclass
class Pair:
    x: np.ndarray
    y: float
    name: str = "pair"


def test_it_takes_trees_and_keeps_dtypes():
    x = np.array([1, 2], np.float32)
    value, found = jet(lambda p: (Pair(p.x**2, p.y), np.ones(2)), (Pair(x, 3.0),), ([Pair(x, 1.0), {"x": x, "y": 2}],))
    assert_same(value[0].x, x**2)
    assert_same((found[0].x, found[0].y, found[1]), ([2 * x**2, 4 * x**2], [1.0, 2.0], [np.zeros(2)] * 2))
    assert jet(np.sin, (0.0,), ([],)) == (0.0, [])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None, (1.0,), ([1.0],)), TypeError, "takes a function"),
        ((np.sin, 1.0, ([1.0],)), TypeError, "primals of jet must be a tuple"),
        ((np.sin, (1.0,), (1.0, 0.0)), TypeError, "list of terms for each primal"),
        ((np.add, (1.0, 1.0), ([1.0],)), ValueError, "has 1 for 2"),
        ((np.add, (1.0, 1.0), ([1.0], [1.0, 0.0])), ValueError, "same number of terms"),
        ((np.sin, (np.ones(2),), ([np.ones(2), np.ones(3)],)), ValueError, "term 1 of series has an array of shape"),
        ((np.sin, (1,), ([1.0],)), TypeError, "floating-point"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jet(*arguments)


@pytest.mark.parametrize(("dtype", "last"), [(np.float32, 34), (np.float64, 170)])
def test_an_order_whose_factorial_overflows_is_refused(dtype, last):
    x = np.zeros((), dtype)
    assert_close(derivatives(np.exp, x, last)[-1], 1, 1e-4)
    with pytest.raises(ValueError, match=f"order {last + 1} in {np.dtype(dtype)}.*factorial_scaled=False"):
        derivatives(np.exp, x, last + 1)
    _, terms = jet(lambda x: 1 / (1 - x), (x,), ([x + 1, *[x] * last],), factorial_scaled=False)
    assert terms[-1] == 1
