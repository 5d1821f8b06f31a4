"""What to write in place of a call that can't take tensors. The tests run the code that is quoted here."""

from importlib import import_module

ARRAY_TO_FILL = (
    "Make the array a tensor: import stagejit.numpy as np, whose constructors give tensors, "
    "or write `out = np.zeros_like(t, shape=shape)`."
)
ON_DATA = "Where no gradient is wanted, the function of that name in stagejit.numpy takes tensors."
CUSTOM_FUNCTION = "Write it in NumPy's functions, or wrap it in an sj.Function, whose backward gives its derivative."

_NAMESPACE = "With import stagejit.numpy as np, this works as it is written."
_NESTED = "`np.array(items, like=t)`, where t is any of the tensors and the lists may nest"
_SOLVE = "Write `np.linalg.solve(a, b)`, with the matrix itself."
_FACTORED = "Write `sj.scipy.linalg.{0}_solve(sj.scipy.linalg.{0}_factor(a), b)`."
_ROOT = (
    "Find the root with plain numbers, such as a.item(), and then repeat Newton's step on tensors, "
    "`root = root - f(root, a) / slope(root, a)`: n steps make 2**n - 1 orders of derivatives exact. "
    "Or wrap the solver in an sj.Function."
)
_QUADRATURE = (
    "Use a fixed rule: `nodes, weights = np.polynomial.legendre.leggauss(50)`, and then "
    "`(b - a) / 2 * np.sum(weights * f(a + (b - a) / 2 * (nodes + 1)))`. Or wrap the integral in an sj.Function."
)
_TIME_STEPS = "Write the time steps as a loop over tensors, or wrap the solver in an sj.Function."
_MINIMUM = (
    "To minimise a function of tensors, use sj.optim.minimize, or sj.compile(fn, ndarrays=True). "
    "To differentiate the minimum, wrap the solver in an sj.Function."
)
_SPARSE = (
    "A sparse matrix is a constant, which meets a tensor in a matrix product. "
    "To scale it by a tensor, scale the product: `t * (matrix @ x)`."
)

