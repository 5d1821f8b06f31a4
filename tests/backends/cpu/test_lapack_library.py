"""SciPy can be built so that the LAPACK behind its capsules takes 64-bit integers."""

import ctypes

import numpy as np
import pytest
from harness import assert_close, normal, on_hits

import stagejit as sj
from stagejit.backends.cpu import lapack_library
from stagejit.errors import UnsupportedError
from stagejit.scipy import linalg

la = np.linalg
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


@pytest.fixture
def export_wide_routines(monkeypatch):
    """Puts NumPy's own LAPACK, which takes 64-bit integers, behind SciPy's capsules, under a name for that type."""
    numpys = ctypes.CDLL(la._umath_linalg.__file__)
    if not hasattr(numpys, "scipy_dgesv_64_"):
        pytest.skip("this NumPy exports no LAPACK with 64-bit integers")
    names = []  # a capsule doesn't own its name

    def export(integer):
        for function in lapack_library.FUNCTIONS:
            names.append(_name_of(lapack_library.exports(function)[function]).replace(b"int *", integer + b" *"))
            address = ctypes.cast(getattr(numpys, f"scipy_{function}_64_"), ctypes.c_void_p)
            monkeypatch.setitem(lapack_library.exports(function), function, _new_capsule(address, names[-1], None))

    lapack_library.library.cache_clear()
    yield export
    monkeypatch.undo()
    lapack_library.library.cache_clear()


def routines(a):
    positive = a @ a.mT + np.eye(a.shape[-1])
    factor = la.cholesky(positive)
    return [la.det(a), *la.slogdet(a), la.inv(a), factor, la.inv(factor), la.eigvalsh(a), la.eigh(a)[1] ** 2]


def factorisations(a):
    """The integers of these include pivots, and the sizes that BLAS takes."""
    factors, swaps = linalg.lu_factor(a)
    solutions = linalg.solve_triangular(factors, a), linalg.solve_banded((1, 2), a[..., :4, :], a)
    return [factors, swaps, *solutions, la.svdvals(a), *la.qr(a), linalg.expm(a), linalg.sqrtm(a @ a.mT)]


def test_routines_with_64_bit_integers_match_numpy(export_wide_routines):
    export_wide_routines(b"int64_t")
    compiled = on_hits(lambda *stacks: [routines(a) for a in stacks], "cpu")
    stacks = normal(2, 3, 3), normal(2, 12, 12)  # the small ones are factored without LAPACK
    for results, a in zip(compiled(*stacks), stacks):
        for actual, expected in zip(results, routines(a), strict=True):
            assert_close(actual, expected, 1e-9)
    with pytest.raises(la.LinAlgError):
        compiled(stacks[0], np.ones((2, 12, 12)))


def test_factorisations_with_64_bit_integers_match_scipy(export_wide_routines):
    export_wide_routines(b"int64_t")
    a = normal(12, 12)
    for actual, expected in zip(on_hits(factorisations, "cpu")(a), factorisations(a), strict=True):
        assert_close(actual, expected, 1e-9)


def test_the_gradient_of_a_determinant_reads_64_bit_pivots(export_wide_routines):
    export_wide_routines(b"int64_t")
    a = normal(12, 12)
    assert_close(on_hits(sj.func.grad(la.det), "cpu")(a), la.det(a) * la.inv(a).T, 1e-9)


def test_an_unknown_integer_type_is_refused(export_wide_routines):
    export_wide_routines(b"lapack_index")
    with pytest.raises(UnsupportedError, match=r'lapack_index.*backend="numpy"'):
        on_hits(la.det, "cpu")(normal(12, 12))
