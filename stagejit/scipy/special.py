"""Special functions. Each gives SciPy's own result when no argument is a tensor."""

import math
from typing import Any

import numpy as np
import scipy.special
from scipy.special import (
    beta,
    betainc,
    betaincc,
    betaln,
    binom,
    boxcox,
    boxcox1p,
    dawsn,
    entr,
    erfcinv,
    erfcx,
    erfinv,
    exp1,
    expi,
    expn,
    exprel,
    fresnel,
    gamma,
    gammainc,
    gammaincc,
    gammasgn,
    i0,
    i0e,
    i1,
    i1e,
    iv,
    ive,
    j0,
    j1,
    jn,
    jv,
    k0,
    k0e,
    k1,
    k1e,
    kl_div,
    kv,
    kve,
    log_ndtr,
    loggamma,
    lpmv,
    ndtri,
    owens_t,
    poch,
    psi,
    rel_entr,
    rgamma,
    sici,
    spence,
)

from stagejit.numpy_api import special_gamma, special_legendre
from stagejit.numpy_api.arguments import anywhere, as_array, floating, holds_tensor
from stagejit.numpy_api.expansions import for_each_order, in_float64, integers, magnitude, result_dtype
from stagejit.numpy_api.registry import require_default
from stagejit.numpy_api.special_bessel import HIGHEST_ORDER
from stagejit.numpy_api.ufuncs import applied, where
from stagejit.ops.bessel import spherical_j
from stagejit.special import (
    digamma,
    erf,
    erfc,
    expit,
    gammaln,
    log_expit,
    log_softmax,
    logit,
    logsumexp,
    ndtr,
    polygamma,
    softmax,
    xlog1py,
    xlogy,
)

__all__ = [
    "assoc_legendre_p", "bernoulli", "beta", "betainc", "betaincc", "betaln", "binom", "boxcox", "boxcox1p", "comb",
    "dawsn", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "exp1", "expi", "expit", "expn", "exprel",
    "factorial", "fresnel", "gamma", "gammainc", "gammaincc", "gammaln", "gammasgn", "i0", "i0e", "i1", "i1e", "iv",
    "ive", "j0", "j1", "jn", "jv", "k0", "k0e", "k1", "k1e", "kl_div", "kv", "kve", "legendre_p", "log_expit",
    "log_ndtr", "log_softmax", "loggamma", "logit", "logsumexp", "lpmv", "multigammaln", "ndtr", "ndtri", "owens_t",
    "poch", "polygamma", "psi", "rel_entr", "rgamma", "sici", "softmax", "spence", "sph_harm_y", "sph_legendre_p",
    "spherical_jn", "xlog1py", "xlogy", "zeta",
]  # fmt: skip


def _arrays(*values: Any) -> list[Any]:
    """Stacks any list of tensors, and leaves a Python number weak."""
    return [as_array(x) if isinstance(x, list | tuple) else x for x in values]


def bernoulli(n: int) -> np.ndarray:
    """The first `n + 1` of Bernoulli's numbers. They are constants, so the result is an ndarray."""
    return scipy.special.bernoulli(n)


def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Any:
    """`gamma(n + 1)`, which is 0 for negative `n` unless `extend` is "complex". A tensor can't be `exact`."""
    if not holds_tensor(n):
        return scipy.special.factorial(n, exact, **({} if extend == "zero" else {"extend": extend}))
    require_default("factorial", exact=(exact, False), extend=(extend, "zero", "complex"))
    n = floating(n)
    return in_float64(lambda n: where(n < 0, 0, gamma(n + 1)) if extend == "zero" else gamma(n + 1), n.dtype, n)


def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    """The number of ways to choose `k` of `N` things. A tensor can't be `exact`."""
    if not holds_tensor([N, k]):
        return scipy.special.comb(N, k, exact=exact, repetition=repetition)
    require_default("comb", exact=(exact, False))

    def compute(n: Any, k: Any) -> Any:
        total = n + k - 1 if repetition else n
        count = where((k <= total) & (total >= 0) & (k >= 0), special_gamma.binom(total, k), 0)
        return where((k == 0) & (n >= 0) & (total < 0), 1, count) if repetition else count

    given = _arrays(N, k)
    return in_float64(compute, result_dtype(binom, *given), *given)


def multigammaln(a: Any, d: int) -> Any:
    """The logarithm of the multivariate gamma function of dimension `d`."""
    if not holds_tensor(a):
        return scipy.special.multigammaln(a, d)
    if np.ndim(d) or d != math.floor(d):
        raise ValueError("d should be a positive integer (dimension)")
    a, d = floating(a), int(d)
    if anywhere(a <= (d - 1) / 2):
        raise ValueError(f"condition a > 0.5 * (d-1) ({(d - 1) / 2}) not met")
    return gammaln(a[..., None] - np.arange(d, dtype=a.dtype) / 2).sum(-1) + d * (d - 1) / 4 * math.log(math.pi)