# By the part of NumPy or SciPy, and then by the function. "" stands for the part's other functions.
_REMEDIES: dict[str, dict[str, str]] = {
    "numpy": {
        **dict.fromkeys(
            ("array", "asarray", "asanyarray", "ascontiguousarray", "fromiter"),
            f"{_NAMESPACE} With plain NumPy, join a list of tensors with `np.stack(items)`, or with {_NESTED}.",
        ),
        **dict.fromkeys(
            ("stack", "vstack", "hstack", "column_stack", "concatenate"),
            f"NumPy doesn't see the tensors in a list within a list. Write {_NESTED}. {_NAMESPACE}",
        ),
        **dict.fromkeys(("float64", "float32"), "Write `t.astype(dtype)`."),
        **dict.fromkeys(("copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "at"), ARRAY_TO_FILL),
        "np.r_": f"Write `np.hstack(items)`. {_NAMESPACE}",
        "np.c_": f"Write `np.column_stack(items)`. {_NAMESPACE}",
        "full_like": f"Write `np.full_like(sj.tensor(array), t)`. {_NAMESPACE}",
        "full": f"Write `np.full(shape, t, like=t)`. {_NAMESPACE}",
        "arange": "Write `start + step * np.arange(count)`.",
        "vectorize": "Write `sj.func.vmap(f)(x)`.",
        "": "If the tensors are in a list, NumPy doesn't see them: import stagejit.numpy as np, which does, "
        "or pass `np.stack(items)`. "
        "If not, make the array that it works on, and any out=, a tensor too, or wrap the call in an sj.Function.",
    },
    "numpy.ndarray": {
        **dict.fromkeys(("fill", "put", "__setitem__"), ARRAY_TO_FILL),
        "dot": "Write `array @ t`.",
        "": "An ndarray's methods don't take tensors. Make the array a tensor first: `sj.tensor(array)`. "
        "The constructors of stagejit.numpy give tensors.",
    },
    "numpy.random": {"": "Draw from `sj.random.default_rng(seed)`, whose normal, gamma and other draws take tensors."},
    "numpy.polynomial": {"": "For a power series, write `np.polyval(coefficients[::-1], x)`. " + CUSTOM_FUNCTION},
    "scipy.linalg": {
        **{
            name: f"Write `sj.scipy.linalg.{name}(a)`."
            for name in ("inv", "det", "norm", "pinv", "eigh", "eigvalsh", "cholesky", "expm", "sqrtm", "svd", "qr")
        },
        **{name: f"Write `sj.scipy.linalg.{name}(a, b)`." for name in ("solve", "solve_triangular", "lstsq")},
        **dict.fromkeys(("cho_factor", "cho_solve"), _FACTORED.format("cho")),
        **dict.fromkeys(("lu_factor", "lu_solve"), _FACTORED.format("lu")),
        "": "sj.scipy.linalg has the linear algebra that takes tensors. Wrap any other in an sj.Function.",
    },
    "scipy.special": {
        **{name: f"Write `sj.special.{name}(x)`." for name in ("logsumexp", "softmax", "log_softmax")},
        "polygamma": "Write `sj.special.polygamma(n, x)`.",
        "": "stagejit.scipy.special has the special functions that take tensors. Wrap any other in an sj.Function.",
    },
    "scipy.stats": {
        **{
            f"norm.{name}": f"Write `sj.scipy.stats.norm.{name}(x, loc, scale)`."
            for name in ("logpdf", "pdf", "cdf", "sf")
        },
        "multivariate_normal.logpdf": "Write `sj.scipy.stats.multivariate_normal.logpdf(x, mean, cov)`.",
        "": "Write `from stagejit.scipy import stats`, which has the common distributions for tensors.",
    },
    "scipy.fft": {"": "Import it from stagejit.scipy.fft, whose transforms take tensors."},
    "scipy.sparse": {
        "": _SPARSE,
        **dict.fromkeys(("diags", "diags_array"), "Write `np.diag(t)`, which is dense."),
        "spsolve": _SOLVE + " For a large one, wrap the solver in an sj.Function.",
    },
    "scipy.integrate": {
        **dict.fromkeys(("quad", "quad_vec", "fixed_quad", "dblquad", "tplquad", "nquad"), _QUADRATURE),
        **dict.fromkeys(("solve_ivp", "odeint"), _TIME_STEPS),
    },
    "scipy.optimize": {
        **dict.fromkeys(("brentq", "brenth", "bisect", "ridder", "toms748", "newton", "root_scalar"), _ROOT),
        **dict.fromkeys(("fsolve", "root"), _ROOT),
        **dict.fromkeys(("minimize", "minimize_scalar", "least_squares", "curve_fit"), _MINIMUM),
        **dict.fromkeys(("golden", "brent", "fminbound"), _MINIMUM),
    },
    "scipy.interpolate": {"": "For linear interpolation, write `np.interp(x, xp, fp)`. " + CUSTOM_FUNCTION},
    "scipy.signal": dict.fromkeys(("fftconvolve", "oaconvolve"), "Write `sj.scipy.signal.convolve(x, kernel, mode)`."),
    "pandas": {
        "": "pandas computes with plain numbers. Join the tensors with `np.stack(items)`, and use NumPy on that."
    },
    "stagejit.eager": {"": f"Join a list of tensors with `np.stack(items)`, or with {_NESTED}."},
}


def remedy_for(module: str, function: str) -> str:
    """`function` is a function's name, or for a distribution something like `norm.pdf`."""
    package, *inner = module.split(".")
    known = _REMEDIES.get(".".join([package, *inner[:1]])) or _REMEDIES.get(package, {})
    remedy = known.get(function) or known.get("", CUSTOM_FUNCTION)
    if package != "scipy":
        return remedy
    if "`sj.scipy." in remedy:
        return remedy
    if (ours := _counterpart(inner, function)) is None:
        return f"{remedy} SciPy's functions for tensors are in stagejit.scipy."
    pointer = f"Use {ours}, which takes tensors."
    return f"{pointer} Or else: {remedy}" if function in known else pointer


def _counterpart(path: list[str], function: str) -> str | None:
    """The name in `stagejit.scipy` of a function in the submodule `path` of SciPy. That layer is imported by name."""
    names = [part for part in path if not part.startswith("_")] + function.split(".")
    found = import_module("stagejit.scipy")
    for name in names:
        if (found := getattr(found, name, None)) is None:  # type: ignore[assignment]
            return None
    return None if path[:1] == ["sparse"] else ".".join(["stagejit.scipy", *names])  # its matrices are constants too
