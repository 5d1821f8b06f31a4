"""Roots, fixed points, integrals and differential equations, against SciPy and against closed forms."""

import io
import math
import warnings

import mpmath
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from harness import array, assert_close, derivatives, eagerly, hit, leaf, on_hits

import stagejit as sj
import stagejit.numpy as snp
from stagejit.func import grad, hessian, jacfwd, vmap
from stagejit.scipy.integrate import odeint, quad, solve_ivp
from stagejit.scipy.optimize import brentq, fixed_point, fsolve, root

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
modes = pytest.mark.parametrize("jit", [eagerly, lambda f: on_hits(f, "cpu")], ids=["eager", "cpu"])


def kepler(e):
    return mpmath.findroot(lambda x: x - e * mpmath.sin(x) - 1, 1)


# Each is a function of one parameter, with the same function in mpmath and the orders to check.
CASES = {
    "brentq": (lambda e: brentq(lambda x: x - e * np.sin(x) - 1, 0, 3), kepler, 4),
    "fixed_point": (lambda e: fixed_point(lambda x, e: 1 + e * np.sin(x), 0.0, (e,), xtol=1e-12), kepler, 3),
    "root": (
        lambda e: root(lambda v: [v[0] - e * v[1] - 1, v[1] - np.sin(v[0])], [0.0, 0.0]).x.prod(),
        lambda e: kepler(e) * mpmath.sin(kepler(e)),
        3,
    ),
    "quad": (
        lambda e: quad(lambda x: np.exp(-e * x) / np.sqrt(x), 0, 1 + e)[0],
        lambda e: mpmath.sqrt(mpmath.pi / e) * mpmath.erf(mpmath.sqrt(e * (1 + e))),
        3,
    ),
    "odeint": (
        lambda e: odeint(lambda y, t: e * y * (1 - y), e / 2, [0, 0.4, 1], **TIGHT)[1:].sum(),
        lambda e: sum(1 / (1 + (2 / e - 1) * mpmath.exp(-e * t)) for t in (0.4, 1)),
        3,
    ),
}


@modes
@pytest.mark.parametrize("name", CASES)
def test_derivatives_by_what_the_callback_uses(jit, name):
    function, exact, order = CASES[name]
    e = leaf(0.6)
    value = jit(function)(e)
    with mpmath.workdps(40):
        expected = [float(x) for x in mpmath.diffs(exact, mpmath.mpf(0.6), order)]
    assert [value.item(), *derivatives(value, e, order)] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_each_example_of_a_batch_gets_its_own_solution_and_tangent(name):
    function, exact, _ = CASES[name]
    points, slopes = np.array([0.1, 0.9]), vmap(jacfwd(function))
    expected = [float(mpmath.diff(exact, x, h=1e-5)) for x in points]
    assert_close(on_hits(slopes, "numpy")(points), expected, 1e-6)
    if name != "odeint":  # whose eager steps would take seconds
        assert_close(slopes(points), expected, 1e-6)


def test_a_solver_passes_verify_and_survives_a_file():
    compiled, e = sj.compile(CASES["brentq"][0], backend="numpy"), leaf(0.6)
    sj.verify(compiled, [e])
    sj.save(compiled, buffer := io.BytesIO())
    loaded = sj.load(io.BytesIO(buffer.getvalue()))
    with hit(loaded):
        assert derivatives(loaded(e), e, 2)[1] == pytest.approx(float(mpmath.diff(kepler, 0.6, 2, h=1e-4)), rel=1e-6)


def test_an_eager_callback_may_branch_in_python():
    def piecewise(a):
        return (
            brentq(lambda x: x - a if x < 1 else 2 * x - 1 - a, 0, 9)
            + quad(lambda x: a if x < 1 else 0, 0, 2, points=[1])[0]
        )

    assert grad(piecewise)(5.0) == pytest.approx(1.5)


def test_a_jump_that_is_given_as_a_point_adds_its_term_to_the_gradient():
    assert grad(lambda c: quad(lambda x: np.where(x < c, x, 0), 2, 0, points=[c])[0])(0.7) == pytest.approx(-0.7)


def test_elements_of_a_fixed_point_that_are_independent_need_no_dense_jacobian():
    a = np.linspace(1, 4, 20_000)
    assert_close(grad(lambda a: fixed_point(lambda x: (x + a / x) / 2, 1.0).sum())(a), 0.5 / np.sqrt(a), 1e-9)
    with pytest.raises(NotImplementedError, match="at most 8192 unknowns"):
        grad(lambda a: fixed_point(lambda x: a + x.mean() / 2, a, method="iteration").sum())(a)


