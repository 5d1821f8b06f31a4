"""Three derivatives of the array functions and of `np.linalg`, against mpmath and JAX.

NumPy itself runs most expressions on arrays of mpmath's numbers, and differences at 80 digits are exact in float64.
"""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import quick_xla
from array_function_cases import ALL
from expressions import each_of, function_of, smooth
from extras import optional
from harness import assert_close, derivatives, leaf, normal

jax = optional("jax")
jnp = optional("jax.numpy")
mp = pytest.importorskip("mpmath")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

# `z` has zeros, and the second determinant is singular.
MORE = """
np.linalg.inv(q); np.linalg.solve(q, m); np.linalg.det(q); np.linalg.det(z[[0, 1, 1], :3] + np.diag(z[1, [0, 1, 0]]))
np.linalg.slogdet(q)[1]; np.linalg.cholesky(q + 4 * np.eye(3)); np.linalg.eigvalsh(q); np.linalg.eigh(q)[0]
np.linalg.eigh(q)[1] ** 2; np.linalg.svdvals(m); np.linalg.pinv(m); np.linalg.pinv(x[0, :2].T); np.polyfit(w, v, 2)
np.linalg.matrix_power(q, 3); np.linalg.lstsq(m.T, v)[0]; np.linalg.multi_dot([q, m, v]); np.linalg.norm(z, axis=1)
np.cumsum(z, 1); np.cumprod(z, 1); np.cumprod(z[::-1], 0); np.sort(m); np.median(m, 1); np.quantile(m, 0.25, 1)
np.interp(m[0] + 1.5, w, v); np.clip(m, -s, w); np.linalg.norm(m, 1); np.linalg.norm(m, np.inf); np.linalg.norm(m)
"""

# Ties, and the functions that NumPy computes only in float64. JAX would take too long to compile all the rest.
BY_JAX = """
z.prod(0, where=b); m.var(1, where=b); z.max(1); z.min(0); np.ptp(z, 0); np.cov(m, aweights=w); np.corrcoef(v, w)
np.gradient(m, s)[0]; np.geomspace(s, w, 3); np.unwrap(5 * v)
np.linalg.norm(z[0], 4); np.linalg.norm(v, 1.5); np.linalg.norm(v, -1)
"""
NOT_BY_MPMATH = (
    r"(sum|prod|mean|var)\(.*where|z\.m[ai]|ptp\(z"
    r"|cov|corrcoef|gradient|bincount|geomspace|unwrap|descending|np.ones\(3"
)


def _on_matrices(function):
    return lambda *arrays: np.array(function(*[mp.matrix(x.tolist()) for x in arrays]).tolist())


def _symmetric(a):
    return mp.matrix((np.tril(a) + np.tril(a, -1).T).tolist())


def _eigh(a):
    values, vectors = mp.eigsy(_symmetric(a))
    return np.array(list(values)), np.array(vectors.tolist())


def _pinv(a):
    return _pinv(a.T).T if len(a) < a.shape[1] else _inv(a.T @ a) @ a.T


def _det(a):
    return a[0] @ np.cross(a[1], a[2])


def _interp(x, xp, fp):
    shares = np.clip((x[:, None] - xp[:-1]) / np.diff(xp), 0, 1)
    return fp[0] + shares @ np.diff(fp)


class _Replacing(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(self.module, name)


# What NumPy would compute in float64, or not at all.
_inv = _on_matrices(mp.inverse)
PRECISE = _Replacing(
    module=np,
    interp=_interp,
    polyfit=lambda x, y, degree: _pinv(np.vander(x, degree + 1)) @ y,
    linalg=_Replacing(
        module=np.linalg,
        inv=_inv,
        pinv=_pinv,
        solve=lambda a, b: _inv(a) @ b,
        lstsq=lambda a, b: [_pinv(a) @ b],
        det=_det,
        slogdet=lambda a: (None, mp.log(abs(_det(a)))),
        cholesky=lambda a: np.array(mp.cholesky(_symmetric(a)).tolist()),
        eigh=_eigh,
        eigvalsh=lambda a: _eigh(a)[0],
        svdvals=lambda a: _eigh(a @ a.T)[0][::-1] ** 0.5,
    ),
)


def _moved(x, t):
    direction = normal(*x.shape, seed=5)
    if isinstance(t, mp.mpf):
        return np.asarray(np.frompyfunc(lambda start, step: start + t * step, 2, 1)(x, direction))
    return x + t * direction


def along_line(expressions, library, t):
    """Their weighted elements, once every float array has moved a distance `t` in a fixed direction."""
    fn, arrays = function_of(expressions, library)
    results = fn(*[_moved(x, t) if x.dtype.kind == "f" else x for x in arrays])
    flat = library.concatenate([library.ravel(x) for x in results])
    return flat * (0.1 * normal(flat.size))


def three_derivatives(expressions):
    t = leaf(0.0)
    return derivatives(np.sin(1 + along_line(expressions, np, t)).sum(), t, 3)  # the sine bends a linear function


@pytest.mark.parametrize(
    "expression", [x for x in ALL if smooth(x) and not re.search(NOT_BY_MPMATH, x)] + each_of(MORE)
)
def test_three_derivatives_match_mpmath(expression):
    with mp.workdps(80):
        step = mp.mpf(10) ** -12
        a, b, c, d = (
            mp.fsum(map(mp.sin, 1 + along_line(expression, PRECISE, k * step))) for k in (-1.5, -0.5, 0.5, 1.5)
        )
        expected = (c - b) / step, (a - b - c + d) / (2 * step**2), (d - 3 * c + 3 * b - a) / step**3
    assert_close(three_derivatives(expression), np.array(expected, float), 1e-10)


def test_three_derivatives_match_jax():
    def and_slope(fn):
        return lambda t: (lambda values, slopes: (*values, slopes[-1]))(*jax.jvp(fn, (t,), (1.0,)))

    expressions = "; ".join(each_of(BY_JAX))
    with jax.enable_x64():
        oracle = jax.jit(
            and_slope(and_slope(and_slope(lambda t: (jnp.sin(1 + along_line(expressions, jnp, t)).sum(),))))
        )
        expected = oracle.lower(0.0).compile(quick_xla.OPTIONS)(0.0)[1:]
    assert_close(three_derivatives(expressions), expected, 1e-10)
