"""Each special function, its counterpart in mpmath, and points in its tails and around each change of method."""

import numpy as np
from extras import optional

mp = optional("mpmath")


def both_signs(*sizes):
    return [*sizes, *(-size for size in sizes if size)]


def _ndtri(p):
    return -_ndtri(1 - p) if p > 0.5 else mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), -mp.sqrt(-2 * mp.log(2 * p)))


def _scaled_i(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


def _spherical_j(n):
    return lambda x: x**n / mp.fac2(2 * n + 1) * mp.hyp0f1(n + 1.5, -x * x / 4)


def _owens_t(h, a):
    """The rule is fixed, so that its error is as smooth as the function."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    points = [(a * (mp.mpf(x) + 1) / 2) ** 2 + 1 for x in nodes]
    return a * mp.fdot(weights, [mp.exp(-h * h * t / 2) / t for t in points]) / (4 * mp.pi)


def _lower_gamma(a, x):
    return x**a * mp.exp(-x) * mp.rgamma(a + 1) * mp.hyp1f1(1, a + 1, x, maxterms=10**5)


def _lower_beta(a, b, x):
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**5)


# Ours, as a function of the module and the arguments; the oracle; the points.
CASES = {
    "gamma": (lambda s, x: s.gamma(x), lambda x: mp.gamma(x), [1e-9, 0.3, 1, 5, 30.5, 160, -0.5, -3.01, -20.3]),
    "rgamma": (lambda s, x: s.rgamma(x), lambda x: mp.rgamma(x), [0, -3, 0.4, 0.6, 25, -20.3]),
    "factorial": (lambda s, x: s.factorial(x), lambda x: mp.factorial(x), [0, 3, 7.5]),
    "loggamma": (lambda s, x: s.loggamma(x), lambda x: mp.loggamma(x), [0.3, 1e5]),
    "multigammaln": (
        lambda s, x: s.multigammaln(x, 2),
        lambda x: mp.loggamma(x) + mp.loggamma(x - 0.5) + mp.log(mp.pi) / 2,
        [0.6, 40],
    ),
    "betaln": (
        lambda s, a, b: s.betaln(a, b),
        lambda a, b: mp.log(mp.beta(a, b)),
        [(2, 2), (1e-5, 0.5), (0.5, 1e9), (1e6, 1e6), (11, 3)],
    ),
    "beta": (lambda s, a, b: s.beta(a, b), lambda a, b: mp.beta(a, b), [(1, 1), (-0.5, 3.25), (12, 30)]),
    "poch": (
        lambda s, z, m: s.poch(z, m),
        lambda z, m: mp.gamma(z + m) * mp.rgamma(z),
        [(3, 2), (0, 3), (1e7, 0.5), (-4.5, 2.25), (2, 0)],
    ),
    "binom": (
        lambda s, n, k: s.binom(n, k),
        lambda n, k: mp.gamma(n + 1) * mp.rgamma(k + 1) * mp.rgamma(n - k + 1),
        [(6, 3), (5, 0), (3, 5), (1e6, 2.5), (-0.5, 4)],
    ),
    "zeta": (lambda s, x: s.zeta(x), lambda x: mp.zeta(x), [0, 0.5, 1.001, 2, 40, -0.3, -2, -11.5]),
    "hurwitz": (lambda s, x, q: s.zeta(x, q), lambda x, q: mp.zeta(x, q), [(2, 1), (1.1, 1e-3), (3.5, 1e4)]),
    "erfcx": (
        lambda s, x: s.erfcx(x),
        lambda x: mp.erfc(x) * mp.exp(x * x),
        [0, 1.2, 1.3, 1.99, 2, 7, 1e3, 1e8, -1, -8],
    ),
    "erfinv": (lambda s, x: s.erfinv(x), lambda x: mp.erfinv(x), both_signs(0, 1e-20, 0.5, 0.996, 0.997, 1 - 2**-20)),
    "erfcinv": (lambda s, x: s.erfcinv(x), lambda x: -_ndtri(x / 2) / mp.sqrt(2), [1e-10, 0.3, 1.9]),
    "ndtri": (lambda s, x: s.ndtri(x), _ndtri, [1e-100, 1e-12, 0.01, 0.4, 0.999]),
    "log_ndtr": (
        lambda s, x: s.log_ndtr(x),
        lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)),
        [0, 1, 6, 30, -1e-3, -2.5, -3, -40, -1e4],
    ),
    "dawsn": (
        lambda s, x: s.dawsn(x),
        lambda x: x * mp.hyp1f1(1, 1.5, -x * x),
        [0, 0.5, -3, 6.7, 6.8, -1e6],
    ),
    "owens_t": (lambda s, h, a: s.owens_t(h, a), _owens_t, [(0, 0), (0.5, -0.25), (-6, 0.5), (0, 2), (-1.5, 1.25)]),
    "j0": (lambda s, x: s.j0(x), lambda x: mp.besselj(0, x), [0, 1e-9, 3, -9.5, 21, 23, -1e4]),
    "j1": (lambda s, x: s.j1(x), lambda x: mp.besselj(1, x), [0, -1e-9, 3, -23]),
    "jv": (lambda s, x: s.jv(-5, x), lambda x: mp.besselj(-5, x), [0, 1e-3, 4, -30]),
    "jv of a high order": (lambda s, x: s.jv(100, x), lambda x: mp.besselj(100, x), [40, 99, 101.5, 500]),
    "spherical_jn": (lambda s, x: s.spherical_jn(2, x), _spherical_j(2), [0, 1e-4, 2.5, -3.5, 200]),
    "i0": (lambda s, x: s.i0(x), lambda x: mp.besseli(0, x), [0, 1e-9, -3, 23, 25, -80]),
    "i1": (lambda s, x: s.i1(x), lambda x: mp.besseli(1, x), [0, 3, -25]),
    "i0e": (lambda s, x: s.i0e(x), _scaled_i(0), [1e-3, -3, 23, 25, -1e7]),
    "i1e": (lambda s, x: s.i1e(x), _scaled_i(1), [1e-3, -3, 23, -25, 1e7]),
    "iv": (lambda s, x: s.iv(3, x), lambda x: mp.besseli(3, x), [0, -2, 28, 29]),
    "k0": (lambda s, x: s.k0(x), lambda x: mp.besselk(0, x), [1e-9, 1.4, 1.5, 200]),
    "k1e": (lambda s, x: s.k1e(x), lambda x: mp.besselk(1, x) * mp.exp(x), [1e-5, 1.5, 1e6]),
    "kv": (lambda s, x: s.kv(3, x), lambda x: mp.besselk(3, x), [0.1, 2]),
    "exp1": (lambda s, x: s.exp1(x), lambda x: mp.e1(x), [1e-9, 0.99, 1, 10, 80]),
    "expi": (lambda s, x: s.expi(x), lambda x: mp.ei(x), [1e-9, 3, 43, 45, -0.5, -30]),
    "expn": (lambda s, x: s.expn(np.float32(5), x), lambda x: mp.expint(5, x), [1e-3, 0.9, 1, 50]),
    "si": (lambda s, x: s.sici(x)[0], lambda x: mp.si(x), [0, 1e-9, 3.9, -4, 100]),
    "ci": (lambda s, x: s.sici(x)[1], lambda x: mp.ci(x), [1e-9, 3.9, 4, 1e5]),
    "fresnel sine": (lambda s, x: s.fresnel(x)[0], lambda x: mp.fresnels(x), [0, 1e-3, 1.5, -1.7, 20.25]),
    "fresnel cosine": (lambda s, x: s.fresnel(x)[1], lambda x: mp.fresnelc(x), [0, 1.5, 1.7]),
    "spence": (lambda s, x: s.spence(x), lambda x: mp.polylog(2, 1 - x).real, [1e-6, 0.2, 0.3, 1, 3.9, 4.1, 1e6]),
    "entr": (lambda s, x: s.entr(x), lambda x: -x * mp.log(x), [1e-9, 1, 7]),
    "rel_entr": (lambda s, x, y: s.rel_entr(x, y), lambda x, y: x * mp.log(x / y), [(1, 1), (1e-9, 3), (5, 0.1)]),
    "kl_div": (lambda s, x, y: s.kl_div(x, y), lambda x, y: x * mp.log(x / y) - x + y, [(1, 1), (5, 0.1)]),
    "exprel": (lambda s, x: s.exprel(x), lambda x: mp.hyp1f1(1, 2, x), [0, 1e-9, 0.9, -1, 50, -1e4]),
    "boxcox": (
        lambda s, x, y: s.boxcox(x, y),
        lambda x, y: mp.log(x) * mp.hyp1f1(1, 2, y * mp.log(x)),
        [(2, 0), (1, 0.5), (0.1, 1e-9), (30, -2)],
    ),
    "boxcox1p": (
        lambda s, x, y: s.boxcox1p(x, y),
        lambda x, y: mp.log1p(x) * mp.hyp1f1(1, 2, y * mp.log1p(x)),
        [(0, 0), (3, 1.5)],
    ),
    "gammainc": (
        lambda s, a, x: s.gammainc(a, x),
        _lower_gamma,
        [(0.01, 0.5), (1, 1e-9), (2, 3), (2.5, 3.6), (10, 0.5), (500, 480)],
    ),
    "gammaincc": (
        lambda s, a, x: s.gammaincc(a, x),
        lambda a, x: 1 - _lower_gamma(a, x),
        [(0.01, 1.1), (1, 1), (3, 60), (200, 260)],
    ),
    "betainc": (
        lambda s, a, b, x: s.betainc(a, b, x),
        _lower_beta,
        [(1, 1, 0.5), (0.01, 0.02, 0.25), (2, 3, 1e-8), (30, 0.5, 0.75), (0.5, 400, 0.005), (300, 200, 0.625)],
    ),
    "betaincc": (lambda s, a, b, x: s.betaincc(a, b, x), lambda a, b, x: 1 - _lower_beta(a, b, x), [(2, 60, 0.5)]),
    "lpmv": (
        lambda s, x: s.lpmv(2, 4, x),
        lambda x: 7.5 * (7 * x * x - 1) * (1 - x * x),
        [0, 0.3, 1, -1],
    ),
    "sph_legendre_p": (
        lambda s, x: s.sph_legendre_p(3, 1, x)[0],
        lambda x: -mp.sqrt(21 / mp.pi) / 8 * mp.sin(x) * (5 * mp.cos(x) ** 2 - 1),
        [0, 1e-9, 1, np.pi / 2, 3],
    ),
}