@pytest.mark.parametrize(
    ("f", "a", "b"),
    [(np.cos, 0, 3), (lambda x: x**9 - 0.001, -1, 4), (lambda x: np.cbrt(x - 0.3), -5, 1), (lambda x: x, 0, 1)],
)
def test_brentq_takes_about_as_many_steps_as_scipys(f, a, b):
    (found, ours), (expected, theirs) = (solve(f, a, b, full_output=True) for solve in (brentq, scipy.optimize.brentq))
    assert isinstance(found, float) and found == pytest.approx(expected, abs=4e-12)
    assert (ours.flag, ours.converged) == ("converged", True)
    assert ours.function_calls <= theirs.function_calls + 2


@pytest.mark.parametrize(
    ("f", "start"),
    [
        (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1]),
        (lambda x: [1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001], [0, 1]),
        (lambda x: [x[0] + 0.5 * (x[0] - x[1]) ** 3 - 1, 0.5 * (x[1] - x[0]) ** 3 + x[1]], [0, 0]),
        (lambda x: [x[0] * x[1] - 2, x[0] + x[1] ** 2 - 3.5], [0, 0]),  # its first Jacobian is singular
        (np.arctan, 3.0),  # from which Newton's method diverges
    ],
)
def test_root_solves_hard_systems(f, start):
    report = root(f, start)
    assert report.success and report.message == "The solution converged."
    assert_close(np.array(f(report.x)), np.zeros(np.size(start)), 1e-10)
    assert_close(fsolve(f, start), report.x)


@pytest.mark.parametrize(
    ("f", "a", "b"),
    [
        (np.log, 0, 1),
        (lambda x: np.exp(-x * x), -np.inf, np.inf),
        (lambda x: x**-2, np.inf, 1),
        (np.exp, -np.inf, 0),
        (lambda x: np.sin(20 * x), 3, 0),
        (lambda x: 1 / np.sqrt(1 - x * x), -1, 1),
        (lambda x: abs(x - 0.3), 0, 1),
    ],
)
def test_quad_gives_scipys_values_within_its_error(f, a, b):
    value, error = quad(f, a, b)
    assert abs(value - scipy.integrate.quad(f, a, b)[0]) <= 2e-8 * max(1, abs(value))
    assert 0 <= error < 1e-7


def predation(t, y, a):
    return [a * y[0] - y[0] * y[1], y[0] * y[1] - y[1] + 0.1 * np.sin(t)]


@pytest.mark.parametrize(("method", "span"), [("RK45", (0, 4)), ("RK23", (1, -1))])
def test_solve_ivp_takes_scipys_steps(method, span):
    def solution(solve, y0, **options):
        return solve(predation, span, y0, method, args=(1.5,), **options)

    ours, theirs = (solution(solve, [2.0, 1.0]) for solve in (solve_ivp, scipy.integrate.solve_ivp))
    assert (ours.nfev, ours.success, ours.message) == (theirs.nfev, True, theirs.message)
    assert_close(ours.t, theirs.t, 1e-10)
    assert_close(ours.y, theirs.y, 1e-10)
    times = np.linspace(*span, 7)
    compiled = on_hits(lambda y0: (solution(solve_ivp, y0, t_eval=times).y, solution(solve_ivp, y0).y[:, -1]), "numpy")
    between, last = compiled(np.array([2.0, 1.0]))
    assert_close(between, solution(scipy.integrate.solve_ivp, [2.0, 1.0], t_eval=times).y, 1e-10)
    assert_close(last, theirs.y[:, -1], 1e-10)


def test_the_steps_suit_the_derivatives_at_an_equilibrium():
    slope = grad(lambda v: solve_ivp(lambda t, y: [y[1], -np.sin(y[0])], (0, 20), [0, v], rtol=1e-6).y[0, -1])
    assert on_hits(slope, "cpu")(np.zeros(())).item() == pytest.approx(math.sin(20), abs=1e-3)


def forced(amplitude):
    return odeint(lambda y, t: amplitude * np.cos(4 * t), 1.0, [0, 3], rtol=1e-6)[-1, 0]


def mean(centre):
    return quad(lambda x: x * np.exp(-((x - centre) ** 2) / 50), -np.inf, np.inf)[0]


compiled_wave = sj.compile(lambda x, amplitude: 1 + amplitude * np.cos(20 * x), backend="numpy")


