"""Code that turns a tensor into a number or an ndarray never cuts a gradient unseen, and is told what to write."""

import functools
import math
import operator
import re
import sysconfig
import threading
import types
import warnings

import numpy as np
import pytest
from harness import assert_close, derivatives, hit, leaf
from scipy import integrate, interpolate, linalg, optimize, signal, sparse, spatial, special, stats
from scipy.linalg import cho_factor
from scipy.special import cython_special
from scipy.stats import norm

import stagejit as sj
from stagejit.func import grad, jvp, vmap

POINT = np.array([1.0, 2.0])
MATRIX = np.array([[2.0, 0.5], [0.0, 3.0]])
NAMES = {
    **{x.__name__.rpartition(".")[2]: x for x in (integrate, interpolate, linalg, optimize, signal, sparse, spatial)},
    **{"special": special, "stats": stats, "cython_special": cython_special, "cho_factor": cho_factor, "norm": norm},
    **{"np": np, "sj": sj, "math": math, "operator": operator, "functools": functools, "types": types},
    "matrix": sparse.csr_array(MATRIX),
    "array": MATRIX,
}


def program(line, setup="t = x[0]; out = np.zeros(2)", result="x.sum()"):
    """`line` is line 3 of a function whose source is in no file, as at a prompt."""
    namespace = dict(NAMES)
    exec(compile(f"def program(x):\n {setup}\n {line}\n return {result}", "prompt", "exec"), namespace)
    return namespace["program"]


def refusal(run, *args):
    with pytest.raises((RuntimeError, TypeError)) as caught:
        run(*args)
    return str(caught.value)


TAKING_A_GRADIENT = {
    "grad": lambda f: grad(f)(POINT),
    "jvp": lambda f: jvp(f, (POINT,), (POINT,)),
    "compile": lambda f: sj.compile(f)(leaf(POINT)),
    "compile_grad": lambda f: sj.compile(grad(f))(POINT),
    "trace": lambda f: sj.trace(f, [leaf(POINT)], nderivs=1),
}

STORE = "storing into an ndarray"
NUMBER_ROUTES = {
    "out[0] = t**2": STORE,
    "out[0] += t": STORE,
    "out[0], out[1] = x": STORE,
    "out.flat[0] = t": STORE,
    "np.zeros(2, complex)[0] = t": STORE,
    "operator.setitem(out, 0, t)": STORE,
    "out.fill(t)": "out.fill",
    "out[:1].fill(t if len(x) else 0)": "fill",
    "holder = types.SimpleNamespace(out=out); holder.out.fill(t)": "holder.out.fill",
    "np.frompyfunc(lambda u: u * t, 1, 1)(out).astype(float)": "astype",
    "out.sum(initial=t)": "out.sum",
    "np.fromiter((each for each in x), float)": "np.fromiter",
    "np.fromiter([each or 1 for each in x], dtype=float)": "np.fromiter",
    "np.fromiter(*[x], **{'dtype': float})": "np.fromiter",
    "gather = np.fromiter; t + gather(x, float)": "gather (fromiter)",
    "np.copyto(out, x)": "np.copyto",
    "np.add.at(out, [0, 0], x)": "np.add.at",
    "np.nan_to_num(out, nan=t)": "np.nan_to_num",
    "functools.partial(optimize.brentq, a=0, b=2)(lambda u: u**3 - t)": "brentq",
    "optimize.brentq(lambda u: u**3 - t, 0, 2)": "optimize.brentq",
    "optimize.root_scalar(lambda u: u**3 - t, bracket=(0, 2))": "optimize.root_scalar",
    "integrate.quad(lambda u: t * u, 0, 1)": "integrate.quad",
    "integrate.quad(math.sin, 0, t)": "integrate.quad",
    "linalg.blas.daxpy(out, out, a=t)": "linalg.blas.daxpy",
    "cython_special.gammaln(t)": "cython_special.gammaln",
}


