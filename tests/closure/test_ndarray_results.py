"""`sj.compile(fn, ndarrays=True)` feeds SciPy's optimisers, and never cuts a gradient that is being taken."""

import io
import pickle

import numpy as np
import pytest
from harness import assert_close, backends, derivatives, hit, leaf
from scipy import optimize

import stagejit as sj
from stagejit.func import grad, hessian, jacobian, value_and_grad, vmap

START = np.array([-1.2, 1.0])


def residuals(x):
    return np.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def rosenbrock(x):
    return np.sum(residuals(x) ** 2)


def for_scipy(fn, **options):
    return sj.compile(fn, ndarrays=True, **options)


def assert_ran_compiled(*functions):
    for each in functions:
        assert each.misses == 1 and each.hits > 1 and "fallback" not in each.jit_debug_info()


@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP", "BFGS", "CG", "TNC"])
def test_minimize_takes_a_value_and_a_gradient(method):
    objective = for_scipy(value_and_grad(rosenbrock))
    assert_close(optimize.minimize(objective, START, jac=True, method=method, tol=1e-12).x, np.ones(2), 1e-4)
    assert_ran_compiled(objective)


@pytest.mark.parametrize("method", ["Newton-CG", "trust-exact", "trust-constr"])
def test_minimize_takes_the_transforms_of_such_a_function(method):
    fun = for_scipy(rosenbrock)
    jac, hess = for_scipy(grad(fun)), for_scipy(hessian(fun))
    assert_close(optimize.minimize(fun, START, jac=jac, hess=hess, method=method, tol=1e-9).x, np.ones(2), 1e-4)
    assert_ran_compiled(fun, jac, hess)


def test_slsqp_takes_a_constraint():
    circle = for_scipy(lambda x: x @ x - 2)
    constraint = {"type": "eq", "fun": circle, "jac": for_scipy(grad(circle))}
    found = optimize.minimize(
        for_scipy(value_and_grad(np.sum)), START, jac=True, method="SLSQP", constraints=constraint
    )
    assert_close(found.x, -np.ones(2), 1e-3)


@pytest.mark.parametrize("options", [{"method": "lm"}, {"method": "dogbox"}, {"loss": "soft_l1"}], ids=str)
def test_least_squares_takes_residuals_and_a_jacobian(options):
    fun, jac = for_scipy(residuals), for_scipy(jacobian(residuals))
    assert_close(optimize.least_squares(fun, START, jac, **options).x, np.ones(2), 1e-6)
    assert_ran_compiled(fun, jac)


@backends
@pytest.mark.parametrize("enabled", [True, False])
def test_results_are_copies_that_may_be_written_to(backend, enabled):
    w, x = leaf([2.0]), np.array([3.0])
    compiled = for_scipy(lambda x: {"all": [x, w, x * w], "label": "kept"}, backend=backend, enabled=enabled)
    for _ in range(2):
        found = compiled(x)
        assert [(type(each), each.item()) for each in found["all"]] == [(np.ndarray, value) for value in (3, 2, 6)]
        assert found["label"] == "kept"
        for each in found["all"]:
            each[...] = 0
    assert compiled.hits == enabled


def test_a_gradient_that_is_being_taken_is_never_cut():
    cube, x = for_scipy(lambda x: x**3), leaf(2.0)
    assert derivatives(cube(x), x, 2) == derivatives(sj.compile(lambda x: cube(x))(x), x, 2) == [12, 12]
    assert grad(lambda x: vmap(cube)(x).sum())(np.array([1.0, 2.0])).tolist() == [3, 12]
    assert grad(lambda w: for_scipy(lambda x: x * w)(np.array(5.0)))(1.0) == 5
    with sj.no_grad():
        assert type(cube(x)) is np.ndarray


def test_a_compiled_caller_has_the_gradient_of_an_eager_one():
    w, v = leaf(2.0), leaf(3.0)
    inner = for_scipy(lambda x: x * w)
    outer = sj.compile(lambda x: v * inner(x))
    by_v, by_w = sj.grad(outer(np.array(5.0)), [v, w], allow_unused=True)
    assert by_v.item() == 10 and by_w is None
    assert "ndarrays=True" in outer.jit_debug_info()


def test_a_function_may_call_it_under_a_transform():
    slope = for_scipy(grad(lambda u, a: u**4 / 4 - a * u))

    class CubeRoot(sj.Function):
        @staticmethod
        def forward(ctx, a):
            assert type(slope(np.array(1.0), a)) is np.ndarray
            ctx.root = sj.tensor(optimize.brentq(lambda u: slope(np.array(u), a), 0, 3))
            return ctx.root

        @staticmethod
        def backward(ctx, g):
            return g / (3 * ctx.root**2)

    assert grad(grad(CubeRoot.apply))(8.0) == pytest.approx(-1 / 144)


def test_the_option_survives_pickling_and_saving():
    compiled = for_scipy(rosenbrock)
    compiled(START)
    sj.save(compiled, buffer := io.BytesIO())
    for copy in (pickle.loads(pickle.dumps(compiled)), sj.load(io.BytesIO(buffer.getvalue()))):
        copy(START)
        with hit(copy):
            value = copy(START)
        assert type(value) is np.ndarray and value == pytest.approx(24.2)


def test_a_module_gives_ndarrays_and_its_parameters_are_verified():
    layer = sj.nn.Linear(2, 1, dtype=float)
    compiled = for_scipy(layer)
    for each in (compiled, pickle.loads(pickle.dumps(compiled))):
        found = each(START)
        assert type(found) is np.ndarray
        assert_close(found, layer.weight.numpy() @ START + layer.bias.numpy())
    assert str(sj.verify(compiled, START)) == str(sj.verify(sj.compile(layer), START))