def zeta(x: Any, q: Any = None, out: None = None) -> Any:
    """Riemann's zeta function or, with `q`, Hurwitz's. With a tensor, a negative `q` gives NaN unless it is a pole."""
    if not holds_tensor([x, q]):
        return scipy.special.zeta(x, q, out)
    require_default("zeta", out=(out, None))
    if q is None:
        return in_float64(special_gamma.riemann_zeta, floating(x).dtype, floating(x))

    def hurwitz(s: Any, q: Any) -> Any:
        is_pole = (s == 1) | ((q <= 0) & (q == np.floor(q)))
        return where(s >= 1, where(is_pole, np.inf, special_gamma.hurwitz_zeta(s, q)), np.nan)

    given = _arrays(x, q)
    return in_float64(hurwitz, result_dtype(poch, *given), *given)


def spherical_jn(n: Any, z: Any, derivative: bool = False) -> Any:
    """The spherical Bessel function of the first kind, or its derivative."""
    if not holds_tensor([n, z]):
        return scipy.special.spherical_jn(n, z, derivative)

    def compute(degree: int, x: Any) -> Any:
        if not derivative:
            return applied(spherical_j, x, degree=degree)
        below, above = (applied(spherical_j, x, degree=abs(degree + step)) for step in (-1, 1))
        return (degree * below - (degree + 1) * above) / (2 * degree + 1)

    return for_each_order(compute, integers("spherical_jn", n, 0, HIGHEST_ORDER), floating(z))


def legendre_p(n: Any, z: Any, *, diff_n: int = 0) -> Any:
    """Legendre's polynomial. As in SciPy, the result has a first axis for derivatives; with a tensor, `diff_n` is 0."""
    if not holds_tensor([n, z]):
        return scipy.special.legendre_p(n, z, diff_n=diff_n)
    return assoc_legendre_p(n, 0, floating(z), diff_n=diff_n)


def assoc_legendre_p(n: Any, m: Any, z: Any, *, branch_cut: int = 2, norm: bool = False, diff_n: int = 0) -> Any:
    """The associated Legendre function, shaped as `legendre_p`. With a tensor, `branch_cut` is 2."""
    if not holds_tensor([n, m, z]):
        return scipy.special.assoc_legendre_p(n, m, z, branch_cut=branch_cut, norm=norm, diff_n=diff_n)
    require_default("assoc_legendre_p", branch_cut=(branch_cut, 2), diff_n=(diff_n, 0))
    (n, m), z = special_legendre.degrees_and_orders("assoc_legendre_p", n, m), floating(z)
    return in_float64(lambda z: special_legendre.associated(n, m, z, norm)[None], z.dtype, z)


def _polar_part(name: str, n: Any, m: Any, theta: Any) -> Any:
    n, m = special_legendre.degrees_and_orders(name, n, m)

    def compute(theta: Any) -> Any:
        # A power of the sine is smooth at the poles, where one of `1 - cos(theta) ** 2` is not.
        polynomial = special_legendre.polynomial_part(n, m, np.cos(theta), is_normalised=True)
        return polynomial * magnitude(np.sin(theta)) ** abs(m).astype(float) / math.sqrt(2 * math.pi)

    return in_float64(compute, theta.dtype, theta)


def sph_legendre_p(n: Any, m: Any, theta: Any, *, diff_n: int = 0) -> Any:
    """The spherical harmonic at an azimuth of 0, shaped as `legendre_p`."""
    if not holds_tensor([n, m, theta]):
        return scipy.special.sph_legendre_p(n, m, theta, diff_n=diff_n)
    require_default("sph_legendre_p", diff_n=(diff_n, 0))
    return _polar_part("sph_legendre_p", n, m, floating(theta))[None]


def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any, *, diff_n: int = 0) -> Any:
    """The spherical harmonic at the polar angle `theta` and the azimuth `phi`. With a tensor, `diff_n` is 0."""
    if not holds_tensor([n, m, theta, phi]):
        return scipy.special.sph_harm_y(n, m, theta, phi, diff_n=diff_n)
    require_default("sph_harm_y", diff_n=(diff_n, 0))
    dtype = result_dtype(beta, *_arrays(theta, phi))
    theta, phi = (floating(x).astype(dtype, copy=False) for x in (theta, phi))
    order = special_legendre.degrees_and_orders("sph_harm_y", n, m)[1].astype(dtype)
    return _polar_part("sph_harm_y", n, m, theta) * np.exp(1j * (order * phi))