@pytest.mark.parametrize("jit", [eagerly, lambda f: on_hits(f, "numpy")], ids=["eager", "numpy"])
@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (forced, math.sin(12) / 4),
        (mean, math.sqrt(50 * math.pi)),
        (lambda amplitude: quad(compiled_wave, 0, 3, amplitude)[0], math.sin(60) / 20),
        (lambda end: solve_ivp(lambda t, y: -y, (0, end), [1.0], "RK23").y[0, -1], -1),
    ],
)
def test_a_gradient_is_right_where_the_value_is_trivial(jit, function, slope):
    assert jit(grad(function))(np.zeros(())).item() == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize("end", [0, 1])
def test_a_solution_has_its_curvature_at_the_first_time(end):
    curvature = hessian(lambda time: solve_ivp(lambda t, y: -2 * y, (0, end), [1.0], t_eval=[time]).y[0, 0])
    assert curvature(0.0) == pytest.approx(4, rel=1e-3)


def test_a_tail_that_overflows_leaves_the_gradient_of_an_integral_finite():
    def radiance(temperature, end):
        return quad(lambda x: x**3 / np.expm1(x / temperature), 0, end)[0]

    with np.errstate(over="ignore"):
        assert hessian(radiance)(1.0, sj.tensor(np.inf)).item() == pytest.approx(12 * math.pi**4 / 15)


def test_a_root_compiles_in_the_body_of_a_loop():
    def fourth_root(x):
        return sj.func.scan(lambda a, _: (brentq(lambda y: y * y - a, 0, 9), None), x, length=2)[0]

    assert on_hits(grad(fourth_root), "numpy")(np.array(16.0)).item() == pytest.approx(1 / 32)


def test_nested_loops_that_use_a_symbolic_size_compile():
    def doubled(x):
        def twice(y, _):
            return sj.func.fori_loop(0, 2, lambda _, z: z + z.mean(), y), None

        return sj.func.scan(twice, x, length=2)[0]

    compiled = on_hits(doubled, "numpy")
    for size in (3, 4, 5):
        assert_close(compiled(np.ones(size)), np.full(size, 16.0))


class Square(sj.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


@pytest.mark.parametrize("jit", [eagerly, lambda f: sj.compile(f, backend="numpy")], ids=["eager", "numpy"])
def test_a_root_is_differentiated_through_a_custom_function(jit):
    a = leaf(6.0)
    found = jit(lambda a: brentq(lambda x: Square.apply(x) + x - a, 0, 9))(a)
    assert derivatives(found, a, 2) == pytest.approx([1 / 5, -2 / 125])


def test_a_root_in_tiny_units_is_found_in_full():
    assert fsolve(lambda energy: (energy / 1e-19) ** 3 - 8, 1e-19)[0] / 1e-19 == pytest.approx(2)


def test_root_keeps_float32():
    slope = grad(lambda a: root(lambda v: [v[0] * v[1] - a, v[0] - v[1]], np.ones(2, "f")).x[0])(np.array(4, "f"))
    assert slope.dtype == np.float32 and slope == pytest.approx(0.25)


def test_a_root_is_not_differentiated_through_python_numbers():
    with pytest.raises(RuntimeError, match="into a Python number"):
        grad(lambda a: brentq(lambda x: x.item() + x - a, -3, 3))(1.0)
    assert grad(lambda a: brentq(lambda x: 2 * x - a + 0 * x.detach().item(), -3, 3))(1.0) == pytest.approx(0.5)


def test_verify_allows_a_search_whose_steps_vary():
    def halvings(a):
        return fixed_point(lambda x: (x + a + 0 * x.detach()) / 2, 1.0, xtol=1e-12, method="iteration")

    sj.verify(sj.compile(halvings, backend="numpy"), [leaf(1.0 + 1e-9)], nderivs=1)


def test_a_span_that_is_nan_is_a_failure():
    assert solve_ivp(np.add, (0, np.nan), [1.0]).status == -1


def test_a_solution_is_differentiable_by_its_times():
    def growth(times):
        return odeint(lambda y, t: t * y, 1.0, times, **TIGHT).sum()

    def exact(times):
        return np.exp((times**2 - times[0] ** 2) / 2).sum()

    times = np.array([0.5, 0.8, 1.2])
    assert_close(on_hits(hessian(growth), "numpy")(times), hessian(exact)(times), 1e-4)


@modes
def test_failures_are_raised_or_reported_as_by_scipy(jit):
    with pytest.raises(ValueError, match="different signs"):
        jit(lambda a: brentq(lambda x: x * x + a, 0, 1))(sj.tensor(1.0))
    with pytest.raises(RuntimeError, match="Failed to converge"):
        jit(lambda a: fixed_point(lambda x: x + a, a, maxiter=9))(sj.tensor(1.0))

    def without_solutions(a):
        found = root(lambda x: x * x + a, 1.0)
        blown_up = solve_ivp(lambda t, y: a * y * y, (0, 2), [1.0], t_eval=[0.5, 2], rtol=1e-2)
        return found.success, found.x, blown_up.status, blown_up.y[0]

    a = leaf(1.0)
    success, x, status, y = jit(without_solutions)(a)
    assert (bool(success), int(status)) == (False, -1)
    assert y[0].item() == pytest.approx(2, rel=1e-2) and np.isnan(y[1].item())
    assert np.isnan(array(sj.grad(x.sum(), [a])[0]))


def test_an_integral_that_does_not_converge_warns_or_raises():
    with pytest.warns(scipy.integrate.IntegrationWarning):
        quad(lambda x: 1 / x, 0, 1, limit=5)
    with pytest.raises(RuntimeError, match="didn't reach its tolerance"):
        sj.compile(lambda a: quad(lambda x: a / x, 0, 1, limit=5)[0], backend="numpy")(np.ones(()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: solve_ivp(np.add, (0, 1), [1], method="BDF"), NotImplementedError, "'BDF'"),
        (lambda: solve_ivp(np.add, (0, 1), [1], events=np.add), NotImplementedError, "events"),
        (lambda: solve_ivp(np.add, (0, 1), [1], jac=np.add), NotImplementedError, "jac"),
        (lambda: solve_ivp(np.add, (0, 1), [1], t_eval=[0, 2]), ValueError, "within its span"),
        (lambda: odeint(np.add, 1, [0, 2, 1]), ValueError, "must be sorted"),
        (lambda: sj.compile(lambda y: solve_ivp(np.add, (0, 1), y).y.sum())(np.ones(1)), RuntimeError, "Pass t_eval"),
        (lambda: quad(np.sin, 0, 1, weight="sin"), NotImplementedError, "weight"),
        (lambda: root(np.sin, 1, method="krylov"), NotImplementedError, "krylov"),
        (lambda: root(np.sum, [1, 2]), TypeError, "as many equations"),
        (lambda: brentq(lambda x: x * np.nan, 0, 1), ValueError, "is NaN"),
    ],
)
def test_what_is_not_supported_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_quad_finds_a_kink_beside_the_end_of_a_subinterval():
    def payoff(strike):
        return quad(lambda x: np.maximum(x - strike, 0) * np.exp(-x), 0, 30)[0]

    value, slope = sj.func.value_and_grad(payoff)(1.3)
    assert value == pytest.approx(math.exp(-1.3), rel=1e-7)
    assert slope == pytest.approx(-math.exp(-1.3), rel=1e-4)


