"""`stagejit.scipy.special` against SciPy: values, dtypes, the edges of the domains, and what is refused."""

import io

import numpy as np
import pytest
import scipy.special
from harness import array, assert_close, assert_gradients_match_differences, leaf, on_hits

import stagejit as sj
from stagejit.scipy import special

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZES = [0, 1e-30, 1e-3, 0.3, 0.5, 0.9, 1, 1.6, 2, 3, 4.1, 6.9, 12.3, 23, 25, 45.5, 170, np.inf]
ONE = [np.array([*SIZES, *(-size for size in SIZES[1:]), np.nan])]
POSITIVE = np.array([0.01, 0.3, 1, 2, 9.5, 37.25, 200])
SIGNED = np.array([-3.25, -0.5, 0, *POSITIVE])
SHAPES = np.array([-1, 0, *POSITIVE, np.inf, np.nan])
DEGREES, ORDERS, COSINES = np.arange(7)[:, None, None], np.arange(-7, 8)[:, None], [np.array([-1, -0.7, 0.1, 0.99, 1])]

# Each is a function of the module and the arguments, and the values of each argument.
CALLS = {
    name: (lambda s, *xs, name=name: getattr(s, name)(*xs), points)
    for names, points in [
        ("dawsn entr erfcinv erfcx erfinv exp1 expi exprel factorial fresnel gamma gammasgn i0 i0e i1 i1e j0 j1", ONE),
        ("k0 k0e k1 k1e log_ndtr loggamma ndtri rgamma sici spence zeta", ONE),
        ("beta betaln", [np.array([-3.25, *POSITIVE])] * 2),
        ("binom boxcox boxcox1p comb kl_div owens_t poch rel_entr", [SIGNED, SIGNED]),
        ("gammainc gammaincc", [SHAPES, SHAPES]),
        ("betainc betaincc", [SHAPES, SHAPES, np.array([-1, 0, 1e-5, 0.3, 0.5, 0.9, 1, 2])]),
    ]
    for name in names.split()
} | {
    "hurwitz zeta": (lambda s, x, q: s.zeta(x, q), [POSITIVE, np.array([-2, 0, *POSITIVE[1:]])]),
    "comb with repetition": (lambda s, n, k: s.comb(n, k, repetition=True), [np.arange(1.0, 5), np.arange(5.0)]),
    "multigammaln": (lambda s, a: s.multigammaln(a, 3), [POSITIVE + 1]),
    **{
        name: (lambda s, x, name=name: getattr(s, name)(np.array([[-3], [0], [2], [30]]), x), [SIGNED])
        for name in ("jv", "jn", "iv", "ive", "kv", "kve")
    },
    "expn": (lambda s, x: s.expn([[0], [1], [2], [40]], x), [SIGNED]),
    "spherical_jn": (lambda s, x: s.spherical_jn([[0], [1], [9]], x), [np.array([0, *POSITIVE, np.inf])]),
    "its derivative": (lambda s, x: s.spherical_jn([[0], [1], [9]], x, True), [np.array([0, *POSITIVE])]),
    "lpmv": (lambda s, x: s.lpmv(ORDERS, DEGREES - 2, x), COSINES),
    "legendre_p": (lambda s, x: s.legendre_p(DEGREES, x), COSINES),
    "assoc_legendre_p": (lambda s, x: s.assoc_legendre_p(DEGREES, ORDERS, x), COSINES),
    "normalised": (lambda s, x: s.assoc_legendre_p(DEGREES, ORDERS, x, norm=True), [COSINES[0][1:-1]]),
    "sph_legendre_p": (lambda s, x: s.sph_legendre_p(DEGREES, ORDERS, x), [np.array([0, 0.3, 2, np.pi, -1, 4])]),
    "a high degree": (lambda s, x: s.sph_legendre_p(150, [[0], [-70], [150]], x), [np.array([0.7, 2])]),
}


def grids(name, dtype):
    if not hasattr(scipy.special, "sph_harm_y"):
        pytest.skip("the edges of the domains, and Legendre's functions, are those of SciPy 1.15")
    return [x.ravel().astype(dtype) for x in np.meshgrid(*CALLS[name][1])]