@pytest.mark.parametrize("way", TAKING_A_GRADIENT)
def test_a_library_that_takes_a_number_is_refused_by_name(way):
    for line, name in NUMBER_ROUTES.items():
        message = refusal(TAKING_A_GRADIENT[way], program(line))
        assert message.startswith(f"prompt:3: {name} turns a tensor that requires grad into"), line


@pytest.mark.parametrize("way", TAKING_A_GRADIENT)
def test_a_solver_that_only_compares_tensors_is_refused_too(way):
    message = refusal(TAKING_A_GRADIENT[way], program("optimize.golden(lambda u: (u - t) ** 2)"))
    assert message.startswith("prompt:3: optimize.golden searches by")


def test_newtons_method_is_differentiated_through_its_steps_and_says_so():
    with pytest.warns(UserWarning, match="optimize.newton gives the gradient of its steps") as caught:
        slope = grad(lambda a: optimize.newton(lambda u: u**3 - a, 1.0, lambda u: 3 * u**2))(8.0)
    assert slope.item() == pytest.approx(1 / 12) and str(caught[0].message).startswith(__file__)


def test_a_bounded_minimum_is_differentiated_through_its_steps_and_says_so():
    with pytest.warns(UserWarning, match="optimize.fminbound gives the gradient of its steps"):
        slope = grad(lambda a: optimize.fminbound(lambda u: np.exp(u) - a * u, -3, 4))(2.5)
    assert slope.item() == pytest.approx(1 / 2.5, rel=1e-4)  # the minimum is at log(a)


def test_a_solver_may_compare_tensors_whose_gradient_is_not_being_taken():
    w = leaf(3.0)
    assert grad(lambda x: x * optimize.golden(lambda u: (u - w) ** 2))(1.0).item() == pytest.approx(3)
    assert grad(lambda x: x * optimize.golden(lambda u: (u - x.detach()) ** 2))(2.0) == pytest.approx(2)


def test_a_store_is_told_from_the_float_on_the_same_line_however_often_it_runs():
    def fill(x, values):
        out = np.zeros(2)
        try:
            raise KeyError
        except KeyError:
            for value in values(x):
                out.fill(float(x[0]) + value)
        return x.sum()

    with pytest.warns(UserWarning, match=r"^float\(\) cuts"):
        message = refusal(grad(fill), POINT, lambda x: [0.0] * 200 + [x[1]])  # Python specialises a hot call
    assert "out.fill turns" in message


def test_the_array_to_fill_that_the_error_suggests_has_the_gradient():
    stores = "out[0] = x[0] ** 2; out[1] = 3 * x[1]"
    (fix,) = re.findall("`(.*?)`", refusal(grad(program(stores)), POINT))
    fixed = program(stores, f"t, shape = x, 2; {fix}", "out.sum() + x.sum()")
    compiled = sj.compile(grad(fixed))
    compiled(POINT)
    with hit(compiled):
        assert grad(fixed)(POINT).tolist() == compiled(POINT).tolist() == [3, 4]


def test_the_newton_steps_that_the_error_suggests_give_the_roots_derivatives():
    def f(root, a):
        return root**3 - a

    (step,) = re.findall("`(.*?)`", refusal(grad(lambda a: optimize.brentq(lambda u: f(u, a), 0, 3)), 8.0))
    a = leaf(8.0)
    names = {"f": f, "slope": lambda root, a: 3 * root**2, "a": a, "root": optimize.brentq(f, 0, 3, a.item())}
    exec(f"{step}; {step}", names)
    assert derivatives(names["root"], a, 3) == pytest.approx([1 / 12, -1 / 144, 10 / 27 / 256])


def test_a_store_in_another_thread_is_refused():
    def in_a_thread(x):
        messages = []
        thread = threading.Thread(target=lambda: messages.append(refusal(integrate.quad, math.sin, 0, x)))
        thread.start(), thread.join()
        assert "cut its gradient" in messages[0]
        return x

    assert grad(in_a_thread)(1.0) == 1