def test_a_jump_that_moves_warns_unless_its_place_is_given():
    def area(place, **options):
        return quad(lambda x: np.where(x < place, 2.0, 0.0), 0, 1, **options)[0]

    def filled(place):
        return odeint(lambda y, t: np.where(t < place, 2.0, 0.0), [0.0], [0, 1], atol=1e-2)[-1, 0]

    for function in (area, sj.compile(area), filled):
        with pytest.warns(UserWarning, match="the jump moves") as caught:
            function(sj.tensor(0.5, requires_grad=True))
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert area(sj.tensor(0.5)).item() == pytest.approx(1)
        assert sj.func.grad(lambda place: area(place, points=[place]))(0.3) == pytest.approx(2)


@pytest.mark.parametrize("step", [lambda x: np.less(x, 0), lambda x: np.heaviside(x, 0), np.sign, snp.floor])
def test_a_jump_that_a_function_makes_warns_too(step):
    with pytest.warns(UserWarning, match="the jump moves") as caught:
        sj.func.grad(lambda place: quad(lambda x: place * step(x - place), 0, 1, epsabs=1)[0])(0.5)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_comparison_that_no_gradient_reaches_does_not_warn():
    def decayed(rate):
        return odeint(lambda y, t: -rate * y * (t < 9), [1.0], [0, 0.1])[-1, 0]

    assert odeint(lambda y, t: -y * (y > 0), [1.0], [0, 0.1])[-1, 0] == pytest.approx(math.exp(-0.1))
    assert sj.func.grad(decayed)(1.0) == pytest.approx(-0.1 * math.exp(-0.1))


def test_a_density_warns_in_an_integral_only_if_its_support_moves():
    def mean(distribution, end):
        return lambda scale: quad(lambda x: x * distribution.pdf(x, 0, scale), 0, end)[0]

    with pytest.warns(UserWarning, match="the jump moves"):
        sj.func.grad(mean(sj.scipy.stats.uniform, 2))(1.0)
    with warnings.catch_warnings(action="error"):
        assert sj.func.grad(mean(sj.scipy.stats.expon, np.inf))(0.7) == pytest.approx(1)
