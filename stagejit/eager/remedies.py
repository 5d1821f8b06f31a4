"""What to write in place of a call that can't take tensors. The tests run the code that is quoted here."""

ARRAY_TO_FILL = "Make the array a tensor, as in `out = np.zeros_like(t, shape=shape)`, or join the parts with np.stack."
CUSTOM_FUNCTION = "Write it in NumPy's functions, or wrap it in an sj.Function, whose backward gives its derivative."

_NESTED = "`np.array(items, like=t)`, where t is any of the tensors and the lists may nest"
_SOLVE = "Write `np.linalg.solve(a, b)`, with the matrix itself."
_CHOLESKY_SOLVE = (
    "Factor with `low = np.linalg.cholesky(a)`, and solve with `np.linalg.solve(low.T, np.linalg.solve(low, b))`."
)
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
    "For a product with a vector, write `coo = matrix.tocoo()` and "
    "`np.bincount(coo.row, coo.data * x[coo.col], minlength=coo.shape[0])`. A small matrix can be dense: "
    "`matrix.toarray() @ x`."
)
_CONVOLVE = "For one axis, write `np.convolve(x, kernel, mode)`; for images there is sj.nn.Conv2d."

# By the part of NumPy or SciPy, and then by the function. "" stands for the part's other functions.
_REMEDIES: dict[str, dict[str, str]] = {
    "numpy": {
        **dict.fromkeys(
            ("array", "asarray", "asanyarray", "ascontiguousarray", "fromiter"),
            f"A tensor needs no conversion. Join a list of them with `np.stack(items)`, or with {_NESTED}.",
        ),
        **dict.fromkeys(
            ("stack", "vstack", "hstack", "column_stack", "concatenate"),
            f"NumPy doesn't see the tensors in a list within a list. Write {_NESTED}.",
        ),
        **dict.fromkeys(("float64", "float32"), "Write `t.astype(dtype)`."),
        **dict.fromkeys(("copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "at"), ARRAY_TO_FILL),
        "np.r_": "Write `np.hstack(items)`.",
        "np.c_": "Write `np.column_stack(items)`.",
        "full_like": "Write `np.full_like(sj.tensor(array), t)`.",
        "full": "Write `np.full(shape, t, like=t)`.",
        "arange": "Write `start + step * np.arange(count)`.",
        "vectorize": "Write `sj.func.vmap(f)(x)`.",
        "": "If the tensors are in a list, NumPy doesn't see them: pass `np.stack(items)`. "
        "If not, make the array that it works on, and any out=, a tensor too, or wrap the call in an sj.Function.",
    },
    "numpy.ndarray": {
        **dict.fromkeys(("fill", "put", "__setitem__"), ARRAY_TO_FILL),
        "dot": "Write `array @ t`.",
        "": "An ndarray's methods don't take tensors. Make the array a tensor first: `sj.tensor(array)`.",
    },
    "numpy.random": {
        "": "Draw from `sj.random.default_rng(seed)`, whose normal, uniform and exponential take tensors."
    },
    "numpy.polynomial": {"": "For a power series, write `np.polyval(coefficients[::-1], x)`. " + CUSTOM_FUNCTION},
    "scipy.linalg": {
        **{name: f"Write `np.linalg.{name}(a)`." for name in ("inv", "det", "norm", "pinv", "eigh", "eigvalsh")},
        **dict.fromkeys(("solve", "solve_triangular", "lu_factor", "lu_solve"), _SOLVE),
        **dict.fromkeys(("cho_factor", "cho_solve"), _CHOLESKY_SOLVE),
        "cholesky": "Write `np.linalg.cholesky(a).T` for SciPy's upper factor.",
        "lstsq": "Write `np.linalg.lstsq(a, b)`.",
    },
    "scipy.special": {
        **{name: f"Write `sj.special.{name}(x)`." for name in ("logsumexp", "softmax", "log_softmax")},
        "polygamma": "Write `sj.special.polygamma(n, x)`.",
        "": "sj.special has the special functions that take tensors. Wrap any other in an sj.Function.",
    },
    "scipy.stats": {
        "norm.logpdf": "Write `-0.5 * ((x - loc) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))`.",
        "norm.pdf": "Write `np.exp(-0.5 * ((x - loc) / scale) ** 2) / (scale * np.sqrt(2 * np.pi))`.",
        "norm.cdf": "Write `sj.special.ndtr((x - loc) / scale)`.",
        "norm.sf": "Write `sj.special.ndtr((loc - x) / scale)`.",
        "multivariate_normal.logpdf": "Write "
        "`-0.5 * ((x - mean) @ np.linalg.solve(cov, x - mean) + np.linalg.slogdet(2 * np.pi * cov)[1])`.",
        "": "Write its formula with NumPy's functions and those of sj.special, such as gammaln and xlogy.",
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
        **dict.fromkeys(("trapezoid", "simpson"), "Write `np.trapezoid(y, x)`, for the trapezoidal rule."),
    },
    "scipy.optimize": {
        **dict.fromkeys(("brentq", "brenth", "bisect", "ridder", "toms748", "newton", "root_scalar"), _ROOT),
        **dict.fromkeys(("fsolve", "root"), _ROOT),
        **dict.fromkeys(("minimize", "minimize_scalar", "least_squares", "curve_fit"), _MINIMUM),
        **dict.fromkeys(("golden", "brent", "fminbound"), _MINIMUM),
    },
    "scipy.interpolate": {"": "For linear interpolation, write `np.interp(x, xp, fp)`. " + CUSTOM_FUNCTION},
    "scipy.signal": dict.fromkeys(("convolve", "fftconvolve", "convolve2d"), _CONVOLVE),
    "scipy.spatial": {"cdist": "For Euclidean distances, write `np.linalg.norm(a[:, None] - b, axis=-1)`."},
    "pandas": {
        "": "pandas computes with plain numbers. Join the tensors with `np.stack(items)`, and use NumPy on that."
    },
    "stagejit.eager": {"": f"Join a list of tensors with `np.stack(items)`, or with {_NESTED}."},
}


def remedy_for(module: str, function: str) -> str:
    """`function` is a function's name, or for a distribution something like `norm.pdf`."""
    package, *inner = module.split(".")
    known = _REMEDIES.get(".".join([package, *inner[:1]])) or _REMEDIES.get(package, {})
    return known.get(function) or known.get("", CUSTOM_FUNCTION)
