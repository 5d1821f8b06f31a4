"""SciPy's functions and NumPy's namespace on complex operands, and all of those in the bodies of loops."""

import numpy as np
import pytest
import scipy
from harness import all_modes, assert_close, assert_gradients_match_differences, compiled_modes, leaf, normal, on_hits
from quick_xla import compile_quickly

import stagejit as sj
import stagejit.numpy
from stagejit.errors import UnsupportedError
from stagejit.func import cond, fori_loop, scan, while_loop

SPARSE = scipy.sparse.csr_array(np.triu(normal(3, 3)))
# `p` is positive definite in either triangle, and `v` is a vector.
REAL = [0.2 * normal(3, 3) + np.diag([2.0, 3, 4]), np.array([0.3, 0.5, 0.8])]
COMPLEX = [REAL[0] + 0.2j * normal(3, 3, seed=1), REAL[1] + 1j * normal(3)]

TAKE_COMPLEX = """
    sl.expm(p); sl.cholesky(p); sl.cho_solve(sl.cho_factor(p), v); sl.solve(p, v, True, assume_a="pos"); sl.det(p)
    sl.solve_triangular(p, v); sl.solve_triangular(p, v, "C", True); sl.solve_triangular(p, v, 1, unit_diagonal=True)
    sl.solve(p, v, assume_a="her"); sl.inv(p, assume_a="sym"); sl.eigvalsh(p, lower=False); sl.toeplitz(v)
    sp.signal.correlate(v, p[0]); sp.signal.convolve2d(p, p, "same"); SPARSE @ v; p @ (1j * SPARSE)
    sp.integrate.simpson(v); sp.integrate.cumulative_trapezoid(v); sp.integrate.trapezoid(v)
    np.array([[1j * v[0], 2], [p[0, 1], 3j]]); np.zeros(3, complex) + v; np.sum([v[0], 2j]); np.r_[v, 1j]
    np.fft.fftfreq(3) * np.fft.fft(v)
"""
REFUSE_COMPLEX = """
    np.linalg.svd(p); np.linalg.qr(p); np.linalg.eig(p); np.linalg.lstsq(real, v); sl.sqrtm(p); sl.lu_factor(p)
    sl.solve_banded((1, 1), real, v); sl.eigh(real, p); sp.special.gammainc(real, v); sp.special.comb(real, v)
    sp.special.logsumexp(real, b=v); sp.stats.norm.logpdf(real, v); sp.stats.gaussian_kde(real[0], weights=v)
    sp.spatial.distance.cdist(real, p); sp.spatial.distance.pdist(real, w=v); sp.integrate.simpson(real, v)
"""


def functions(text, sp, namespace, **names):
    names |= {"sp": sp, "sl": sp.linalg, "np": namespace, "SPARSE": SPARSE, "__name__": __name__}
    cases = [case.strip() for line in text.strip().splitlines() for case in line.split(";")]
    return {case: eval(f"lambda p, v: {case}", names) for case in cases}


OURS = functions(TAKE_COMPLEX, sj.scipy, stagejit.numpy)


@pytest.mark.parametrize("operands", [COMPLEX, [REAL[0], COMPLEX[1]], [COMPLEX[0], REAL[1]]])
def test_complex_values_are_scipys(operands):
    for case, theirs in functions(TAKE_COMPLEX, scipy, np).items():
        p, v = operands
        for given in ([leaf(p, None), leaf(v, None)], [leaf(p, None), v], [p, leaf(v, None)]):
            np.testing.assert_allclose(sj.tensor(OURS[case](*given)).numpy(), theirs(p, v), atol=1e-10, err_msg=case)


def test_complex_derivatives_match_differences():
    def total(p, q, v):
        results = [fn(p + 1j * q, v + 1j * v * v) for fn in OURS.values()]
        return sum((x.real + 2 * x.imag).sum() for x in results) / 100

    assert_gradients_match_differences(total, [REAL[0], COMPLEX[0].imag, REAL[1]], order=2)


@pytest.mark.parametrize("convert", [lambda x: leaf(x, None), np.asarray], ids=["tensor", "ndarray"])
def test_an_imaginary_part_is_never_dropped(convert):
    for case, fn in functions(REFUSE_COMPLEX, sj.scipy, np, real=leaf(REAL[0])).items():
        if "real" in case or convert is not np.asarray:
            with pytest.raises(UnsupportedError):
                pytest.fail(f"{case} gave {fn(*map(convert, COMPLEX))}")


def test_a_singular_complex_triangle_raises():
    with pytest.raises(np.linalg.LinAlgError):
        sj.scipy.linalg.solve_triangular(sj.tensor([[1j, 2], [0, 0]]), [1, 1])