def test_a_store_of_a_batch_says_so():
    assert "under vmap" in refusal(vmap(program("out[0] = t")), POINT[None])
    assert STORE in refusal(vmap(grad(program("out[0] = t"))), POINT[None])


def test_a_trace_that_stored_a_constant_is_not_reused_for_its_gradient():
    trace, _ = sj.trace(program("out[0] = t", result="(x * out).sum()"), [sj.tensor(POINT)], nderivs=1)
    with pytest.raises(ValueError, match="gradients that it was traced with"):
        grad(trace)(POINT)


def test_the_users_own_error_is_not_replaced():
    def fn(x):
        try:
            integrate.quad(math.sin, 0, x)
        except TypeError as error:
            raise KeyError("mine") from error

    with pytest.raises(KeyError, match="mine"):
        grad(fn)(1.0)


# What stays allowed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("float(t)", "float()"),
        ("out[0] = float(t)", "float()"),
        ("out.fill(math.sin(t))", "math.sin"),
        ("out[0] = np.sin(math.hypot(1, t if len(x) else 2))", "math.hypot"),
        ("sine = math.sin; 1 + sine(t)", "math.sin"),
        ("integrate.quad(lambda u: math.exp(t) * u, 0, 1)", "math.exp"),
        ("'%.3f' % t", "formatting with %"),
        ("list(map(float, x))", "the conversion to a float in list()"),
        ("[math.sin][0](t)", "the conversion to a float on this line"),
    ],
)
def test_the_users_own_conversion_warns_and_names_itself(line, cause):
    with pytest.warns(UserWarning, match=f"^{re.escape(cause)} cuts a gradient") as caught:
        assert grad(program(line))(POINT).tolist() == [1, 1]
    assert {(each.filename, each.lineno) for each in caught} == {("prompt", 3)}
    with warnings.catch_warnings(action="error"):
        assert sj.compile(program(line))(leaf(POINT)).item() == 3


@pytest.mark.parametrize("way", ["grad", "compile"])
@pytest.mark.parametrize(
    "line",
    [
        "out[0] = t.item()",
        "out[0] = t.detach()",
        "with sj.no_grad(): out[0] = t",
        "np.zeros(1, int)[0] = t; out[0] = 1",
    ],
)
def test_a_store_that_has_no_gradient_to_lose_is_silent(line, way):
    with warnings.catch_warnings(action="error"):
        found = TAKING_A_GRADIENT[way](program(line, result="(x * out).sum()"))
    assert found.tolist() == ([1, 0] if way == "grad" else 1)


def test_the_plain_tape_may_log_a_loss():
    losses, loss = np.zeros(1), leaf(3.0) ** 2
    with warnings.catch_warnings(action="error"):
        losses[0] = loss
        assert integrate.quad(lambda u: loss * u, 0, 2)[0] == pytest.approx(18)
    assert losses[0] == 9


def test_a_store_of_what_the_transform_does_not_differentiate_only_warns():
    log, w = np.zeros(1), leaf(3.0)

    def fn(x):
        log[0] = 2 * w
        return x * log[0]

    with pytest.warns(UserWarning, match=f"^{STORE} cuts a gradient"):
        assert grad(fn)(1.0) == 6


# Calls that want an ndarray

SYMMETRIC = "a = array @ array.T + x[:, None] * x; b = x"
LIST = "t = x[0]; items = [x[0] ** 2, x[1]]"
NORMAL = "loc, scale = x[::-1] / 2, 1 + x**2"
INTEGRAL = "a, b, f = x[0], 2 * x[1], lambda u: np.sin(u * x[0])"

