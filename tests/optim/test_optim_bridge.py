"""The bridge to SciPy, against SciPy's own Rosenbrock function and linear least squares."""

import numpy as np
import pytest
import scipy.optimize
from harness import assert_close, leaf, normal
from scipy.optimize import rosen, rosen_der, rosen_hess, rosen_hess_prod

import stagejit as sj

X0 = np.ones(2)
START = {"head": np.array([[0.5], [0.8]]), "rest": (1.2, [leaf([0.9, 1.1])])}


def rosenbrock(params, steepness=100.0):
    x = np.concatenate([params["head"][:, 0], params["rest"][0][None], params["rest"][1][0]])
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def native_calls(action):
    before = sj.counters()
    action()
    assert sj.counters().traces == before.traces
    return sj.counters().native_calls - before.native_calls


def test_derivatives_are_scipys_and_compiled():
    objective, p = sj.optim.Objective(rosenbrock, START), normal(5)
    assert_close(objective.x0, [0.5, 0.8, 1.2, 0.9, 1.1])
    for x in (objective.x0, normal(5, seed=1)):
        with sj.no_grad():
            assert objective.fun(x) == pytest.approx(rosen(x), rel=1e-14)
            assert_close(objective.jac(x), rosen_der(x))
            assert_close(objective.hessp(x, p), rosen_hess_prod(x, p))
            assert_close(objective.hess(x), rosen_hess(x))
    assert native_calls(lambda: objective.fun_and_jac(p)) == 1
    assert native_calls(lambda: (objective.fun(p), objective.jac(p))) == 2
    assert native_calls(lambda: (objective.hessp(p, p), objective.hess(p))) == 2
    assert "hits: 2" in objective.jit_debug_info()
    assert "fallback" not in objective.jit_debug_info()


def test_a_gradient_is_never_stale():
    settings, x = {"weight": 1.0}, np.array([1.0, 2.0])
    objective = sj.optim.Objective(lambda x, a, b: settings["weight"] * a * b * (x**2).sum(), x, args=3.0)
    assert objective.fun(x, 1.0) == 15
    assert_close(objective.jac(x, 2.0), [12, 24])
    objective.fun(x, 1.0)
    x[0] = 0
    assert_close(objective.jac(x, 1.0), [0, 12])
    objective.fun(x, 1.0)
    settings["weight"] = 2.0
    assert_close(objective.jac(x, 1.0), [0, 24])
    b = np.array(1.0)
    assert objective.fun(x, b) == 24
    b[...] = 3
    assert_close(objective.jac(x, b), [0, 72])
    assert_close(objective.hessp(x, x, b), [0, 72])


def test_a_derivative_free_method_takes_an_objective_without_a_slope():
    result = sj.optim.minimize(lambda x: (np.arange(100) < x).sum(), 50.0, method="Nelder-Mead")
    assert result.fun == 0


@pytest.mark.parametrize("method", [None, "L-BFGS-B", "Newton-CG", "trust-exact", "Powell"])
def test_minimize_returns_parameters_as_they_were_given(method):
    result = sj.optim.minimize(rosenbrock, START, args=(10.0,), method=method, tol=1e-7)
    head, (number, [tensor]) = result.x["head"], result.x["rest"]
    assert (type(head), isinstance(number, float), tensor.requires_grad) == (np.ndarray, True, True)
    for found, shape in [(head, (2, 1)), (number, ()), (tensor, (2,))]:
        assert_close(found, np.ones(shape), 1e-3)
    assert_close(START["rest"][1][0], [0.9, 1.1])


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_float32_unused_and_linear_parameters_with_scipys_own_args(disabled, monkeypatch):
    monkeypatch.setenv("STAGEJIT_DISABLE", disabled)
    a, b = normal(9, 3).astype(np.float32), normal(9).astype(np.float32)

    def misfit(params, a, b):
        assert params[0].dtype == np.float32
        return ((a @ params[0] - b) ** 2).sum() + 0 * params[2]

    objective = sj.optim.Objective(misfit, [np.zeros(3, np.float32), np.ones(2), 4])
    options = {"jac": objective.jac, "hessp": objective.hessp, "method": "trust-ncg", "tol": 1e-3}
    found, unused, linear = objective.unflatten(
        scipy.optimize.minimize(objective.fun, objective.x0, (a, b), **options).x
    )
    assert (found.dtype, unused.tolist(), linear) == (np.float32, [1, 1], 4)
    assert_close(found, np.linalg.lstsq(a, b)[0], 1e-3)
    assert_close(objective.hess(objective.x0, a, b), np.pad(2 * a.T @ a, (0, 3)), 1e-5)


def test_bounds_are_flat():
    def bowl(p):
        return (p["a"] - 3) ** 2 + (p["b"] ** 2).sum()

    objective = sj.optim.Objective(bowl, params := {"a": 0, "b": X0})
    bounds = scipy.optimize.Bounds(objective.flatten({"b": np.array([0.5, -1]), "a": -1}), 2)
    found = sj.optim.minimize(bowl, params, bounds=bounds).x
    assert_close(objective.flatten(found), [2, 0.5, 0], 1e-6)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: sj.optim.minimize(lambda x: x, X0), TypeError, r"one element, but gave the shape \(2,\)"),
        (lambda: sj.optim.minimize(lambda x: x.sum().item(), X0), TypeError, "gave a float"),
        (lambda: sj.optim.minimize(np.sum, {"a": "text"}), TypeError, r"params\['a'\] must be a real"),
        (lambda: sj.optim.minimize(lambda _: leaf(X0).sum(), X0), ValueError, "doesn't depend on params"),
        (lambda: sj.optim.minimize(lambda _: leaf(X0).sum(), X0, method="Powell"), ValueError, "doesn't depend on"),
        (lambda: sj.optim.minimize(np.sum, X0, jac=True), TypeError, "takes no jac"),
        (lambda: sj.optim.minimize(np.sum, []), ValueError, "nothing to optimise"),
        (lambda: sj.optim.Objective(np.sum, X0).fun(np.ones(3)), ValueError, r"shape \(2,\)"),
        (lambda: sj.optim.Objective(np.sum, X0).flatten([X0]), ValueError, "nesting"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