def check(name, result, arrays):
    """SciPy is given float64, since some of its float32 loops are less accurate than ours."""
    dtype, actual = arrays[0].dtype, np.array([*map(array, result)] if isinstance(result, tuple) else array(result))
    expected = np.array(CALLS[name][0](scipy.special, *(x.astype(float) for x in arrays))).astype(dtype)
    assert actual.shape == expected.shape
    rtol, atol = (2e-12, 1e-300) if dtype == np.float64 else (2e-5, 1e-36)
    np.testing.assert_allclose(
        actual.astype(dtype), expected, rtol, 1e-14 if "legendre" in name else atol, err_msg=name
    )


def test_nearly_all_of_jaxs_functions_are_there():
    theirs = {name for name in dir(pytest.importorskip("jax.scipy.special")) if name[0] != "_"}
    assert theirs - set(special.__all__) <= {"bessel_jn", "hyp1f1", "hyp2f1", "wofz"}


@pytest.mark.parametrize("name", CALLS)
def test_values_are_scipys(name):
    for dtype in (np.float32, np.float64):
        arrays = grids(name, dtype)
        check(name, CALLS[name][0](special, *map(sj.tensor, arrays)), arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_native_code_gives_scipys_values(dtype):
    names = ["erfcx", "erfinv", "erfcinv", "jv", "spherical_jn", "betainc", "gammaincc", "i0e", "gamma"]
    names = names if dtype == np.float64 else names[:5]  # the others work in float64
    lists = [grids(name, dtype) for name in names]
    results = on_hits(lambda lists: [CALLS[name][0](special, *xs) for name, xs in zip(names, lists)], "cpu")(lists)
    for each in zip(names, results, lists):
        check(*each)


def test_dtypes_are_scipys():
    for ufunc in (special.gamma, special.erfinv, special.betainc, special.jv, special.iv, special.expn):
        for code in "?bhlfd":
            x = np.array([0, 1], code)
            for others in ([2] * (ufunc.nin - 1), [x] * (ufunc.nin - 1)):
                assert ufunc(*others, sj.tensor(x)).dtype == ufunc(*others, x).dtype, (ufunc, code)


def test_integers_come_out_exact():
    n = sj.tensor(np.arange(16))
    assert special.factorial(n).tolist() == np.cumprod([1, *range(1, 16)]).tolist()
    assert special.comb(15, n).sum().item() == 2**15
    assert special.binom(sj.tensor(200.0), 201).item() == 0


def test_ndarrays_give_scipys_own_results():
    assert special.factorial(25, exact=True) == 15511210043330985984000000
    assert_close(special.bernoulli(2), [1, -1 / 2, 1 / 6])
    assert type(special.zeta(POSITIVE)) is type(special.spherical_jn(1, POSITIVE)) is np.ndarray


@pytest.mark.parametrize(
    "call",
    [
        lambda x: special.jv(0.5, x),
        lambda x: special.jv(x, 1.0),
        lambda x: special.iv(31, x),
        lambda x: special.lpmv(1, 2.5, x),
        lambda x: special.factorial(x, exact=True),
        lambda x: special.assoc_legendre_p(2, 1, x, branch_cut=3),
        lambda x: special.sph_legendre_p(2, 1, x, diff_n=1),
    ],
)
def test_what_is_not_supported_is_refused(call):
    with pytest.raises(NotImplementedError):
        call(leaf(2.0))


def test_multigammaln_checks_its_domain():
    with pytest.raises(ValueError, match="not met"):
        special.multigammaln(leaf(1.0), 3)


def test_compositions_survive_saving():
    def fn(x):
        return special.gammainc(x, 2.0) + special.i1e(x) + special.jv(3, x) + special.log_ndtr(x)

    x, file, compiled = leaf([0.5, 30]), io.BytesIO(), sj.compile(fn, backend="numpy")
    compiled(x)
    sj.save(compiled, file)
    loaded = sj.load(io.BytesIO(file.getvalue()))
    assert_close(sj.grad(loaded(x).sum(), x)[0], sj.grad(fn(x).sum(), x)[0])


def test_spherical_harmonics_are_scipys():
    theta, phi = np.array([0.3, 2, 1]), np.array([1, -0.5, 4])
    actual = special.sph_harm_y(DEGREES, ORDERS, leaf(theta), leaf(phi))
    assert_close(actual, scipy.special.sph_harm_y(DEGREES, ORDERS, theta, phi))
    assert_gradients_match_differences(lambda *angles: special.sph_harm_y(3, -2, *angles).imag, [theta, phi])