# The setting, the call, the name that the error gives it, and what computes the same as the suggested form.
CALLS = [
    (LIST, "np.array(items)", "np.array", None),
    (LIST, "np.asarray(items, float)", "np.asarray", None),
    (LIST, "sj.tensor(items)", "sj.tensor", None),
    (LIST, "np.linalg.norm(items)", "np.linalg.norm", "np.array(items)"),
    ("t = x[0]; items = [[t, x[1]], [1.0, t * t]]", "np.stack(items)", "np.stack", None),
    ("t, shape = x[0], 3", "np.full(shape, t)", "np.full", None),
    ("t = x[0]", "np.full_like(array, t)", "np.full_like", None),
    ("items = x[0], x", "np.r_[items]", "np.r_", None),
    ("items = x, x**2", "np.c_[items]", "np.c_", None),
    ("t, dtype = x[0], np.float64", "np.float64(t)", "np.float64", None),
    ("start, step, count = x[0], x[1], 3", "np.arange(start, start + 2.5 * step, step)", "np.arange", None),
    ("f = np.sin", "np.vectorize(f)(x)", "vectorize", None),
    ("t = x", "array.dot(t)", "array.dot", None),
    ("coefficients = array[0]", "np.polynomial.Polynomial(coefficients)(x)", "Polynomial", None),
    (SYMMETRIC, "linalg.cho_solve(cho_factor(a), b)", "cho_factor", None),
    (SYMMETRIC, "linalg.cholesky(a)", "linalg.cholesky", None),
    (SYMMETRIC, "linalg.solve(a, b)", "linalg.solve", None),
    (SYMMETRIC, "linalg.lu_solve(linalg.lu_factor(a), b)", "linalg.lu_factor", None),
    *((SYMMETRIC, f"linalg.{name}(a)", f"linalg.{name}", None) for name in ("inv", "det", "norm", "pinv", "eigvalsh")),
    *(
        (SYMMETRIC, f"linalg.{name}[0]", f"linalg.{name.partition('(')[0]}", None)
        for name in ("eigh(a)", "lstsq(a, b)")
    ),
    *(("n = 1", f"special.{name}(x)", f"special.{name}", None) for name in ("logsumexp", "softmax", "log_softmax")),
    ("n = 1", "special.polygamma(n, x)", "special.polygamma", None),
    *((NORMAL, f"norm.{name}(x, loc, scale)", f"norm.{name}", None) for name in ("logpdf", "pdf", "cdf", "sf")),
    ("loc, scale = 1, 2", "stats.norm(loc, scale).logpdf(x)", "norm.logpdf", None),
    (
        "mean, cov = array[0], array @ array.T",
        "stats.multivariate_normal.logpdf(x, mean, cov)",
        "stats.multivariate_normal.logpdf",
        None,
    ),
    (INTEGRAL, "integrate.quad(f, a, b)[0]", "integrate.quad", None),
    ("xp, fp = np.array([0.0, 3]), x**2", "interpolate.interp1d(xp, fp)(x)", "interpolate.interp1d", None),
    ("kernel, mode = x**2, 'full'", "signal.fftconvolve(x, kernel, mode)", "signal.fftconvolve", None),
    ("t = x[0]", "(t * matrix) @ x", "a tensor can't meet a sparse array.", None),
]


def suggested_programs(setup, message):
    """A function for each expression that the message quotes, which runs the assignments quoted before it."""
    for code in re.findall("`(.*?)`", message.partition(". ")[2]):
        if re.match(r"[\w, ]+ = ", code):
            setup += f"; {code}"
        else:
            yield program(f"made = {code}", setup, "made[0] if isinstance(made, tuple) else made")


