"""Every elementwise function's derivatives against mpmath: at zero, in the tails, at ties and at infinity."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
from harness import all_modes, assert_close, eagerly, leaf, on_hits

import stagejit as sj
from stagejit import special

mp = pytest.importorskip("mpmath")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TOLERANCES = {np.float64: 1e-12, np.float32: 5e-5}  # relative; about what rounding x costs exp(-x * x) in its tail
# Stand-ins, so that each dtype is tried where its squares, cubes and fourth powers leave its range.
FAR = {np.float64: [1e9, 1e70, 1e100, 1e150, 1e300], np.float32: [1e4, 1e8, 1e12, 1e18, 1e37]}
TOP = {np.float64: 700.0, np.float32: 85.0}


def both_signs(points):
    return [*points, *(-x for x in points if x)]


def unary_cases(dtype):
    huge, top, eps = FAR[dtype], TOP[dtype], float(np.finfo(dtype).eps)
    tiny = [1 / x for x in huge]
    positive, small = [*tiny, 0.4, 1.1, 2.7, *huge], [0, *tiny, 0.4]
    line, short = both_signs([0, *positive]), both_signs([*small, 2.7, 20, top])
    unit, bell = both_signs([*small, 0.5, 0.9, 1 - 4 * eps]), both_signs([*small, 2.7, 6, top**0.5, *huge])
    gamma = [*tiny, 0.4, 1, 2, 9.5, *huge, -tiny[0], -0.3, -2.5, -40.1]

    def bounded(f):
        return lambda x: f(max(-2000, min(x, 2000)))  # flat beyond, to any precision that matters here

    def softplus(x):
        return max(x, 0) + mp.log1p(mp.exp(-min(abs(x), 2000)))

    return {
        "sqrt": (np.sqrt, mp.sqrt, positive),
        "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), both_signs(positive)),
        "reciprocal": (np.reciprocal, lambda x: 1 / x, both_signs(positive)),
        "square": (np.square, lambda x: x * x, line),
        "inverse square": (lambda x: x**-2, lambda x: x**-2, positive),
        "ninth power": (lambda x: x**9, lambda x: x**9, line),
        "real power": (lambda x: x**4.5, lambda x: x**4.5, positive),
        "polynomial": (
            lambda x: (x[:, None] ** np.arange(6, dtype=dtype)).sum(1),
            lambda x: mp.polyval([1] * 6, x),
            small,
        ),
        "degrees": (np.degrees, mp.degrees, line),
        "radians": (np.radians, mp.radians, line),
        "exp": (np.exp, mp.exp, short),
        "exp2": (np.exp2, lambda x: 2**x, short),
        "expm1": (np.expm1, mp.expm1, short),
        "log": (np.log, mp.log, positive),
        "log2": (np.log2, lambda x: mp.log(x, 2), positive),
        "log10": (np.log10, mp.log10, positive),
        "log1p": (np.log1p, mp.log1p, [0, *positive, 4 * eps - 1]),
        "sin": (np.sin, mp.sin, line),
        "cos": (np.cos, mp.cos, line),
        "tan": (np.tan, mp.tan, [*line, np.pi / 2]),
        "sinc": (np.sinc, mp.sincpi, both_signs([*small, 0.3, 0.55, 0.9, 2.7, 20.2])),
        "arcsin": (np.arcsin, mp.asin, unit),
        "arccos": (np.arccos, mp.acos, unit),
        "arctan": (np.arctan, mp.atan, line),
        "sinh": (np.sinh, mp.sinh, short),
        "cosh": (np.cosh, mp.cosh, short),
        "tanh": (np.tanh, bounded(mp.tanh), [*line, 15]),
        "arcsinh": (np.arcsinh, mp.asinh, line),
        "arccosh": (np.arccosh, mp.acosh, [1 + 4 * eps, 2.7, *huge]),
        "arctanh": (np.arctanh, mp.atanh, unit),
        "erf": (special.erf, bounded(mp.erf), bell),
        "erfc": (special.erfc, bounded(mp.erfc), bell),
        "ndtr": (special.ndtr, bounded(mp.ncdf), bell),
        "expit": (special.expit, bounded(mp.sigmoid), [*line, 30]),
        "log_expit": (special.log_expit, lambda x: -softplus(-x), [*line, *short]),
        "softplus": (lambda x: np.logaddexp(0, x), softplus, [*line, *short]),
        "logit": (special.logit, lambda x: mp.log(x / (1 - x)), [*tiny, 0.25, 0.5, 0.5 + eps, 0.7, 1 - 4 * eps]),
        "entropy": (lambda x: special.xlogy(x, x), lambda x: x * mp.log(x), positive),
        "gammaln": (special.gammaln, None, gamma),
        "digamma": (special.digamma, None, gamma),
    }


def binary_cases(dtype):
    huge, top = FAR[dtype], TOP[dtype]
    sizes = [1 / huge[3], 1 / huge[1], 0.7, 3, huge[0], huge[1], huge[3]]
    plane = [(x, y) for x in [0, *sizes] for y in (-0.9, 2 / huge[1], 2 * huge[1])]
    sums = [(0, 0), (1, 1), (huge[4], huge[4]), (0.4, -2), (-45, 0), (top, 0), (-2 * top, -2 * top + 3)]
    powers = [(2, 0), (1.5, 3), (0.7, -1.5), (2, 1), (3, 2), (huge[0], 0.3), (1 / huge[0], 2.5), (1 / huge[0], 0)]

    def log_add_exp(base):
        return lambda x, y: max(x, y) + mp.log(1 + mp.power(base, -abs(x - y)), base)

    return {
        "divide": (np.divide, lambda x, y: x / y, plane),
        "multiply": (np.multiply, lambda x, y: x * y, plane),
        "hypot": (np.hypot, mp.hypot, plane),
        "arctan2": (np.arctan2, mp.atan2, [(x, abs(y)) for x, y in plane] + [(0.7, -3), (3, 0)]),
        "logaddexp": (np.logaddexp, log_add_exp(mp.e), sums),
        "logaddexp2": (np.logaddexp2, log_add_exp(2), sums),
        "power": (np.power, mp.power, powers),
        "xlogy": (special.xlogy, lambda x, y: x * mp.log(y), [(x, y) for x in (0, -2) for y in sizes]),
        "xlog1py": (special.xlog1py, lambda x, y: x * mp.log1p(y), [(x, y) for x in (0, -2) for y in [0, *sizes]]),
    }


def absolute_slack(name, points, dtype):
    """The rules of tanh and expit read only the output. The third derivative of a softplus has its zero at 0."""
    applies = name in ("tanh", "expit") or (name in ("softplus", "log_expit") and abs(points[0]) < 0.01)
    return np.where(applies, 20 * np.finfo(dtype).eps, 100 * np.finfo(dtype).tiny)


STENCILS = [[0, 0, 2, 0, 0], [0, -1, 0, 1, 0], [0, 2, -4, 2, 0], [-1, 2, 0, -2, 1], [2, -8, 12, -8, 2]]  # doubled


def differences(f, point, orders):
    """Central differences, with steps so short and so many digits that they are exact to float64."""
    exponents = [math.frexp(x)[1] if x else -600 for x in point]
    steps = [mp.ldexp(1, min(each, 0) - 100) for each in exponents]
    with mp.workprec(1600 + 5 * max(map(abs, exponents))):
        values = {}
        for order in orders:
            total = 0
            for at in itertools.product(range(5), repeat=len(point)):
                if weight := math.prod(STENCILS[n][i] for n, i in zip(order, at)):
                    if at not in values:
                        values[at] = f(*[x + (i - 2) * step for x, i, step in zip(point, at, steps)])
                    total += weight * values[at]
            yield float(total / math.prod(2 * step**n for step, n in zip(steps, order)))


def paths(arity):
    """Each sequence of operands to differentiate by."""
    return [path for n in range(1, 6 - arity) for path in itertools.product(range(arity), repeat=n)]


def exact(name, f, point):
    orders = [tuple(path.count(i) for i in range(len(point))) for path in paths(len(point))]
    if f is None:
        with mp.workdps(40):
            return [float(mp.psi(n - (name == "gammaln"), *point)) for (n,) in orders]
    return list(differences(f, point, orders))


@cache
def cases(arity, dtype):
    """For each name: the function, its operands as rows, and the true derivatives, a row for each path."""
    found = {}
    for name, (fn, f, points) in (unary_cases if arity == 1 else binary_cases)(dtype).items():
        points = np.array(list(dict.fromkeys(points)), dtype).reshape(-1, arity)
        found[name] = fn, points.T, np.array([exact(name, f, point.tolist()) for point in points]).T
    return found


def slopes(outputs, inputs):
    found = [None] * len(inputs)
    if live := [y.sum() for y in outputs if y.requires_grad]:
        found = sj.grad(live, inputs, create_graph=True, allow_unused=True)
    return [np.zeros_like(x) if g is None else g for x, g in zip(inputs, found)]


def all_derivatives(functions, operands, jit):
    """For each function, a row for each path. One compiled call serves them all."""
    leaves = [[leaf(x, x.dtype) for x in rows] for rows in operands]

    def fn(leaves):
        return [f(*xs) for f, xs in zip(functions, leaves)]

    found = {(): jit(fn)(leaves)}
    for path in paths(len(leaves[0])):
        found[path] = slopes(found[path[:-1]], [xs[path[-1]] for xs in leaves])
    return [np.array([y.numpy() for y in rows]) for rows in list(zip(*list(found.values())[1:]))]


@pytest.mark.parametrize("jit", [eagerly, lambda fn: on_hits(fn, "cpu")], ids=["eager", "cpu"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("arity", [1, 2])
def test_derivatives_keep_their_relative_accuracy(arity, dtype, jit):
    info, wrong = np.finfo(dtype), []
    functions, operands, truths = zip(*cases(arity, dtype).values())
    for name, points, truth, found in zip(
        cases(arity, dtype), operands, truths, all_derivatives(functions, operands, jit)
    ):
        slack = TOLERANCES[dtype] * abs(truth) + absolute_slack(name, points, dtype)
        for row, column in zip(*np.nonzero(~(abs(found - truth) <= slack) & (abs(truth) < info.max / 100))):
            wrong.append(
                f"{name}{points[:, column]} by {paths(arity)[row]}: {found[row, column]}, not {truth[row, column]}"
            )
    assert not wrong, "\n".join(wrong)


INF = math.inf
LIMITS = [  # the function, its infinite arguments, and its slope there; higher derivatives vanish
    *((f, [-INF, INF], [0, 0]) for f in (np.arctan, np.arcsinh, np.tanh, np.cbrt, np.reciprocal)),
    *((f, [-INF, INF], [0, 0]) for f in (special.erf, special.erfc, special.expit)),
    *((f, [INF], [0]) for f in (np.sqrt, np.log, np.log2, np.log10, np.log1p, np.arccosh, special.digamma)),
    *((f, [-INF], [0]) for f in (np.exp, np.exp2, np.expm1)),
    (special.log_expit, [-INF, INF], [1, 0]),
    (lambda x: np.logaddexp(x, 1), [-INF, INF], [0, 1]),
    (lambda x: np.logaddexp2(x, 1), [-INF, INF], [0, 1]),
    (lambda x: np.logaddexp(x, -INF), [0, INF], [1, 1]),
    (lambda x: np.hypot(x, 1), [-INF, INF], [-1, 1]),
    (lambda x: np.hypot(x, INF), [0, 1], [0, 0]),
    (lambda x: np.arctan2(x, 1), [-INF, INF], [0, 0]),
    (lambda x: np.arctan2(1, x), [-INF, INF], [0, 0]),
    (lambda x: x**-1.5, [INF], [0]),
    (lambda x: 0.5**x, [INF], [0]),
]
STEPS = [np.sign, np.floor, np.ceil, np.trunc, np.rint, np.round, np.fix, np.spacing, lambda x: np.modf(x)[1]]
KINKS = [  # as docs/derivatives.md has them
    *((f, [-2, 0, 0.5], [0, 0, 0]) for f in (*STEPS, lambda x: x // 2, lambda x: np.heaviside(x, 0.5))),
    *((f, [-2, 0, 3], [-1, 0, 1]) for f in (np.abs, np.fabs, lambda x: np.hypot(x, 0), lambda x: np.copysign(x, 0))),
    *((lambda x, f=f: f(x, 1), [0, 1, 2], [0, 0.5, 1]) for f in (np.maximum, np.fmax)),
    *((lambda x, f=f: f(1, x), [0, 1, 2], [1, 0.5, 0]) for f in (np.minimum, np.fmin)),
    *((lambda x, f=f: f(x, 2), [-3, 0, 2], [1, 1, 1]) for f in (np.fmod, np.remainder, np.nextafter)),
    *((f, [-3, 0, 2], [1, 1, 1]) for f in (np.positive, np.conjugate, np.real, lambda x: np.modf(x)[0])),
    (lambda x: np.fmax(x, np.nan) + np.fmin(np.nan, x), [0], [2]),
    (lambda x: np.subtract(np.add(x, x), np.negative(x)), [0, INF], [3, 3]),
    (lambda x: np.maximum(x, np.nan), [0], [1]),
    (lambda x: np.fmax(x, 1), [np.nan], [0]),
    (lambda y: np.fmod(-7, y), [2, 0.1], [3, 69]),
    (lambda y: np.remainder(-7, y), [2], [4]),
    (lambda y: np.copysign(2, y) + np.nextafter(1, y), [-1, 0], [0, 0]),
    (lambda h: np.heaviside([0, 1], h), [0.5, 0.5], [1, 0]),
    (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    (lambda low: np.clip(0, low, 2), [-1, 0, 1], [0, 0, 1]),
    (lambda x: np.ldexp(x, [3, -1000]), [0, 5], [8, 2.0**-1000]),
    (lambda x: np.frexp(x)[0], [0, 1, -12], [1, 1 / 2, 1 / 16]),
    (np.nan_to_num, [np.nan, INF, 1], [0, 0, 1]),
    (lambda x: np.arctan2(x, 0), [0], [0]),
    (lambda y: 0.0**y, [0, 0.5, 2], [0, 0, 0]),
    (lambda x: x ** np.array([0.0, 0, 1]), [0, 1e-300, 0], [0, 0, 1]),
    (lambda x: np.float_power(x, [0, 1]), [0, 0], [0, 1]),
    (lambda y: special.xlogy(0, y), [0, -1, INF], [0, 0, 0]),
    (lambda y: special.xlog1py(0, y), [-1], [0]),
]


@all_modes
@pytest.mark.parametrize("table", [LIMITS, KINKS], ids=["limits", "kinks"])
def test_slopes_where_every_higher_derivative_is_zero(table, jit):
    functions, points, expected = zip(*table)
    found = all_derivatives(functions, [np.array([x], float) for x in points], jit)
    for position, (rows, slope) in enumerate(zip(found, expected)):
        np.testing.assert_allclose(rows, [slope, *np.zeros_like(rows[1:])], rtol=1e-15, err_msg=f"row {position}")


@all_modes
def test_equal_infinities_are_a_tie_in_logaddexp(jit):
    (rows,) = all_derivatives([np.logaddexp], [np.array([[-INF, INF, 0]] * 2)], jit)
    assert_close(rows[:6].T, [[0.5, 0.5, 0.25, -0.25, -0.25, 0.25]] * 3)
    assert_close(rows[6:], np.zeros((8, 3)))