def test_a_complex_constant_stands_in_for_an_ndarray():
    z = stagejit.numpy.array(COMPLEX[1])
    assert str(z) == str(COMPLEX[1])
    for function in (scipy.special.erf, scipy.special.wofz, scipy.linalg.norm):
        assert_close(function(z), function(COMPLEX[1]))


def python_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def evolution(scan):
    """A loop that carries, slices, stacks and captures complex values, and whose body calls the libraries' routines."""

    def fn(p, v):
        def body(carry, row):
            z, total = carry
            z = sj.scipy.linalg.solve_triangular(p, np.fft.fft(z) + SPARSE @ row)
            z = cond(z[0].real > 0.3, lambda: z * v, lambda: z.conj())
            z = sj.scipy.linalg.expm(np.outer(z, row) / 9) @ z
            matrix = p.real + np.outer(z.real, z.imag)
            term = np.linalg.eigvals(matrix).prod() + np.linalg.svdvals(matrix)[0]
            return (z, total + term + sj.scipy.stats.multivariate_normal.logpdf(z.imag, cov=matrix @ matrix.T)), z

        (_, total), rows = scan(body, (v, 0j), p)
        return abs(total) + (rows.real * rows.imag).sum()

    return fn


@pytest.fixture(params=["cpu", "jax"])
def backend(request, monkeypatch):
    if request.param == "cpu":
        yield "cpu"
    else:
        with pytest.importorskip("jax").enable_x64(True):
            compile_quickly(monkeypatch)
            yield "jax"


def test_a_scan_over_complex_values_equals_pythons_loop(backend):
    results = []
    for fn in (on_hits(evolution(scan), backend), evolution(python_scan)):
        given = [leaf(x, None) for x in COMPLEX]
        results.append([value := fn(*given), *sj.grad(value, given)])
    for pair in zip(*results):
        assert_close(*pair, 1e-9)


@all_modes
def test_other_loops_carry_complex_values(jit):
    def fn(z):
        power, _ = fori_loop(0, 3, lambda _, x: (x[0] * x[1], x[1]), (1 + 0j, z))
        return (
            power,
            while_loop(lambda x: abs(x) < 20, lambda x: x * z, z),
            cond(z.real > 0, lambda x: x, lambda _: 0j, z),
        )

    power, last, chosen = jit(fn)(z := leaf(1 + 2j, np.complex64))
    assert [x.dtype for x in (power, last, chosen)] == [np.complex64] * 3
    assert [x.item() for x in (power, last, chosen)] == [(1 + 2j) ** 3, (1 + 2j) ** 4, 1 + 2j]
    assert sj.grad(last.real, [z])[0].item() == (4 * (1 + 2j) ** 3).conjugate()


@pytest.mark.parametrize("way", [lambda fn: fn, sj.compile], ids=["eager", "compiled"])
def test_a_carry_stays_real_or_complex(way):
    z = sj.tensor([1j, 2])
    for first in (0, 0.0, np.zeros(())):
        with pytest.raises(TypeError, match=r"carry went from real to complex; .* 0j"):
            way(lambda z, first=first: scan(lambda total, x: (total + x, None), first, z))(z)
    with pytest.raises(TypeError, match=r"carry\[0\] went from complex to real"):
        way(lambda z: fori_loop(0, 2, lambda _, x: [abs(x[0])], [z]))(z)


@compiled_modes
def test_a_body_passes_a_captured_constant_to_a_library(jit):
    nodes = sj.tensor([1.0, 2])

    def fn(x):
        return fori_loop(0, 2, lambda _, y: scipy.linalg.toeplitz(np.asarray(2 * nodes)) @ y + np.asarray(nodes), x)

    compiled = jit(fn)
    for _ in range(2):
        matrix = scipy.linalg.toeplitz(2 * nodes.numpy())
        assert_close(compiled(np.ones(2)), matrix @ (matrix @ np.ones(2) + nodes.numpy()) + nodes.numpy())
        nodes += 1
    with pytest.raises(sj.errors.TracingError):
        sj.compile(lambda x: fori_loop(0, 2, lambda _, y: np.asarray(y * nodes), x))(np.ones(2))


def test_a_density_estimate_serves_any_number_of_samples():
    compiled = sj.compile(lambda x: sj.scipy.stats.gaussian_kde(x).logpdf(x / 2), backend="numpy")
    for x in map(normal, range(5, 10)):
        assert_close(compiled(x), scipy.stats.gaussian_kde(x).logpdf(x / 2))
    assert (compiled.misses, compiled.hits) == (2, 3)


def test_a_complex_number_in_a_list_keeps_its_precision():
    single = np.float32(1)
    assert_close(stagejit.numpy.array([sj.tensor(single), 0.1j]), np.array([single, 0.1j]))


def test_a_complex_layer_starts_with_random_imaginary_parts():
    assert np.all(sj.nn.Linear(2, 2, dtype=np.complex64).weight.imag != 0)