@pytest.mark.parametrize(("setup", "call", "name", "equivalent"), CALLS, ids=[call for _, call, _, _ in CALLS])
def test_the_error_names_the_call_and_its_suggestion_works(setup, call, name, equivalent):
    def total(fn):
        return lambda x: np.sum(np.sin(fn(x)))

    original = program(f"made = {call}", setup, "made")
    message = refusal(grad(total(original)), POINT)
    assert message.startswith(f"prompt:3: {name} ")
    if name not in (
        "integrate.quad",
        "np.float64",
        "a tensor can't meet a sparse array.",
    ):  # without a gradient, a trace may read a number, though never an array
        assert refusal(sj.compile(original), POINT).startswith(f"prompt:3: {name} ")

    on_arrays = total(program("pass", setup, f"np.asarray({equivalent or call})"))
    slopes = [(on_arrays(POINT + step) - on_arrays(POINT - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    fixes = list(suggested_programs(setup, message))
    assert fixes
    for fixed in fixes:
        value, gradient = sj.func.value_and_grad(total(fixed))(POINT)
        assert_close(value, on_arrays(POINT), 1e-9)
        assert_close(gradient, slopes, 1e-6)


def test_a_call_with_no_counterpart_is_sent_to_function():
    assert re.match(r"prompt:3: linalg.logm .* sj.Function", refusal(program("linalg.logm(array * x)"), leaf(POINT)))


def test_an_unsupported_function_is_named_at_the_users_line():
    assert re.match(r"prompt:3: the ufunc yv .* sj.Function", refusal(program("special.yv(0, x)"), leaf(POINT)))
    assert re.match(r"prompt:3: array.clip .*`sj.tensor\(array\)`", refusal(program("array.clip(0, t)"), leaf(POINT)))


def test_a_draw_from_an_unnamed_generator_is_sent_to_ours():
    assert "sj.random.default_rng" in refusal(program("np.random.default_rng(0).normal(t)"), leaf(POINT))


@pytest.mark.parametrize("way", ["grad", "compile"])
@pytest.mark.parametrize(
    ("line", "name"), [("pd.Series([t, x[1]]).mean()", "Series.mean"), ("row = pd.Series(out); row[0] = t", "Series")]
)
def test_a_conversion_by_pandas_is_refused_at_the_users_line(line, name, way):
    pytest.importorskip("pandas")
    fn = program(line, "import pandas as pd; t = x[0]; out = np.zeros(2)")
    message = refusal(TAKING_A_GRADIENT[way], fn)
    assert message.startswith(f"prompt:3: {name} turns") and "np.stack" in message


@pytest.mark.parametrize("way", ["grad", "compile"])
@pytest.mark.parametrize(
    ("line", "name"), [("sparse.diags(x)", "diags"), ("stats.gaussian_kde(array[0], bw_method=t)", "gaussian_kde")]
)
def test_a_library_that_rejects_a_tensor_itself_gets_a_note(line, name, way):
    with pytest.raises(ValueError, match=f"prompt:3: {name} was given a tensor.* (Write `np|Use stagejit.scipy)"):
        TAKING_A_GRADIENT[way](program(line))


@pytest.mark.parametrize("line", ["np.linalg.inv(0 * array * x)", "optimize.brentq(math.exp, 0, 1)"])
def test_an_error_that_has_another_cause_gets_no_note(line):
    with pytest.raises(ValueError) as caught:
        grad(program(line))(POINT)
    assert not hasattr(caught.value, "__notes__")


def test_an_update_or_an_index_of_an_ndarray_has_its_own_fix():
    assert "`array = array * t`" in refusal(program("out *= x"), leaf(POINT))
    message = refusal(sj.compile(program("array[x]")), np.array([1, 0]))
    assert message.startswith("prompt:3: indexing an ndarray")
    (fixed,) = suggested_programs("t = x", message)
    assert sj.compile(fixed)(np.array([1, 0])).tolist() == MATRIX[::-1].tolist()


def test_a_conversion_inside_an_installed_package_names_the_users_line_too():
    package = {"np": np}
    path = f"{sysconfig.get_path('purelib')}/plotting.py"
    exec(compile("def plot(y):\n return np.asarray(y)", path, "exec"), package)
    plotting = types.SimpleNamespace(plot=package["plot"])
    with pytest.raises(TypeError, match=r"plotting.py:2: np.asarray .* from plotting.plot at .*test_conversions.py"):
        plotting.plot(leaf(1.0))
